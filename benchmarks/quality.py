"""Plots the caches' PSNR against work and against wall-clock time, beside ComfyUI's own caches and fewer steps.

A rival is scored by the best of all its settings on the very seeds that are scored, so it is tuned in its own favour.
"""

import argparse
import json
import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from fnmatch import fnmatch
from itertools import product

import numpy as np
import torch
from PIL import Image

from ..core.chart import chart
from ..dev import ROOT
from .contenders import Contest, Point, Scene
from .subjects import Subject

METHODS = "Auto Cache", "tuned plan", "DBCache", "DBPrune", "EasyCache", "LazyCache", "fewer steps"
_SHIFTS = {"demo": 8.0, "rough": 3.0, "flux": math.exp(1.15), "minimax": 12.0}
_LTX = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0]
_TARGETS = {  # at a speed-up, a method and its lead in dB over another
    "demo-28-cfg1-*": [
        *((times, "Auto Cache", "EasyCache", 15) for times in (2, 3)),
        *((times, "Auto Cache", "fewer steps", 4) for times in (2, 3)),
        (3, "tuned plan", "Auto Cache", 3),
    ],
    "demo-8-cfg1-*": [(2, "Auto Cache", "EasyCache", 8), (2, "Auto Cache", "fewer steps", 0)],
}  # fmt: skip


def shifted(model: str, steps: int) -> list[float]:
    shift = _SHIFTS[model]
    return [shift * time / (1 + (shift - 1) * time) for time in np.linspace(1, 0, steps + 1).tolist()]


def scenes() -> dict[str, Scene]:
    plain = [("demo", *rest) for rest in product((8, 28, 50), (1, 4), ("euler", "res_multistep"))]
    others = (8, 1, "euler"), (28, 1, "euler"), (28, 1, "res_multistep"), (28, 4, "euler")
    plain += [(model, *rest) for model in ("flux", "rough") for rest in others] + [("minimax", 20, 1, "res_multistep")]
    found = {f"{m}-{n}-cfg{cfg}-{sampler}": Scene(m, [shifted(m, n)], cfg, sampler) for m, n, cfg, sampler in plain}
    for name in (name for name in found for pattern in _TARGETS if fnmatch(name, pattern)):
        found[name] = replace(found[name], seeds=16)
    for half in (2, 10):
        sigmas = shifted("demo", 2 * half)
        found[f"demo-wan22-{half}+{half}"] = Scene("demo", [sigmas[: half + 1], sigmas[half:]])
    return found | {f"{model}-ltx23": Scene(model, [_LTX]) for model in ("demo", "flux")}


def front(points: Sequence[Point], method: str, axis: str = "work", stream: int = 0) -> list[tuple[float, float]]:
    """The method's points that no other of its points beats in both speed and quality."""
    best: list[tuple[float, float]] = []
    for speed, score in sorted(
        ((getattr(p, axis), p.psnr[stream]) for p in points if p.method == method), reverse=True
    ):
        if speed > 1 and (not best or score > best[0][1]):
            best.insert(0, (speed, score))
    return best


def at(points: Sequence[Point], method: str, work: float, stream: int = 0) -> float:
    """Between its own points. A rival that can't go so fast keeps the score of its fastest, and ours has none."""
    line = front(points, method, stream=stream)
    if method.startswith("DB") and line and line[-1][0] < work:
        return math.nan
    return float(np.interp(math.log(work), [math.log(x) for x, _ in line], [y for _, y in line])) if line else math.nan


def show(name: str, scene: Scene, points: Sequence[Point]) -> None:
    """Each row is at the work that Auto Cache really did."""
    print(f"\n{name}\n  {'asked':6}{'work':>6}{'clock':>7}" + "".join(f"{method:>13}" for method in METHODS))
    asked = {point.setting: point for point in points if point.method == "Auto Cache"}
    for point in (asked["2"], asked["3"]):
        for stream, own in enumerate(point.psnr):
            scores = [own, *(at(points, method, point.work, stream) for method in METHODS[1:])]
            cells = "".join(f"{score:13.1f}".replace("nan", "  -") for score in scores)
            print(f"  {point.setting:6}{point.work:6.2f}{point.clock:7.2f}{cells}{'  audio' * stream}")
    same = [point for point in points if (point.method, point.setting) == ("fewer steps", scene.sampler)]
    for point in (point for point in points if point.setting == "default"):
        fewer = at(same, "fewer steps", point.work)
        print(f"  {point.method}'s defaults: {point.work:.2f}x, {point.psnr[0]:.1f} dB; fewer steps {fewer:.1f} dB")
    for times, method, rival, lead in (one for key, some in _TARGETS.items() if fnmatch(name, key) for one in some):
        gap = at(points, method, asked[str(times)].work) - at(points, rival, asked[str(times)].work)
        print(f"  {times}x, {method} over {rival}: {gap:+.1f} dB, target {lead}: {'met' if gap >= lead else 'MISSED'}")


def plot(name: str, points: Sequence[Point]) -> Image.Image:
    axes = {"work": "times fewer blocks run", "clock": "times less wall-clock time"}
    rows = []
    for stream in range(len(points[0].psnr)):
        quality = "PSNR of the audio, dB" if stream else "PSNR, dB"
        lines = ({m: [p for p in front(points, m, axis, stream) if p[0] < 5] for m in METHODS} for axis in axes)
        charts = (chart(name, (x, quality), one) for x, one in zip(axes.values(), lines, strict=True))
        rows.append(np.hstack([np.asarray(one) for one in charts]))
    return Image.fromarray(np.vstack(rows))


def main() -> None:
    known = scenes()
    parser = argparse.ArgumentParser(prog="dev.py quality", description=__doc__, epilog=f"Scenes: {', '.join(known)}")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'demo-28-*'")
    patterns = parser.parse_args().only
    if not (names := [name for name in known if any(fnmatch(name, pattern) for pattern in patterns)]):
        parser.error("no scene has such a name; --help lists them")
    logging.disable(logging.WARNING)
    (folder := ROOT / "output" / "quality").mkdir(parents=True, exist_ok=True)
    with torch.inference_mode():
        for name in names:
            points = list(Contest(Subject(known[name].model, known[name].seeds), known[name]).points())
            (folder / f"{name}.json").write_text(json.dumps([asdict(point) for point in points], indent=1))
            plot(name, points).save(folder / f"{name}.png")
            show(name, known[name], points)


if __name__ == "__main__":
    main()
