"""Attention within a window in space and time.

The picture is cut into tiles, whose queries all see one box of keys around the tile, and every token that is no part
of the picture. A tile is thus a small, dense attention, which any fused kernel runs at its full rate.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from ..base.shards import Span, shares, spans

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]
"""q, k, v and the result are `[batch, tokens, heads, dim]`. A mask of the keys is `[batch, heads, 1, tokens]`."""
_LEAST_SIDE, _FEW_KEYS = 3, 2048
_TILES = (
    1.5  # along a window's side. More would centre the window better, and copy each key more often.
)


@dataclass(frozen=True)
class Picture:
    """Where the tokens that are being made lie in a sequence."""

    grid: tuple[int, ...]
    start: int
    total: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.grid)


def box_of(grid: Sequence[int], share: float) -> list[int]:
    """The sides of a box with about this share of the grid, and the same part of each axis that is long enough."""
    found = list(grid)
    for done, axis in enumerate(sorted(range(len(grid)), key=grid.__getitem__)):
        found[axis] = min(
            grid[axis], max(_LEAST_SIDE, round(grid[axis] * share ** (1 / (len(grid) - done))))
        )
        share *= grid[axis] / found[axis]
    return found


class Window:
    """For the queries of a span of the picture's tokens."""

    def __init__(self, picture: Picture, share: float, own: Span, device: torch.device) -> None:
        tile, keys = torch.zeros(1, dtype=torch.long), torch.zeros(1, 1, dtype=torch.long)
        for length, side in zip(picture.grid, box_of(picture.grid, share), strict=True):
            count = 1 if side == length else math.ceil(_TILES * length / side)
            firsts = torch.tensor(
                [min(max((a + b - side) // 2, 0), length - side) for a, b in spans(length, count)]
            )
            tile = (
                tile[:, None] * count + torch.repeat_interleave(torch.tensor(shares(length, count)))
            ).flatten()
            keys = (
                keys[:, None, :, None] * length
                + (firsts[:, None] + torch.arange(side))[None, :, None]
            )
            keys = keys.flatten(2).flatten(0, 1)
        tile, others = (
            tile[slice(*own)],
            torch.cat([torch.arange(picture.start), torch.arange(picture.stop, picture.total)]),
        )
        counts, order = tile.bincount(), tile.argsort(stable=True)
        starts, places, done = counts.cumsum(0) - counts, torch.empty_like(tile), 0
        at_once = max(picture.total, _FEW_KEYS) // (
            keys.shape[1] + len(others)
        )  # copies no more than k and v hold
        self._batches: list[tuple[Tensor, Tensor]] = []
        # Tiles of like size go together, and one with fewer queries than the widest of them repeats its last.
        for some in counts.argsort(descending=True, stable=True)[: counts.count_nonzero()].split(
            at_once
        ):
            slots = torch.arange(int(counts[some[0]])).minimum(counts[some, None] - 1)
            queries = order[starts[some, None] + slots]
            places[queries] = done + slots.shape[1] * torch.arange(len(some))[:, None] + slots
            seen = torch.cat([keys[some] + picture.start, others.expand(len(some), -1)], 1)
            self._batches.append((queries.to(device), seen.to(device)))
            done += queries.numel()
        self._places, self.pairs = places.to(device), done * (keys.shape[1] + len(others))
        """Of a query and a key, for one sample and head."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, attend: Attend
    ) -> Tensor:
        batch, results = len(q), []
        for queries, keys in self._batches:
            seen = mask
            if mask is not None:
                seen = mask[..., keys].movedim(3, 1).expand(batch, -1, -1, -1, -1).flatten(0, 1)
            result = attend(
                q[:, queries].flatten(0, 1),
                k[:, keys].flatten(0, 1),
                v[:, keys].flatten(0, 1),
                seen,
            )
            results.append(result.reshape(batch, -1, *result.shape[2:]))
        return torch.cat(results, 1).index_select(1, self._places)


window_for = lru_cache(32)(Window)
