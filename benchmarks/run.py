"""Measures Blockstride against the plain workflow, through real ComfyUI servers.

Each round runs every way once, one after another. A figure is the median of the rounds' own ratios, with their range.
"""

import argparse
import json
import platform
import statistics
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..demo.server import Server
from ..dev import ROOT, link
from . import measures, stages, steps
from .cases import Case, cases

PACKS = {"blockstride": ROOT, "rig": ROOT / "rig" / "pack"}


def server(folder: Path, card: int | None = None, threads: int = 1, exact_memory: bool = False) -> Server:
    base = Path(tempfile.mkdtemp(dir=folder))
    link(base / "models", folder / "models")
    flags = ["--use-pytorch-cross-attention"] + ([] if torch.cuda.is_available() else ["--cpu"])
    flags += [] if card is None else ["--default-device", str(card)]
    env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    env |= {"MALLOC_MMAP_THRESHOLD_": "65536"} if exact_memory else {}  # so that glibc gives freed tensors back
    return Server(base, flags, PACKS, env)


def show(case: Case, rounds: Sequence[measures.Round]) -> None:
    def values(way: str, figure: str) -> list[float]:
        return [one[way][figure] for one in rounds]

    if "planner" in case.ways:  # the best layout is the best over all rounds, not the luckiest of each
        best = max(case.ways, key=lambda way: statistics.median(values(way, "speed-up")) * (way != "planner"))
        for one in rounds:
            one["planner"]["share of the best"] = one["planner"]["speed-up"] / one[best]["speed-up"]
    for way, figures in rounds[0].items():
        print(f"  {way}")
        for figure in figures:
            median, target = statistics.median(values(way, figure)), way in case.ways and case.ways[way].target
            line = f"    {figure:22} {median:8.4g}  ({min(values(way, figure)):.3g} to {max(values(way, figure)):.3g})"
            if target and figure == list(figures)[-1]:
                met = median <= target if figure in measures.AT_MOST else median >= target
                line += f"  target {target}: {'met' if met else 'MISSED'}"
            print(line, flush=True)


def main() -> None:
    gpus = torch.cuda.device_count()
    devices = ("cpu,cpu", "0,0", "0,1")[min(gpus, 2)]
    known = cases(devices) | stages.cases(devices) | steps.cases(devices)
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=known, default=list(known))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    options = parser.parse_args()
    hardware = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else f"CPU ({platform.machine()}), one thread a rank"
    print(f"{hardware}, torch {torch.__version__}. The ceiling is two plain runs at once.", flush=True)

    results: dict[str, Any] = {}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (folder / "models").mkdir()
        pair = [stack.enter_context(server(folder, card)) for card in (None, 1 if gpus > 1 else None)]
        two_threads = None if gpus else stack.enter_context(server(folder, threads=2))
        servers = measures.Servers(pair[0], pair[1], two_threads, partial(server, folder, exact_memory=True))
        for name in options.only:
            case = known[name]
            print(f"\n{name}: {case.subject.about}", flush=True)
            if not (path := folder / "models" / f"{case.subject.file}.safetensors").exists():
                case.subject.write(path)
            rounds = 1 if case.measure in ("weights", "peak", "mapped") else options.rounds  # memory does not wander
            measure = (vars(steps) | vars(measures))[case.measure]
            results[name] = [measure(case, servers) for _ in range(rounds)]
            show(case, results[name])
            for one in filter(None, (*pair, two_threads)):
                one.get("/free", {"free_memory": True})
    (ROOT / "output").mkdir(exist_ok=True)
    (ROOT / "output" / "bench.json").write_text(json.dumps({"hardware": hardware, "rounds": results}, indent=1))


if __name__ == "__main__":
    main()
