"""When Accelerate computes: whenever a forecast would move some picture further than the tolerance allows.

Each computed call shows by how much its forecast would have missed. From that follow the errors of the steps that were
skipped before it, and of those that could be skipped after it. A step's error reaches the picture times the step's size
and the picture's sensitivity. The sum of these is a picture's *drift*: its expected distance from the plain run's, as a
share of the range of its values. A *stride* goes from one computed call to the next.

The constants were fitted to final pictures of the demo model, its rough variants and the published DDPM.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...base.schedule import same_sigma
from .pacing import Call, Miss, Repair
from .spacing import Vector

_LEFT_BY_A_CORRECTION = 0.6  # of a stride's drift
_AT_THE_END = 2.5  # a stride that ends the run counts so many times, since no later call can measure or smooth it
_JITTER = 0.4  # errors that follow no slope partly cancel, and count by this share
_EAGERNESS = (
    1.25  # times its even share that a stride may spend, since whole steps seldom use a share up
)
_LONGEST = (
    0.16  # the share of the run that a stride may skip, or half as much where no slope comes true
)
_STEEPEST_FALL = (
    4  # once the noise has fallen so many times, the velocity is no longer like the stride's first
)
_FAINT_NOISE = 0.07  # below this time, steps are too small for that to matter


def sensitivity(time: float) -> float:
    """Return how far an error in the latent moves the picture. It is greatest while the picture is still faint."""
    return 0.4 + 0.05 / (1.02 - time)


_WHOLE_SCHEDULE = float(np.mean([sensitivity(time) for time in np.linspace(0, 1, 101)]))


@dataclass(frozen=True)
class _Evidence:
    miss: Miss
    distances: Sequence[float]
    """On the clock, from the call that it was measured at to the computed ones before that, the nearest first."""

    def errors_at(self, distances: Sequence[float], is_noisy: bool) -> Vector:
        """Return the errors of a forecast at other distances. A line's grow with both, and noise's far more slowly."""
        ratios = [new / old for new, old in zip(distances, self.distances, strict=False)]
        if is_noisy:
            return self.miss.errors * math.sqrt(ratios[0])
        smooth = self.miss.trust * math.prod(ratios)
        jittering = (1 - self.miss.trust) * _JITTER * math.sqrt(ratios[0])
        return self.miss.errors * (smooth + jittering)


class Tolerance:
    """A `Pacing` that spreads the drift which is still allowed evenly over the steps that are left."""

    def __init__(self, decibels: float, times: Sequence[float], memory: int = 1) -> None:
        """A run that covers only some of the `times` from 1 to 0 leaves the rest of the tolerance to other samplers.

        It goes by the worst of the last `memory` measurements, and skips nothing before it has as many.
        """
        self._times = times
        self._steps = len(times) - 1
        self._weights = np.abs(np.diff(times)) * [sensitivity(min(time, 1)) for time in times[:-1]]
        share = min(self._weights.sum() / _WHOLE_SCHEDULE, 1)
        self._allowed = 10 ** (-decibels / 20) * math.sqrt(
            share
        )  # the stages' errors are unrelated, so squares add up
        self._spent: Vector = np.zeros(1)
        self._points: list[Call] = []
        self._evidence: deque[_Evidence] = deque(maxlen=memory)
        self._skipped: list[Call] = []
        self._most_skips = 1
        self.calls = 0
        self.computed = 0

    @property
    def decibels(self) -> float:
        """The PSNR against the plain run that the worst picture is expected to have."""
        drift = float(self._spent.max() + self._drift(self._skipped, Repair.NONE).max())
        return -20 * math.log10(drift) if drift > 0 else math.inf

    def is_due(self, call: Call) -> bool:
        if len(self._evidence) != self._evidence.maxlen:
            return True
        previous = self._skipped[-1] if self._skipped else self._points[0]
        if same_sigma(
            call.time, previous.time
        ):  # nothing has shown how such calls differ, so they are treated alike
            return not self._skipped
        if len(self._skipped) >= self._most_skips or self._leaves_the_stride(call):
            return True
        stride = [*self._skipped, call]
        start = max(self._step(stride[0]) - 1, 0)
        share = min(_EAGERNESS * (self._step(call) + 1 - start) / (self._steps - start), 1)
        drift = self._drift(stride, call.repair)
        return not np.all(drift <= share * (self._allowed - self._spent_like(drift)))

    def skip(self, call: Call) -> None:
        self.calls += 1
        self._skipped.append(call)

    def spend(self, call: Call, miss: Miss | None) -> None:
        self.calls += 1
        self.computed += 1
        if self._points and same_sigma(call.place, self._points[0].place):
            self._end_stride(call.repair)
            return
        if miss and self._points:
            self._evidence.append(_Evidence(miss, self._distances(call)))
            if not np.isfinite(miss.errors).all():
                self._evidence.clear()
        trust = miss.trust if miss and not call.is_noisy else 0
        expected_calls = self._steps * self.calls / (call.position + 1)
        longest = max(round(_LONGEST * expected_calls * (1 + trust) / 2), 1)
        self._most_skips = min(
            2 * len(self._skipped) + 1, longest
        )  # strides start short, and at most double
        self._end_stride(call.repair)
        self._points = [call, *self._points[:1]]

    def end_stretch(self) -> None:
        self._end_stride(Repair.NONE)
        self._points = []
        self._evidence.clear()

    def _leaves_the_stride(self, call: Call) -> bool:
        """Return whether the call after this one could not say how wrong a forecast for this one was."""
        step = self._step(call)
        next_time = self._times[step + 1]
        falls_steeply = (
            next_time < self._points[0].time / _STEEPEST_FALL and call.time > _FAINT_NOISE
        )
        return next_time > self._times[step] or (falls_steeply and step < self._steps - 1)

    def _end_stride(self, repair: Repair) -> None:
        drift = self._drift(self._skipped, repair)
        self._spent = self._spent_like(drift) + drift
        self._skipped = []

    def _spent_like(self, drift: Vector) -> Vector:
        """If the number of pictures has changed, each is taken to have drifted as far as the worst."""
        return (
            self._spent
            if self._spent.shape == drift.shape
            else np.full_like(drift, self._spent.max())
        )

    def _drift(self, skipped: Sequence[Call], repair: Repair) -> Vector:
        """Return how far these forecasts move each picture. A step counts once, however many calls it has."""
        if not self._evidence or not skipped:
            return np.zeros_like(self._spent)
        by_step = {self._step(call): call for call in skipped}
        drift: Vector = np.sum(
            [self._weights[step] * self._errors(call) for step, call in by_step.items()], axis=0
        )
        if self._steps - 1 in by_step:
            return _AT_THE_END * drift
        return _LEFT_BY_A_CORRECTION * drift if repair is Repair.CORRECTION else drift

    def _errors(self, call: Call) -> Vector:
        estimates = [
            evidence.errors_at(self._distances(call), call.is_noisy) for evidence in self._evidence
        ]
        worst: Vector = np.max(estimates, axis=0)
        return worst

    def _distances(self, call: Call) -> list[float]:
        return [abs(call.place - point.place) for point in self._points]

    def _step(self, call: Call) -> int:
        return min(int(call.position), self._steps - 1)
