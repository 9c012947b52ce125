"""When Auto Cache computes: a budget of model calls, spread at a pace, which the measured errors overrule."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from .pacing import Call, Miss
from .spacing import Vector, cheapest

_TOLERANCE = (
    0.9  # of the speed-up asked for; the rest is for rounding up, and a reserve for rough stretches
)
_USUAL, _HARMLESS = (
    2.0,
    0.05,
)  # an error is usual up to so many times the median, or up to this share of the velocity
_WILD = 0.4  # an error of this share of the velocity spends the reserve
_MOST_WEIGHT, _FADE = (
    2.5,
    2.0,
)  # a rough stretch counts up to so many times its length, fading over so many strides
_HORIZON = 6  # strides that are fitted to whole calls together


def fewest(steps: int) -> int:
    """The fewest computed steps that still make a picture of the same thing."""
    return min(steps, max(3, math.isqrt(steps)))


def affordable(calls: int, speedup: float, reserve: bool = False) -> int:
    """How many of the calls may be computed. With few, one more is worth several dB, so it rounds up where it may."""
    share = calls / speedup
    most = int(share / _TOLERANCE)
    return max(round(share), most if reserve else min(math.ceil(share - 1e-6), most))


def _stride(widths: Vector, budget: int) -> int:
    """How many calls on to compute next, for `budget` strides over calls of these widths."""
    if budget >= len(widths):
        return 1
    if budget > _HORIZON:  # strides are equal, but a call that is wider is one by itself
        beyond = np.sort(widths).cumsum()[::-1][:budget]
        covered = np.minimum(1, widths / ((beyond / np.arange(budget, 0, -1)).min() or 1)).cumsum()
        widths, budget = (
            widths[: max(_HORIZON, 1 + int(np.abs(covered - _HORIZON).argmin()))],
            _HORIZON,
        )
    places = np.concatenate([[0], widths.cumsum()])
    return cheapest((places - places[:, None]) ** 3, budget)[1]  # as a line's error


class Budget:
    """Calls are placed by their sigma. They are counted only to learn how many of them a sampler makes in a step."""

    def __init__(self, pace: Sequence[float], speedup: float, planned: bool = False) -> None:
        """A `planned` pace is kept to as it is, with no more calls for rough stretches."""
        self._pace, self._speedup, self._planned, self._steps = (
            pace,
            speedup,
            planned,
            len(pace) - 1,
        )
        self._fewest = 1 if planned and self._steps > 3 else fewest(self._steps)
        self.limited = round(self._steps / speedup) < self._fewest
        self.calls = self.computed = self._wait = 0
        self._rough = False
        self._places: list[float] = []
        self._bends: list[float] = []

    def is_due(self, call: Call) -> bool:
        return self._wait <= 0 or self._steps <= 3 or self._speedup == 1

    def skip(self, call: Call) -> None:
        self.calls += 1
        self._wait -= 1

    def end_stretch(self) -> None:
        """The budget holds for the whole run, so nothing changes."""

    def spend(self, call: Call, miss: Miss | None) -> None:
        position = call.position
        error = float(miss.errors.max()) if miss else math.nan
        last = self._steps - 1
        rate = self.calls / position if position >= 1 else 1
        self.calls, self.computed = self.calls + 1, self.computed + 1
        ahead = (
            0
            if position >= last
            else max(1, round((last - position) * rate), last + 1 - self.calls)
        )
        places = np.interp(
            [*np.linspace(position, last, ahead + 1), last + 1], range(last + 2), self._pace
        )
        weight = 1.0 if self._planned else self._roughness(float(places[0]), error)
        self._rough |= weight > 1.1 or (error > _WILD and not self._planned)

        left = (
            max(affordable(self.calls + ahead, self._speedup, self._rough), self._fewest)
            - self.computed
        )
        if left < 1 or not ahead:
            self._wait = 0 if left > 0 else max(ahead + round(rate) - 1, round(self._speedup) - 1)
        else:
            widths = np.abs(np.diff(places))
            strides = (left + 1) * (widths.cumsum() - widths) / (widths.sum() or 1)
            self._wait = (
                _stride(widths * (1 + (weight - 1) * np.exp(-strides / _FADE)), left + 1) - 1
            )

    def _roughness(self, place: float, error: float) -> float:
        """How many times shorter strides should be here.

        A line's error grows with the distances from its two points. What is left is the model's own bend, and a stride
        costs that times the cube of its length.
        """
        earlier, self._places = self._places, [*self._places[-1:], place]
        distances = math.prod(abs(place - other) for other in earlier)
        if self.calls == 2 and error > _WILD:  # the very first step was already too long
            return _MOST_WEIGHT
        if len(earlier) < 2 or not distances or not math.isfinite(error):
            return 1.0
        bend, usual = error / distances, _USUAL * statistics.median(self._bends or [math.inf])
        rough = error > _HARMLESS and bend > usual
        self._bends.append(usual if rough else bend)
        return min(math.pow(bend / max(usual, 1e-9), 1 / 3), _MOST_WEIGHT) if rough else 1.0
