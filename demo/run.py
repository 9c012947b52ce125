"""Posts the demo workflow to a headless ComfyUI three ways: plain, cached and on two ranks."""

import argparse
import io
import json
import tempfile
import urllib.parse
import webbrowser
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw

from ..core import likeness
from ..dev import ROOT
from .server import Failed, Result, Server, Workflow

TEMPLATE = "blockstride_demo"
OUTPUT = ROOT / "output"


def variant(*, cache: bool, devices: str | None, seed: int | None = None) -> Workflow:
    """The shipped workflow, with the nodes that this way does not use taken out."""
    workflow: Workflow = json.loads((ROOT / "workflows" / "api" / f"{TEMPLATE}.json").read_text("utf-8"))
    nodes = {node["class_type"]: (key, node) for key, node in workflow.items()}
    if seed is not None:
        nodes["KSampler"][1]["inputs"]["seed"] = seed
    nodes["BlockstrideParallelConfig"][1]["inputs"].update(devices=devices, ulysses=2)
    if not devices:
        decode = nodes["BlockstrideVAEDecode"][1]
        decode.update(class_type="VAEDecode", inputs={name: decode["inputs"][name] for name in ("samples", "vae")})
    for kind, used in (("BlockstrideDBCache", cache), ("BlockstrideParallelConfig", devices)):
        if not used:
            key = nodes[kind][0]
            source = workflow.pop(key)["inputs"]["model"]
            for node in workflow.values():
                if node["inputs"].get("model") == [key, 0]:
                    node["inputs"]["model"] = source
    return workflow


def pictures(server: Server, result: Result) -> np.ndarray:
    """The batch, one picture under another."""
    (files,) = (output["images"] for output in result.outputs.values() if "images" in output)
    opened = [Image.open(io.BytesIO(server.get(f"/view?{urllib.parse.urlencode(file)}"))) for file in files]
    return np.concatenate([np.asarray(picture) for picture in opened])


def psnr(picture: np.ndarray, reference: np.ndarray) -> float:
    return likeness.psnr(torch.from_numpy(picture)[None], torch.from_numpy(reference)[None], 255)


def side_by_side(columns: dict[str, np.ndarray]) -> Image.Image:
    height, width = (2 * size for size in next(iter(columns.values())).shape[:2])
    sheet = Image.new("RGB", (len(columns) * (width + 8) + 8, height + 40), "white")
    for index, (name, column) in enumerate(columns.items()):
        left = 8 + index * (width + 8)
        sheet.paste(Image.fromarray(column).resize((width, height), Image.Resampling.LANCZOS), (left, 32))
        ImageDraw.Draw(sheet).text((left, 6), name, "black", font_size=18)
    return sheet


def compare(server: Server, devices: str) -> dict[str, np.ndarray]:
    columns: dict[str, np.ndarray] = {}
    print(f"\n{'':10} {'time':>7} {'PSNR':>10}  work done", flush=True)
    for name, cache, ranks in (("plain", False, None), ("cached", True, None), ("two ranks", False, devices)):
        warm_up = variant(cache=cache, devices=ranks, seed=0)  # loads the model and starts the ranks
        next(node for node in warm_up.values() if node["class_type"] == "KSampler")["inputs"]["steps"] = 1
        server.run(warm_up)
        result = server.run(variant(cache=cache, devices=ranks))
        columns[name] = pictures(server, result)
        pair = columns[name], columns["plain"]
        shown = "" if name == "plain" else "identical" if np.array_equal(*pair) else f"{psnr(*pair):.1f} dB"
        work = [" ".join([report["summary"], *report["notices"]]) for report in result.reports().values()]
        print(f"{name:10} {result.seconds:5.2f} s {shown:>10}  {'; '.join(work) or 'every block'}", flush=True)
    return columns


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py demo", description=__doc__)
    parser.add_argument("--serve", action="store_true", help="then leave ComfyUI open on the workflow")
    serve = parser.parse_args().serve
    gpus = torch.cuda.device_count()
    flags = ["--output-directory", str(OUTPUT), "--user-directory", str(OUTPUT / "user")] if serve else []
    flags += [] if gpus or torch.backends.mps.is_available() else ["--cpu", "--use-pytorch-cross-attention"]
    (OUTPUT / "user" if serve else OUTPUT).mkdir(parents=True, exist_ok=True)

    print("Starting ComfyUI.", flush=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base, Server(Path(base), flags) as server:
        side_by_side(compare(server, ("cpu,cpu", "0,0", "0,1")[min(gpus, 2)])).save(OUTPUT / "demo.png")
        print(f"\nThe pictures are in {OUTPUT / 'demo.png'}")
        print("The model is tiny, so this shows that ranks are exact, not what they gain. For that: dev.py bench")
        if serve:
            address = f"{server.url}/?template={TEMPLATE}&source=blockstride"
            print(f"\nComfyUI is open at {address}\nCtrl-C stops it.", flush=True)
            webbrowser.open(address)
            server.process.wait()


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        raise SystemExit(f"The demo failed. {error}") from None
    except KeyboardInterrupt:
        pass
