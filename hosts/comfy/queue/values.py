"""Looks at nodes' outputs: whether they are mere data, how large they are, and how alike."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from comfy.nested_tensor import NestedTensor
from torch import Tensor

from ....core.base.metrics import psnr

Outputs = list[list[Any]]
"""For each of a node's output slots, a list of values."""

_PLAIN_TYPES = (bool, int, float, str, bytes, type(None), torch.dtype, np.number, np.ndarray)
_MAX_DEPTH = 20


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, NestedTensor):
        value = value.unbind()
    if type(value) is dict:
        value = list(value.items())
    if type(value) in (list, tuple, torch.Size) and depth < _MAX_DEPTH:
        for item in value:
            yield from _leaves(item, depth + 1)
    else:
        yield value


def is_data(value: Any) -> bool:
    """Return whether it holds only numbers, texts and tensors, which any process reads alike."""
    return all(_is_plain(leaf) for leaf in _leaves(value))


def _is_plain(leaf: Any) -> bool:
    if type(leaf) is Tensor:
        return leaf.layout == torch.strided
    return isinstance(leaf, _PLAIN_TYPES) and getattr(leaf, "dtype", None) != np.object_


def size_of(value: Any) -> int:
    """Return the bytes of the tensors and arrays in some data."""
    arrays = {id(leaf): leaf for leaf in _leaves(value) if isinstance(leaf, Tensor | np.ndarray)}
    return sum(array.nbytes for array in arrays.values())


def are_alike(first: Any, second: Any, least_psnr: float) -> bool:
    """Return whether two pieces of data are the same, but for rounding in their tensors."""
    first_leaves = list(_leaves(first))
    second_leaves = list(_leaves(second))
    if len(first_leaves) != len(second_leaves):
        return False
    pairs = zip(first_leaves, second_leaves, strict=True)
    return all(_are_alike_leaves(*pair, least_psnr) for pair in pairs)


def _are_alike_leaves(first: Any, second: Any, least_psnr: float) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, np.ndarray):
        return np.array_equal(first, second)
    if not isinstance(first, Tensor):
        return bool(first == second)
    if first.shape != second.shape:
        return False
    first, second = first.cpu(), second.cpu()
    if bool(((first == second) | (first.isnan() & second.isnan())).all()):
        return True
    return psnr(first.reshape(1, -1), second.reshape(1, -1)) >= least_psnr
