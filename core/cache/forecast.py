"""What stands in for skipped work: the last computed residuals, carried forward over sigma."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

_REACH = 3.0  # how far a line is followed, in gaps between its two points; real schedules have tenfold jumps


def _finite(tensor: Tensor) -> Tensor:
    """Some streams sit at the edge of fp16, where the models clamp them too."""
    return tensor.nan_to_num_() if tensor.dtype == torch.float16 else tensor


def residual(start: Tensor, end: Tensor) -> Tensor:
    """`end - start`, written over `start`."""
    return _finite(torch.sub(end, start, out=start))


class Forecast:
    def __init__(self, linear: bool) -> None:
        self._keep = 2 if linear else 1
        self._points: list[tuple[float, Mapping[str, Tensor]]] = []

    def __bool__(self) -> bool:
        return bool(self._points)

    def make_room(self, sigma: float) -> None:
        """Frees what a new point at `sigma` will replace. Two points at one sigma give no slope."""
        apart = [point for point in self._points if not math.isclose(point[0], sigma, rel_tol=1e-4)]
        self._points = apart[-1:] if self._keep > 1 else []

    def add(self, sigma: float, residuals: Mapping[str, Tensor]) -> None:
        self.make_room(sigma)
        self._points.append((sigma, residuals))

    def advance(self, name: str, start: Tensor, sigma: float) -> Tensor:
        """`start` plus the residual expected at `sigma`. It is not changed."""
        (old_sigma, old), (new_sigma, new) = self._points[0], self._points[-1]
        if name not in new:  # a stream that ends in the middle
            return start
        if old is new or name not in old:
            return _finite(start + new[name])
        beyond = min(max((sigma - new_sigma) / (new_sigma - old_sigma), -1.0), _REACH)
        return _finite(torch.lerp(old[name], new[name], 1 + beyond).add_(start))
