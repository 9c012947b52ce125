"""Skips whole model calls. A `Pacing` says which, and a `VelocityHistory` what stands in."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from ...base.model_call import is_another_latent
from ...base.schedule import Schedule, same_sigma
from ...runtime.optimization import Predict
from .euler_check import EulerCheck
from .noise import FreshNoise
from .pacing import Pacing, Repair, SamplerCall
from .spacing import forecast_clock
from .velocity import VelocityHistory, flow_time

if TYPE_CHECKING:  # A node imports this file when ComfyUI starts.
    from ...runtime.workload import Workload


@dataclass(frozen=True)
class _PreviousCall:
    """What the sampler asked for last, to tell whether the next call continues it."""

    x: Tensor
    sigma: float
    call: SamplerCall
    regime: Hashable


class Forecaster:
    """Answers each of a sampler's calls, with the model's prediction or with a forecast of it.

    A run falls into *segments*, over each of which the prediction changes smoothly. No forecast
    spans two of them. A change of `regime`, such as a jump in guidance, starts a new segment.
    """

    def __init__(self, workload: "Workload", pacing: Pacing) -> None:
        sigmas = workload.setup.sigmas
        self._workload = workload
        self._pacing = pacing
        self._schedule = Schedule(sigmas)
        self._clock = forecast_clock([flow_time(sigma, workload.flow) for sigma in sigmas])
        self._euler_check = EulerCheck(sigmas, workload.latent_rounding, workload.mask)
        self._noise = FreshNoise(workload.flow)
        self._history = self._new_history()
        self._previous: _PreviousCall | None = None
        self._promised_forecast: bool | None = None
        """What `will_forecast` has answered for the next call, if it was asked."""
        self.can_centre = workload.moves_calls
        """Whether a computed call can be moved so as to answer the fresh noise of skipped steps."""
        self.has_unlike_calls = False
        """Whether the sampler began with unlike calls at one sigma. Then none is forecast."""
        self.error_by_step: dict[int, float] = {}
        """For each computed step, the share of the velocity that a forecast would have missed.
        It is NaN where that is not known."""

    @property
    def adds_noise(self) -> bool:
        """Whether the sampler has been adding fresh noise, as ancestral and SDE samplers do."""
        return self._noise.is_added and not self._euler_check.is_like_euler

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        """Decide on the next call before its latent is known. `predict` keeps to the decision."""
        call = self._describe_call(sigma, self._schedule.position(sigma))
        self._promised_forecast = (
            self._previous is not None
            and not self._is_discontinuous(self._previous, sigma, call, regime)
            and self._may_forecast(call)
        )
        return self._promised_forecast

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        """Return the model's predictions or a forecast of them, `[predictions, *latent]`.

        Errors are measured on the first prediction, which is the guided one.
        """
        call = self._observe_sampler(x, sigma)
        should_forecast = self._promised_forecast
        self._promised_forecast = None
        if not self._enter_call(x, sigma, call, regime):
            self._end_segment()
        if should_forecast is None:
            should_forecast = self._may_forecast(call)

        if should_forecast and not self._history.is_empty:
            denoised = self._forecast(x, sigma, call)
        else:
            denoised = self._compute(x, sigma, call, model)
        self._euler_check.remember(x, denoised[0])
        self._noise.remember(x, sigma, denoised[0])
        return denoised

    def _observe_sampler(self, x: Tensor, sigma: float) -> SamplerCall:
        """Learn what the sampler has made of the last prediction, and describe its new call."""
        position = self._schedule.position(sigma)
        self._euler_check.measure(x, position)
        if not self._euler_check.is_like_euler:
            self._noise.measure(x, sigma)

        call = self._describe_call(sigma, position)
        if call.position != self._euler_check.calls:
            # With more than one call in a step, it is unknown how the sampler weighs them.
            self.can_centre = False
        if call.repair is not Repair.CENTRING or not self.can_centre:
            self._noise.forget_skipped()
        return replace(call, repair=self._possible_repair())

    def _describe_call(self, sigma: float, position: float) -> SamplerCall:
        if self._euler_check.is_like_euler and position != int(position):
            # The sampler steps along the schedule, but tells the model another sigma.
            position = min(self._euler_check.calls, self._schedule.steps - 1)
            sigma = self._schedule.sigmas[int(position)]
        return SamplerCall(
            position=position,
            time=flow_time(sigma, self._workload.flow),
            clock=float(np.interp(position, range(len(self._clock)), self._clock)),
            repair=self._possible_repair(),
            is_noisy=self.adds_noise,
        )

    def _possible_repair(self) -> Repair:
        if self._euler_check.takes_corrections:
            return Repair.CORRECTION
        if self.adds_noise and self.can_centre:
            return Repair.CENTRING
        return Repair.NONE

    def _may_forecast(self, call: SamplerCall) -> bool:
        if self._history.is_empty or self.has_unlike_calls:
            return False
        return not self._pacing.must_compute(call)

    def _enter_call(self, x: Tensor, sigma: float, call: SamplerCall, regime: Hashable) -> bool:
        """Take note of a new call, and return whether it continues the current segment."""
        previous = self._previous
        self._previous = _PreviousCall(x, sigma, call, regime)
        if previous is None or self.has_unlike_calls:
            return False

        is_alike = x.shape == previous.x.shape and regime == previous.regime
        if same_sigma(sigma, previous.sigma):
            if is_alike and is_another_latent(x, previous.x):  # It is a tile, or new noise.
                is_alike = False
            if self._pacing.calls == 1:
                self.has_unlike_calls = not is_alike
        return is_alike and not self._is_discontinuous(previous, sigma, call, regime)

    def _is_discontinuous(
        self, previous: _PreviousCall, sigma: float, call: SamplerCall, regime: Hashable
    ) -> bool:
        """Return whether the segment ends before this call, whatever its latent is."""
        sigmas_passed = self._schedule.sigmas[int(previous.call.position) : int(call.position) + 1]
        has_risen = any(later > earlier for earlier, later in pairwise(sigmas_passed))
        has_gone_back = call.position < previous.call.position - 1
        return regime != previous.regime or has_risen or has_gone_back or sigma <= 0

    def _new_history(self) -> VelocityHistory:
        return VelocityHistory(self._workload.flow, self._workload.streams, self._workload.mask)

    def _end_segment(self) -> None:
        self._history = self._new_history()
        self._noise.forget_skipped()
        self._pacing.end_segment()

    def _forecast(self, x: Tensor, sigma: float, call: SamplerCall) -> Tensor:
        self._pacing.record_skipped(call)
        denoised = self._history.forecast(x, sigma, call)
        if call.repair is Repair.CENTRING:
            self._noise.record_skipped(x, sigma, self._next_sigma(call), denoised)
        return denoised

    def _compute(self, x: Tensor, sigma: float, call: SamplerCall, model: Predict) -> Tensor:
        next_sigma = self._next_sigma(call)
        if self._noise.has_skipped_steps:
            x, sigma = self._noise.centre(x, sigma, next_sigma)
        denoised = model(x, sigma)

        # The latent comes back unchanged where guidance leaves out the first steps, for example.
        is_at_rest = sigma <= 0 or not (denoised[0] != x).any()
        if is_at_rest or not self._history.matches_shape(denoised):
            self._end_segment()
        if not is_at_rest and not self.has_unlike_calls:
            denoised = self._history.add_computed(x, sigma, call, denoised, next_sigma)
            denoised = self._noise.compensate(denoised)

        miss = self._history.last_miss
        self._pacing.record_computed(call, miss)
        step = min(int(call.position), self._schedule.steps - 1)
        self.error_by_step[step] = miss.by_stream.max() if miss else math.nan
        return denoised

    def _next_sigma(self, call: SamplerCall) -> float:
        next_step = min(int(call.position) + 1, self._schedule.steps)
        return self._schedule.sigmas[next_step]
