"""Skips whole model calls. A `Pacing` says which, and `Velocities` what stands in."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from ...base.model_call import is_another_latent
from ...base.schedule import Schedule, same_sigma
from ...runtime.optimization import Predict
from .noise import FreshNoise
from .pacing import Call, Pacing, Repair
from .spacing import clock
from .stepping import Stepping
from .velocity import Velocities, flow_time

if TYPE_CHECKING:
    from ...runtime.workload import Workload


@dataclass(frozen=True)
class _Previous:
    """The call before this one."""

    x: Tensor
    sigma: float
    call: Call
    regime: Hashable


class Forecaster:
    """A run falls into stretches, over each of which the prediction changes smoothly. No forecast spans two."""

    def __init__(self, workload: "Workload", pacing: Pacing) -> None:
        self._workload = workload
        self._pacing = pacing
        self._schedule = Schedule(workload.setup.sigmas)
        self._clock = clock([flow_time(sigma, workload.flow) for sigma in workload.setup.sigmas])
        self._stepping = Stepping(workload.setup.sigmas, workload.latent_rounding, workload.mask)
        self._noise = FreshNoise(workload.flow)
        self._velocities = Velocities(workload.flow, workload.streams, workload.mask)
        self._previous: _Previous | None = None
        self._promised: bool | None = None
        self.can_centre = workload.moves_calls
        """Whether a computed call can be moved so as to answer the fresh noise of skipped steps."""
        self.has_unlike_calls = False
        """Whether the sampler began with calls at one sigma that differ, so that none is forecast."""
        self.errors: dict[int, float] = {}
        """For each computed step, the share of the velocity that its forecast would have missed, if that is known."""

    @property
    def adds_noise(self) -> bool:
        return self._noise.is_added and not self._stepping.is_like_euler

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        """Decide on the next call before its latent is known. `predict` keeps to that."""
        call = self._call(sigma, self._schedule.position(sigma))
        previous = self._previous
        continues = previous is not None and not self._breaks(previous, sigma, call, regime)
        self._promised = continues and self._may_forecast(call)
        return self._promised

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        """Return the model's predictions or a forecast of them. The first is the one that is judged."""
        call = self._observe(x, sigma)
        is_promised, self._promised = self._promised, None
        if not self._continues(x, sigma, call, regime):
            self._end_stretch()
        if self._velocities and (self._may_forecast(call) if is_promised is None else is_promised):
            denoised = self._forecast(x, sigma, call)
        else:
            denoised = self._compute(x, sigma, call, model)
        self._stepping.remember(x, denoised[0])
        self._noise.remember(x, sigma, denoised[0])
        return denoised

    def _observe(self, x: Tensor, sigma: float) -> Call:
        """Learn what the sampler has made of the last prediction."""
        position = self._schedule.position(sigma)
        self._stepping.measure(x, position)
        if not self._stepping.is_like_euler:
            self._noise.measure(x, sigma)
        call = self._call(sigma, position)
        self.can_centre &= (
            call.position == self._stepping.calls
        )  # the weights of other calls are unknown
        if call.repair is not Repair.CENTRING or not self.can_centre:
            self._noise.forget()
        return replace(call, repair=self._repair())

    def _call(self, sigma: float, position: float) -> Call:
        if self._stepping.is_like_euler and position != int(
            position
        ):  # it tells the model another sigma than its own
            position = min(self._stepping.calls, self._schedule.steps - 1)
            sigma = self._schedule.sigmas[int(position)]
        place = float(np.interp(position, range(len(self._clock)), self._clock))
        return Call(
            position, flow_time(sigma, self._workload.flow), place, self._repair(), self.adds_noise
        )

    def _repair(self) -> Repair:
        if self._stepping.takes_corrections:
            return Repair.CORRECTION
        return Repair.CENTRING if self.adds_noise and self.can_centre else Repair.NONE

    def _may_forecast(self, call: Call) -> bool:
        return (
            bool(self._velocities) and not self.has_unlike_calls and not self._pacing.is_due(call)
        )

    def _continues(self, x: Tensor, sigma: float, call: Call, regime: Hashable) -> bool:
        previous, self._previous = self._previous, _Previous(x, sigma, call, regime)
        if previous is None or self.has_unlike_calls:
            return False
        is_alike = x.shape == previous.x.shape and regime == previous.regime
        is_repeated = same_sigma(sigma, previous.sigma)
        is_alike = is_alike and not (
            is_repeated and is_another_latent(x, previous.x)
        )  # a tile, or new noise
        if is_repeated and self._pacing.calls == 1:
            self.has_unlike_calls = not is_alike
        return is_alike and not self._breaks(previous, sigma, call, regime)

    def _breaks(self, previous: _Previous, sigma: float, call: Call, regime: Hashable) -> bool:
        passed = self._schedule.sigmas[int(previous.call.position) : int(call.position) + 1]
        has_risen = any(later > earlier for earlier, later in pairwise(passed))
        has_gone_back = call.position < previous.call.position - 1
        return regime != previous.regime or has_risen or has_gone_back or sigma <= 0

    def _end_stretch(self) -> None:
        self._velocities = Velocities(
            self._workload.flow, self._workload.streams, self._workload.mask
        )
        self._noise.forget()
        self._pacing.end_stretch()

    def _forecast(self, x: Tensor, sigma: float, call: Call) -> Tensor:
        self._pacing.skip(call)
        denoised = self._velocities.forecast(x, sigma, call)
        if call.repair is Repair.CENTRING:
            self._noise.skip(x, sigma, self._next_sigma(call), denoised)
        return denoised

    def _compute(self, x: Tensor, sigma: float, call: Call, model: Predict) -> Tensor:
        next_sigma = self._next_sigma(call)
        if self._noise.is_pending:
            x, sigma = self._noise.centre(x, sigma, next_sigma)
        denoised = model(x, sigma)
        is_at_rest = sigma <= 0 or torch.equal(
            denoised[0], x
        )  # as when guidance leaves out the first steps
        if is_at_rest or not self._velocities.fits(denoised):
            self._end_stretch()
        if not (is_at_rest or self.has_unlike_calls):
            denoised = self._noise.mend(
                self._velocities.observe(x, sigma, call, denoised, next_sigma)
            )
        miss = self._velocities.miss
        self._pacing.spend(call, miss)
        self.errors[min(int(call.position), self._schedule.steps - 1)] = (
            miss.errors.max() if miss else math.nan
        )
        return denoised

    def _next_sigma(self, call: Call) -> float:
        return self._schedule.sigmas[min(int(call.position) + 1, self._schedule.steps)]
