"""Forecasts the result of skipped work by extrapolating computed values over sigma.

A forecast is a weighted sum of stored values, and its weights depend on their sigmas alone.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .schedule import same_sigma

POINTS_KEPT = {"linear": 2, "none": 1, "quadratic": 3, "chebyshev": 8}
"""How many computed values each kind of forecast keeps."""
MAX_REACH = 3.0
"""How far a line is followed, in gaps between its two points. Real schedules have tenfold jumps."""
_RIDGE_BY_DEGREE = 0, 0, 0.1, 1, 10
"""The Chebyshev fit's penalties. One on the first two degrees would flatten every trend."""
_CHEBYSHEV_SHARE = 0.5
"""How much of a Chebyshev forecast comes from the fit. The rest is the linear forecast."""


def lagrange_weights(sigmas: Sequence[float], target: float) -> list[float]:
    """Return the weight of each point in the polynomial through all of them, evaluated at `target`.

    That polynomial is a Taylor series whose derivatives are divided differences.
    """
    weights = []
    for index, sigma in enumerate(sigmas):
        others = [*sigmas[:index], *sigmas[index + 1 :]]
        weights.append(math.prod((target - other) / (sigma - other) for other in others))
    return weights


def _chebyshev_weights(sigmas: Sequence[float], target: float) -> list[float]:
    """Return the weight of each point in a ridge fit of Chebyshev polynomials, at `target`."""
    low = min(*sigmas, target)
    high = max(*sigmas, target)
    positions = [2 * (sigma - low) / (high - low) - 1 for sigma in (*sigmas, target)]
    basis = np.polynomial.chebyshev.chebvander(positions, len(_RIDGE_BY_DEGREE) - 1)
    known_basis = basis[:-1]  # [points, degrees]
    target_basis = basis[-1]  # [degrees]
    normal_matrix = known_basis.T @ known_basis + np.diag(_RIDGE_BY_DEGREE)
    weights = known_basis @ np.linalg.solve(normal_matrix, target_basis)
    return [float(weight) for weight in weights]


def forecast_weights(kind: str, sigmas: Sequence[float], target: float) -> list[float]:
    """Return the weights that forecast `target` from the values at `sigmas`, oldest first."""
    if len(sigmas) == 1 or kind == "none":
        return [0.0] * (len(sigmas) - 1) + [1.0]

    gap = sigmas[-1] - sigmas[-2]
    gaps_ahead = min(max((target - sigmas[-1]) / gap, -1.0), MAX_REACH)
    target = sigmas[-1] + gap * gaps_ahead

    point_count = 3 if kind == "quadratic" else 2
    unused = [0.0] * (len(sigmas) - point_count)
    polynomial = unused + lagrange_weights(sigmas[-point_count:], target)
    if kind != "chebyshev" or len(sigmas) < 3 or same_sigma(target, sigmas[-1]):
        return polynomial
    return [
        (1 - _CHEBYSHEV_SHARE) * linear + _CHEBYSHEV_SHARE * fitted
        for linear, fitted in zip(polynomial, _chebyshev_weights(sigmas, target), strict=True)
    ]


def weighted_sum(
    values: Sequence[Tensor], weights: Sequence[float], device: torch.device
) -> Tensor:
    """Return the weighted sum as a new tensor on `device`. The weights must add up to one."""
    newest = values[-1].to(device, non_blocking=True)
    if len(values) == 1:
        return newest.clone()
    # Only differences are scaled: in 16 bits, large terms that cancel leave their rounding behind.
    result = torch.lerp(newest, values[-2].to(device, non_blocking=True), weights[-2])
    for value, weight in zip(values[:-2], weights, strict=False):
        result.add_(value.to(device, non_blocking=True) - newest, alpha=weight)
    return result


def to_storage(tensor: Tensor, in_ram: bool) -> Tensor:
    """Return the tensor as a cache keeps it: in RAM if `in_ram`, and otherwise where it is.

    From CUDA the copy goes to pinned memory without a wait, so read it only on the same stream.
    """
    if not in_ram:
        return tensor
    return tensor.to("cpu", non_blocking=tensor.is_cuda)


def _clamp_fp16(tensor: Tensor) -> Tensor:
    """Make an fp16 tensor finite in place. Some streams sit at its edge, where models clamp too."""
    return tensor.nan_to_num_() if tensor.dtype == torch.float16 else tensor


def residual(start: Tensor | None, end: Tensor) -> Tensor:
    """Return `end - start`, written over `start`. With no `start`, return a copy of `end`."""
    if start is None:
        return end.clone()
    return _clamp_fp16(torch.sub(end, start, out=start))


class _Point(NamedTuple):
    sigma: float
    streams: Mapping[str, Tensor]


class Forecast:
    """Stores the computed values of some named streams, and extrapolates them to other sigmas."""

    def __init__(self, kind: str, in_ram: bool = False) -> None:
        self._kind = kind
        self._in_ram = in_ram
        self._points: list[_Point] = []

    def __bool__(self) -> bool:
        return bool(self._points)

    @property
    def tensors(self) -> list[Tensor]:
        """All stored tensors."""
        return [tensor for point in self._points for tensor in point.streams.values()]

    def make_room(self, sigma: float) -> None:
        """Free what a new point at `sigma` will replace."""
        # Two points at one sigma give no slope.
        self._points = [point for point in self._points if not same_sigma(point.sigma, sigma)]
        if len(self._points) == POINTS_KEPT[self._kind]:
            del self._points[self._index_to_evict()]

    def _index_to_evict(self) -> int:
        if self._kind != "chebyshev":
            return 0

        def gap_between_neighbours(index: int) -> float:
            return abs(self._points[index - 1].sigma - self._points[index + 1].sigma)

        # A fit spans the whole run, so it gives up the point that has the closest neighbours.
        return min(range(1, len(self._points) - 1), key=gap_between_neighbours, default=0)

    def add(self, sigma: float, values: Mapping[str, Tensor]) -> None:
        """Store the values that were computed at `sigma`."""
        self.make_room(sigma)
        streams = {name: to_storage(value, self._in_ram) for name, value in values.items()}
        self._points.append(_Point(sigma, streams))

    def advance(self, name: str, start: Tensor, sigma: float, add: bool = True) -> Tensor:
        """Return a stream's forecast for `sigma`. `start` is never changed.

        With `add`, the stored values are residuals, and the forecast is added to `start`.
        """
        if name not in self._points[-1].streams:  # the stream ends in the skipped blocks
            return start
        points = [point for point in self._points if name in point.streams]
        weights = forecast_weights(self._kind, [point.sigma for point in points], sigma)
        forecast = weighted_sum([point.streams[name] for point in points], weights, start.device)
        if add:
            forecast.add_(start)
        return _clamp_fp16(forecast)
