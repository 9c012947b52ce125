"""Scores Auto Cache beside fewer steps and evenly spaced forecasts, and in some scenes beside all
other caches.

A rival is scored by the best of all its settings on the very seeds that are scored, so it is tuned
in its own favour.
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

from ..core.base.chart import line_chart
from ..dev import ROOT
from .contenders import Contest, Point, Scene
from .subjects import Subject, shifted

BASELINES = "Auto Cache", "fewer steps", "even spacing"
METHODS = *BASELINES, "best solver", "tuned plan", "DBCache", "DBPrune", "EasyCache", "LazyCache"
_LTX = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0]
_STEPS = (8, 12, 20, 28, 50)
_NOISY = ("euler_ancestral", "dpmpp_2m_sde")
_WITH_RIVALS = "ddpm-20-normal-euler", "flux-8-cfg1-*", "*-28-cfg1-euler", "minimax-*"


def scenes() -> dict[str, Scene]:
    """Return all scenes by name."""
    by_name = {}
    ddpm_settings = [
        *product(_STEPS, ("normal", "karras"), ["euler"]),
        *product((20, 50), ["ddim_uniform"], ["ddim"]),
        *product([20], ("normal", "karras"), ("dpmpp_2m", *_NOISY)),
    ]
    for steps, scheduler, sampler in ddpm_settings:
        scene = Scene(
            "ddpm", [range(steps + 1)], cfg=1, sampler=sampler, seeds=4, scheduler=scheduler
        )
        by_name[f"ddpm-{steps}-{scheduler}-{sampler}"] = scene

    trained = ("demo", "flux")
    flow_settings = [
        *product(trained, _STEPS, [1], ["euler"]),
        *product(trained, (8, 28), [4], ["euler"]),
        *product(trained, [20], [1], ("res_multistep", *_NOISY)),
        *product(trained, (14, 20), [4], ["euler"]),
        ("rough", 8, 1, "euler"),
        ("rough", 28, 1, "euler"),
        ("minimax", 20, 1, "res_multistep"),
    ]
    for model, steps, cfg, sampler in flow_settings:
        scene = Scene(model, [shifted(model, steps)], cfg, sampler)
        by_name[f"{model}-{steps}-cfg{cfg}-{sampler}"] = scene
    for half in (2, 10):
        sigmas = shifted("demo", 2 * half)
        by_name[f"demo-wan22-{half}+{half}"] = Scene("demo", [sigmas[: half + 1], sigmas[half:]])
    for model in trained:
        by_name[f"{model}-ltx23"] = Scene(model, [_LTX])
    return by_name


def targets(scene: Scene, speedup: float) -> Iterator[tuple[str | None, float]]:
    """Yield a trained model's targets.

    Each is a method and Auto Cache's least lead over it in dB, or None and Auto Cache's least
    score.
    """
    steps = len(scene.slices[0]) - 1
    if scene.model not in ("ddpm", "demo", "flux") or len(scene.slices) > 1:
        return
    yield "fewer steps", -1
    yield "even spacing", -2
    if scene.sampler in _NOISY:
        if speedup == 1.5:
            yield None, 32
    elif speedup == 2 and steps >= 20:
        yield "fewer steps", 5 if scene.sampler == "ddim" else 10
    elif speedup == 2 and steps == 8:
        yield "fewer steps", 6
        yield "best solver", 0


def front(
    points: Sequence[Point], method: str, axis: str = "work", stream: int = 0
) -> list[tuple[float, float]]:
    """Return a method's Pareto front as (speed-up, PSNR) pairs, slowest first."""
    candidates = [
        (getattr(point, axis), point.psnr[stream]) for point in points if point.method == method
    ]
    best: list[tuple[float, float]] = []
    best_score = -math.inf
    for speed, score in sorted(candidates, reverse=True):
        if speed > 1 and (not best or score > best_score):
            best.insert(0, (speed, score))
            best_score = score
    return best


