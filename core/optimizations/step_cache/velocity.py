"""Forecasts a model call by carrying its velocity forward in a line, and corrects that afterwards.

Every model is seen as a flow. One that only adds noise, `x = picture + sigma * noise`, is the flow
of `x / (1 + sigma)` over the time `sigma / (1 + sigma)`, and an Euler step is the same in both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...base.extrapolation import MAX_REACH, forecast_weights, lagrange_weights, weighted_sum
from ...base.schedule import same_sigma
from .pacing import ForecastMiss, Repair, SamplerCall

HOLD_ERROR_RATIO = 0.7
"""The last picture stands in where its error is under this share of the velocity's."""
_INITIAL_TRUST = 0.75
"""This share of a slope is followed before any has been tested."""
_TRUST_GAIN = 1.25
"""A slope that came true by 1 / 1.25 is trusted fully."""
_CORRECTION_FADE_ERRORS = (0.15, 0.6)
"""A correction fades out between these errors. Where forecasts miss by much, as under strong
guidance, the model itself pulls the latent back, and a correction on top of that overshoots."""


class _Moment(NamedTuple):
    """When a call was made, on two scales."""

    time: float
    """The flow time, by which the sampler moves."""
    clock: float
    """The place on the `forecast_clock`, over which velocities are extrapolated."""


def flow_time(sigma: float, flow: bool) -> float:
    """Return the share of noise in a latent at this sigma."""
    return sigma if flow else sigma / (1 + sigma)


def velocity(x: Tensor, denoised: Tensor, sigma: float, flow: bool) -> Tensor:
    """Return the flow's velocity at `x`, which points from the picture towards the noise."""
    flow_latent = x if flow else x / (1 + sigma)
    return (flow_latent - denoised) / flow_time(sigma, flow)


def extrapolation_weights(
    points: Sequence[float], target: float, trust: float = 1.0
) -> list[float]:
    """Return the weights for a target beyond one or two points, at `trust` times their slope."""
    constant = forecast_weights("none", points, target)
    linear = forecast_weights("linear", points, target)
    return _blend(constant, linear, trust)


def interpolation_weights(
    points: Sequence[float], target: float, trust: float = 1.0
) -> list[float]:
    """Return the weights for a target between the last two of two or three points.

    The first of three points bends the line, and less so if it lies close to the second.
    """
    linear = [0.0] * (len(points) - 2) + lagrange_weights(points[-2:], target)
    curved = lagrange_weights(points, target)
    gap_ratio = abs((points[1] - points[0]) / (points[-1] - points[-2]))
    return _blend(linear, curved, trust * min(1.0, MAX_REACH * gap_ratio))


def _blend(starts: Sequence[float], ends: Sequence[float], share: float) -> list[float]:
    return [start + share * (end - start) for start, end in zip(starts, ends, strict=True)]


