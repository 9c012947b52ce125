"""Decides when Auto Cache computes.

A budget of model calls is spread over the run at a given pace. Where the measured errors show
that the model is rough, the next strides are shortened.
"""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from .pacing import ForecastMiss, SamplerCall
from .spacing import Vector, cheapest_strides

MIN_SHARE_OF_SPEEDUP = 0.9
"""This share of the requested speed-up is always kept. The rest is for rounding up, and is a
reserve for rough parts of the run."""
MIN_COMPUTED_STEPS = 3
"""Nothing is skipped in a run of at most so many steps."""

# Errors are shares of the velocity.
_HARMLESS_ERROR = 0.05
"""An error up to this never counts as rough."""
_WILD_ERROR = 0.4
"""An error above this releases the reserve."""
_MAX_USUAL_CURVATURE = 2.0
"""Curvature counts as rough above this multiple of its median."""

_RESERVE_ROUGHNESS = 1.1
"""Roughness above this releases the reserve."""
_MAX_ROUGHNESS = 2.5
"""A rough part of the run counts for up to so many times its length."""
_ROUGHNESS_FADE_STRIDES = 2.0
_HORIZON_STRIDES = 6
"""So many strides are fitted to whole calls together."""


def min_computed_steps(steps: int) -> int:
    """Return the fewest computed steps that still make a picture of the same thing."""
    return min(steps, max(MIN_COMPUTED_STEPS, math.isqrt(steps)))


def affordable_calls(calls: int, speedup: float, with_reserve: bool = False) -> int:
    """Return how many of the calls may be computed.

    When they are few, one more is worth several dB, so the count is rounded up where that keeps
    enough of the speed-up.
    """
    exact = calls / speedup
    limit = int(exact / MIN_SHARE_OF_SPEEDUP)
    if not with_reserve:
        limit = min(math.ceil(exact - 1e-6), limit)
    return max(round(exact), limit)


def _next_stride_length(widths: Vector, num_strides: int) -> int:
    """Return the length in calls of the first of `num_strides` strides over calls so wide."""
    if num_strides >= len(widths):
        return 1
    if num_strides > _HORIZON_STRIDES:
        widths = widths[: _calls_within_horizon(widths, num_strides)]
        num_strides = _HORIZON_STRIDES
    edges = np.concatenate([[0], widths.cumsum()])
    # The error that a linear forecast adds up grows with the cube of the stride's width.
    costs = (edges - edges[:, None]) ** 3
    return cheapest_strides(costs, num_strides)[1]


def _calls_within_horizon(widths: Vector, num_strides: int) -> int:
    """Return how many calls the first `_HORIZON_STRIDES` strides cover.

    Strides are equally wide, except that a call which is wider than that is a stride by itself.
    """
    # Entry n is the width that is left, once each of the n widest calls has its own stride.
    widths_left = np.sort(widths).cumsum()[::-1][:num_strides]
    strides_left = np.arange(num_strides, 0, -1)
    stride_width = (widths_left / strides_left).min() or 1
    strides_covered = np.minimum(1, widths / stride_width).cumsum()
    last_call = int(np.abs(strides_covered - _HORIZON_STRIDES).argmin())
    return max(_HORIZON_STRIDES, 1 + last_call)


