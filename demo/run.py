"""Runs the demo workflow in a headless ComfyUI, plain and with Accelerate, alone and in a queue."""

import argparse
import itertools
import json
import os
import tempfile
import time
import webbrowser
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..dev import ROOT
from . import real
from .pictures import likeness_of, pictures, side_by_side
from .server import Failed, Result, Server, Workflow

TEMPLATE = "blockstride_demo"
OUTPUT = ROOT / "output"
_QUEUE_LENGTH = 12
_MOST_WARM_UP_QUEUES = 6


def _template(name: str) -> Workflow:
    return dict(json.loads((ROOT / "workflows" / "api" / f"{name}.json").read_text("utf-8")))


def variant(*, cache: bool, devices: str | None, seed: int | None = None) -> Workflow:
    """Return the template with a block cache and ranks, less the nodes that are not asked for."""
    workflow = _template("cache_and_gpus")
    nodes = {node["class_type"]: (key, node) for key, node in workflow.items()}
    if seed is not None:
        nodes["KSampler"][1]["inputs"]["seed"] = seed
    nodes["BlockstrideParallelConfig"][1]["inputs"].update(devices=devices, ulysses=2)
    if not devices:
        decode = nodes["BlockstrideVAEDecode"][1]
        decode.update(
            class_type="VAEDecode",
            inputs={name: decode["inputs"][name] for name in ("samples", "vae")},
        )
    for kind, used in (("BlockstrideDBCache", cache), ("BlockstrideParallelConfig", devices)):
        if not used:
            key = nodes[kind][0]
            source = workflow.pop(key)["inputs"]["model"]
            for node in workflow.values():
                if node["inputs"].get("model") == [key, 0]:
                    node["inputs"]["model"] = source
    return workflow


def compare(server: Server) -> dict[str, np.ndarray]:
    """Print a row for each quality, and return its pictures.

    The model is tiny, so Accelerate gains by skipping steps, and not by a second GPU.
    """

    def sample(quality: str | None, **sampler_inputs: int) -> Result:
        workflow = _template(TEMPLATE)
        sampler = _inputs_of(workflow, "KSampler")
        accelerate = _inputs_of(workflow, "Accelerate")
        sampler.update(sampler_inputs)
        if quality is None:
            sampler["model"] = accelerate["model"]  # bypasses Accelerate
        accelerate["quality"] = quality or "exact"
        return server.run(workflow)

    sample(None, steps=1)  # loads the models
    columns: dict[str, np.ndarray] = {}
    plain_seconds = 0.0
    print(f"\n{'':6} {'time':>7} {'gain':>5} {'PSNR':>10}  what Accelerate chose", flush=True)
    for name, quality in (("plain", None), ("close", "close"), ("fast", "fast")):
        result = sample(quality)
        columns[name] = pictures(server, result)
        plain_seconds = plain_seconds or result.seconds
        gain = plain_seconds / result.seconds
        likeness = likeness_of(columns[name], columns["plain"]) if quality else ""
        summary = "; ".join(
            " ".join([f"{report['summary']}.", report.get("reason", ""), *report["notices"]])
            for report in result.reports().values()
        )
        print(
            f"{name:6} {result.seconds:5.2f} s {gain:4.1f}x {likeness:>10}  {summary}", flush=True
        )
    return columns


