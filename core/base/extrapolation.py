"""What stands in for skipped work: computed values, carried forward over sigma.

A forecast is a weighted sum of stored values, and its weights depend on their sigmas alone.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from .schedule import same_sigma

POINTS = {"linear": 2, "none": 1, "quadratic": 3, "chebyshev": 8}
"""How many computed values each forecast keeps."""
REACH = 3.0  # how far a line is followed, in gaps between its two points; real schedules have tenfold jumps
_RIDGE, _BLEND = (
    (0, 0, 0.1, 1, 10),
    0.5,
)  # by degree; a ridge on the first two would flatten every trend


def through(sigmas: Sequence[float], at: float) -> list[float]:
    """The weights of the polynomial through all points: a Taylor series whose derivatives are divided differences."""
    return [
        math.prod((at - b) / (a - b) for j, b in enumerate(sigmas) if j != i)
        for i, a in enumerate(sigmas)
    ]


def _chebyshev(sigmas: Sequence[float], at: float) -> list[float]:
    """The weights of a ridge fit."""
    low, high = min(*sigmas, at), max(*sigmas, at)
    places = [2 * (sigma - low) / (high - low) - 1 for sigma in (*sigmas, at)]
    basis = np.polynomial.chebyshev.chebvander(places, len(_RIDGE) - 1)
    known, wanted = basis[:-1], basis[-1]
    return list(map(float, known @ np.linalg.solve(known.T @ known + np.diag(_RIDGE), wanted)))


def weights(kind: str, sigmas: Sequence[float], at: float) -> list[float]:
    """For the values at `sigmas`, oldest first."""
    if len(sigmas) == 1 or kind == "none":
        return [0.0] * (len(sigmas) - 1) + [1.0]
    gap = sigmas[-1] - sigmas[-2]
    at = sigmas[-1] + gap * min(max((at - sigmas[-1]) / gap, -1.0), REACH)
    order = 3 if kind == "quadratic" else 2
    line = [0.0] * (len(sigmas) - order) + through(sigmas[-order:], at)
    if kind != "chebyshev" or len(sigmas) < 3 or same_sigma(at, sigmas[-1]):
        return line
    return [
        (1 - _BLEND) * own + _BLEND * fitted
        for own, fitted in zip(line, _chebyshev(sigmas, at), strict=True)
    ]


def mix(values: Sequence[Tensor], shares: Sequence[float], device: torch.device) -> Tensor:
    """The weighted sum, as a new tensor on `device`. `shares` add up to one."""
    newest = values[-1].to(device, non_blocking=True)
    if len(values) == 1:
        return newest.clone()
    # Only differences are scaled: in 16 bits, large terms that cancel would leave their rounding behind.
    result = torch.lerp(newest, values[-2].to(device, non_blocking=True), shares[-2])
    for value, share in zip(values[:-2], shares, strict=False):
        result.add_(value.to(device, non_blocking=True) - newest, alpha=share)
    return result


def stored(tensor: Tensor, in_ram: bool) -> Tensor:
    """From CUDA the copy goes to pinned memory without a wait. It is only read back on the same stream."""
    return tensor.to("cpu", non_blocking=tensor.is_cuda) if in_ram else tensor


def _finite(tensor: Tensor) -> Tensor:
    """Some streams sit at the edge of fp16, where the models clamp them too."""
    return tensor.nan_to_num_() if tensor.dtype == torch.float16 else tensor


def residual(start: Tensor | None, end: Tensor) -> Tensor:
    """`end - start`, written over `start`. With no `start`, a copy of `end`."""
    return end.clone() if start is None else _finite(torch.sub(end, start, out=start))


class Forecast:
    """The stored values of some named streams."""

    def __init__(self, kind: str, in_ram: bool = False) -> None:
        self._kind, self._in_ram = kind, in_ram
        self._points: list[tuple[float, Mapping[str, Tensor]]] = []

    def __bool__(self) -> bool:
        return bool(self._points)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for _, values in self._points for tensor in values.values()]

    def make_room(self, sigma: float) -> None:
        """Frees what a new point at `sigma` will replace. Two points at one sigma give no slope."""
        points = self._points = [point for point in self._points if not same_sigma(point[0], sigma)]
        if len(points) == POINTS[self._kind]:
            # A fit spans the whole run, so it gives up the point that has the closest neighbours.
            inner = range(1, len(points) - 1) if self._kind == "chebyshev" else ()
            del points[
                min(inner, key=lambda at: abs(points[at - 1][0] - points[at + 1][0]), default=0)
            ]

    def add(self, sigma: float, values: Mapping[str, Tensor]) -> None:
        self.make_room(sigma)
        self._points.append(
            (sigma, {name: stored(value, self._in_ram) for name, value in values.items()})
        )

    def advance(self, name: str, start: Tensor, sigma: float, add: bool = True) -> Tensor:
        """The value expected at `sigma`, to which `start` is added if it is a residual. `start` is not changed."""
        if name not in self._points[-1][1]:  # a stream that ends in the skipped blocks
            return start
        sigmas, values = zip(
            *((at, values[name]) for at, values in self._points if name in values), strict=True
        )
        expected = mix(values, weights(self._kind, sigmas, sigma), start.device)
        return _finite(expected.add_(start) if add else expected)
