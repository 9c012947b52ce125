"""Tests the ranks on this machine's cards, in bf16: first with torch alone, then every family in
ComfyUI.

A result passes if it is at most twice as far from the fp32 result as one process's bf16 result is.
Further arguments go to pytest, and leave out the cases with torch alone.
"""

import argparse
import os
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.comm.layout import Degrees
from ..core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from ..dev import ROOT
from . import plain, table

BOUND = 2


class Row(NamedTuple):
    """A line of the results: what was tested, and how its cases went."""

    name: str
    passed: int
    failed: int
    worst_error: str


_EAGER: Any = {"threshold": 9.0, "warmup_steps": 2}
_MODES = {
    "No cache": plain.Case(),
    "DBCache": plain.Case(cache=DBCacheSettings(**_EAGER)),
    "DBCache in RAM": plain.Case(cache=DBCacheSettings(**_EAGER, store="ram")),
    "DBPrune": plain.Case(cache=DBPruneSettings(**_EAGER)),
    "Windows": plain.Case(windows="device"),
    "Windows in RAM": plain.Case(windows="ram"),
}


def excess(result: Tensor, usual: Tensor, exact: Tensor) -> float:
    """Return the error of `result` as a multiple of the error of `usual`, both against `exact`."""
    error = (result.float() - exact).norm()
    usual_error = (usual.float() - exact).norm()
    return float((error / usual_error).nan_to_num(torch.inf))


def _row(name: str, figures: list[float]) -> Row:
    passed = sum(figure <= BOUND for figure in figures)
    return Row(name, passed, len(figures) - passed, f"{max(figures):.2f}")


def with_torch(ranks: plain.Ranks, count: int) -> Iterator[Row]:
    """Run the cases that need only torch.

    A case also fails if nothing was exchanged, or if a cache or the bands did nothing.
    """

    def figures(run: plain.Case, layouts: list[dict[str, int]]) -> Iterator[float]:
        usual = ranks.sample(run)
        exact = ranks.sample(replace(run, dtype=torch.float32))
        for degrees in layouts:
            result = ranks.sample(replace(run, degrees=degrees))
            worked = result.sent > 100 and bool(result.spared) == (run != plain.Case())
            figure = excess(result.output, usual.output, exact.output) if worked else torch.inf
            print(f"  {Degrees(**degrees).title}: {figure:.2f}", flush=True)
            yield figure

    for name, run in _MODES.items():
        print(name, flush=True)
        yield _row(f"{name}, on each axis", list(figures(run, plain.layouts(count))))
    yield _row(
        "PipeFusion, on an unchanged input",
        list(figures(plain.Case(still=True), [{"pipeline": 2, "bands": 3}])),
    )
    banded = ranks.decode(torch.bfloat16, count)
    whole = ranks.decode(torch.bfloat16, 1)
    exact = ranks.decode(torch.float32, 1)
    yield _row("A decoder in bands", [excess(banded, whole, exact)])


def in_comfyui(devices: tuple[str, ...], arguments: list[str], results: table.Table) -> bool:
    """Run ComfyUI's GPU tests, and return whether all passed.

    Each failure is written at once to a file beside the table.
    """
    import pytest

    outcomes: dict[str, Counter[str]] = defaultdict(Counter)
    figures: dict[str, list[float]] = defaultdict(list)
    failures = results.path.with_name("gpu-failures.txt")
    failures.unlink(missing_ok=True)

    class Collector:
        def pytest_runtest_logreport(self, report: Any) -> None:
            name = report.head_line.partition("[")[0].removeprefix("test_").replace("_", " ")
            if report.when == "call" or report.failed:
                outcomes[name][report.outcome] += 1
            figures[name] += [value for _, value in report.user_properties]
            worst = f"{max(figures[name]):.2f}" if figures[name] else ""
            results.put(
                name,
                (f"ComfyUI: {name}", outcomes[name]["passed"], outcomes[name]["failed"], worst),
            )
            if report.failed:
                with failures.open("a", encoding="utf-8") as file:
                    print(report.nodeid, report.longreprtext, "", sep="\n", file=file)

    os.environ["BLOCKSTRIDE_TEST_DEVICES"] = ",".join(devices[:2])
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # a machine's own Python may hold any
    os.chdir(ROOT)
    code = pytest.main(
        ["tests/hosts/comfy/test_gpu.py", "-v", "-p", "no:cacheprovider", *arguments], [Collector()]
    )
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        results.put("pytest", ("ComfyUI: pytest did not finish", 0, 1, ""))
    return bool(code == pytest.ExitCode.OK)


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py test", description=__doc__)
    table.add_options(parser)
    options, rest = parser.parse_known_args()
    devices = table.devices_of(options)
    header = "Test", "Passed", "Failed", f"Worst error, in times one process's (at most {BOUND})"
    results = table.Table(options, "gpu-tests", table.hardware(devices), header)
    failed = 0
    try:
        with closing(plain.Ranks(devices)) as ranks:
            if not rest:
                for row in with_torch(ranks, len(devices)):
                    results.put(row.name, row)
                    failed += row.failed
    except Exception as error:  # ComfyUI's cases still have something to tell
        traceback.print_exc()
        failed = 1
        results.put("torch", (f"With torch alone: {' '.join(repr(error).split())}", 0, 1, ""))
    if not options.torch_only and not in_comfyui(devices, rest, results):
        failed += 1
    results.finish()
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