def score_at(points: Sequence[Point], method: str, work: float, stream: int = 0) -> float:
    """Return a method's PSNR at this speed-up, interpolated along its Pareto front.

    A rival that can't go so fast keeps the score of its fastest point. Blockstride's own block
    caches get NaN instead.
    """
    line = front(points, method, stream=stream)
    if not line:
        return math.nan
    speeds, scores = zip(*line, strict=True)
    if method.startswith("DB") and speeds[-1] < work:
        return math.nan
    return float(np.interp(math.log(work), [math.log(speed) for speed in speeds], scores))


def show(name: str, scene: Scene, points: Sequence[Point]) -> Iterator[bool]:
    """Print a scene's table, and yield whether each target is met.

    Each row compares the methods at the work that Auto Cache really did.
    """
    methods = [method for method in METHODS if any(point.method == method for point in points)]
    headings = "".join(f"{method:>13}" for method in methods)
    print(f"\n{name}\n  {'asked':6}{'work':>6}{'clock':>7}{headings}")
    for point in points:
        if point.method != "Auto Cache":
            continue
        baselines = {other.method: other.psnr for other in points if other.setting == point.setting}
        for stream, auto_cache_score in enumerate(point.psnr):
            scores = {}
            for method in methods:
                if method in BASELINES:
                    scores[method] = baselines[method][stream]
                else:
                    scores[method] = score_at(points, method, point.work, stream)
            cells = "".join(f"{score:13.1f}".replace("nan", "  -") for score in scores.values())
            label = "  audio" if stream else ""
            print(f"  {point.setting:6}{point.work:6.2f}{point.clock:7.2f}{cells}{label}")
            for rival, least in targets(scene, float(point.setting)):
                lead = auto_cache_score - (scores[rival] if rival else 0)
                if lead < least:
                    print(
                        f"    MISSED: {lead:+.1f} dB over {rival or 'nothing'}, "
                        f"for a target of {least:+}"
                    )
                yield lead >= least
    _show_defaults(scene, points)


def _show_defaults(scene: Scene, points: Sequence[Point]) -> None:
    """Print each cache at its default settings, beside fewer steps of the scene's sampler."""
    same_sampler = [
        point
        for point in points
        if point.method == "best solver" and point.setting == scene.sampler
    ]
    for point in points:
        if point.setting == "default":
            fewer = score_at(same_sampler, "best solver", point.work)
            print(
                f"  {point.method}'s defaults: {point.work:.2f}x, {point.psnr[0]:.1f} dB; "
                f"fewer steps {fewer:.1f} dB"
            )


def measure(name: str, scene: Scene, rivals: bool) -> list[Point]:
    """Return the points of every method that competes in this scene."""
    contest = Contest(Subject(scene.model, scene.seeds), scene)
    if rivals and any(fnmatch(name, pattern) for pattern in _WITH_RIVALS):
        return [*contest.baselines(), *contest.solvers(), *contest.rivals()]
    # Only runs of eight steps have a target against the best solver.
    steps = len(scene.slices[0]) - 1
    return [*contest.baselines(), *contest.solvers([2.0] if steps == 8 else [])]


def plot(name: str, points: Sequence[Point]) -> Image.Image:
    """Return charts of quality against work and against time, in a row for each stream."""
    axes = {"work": "times fewer blocks run", "clock": "times less wall-clock time"}
    rows = []
    for stream in range(len(points[0].psnr)):
        quality_label = "PSNR of the audio, dB" if stream else "PSNR, dB"
        charts = []
        for axis, speed_label in axes.items():
            lines = {}
            for method in METHODS:
                line = front(points, method, axis, stream)
                lines[method] = [(speed, score) for speed, score in line if speed < 5]
            charts.append(np.asarray(line_chart(name, (speed_label, quality_label), lines)))
        rows.append(np.hstack(charts))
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
    names = [name for name in known if any(fnmatch(name, pattern) for pattern in options.only)]
    if not names:
        parser.error("no scene has such a name; --help lists them")
    logging.disable(logging.WARNING)
    folder = ROOT / "output" / "quality"
    folder.mkdir(parents=True, exist_ok=True)
    met: list[bool] = []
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
