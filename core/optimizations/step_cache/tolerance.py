"""Decides when Accelerate computes: whenever a forecast would move some picture too far.

Each computed call shows by how much its forecast would have missed. From that follow the errors
of the steps that were skipped before it, and of those that could be skipped after it. A step's
error reaches the picture times the step's size and the picture's sensitivity. The sum of these is
a picture's *drift*: its expected distance from the plain run's, as a share of the range of its
values. A *stride* goes from one computed call to the next.

The constants were fitted to final pictures of the demo model, its rough variants and the
published DDPM.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...base.schedule import same_sigma
from .pacing import ForecastMiss, Repair, SamplerCall
from .spacing import Vector

_DRIFT_LEFT_BY_CORRECTION = 0.6
"""This share of a stride's drift remains after a correction."""
_LAST_STRIDE_PENALTY = 2.5
"""A stride that ends the run counts so many times, since no later call measures or smooths it."""
_JITTER_WEIGHT = 0.4
"""Errors that follow no slope partly cancel, and count by this share."""
_OVERSPEND = 1.25
"""A stride may spend so many times its even share, since whole steps seldom use a share up."""
_MAX_STRIDE_SHARE = 0.16
"""A stride may skip this share of the run, or half as much where no slope comes true."""
_MAX_NOISE_FALL = 4
"""Once the noise has fallen so many times, the velocity is no longer like the stride's first."""
_FAINT_NOISE_TIME = 0.07
"""Below this time, steps are too small for the fall of the noise to matter."""


def _sensitivity(time: float) -> float:
    """Return how far an error in the latent moves the picture. That is most while it is faint."""
    return 0.4 + 0.05 / (1.02 - time)


_WHOLE_SCHEDULE_WEIGHT = float(np.mean([_sensitivity(time) for time in np.linspace(0, 1, 101)]))
"""The sum of the steps' weights in a run from time 1 to 0."""


@dataclass(frozen=True)
class _Measurement:
    """The error that a computed call showed, and how far its forecast would have reached."""

    miss: ForecastMiss
    distances: Sequence[float]
    """On the clock, from that call to the computed ones before it, the nearest first."""

    def errors_at(self, distances: Sequence[float], is_noisy: bool) -> Vector:
        """Return the errors of a forecast at other distances.

        A line's error grows with both distances, and that from noise far more slowly.
        """
        ratios = [new / old for new, old in zip(distances, self.distances, strict=False)]
        if is_noisy:
            return self.miss.by_stream * math.sqrt(ratios[0])
        smooth = self.miss.trust * math.prod(ratios)
        jittering = (1 - self.miss.trust) * _JITTER_WEIGHT * math.sqrt(ratios[0])
        return self.miss.by_stream * (smooth + jittering)


