"""When Auto Cache computes: a budget of model calls, spread over what is left of the run."""

import math
import statistics
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from .velocity import WILD

_TOLERANCE = 0.9  # of the speed-up asked for; the rest is for rounding up, and a reserve for rough stretches
_USUAL, _HARMLESS = 2.0, 0.05  # an error is usual up to so many times the median, or up to this share of the velocity
_MOST_WEIGHT, _FADE = 2.5, 2.0  # a rough stretch counts up to so many times its length, fading over so many strides
_HORIZON = 6  # strides that are fitted to whole calls together


def fewest(steps: int) -> int:
    """The fewest computed steps that still make a picture of the same thing."""
    return min(steps, max(3, math.isqrt(steps)))


def usual_pace(times: Sequence[float]) -> list[float]:
    """How much of the run's difficulty lies before each step.

    Most follows the noise level. The rest follows the steps, and favours the first, where real models change fastest.
    """
    travelled = list(accumulate((abs(a - b) for a, b in pairwise(times)), initial=0.0))
    steps = len(times) - 1
    return [0.75 * travelled[step] / (travelled[-1] or 1) + 0.25 * (step / steps) ** 0.8 for step in range(steps)]


def _stride(widths: NDArray[np.float64], budget: int) -> int:
    """How many calls on to compute next, for `budget` strides over calls of these widths."""
    if budget >= len(widths):
        return 1
    if budget > _HORIZON:  # strides are equal, but a call that is wider is one by itself
        beyond = np.sort(widths).cumsum()[::-1][:budget]
        covered = np.minimum(1, widths / ((beyond / np.arange(budget, 0, -1)).min() or 1)).cumsum()
        widths, budget = widths[: max(_HORIZON, 1 + int(np.abs(covered - _HORIZON).argmin()))], _HORIZON
    places = np.concatenate([[0], widths.cumsum()])
    costs = np.where(np.tri(len(places), dtype=bool), np.inf, (places - places[:, None]) ** 3)  # as a line's error
    rest = costs[:, -1]
    for _ in range(budget - 2):
        rest = (costs + rest).min(1)
    return int((costs[0] + rest).argmin())


class Budget:
    """Calls are placed by their sigma. They are counted only to learn how many of them a sampler makes in a step."""

    def __init__(self, pace: Sequence[float], speedup: float, planned: bool = False) -> None:
        """A `planned` pace is kept to as it is: with no warm-up, and no more calls for rough stretches."""
        self._pace, self._speedup, self._planned, steps = pace, speedup, planned, len(pace)
        self._fewest = 1 if planned and steps > 3 else fewest(steps)
        self.limited = round(steps / speedup) < self._fewest
        self._warmup = 1 if planned else min(round(steps / speedup) // 4, round(steps / 10))
        self.calls = self.computed = self._wait = 0
        self._ended = self._rough = False
        self._places: list[float] = []
        self._bends: list[float] = []

    def is_due(self, position: float) -> bool:
        """The last step is always computed, since nothing could mend its error."""
        return self._wait <= 0 or len(self._pace) <= 3 or (position >= len(self._pace) - 1 and not self._ended)

    def skip(self) -> None:
        self.calls, self._wait = self.calls + 1, self._wait - 1

    def spend(self, position: float, error: float = math.nan) -> None:
        """`error` is how wrong the forecast for this computed call would have been."""
        last = len(self._pace) - 1
        rate = self.calls / position if position >= 1 else 1
        self.calls, self.computed, self._ended = self.calls + 1, self.computed + 1, position >= last
        ahead = 0 if self._ended else max(1, round((last - position) * rate), last + 1 - self.calls)
        places = np.interp(np.linspace(position, last, ahead + 1), range(last + 1), self._pace)
        weight = 1.0 if self._planned else self._roughness(float(places[0]), error)
        self._rough |= weight > 1.1 or (error > WILD and not self._planned)

        share = (self.calls + ahead) / self._speedup
        most = int(share / _TOLERANCE)
        rounded_up = most if self._rough else min(math.ceil(share - 1e-6), most)
        left = max(round(share), self._fewest, rounded_up) - self.computed
        if self.computed < self._warmup:
            self._wait = 0
        elif left < 2 or self._ended:
            self._wait = (ahead if left > 0 else max(ahead, round(self._speedup))) - 1
        else:
            widths = np.abs(np.diff(places))
            strides = left * (widths.cumsum() - widths) / (widths.sum() or 1)
            self._wait = _stride(widths * (1 + (weight - 1) * np.exp(-strides / _FADE)), left) - 1

    def _roughness(self, place: float, error: float) -> float:
        """How many times shorter strides should be here.

        A line's error grows with the distances from its two points. What is left is the model's own bend, and a stride
        costs that times the cube of its length. Over the warm-up's short distances, jitter would pass for a bend.
        """
        earlier, self._places = self._places, [*self._places[-1:], place]
        distances = math.prod(abs(place - other) for other in earlier)
        if len(earlier) < 2 or self.computed <= self._warmup or not distances or not math.isfinite(error):
            return 1.0
        bend, usual = error / distances, _USUAL * statistics.median(self._bends or [math.inf])
        rough = error > _HARMLESS and bend > usual
        self._bends.append(usual if rough else bend)
        return min(math.pow(bend / max(usual, 1e-9), 1 / 3), _MOST_WEIGHT) if rough else 1.0


def usual_steps(times: Sequence[float], count: int) -> list[int]:
    """The steps that are computed on a smooth model."""
    pace, chosen = usual_pace(times), []
    budget = Budget(pace, len(pace) / count)
    for step in range(len(pace)):
        if budget.is_due(step):
            chosen.append(step)
            budget.spend(step)
        else:
            budget.skip()
    return chosen
