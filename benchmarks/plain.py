"""Times the engine with torch alone, on a plain transformer of Wan 1.3B's sizes.

ComfyUI's own costs are not in it.
"""

import argparse
import math
import statistics
from contextlib import closing
from dataclasses import replace

import torch

from ..core.comm.layout import Degrees
from ..core.optimizations.block_cache.settings import DBCacheSettings
from ..testbed import plain, table

_ROUNDS = 3


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py bench", description=__doc__)
    table.add_options(parser)
    options = parser.parse_args()
    devices = table.devices_of(options)
    run = plain.Case(depth=30, heads=12, head_width=128, hidden=8960, grid=(9, 30, 52))
    if "cpu" in devices:
        run = replace(run, dtype=torch.float32, depth=2, grid=(4, 8, 8))
    layouts = [*plain.layouts(len(devices)), {"pipeline": 2, "bands": 4}]
    ways = {Degrees(**degrees).title: replace(run, degrees=degrees) for degrees in layouts}
    ways["DBCache that skips nothing"] = replace(
        run, cache=DBCacheSettings(threshold=1e-9, warmup_steps=0)
    )
    ways["DBCache that skips two steps"] = replace(
        run, cache=DBCacheSettings(threshold=9, warmup_steps=2)
    )
    ways["Windows in three steps"] = replace(run, windows="device")
    gains: dict[str, list[float]] = {name: [] for name in ways}
    what = (
        f"{run.steps} steps of {run.depth} blocks on {math.prod(run.grid):,} tokens in "
        f"{str(run.dtype)[6:]}"
    )
    caption = f"{table.hardware(devices)} {what}. Medians of up to {_ROUNDS} rounds."
    results = table.Table(options, "bench-torch", caption, ("Way", "Speed-up", "Range"))
    with closing(plain.Ranks(devices)) as ranks:
        for way in ways.values():  # loads the kernels
            ranks.sample(replace(way, depth=min(run.depth, 8), steps=2))
        for _ in range(_ROUNDS):
            seconds = ranks.sample(run).seconds
            results.put("", (f"One rank, in {seconds:.2f} s", 1, ""))
            for name, way in ways.items():
                speedups = gains[name]
                speedups.append(seconds / ranks.sample(way).seconds)
                print(f"{name}: {speedups[-1]:.3f}", flush=True)
                results.put(
                    name,
                    (
                        name,
                        f"{statistics.median(speedups):.3f}",
                        f"{min(speedups):.3f} to {max(speedups):.3f}",
                    ),
                )
    results.finish()


if __name__ == "__main__":
    main()
