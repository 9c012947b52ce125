"""Measures Blockstride against the plain workflow, through real ComfyUI servers.

Each round runs every way once, one after another. A figure is the median of the rounds' own ratios,
with their range. From six rounds on, the median's own uncertainty follows.
"""

import argparse
import math
import statistics
import tempfile
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from ..core.comm.cards import local_device
from ..demo.server import Failed, Server
from ..dev import ROOT, link
from ..testbed import table
from . import cheaper_steps, exchange, full_size, measures, sparse, stack, stages, steps
from .cases import Case, cases

PACKS = {"blockstride": ROOT, "testbed": ROOT / "testbed" / "pack"}
_GPU_CASES = (
    *full_size.NAMES,
    "bake-wan",
    "stack-wan",
    "wan",
    "idle-dbcache",
    "cfg-wan",
    "flux",
    "overhead-flux",
    "upscale-clip",
    "sparse",
    "nothing-chosen",
)
# These give the same figures every time, so one round is enough.
_REPEATABLE_MEASURES = (
    "weights",
    "peak",
    "mapped",
    "held",
    "sparse_error",
    "upscale_memory",
    "baking_cost",
)
_COLUMNS = ("Case", "Way", "Figure", "Median", "Range", "Target")
_GPU_SECONDS = 480  # no case starts after this, so that the last ends within ten minutes


def _cases(devices: str) -> dict[str, Case]:
    """Return the cases of all modules, by name."""
    all_cases = cases(devices)
    for module in (stack, stages, steps, cheaper_steps, sparse, exchange, full_size):
        all_cases |= module.cases(devices)
    return all_cases


def server(
    folder: Path,
    cpu: bool,
    *extra_flags: str,
    card: int | None = None,
    threads: int = 1,
    exact_memory: bool = False,
) -> Server:
    """Start a ComfyUI server that shares the models in `folder` with the other servers."""
    base = Path(tempfile.mkdtemp(dir=folder))
    link(base / "models", folder / "models")
    device_flags = ["--cpu"] if cpu else ["--bf16-unet", "--bf16-vae"]
    flags = ["--use-pytorch-cross-attention", *device_flags, *extra_flags]
    if card is not None:
        flags += ["--default-device", str(card)]
    env = {}
    if cpu:
        env["OMP_NUM_THREADS"] = str(threads)
        env["MKL_NUM_THREADS"] = str(threads)
    if exact_memory:
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that glibc gives freed tensors back
    return Server(base, flags, PACKS, env)


def _values(rounds: Sequence[measures.Round], way: str, figure: str) -> list[float]:
    return [figures[way][figure] for figures in rounds]


def _add_planner_share(case: Case, rounds: Sequence[measures.Round]) -> None:
    """Compare the planner with the layout that is best over all rounds, not each one's luckiest."""
    layouts = [way for way in case.ways if way != "planner"]
    best = max(
        layouts,
        key=lambda way: statistics.median(_values(rounds, way, "speed-up")),
        default="planner",
    )
    for figures in rounds:
        planner = figures["planner"]
        planner["share of the best"] = planner["speed-up"] / figures[best]["speed-up"]


def _format_range(values: Sequence[float]) -> str:
    if len(values) == 1:
        return "one round"
    text = f"{min(values):.3g} to {max(values):.3g}"
    if len(values) > 5:
        # This is twice the standard error of a median.
        uncertainty = 2.5 * statistics.stdev(values) / math.sqrt(len(values))
        text += f", ±{uncertainty:.2g}"
    return text


def rows_of(case: Case, rounds: Sequence[measures.Round]) -> Iterator[tuple[str, ...]]:
    """Yield a row for each figure: the way, the figure's name, median, range and verdict."""
    if "planner" in case.ways:
        _add_planner_share(case, rounds)
    for way, figures in rounds[0].items():
        target = case.ways[way].target if way in case.ways else None
        for figure in figures:
            values = _values(rounds, way, figure)
            median = statistics.median(values)
            verdict = ""
            if target and figure == list(figures)[-1]:
                met = median <= target if figure in measures.AT_MOST else median >= target
                verdict = f"{target}: {'met' if met else 'MISSED'}"
            yield way, figure, f"{median:.4g}", _format_range(values), verdict


def _rounds(
    case: Case, servers: measures.Servers, count: int, deadline: float
) -> Iterator[measures.Round]:
    """Yield at least one round, and start no further one that would end after the deadline."""
    start = time.monotonic()
    modules = (measures, full_size, stack, steps, cheaper_steps, sparse, exchange)
    measure = next(
        getattr(module, case.measure) for module in modules if hasattr(module, case.measure)
    )
    if case.measure in _REPEATABLE_MEASURES:
        count = 1
    for done in range(1, count + 1):
        yield measure(case, servers)
        seconds_per_round = (time.monotonic() - start) / done
        if time.monotonic() + seconds_per_round > deadline:
            break


def _run(name: str, case: Case, rounds: Iterator[measures.Round], results: table.Table) -> bool:
    """Run a case, updating the table after each round, and return whether it succeeded."""
    title = f"{name}: {case.subject.about}"
    finished_rounds = []
    rows = []
    try:
        for figures in rounds:
            finished_rounds.append(figures)
            rows = list(rows_of(case, finished_rounds))
            titled_rows = [(title if index == 0 else "", *row) for index, row in enumerate(rows)]
            results.put(name, *titled_rows)
    except (Failed, SystemExit) as error:  # the other cases still have something to tell
        traceback.print_exc()
        results.put(
            f"{name} failed",
            (title, "", f"FAILED: {' '.join(str(error).split())[-500:]}", "", "", ""),
        )
        return False
    for row in rows:
        print("  {:14} {:30} {:>8}  {:26} {}".format(*row), flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    table.add_options(parser)
    parser.add_argument("--only", nargs="+", choices=_cases("cpu,cpu"))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    options = parser.parse_args()
    devices = table.devices_of(options)[:2]
    known = _cases(",".join(devices))
    cpu = "cpu" in devices
    precision = "fp32, one thread a rank" if cpu else "bf16"
    caption = f"{table.hardware(devices)} {precision}. The ceiling is two plain runs at once."
    requested = options.only or (_GPU_CASES if options.gpu else known)
    names = [name for name in requested if name in known]
    end = time.monotonic() + (_GPU_SECONDS if options.gpu and not options.only else math.inf)
    print(caption, flush=True)

    results = table.Table(options, "bench", caption, _COLUMNS)
    failed = False
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (folder / "models").mkdir()
        start = partial(server, folder, cpu)
        second_card = local_device(devices[1]).index or None
        servers = measures.Servers(
            main=exits.enter_context(start()),
            twin=exits.enter_context(start(card=second_card)),
            two_threads=exits.enter_context(start(threads=2)) if cpu else None,
            fresh=partial(start, exact_memory=True),
        )
        for done, name in enumerate(names):
            case = known[name]
            seconds_left = end - time.monotonic()
            if seconds_left < 0:
                results.put(name, (name, "", "not run, for lack of time", "", "", ""))
                continue
            print(f"\n{name}: {case.subject.about}", flush=True)
            path = folder / "models" / f"{case.subject.file}.safetensors"
            if not path.exists():
                case.subject.write(path)
            deadline = time.monotonic() + seconds_left / (len(names) - done)
            if not _run(name, case, _rounds(case, servers, options.rounds, deadline), results):
                failed = True
            for running in (servers.main, servers.twin, servers.two_threads):
                if running is not None:
                    running.get("/free", {"free_memory": True})
    results.finish()
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
