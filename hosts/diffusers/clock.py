"""Finds a model call's sigma, from the scheduler if there is one."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...core.base.plan_format import SamplingSetup

Scheduler: TypeAlias = Any
"""One of diffusers' schedulers, whose attributes differ from class to class."""
Timestep: TypeAlias = Tensor | float

_SAMPLER_NAMES = {
    "FlowMatchEulerDiscrete": "euler",
    "EulerDiscrete": "euler",
    "DDIM": "euler",
    "CogVideoXDDIM": "euler",
    "DPMSolverMultistep": "dpmpp_2m",
    "DEISMultistep": "deis",
    "UniPCMultistep": "unipc",
}
"""The name that plans use for each scheduler, by its class name without `Scheduler`."""
_MIN_SIGNAL = 1e-6
"""Some schedules start from pure noise, whose sigma would be infinite."""
_TRAINING_TIMESTEPS = 1000
_MAX_UNIT_TIMESTEP = 1.5
"""A first timestep above this counts down from `_TRAINING_TIMESTEPS`, and any other from 1."""


class Clock:
    """The schedule of one run. Without a scheduler, `sigmas` grows as the model is called."""

    def __init__(self, scheduler: Scheduler | None, timestep: Timestep, rising: bool) -> None:
        """Start at the run's first call.

        `rising` is for a model whose time runs from noise at 0 to the picture at 1.
        """
        self.scheduler: Scheduler = scheduler
        self.sigmas = [0.0]
        self.sampler = "unknown"
        self.is_flow = True
        self._rising = rising
        self._timesteps = getattr(scheduler, "timesteps", None)
        self._timestep_scale = 1.0
        self._first_step = 0

        if scheduler is None:
            if _largest(timestep) > _MAX_UNIT_TIMESTEP:
                self._timestep_scale = _TRAINING_TIMESTEPS
        else:
            self.is_flow = _is_flow(scheduler)
            self.sampler = _sampler_name(scheduler)
            self._first_step = self._step_index(timestep)
            self.sigmas = _sigmas_of(scheduler)[self._first_step :]

    def setup(self, model: str) -> SamplingSetup:
        """Return what a plan for this run of the named model must match."""
        return SamplingSetup(model, self.sampler, self.sigmas)

    def sigma(self, timestep: Timestep) -> float | None:
        """Return the sigma of a model call, or None if the call belongs to another run."""
        if self.scheduler is None:
            return self._observe(timestep)
        if self.scheduler.timesteps is not self._timesteps:
            return None
        return self.sigmas[self._step_index(timestep) - self._first_step]

    def _observe(self, timestep: Timestep) -> float | None:
        """Return a timestep's sigma and add it to `sigmas`, or return None if it has risen."""
        if self._rising:
            sigma = 1 + _largest(-torch.as_tensor(timestep))
        else:
            sigma = _largest(timestep) / self._timestep_scale
        # The list always ends in 0, so the latest sigma is the one before that.
        if len(self.sigmas) == 1 or sigma < self.sigmas[-2]:
            self.sigmas.insert(-1, sigma)
        return sigma if sigma == self.sigmas[-2] else None

    def _step_index(self, timestep: Timestep) -> int:
        """Return the scheduler's current step.

        Its own count is preferred, since models get their timesteps rounded and in various units.
        """
        scheduler = self.scheduler
        if not hasattr(scheduler, "step_index"):
            distances = (scheduler.timesteps.cpu() - _largest(timestep)).abs()
            return int(distances.argmin())
        index = scheduler.step_index
        if index is None:
            index = scheduler.begin_index
        return min(int(index or 0), len(scheduler.timesteps) - 1)


def _largest(timestep: Timestep) -> float:
    """Return one number for a timestep that may be given by sample or by token."""
    return float(torch.as_tensor(timestep).max())


def _is_flow(scheduler: Scheduler) -> bool:
    if "FlowMatch" in type(scheduler).__name__:
        return True
    return bool(scheduler.config.get("prediction_type") == "flow_prediction")


def _sampler_name(scheduler: Scheduler) -> str:
    """Return a scheduler's name in plans. One that adds noise never passes for a known sampler."""
    name = type(scheduler).__name__.removesuffix("Scheduler")
    config = scheduler.config
    if config.get("stochastic_sampling") or "sde" in config.get("algorithm_type", ""):
        return name.lower()
    return _SAMPLER_NAMES.get(name, name.lower())


def _sigmas_of(scheduler: Scheduler) -> list[float]:
    """Return the sigma of each of a scheduler's timesteps, and then the final one."""
    timesteps = scheduler.timesteps
    sigmas = getattr(scheduler, "sigmas", None)
    if sigmas is not None and len(sigmas) == len(timesteps) + 1:
        return [float(sigma) for sigma in sigmas.tolist()]

    alphas_cumprod = getattr(scheduler, "alphas_cumprod", None)
    if alphas_cumprod is None:
        return [*(timesteps / _TRAINING_TIMESTEPS).tolist(), 0.0]
    signal = alphas_cumprod.cpu()[timesteps.long().cpu()].double().clamp(min=_MIN_SIGNAL)
    return [*((1 - signal) / signal).sqrt().tolist(), 0.0]
