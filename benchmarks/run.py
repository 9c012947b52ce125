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
from pathlib import Path
from typing import Any

import torch

from ..demo.server import Result, Server
from ..dev import ROOT, link
from .cases import Case, cases

PACKS = {"blockstride": ROOT, "rig": ROOT / "rig" / "pack"}


def start(stack: ExitStack, folder: Path, name: str, threads: int, card: int | None = None) -> Server:
    (folder / name).mkdir()
    link(folder / name / "models", folder / "models")
    flags = ["--use-pytorch-cross-attention"] + ([] if torch.cuda.is_available() else ["--cpu"])
    flags += [] if card is None else ["--default-device", str(card)]
    env = {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    return stack.enter_context(Server(folder / name, flags, PACKS, env))


def error(ours: Result, plain: Result) -> float:
    first, second = (torch.load(result.outputs["RigSave"]["saved"][0]) for result in (ours, plain))
    return float((first - second).abs().max())


def one_round(case: Case, main: Server, twin: Server, two_threads: Server | None) -> dict[str, float]:
    main.run(case.workflow(False, warm_up=True).nodes)  # each time, since either way may unload the other's weights
    plain = main.run(case.workflow(False).nodes)
    main.run(case.workflow(True, warm_up=True).nodes)
    ours = main.run(case.workflow(True).nodes)
    (report,) = ours.reports().values()
    figures = {"plain seconds": plain.seconds, "speed-up": plain.seconds / ours.seconds}
    if case.cached:
        skipped = 1 - 1 / report["speedup"] if "speedup" in report else report["skipped_blocks"] / report["blocks"]
        return figures | {"work skipped": skipped, "share gained": (1 - ours.seconds / plain.seconds) / skipped}
    if len(report["devices"]) != 2:
        raise SystemExit(f"The ranks were not used: {report['notices']}")
    figures["largest error"] = error(ours, plain)

    for server in (main, twin):
        server.run(case.workflow(False, warm_up=True).nodes)
    prompts = [(server, server.submit(case.workflow(False).nodes)) for server in (main, twin)]
    figures["ceiling"] = 2 * plain.seconds / max(server.wait(prompt).seconds for server, prompt in prompts)
    if two_threads:
        two_threads.run(case.workflow(False, warm_up=True).nodes)
        figures["two threads"] = plain.seconds / two_threads.run(case.workflow(False).nodes).seconds
    return figures


def show(name: str, case: Case, rounds: Sequence[dict[str, float]]) -> None:
    print(f"\n{name}: {case.about}")
    for figure in rounds[0]:
        values = [one[figure] for one in rounds]
        median = statistics.median(values)
        line = f"  {figure:14} {median:8.3g}  ({min(values):.3g} to {max(values):.3g})"
        if figure == ("share gained" if case.cached else "speed-up"):
            line += f"  target {case.target}: {'met' if median >= case.target else 'MISSED'}"
        print(line, flush=True)


def main() -> None:
    gpus = torch.cuda.device_count()
    known = cases(("cpu,cpu", "0,0", "0,1")[min(gpus, 2)])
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
        first, twin = start(stack, folder, "main", 1), start(stack, folder, "twin", 1, 1 if gpus > 1 else None)
        two_threads = None if gpus else start(stack, folder, "two", 2)
        for name in options.only:
            case = known[name]
            if not (path := folder / "models" / f"{case.file}.safetensors").exists():
                case.write(path)
            results[name] = [one_round(case, first, twin, two_threads) for _ in range(options.rounds)]
            show(name, case, results[name])
            for server in filter(None, (first, twin, two_threads)):
                server.get("/free", {"free_memory": True})
    (ROOT / "output").mkdir(exist_ok=True)
    (ROOT / "output" / "bench.json").write_text(json.dumps({"hardware": hardware, "rounds": results}, indent=1))


if __name__ == "__main__":
    main()