class Budget:
    """A `Pacing` that computes as many calls as the requested speed-up affords.

    Calls are placed by their sigma. They are counted only to learn how many of them the sampler
    makes in a step.
    """

    def __init__(self, pace: Sequence[float], speedup: float, is_planned: bool = False) -> None:
        """A planned pace is followed as it is, with no further calls for rough parts."""
        self._pace = pace
        self._speedup = speedup
        self._is_planned = is_planned
        self._steps = len(pace) - 1
        if is_planned and self._steps > MIN_COMPUTED_STEPS:
            self._min_computed = 1
        else:
            self._min_computed = min_computed_steps(self._steps)
        self.is_out_of_reach = round(self._steps / speedup) < self._min_computed
        """Whether the run has too few steps for the requested speed-up."""
        self.calls = 0
        self.computed = 0
        self._skips_left = 0
        self._uses_reserve = False
        self._computed_paces: list[float] = []
        """The pace at each of the last two computed calls."""
        self._curvatures: list[float] = []

    def must_compute(self, call: SamplerCall) -> bool:
        return self._skips_left <= 0 or self._steps <= MIN_COMPUTED_STEPS or self._speedup == 1

    def record_skipped(self, call: SamplerCall) -> None:
        self.calls += 1
        self._skips_left -= 1

    def record_computed(self, call: SamplerCall, miss: ForecastMiss | None) -> None:
        """Count the call, and decide how many to skip after it."""
        calls_per_step = self.calls / call.position if call.position >= 1 else 1
        self.calls += 1
        self.computed += 1
        calls_ahead = self._calls_ahead(call.position, calls_per_step)
        paces = self._paces_ahead(call.position, calls_ahead)

        roughness = 1.0
        if not self._is_planned:
            worst_error = float(miss.by_stream.max()) if miss else math.nan
            roughness = self._measure_roughness(float(paces[0]), worst_error)
            if roughness > _RESERVE_ROUGHNESS or worst_error > _WILD_ERROR:
                self._uses_reserve = True

        affordable = affordable_calls(self.calls + calls_ahead, self._speedup, self._uses_reserve)
        budget_left = max(affordable, self._min_computed) - self.computed
        if budget_left < 1:
            # Skip to the end of the last step. Calls beyond that are computed at the speed-up.
            calls_to_the_end = calls_ahead + round(calls_per_step) - 1
            self._skips_left = max(calls_to_the_end, round(self._speedup) - 1)
        elif not calls_ahead:
            self._skips_left = 0
        else:
            num_strides = budget_left + 1
            widths = np.abs(np.diff(paces))
            strides_before = num_strides * (widths.cumsum() - widths) / (widths.sum() or 1)
            weights = 1 + (roughness - 1) * np.exp(-strides_before / _ROUGHNESS_FADE_STRIDES)
            self._skips_left = _next_stride_length(widths * weights, num_strides) - 1

    def end_segment(self) -> None:
        """Do nothing, since the budget holds for the whole run."""

    def _calls_ahead(self, position: float, calls_per_step: float) -> int:
        """Return how many more calls are expected, up to the first of the last step."""
        last_step = self._steps - 1
        if position >= last_step:
            return 0
        at_this_rate = round((last_step - position) * calls_per_step)
        return max(1, at_this_rate, self._steps - self.calls)

    def _paces_ahead(self, position: float, calls_ahead: int) -> Vector:
        """Return the pace at this call, at each of the calls ahead, and at the end of the run."""
        positions = [*np.linspace(position, self._steps - 1, calls_ahead + 1), self._steps]
        paces: Vector = np.interp(positions, range(self._steps + 1), self._pace)
        return paces

    def _measure_roughness(self, pace: float, error: float) -> float:
        """Take note of a computed call's error, and return how many times shorter strides must be.

        A linear forecast's error grows with the distances from its two points. Dividing by them
        leaves the model's own curvature, and a stride costs that times the cube of its length.
        """
        earlier_paces = self._computed_paces
        self._computed_paces = [*earlier_paces[-1:], pace]
        if self.calls == 2 and error > _WILD_ERROR:
            return _MAX_ROUGHNESS  # The very first step was already too long.

        distance_product = math.prod(abs(pace - earlier) for earlier in earlier_paces)
        if len(earlier_paces) < 2 or not distance_product or not math.isfinite(error):
            return 1.0

        curvature = error / distance_product
        max_usual = _MAX_USUAL_CURVATURE * statistics.median(self._curvatures or [math.inf])
        is_rough = error > _HARMLESS_ERROR and curvature > max_usual
        if not is_rough:
            self._curvatures.append(curvature)
            return 1.0
        self._curvatures.append(max_usual)
        return min(math.pow(curvature / max(max_usual, 1e-9), 1 / 3), _MAX_ROUGHNESS)
