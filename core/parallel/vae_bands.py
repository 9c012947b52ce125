"""Runs a convolutional encoder or decoder on one band of rows a rank, with the result for the whole picture."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.errors import SpecMismatch
from ..comm.group import Group

MIN_ROWS = 2
ROW_AXIS = -2
_SMALL = 4  # times the weights: copying such a band costs less than a second pass over them
_PADDING_AT = {
    torch.conv2d: 4,
    torch.conv3d: 4,
    torch.cudnn_convolution: 2,
}  # its place among the arguments


class Bands(TorchFunctionMode):
    """While active, convolutions see their neighbours' edge rows and group norms see the whole picture's statistics.

    It works on torch's functions, below the modules, so a video decoder's time cache and the host's weight casting
    stay as they are. Padding may add one row at most to each side. Each rank draws the whole picture's noise, so
    their generators must be in the same state.
    """

    def __init__(self, group: Group, counts: Sequence[int], attends: bool = False) -> None:
        """Rank `i` has `counts[i]` of the latent's rows, at least `MIN_ROWS`.

        With `attends`, torch's attention sees all rows. Otherwise the caller sees to that, with `gather`.
        """
        super().__init__()
        self._group, self._counts, self._attends = group, counts, attends

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.group_norm:
            return self._group_norm(*args, **kwargs)
        if func in _PADDING_AT and args[_PADDING_AT[func]][ROW_AXIS]:
            return self._convolve(func, args, kwargs)
        if func is F.pad and any(args[1][2:4]):
            wraps = "circular" in (*args[2:3], kwargs.get("mode"))
            top, bottom = args[1][2:4]
            return self._pad(func(*args, **kwargs), top, bottom, wraps)
        if func is F.scaled_dot_product_attention and self._attends:
            return self._attend(*args, **kwargs)
        if func is torch.randn_like:
            return self._noise(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        if func is torch.randn:
            return self._noise(*args, **kwargs)
        return func(*args, **kwargs)

    def gather(self, band: Tensor) -> Tensor:
        """The whole picture, for attention's keys and values."""
        return self._group.gather(band, self._heights(band.shape), ROW_AXIS)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, **rest: Any
    ) -> Tensor:
        """Tokens are on the rows' axis. A mask must be causal by frame, which the first query shows."""
        if attn_mask is not None:
            area = int(attn_mask[0, 0, 0].isfinite().sum())
            by_frame, areas = attn_mask[..., ::area], self._heights((area, 1))
            attn_mask = torch.cat([by_frame.repeat_interleave(count, -1) for count in areas], -1)
        keys, values = self.gather(torch.stack([key, value])).contiguous()
        return F.scaled_dot_product_attention(query, keys, values, attn_mask, **rest)

    def _heights(self, shape: Sequence[int]) -> list[int]:
        return [count * shape[ROW_AXIS] // self._counts[self._group.rank] for count in self._counts]

    def _noise(self, shape: Sequence[int], **options: Any) -> Tensor:
        heights = self._heights(shape)
        whole = torch.randn(*shape[:ROW_AXIS], sum(heights), shape[-1], **options)
        return whole.narrow(ROW_AXIS, sum(heights[: self._group.rank]), shape[ROW_AXIS])

    def _halos(self, band: Tensor) -> Callable[[], dict[int, Tensor]]:
        """Starts to trade edge rows. The result has the row above the band at 0, and the one below at -1."""
        rank = self._group.rank
        edges = {
            peer: row
            for peer, row in ((rank - 1, 0), (rank + 1, -1))
            if 0 <= peer < self._group.size
        }
        sent = torch.stack([band.narrow(ROW_AXIS, row, 1) for row in edges.values()]).contiguous()
        sizes = [sent[0].numel() * (peer in edges) for peer in range(self._group.size)]
        arrival = self._group.exchange(sent.view(-1), sizes, sizes)
        return lambda: dict(zip(edges.values(), arrival().view(sent.shape), strict=True))

    def _halos_in_a_circle(self, band: Tensor) -> dict[int, Tensor]:
        """Return the rows above and below the band, where the picture's last row lies above its first."""
        rank, size = self._group.rank, self._group.size
        own_edges = torch.cat([band[..., :1, :], band[..., -1:, :]], ROW_AXIS)
        edges = self._group.gather(own_edges, [2] * size, ROW_AXIS).split(1, ROW_AXIS)
        return {0: edges[2 * rank - 1], -1: edges[2 * (rank + 1) % len(edges)]}

    def _pad(self, padded: Tensor, top: int, bottom: int, wraps: bool) -> Tensor:
        """Between bands, the neighbours' rows replace the padding."""
        if {top, bottom} - {0, 1}:
            raise SpecMismatch(f"row bands can't be padded by {top} and {bottom}")
        band = padded[..., top : padded.shape[ROW_AXIS] - bottom, :]
        halos = self._halos_in_a_circle(band) if wraps else self._halos(band)()
        for row, halo in halos.items():
            if (top, bottom)[row]:
                padded.narrow(ROW_AXIS, row, 1).copy_(halo)
        return padded

    def _convolve(self, func: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
        """Convolves a large band, with no copy of it, while the edge rows travel, and then redoes its outer rows."""
        band, at = args[0], _PADDING_AT[func]
        padding = list(args[at])
        if args[1].shape[ROW_AXIS] != 3 or padding[ROW_AXIS] != 1:
            raise SpecMismatch(
                f"row bands can't split a {tuple(args[1].shape[2:])} convolution padded by {padding}"
            )
        halos, padding[ROW_AXIS] = self._halos(band), 0

        def unpadded(*rows: Tensor) -> Tensor:
            return func(torch.cat(rows, ROW_AXIS), *args[1:at], padding, *args[at + 1 :], **kwargs)

        if band.numel() < _SMALL * args[1].numel():
            edges = {
                row: torch.zeros_like(band[..., :1, :]) for row in (0, -1)
            }  # laid out as the band is
            for row, halo in halos().items():
                edges[row].copy_(halo)
            return unpadded(edges[0], band, edges[-1])
        output = func(*args, **kwargs)
        for row, halo in halos().items():
            if (
                row and output.shape[ROW_AXIS] < band.shape[ROW_AXIS]
            ):  # a stride of 2 never reaches the row below
                continue
            strip = (halo, band[..., :2, :]) if row == 0 else (band[..., -2:, :], halo)
            output.narrow(ROW_AXIS, row, 1).copy_(unpadded(*strip))
        return output

    def _group_norm(
        self, band: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        """By batch norm's kernels, which are quick in either memory layout."""
        batch, channels = band.shape[:2]
        flat = band if batch == 1 else band.reshape(1, batch * channels, *band.shape[2:])
        running = torch.zeros(
            2, batch * channels, device=band.device
        )  # in fp32, and so the results are too
        mean, variance = (
            one.double() for one in torch.batch_norm_update_stats(flat, running[0], running[1], 0)
        )
        moments = torch.stack([mean, variance + mean.square()]).view(2, batch * groups, -1).mean(-1)
        mean, square = self._group.sum(moments * self._counts[self._group.rank] / sum(self._counts))
        mean, variance = torch.stack([mean, (square - mean.square()).clamp(min=0)]).float()[
            ..., None
        ]
        mean, variance = (
            value.expand(-1, channels // groups).flatten().contiguous()
            for value in (mean, variance)
        )
        weight, bias = (
            None if value is None else value.float().repeat(batch) for value in (weight, bias)
        )
        normed = F.batch_norm(flat, mean, variance, weight, bias, eps=eps)
        return normed if batch == 1 else normed.view(band.shape)
