"""Calls a pipeline to tune a cache or to calibrate attention."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.base.metrics import psnr
from ...core.optimizations.fast_attention.calibration import AttentionRecorder, Calibration
from ...core.optimizations.fast_attention.settings import FastAttentionSettings
from ...core.optimizations.fast_attention.windowed import FastAttention
from ...core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ...core.optimizations.step_cache.plan import CachePlan
from ...core.optimizations.step_cache.recording import Recording, Tape
from ...core.optimizations.step_cache.search import Tracks
from ...core.optimizations.step_cache.tuner import Tuner
from ...core.policy.presets import ACCELERATE
from ...core.runtime.optimization import PARALLEL, OptimizationConfig
from .arguments import Arguments, first_tensor
from .compat import last_guidance_scale
from .session import Session

_SEED_RANGE = 2**64
_UNLIMITED_GB = 1e9


class _PlainRun(NamedTuple):
    """A run without a cache, which other runs of its seed are compared with."""

    output: Tensor
    recording: Tape


class _PipelineSampling:
    """Makes the runs that the tuner asks for. Seeds are counted from `first_seed`."""

    def __init__(self, session: Session, call: Arguments, first_seed: int) -> None:
        self._session = session
        self._call = call
        self._first_seed = first_seed
        self._plain_runs: dict[int, _PlainRun] = {}

    def plain_run(self, seed: int) -> _PlainRun:
        """Return a seed's plain run, which is made only once."""
        if seed not in self._plain_runs:
            recording = Tape()
            output = self._run(seed, OptimizationConfig(Recording, recording), {})
            self._plain_runs[seed] = _PlainRun(output, recording)
        return self._plain_runs[seed]

    def record(self, seed: int) -> Tracks:
        """Return the predictions of a seed's plain run."""
        return self.plain_run(seed).recording.tracks()

    def planned(self, seed: int, plan: CachePlan) -> float:
        """Return the PSNR of a run that follows the plan."""
        output = self._run(seed, OptimizationConfig(AutoCache, AutoCacheSettings(plan=plan)), {})
        return psnr(output, self._plain_runs[seed].output)

    def shortened(self, seed: int, steps: int) -> float:
        """Return the PSNR of a run without a cache, but with only so many steps."""
        overrides: dict[str, object] = {"num_inference_steps": steps}
        for name in ("sigmas", "timesteps"):
            schedule = self._call.get(name)
            if schedule is not None:
                overrides[name] = [schedule[step * len(schedule) // steps] for step in range(steps)]
        return psnr(self._run(seed, None, overrides), self._plain_runs[seed].output)

    def progress(self, done: int, total: int) -> None:
        """Show nothing, since the pipeline has its own progress bar."""

    def _run(self, seed: int, cache: OptimizationConfig | None, overrides: Arguments) -> Tensor:
        self._session.change(AutoCache.name, cache)
        generator = torch.Generator().manual_seed((self._first_seed + seed) % _SEED_RANGE)
        arguments = {"output_type": "latent", **self._call, **overrides, "generator": generator}
        output = self._session.target(**arguments)
        return torch.as_tensor(first_tensor(output[0]))


def tune(
    session: Session,
    call: Arguments,
    speedup: float,
    psnr_floor: float,
    first_seed: int,
    seeds: int,
) -> str:
    """Return a plan for Auto Cache as JSON. All but the cache and Accelerate stays on meanwhile."""
    sampling = _PipelineSampling(session, call, first_seed)
    previous_cache = session.settings.get(AutoCache.name)
    preset = session.settings.pop(ACCELERATE, None)  # it would cache the plain runs
    try:
        workload = sampling.plain_run(0).recording.workload
        tuner = Tuner(sampling, workload.setup, workload.flow, seeds)
        best, _, notices = tuner.tune(speedup, psnr_floor)
    finally:
        session.change(AutoCache.name, previous_cache)
        session.change(ACCELERATE, preset)

    summary = (
        f"{best.plan.speedup:.2f}x at {best.psnr:.1f} dB, "
        f"where fewer steps give {best.fewer_steps:.1f} dB."
    )
    level = logging.WARNING if notices else logging.INFO
    message = " ".join([summary, *notices])
    logging.getLogger("blockstride").log(level, "Blockstride, tune_cache: %s", message)
    return best.plan.to_json()


def calibrate(
    session: Session,
    call: Arguments,
    threshold: float,
    saving: float,
    window: float,
    share_branches: bool,
) -> str:
    """Return a plan for Fast Attention as JSON.

    The pipeline runs with nothing else on, and so in this process, where all heads can be seen.
    """
    pipe = session.target
    recorder = AttentionRecorder(window)
    previous_settings = session.settings
    session.settings = {}
    try:
        recording_settings = FastAttentionSettings(None, _UNLIMITED_GB, "auto", recorder)
        session.change(FastAttention.name, OptimizationConfig(FastAttention, recording_settings))
        pipe(**{"output_type": "latent", **call})
    finally:
        session.settings = previous_settings
        session.change(PARALLEL, previous_settings.get(PARALLEL))  # this installs them again

    guidance = call.get("true_cfg_scale") or last_guidance_scale(pipe)
    plan, *_ = Calibration(recorder, guidance, share_branches).plan(threshold, saving)
    return plan.to_json()
