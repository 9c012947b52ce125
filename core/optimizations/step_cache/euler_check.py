"""Tells whether a skipped step's error can be taken out of the latent again.

That depends on the sampler, which is judged by its calls and never by its name.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# A deviation is a latent's distance from Euler's, as a share of the step's length.
_MAX_MEDIAN_DEVIATION = 0.3
"""Multistep samplers stay under this."""
_MAX_LATEST_DEVIATION = 0.8
_MAX_OVERSHOOT = 1.3
"""This is a multiple of the velocity's changes. A second-order sampler deviates by half of them."""
_MIN_RELATIVE_LENGTH = 1e-6
"""A distance under this share of the latent's norm is nothing, even if a step hardly moves it."""


@dataclass(frozen=True)
class _EulerStep:
    """The step that Euler's method would take from the latest call."""

    next_latent: Tensor
    velocity: Tensor
    size: float
    velocity_change: Tensor
    """How the velocity differs from that of the step before."""


class EulerCheck:
    """Compares each latent with the one that an Euler step along the schedule would have given.

    A sampler that stays near it calls the model once a step, adds no noise, and moves the latent
    by about the step's size times each velocity.
    """

    def __init__(self, sigmas: Sequence[float], rounding: float, mask: Tensor | None) -> None:
        """`rounding` is the latent's relative precision.

        Where `mask` is 0, the sampler ignores the predictions.
        """
        self._sigmas = sigmas
        self._rounding = max(rounding, _MIN_RELATIVE_LENGTH)
        self._mask = mask
        self._expected: _EulerStep | None = None
        self._deviations: list[float] = []
        # These add up only while the sampler is like Euler's.
        self._total_deviation = 0.0
        self._total_velocity_change = 0.0
        self.calls = 0

    @property
    def is_like_euler(self) -> bool:
        """Whether the sampler usually stays near Euler's steps, and has not just left them."""
        if not self._deviations:
            return True
        return (
            statistics.median(self._deviations) <= _MAX_MEDIAN_DEVIATION
            and self._deviations[-1] <= _MAX_LATEST_DEVIATION
        )

    @property
    def takes_corrections(self) -> bool:
        """Whether a velocity may make up for earlier ones. High-order samplers then overshoot."""
        return (
            self.is_like_euler
            and self._total_deviation <= _MAX_OVERSHOOT * self._total_velocity_change
        )

    def measure(self, x: Tensor, position: float) -> None:
        """Compare a new call's latent with the expected one. This waits for the device.

        `position` is where the call's sigma lies in the schedule, in steps.
        """
        if not self.calls:
            return
        step = self._expected
        is_at_another_step = position == int(position) and position != self.calls
        if step is None or step.next_latent.shape != x.shape or is_at_another_step:
            self._deviations.append(math.inf)
            return

        tensors = (x - step.next_latent, step.next_latent, step.velocity, step.velocity_change)
        norms = torch.stack([self._masked_norm(tensor) for tensor in tensors])
        distance, latent_norm, speed, velocity_change = norms.tolist()
        distance = max(distance - self._rounding * latent_norm, 0)
        step_length = max(step.size * speed, _MIN_RELATIVE_LENGTH * latent_norm)
        if not step_length:
            self._deviations.append(0)
            return

        deviation = distance / step_length
        self._deviations.append(deviation)
        if self.is_like_euler:
            self._total_deviation += deviation
            self._total_velocity_change += step.size * velocity_change / step_length

    def remember(self, x: Tensor, denoised: Tensor) -> None:
        """Take note of the prediction that the sampler gets."""
        previous = self._expected
        self._expected = None
        if self.calls + 1 < len(self._sigmas) and self._sigmas[self.calls] > 0:
            sigma, next_sigma = self._sigmas[self.calls : self.calls + 2]
            velocity = (x - denoised) / sigma
            previous_velocity = velocity
            if previous is not None and previous.velocity.shape == x.shape:
                previous_velocity = previous.velocity
            self._expected = _EulerStep(
                next_latent=x + (next_sigma - sigma) * velocity,
                velocity=velocity,
                size=abs(next_sigma - sigma),
                velocity_change=velocity - previous_velocity,
            )
        self.calls += 1

    def _masked_norm(self, values: Tensor) -> Tensor:
        if self._mask is not None and self._mask.shape == values.shape:
            values = values * (self._mask >= 1).to(values)
        return values.square().sum().sqrt()