class Tolerance:
    """A `Pacing` that spreads the drift which is still allowed evenly over the remaining steps."""

    def __init__(self, min_psnr: float, times: Sequence[float], num_measurements: int = 1) -> None:
        """`min_psnr` is in dB against the plain run.

        A run that covers only some of the times from 1 to 0 leaves the rest of the tolerance to
        other samplers. Estimates go by the worst of the last `num_measurements` errors, and
        nothing is skipped before there are as many.
        """
        self._times = times
        self._steps = len(times) - 1
        sensitivities = [_sensitivity(min(time, 1)) for time in times[:-1]]
        self._step_weights = np.abs(np.diff(times)) * sensitivities
        share_of_schedule = min(self._step_weights.sum() / _WHOLE_SCHEDULE_WEIGHT, 1)
        # The errors of different samplers are unrelated, so it is their squares that add up.
        self._allowed_drift = 10 ** (-min_psnr / 20) * math.sqrt(share_of_schedule)
        self._spent_drift: Vector = np.zeros(1)
        self._computed_calls: list[SamplerCall] = []
        """The last two in this segment, the latest first."""
        self._skipped_calls: list[SamplerCall] = []
        """Those of the current stride."""
        self._measurements: deque[_Measurement] = deque(maxlen=num_measurements)
        self._max_skips = 1
        self.calls = 0
        self.computed = 0

    @property
    def estimated_psnr(self) -> float:
        """The PSNR against the plain run that the worst picture is expected to have."""
        open_stride = self._drift_of(self._skipped_calls, Repair.NONE)
        drift = float(self._spent_drift.max() + open_stride.max())
        return -20 * math.log10(drift) if drift > 0 else math.inf

    def must_compute(self, call: SamplerCall) -> bool:
        if len(self._measurements) != self._measurements.maxlen:
            return True
        previous = self._skipped_calls[-1] if self._skipped_calls else self._computed_calls[0]
        if same_sigma(call.time, previous.time):
            # Nothing has shown how two calls at one sigma differ, so they are treated alike.
            return not self._skipped_calls
        if len(self._skipped_calls) >= self._max_skips or self._is_beyond_measuring(call):
            return True

        stride = [*self._skipped_calls, call]
        first_step = max(self._step_of(stride[0]) - 1, 0)
        steps_in_stride = self._step_of(call) + 1 - first_step
        share = min(_OVERSPEND * steps_in_stride / (self._steps - first_step), 1)
        drift = self._drift_of(stride, call.repair)
        drift_left = self._allowed_drift - self._spent_drift_like(drift)
        return not np.all(drift <= share * drift_left)

    def record_skipped(self, call: SamplerCall) -> None:
        self.calls += 1
        self._skipped_calls.append(call)

    def record_computed(self, call: SamplerCall, miss: ForecastMiss | None) -> None:
        self.calls += 1
        self.computed += 1
        if self._computed_calls and same_sigma(call.clock, self._computed_calls[0].clock):
            self._end_stride(call.repair)
            return

        if miss and self._computed_calls:
            self._measurements.append(_Measurement(miss, self._distances_to_computed(call)))
            if not np.isfinite(miss.by_stream).all():
                self._measurements.clear()

        trust = miss.trust if miss and not call.is_noisy else 0
        expected_calls = self._steps * self.calls / (call.position + 1)
        longest_stride = max(round(_MAX_STRIDE_SHARE * expected_calls * (1 + trust) / 2), 1)
        # Strides start short, and at most double.
        self._max_skips = min(2 * len(self._skipped_calls) + 1, longest_stride)
        self._end_stride(call.repair)
        self._computed_calls = [call, *self._computed_calls[:1]]

    def end_segment(self) -> None:
        self._end_stride(Repair.NONE)
        self._computed_calls = []
        self._measurements.clear()

    def _is_beyond_measuring(self, call: SamplerCall) -> bool:
        """Return whether the next call could not show how wrong a forecast for this one was."""
        step = self._step_of(call)
        next_time = self._times[step + 1]
        if next_time > self._times[step]:
            return True
        falls_steeply = next_time < self._computed_calls[0].time / _MAX_NOISE_FALL
        return falls_steeply and call.time > _FAINT_NOISE_TIME and step < self._steps - 1

    def _end_stride(self, repair: Repair) -> None:
        drift = self._drift_of(self._skipped_calls, repair)
        self._spent_drift = self._spent_drift_like(drift) + drift
        self._skipped_calls = []

    def _spent_drift_like(self, drift: Vector) -> Vector:
        """Return the drift so far, in the shape of `drift`.

        If the number of pictures has changed, each is taken to have drifted as far as the worst.
        """
        if self._spent_drift.shape == drift.shape:
            return self._spent_drift
        return np.full_like(drift, self._spent_drift.max())

    def _drift_of(self, skipped_calls: Sequence[SamplerCall], repair: Repair) -> Vector:
        """Return how far forecasts for these calls move each picture.

        A step counts once, however many calls it has.
        """
        if not self._measurements or not skipped_calls:
            return np.zeros_like(self._spent_drift)
        call_by_step = {self._step_of(call): call for call in skipped_calls}
        step_drifts = [
            self._step_weights[step] * self._expected_errors(call)
            for step, call in call_by_step.items()
        ]
        drift: Vector = np.sum(step_drifts, axis=0)
        if self._steps - 1 in call_by_step:
            return _LAST_STRIDE_PENALTY * drift
        if repair is Repair.CORRECTION:
            return _DRIFT_LEFT_BY_CORRECTION * drift
        return drift

    def _expected_errors(self, call: SamplerCall) -> Vector:
        """Return the worst error that any measurement predicts, for each stream of each picture."""
        distances = self._distances_to_computed(call)
        estimates = [
            measurement.errors_at(distances, call.is_noisy) for measurement in self._measurements
        ]
        worst: Vector = np.max(estimates, axis=0)
        return worst

    def _distances_to_computed(self, call: SamplerCall) -> list[float]:
        return [abs(call.clock - computed.clock) for computed in self._computed_calls]

    def _step_of(self, call: SamplerCall) -> int:
        return min(int(call.position), self._steps - 1)
