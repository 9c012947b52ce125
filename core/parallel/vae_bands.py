"""Runs a convolutional encoder or decoder on one band of the picture's rows on each rank.

The result is that of the whole picture. Tensors are `[batch, channels, ..., rows, columns]`.
"""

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
_TOP = 0
_BOTTOM = -1
"""The indices of a band's edge rows."""
_SMALL_BAND = 4
"""Copying a band of less than so many times the weights costs less than a second pass over them."""
_PADDING_POSITION = {torch.conv2d: 4, torch.conv3d: 4, torch.cudnn_convolution: 2}
"""Where the padding is among each convolution's arguments."""

_Halos = dict[int, Tensor]
"""The neighbours' rows that touch this band's `_TOP` and `_BOTTOM`, where it has neighbours."""


class RowBandMode(TorchFunctionMode):
    """Lets convolutions see the neighbours' edge rows, and group norms the whole picture.

    It works on torch's functions, below the modules, so a video decoder's time cache and the host's
    weight casting stay as they are. Padding may add one row at most to each side. Each rank draws
    the whole picture's noise, so their generators must be in the same state.
    """

    def __init__(self, group: Group, counts: Sequence[int], attends: bool = False) -> None:
        """Rank `i` has `counts[i]` of the latent's rows, at least `MIN_ROWS`.

        With `attends`, torch's attention sees all rows. Otherwise the caller must `gather` them.
        """
        super().__init__()
        self._group = group
        self._counts = counts
        self._attends = attends

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.group_norm:
            return self._group_norm(*args, **kwargs)
        if func in _PADDING_POSITION and args[_PADDING_POSITION[func]][ROW_AXIS]:
            return self._convolve(func, args, kwargs)
        if func is F.pad:
            row_padding = args[1][2:4]  # after that of the left and the right
            if any(row_padding):
                is_circular = "circular" in (*args[2:3], kwargs.get("mode"))
                top, bottom = row_padding
                return self._fill_padding(func(*args, **kwargs), top, bottom, is_circular)
        if func is F.scaled_dot_product_attention and self._attends:
            return self._attend(*args, **kwargs)
        if func is torch.randn_like:
            band = args[0]
            return self._draw_noise(band.shape, dtype=band.dtype, device=band.device)
        if func is torch.randn:
            return self._draw_noise(*args, **kwargs)
        return func(*args, **kwargs)

    def gather(self, band: Tensor) -> Tensor:
        """Return the whole picture, as attention needs it for its keys and values."""
        return self._group.gather(band, self._heights(band.shape[ROW_AXIS]), ROW_AXIS)

    def _heights(self, local_height: int) -> list[int]:
        """Return the height of each rank's band, at the scale at which this rank's is as given."""
        local_count = self._counts[self._group.rank]
        return [count * local_height // local_count for count in self._counts]

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Attend to all ranks' tokens, which are on `ROW_AXIS`. A mask must be causal by frame."""
        if attn_mask is not None:
            # The first query sees the first frame, and nothing else.
            tokens_per_frame = int(attn_mask[0, 0, 0].isfinite().sum())
            by_frame = attn_mask[..., ::tokens_per_frame]  # [batch, heads, queries, frames]
            counts = self._heights(tokens_per_frame)
            attn_mask = torch.cat([by_frame.repeat_interleave(count, -1) for count in counts], -1)
        keys, values = self.gather(torch.stack([key, value])).contiguous()
        return F.scaled_dot_product_attention(query, keys, values, attn_mask, **options)

    def _draw_noise(self, shape: Sequence[int], **options: Any) -> Tensor:
        """Draw the whole picture's noise, and return this rank's band of it."""
        heights = self._heights(shape[ROW_AXIS])
        noise = torch.randn(*shape[:ROW_AXIS], sum(heights), shape[-1], **options)
        first_row = sum(heights[: self._group.rank])
        return noise.narrow(ROW_AXIS, first_row, shape[ROW_AXIS])

    def _start_halo_exchange(self, band: Tensor) -> Callable[[], _Halos]:
        """Start to trade edge rows with the neighbours, and return a function to wait with."""
        group = self._group
        edge_towards = {}
        if group.rank > 0:
            edge_towards[group.rank - 1] = _TOP
        if group.rank + 1 < group.size:
            edge_towards[group.rank + 1] = _BOTTOM
        edges = list(edge_towards.values())
        rows = torch.stack([band.narrow(ROW_AXIS, edge, 1) for edge in edges]).contiguous()
        sizes = [rows[0].numel() if peer in edge_towards else 0 for peer in range(group.size)]
        wait = group.exchange(rows.view(-1), sizes, sizes)

        def wait_for_halos() -> _Halos:
            return dict(zip(edges, wait().view(rows.shape), strict=True))

        return wait_for_halos

    def _circular_halos(self, band: Tensor) -> _Halos:
        """Return the halos of a picture whose last row lies above its first."""
        group = self._group
        local_edges = torch.cat([band[..., :1, :], band[..., -1:, :]], ROW_AXIS)
        # Rank i's top row is at 2 * i, and its bottom row at 2 * i + 1.
        edges = group.gather(local_edges, [2] * group.size, ROW_AXIS).split(1, ROW_AXIS)
        return {_TOP: edges[2 * group.rank - 1], _BOTTOM: edges[2 * (group.rank + 1) % len(edges)]}

    def _fill_padding(self, padded: Tensor, top: int, bottom: int, is_circular: bool) -> Tensor:
        """Replace the padding between bands by the neighbours' rows, in place."""
        if top not in (0, 1) or bottom not in (0, 1):
            raise SpecMismatch(f"row bands can't be padded by {top} and {bottom}")
        band = padded[..., top : padded.shape[ROW_AXIS] - bottom, :]
        if is_circular:
            halos = self._circular_halos(band)
        else:
            wait_for_halos = self._start_halo_exchange(band)
            halos = wait_for_halos()
        padding_at = {_TOP: top, _BOTTOM: bottom}
        for edge, halo in halos.items():
            if padding_at[edge]:
                padded.narrow(ROW_AXIS, edge, 1).copy_(halo)
        return padded

    def _convolve(
        self, convolve: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Tensor:
        """Run a convolution that is three rows high and padded by one, using the halos."""
        band, weight = args[:2]
        position = _PADDING_POSITION[convolve]
        padding = list(args[position])
        if weight.shape[ROW_AXIS] != 3 or padding[ROW_AXIS] != 1:
            raise SpecMismatch(
                f"row bands can't split a {tuple(weight.shape[2:])} convolution padded by {padding}"
            )
        wait_for_halos = self._start_halo_exchange(band)
        padding[ROW_AXIS] = 0
        unpadded_args = (*args[1:position], padding, *args[position + 1 :])

        def convolve_unpadded(*rows: Tensor) -> Tensor:
            return convolve(torch.cat(rows, ROW_AXIS), *unpadded_args, **kwargs)

        if band.numel() < _SMALL_BAND * weight.numel():
            # The halos are copied into rows that have the band's memory layout.
            borders = {edge: torch.zeros_like(band[..., :1, :]) for edge in (_TOP, _BOTTOM)}
            for edge, halo in wait_for_halos().items():
                borders[edge].copy_(halo)
            return convolve_unpadded(borders[_TOP], band, borders[_BOTTOM])

        # Convolve a large band without a copy while the halos travel. Then redo its edges.
        output = convolve(*args, **kwargs)
        is_strided = output.shape[ROW_AXIS] < band.shape[ROW_AXIS]
        for edge, halo in wait_for_halos().items():
            if edge == _TOP:
                output.narrow(ROW_AXIS, edge, 1).copy_(convolve_unpadded(halo, band[..., :2, :]))
            elif not is_strided:  # a stride of 2 never reaches the row below
                output.narrow(ROW_AXIS, edge, 1).copy_(convolve_unpadded(band[..., -2:, :], halo))
        return output

    def _group_norm(
        self, band: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> Tensor:
        """Normalise a band by the whole picture's statistics.

        This uses batch norm's kernels, which are quick in either memory layout. To them, each
        channel of each sample is a channel of one sample.
        """
        batch, channels = band.shape[:2]
        merged = band if batch == 1 else band.reshape(1, batch * channels, *band.shape[2:])
        mean, variance = self._group_statistics(merged, batch * groups)
        channels_per_group = channels // groups
        mean = mean[:, None].expand(-1, channels_per_group).flatten().contiguous()
        variance = variance[:, None].expand(-1, channels_per_group).flatten().contiguous()
        if weight is not None:
            weight = weight.float().repeat(batch)
        if bias is not None:
            bias = bias.float().repeat(batch)
        output = F.batch_norm(merged, mean, variance, weight, bias, eps=eps)
        return output if batch == 1 else output.view(band.shape)

    def _group_statistics(self, band: Tensor, groups: int) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of each group of channels, over all ranks' bands.

        `band` is `[1, channels, ...]`, and the results are `[groups]`.
        """
        # The running statistics are unused. Since they are in fp32, the results are too.
        running_mean, running_variance = torch.zeros(2, band.shape[1], device=band.device)
        mean, variance = torch.batch_norm_update_stats(band, running_mean, running_variance, 0)
        mean = mean.double()
        mean_square = variance.double() + mean.square()  # [channels]

        moments = torch.stack([mean, mean_square]).view(2, groups, -1).mean(-1)  # [2, groups]
        weighted_moments = moments * self._counts[self._group.rank] / sum(self._counts)
        mean, mean_square = self._group.sum(weighted_moments)
        variance = (mean_square - mean.square()).clamp(min=0)
        return mean.float(), variance.float()
