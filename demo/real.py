"""The demo on published, trained weights: a UNet under the stock samplers, and a picture through
Parallel VAE.
"""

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
_STEPS = 24
_SEED = 2026
_BATCH = 4
_SIDE = 512


def model_paths(base: Path) -> list[str]:
    """Download the weights, and return the flags with which ComfyUI finds them."""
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
    """Return the picture in a file, upright and cropped to a square."""
    try:
        with Image.open(file) as image:
            picture = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise SystemExit(f"{file} can't be read as a picture: {error}") from None
    return ImageOps.fit(picture, (_SIDE, _SIDE))


def _node(kind: str, **inputs: Any) -> dict[str, Any]:
    return {"class_type": kind, "inputs": inputs}


def sampling(
    sampler: str, scheduler: str, steps: int, seed: int, extra_node: dict[str, Any] | None = None
) -> Workflow:
    """Return a workflow that samples the UNet, with `extra_node` after the loader."""
    model_nodes = {"load": _node("LoadDDPM", name=published.FILE, batch=_BATCH)}
    model = ["load", 0]
    if extra_node:
        model_nodes["ours"] = _node(extra_node["class_type"], model=model, **extra_node["inputs"])
        model = ["ours", 0]
    links = {"positive": ["load", 1], "negative": ["load", 1], "latent_image": ["load", 2]}
    settings = {
        "seed": seed,
        "steps": steps,
        "cfg": 1.0,
        "sampler_name": sampler,
        "scheduler": scheduler,
    }
    return {
        **model_nodes,
        "sample": _node("KSampler", model=model, denoise=1.0, **links, **settings),
        "pixels": _node("DDPMPictures", samples=["sample", 0]),
        "show": _node("PreviewImage", images=["pixels", 0]),
    }


def round_trip(picture: str, devices: str | None) -> Workflow:
    """Return a workflow that encodes and decodes a picture, on ranks if `devices` is given."""
    vae = ["ours" if devices else "load", 0]
    parallel_nodes = {
        "config": _node("BlockstrideParallelConfig", devices=devices),
        "ours": _node("BlockstrideVAE", vae=["load", 0], config=["config", 1], mode="exact"),
    }
    return (parallel_nodes if devices else {}) | {
        "load": _node("VAELoader", vae_name=published.FILE),
        "picture": _node("LoadImage", image=picture),
        "encode": _node("VAEEncode", pixels=["picture", 0], vae=vae),
        "decode": _node("VAEDecode", samples=["encode", 0], vae=vae),
        "show": _node("PreviewImage", images=["decode", 0]),
    }


class _Columns(dict[str, np.ndarray]):
    """The pictures of several runs by name. Each run is printed beside the plain one."""

    def __init__(self, server: Server, title: str) -> None:
        self._server = server
        self._plain_seconds = 0.0
        print(f"\n{title}", flush=True)

    def run(self, name: str, warm_up: Workflow, workflow: Workflow) -> dict[str, Any]:
        self._server.run(warm_up)  # loads the model and starts the ranks
        result = self._server.run(workflow)
        self[name] = pictures(self._server, result)
        likeness = "" if name == "plain" else likeness_of(self[name], self["plain"])
        report: dict[str, Any] = result.reports().get("ours", {"summary": "", "notices": []})
        summary = " ".join([report["summary"], *report["notices"]])
        self._plain_seconds = self._plain_seconds or result.seconds
        gain = self._plain_seconds / result.seconds
        print(
            f"  {name:10} {result.seconds:5.2f} s {gain:4.1f}x {likeness:>10}  {summary}".rstrip(),
            flush=True,
        )
        return report


def compare_sampler(server: Server, devices: str, sampler: str, scheduler: str) -> _Columns:
    """Compare the plain run with Accelerate, with as few steps, and with two ranks."""
    columns = _Columns(
        server, f"{published.UNET}, {_STEPS} steps of {sampler} on {scheduler} sigmas"
    )

    def run(name: str, steps: int, extra_node: dict[str, Any] | None = None) -> dict[str, Any]:
        warm_up = sampling(sampler, scheduler, 2, 0, extra_node)
        return columns.run(name, warm_up, sampling(sampler, scheduler, steps, _SEED, extra_node))

    run("plain", _STEPS)
    report = run("Accelerate", _STEPS, _node("BlockstrideAccelerate"))
    computed = report.get("computed_calls", _STEPS)
    run(f"{computed} steps", computed)
    run("two ranks", _STEPS, _node("BlockstrideParallelConfig", devices=devices, data=2))
    return columns


def compare_vae(server: Server, devices: str, picture: Image.Image) -> dict[str, np.ndarray]:
    """Compare the stock VAE with Parallel VAE on a round trip of the picture."""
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
        f"  The VAE itself keeps {likeness_of(columns['plain'], np.array(picture))} of the "
        "original."
    )
    return {"original": np.array(picture), **columns}
