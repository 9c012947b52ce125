"""Chooses the steps that Auto Cache computes on a smooth model, from the run's sigmas alone.

Noise levels are *flow times*: the share of noise in the latent, whatever the model predicts and
however the schedule counts. A *stride* goes from one computed step to the next, or to the end of
the run. A *pace* gives, for each sigma, how many strides lie before it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


class _ClockShape(NamedTuple):
    """The two constants of a forecast clock."""

    faint_share: float
    """Below this share of the latent, the picture makes no difference."""
    step_weight: float
    """How much of the clock follows the steps. A schedule is dense where its makers saw the
    model change."""


_PURE_NOISE_TIME = 0.999
"""A run that starts above this time starts from pure noise."""

# A model that knows pure noise is smooth up to there. Any other starts from a guess, whose error
# grows as the picture fades.
_FROM_PURE_NOISE = _ClockShape(faint_share=0.3, step_weight=0.25)
_FROM_A_GUESS = _ClockShape(faint_share=0.01, step_weight=0.5)

_FIRST_STRIDE_PENALTY = 1.5
"""The first stride from a guess costs so many times more, since it has no slope to follow."""
_LAST_STRIDE_PENALTY = 3.0
"""The last stride costs so many times more if the last step is large, and so makes the picture."""
_LARGE_LAST_STEP = 0.04
_GENEROUS_BUDGET = 0.6
"""With a budget above this share of the steps, a guess is followed by a computed step at once."""
_MAX_PACED_STEPS = 200
"""A longer run is paced as one of this length."""


def forecast_clock(times: Sequence[float]) -> list[float]:
    """Map flow times to a scale from 0 to 1, over which a model's velocity changes about evenly.

    A model's answer changes by about as much whenever the picture's share of the latent doubles.
    """
    shape = _FROM_PURE_NOISE if times[0] > _PURE_NOISE_TIME else _FROM_A_GUESS
    picture_shares = (1 - np.asarray(times, float)).clip(0)
    log_shares = np.log(picture_shares + shape.faint_share)
    travelled = np.abs(np.diff(log_shares, prepend=log_shares[0])).cumsum()
    by_picture = (1 - shape.step_weight) * travelled / (travelled[-1] or 1)
    by_steps = shape.step_weight * np.linspace(0, 1, len(times))
    return list(map(float, by_picture + by_steps))


def cheapest_strides(costs: Vector, num_strides: int) -> list[int]:
    """Return where each stride begins, on the cheapest way from the first point to the last.

    `costs[a, b]` is the cost of a stride from point `a` to point `b`.
    """
    is_not_forward = np.tri(len(costs), dtype=bool)
    costs = np.where(is_not_forward, np.inf, costs)

    # `costs_to_end[n][a]` is the least cost from point `a` to the last one, in n + 1 strides.
    costs_to_end = [costs[:, -1]]
    for _ in range(num_strides - 2):
        costs_to_end.append((costs + costs_to_end[-1]).min(1))

    starts = [0]
    for cost_to_end in reversed(costs_to_end[: num_strides - 1]):
        starts.append(int((costs[starts[-1]] + cost_to_end).argmin()))
    return starts


def default_computed_steps(times: Sequence[float], count: int) -> list[int]:
    """Return the `count` steps whose computation leaves the least error on a smooth model.

    A skipped step errs by the product of its distances from the computed steps on each side. That
    is weighted by only the root of its size, since small steps also steer the large ones. The
    last stride has only one side and is never corrected, so it is long only where the last steps
    are small.
    """
    clock = np.array(forecast_clock(times))
    step_weights = np.sqrt(np.abs(np.diff(times)))
    costs = np.zeros((len(clock), len(clock)))
    for step, weight in enumerate(step_weights):
        from_start = clock[step] - clock[:step]
        to_end = clock[step + 1 :] - clock[step]
        costs[:step, step + 1 : -1] += weight * np.outer(from_start, to_end[:-1])
        costs[:step, -1] += weight * from_start**2

    starts_from_guess = times[0] <= _PURE_NOISE_TIME
    if starts_from_guess:
        costs[0] *= _FIRST_STRIDE_PENALTY
    if np.ptp(times[-2:]) > _LARGE_LAST_STEP:
        costs[:, -1] *= _LAST_STRIDE_PENALTY
    if starts_from_guess and count > max(1, _GENEROUS_BUDGET * len(step_weights)):
        costs[0, 2:] = np.inf
    return cheapest_strides(costs, count)


def pace_of(computed: Sequence[int], steps: int) -> Vector:
    """Return the pace, `[steps + 1]`, of a run that computes these steps."""
    return np.interp(range(steps + 1), [*computed, steps], range(len(computed) + 1))


def default_pace(times: Sequence[float], count: int) -> list[float]:
    """Return the pace that suits a smooth model, if `count` steps are computed."""
    steps = len(times) - 1
    coarse_steps = min(steps, _MAX_PACED_STEPS)
    coarse_positions = np.linspace(0, steps, coarse_steps + 1)
    coarse_times = np.interp(coarse_positions, range(steps + 1), times).tolist()
    coarse_count = max(1, round(count * coarse_steps / (steps or 1)))
    coarse_pace = pace_of(default_computed_steps(coarse_times, coarse_count), coarse_steps)
    return list(map(float, np.interp(range(steps + 1), coarse_positions, coarse_pace)))
