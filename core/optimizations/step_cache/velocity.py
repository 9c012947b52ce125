"""What stands in for a whole model call: the velocity, carried forward in a line and corrected afterwards.

Every model is seen as a flow. One that only adds noise, `x = picture + sigma * noise`, is the flow of `x / (1 + sigma)`
over the time `sigma / (1 + sigma)`, and an Euler step is the same in both.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...base.extrapolation import REACH, mix, through, weights
from ...base.schedule import same_sigma
from .pacing import Call, Miss, Repair

HOLD_BELOW = 0.7  # the last picture stands in where its error is under this share of the velocity's
_FIRST_TRUST, _BENEFIT = (
    0.75,
    1.25,
)  # in a slope that is untested; a slope that came true by 1 / 1.25 is trusted fully
# Where forecasts miss by much, as under strong guidance, the model itself pulls the latent back, and a correction on
# top of that overshoots. It fades out between these errors.
_CORRECTION_FADES = 0.15, 0.6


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

    def __init__(self, flow: bool, streams: Sequence[int], mask: Tensor | None) -> None:
        """`streams` are the lengths of the latent's last axis that are judged apart, as video and audio.

        Where `mask` is 0, the sampler ignores the predictions.
        """
        self._flow = flow
        self._streams = list(streams)
        self._mask = mask
        self._moments: list[Moment] = []
        self._values: list[Tensor] = []
        self._picture: Tensor | None = None
        self._skipped: list[Moment] = []
        self._holds_above = math.inf
        self._trust = _FIRST_TRUST
        self.miss: Miss | None = None
        """That of the last computed call, if there was anything to forecast it from."""

    def __bool__(self) -> bool:
        return bool(self._values)

    def fits(self, denoised: Tensor) -> bool:
        """Return whether these are as many predictions as before."""
        return not self._values or self._values[-1].shape == denoised.shape

    def forecast(self, x: Tensor, sigma: float, call: Call) -> Tensor:
        # A flow's last steps are long and bring much fresh noise, so there a velocity does not gain as the time falls.
        time = self._moments[-1].time if call.is_noisy and self._flow else call.time
        holds = call.repair is not Repair.CORRECTION and (
            self.miss is None or time > self._holds_above
        )
        if holds and self._picture is not None:
            return self._picture.clone()
        self._skipped.append(Moment(call.time, call.place))
        return self._denoised(x, self._expected(call.place, self._trust), sigma)

    def observe(
        self, x: Tensor, sigma: float, call: Call, denoised: Tensor, next_sigma: float
    ) -> Tensor:
        """Return what the sampler should get for this computed call."""
        corrects = call.repair is Repair.CORRECTION
        now = Moment(call.time if corrects else flow_time(sigma, self._flow), call.place)
        value = velocity(x, denoised, sigma, self._flow)
        used = self._trust
        apart = [i for i, old in enumerate(self._moments) if not same_sigma(old.place, now.place)]
        if len(self._moments) - 1 in apart:
            self._judge(value, denoised, now, may_hold=not corrects)
        self._picture = denoised.clone()
        moments = [*(self._moments[i] for i in apart), now]
        values = [*(self._values[i] for i in apart), value]
        step = flow_time(next_sigma, self._flow) - now.time
        has_a_step = not same_sigma(now.time, now.time + step)
        if corrects and self._skipped and len(apart) == len(self._moments) and has_a_step:
            shares = correction(
                moments, self._skipped, step, used, self._trust, self._correction_strength()
            )
            denoised = self._denoised(x, mix(values, shares, x.device), sigma)
        self._moments, self._values, self._skipped = moments[-2:], values[-2:], []
        return denoised

    def _correction_strength(self) -> float:
        error = math.sqrt(np.square(self.miss.errors).mean()) if self.miss else 0
        return float(np.interp(error, _CORRECTION_FADES, (1, 0))) if math.isfinite(error) else 0

    def _expected(self, place: float, trust: float) -> Tensor:
        shares = extrapolation([moment.place for moment in self._moments], place, trust)
        return mix(self._values, shares, self._values[-1].device)

    def _denoised(self, x: Tensor, value: Tensor, sigma: float) -> Tensor:
        return value.mul_(-flow_time(sigma, self._flow)).add_(
            x, alpha=1 if self._flow else 1 / (1 + sigma)
        )

    def _judge(self, value: Tensor, denoised: Tensor, now: Moment, may_hold: bool) -> None:
        """Measure the errors, and how much of the slope came true. It waits for the device, once."""
        last = self._values[-1][0]
        rise = self._expected(now.place, 1.0)[0].sub_(last)
        change = value[0] - last
        missed = torch.sub(change, rise, alpha=self._trust)
        held = (
            (self._picture[0] - denoised[0]) / now.time
            if may_hold and self._picture is not None
            else missed
        )
        pairs = (value[0], value[0]), (missed, missed), (held, held), (rise, change), (rise, rise)
        products = np.array(torch.stack([self._products(*pair) for pair in pairs]).tolist())
        with np.errstate(all="ignore"):
            misses, holds, came_true, foreseen = np.where(
                products[0] == 0, 0, products[1:] / products[0]
            )
        if foreseen.sum() > 0:
            self._trust = float(np.clip(_BENEFIT * came_true.sum() / foreseen.sum(), 0, 1))
        line_error, held_error = math.sqrt(misses.mean()), math.sqrt(holds.mean())
        # A velocity's error reaches the picture times the flow time, so near the end it always wins.
        self._holds_above = (
            now.time * held_error / (HOLD_BELOW * line_error) if line_error else math.inf
        )
        self.miss = Miss(np.sqrt(holds if now.time > self._holds_above else misses), self._trust)

    def _products(self, first: Tensor, second: Tensor) -> Tensor:
        """Return their inner product for each stream of each picture."""
        both = first * second
        if self._mask is not None and self._mask.shape == both.shape:
            both *= self._mask.to(both)
        streams = both.split(self._streams, -1) if sum(self._streams) == both.shape[-1] else [both]
        return torch.cat(
            [torch.atleast_2d(stream).flatten(1).sum(1) for stream in streams if stream.numel()]
        )


def correction(
    moments: Sequence[Moment],
    skipped: Sequence[Moment],
    step: float,
    used: float,
    trust: float,
    strength: float = 1,
) -> list[float]:
    """The weights of a velocity that takes its own `step` and also mends the `skipped` steps before the last moment.

    Their velocities can now be interpolated, and the latent is off by the difference times their step sizes. They were
    forecast with the trust `used`.
    """
    places, shares = [moment.place for moment in moments], [0.0] * (len(moments) - 1) + [1.0]
    for start, end in zip(skipped, [*skipped[1:], moments[-1]], strict=True):
        forecast = [*extrapolation(places[:-1], start.place, used), 0.0]
        for index, better in enumerate(interpolation(places, start.place, trust)):
            shares[index] += strength * (better - forecast[index]) * (end.time - start.time) / step
    return shares
