"""The three runs that Calibrate Attention makes: one to measure, and a plain and a planned one on another seed."""

from dataclasses import dataclass, replace
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.utils import ProgressBar
from torch import Tensor

from ....core.attention.calibration import Calibration, Recorder
from ....core.attention.fast import CachedAttention
from ....core.attention.orders import FastSettings
from ....core.attention.plan import REUSE, AttentionPlan
from ....core.likeness import psnr
from ....core.run.run import PARALLEL
from ....core.techniques.auto_cache import AutoCache
from ....core.techniques.fast_attention import FastAttention
from ..models.families import family_of
from ..sampling.requests import with_technique, without
from ..sampling.workload import setup_of, token_grid
from ..server.report import Reporter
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
    transformer, setup, start = (
        model.get_model_object("diffusion_model"),
        setup_of(model, job.sampler, sigmas),
        job.start(model),
    )
    family, no_record = family_of(transformer)
    if family is None:
        raise ValueError(f"{no_record}, so Fast Attention can't find its picture's tokens.")
    depth, grid = (
        len(family.blocks(transformer)),
        token_grid(transformer, (start.unbind()[0] if start.is_nested else start).shape),
    )
    plan, bar = AttentionPlan(setup, grid, window, [REUSE * depth] * setup.steps), ProgressBar(_RUNS * setup.steps)
    model = without(model, AutoCache.name, PARALLEL, FastAttention.name)

    def run(
        done: int, seed: int, plan: AttentionPlan | None = None, watcher: Any = None, room: float = 0
    ) -> list[Tensor]:
        def stepped(step: int, denoised: Any, x: Any, steps: int) -> None:
            bar.update_absolute(done * setup.steps + setup.steps * min(step + 1, steps) // steps)

        settings, quiet = FastSettings(plan, room, "auto", watcher), Reporter("Calibrate Attention", None)
        own = with_technique(model, FastAttention, settings, quiet) if plan else model
        return job.run(own, sigmas, seed % 2**64, stepped)

    recorder, watcher = Recorder(window), CachedAttention()
    if not all(part.isfinite().all() for part in run(0, seed, plan, recorder, _NO_CAP)):
        raise ValueError("The plain run gives NaN or infinite values, so there is nothing to calibrate for.")
    if not recorder.seen:
        raise ValueError(" ".join(["No attention could be measured.", *recorder.notices]))
    calibration = Calibration(recorder, setup.steps, depth, job.cfg, may_share)
    threshold = calibration.threshold_for(saving) if saving else threshold
    rows, expected = calibration.choose(threshold)
    plan, notices = replace(plan, rows=tuple(rows)), list(recorder.notices)
    if expected < saving:
        notices.append(f"No threshold saves {saving:.0%}. Text, sound and references always attend in full.")
    plain, planned = run(1, seed + 1), run(2, seed + 1, plan, watcher, memory_gb)
    score = min(psnr(ours, theirs) for ours, theirs in zip(planned, plain, strict=True) if theirs.numel())
    return Calibrated(
        plan,
        threshold,
        watcher.work["saved"] / max(watcher.work["full"], 1),
        score,
        list(dict.fromkeys([*notices, *watcher.notices])),
    )
