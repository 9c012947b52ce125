"""Measures Blockstride against the plain workflow, through real ComfyUI servers.

Each round runs every way once, one after another. A figure is the median of the rounds' own ratios, with their range.
From six rounds on, the median's own uncertainty follows.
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

from ..core.comm.cards import own_device
from ..demo.server import Failed, Server
from ..dev import ROOT, link
from ..testbed import table
from . import exchange, full_size, measures, sparse, stack, stages, steps
from .cases import Case, cases

PACKS = {"blockstride": ROOT, "testbed": ROOT / "testbed" / "pack"}
_ON_CARDS: tuple[str, ...] = (
    *full_size.NAMES,
    "stack-wan",
    "wan",
    "idle-dbcache",
    "cfg-wan",
    "flux",
    "overhead-flux",
    "sparse",
)
_ON_CARDS += ("nothing-chosen",)
_GPU_SECONDS = 480  # no case starts after this, so that the last ends within ten minutes


def _cases(devices: str) -> dict[str, Case]:
    others = (
        module.cases(devices) for module in (stack, stages, steps, sparse, exchange, full_size)
    )
    return cases(devices) | {name: case for some in others for name, case in some.items()}


def server(
    folder: Path,
    cpu: bool,
    *more: str,
    card: int | None = None,
    threads: int = 1,
    exact_memory: bool = False,
) -> Server:
    base = Path(tempfile.mkdtemp(dir=folder))
    link(base / "models", folder / "models")
    flags = [
        "--use-pytorch-cross-attention",
        *(["--cpu"] if cpu else ["--bf16-unet", "--bf16-vae"]),
        *more,
    ]
    flags += [] if card is None else ["--default-device", str(card)]
    env = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads)) if cpu else {}
    env |= (
        {"MALLOC_MMAP_THRESHOLD_": "65536"} if exact_memory else {}
    )  # so that glibc gives freed tensors back
    return Server(base, flags, PACKS, env)


def rows_of(case: Case, rounds: Sequence[measures.Round]) -> Iterator[tuple[str, ...]]:
    """The way, the figure's name, its median and range, and the verdict."""

    def values(way: str, figure: str) -> list[float]:
        return [one[way][figure] for one in rounds]

    if (
        "planner" in case.ways
    ):  # the best layout is the best over all rounds, not the luckiest of each
        best = max(
            case.ways,
            key=lambda way: statistics.median(values(way, "speed-up")) * (way != "planner"),
        )
        for one in rounds:
            one["planner"]["share of the best"] = one["planner"]["speed-up"] / one[best]["speed-up"]
    for way, figures in rounds[0].items():
        for figure in figures:
            median, target = (
                statistics.median(values(way, figure)),
                way in case.ways and case.ways[way].target,
            )
            verdict, span = "", f"{min(values(way, figure)):.3g} to {max(values(way, figure)):.3g}"
            if len(rounds) > 5:  # twice the standard error of a median
                span += (
                    f", ±{2.5 * statistics.stdev(values(way, figure)) / math.sqrt(len(rounds)):.2g}"
                )
            if target and figure == list(figures)[-1]:
                met = median <= target if figure in measures.AT_MOST else median >= target
                verdict = f"{target}: {'met' if met else 'MISSED'}"
            yield way, figure, f"{median:.4g}", span if len(rounds) > 1 else "one round", verdict


def _rounds(
    case: Case, servers: measures.Servers, count: int, deadline: float
) -> Iterator[measures.Round]:
    """At least one. No further one starts that would end after the deadline."""
    homes, start = (measures, full_size, stack, steps, sparse, exchange), time.monotonic()
    measure = next(vars(home)[case.measure] for home in homes if case.measure in vars(home))
    for done in range(
        1, 2 if case.measure in ("weights", "peak", "mapped", "held", "sparse_error") else count + 1
    ):  # memory does not wander
        yield measure(case, servers)
        if time.monotonic() + (time.monotonic() - start) / done > deadline:
            break


def _run(name: str, case: Case, rounds: Iterator[measures.Round], results: table.Table) -> bool:
    """Whether it ran. The table follows each round."""
    title, done, rows = f"{name}: {case.subject.about}", [], []
    try:
        for one in rounds:
            done.append(one)
            rows = list(rows_of(case, done))
            results.put(name, *(("" if at else title, *row) for at, row in enumerate(rows)))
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
    known, cpu, caption = _cases(",".join(devices)), "cpu" in devices, table.hardware(devices)
    caption += (
        f" {'fp32, one thread a rank' if cpu else 'bf16'}. The ceiling is two plain runs at once."
    )
    names = [
        name for name in options.only or (_ON_CARDS if options.gpu else known) if name in known
    ]
    end = time.monotonic() + (_GPU_SECONDS if options.gpu and not options.only else math.inf)
    print(caption, flush=True)

    results, failed = (
        table.Table(
            options, "bench", caption, ("Case", "Way", "Figure", "Median", "Range", "Target")
        ),
        False,
    )
    with ExitStack() as exits:
        folder = Path(exits.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        (folder / "models").mkdir()
        start = partial(server, folder, cpu)
        pair = [
            exits.enter_context(start(card=card))
            for card in (None, own_device(devices[1]).index or None)
        ]
        two_threads = exits.enter_context(start(threads=2)) if cpu else None
        servers = measures.Servers(pair[0], pair[1], two_threads, partial(start, exact_memory=True))
        for done, name in enumerate(names):
            case, left = known[name], end - time.monotonic()
            if left < 0:
                results.put(name, (name, "", "not run, for lack of time", "", "", ""))
                continue
            print(f"\n{name}: {case.subject.about}", flush=True)
            if not (path := folder / "models" / f"{case.subject.file}.safetensors").exists():
                case.subject.write(path)
            rounds = _rounds(
                case, servers, options.rounds, time.monotonic() + left / (len(names) - done)
            )
            failed |= not _run(name, case, rounds, results)
            for one in filter(None, (*pair, two_threads)):
                one.get("/free", {"free_memory": True})
    results.finish()
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
