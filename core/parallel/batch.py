"""Data parallelism: cuts a model call's batch into shares, and joins their results.

A call holds `chunks` conditionings, one after another. Each share takes the same samples from all of them.
"""

from collections.abc import Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from ..base.shards import Span
from ..base.torch_private import tree_map, tree_map_only

T = TypeVar("T")


def share(value: T, batch: int, chunks: int, span: Span) -> T:
    """A tensor whose first axis has another length belongs to all samples."""

    def take(tensor: Tensor) -> Tensor:
        if not tensor.ndim or len(tensor) != batch * chunks:
            return tensor
        return tensor.view(chunks, batch, *tensor.shape[1:])[:, slice(*span)].flatten(0, 1)

    return cast(T, tree_map_only(Tensor, take, value))


def joined(results: Sequence[Any], chunks: int) -> Any:
    def join(*parts: Tensor) -> Tensor:
        return torch.cat(
            [part.view(chunks, len(part) // chunks, *part.shape[1:]) for part in parts], 1
        ).flatten(0, 1)

    return results[0] if len(results) == 1 else tree_map(join, *results)