class VelocityHistory:
    """The last two computed velocities and the last computed picture of one segment of a run.

    Each is `[predictions, *latent]`. Fresh noise from an ancestral sampler would pass through a
    velocity into the picture. Each computed call shows whether that is so, and if it is, the last
    picture is *held*: it stands in unchanged.
    """

    def __init__(self, flow: bool, stream_lengths: Sequence[int], mask: Tensor | None) -> None:
        """`stream_lengths` cut the latent's last axis into parts, such as video and audio.

        Their errors are measured apart. Where `mask` is 0, the sampler ignores the predictions.
        """
        self._flow = flow
        self._stream_lengths = list(stream_lengths)
        self._mask = mask
        self._moments: list[_Moment] = []
        self._velocities: list[Tensor] = []
        self._picture: Tensor | None = None
        self._extrapolated: list[_Moment] = []
        """The calls since the last computed one that got an extrapolated velocity."""
        self._hold_above_time = math.inf
        self._trust = _INITIAL_TRUST
        self.last_miss: ForecastMiss | None = None
        """That of the last computed call, if there was anything to forecast it from."""

    @property
    def is_empty(self) -> bool:
        return not self._velocities

    def matches_shape(self, denoised: Tensor) -> bool:
        """Return whether these are as many predictions as before."""
        return self.is_empty or self._velocities[-1].shape == denoised.shape

    def forecast(self, x: Tensor, sigma: float, call: SamplerCall) -> Tensor:
        """Return what stands in for the model's predictions in a skipped call."""
        if self._picture is not None and self._should_hold(call):
            return self._picture.clone()
        self._extrapolated.append(_Moment(call.time, call.clock))
        return self._into_denoised(self._extrapolate(call.clock, self._trust), x, sigma)

    def add_computed(
        self, x: Tensor, sigma: float, call: SamplerCall, denoised: Tensor, next_sigma: float
    ) -> Tensor:
        """Store a computed call's predictions, and return what the sampler should get for them."""
        corrects = call.repair is Repair.CORRECTION
        time = call.time if corrects else flow_time(sigma, self._flow)
        now = _Moment(time, call.clock)
        new_velocity = velocity(x, denoised, sigma, self._flow)
        forecast_trust = self._trust

        # Two points at one place give no slope, so the new one replaces any that is there.
        kept_indices = [
            index
            for index, moment in enumerate(self._moments)
            if not same_sigma(moment.clock, now.clock)
        ]
        keeps_latest = len(self._moments) - 1 in kept_indices
        keeps_all = len(kept_indices) == len(self._moments)
        if keeps_latest:
            self._measure_miss(new_velocity, denoised, now, may_hold=not corrects)
        self._picture = denoised.clone()
        moments = [self._moments[index] for index in kept_indices] + [now]
        velocities = [self._velocities[index] for index in kept_indices] + [new_velocity]

        step_size = flow_time(next_sigma, self._flow) - time
        has_step = not same_sigma(time, time + step_size)
        if corrects and self._extrapolated and keeps_all and has_step:
            shares = self._correction_weights(moments, step_size, forecast_trust)
            denoised = self._into_denoised(weighted_sum(velocities, shares, x.device), x, sigma)

        self._moments = moments[-2:]
        self._velocities = velocities[-2:]
        self._extrapolated = []
        return denoised

    def _should_hold(self, call: SamplerCall) -> bool:
        if call.repair is Repair.CORRECTION:
            return False
        if self.last_miss is None:
            return True
        # A flow's last steps are long and bring much fresh noise, so there a velocity does not
        # gain on the held picture as the time falls.
        time = self._moments[-1].time if call.is_noisy and self._flow else call.time
        return time > self._hold_above_time

    def _correction_weights(
        self, moments: Sequence[_Moment], step_size: float, forecast_trust: float
    ) -> list[float]:
        """Return the weights of a velocity that takes its step and also corrects the skipped ones.

        Their velocities, which were extrapolated with `forecast_trust`, can now be interpolated.
        The latent is off by the differences times their step sizes.
        """
        strength = self._correction_strength()
        clocks = [moment.clock for moment in moments]
        shares = [0.0] * (len(moments) - 1) + [1.0]
        step_ends = [*self._extrapolated[1:], moments[-1]]
        for start, end in zip(self._extrapolated, step_ends, strict=True):
            extrapolated = [*extrapolation_weights(clocks[:-1], start.clock, forecast_trust), 0.0]
            interpolated = interpolation_weights(clocks, start.clock, self._trust)
            for index in range(len(shares)):
                difference = interpolated[index] - extrapolated[index]
                shares[index] += strength * difference * (end.time - start.time) / step_size
        return shares

    def _correction_strength(self) -> float:
        """Return the share of a correction to apply, from 1 at small errors to 0 at large."""
        has_a_slope = len(self._moments) > 1  # without one, even a smooth model is missed by much
        if not (self.last_miss and has_a_slope):
            return 1
        error = math.sqrt(np.square(self.last_miss.by_stream).mean())
        if not math.isfinite(error):
            return 0
        return float(np.interp(error, _CORRECTION_FADE_ERRORS, (1, 0)))

    def _extrapolate(self, clock: float, trust: float) -> Tensor:
        """Return the velocity that is expected at this place on the clock, as a new tensor."""
        shares = extrapolation_weights([moment.clock for moment in self._moments], clock, trust)
        return weighted_sum(self._velocities, shares, self._velocities[-1].device)

    def _into_denoised(self, flow_velocity: Tensor, x: Tensor, sigma: float) -> Tensor:
        """Turn a velocity into the picture that it leads to from `x`, in place."""
        latent_scale = 1 if self._flow else 1 / (1 + sigma)
        return flow_velocity.mul_(-flow_time(sigma, self._flow)).add_(x, alpha=latent_scale)

    def _measure_miss(
        self, new_velocity: Tensor, denoised: Tensor, now: _Moment, may_hold: bool
    ) -> None:
        """Measure how wrong a forecast would have been, and how much of the slope came true.

        Only the first prediction is measured. This waits for the device, once.
        """
        actual = new_velocity[0]
        previous = self._velocities[-1][0]
        expected_change = self._extrapolate(now.clock, 1.0)[0].sub_(previous)
        actual_change = actual - previous
        line_miss = torch.sub(actual_change, expected_change, alpha=self._trust)
        hold_miss = line_miss
        if may_hold and self._picture is not None:
            hold_miss = (self._picture[0] - denoised[0]) / now.time

        products = torch.stack(
            [
                self._inner_products(actual, actual),
                self._inner_products(line_miss, line_miss),
                self._inner_products(hold_miss, hold_miss),
                self._inner_products(expected_change, actual_change),
                self._inner_products(expected_change, expected_change),
            ]
        )
        products_on_host = np.array(products.tolist())  # [5, streams of all pictures]
        squared_speeds = products_on_host[0]
        with np.errstate(all="ignore"):
            relative = np.where(squared_speeds == 0, 0, products_on_host[1:] / squared_speeds)
        line_squares, hold_squares, came_true, expected_squares = relative

        if expected_squares.sum() > 0:
            trust = _TRUST_GAIN * came_true.sum() / expected_squares.sum()
            self._trust = float(np.clip(trust, 0, 1))

        # A velocity's error reaches the picture times the flow time, so near the end it always
        # beats the held picture.
        line_error = math.sqrt(line_squares.mean())
        hold_error = math.sqrt(hold_squares.mean())
        if line_error:
            self._hold_above_time = now.time * hold_error / (HOLD_ERROR_RATIO * line_error)
        else:
            self._hold_above_time = math.inf

        squares = hold_squares if now.time > self._hold_above_time else line_squares
        self.last_miss = ForecastMiss(np.sqrt(squares), self._trust)

    def _inner_products(self, first: Tensor, second: Tensor) -> Tensor:
        """Return the inner product of two latents, for each stream of each picture."""
        product = first * second
        if self._mask is not None and self._mask.shape == product.shape:
            product *= self._mask.to(product)
        streams: Sequence[Tensor] = [product]
        if sum(self._stream_lengths) == product.shape[-1]:
            streams = product.split(self._stream_lengths, -1)
        sums = [torch.atleast_2d(stream).flatten(1).sum(1) for stream in streams if stream.numel()]
        return torch.cat(sums)
