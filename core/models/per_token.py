"""Cuts a block's per-token arguments, such as rotary embeddings, down to a rank's token shard.

A spec's `Stage.per_token` names one of these functions for each such argument.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.errors import SpecMismatch
from ..base.shards import TokenShard, cut

ShardArgument = Callable[[Any, TokenShard], Any]
"""Returns the part of a per-token argument that belongs to a token shard."""


def along(axis: int, *kinds: str) -> ShardArgument:
    """Shard a tensor that has one entry for each token on this axis, or one entry for all.

    If `kinds` are named, the tensor covers only those kinds of token.
    """

    def shard_tensor(value: Tensor, shard: TokenShard) -> Tensor:
        if kinds:
            shard = shard.only(*kinds)
        entries = value.shape[axis]
        if entries == 1:
            return value
        if entries != shard.total:
            raise SpecMismatch(f"an argument has {entries} entries for {shard.total} tokens")
        return shard.take(value, axis)

    return shard_tensor


def position(*kinds: str) -> ShardArgument:
    """Shard an index among these kinds of token."""

    def shard_index(index: int, shard: TokenShard) -> int:
        return shard.only(*kinds).position(index)

    return shard_index


def ranges(*kinds: str) -> ShardArgument:
    """Shard a list of `(start, stop, ...)` among these kinds of token. A stop of None is the end.

    A further item that is a tensor may have an entry for each token of its range.
    """

    def shard_ranges(value: Iterable[Sequence[Any]], shard: TokenShard) -> list[tuple[Any, ...]]:
        shard = shard.only(*kinds)
        local_ranges = []
        for start, stop, *items in value:
            local_stop = shard.position(stop) if stop else stop
            local_items = [_shard_item(item, start, stop or shard.total, shard) for item in items]
            local_ranges.append((shard.position(start), local_stop, *local_items))
        return local_ranges

    return shard_ranges


def _shard_item(item: object, start: int, stop: int, shard: TokenShard) -> object:
    """Cut a tensor `[stop - start, ...]` down to the shard, and leave anything else as it is."""
    if not (isinstance(item, Tensor) and item.shape[:1] == (stop - start,)):
        return item

    def offset_in_range(index: int) -> int:
        return min(max(index, start), stop) - start

    pieces = [(offset_in_range(low), offset_in_range(high)) for low, high in shard.local_spans]
    return cut(item, 0, pieces)


def by_frame(value: Tensor, frame_tokens: int, shard: TokenShard) -> tuple[Tensor, int]:
    """Shard `[batch, frames, ...]`, which has one entry for each frame of `frame_tokens` tokens.

    A shard may begin or end within a frame. So it is tiled with the longest equal runs of tokens
    that cross no frame's edge. Return `[batch, runs, ...]` and the length of a run.
    """
    ((start, stop),) = shard.local_spans
    run_length = math.gcd(start, stop, frame_tokens)
    frame_of_each_run = torch.arange(start, stop, run_length, device=value.device) // frame_tokens
    return value[:, frame_of_each_run], run_length
