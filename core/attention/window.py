"""Attention within a window in space and time.

The picture is cut into tiles. All queries of a tile see one box of keys around the tile, and every
token that is no part of the picture. A tile is thus a small, dense attention, which any fused
kernel runs at its full rate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..base.shards import Span, shares, spans

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""Dense attention, given q, k, v and a mask of the keys.

q, k, v and the result are `[batch, tokens, heads, dim]`. The mask is `[batch, heads, 1, tokens]`.
"""
_MIN_SIDE = 3
_MIN_KEYS_AT_ONCE = 2048
"""So many keys may be copied at once, even if the sequence is shorter."""
_TILES_PER_SIDE = 1.5
"""Tiles along a window's side. More would centre the window better, but copy keys more often."""


@dataclass(frozen=True)
class Picture:
    """Where the tokens that are being generated lie in a sequence."""

    grid: tuple[int, ...]
    """The picture's size in tokens along each axis, such as frames, height and width."""
    start: int
    total: int
    """The length of the whole sequence."""

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.grid)


class _Tiling(NamedTuple):
    """The tiles of a picture. Tokens are counted from the picture's start."""

    tile_of_token: Tensor
    """`[tokens]`."""
    keys_of_tile: Tensor
    """`[tiles, tokens in a box]`."""


class _TileBatch(NamedTuple):
    """The indices for some tiles that go through the kernel together."""

    queries: Tensor
    """`[tiles, queries of the largest tile]`."""
    keys: Tensor
    """`[tiles, keys]`."""


def window_box_sides(grid: Sequence[int], share: float) -> list[int]:
    """Return the sides of a box that holds about this share of the grid.

    The box takes the same fraction of each axis that is long enough for that.
    """
    sides = list(grid)
    shortest_first = sorted(range(len(grid)), key=lambda axis: grid[axis])
    for axes_done, axis in enumerate(shortest_first):
        fraction = share ** (1 / (len(grid) - axes_done))
        sides[axis] = min(grid[axis], max(_MIN_SIDE, round(grid[axis] * fraction)))
        share *= grid[axis] / sides[axis]  # what is left for the longer axes
    return sides


def _tile_grid(grid: Sequence[int], share: float) -> _Tiling:
    """Cut a grid into tiles, one axis after another, and centre a box of keys on each tile."""
    tile_of_token = torch.zeros(1, dtype=torch.long)
    keys_of_tile = torch.zeros(1, 1, dtype=torch.long)
    for length, side in zip(grid, window_box_sides(grid, share), strict=True):
        tiles = 1 if side == length else math.ceil(_TILES_PER_SIDE * length / side)
        tile_along_axis = torch.repeat_interleave(torch.tensor(shares(length, tiles)))  # [length]
        tile_of_token = (tile_of_token[:, None] * tiles + tile_along_axis).flatten()

        centred_starts = [(start + stop - side) // 2 for start, stop in spans(length, tiles)]
        box_starts = torch.tensor([min(max(start, 0), length - side) for start in centred_starts])
        keys_along_axis = box_starts[:, None] + torch.arange(side)  # [tiles, side]
        # [earlier tiles, tiles, earlier keys, side]
        keys_of_tile = keys_of_tile[:, None, :, None] * length + keys_along_axis[None, :, None]
        keys_of_tile = keys_of_tile.flatten(2).flatten(0, 1)
    return _Tiling(tile_of_token, keys_of_tile)


class Window:
    """Windowed attention for the queries in one span of the picture's tokens."""

    def __init__(
        self, picture: Picture, share: float, query_span: Span, device: torch.device
    ) -> None:
        tiling = _tile_grid(picture.grid, share)
        tile_of_query = tiling.tile_of_token[slice(*query_span)]
        outside_keys = torch.cat(
            [torch.arange(picture.start), torch.arange(picture.stop, picture.total)]
        )
        keys_per_tile = tiling.keys_of_tile.shape[1] + len(outside_keys)

        queries_by_tile = tile_of_query.argsort(stable=True)
        tile_sizes = tile_of_query.bincount()
        tile_starts = tile_sizes.cumsum(0) - tile_sizes  # in `queries_by_tile`
        largest_first = tile_sizes.argsort(descending=True, stable=True)
        occupied_tiles = largest_first[: tile_sizes.count_nonzero()]
        # A batch copies no more keys and values than `k` and `v` hold.
        tiles_at_once = max(picture.total, _MIN_KEYS_AT_ONCE) // keys_per_tile

        self._batches: list[_TileBatch] = []
        output_row_of_query = torch.empty_like(tile_of_query)
        output_rows = 0
        for tiles in occupied_tiles.split(tiles_at_once):
            # Tiles of like size go together. One smaller than the first repeats its last query.
            width = int(tile_sizes[tiles[0]])
            slots = torch.arange(width).minimum(tile_sizes[tiles, None] - 1)  # [tiles, width]
            queries = queries_by_tile[tile_starts[tiles, None] + slots]
            first_rows = output_rows + width * torch.arange(len(tiles))[:, None]
            output_row_of_query[queries] = first_rows + slots
            output_rows += queries.numel()

            box_keys = tiling.keys_of_tile[tiles] + picture.start
            keys = torch.cat([box_keys, outside_keys.expand(len(tiles), -1)], 1)
            self._batches.append(_TileBatch(queries.to(device), keys.to(device)))
        self._output_row_of_query = output_row_of_query.to(device)
        self.pairs = output_rows * keys_per_tile
        """How many pairs of a query and a key are scored, for one sample and head."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, attend: Attend
    ) -> Tensor:
        """Return the attention of `q`, which holds the span's queries, within their windows."""
        batch = len(q)
        outputs = []
        for tiles in self._batches:
            tile_mask = None
            if mask is not None:
                tile_mask = mask[..., tiles.keys].movedim(3, 1)  # [batch, tiles, heads, 1, keys]
                tile_mask = tile_mask.expand(batch, -1, -1, -1, -1).flatten(0, 1)
            # Each tile is a sample of its own: [batch * tiles, tokens, heads, dim].
            output = attend(
                q[:, tiles.queries].flatten(0, 1),
                k[:, tiles.keys].flatten(0, 1),
                v[:, tiles.keys].flatten(0, 1),
                tile_mask,
            )
            outputs.append(output.reshape(batch, -1, *output.shape[2:]))
        return torch.cat(outputs, 1).index_select(1, self._output_row_of_query)


window_for = lru_cache(32)(Window)
"""Returns the `Window` for these arguments, whose indices are worked out only once."""
