"""Which steps Auto Cache computes on a smooth model, from the run's sigmas alone.

Noise levels are flow times, the share of noise in the latent, whatever the model predicts and the schedule counts.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
_PURE = 0.999  # a run that starts above this starts from pure noise
# How small a share of the latent the picture must be to make no difference, and how much of the clock follows the
# steps, since a schedule is dense where its makers saw the model change. A model that knows pure noise is smooth up to
# there. Any other starts from a guess, whose error grows as the picture fades.
_FROM_PURE_NOISE, _FROM_A_GUESS = (0.3, 0.25), (0.01, 0.5)
_BLIND = 1.5  # a first stride from such a guess costs so much more, since it has no slope to follow
_UNCORRECTED, _LARGE = (
    3.0,
    0.04,
)  # and the last so much more if the last step is large, since that makes the picture
_GENEROUS = (
    0.6  # with a budget above this share of the steps, such a guess is followed by a second at once
)
_FINEST = 200  # steps; a longer run is paced as one of this length


def clock(times: Sequence[float]) -> list[float]:
    """For each of the flow times, a place from 0 to 1, over which a model's velocity changes about evenly.

    A model's answer changes about as much whenever the picture's share of the latent doubles.
    """
    faint, by_steps = _FROM_PURE_NOISE if times[0] > _PURE else _FROM_A_GUESS
    seen = np.log((1 - np.asarray(times, float)).clip(0) + faint)
    travelled = np.abs(np.diff(seen, prepend=seen[0])).cumsum()
    places = (1 - by_steps) * travelled / (travelled[-1] or 1) + by_steps * np.linspace(
        0, 1, len(times)
    )
    return list(map(float, places))


def cheapest(costs: Vector, strides: int) -> list[int]:
    """Where so many strides from the first place to the last begin. `costs[a, b]` is that of one from `a` to `b`."""
    costs = np.where(np.tri(len(costs), dtype=bool), np.inf, costs)
    rests, starts = [costs[:, -1]], [0]
    for _ in range(strides - 2):
        rests.append((costs + rests[-1]).min(1))
    for rest in reversed(rests[: strides - 1]):
        starts.append(int((costs[starts[-1]] + rest).argmin()))
    return starts


def usual_steps(times: Sequence[float], count: int) -> list[int]:
    """The steps that leave the least error. A skipped step errs by its distances from the computed ones on each side.

    That counts by the root of its size, since small steps also steer the large ones. The last stride has only one side,
    and is never corrected, so it is long only where the last steps are small.
    """
    places, sizes = np.array(clock(times)), np.sqrt(np.abs(np.diff(times)))
    costs = np.zeros((len(places), len(places)))
    for step, (place, size) in enumerate(zip(places, sizes, strict=False)):
        before, after = place - places[:step], places[step + 1 :] - place
        costs[:step, step + 1 : -1] += size * np.outer(before, after[:-1])
        costs[:step, -1] += size * before**2
    costs[0] *= _BLIND if times[0] <= _PURE else 1
    costs[:, -1] *= _UNCORRECTED if np.ptp(times[-2:]) > _LARGE else 1
    if count > max(1, _GENEROUS * len(sizes)) and times[0] <= _PURE:
        costs[0, 2:] = np.inf
    return cheapest(costs, count)


def pace_of(computed: Sequence[int], steps: int) -> Vector:
    """For each sigma, how many strides lie before it. A stride goes from a computed step to the next, or to the end."""
    return np.interp(range(steps + 1), [*computed, steps], range(len(computed) + 1))


def usual_pace(times: Sequence[float], count: int) -> list[float]:
    """For `count` computed steps."""
    steps = len(times) - 1
    coarse = min(steps, _FINEST)
    marks = np.linspace(0, steps, coarse + 1)
    thinned = np.interp(marks, range(steps + 1), times).tolist()
    computed = usual_steps(thinned, max(1, round(count * coarse / (steps or 1))))
    return list(map(float, np.interp(range(steps + 1), marks, pace_of(computed, coarse))))
