"""The calls of a pipeline that tune a cache or calibrate attention."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...core.base.metrics import psnr
from ...core.optimizations.fast_attention.calibration import Calibration, Recorder
from ...core.optimizations.fast_attention.scheduling import FastSettings
from ...core.optimizations.fast_attention.windowed import FastAttention
from ...core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ...core.optimizations.step_cache.plan import Plan
from ...core.optimizations.step_cache.recording import Recording, Tape
from ...core.optimizations.step_cache.search import Tracks
from ...core.optimizations.step_cache.tuner import Tuner
from ...core.policy.presets import ACCELERATE
from ...core.runtime.optimization import PARALLEL, OptimizationConfig
from .session import Session
from .specs import first_tensor


class _Runs:
    """A `Sampling` for the tuner."""

    def __init__(self, session: Session, call: Mapping[str, Any], first_seed: int) -> None:
        self._session, self._call, self._first_seed = session, call, first_seed
        self._plain: dict[int, tuple[Tensor, Tape]] = {}

    def tape(self, seed: int) -> Tape:
        if seed not in self._plain:
            self._plain[seed] = self._run(seed, OptimizationConfig(Recording, tape := Tape())), tape
        return self._plain[seed][1]

    def record(self, seed: int) -> Tracks:
        return self.tape(seed).tracks()

    def planned(self, seed: int, plan: Plan) -> float:
        return psnr(
            self._run(seed, OptimizationConfig(AutoCache, AutoCacheSettings(plan=plan))),
            self._plain[seed][0],
        )

    def shortened(self, seed: int, steps: int) -> float:
        given = {
            name: own
            for name in ("sigmas", "timesteps")
            if (own := self._call.get(name)) is not None
        }
        fewer = {
            name: [own[at * len(own) // steps] for at in range(steps)]
            for name, own in given.items()
        }
        return psnr(self._run(seed, None, num_inference_steps=steps, **fewer), self._plain[seed][0])

    def progress(self, done: int, total: int) -> None:
        """The pipeline shows its own."""

    def _run(
        self, seed: int, optimization_config: OptimizationConfig | None, **changes: Any
    ) -> Tensor:
        self._session.change(AutoCache.name, optimization_config)
        generator = torch.Generator().manual_seed((self._first_seed + seed) % 2**64)
        output = self._session.target(
            **{"output_type": "latent", **self._call, **changes, "generator": generator}
        )
        return torch.as_tensor(first_tensor(output[0]))


def tuned(
    session: Session,
    call: Mapping[str, Any],
    speedup: float,
    floor: float,
    first_seed: int,
    seeds: int,
) -> str:
    """All else that is on stays on."""
    runs, earlier = _Runs(session, call, first_seed), session.settings.get(AutoCache.name)
    preset = session.settings.pop(ACCELERATE, None)  # it would cache the plain runs
    try:
        workload = runs.tape(0).workload
        chosen, _, notices = Tuner(runs, workload.setup, workload.flow, seeds).tune(speedup, floor)
    finally:
        session.change(AutoCache.name, earlier)
        session.change(ACCELERATE, preset)
    line = f"{chosen.plan.speedup:.2f}x at {chosen.psnr:.1f} dB, where fewer steps give {chosen.fewer_steps:.1f} dB."
    level = logging.WARNING if notices else logging.INFO
    logging.getLogger("blockstride").log(
        level, "Blockstride, tune_cache: %s", " ".join([line, *notices])
    )
    return chosen.plan.to_json()


def calibrated(
    session: Session,
    call: Mapping[str, Any],
    threshold: float,
    saving: float,
    window: float,
    may_share: bool,
) -> str:
    """It runs in this process, where all heads can be seen, and with nothing else on."""
    recorder, earlier, pipe = Recorder(window), session.settings, session.target
    session.settings = {}
    try:
        session.change(
            FastAttention.name,
            OptimizationConfig(FastAttention, FastSettings(None, 1e9, "auto", recorder)),
        )
        pipe(**{"output_type": "latent", **call})
    finally:
        session.settings = earlier
        session.change(PARALLEL, earlier.get(PARALLEL))
    cfg = call.get("true_cfg_scale") or getattr(pipe, "_guidance_scale", 1.0)
    return Calibration(recorder, cfg, may_share).plan(threshold, saving)[0].to_json()
