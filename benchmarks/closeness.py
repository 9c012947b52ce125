"""Scores Accelerate's qualities by their worst picture, beside fewer steps at the same work."""

import argparse
import logging
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import cache
from typing import Any

from .subjects import SCORING, TUNING, Sample, Subject  # isort: skip  (it sets ComfyUI's flags)

import torch

from ..core.base.metrics import psnr
from ..core.comm.parallel_config import ParallelConfig
from ..core.policy.presets import CLOSE, FAST, Preset
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.sampling.requests import with_preset
from . import runs

_TRAINED = "demo", "flux", "ddpm"
# At "close", a trained model's worst picture and its mean must reach these PSNRs, in dB.
_LEAST_WORST = 30
_LEAST_MEAN = 38


@dataclass(frozen=True)
class Scene:
    """A model, its sampler's settings, and a kind of run from `runs.KINDS`."""

    model: str
    steps: int
    sampler: str = "euler"
    cfg: float = 1.0
    kind: str = "plain"
    scheduler: str = "normal"

    @property
    def name(self) -> str:
        suffix = self.scheduler if self.model == "ddpm" else f"cfg{self.cfg:g}"
        return f"{self.model}-{self.kind}-{self.steps}-{self.sampler}-{suffix}"

    @property
    def seeds(self) -> int:
        """How many pictures it makes, as one batch. Context windows take only one."""
        if self.kind == "windows":
            return 1
        return 4 if self.model == "ddpm" else 8

    def least_speedup(self, quality: str) -> float:
        """Return the target, for the runs that have one."""
        if self.model not in ("demo", "flux") or (self.sampler, self.cfg) != ("euler", 1):
            return 0
        if self.steps == 28 and self.kind in ("plain", "renamed"):
            return 2.5 if quality == CLOSE else 3
        return {"two": 1.5, "second": 2}.get(self.kind, 0)


def scenes() -> Iterator[Scene]:
    for model in ("demo", "flux"):
        yield from (Scene(model, steps) for steps in (8, 14, 28, 50))
        yield from (Scene(model, steps, cfg=4) for steps in (8, 20))
        yield from (
            Scene(model, 20, sampler) for sampler in ("dpmpp_2m", "heun", "lms", "dpmpp_2m_sde")
        )
        yield Scene(model, 28, "euler_ancestral", cfg=5)
        yield Scene(model, 20, "euler_cfg_pp")
        yield Scene(model, 28, kind="renamed")
        yield Scene(model, 40, kind="second")
        yield from (Scene(model, 20, kind=kind) for kind in ("two", "masked", "up", "windows"))
        yield from (
            Scene(model, 20, cfg=4, kind=kind) for kind in ("zero", "interval", "momentum", "slg")
        )
    yield from (Scene("ddpm", steps) for steps in (8, 20, 50))
    for sampler in ("euler", "dpmpp_2m", "euler_ancestral", "dpmpp_2m_sde"):
        yield Scene("ddpm", 20, sampler, scheduler="karras")
    yield from (Scene(model, steps) for model in ("rough", "rougher") for steps in (8, 28, 50))
    yield Scene("minimax", 20, "res_multistep")


@dataclass(frozen=True)
class Score:
    """The work and the quality of a run, against the plain run."""

    work: float
    """How many times fewer blocks ran."""
    pictures: Sequence[float]
    """The PSNR of each picture, or of video and sound."""

    @staticmethod
    def of(sample: Sample, plain: Sample) -> "Score":
        peak = 1.0 if len(plain.streams) == 1 else None
        scores = []
        for stream, plain_stream in zip(sample.streams, plain.streams, strict=True):
            for picture, reference in zip(stream.split(1), plain_stream.split(1), strict=True):
                scores.append(psnr(picture, reference, peak))
        return Score(plain.blocks / sample.blocks, scores)

    @property
    def mean(self) -> float:
        return statistics.fmean(self.pictures)

    @property
    def worst(self) -> float:
        return min(self.pictures)


@dataclass(frozen=True)
class _Listener(Reporter):
    """Keeps the estimates that the node would show."""

    estimates: list[float] = field(default_factory=list)

    def say(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        entry = super().say(*args, **kwargs)
        if estimate := entry.get("estimated_psnr"):
            self.estimates.append(estimate)
        return entry


@cache
def _subject(model: str, seeds: int) -> Subject:
    return Subject(model, seeds)


class Trial:
    """Scores runs of one scene against its plain run."""

    def __init__(self, scene: Scene, seed: int = SCORING) -> None:
        self._subject = _subject(scene.model, scene.seeds)
        usual = runs.usual(
            self._subject, seed, scene.steps, scene.cfg, scene.sampler, scene.scheduler
        )
        self._run = runs.KINDS[scene.kind](usual)
        self._plain = self._sample(self._run)

    def accelerated(self, quality: str) -> tuple[Score, list[float]]:
        """Return Accelerate's score, and the PSNR that it estimated for each sampler."""
        listener = _Listener("", None)
        model = with_preset(self._run.model, Preset(quality, ParallelConfig(("cpu",))), listener)
        sample = self._sample(replace(self._run, model=model))
        return Score.of(sample, self._plain), listener.estimates

    def fewer_steps(self, times: float) -> Score:
        return Score.of(self._sample(self._run.with_fewer_steps(times)), self._plain)

    def _sample(self, run: runs.Run) -> Sample:
        return self._subject.sample(run.model, run.job, run.slices, run.seed)


def misses(scene: Scene, quality: str, accelerated: Score, fewer: Score) -> list[str]:
    """Return the names of the targets that Accelerate missed."""
    has_floors = quality == CLOSE and scene.model in _TRAINED
    missed = {
        "the worst picture": has_floors and accelerated.worst < _LEAST_WORST,
        "the mean": has_floors and accelerated.mean < _LEAST_MEAN,
        "fewer steps": accelerated.mean < fewer.mean,
        "the speed-up": accelerated.work < scene.least_speedup(quality) - 1e-9,
    }
    return [target for target, is_missed in missed.items() if is_missed]


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py closeness", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=["*"], metavar="PATTERN", help="such as 'flux-plain-*'"
    )
    parser.add_argument(
        "--tuning",
        action="store_true",
        help="use the prompts and seeds that constants are chosen on",
    )
    options = parser.parse_args()
    chosen = [
        scene for scene in scenes() if any(fnmatch(scene.name, pattern) for pattern in options.only)
    ]
    if not chosen:
        parser.error(
            f"no scene has such a name. They are {', '.join(scene.name for scene in scenes())}"
        )
    logging.disable(logging.WARNING)
    print(f"{'':46}{'work':>6}{'mean':>7}{'worst':>7}{'said':>7}   fewer steps: mean, worst")
    with torch.inference_mode():
        for scene in chosen:
            trial = Trial(scene, TUNING if options.tuning else SCORING)
            for quality in (CLOSE, FAST):
                score, estimates = trial.accelerated(quality)
                fewer = trial.fewer_steps(score.work) if score.work > 1 else score
                estimate = f"{min(estimates):7.1f}" if estimates else f"{'-':>7}"
                row = f"{scene.name:40}{quality:6}{score.work:6.2f}"
                row += f"{score.mean:7.1f}{score.worst:7.1f}{estimate}"
                missed = "".join(
                    f"  MISSED: {target}" for target in misses(scene, quality, score, fewer)
                )
                print(f"{row}   {fewer.mean:7.1f}{fewer.worst:7.1f}{missed}", flush=True)


if __name__ == "__main__":
    main()
