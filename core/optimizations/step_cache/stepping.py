"""Tells from a sampler's calls, and never from its name, whether a skipped step's error can be taken out again."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_USUAL_DEVIATION = 0.3  # of a step's length; multistep samplers stay under it
_MOST_DEVIATION = 0.8
_MOST_OVERSHOOT = 1.3  # times the velocity's turns; a second-order sampler deviates by half of them
_NEAR_ENOUGH = 1e-6  # of the latent's length, for a step that hardly moves it


@dataclass(frozen=True)
class _EulerStep:
    end: Tensor
    velocity: Tensor
    size: float
    turn: Tensor
    """How the velocity differs from that of the step before."""


class Stepping:
    """Compares each latent with the one that an Euler step along the schedule would have given.

    A sampler that stays near it calls the model once a step, adds no noise, and moves the latent by about the step's
    size times each velocity.
    """

    def __init__(self, sigmas: Sequence[float], rounding: float, mask: Tensor | None) -> None:
        """`rounding` is the latent's relative precision. Where `mask` is 0, the sampler ignores the predictions."""
        self._sigmas = sigmas
        self._rounding = max(rounding, _NEAR_ENOUGH)
        self._mask = mask
        self._expected: _EulerStep | None = None
        self._deviations: list[float] = []
        self._overshoots = 0.0
        self._turns = 0.0
        self.calls = 0

    @property
    def is_like_euler(self) -> bool:
        """Whether the sampler usually stays near Euler's steps, and has not just done something else."""
        if not self._deviations:
            return True
        return (
            statistics.median(self._deviations) <= _USUAL_DEVIATION
            and self._deviations[-1] <= _MOST_DEVIATION
        )

    @property
    def takes_corrections(self) -> bool:
        """Whether a velocity may also make up for earlier ones. A sampler of a high order overshoots on that."""
        return self.is_like_euler and self._overshoots <= _MOST_OVERSHOOT * self._turns

    def measure(self, x: Tensor, position: float) -> None:
        """Take note of the next call's latent, and of its sigma's place in the schedule. It waits for the device."""
        if not self.calls:
            return
        step = self._expected
        is_at_another_step = position == int(position) and position != self.calls
        if step is None or step.end.shape != x.shape or is_at_another_step:
            self._deviations.append(math.inf)
            return
        lengths = torch.stack(
            [self._length(part) for part in (x - step.end, step.end, step.velocity, step.turn)]
        )
        distance, whole, speed, turn = lengths.tolist()
        distance = max(distance - self._rounding * whole, 0)
        length = max(step.size * speed, _NEAR_ENOUGH * whole)
        self._deviations.append(distance / length if length else 0)
        if self.is_like_euler and length:
            self._overshoots += distance / length
            self._turns += step.size * turn / length

    def remember(self, x: Tensor, denoised: Tensor) -> None:
        """Take note of the prediction that the sampler gets."""
        before, self._expected = self._expected, None
        if self.calls + 1 < len(self._sigmas) and self._sigmas[self.calls] > 0:
            sigma, next_sigma = self._sigmas[self.calls : self.calls + 2]
            velocity = (x - denoised) / sigma
            is_alike = before is not None and before.velocity.shape == x.shape
            turn = velocity - (before.velocity if before and is_alike else velocity)
            self._expected = _EulerStep(
                x + (next_sigma - sigma) * velocity, velocity, abs(next_sigma - sigma), turn
            )
        self.calls += 1

    def _length(self, values: Tensor) -> Tensor:
        if self._mask is not None and self._mask.shape == values.shape:
            values = values * (self._mask >= 1).to(values)
        return values.square().sum().sqrt()
