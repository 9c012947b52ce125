"""The three runs that Calibrate Attention makes: one to measure, and a plain and a planned one on another seed."""

from dataclasses import dataclass
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.utils import ProgressBar
from torch import Tensor

from ....core.base.metrics import psnr
from ....core.optimizations.fast_attention.cached_attention import CachedAttention
from ....core.optimizations.fast_attention.calibration import Calibration, Recorder
from ....core.optimizations.fast_attention.plan import AttentionPlan
from ....core.optimizations.fast_attention.scheduling import FastSettings
from ....core.optimizations.fast_attention.windowed import FastAttention
from ....core.optimizations.step_cache.auto_cache import AutoCache
from ....core.policy.presets import ACCELERATE
from ....core.runtime.optimization import PARALLEL
from ..models.spec_lookup import spec_of
from ..report import Reporter
from ..sampling.requests import with_optimization, without
from .runs import Job

_RUNS, _NO_CAP = 3, 1e9  # the run that measures stores next to nothing


@dataclass(frozen=True)
class Calibrated:
    plan: AttentionPlan
    threshold: float
    saved: float
    psnr: float
    notices: list[str]


def calibrate(
    model: ModelPatcher, job: Job, sigmas: Tensor, seed: int, window: float, threshold: float, saving: float,
    may_share: bool, memory_gb: float,
) -> Calibrated:  # fmt: skip
    """A `saving` above 0 goes before the threshold. It runs in this process, where all heads can be seen."""
    if why_no_spec := spec_of(model.get_model_object("diffusion_model"))[1]:
        raise ValueError(f"{why_no_spec}, so Fast Attention can't find its picture's tokens.")
    model, steps = (
        without(model, ACCELERATE, AutoCache.name, PARALLEL, FastAttention.name),
        len(sigmas) - 1,
    )
    bar, recorder, watcher = ProgressBar(_RUNS * steps), Recorder(window), CachedAttention()

    def run(done: int, seed: int, settings: FastSettings | None = None) -> list[Tensor]:
        def stepped(step: int, denoised: Any, x: Any, own_steps: int) -> None:
            bar.update_absolute(done * steps + steps * min(step + 1, own_steps) // own_steps)

        own = (
            with_optimization(model, FastAttention, settings, Reporter("", None))
            if settings
            else model
        )
        return job.run(own, sigmas, seed % 2**64, stepped)

    if not all(
        part.isfinite().all()
        for part in run(0, seed, FastSettings(None, _NO_CAP, "auto", recorder))
    ):
        raise ValueError(
            "The plain run gives NaN or infinite values, so there is nothing to calibrate for."
        )
    plan, threshold, notices = Calibration(recorder, job.cfg, may_share).plan(threshold, saving)
    plain, planned = (
        run(1, seed + 1),
        run(2, seed + 1, FastSettings(plan, memory_gb, "auto", watcher)),
    )
    score = min(
        psnr(ours, theirs) for ours, theirs in zip(planned, plain, strict=True) if theirs.numel()
    )
    saved = watcher.work["saved"] / max(watcher.work["full"], 1)
    return Calibrated(
        plan, threshold, saved, score, list(dict.fromkeys([*notices, *watcher.notices]))
    )
