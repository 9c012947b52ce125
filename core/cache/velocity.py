"""What stands in for a whole model call: the velocity, carried forward in a line and corrected afterwards.

Every model is seen as a flow. One that only adds noise, `x = picture + sigma * noise`, is the flow of `x / (1 + sigma)`
over the time `sigma / (1 + sigma)`, and an Euler step is the same in both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .forecast import REACH, mix, through, weights
from .schedule import same_sigma

HOLD_BELOW = 0.7  # the last picture stands in where its error is under this share of the velocity's
_FIRST_TRUST, _BENEFIT = 0.75, 1.25  # in a slope that is untested; a slope that came true by 1 / 1.25 is trusted fully


class Moment(NamedTuple):
    """Of a call: its flow time, by which the sampler moves, and its place on the clock, over which we forecast."""

    time: float
    place: float


def flow_time(sigma: float, flow: bool) -> float:
    return sigma if flow else sigma / (1 + sigma)


def velocity(x: Tensor, denoised: Tensor, sigma: float, flow: bool) -> Tensor:
    return ((x if flow else x / (1 + sigma)) - denoised) / flow_time(sigma, flow)


def extrapolation(places: Sequence[float], at: float, trust: float = 1.0) -> list[float]:
    """Weights beyond one or two points, with a share of their slope."""
    held, line = (weights(kind, places, at) for kind in ("none", "linear"))
    return [flat + trust * (sloped - flat) for flat, sloped in zip(held, line, strict=True)]


def interpolation(places: Sequence[float], at: float, trust: float = 1.0) -> list[float]:
    """Weights between the last two of two or three points. The first bends the line, less if it is close by."""
    line = [0.0] * (len(places) - 2) + through(places[-2:], at)
    trust *= min(1.0, REACH * abs((places[1] - places[0]) / (places[-1] - places[-2])))
    return [own + trust * (bent - own) for own, bent in zip(line, through(places, at), strict=True)]


class Velocities:
    """The last two computed velocities and the last computed picture, each `[predictions, *latent]`.

    Fresh noise from an ancestral sampler would pass through a velocity into the picture. Each computed call shows
    whether that is so, and if it is, the last picture stands in unchanged.
    """

    def __init__(self, flow: bool, corrects: bool, streams: Sequence[int]) -> None:
        """`streams` are the lengths of the latent's last axis that are judged apart, as video and audio."""
        self._flow, self._corrects, self._streams = flow, corrects, list(streams)
        self._moments: list[Moment] = []
        self._values: list[Tensor] = []
        self._picture: Tensor | None = None
        self._skipped: list[Moment] = []
        self._holds_above, self._trust = 0.0, _FIRST_TRUST
        self.error = math.nan
        """The share of the velocity that the forecast for the last computed call would have missed."""

    def __bool__(self) -> bool:
        return bool(self._values)

    def forecast(self, x: Tensor, sigma: float, place: float, noisy: bool) -> Tensor:
        # A flow's last steps are long and bring much fresh noise, so there a velocity does not gain as the time falls.
        time = self._moments[-1].time if noisy and self._flow else flow_time(sigma, self._flow)
        if self._picture is not None and time > self._holds_above:
            return self._picture.clone()
        self._skipped.append(Moment(flow_time(sigma, self._flow), place))
        return self._denoised(x, self._expected(place, self._trust), sigma)

    def observe(self, x: Tensor, sigma: float, place: float, denoised: Tensor, next_sigma: float) -> Tensor:
        """Returns what the sampler should get for this computed call."""
        now, value = Moment(flow_time(sigma, self._flow), place), velocity(x, denoised, sigma, self._flow)
        used = self._trust
        apart = [i for i, old in enumerate(self._moments) if not same_sigma(old.place, place)]
        if len(self._moments) - 1 in apart:
            self._judge(value, denoised, now)
        self._picture = None if self._corrects else denoised.clone()
        moments, values = [*(self._moments[i] for i in apart), now], [*(self._values[i] for i in apart), value]
        step = flow_time(next_sigma, self._flow) - now.time
        if self._corrects and self._skipped and len(apart) == len(self._moments) and not same_sigma(sigma, next_sigma):
            shares = correction(moments, self._skipped, step, used, self._trust)
            denoised = self._denoised(x, mix(values, shares, x.device), sigma)
        self._moments, self._values, self._skipped = moments[-2:], values[-2:], []
        return denoised

    def _expected(self, place: float, trust: float) -> Tensor:
        shares = extrapolation([moment.place for moment in self._moments], place, trust)
        return mix(self._values, shares, self._values[-1].device)

    def _denoised(self, x: Tensor, value: Tensor, sigma: float) -> Tensor:
        return value.mul_(-flow_time(sigma, self._flow)).add_(x, alpha=1 if self._flow else 1 / (1 + sigma))

    def _judge(self, value: Tensor, denoised: Tensor, now: Moment) -> None:
        """Measures the error, and how much of the slope came true. It waits for the device, once."""

        def products(first: Tensor, second: Tensor) -> Tensor:
            both = first * second
            parts = both.split(self._streams, -1) if sum(self._streams) == both.shape[-1] else [both]
            return torch.stack([part.sum() for part in parts if part.numel()])

        last = self._values[-1][0]
        rise, change = self._expected(now.place, 1.0)[0].sub_(last), value[0] - last
        missed = torch.sub(change, rise, alpha=self._trust)
        held = missed if self._picture is None else (self._picture[0] - denoised[0]) / now.time
        pairs = (missed, missed), (held, held), (rise, change), (rise, rise)
        shares = torch.stack([products(*pair) for pair in pairs]) / products(value[0], value[0])
        misses, holds, came_true, foreseen = shares.tolist()
        line_error, held_error = math.sqrt(max(misses)), math.sqrt(max(holds))
        if sum(foreseen) > 0:
            self._trust = min(max(_BENEFIT * sum(came_true) / sum(foreseen), 0.0), 1.0)
        # A velocity's error reaches the picture times the flow time, so near the end it always wins.
        self._holds_above = now.time * held_error / (HOLD_BELOW * line_error) if line_error else math.inf
        self.error = held_error if now.time > self._holds_above else line_error


def correction(
    moments: Sequence[Moment], skipped: Sequence[Moment], step: float, used: float, trust: float
) -> list[float]:
    """The weights of a velocity that takes its own `step` and also mends the `skipped` steps before the last moment.

    Their velocities can now be interpolated, and the latent is off by the difference times their step sizes. They were
    forecast with the trust `used`.
    """
    places, shares = [moment.place for moment in moments], [0.0] * (len(moments) - 1) + [1.0]
    for start, end in zip(skipped, [*skipped[1:], moments[-1]], strict=True):
        forecast = [*extrapolation(places[:-1], start.place, used), 0.0]
        for index, better in enumerate(interpolation(places, start.place, trust)):
            shares[index] += (better - forecast[index]) * (end.time - start.time) / step
    return shares
