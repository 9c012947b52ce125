"""Runs a convolutional decoder on one band of rows a rank, with the result of running it on the whole picture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .group import Group

MIN_ROWS = 2
ROW_AXIS = -2
_PADDING_AT = {torch.conv2d: 4, torch.conv3d: 4, torch.cudnn_convolution: 2}  # its place among the arguments


class Bands(TorchFunctionMode):
    """While active, convolutions see their neighbours' edge rows and group norms see the whole picture's statistics.

    It works on torch's functions, below the modules, so a video decoder's time cache and the host's weight casting
    stay as they are. Convolutions must have stride 1 and pad one row at most.
    """

    def __init__(self, group: Group, counts: Sequence[int]) -> None:
        """Rank `i` starts with `counts[i]` rows, at least `MIN_ROWS`."""
        super().__init__()
        self._group, self._counts = group, counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.group_norm:
            return self._group_norm(*args, **kwargs)
        if func in _PADDING_AT and args[1].shape[ROW_AXIS] > 1:
            return self._convolve(func, args, kwargs)
        return func(*args, **kwargs)

    def gather(self, band: Tensor) -> Tensor:
        """The whole picture, for attention's keys and values."""
        scale = band.shape[ROW_AXIS] // self._counts[self._group.rank]
        return self._group.gather(band, [count * scale for count in self._counts], ROW_AXIS)

    def _convolve(self, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        """Convolves the band while the edge rows travel, then redoes its outer rows. The band is never copied."""
        band, at, rank = args[0], _PADDING_AT[func], self._group.rank
        padding = list(args[at])
        if args[1].shape[ROW_AXIS] != 3 or padding[ROW_AXIS] != 1:
            raise ValueError(f"row bands can't split a {tuple(args[1].shape[2:])} convolution padded by {padding}")
        edges = {peer: row for peer, row in ((rank - 1, 0), (rank + 1, -1)) if 0 <= peer < self._group.size}
        sent = torch.stack([band.narrow(ROW_AXIS, row, 1) for row in edges.values()]).contiguous()
        sizes = [sent[0].numel() * (peer in edges) for peer in range(self._group.size)]
        arrival = self._group.exchange(sent.view(-1), sizes, sizes)
        output = func(*args, **kwargs)

        padding[ROW_AXIS] = 0
        for halo, row in zip(arrival().view(sent.shape), edges.values(), strict=True):
            strip = torch.cat([halo, band[..., :2, :]] if row == 0 else [band[..., -2:, :], halo], ROW_AXIS)
            output.narrow(ROW_AXIS, row, 1).copy_(func(strip, *args[1:at], padding, *args[at + 1 :], **kwargs))
        return output

    def _group_norm(self, band: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        batch, channels = band.shape[:2]
        # Single rows are summed in fp32 and their sums in fp64, which keeps mean(x²) - mean(x)² accurate.
        first = band.sum(-1, dtype=torch.float32).double()
        second = torch.linalg.vector_norm(band, dim=-1, dtype=torch.float32).double().square()
        sums = self._group.sum(torch.stack([first, second]).reshape(2, batch * groups, -1).sum(-1))
        mean, square = sums / (band[0].numel() // groups * sum(self._counts) // self._counts[self._group.rank])
        mean, variance = torch.stack([mean, (square - mean.square()).clamp(min=0)]).float()[..., None]
        mean, variance = (value.expand(-1, channels // groups).flatten().contiguous() for value in (mean, variance))
        weight, bias = (None if value is None else value.float().repeat(batch) for value in (weight, bias))
        flat = band.reshape(1, batch * channels, *band.shape[2:])
        return F.batch_norm(flat, mean, variance, weight, bias, eps=eps).view(band.shape)
