"""The time and memory of a whole Wan 2.1 1.3B with each node, in int8, and on a card that is too
small for it.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from ..demo.server import Result, Server
from ..testbed import models
from .cases import Case, Inputs, Subject, Way, wan
from .measures import Round, Servers

NAMES = (
    "full-auto",
    "full-dbcache",
    "full-dbprune",
    "full-ranks",
    "full-int8",
    "full-compile",
    "full-small-card",
)
_SMALL_CARD = 2.5  # GiB, for 2.6 of weights


def _in_use(server: Server) -> int:
    """Return the bytes in use on the first GPU, or in RAM if there is none.

    The driver counts them, since torch's count misses the ranks and dynamic VRAM.
    """
    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        return total - free
    host = psutil.Process(server.process.pid)
    return sum(process.memory_info().rss for process in (host, *host.children()))


def _measured(
    server: Server, case: Case, node: Inputs | None = None
) -> tuple[Result, dict[str, float]]:
    """Return a run and its figures, after a first run that loads and compiles.

    Memory is counted from before both, with all models unloaded.
    """
    server.get("/free", {"free_memory": True})
    time.sleep(1)  # it answers before it frees
    before = peak = _in_use(server)
    with ThreadPoolExecutor(1) as thread:
        runs = [
            thread.submit(server.run, stage.workflow(node))
            for stage in (replace(case, steps=1), case)
        ]
        while not runs[-1].done():
            peak = max(peak, _in_use(server))
            time.sleep(0.02)
    first, result = (run.result() for run in runs)
    return result, {
        "seconds for a first step": first.seconds,
        "MB at the peak": (peak - before) / 1e6,
    }


def _beside_plain(server: Server, case: Case, plain: Case) -> Round:
    stock, figures = _measured(server, plain)
    by_way: Round = {"plain": figures | {"seconds": stock.seconds}}
    for name, way in case.ways.items():
        result, figures = _measured(server, case, way.node)
        for report in result.reports().values():
            if report["notices"]:
                print(f"  {name}: {' '.join(report['notices'])}", flush=True)
            if len(report.get("devices", "ok")) != 2 or not report.get("skipped_blocks", 1):
                raise SystemExit(f"The node was not used: {report['notices']}")
        actual, expected = (
            torch.load(run.outputs["RigSave"]["saved"][0]) for run in (result, stock)
        )
        figures["relative error"] = float((actual - expected).norm() / expected.norm())
        by_way[name] = figures | {"speed-up": stock.seconds / result.seconds}
    return by_way


def full_size(case: Case, servers: Servers) -> Round:
    """The plain run is always in the file's own precision."""
    subject = replace(case.subject, file=case.subject.file.removesuffix("_int8"))
    return _beside_plain(servers.main, case, replace(case, subject=subject))


def small_card(case: Case, servers: Servers) -> Round:
    """ComfyUI is told to leave most of the card alone, so dynamic VRAM fetches weights in every
    step.
    """
    spare = torch.cuda.mem_get_info()[0] / 2**30 - _SMALL_CARD if torch.cuda.is_available() else 0
    with servers.fresh("--reserve-vram", f"{spare:.2f}") as server:
        return _beside_plain(server, case, case)


def _int8_twin(subject: Subject) -> Subject:
    """Return the model in int8, in a file beside its own. The plain run loads that one."""

    def quantise(path: Path) -> None:
        source = path.with_stem(path.stem.removesuffix("_int8"))
        if not source.exists():
            subject.write(source)
        models.quantised(source, path, "int8_tensorwise")

    return replace(subject, file=f"{subject.file}_int8", write=quantise)


def cases(devices: str) -> dict[str, Case]:
    """A CPU only rehearses them, on a few blocks."""
    subject = wan("wan", 4, 1, 16, 16) if "cpu" in devices else wan("deep_wan", 30, 9, 60, 104)

    def case(kind: str, **node: object) -> Case:
        return Case("full_size", subject, {kind: Way(node)}, steps=8, kind=kind)

    eager = {"threshold": 10.0, "warmup_steps": 2}  # random weights say nothing about when to skip
    dbcache = case("DBCache", **eager)
    int8_ways = {"int8": Way({}), "int8, DBCache": Way(eager)}
    int8 = replace(dbcache, subject=_int8_twin(subject), ways=int8_ways)
    if "cpu" in devices:  # without an int8 kernel, a step takes about 60 times as long
        int8 = replace(int8, subject=_int8_twin(wan("wan", 4, 1, 4, 4)), steps=4, text=8)
    in_order = [
        case("AutoCache", speedup=2.0),
        dbcache,
        case("DBPrune", **eager, memory_gb=8.0),
        case("ParallelConfig", devices=devices, ulysses=2),
        int8,
        case("Compile", backend="inductor"),
        replace(dbcache, measure="small_card"),
    ]
    return dict(zip(NAMES, in_order, strict=True))
