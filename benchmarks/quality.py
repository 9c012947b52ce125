"""Scores Auto Cache beside fewer steps and evenly spaced forecasts, and in some scenes beside all other caches.

A rival is scored by the best of all its settings on the very seeds that are scored, so it is tuned in its own favour.
"""

import argparse
import json
import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from fnmatch import fnmatch
from itertools import product

import numpy as np
import torch
from PIL import Image

from ..core.base.chart import chart
from ..dev import ROOT
from .contenders import Contest, Point, Scene
from .subjects import Subject, shifted

BASELINES = "Auto Cache", "fewer steps", "even spacing"
METHODS = *BASELINES, "best solver", "tuned plan", "DBCache", "DBPrune", "EasyCache", "LazyCache"
_LTX = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0]
_STEPS, _NOISY = (8, 12, 20, 28, 50), ("euler_ancestral", "dpmpp_2m_sde")
_WITH_RIVALS = "ddpm-20-normal-euler", "flux-8-cfg1-*", "*-28-cfg1-euler", "minimax-*"


def scenes() -> dict[str, Scene]:
    real = [
        *product(_STEPS, ("normal", "karras"), ["euler"]),
        *product((20, 50), ["ddim_uniform"], ["ddim"]),
    ]
    real += product([20], ("normal", "karras"), ("dpmpp_2m", *_NOISY))
    found = {
        f"ddpm-{n}-{by}-{name}": Scene("ddpm", [range(n + 1)], 1, name, 4, by)
        for n, by, name in real
    }
    flows = [
        *product(("demo", "flux"), _STEPS, [1], ["euler"]),
        *product(("demo", "flux"), (8, 28), [4], ["euler"]),
    ]
    flows += product(("demo", "flux"), [20], [1], ("res_multistep", *_NOISY))
    flows += product(("demo", "flux"), (14, 20), [4], ["euler"])
    flows += [
        ("rough", 8, 1, "euler"),
        ("rough", 28, 1, "euler"),
        ("minimax", 20, 1, "res_multistep"),
    ]
    found |= {
        f"{m}-{n}-cfg{cfg}-{sampler}": Scene(m, [shifted(m, n)], cfg, sampler)
        for m, n, cfg, sampler in flows
    }
    for half in (2, 10):
        sigmas = shifted("demo", 2 * half)
        found[f"demo-wan22-{half}+{half}"] = Scene("demo", [sigmas[: half + 1], sigmas[half:]])
    return found | {f"{model}-ltx23": Scene(model, [_LTX]) for model in ("demo", "flux")}


def targets(scene: Scene, speedup: float) -> Iterator[tuple[str | None, float]]:
    """For a trained model: a method and Auto Cache's least lead over it in dB, or None and its least score."""
    steps = len(scene.slices[0]) - 1
    if scene.model not in ("ddpm", "demo", "flux") or len(scene.slices) > 1:
        return
    yield from (("fewer steps", -1), ("even spacing", -2))
    if scene.sampler in _NOISY:
        yield from [(None, 32)] * (speedup == 1.5)
    elif speedup == 2 and steps >= 20:
        yield "fewer steps", 5 if scene.sampler == "ddim" else 10
    elif speedup == 2 and steps == 8:
        yield from (("fewer steps", 6), ("best solver", 0))


def front(
    points: Sequence[Point], method: str, axis: str = "work", stream: int = 0
) -> list[tuple[float, float]]:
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
    return (
        float(np.interp(math.log(work), [math.log(x) for x, _ in line], [y for _, y in line]))
        if line
        else math.nan
    )


def show(name: str, scene: Scene, points: Sequence[Point]) -> Iterator[bool]:
    """Each row is at the work that Auto Cache really did. Yields whether each target is met."""
    methods = [method for method in METHODS if any(point.method == method for point in points)]
    print(
        f"\n{name}\n  {'asked':6}{'work':>6}{'clock':>7}"
        + "".join(f"{method:>13}" for method in methods)
    )
    for point in (point for point in points if point.method == "Auto Cache"):
        beside = {other.method: other.psnr for other in points if other.setting == point.setting}
        for stream, own in enumerate(point.psnr):
            scores = {
                m: beside[m][stream] if m in BASELINES else at(points, m, point.work, stream)
                for m in methods
            }
            cells = "".join(f"{score:13.1f}".replace("nan", "  -") for score in scores.values())
            print(
                f"  {point.setting:6}{point.work:6.2f}{point.clock:7.2f}{cells}{'  audio' * stream}"
            )
            for rival, least in targets(scene, float(point.setting)):
                lead = own - (scores[rival] if rival else 0)
                if lead < least:
                    print(
                        f"    MISSED: {lead:+.1f} dB over {rival or 'nothing'}, for a target of {least:+}"
                    )
                yield lead >= least
    same = [
        point for point in points if (point.method, point.setting) == ("best solver", scene.sampler)
    ]
    for point in (point for point in points if point.setting == "default"):
        fewer = at(same, "best solver", point.work)
        print(
            f"  {point.method}'s defaults: {point.work:.2f}x, {point.psnr[0]:.1f} dB; fewer steps {fewer:.1f} dB"
        )


def measure(name: str, scene: Scene, rivals: bool) -> list[Point]:
    contest = Contest(Subject(scene.model, scene.seeds), scene)
    if rivals and any(fnmatch(name, pattern) for pattern in _WITH_RIVALS):
        return [*contest.baselines(), *contest.solvers(), *contest.rivals()]
    return [*contest.baselines(), *contest.solvers([2.0] * (len(scene.slices[0]) == 9))]


def plot(name: str, points: Sequence[Point]) -> Image.Image:
    axes = {"work": "times fewer blocks run", "clock": "times less wall-clock time"}
    rows = []
    for stream in range(len(points[0].psnr)):
        quality = "PSNR of the audio, dB" if stream else "PSNR, dB"
        lines = (
            {m: [p for p in front(points, m, axis, stream) if p[0] < 5] for m in METHODS}
            for axis in axes
        )
        charts = (
            chart(name, (x, quality), one) for x, one in zip(axes.values(), lines, strict=True)
        )
        rows.append(np.hstack([np.asarray(one) for one in charts]))
    return Image.fromarray(np.vstack(rows))


def main() -> None:
    known = scenes()
    parser = argparse.ArgumentParser(
        prog="dev.py quality", description=__doc__, epilog=f"Scenes: {', '.join(known)}"
    )
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'demo-28-*'"
    )
    parser.add_argument(
        "--baselines", action="store_true", help="leave out the other caches, which take longest"
    )
    options = parser.parse_args()
    patterns, met = options.only, list[bool]()
    if not (
        names := [name for name in known if any(fnmatch(name, pattern) for pattern in patterns)]
    ):
        parser.error("no scene has such a name; --help lists them")
    logging.disable(logging.WARNING)
    (folder := ROOT / "output" / "quality").mkdir(parents=True, exist_ok=True)
    with torch.inference_mode():
        for name in names:
            points = measure(name, known[name], not options.baselines)
            (folder / f"{name}.json").write_text(
                json.dumps([asdict(point) for point in points], indent=1)
            )
            plot(name, points).save(folder / f"{name}.png")
            met += show(name, known[name], points)
    print(f"\n{sum(met)} of {len(met)} targets are met.")


if __name__ == "__main__":
    main()
