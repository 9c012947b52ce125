"""Data parallelism: cuts a model call's batch into shares, and joins their results.

A call holds `chunks` conditionings, one after another. Each share takes the same samples from all
of them.
"""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..base.shards import Span
from ..base.torch_private import tree_map, tree_map_only

Tree = TypeVar("Tree")


def take_batch_share(value: Tree, batch: int, chunks: int, span: Span) -> Tree:
    """Return `value` with each tensor in it cut down to the samples in `span`.

    A tensor whose first axis is not `chunks * batch` long belongs to all samples, and stays whole.
    """
    start, stop = span

    def take(tensor: Tensor) -> Tensor:
        if tensor.ndim == 0 or len(tensor) != batch * chunks:
            return tensor
        by_chunk = tensor.view(chunks, batch, *tensor.shape[1:])
        return by_chunk[:, start:stop].flatten(0, 1)

    return cast(Tree, tree_map_only(Tensor, take, value))


def join_batch_shares(results: Sequence[Any], chunks: int) -> Any:
    """Return the result for the whole batch, given that of each share."""

    def join(*parts: Tensor) -> Tensor:
        by_chunk = [part.view(chunks, len(part) // chunks, *part.shape[1:]) for part in parts]
        return torch.cat(by_chunk, 1).flatten(0, 1)

    if len(results) == 1:
        return results[0]
    return tree_map(join, *results)
