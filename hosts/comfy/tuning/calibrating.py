"""Makes the three runs of Calibrate Attention.

The first measures each block. A plain and a planned run on another seed then score the plan.
"""

from dataclasses import dataclass

from comfy.model_patcher import ModelPatcher
from comfy.utils import ProgressBar
from torch import Tensor

from ....core.base.notices import Notice
from ....core.optimizations.fast_attention.cached_attention import CachedAttention
from ....core.optimizations.fast_attention.calibration import AttentionRecorder, Calibration
from ....core.optimizations.fast_attention.plan import AttentionPlan
from ....core.optimizations.fast_attention.settings import FastAttentionSettings
from ....core.optimizations.fast_attention.windowed import FastAttention
from ....core.optimizations.step_cache.auto_cache import AutoCache
from ....core.policy.presets import ACCELERATE
from ....core.runtime.optimization import PARALLEL
from ..models.spec_lookup import spec_of
from ..report import Reporter
from ..sampling.requests import with_optimization, without_requests
from .runs import SEEDS, SamplerInputs, worst_psnr

_RUNS = 3
_UNLIMITED_GB = 1e9  # the run that measures stores next to nothing


@dataclass(frozen=True)
class CalibrationResult:
    plan: AttentionPlan
    threshold: float
    saved: float
    """The share of the self-attention's work that the plan saves."""
    psnr: float
    notices: list[Notice]


def calibrate(
    model: ModelPatcher,
    inputs: SamplerInputs,
    sigmas: Tensor,
    *,
    seed: int,
    window: float,
    threshold: float,
    saving: float,
    share_branches: bool,
    memory_gb: float,
) -> CalibrationResult:
    """Make an attention plan and score it. A `saving` above 0 takes the place of the threshold.

    The runs stay in this process, where all heads can be seen.
    """
    _, why_no_spec = spec_of(model.get_model_object("diffusion_model"))
    if why_no_spec:
        raise ValueError(f"{why_no_spec}, so Fast Attention can't find its picture's tokens.")
    model = without_requests(model, ACCELERATE, AutoCache.name, PARALLEL, FastAttention.name)
    steps = len(sigmas) - 1
    progress_bar = ProgressBar(_RUNS * steps)

    def run(
        runs_done: int, run_seed: int, settings: FastAttentionSettings | None = None
    ) -> list[Tensor]:
        def show_progress(step: int, denoised: Tensor, x: Tensor, sampler_steps: int) -> None:
            steps_done = steps * min(step + 1, sampler_steps) // sampler_steps
            progress_bar.update_absolute(runs_done * steps + steps_done)

        patched = model
        if settings:
            patched = with_optimization(model, FastAttention, settings, Reporter("", None))
        return inputs.run(patched, sigmas, run_seed % SEEDS, show_progress)

    recorder = AttentionRecorder(window)
    measured = run(0, seed, FastAttentionSettings(None, _UNLIMITED_GB, "auto", recorder))
    if not all(latent.isfinite().all() for latent in measured):
        raise ValueError(
            "The plain run gives NaN or infinite values, so there is nothing to calibrate for."
        )
    calibration = Calibration(recorder, inputs.cfg, share_branches)
    plan, threshold, notices = calibration.plan(threshold, saving)

    attention = CachedAttention()
    plain = run(1, seed + 1)
    planned = run(2, seed + 1, FastAttentionSettings(plan, memory_gb, "auto", attention))
    return CalibrationResult(
        plan=plan,
        threshold=threshold,
        saved=attention.work["saved"] / max(attention.work["full"], 1),
        psnr=worst_psnr(planned, plain),
        notices=list(dict.fromkeys([*notices, *attention.notices])),
    )
