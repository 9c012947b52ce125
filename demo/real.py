"""The demo on published, trained weights: a UNet under the stock samplers, and a picture through Parallel VAE."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from . import published
from .pictures import likeness_of, pictures
from .server import Server, Workflow

PACK = Path(__file__).with_name("pack")
SAMPLERS = ("euler", "normal"), ("dpmpp_2m", "karras"), ("euler_ancestral", "karras")
_STEPS, _SEED, _BATCH, _SIDE = 24, 2026, 4, 512


def model_paths(base: Path) -> list[str]:
    """ComfyUI's flags to find the weights where they were downloaded."""
    folders = {
        "diffusion_models": published.fetch(published.UNET),
        "vae": published.fetch(published.VAE),
    }
    listing = base / "model_paths.yaml"
    listing.write_text(
        json.dumps({"published": {kind: str(file.parent) for kind, file in folders.items()}})
    )
    return ["--extra-model-paths-config", str(listing)]


def opened(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            picture = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise SystemExit(f"{file} can't be read as a picture: {error}") from None
    return ImageOps.fit(picture, (_SIDE, _SIDE))


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def sampling(
    sampler: str, scheduler: str, steps: int, seed: int, ours: dict[str, Any] | None = None
) -> Workflow:
    """`ours` is a node between the loader and the sampler."""
    links = {"positive": ["load", 1], "negative": ["load", 1], "latent_image": ["load", 2]}
    settings = {
        "seed": seed,
        "steps": steps,
        "cfg": 1.0,
        "sampler_name": sampler,
        "scheduler": scheduler,
    }
    return {
        "load": _node("LoadDDPM", name=published.FILE, batch=_BATCH),
        **(
            {"ours": _node(ours["class_type"], model=["load", 0], **ours["inputs"])} if ours else {}
        ),
        "sample": _node(
            "KSampler", model=["ours" if ours else "load", 0], denoise=1.0, **links, **settings
        ),
        "pixels": _node("DDPMPictures", samples=["sample", 0]),
        "show": _node("PreviewImage", images=["pixels", 0]),
    }


def round_trip(picture: str, devices: str | None) -> Workflow:
    vae = ["ours" if devices else "load", 0]
    ours = {
        "config": _node("BlockstrideParallelConfig", devices=devices),
        "ours": _node("BlockstrideVAE", vae=["load", 0], config=["config", 1], mode="exact"),
    }
    return (ours if devices else {}) | {
        "load": _node("VAELoader", vae_name=published.FILE),
        "picture": _node("LoadImage", image=picture),
        "encode": _node("VAEEncode", pixels=["picture", 0], vae=vae),
        "decode": _node("VAEDecode", samples=["encode", 0], vae=vae),
        "show": _node("PreviewImage", images=["decode", 0]),
    }


class _Columns(dict[str, np.ndarray]):
    """Each is a run, which is printed beside the plain one."""

    def __init__(self, server: Server, title: str) -> None:
        self._server = server
        self._plain_seconds = 0.0
        print(f"\n{title}", flush=True)

    def run(self, name: str, warm_up: Workflow, workflow: Workflow) -> dict[str, Any]:
        self._server.run(warm_up)  # loads the model and starts the ranks
        result = self._server.run(workflow)
        self[name] = pictures(self._server, result)
        shown = "" if name == "plain" else likeness_of(self[name], self["plain"])
        report: dict[str, Any] = result.reports().get("ours", {"summary": "", "notices": []})
        work = " ".join([report["summary"], *report["notices"]])
        self._plain_seconds = self._plain_seconds or result.seconds
        gain = self._plain_seconds / result.seconds
        print(
            f"  {name:10} {result.seconds:5.2f} s {gain:4.1f}x {shown:>10}  {work}".rstrip(),
            flush=True,
        )
        return report


def compare_sampler(server: Server, devices: str, sampler: str, scheduler: str) -> _Columns:
    columns = _Columns(
        server, f"{published.UNET}, {_STEPS} steps of {sampler} on {scheduler} sigmas"
    )

    def run(name: str, steps: int, ours: dict[str, Any] | None = None) -> dict[str, Any]:
        return columns.run(
            name, *(sampling(sampler, scheduler, *one, ours) for one in ((2, 0), (steps, _SEED)))
        )

    run("plain", _STEPS)
    computed = run("Accelerate", _STEPS, _node("BlockstrideAccelerate")).get(
        "computed_calls", _STEPS
    )
    run(f"{computed} steps", computed)
    run("two ranks", _STEPS, _node("BlockstrideParallelConfig", devices=devices, data=2))
    return columns


def compare_vae(server: Server, devices: str, picture: Image.Image) -> dict[str, np.ndarray]:
    (server.base / "input").mkdir(exist_ok=True)
    picture.save(server.base / "input" / "picture.png")
    picture.resize((64, 64)).save(server.base / "input" / "small.png")
    columns = _Columns(
        server,
        f"{published.VAE}, encoding and decoding a picture of {picture.width}x{picture.height}",
    )
    for name, ranks in (("plain", None), ("two ranks", devices)):
        columns.run(name, round_trip("small.png", ranks), round_trip("picture.png", ranks))
    print(
        f"  The VAE itself keeps {likeness_of(columns['plain'], np.array(picture))} of the original."
    )
    return {"original": np.array(picture), **columns}