def compare_queue(base: Path, flags: list[str], devices: str) -> None:
    """Print what a queue of short prompts gains from a second device."""
    seeds = itertools.count()

    def run_queue(server: Server, works_ahead: bool) -> tuple[float, int]:
        """Return the queue's seconds, and how many of its prompts ran ahead."""
        workflow = _template(TEMPLATE)
        _inputs_of(workflow, "Accelerate").update(
            quality="exact", devices=devices, work_ahead=works_ahead
        )
        start = time.perf_counter()
        prompts = []
        for seed in itertools.islice(seeds, _QUEUE_LENGTH):
            _inputs_of(workflow, "KSampler").update(seed=seed, steps=4, cfg=1)
            prompts.append(server.submit(workflow))
        reports = [
            report for prompt in prompts for report in server.wait(prompt).reports().values()
        ]
        ran_ahead = sum(report.get("queue", {}).get("ran_ahead", False) for report in reports)
        return time.perf_counter() - start, ran_ahead

    # Each of two processes on a CPU gets half of the cores, as if those were a device.
    threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // 2, 1))}
    print(f"\nQueuing {_QUEUE_LENGTH} prompts of 4 steps, for the devices {devices}.", flush=True)
    with Server(base, flags, env=threads) as server:
        for _ in range(_MOST_WARM_UP_QUEUES):  # the worker starts meanwhile
            _, ran_ahead = run_queue(server, works_ahead=True)
            if ran_ahead:
                break
        plain_seconds, _ = run_queue(server, works_ahead=False)
        seconds, ran_ahead = run_queue(server, works_ahead=True)
    print(f"one after another {plain_seconds:5.1f} s")
    print(
        f"working ahead     {seconds:5.1f} s {plain_seconds / seconds:4.1f}x  "
        f"{ran_ahead} prompts ran on the second device"
    )


def _inputs_of(workflow: Workflow, kind: str) -> dict[str, Any]:
    """Return the inputs of the first node whose class name contains `kind`."""
    node = next(node for node in workflow.values() if kind in node["class_type"])
    inputs: dict[str, Any] = node["inputs"]
    return inputs


def on_published_weights(flags: list[str], devices: str, file: Path, output: Path) -> None:
    """Run the comparisons on downloaded weights, and save their pictures in `output`."""
    picture = real.opened(file)
    packs = {"blockstride": ROOT, "ddpm": real.PACK}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base:
        flags = [*flags, *real.model_paths(Path(base))]
        print("Starting ComfyUI.", flush=True)
        with Server(Path(base), flags, packs) as server:
            for sampler, scheduler in real.SAMPLERS:
                columns = real.compare_sampler(server, devices, sampler, scheduler)
                side_by_side(columns).save(output / f"real_{sampler}.png")
            side_by_side(real.compare_vae(server, devices, picture)).save(output / "real_vae.png")
    print(f"\nThe pictures are in {output / 'real_*.png'}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py demo", description=__doc__)
    way = parser.add_mutually_exclusive_group()
    way.add_argument("--serve", action="store_true", help="then leave ComfyUI open on the workflow")
    way.add_argument(
        "--real", action="store_true", help="use published weights instead, a download of 480 MB"
    )
    parser.add_argument(
        "--picture", metavar="FILE", help="for --real's VAE; by default, ComfyUI's example"
    )
    options = parser.parse_args()
    serve = options.serve
    gpus = torch.cuda.device_count()
    flags = []
    if serve:
        flags += ["--output-directory", str(OUTPUT), "--user-directory", str(OUTPUT / "user")]
    if not gpus and not torch.backends.mps.is_available():
        flags += ["--cpu", "--use-pytorch-cross-attention"]
    # Two ranks run on the CPU, share the only GPU, or get a GPU each.
    devices = ("cpu,cpu", "0,0", "0,1")[min(gpus, 2)]
    (OUTPUT / "user" if serve else OUTPUT).mkdir(parents=True, exist_ok=True)
    if options.real:
        file = options.picture or Path(os.environ["COMFYUI_PATH"], "input", "example.png")
        return on_published_weights(
            flags, devices, Path(os.environ["BLOCKSTRIDE_CALLED_IN"], file), OUTPUT
        )
    if options.picture:
        parser.error("--picture is for --real")

    print("Starting ComfyUI.", flush=True)
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as base,
        Server(Path(base), flags) as server,
    ):
        side_by_side(compare(server)).save(OUTPUT / "demo.png")
        print(f"\nThe pictures are in {OUTPUT / 'demo.png'}")
        if serve:
            address = f"{server.url}/?template={TEMPLATE}&source=blockstride"
            print(f"\nComfyUI is open at {address}\nCtrl-C stops it.", flush=True)
            webbrowser.open(address)
            server.process.wait()
        else:
            compare_queue(Path(base, "queue"), flags, devices)


if __name__ == "__main__":
    try:
        main()
    except Failed as error:
        raise SystemExit(f"The demo failed. {error}") from None
    except KeyboardInterrupt:
        pass
