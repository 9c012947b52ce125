"""What stands in for a whole model call: the velocity, carried forward in a line and corrected afterwards.

Every model is seen as a flow. One that only adds noise, `x = picture + sigma * noise`, is the flow of `x / (1 + sigma)`
over the time `sigma / (1 + sigma)`, and an Euler step is the same in both.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .forecast import REACH, mix, through, weights
from .schedule import same_sigma

HOLD_BELOW = 0.7  # the last picture stands in where its error is under this share of the velocity's
WILD = 0.4  # after a line has missed by this share of the velocity, no slope or bend is trusted until one fits again


def flow_time(sigma: float, flow: bool) -> float:
    return sigma if flow else sigma / (1 + sigma)


def velocity(x: Tensor, denoised: Tensor, sigma: float, flow: bool) -> Tensor:
    return ((x if flow else x / (1 + sigma)) - denoised) / flow_time(sigma, flow)


def interpolation(times: Sequence[float], at: float, bend: bool = True) -> list[float]:
    """Weights between the last two of two or three points. The first bends the line, less if it is close by."""
    line = [0.0] * (len(times) - 2) + through(times[-2:], at)
    trust = bend * min(1.0, REACH * abs((times[1] - times[0]) / (times[-1] - times[-2])))
    return [own + trust * (bent - own) for own, bent in zip(line, through(times, at), strict=True)]


class Velocities:
    """The last two computed velocities and the last computed picture, each `[predictions, *latent]`.

    Fresh noise from an ancestral sampler would pass through a velocity into the picture. Each computed call shows
    whether that is so, and if it is, the last picture stands in unchanged.
    """

    def __init__(self, flow: bool, corrects: bool, streams: Sequence[int]) -> None:
        """`streams` are the lengths of the latent's last axis that are judged apart, as video and audio."""
        self._flow, self._corrects, self._streams = flow, corrects, list(streams)
        self._times: list[float] = []
        self._values: list[Tensor] = []
        self._picture: Tensor | None = None
        self._skipped: list[float] = []
        self._holds, self._kind = not corrects, "linear"
        self.error = math.nan
        """The share of the velocity that the forecast for the last computed call would have missed."""

    def __bool__(self) -> bool:
        return bool(self._values)

    def forecast(self, x: Tensor, sigma: float) -> Tensor:
        if self._holds and self._picture is not None:
            return self._picture.clone()
        self._skipped.append(flow_time(sigma, self._flow))
        return self._denoised(x, self._expected(self._skipped[-1], self._kind), sigma)

    def observe(self, x: Tensor, sigma: float, denoised: Tensor, next_sigma: float) -> Tensor:
        """Returns what the sampler should get for this computed call."""
        time, value = flow_time(sigma, self._flow), velocity(x, denoised, sigma, self._flow)
        used = self._kind
        if self._values and not same_sigma(time, self._times[-1]):
            self._judge(value, denoised, time)
        self._picture = None if self._corrects else denoised.clone()
        apart = [index for index, other in enumerate(self._times) if not same_sigma(other, time)]
        times, values = [*(self._times[i] for i in apart), time], [*(self._values[i] for i in apart), value]
        step = flow_time(next_sigma, self._flow) - time
        if self._corrects and self._skipped and len(apart) == len(self._times) and not same_sigma(sigma, next_sigma):
            shares = correction(times, self._skipped, step, used, bend=self._kind != "none")
            denoised = self._denoised(x, mix(values, shares, x.device), sigma)
        self._times, self._values, self._skipped = times[-2:], values[-2:], []
        return denoised

    def _expected(self, time: float, kind: str) -> Tensor:
        return mix(self._values, weights(kind, self._times, time), self._values[-1].device)

    def _denoised(self, x: Tensor, value: Tensor, sigma: float) -> Tensor:
        return value.mul_(-flow_time(sigma, self._flow)).add_(x, alpha=1 if self._flow else 1 / (1 + sigma))

    def _judge(self, value: Tensor, denoised: Tensor, time: float) -> None:
        """It waits for the device, once."""

        def sizes(tensor: Tensor) -> Tensor:
            parts = tensor[0].split(self._streams, -1) if sum(self._streams) == tensor.shape[-1] else [tensor[0]]
            return torch.stack([torch.linalg.vector_norm(part) for part in parts if part.numel()])

        line = sizes(self._expected(time, "linear").sub_(value))
        held = line if self._picture is None else sizes(self._picture - denoised) / time
        line_error, held_error = (torch.stack([line, held]) / sizes(value)).amax(1).tolist()
        self._holds = held_error < HOLD_BELOW * line_error
        self._kind = "none" if line_error > WILD else "linear"
        self.error = held_error if self._holds else line_error


def correction(times: Sequence[float], skipped: Sequence[float], step: float, kind: str, bend: bool) -> list[float]:
    """The weights of a velocity that takes its own `step` and also mends the `skipped` steps before the last time.

    Their velocities can now be interpolated, and the latent is off by the difference times their step sizes.
    """
    shares = [0.0] * (len(times) - 1) + [1.0]
    for start, end in zip(skipped, [*skipped[1:], times[-1]], strict=True):
        used = [*weights(kind, times[:-1], start), 0.0]
        for index, better in enumerate(interpolation(times, start, bend)):
            shares[index] += (better - used[index]) * (end - start) / step
    return shares
