"""Finds a model call's sigma, from the scheduler if there is one."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any

import torch

from ...core.base.plan_format import Setup

_SAMPLERS = dict.fromkeys(
    ["FlowMatchEulerDiscrete", "EulerDiscrete", "DDIM", "CogVideoXDDIM"], "euler"
)
_SAMPLERS |= {"DPMSolverMultistep": "dpmpp_2m", "DEISMultistep": "deis", "UniPCMultistep": "unipc"}
_LEAST_SIGNAL = 1e-6  # some schedules start from pure noise, whose sigma has no end


def _sigmas(scheduler: Any) -> list[float]:
    timesteps, sigmas = scheduler.timesteps, getattr(scheduler, "sigmas", None)
    if sigmas is not None and len(sigmas) == len(timesteps) + 1:
        return list(map(float, sigmas.tolist()))
    if (signal := getattr(scheduler, "alphas_cumprod", None)) is None:
        return [*(timesteps / 1000).tolist(), 0.0]
    signal = signal.cpu()[timesteps.long().cpu()].double().clamp(min=_LEAST_SIGNAL)
    return [*((1 - signal) / signal).sqrt().tolist(), 0.0]


@contextmanager
def subclassed(one: Any, **members: Any) -> Iterator[None]:
    """Gives an object a subclass of the same name. A copy of it then drags nothing of ours along."""
    kind = type(one)
    object.__setattr__(
        one, "__class__", type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
    )
    try:
        yield
    finally:
        object.__setattr__(one, "__class__", kind)


def around_steps(scheduler: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """Turns `scheduler.step(...)` into `wrapper(original, ...)`."""
    stock = type(scheduler).step

    @wraps(stock)  # pipelines read its signature
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        own = stock.__get__(self)
        return wrapper(own, *args, **kwargs) if self is scheduler else own(*args, **kwargs)

    return subclassed(scheduler, step=step)


class Clock:
    """Of one run. With no scheduler, `sigmas` grows as the model is called."""

    def __init__(self, scheduler: Any, timestep: Any, rising: bool) -> None:
        """`rising` is for a model whose time runs from noise at 0 to the picture at 1."""
        self.scheduler, self._rising, self._first = scheduler, rising, 0
        self._timesteps = getattr(scheduler, "timesteps", None)
        self._scale = 1000.0 if scheduler is None and _number(timestep) > 1.5 else 1.0
        self.sigmas, self.sampler, self.is_flow = [0.0], "unknown", True
        if scheduler is not None:
            name = type(scheduler).__name__.removesuffix("Scheduler")
            self.is_flow = (
                "FlowMatch" in name or scheduler.config.get("prediction_type") == "flow_prediction"
            )
            noisy = scheduler.config.get("stochastic_sampling") or "sde" in scheduler.config.get(
                "algorithm_type", ""
            )
            self._first, self.sampler = (
                self._index(timestep),
                name.lower() if noisy else _SAMPLERS.get(name, name.lower()),
            )
            self.sigmas = _sigmas(scheduler)[self._first :]

    def setup(self, model: str) -> Setup:
        return Setup(model, self.sampler, self.sigmas)

    def sigma(self, timestep: Any) -> float | None:
        """None if the call belongs to another run."""
        if self.scheduler is not None:
            same = self.scheduler.timesteps is self._timesteps
            return self.sigmas[self._index(timestep) - self._first] if same else None
        sigma = (
            1 + _number(-torch.as_tensor(timestep))
            if self._rising
            else _number(timestep) / self._scale
        )
        if len(self.sigmas) == 1 or sigma < self.sigmas[-2]:
            self.sigmas.insert(-1, sigma)
        return sigma if sigma == self.sigmas[-2] else None

    def _index(self, timestep: Any) -> int:
        """A model is given the time in ways of its own, and rounded. So the scheduler's count goes first."""
        scheduler = self.scheduler
        if hasattr(scheduler, "step_index"):
            counted = (
                scheduler.step_index if scheduler.step_index is not None else scheduler.begin_index
            )
            return min(int(counted or 0), len(scheduler.timesteps) - 1)
        return int((scheduler.timesteps.cpu() - _number(timestep)).abs().argmin())


def _number(timestep: Any) -> float:
    return float(torch.as_tensor(timestep).max())
