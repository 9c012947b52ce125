"""Tells whether a model's weights are still those that ranks were given.

Between runs it goes by all their bytes, and within a run by watching for writes.
"""

import os
import zlib
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from operator import is_
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..base.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from .tensor_memory import plain_tensors, raw_bytes
from .writes import WriteWatch

WeightKey = tuple[str, str, str]
"""Where a weight is: its module's path, and then the `kind` and `name` of a `DirectWeight`."""
_MAX_THREADS = 8
"""With more, the RAM's bandwidth is the limit."""


class DirectWeight(NamedTuple):
    """A parameter or a buffer that a module holds itself."""

    kind: str
    """The name of the module's dict that it is in: `PARAMETERS` or `BUFFERS`."""
    name: str
    tensor: Tensor


def direct_weights(module: nn.Module) -> Iterator[DirectWeight]:
    """Yield a module's parameters and buffers, without those of its submodules."""
    for kind in (PARAMETERS, BUFFERS):
        for name, tensor in vars(module)[kind].items():
            if tensor is not None:
                yield DirectWeight(kind, name, tensor)


def weights_of(model: nn.Module) -> dict[WeightKey, Tensor]:
    """Return all of a model's parameters and buffers."""
    weights = {}
    for path, module in model.named_modules():
        for weight in direct_weights(module):
            weights[path, weight.kind, weight.name] = weight.tensor
    return weights


def _plain_digest(tensor: Tensor) -> Hashable:
    """Return a plain tensor's dtype, shape, strides if it is not contiguous, and checksum."""
    if tensor.is_meta:
        return tensor.dtype, tuple(tensor.shape), (), 0
    strides = () if tensor.is_contiguous() else tensor.stride()
    with raw_bytes(tensor) as data:
        return tensor.dtype, tuple(tensor.shape), strides, zlib.crc32(data)


def _digest(weight: Tensor, dtype: torch.dtype | None) -> Hashable:
    if dtype:
        weight = weight.detach().to(dtype)
    return tuple(_plain_digest(part) for part in plain_tensors(weight))


def digests(weights: Iterable[Tensor], dtypes: Iterable[torch.dtype | None] = ()) -> list[Hashable]:
    """Return for each weight a value that depends on its layout and on all its bytes.

    A weight that has an entry in `dtypes` counts as it would be in that dtype. The weights are read
    on several threads.
    """
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as threads:
        return list(threads.map(_digest, weights, chain(dtypes, repeat(None))))


class WatchedWeights:
    """Notices within a run that a model's layers or weights have changed.

    It is quick enough to be asked before every model call.
    """

    def __init__(self, model: nn.Module, watch: WriteWatch) -> None:
        self._live_views = [
            vars(module)[kind].values()
            for module in model.modules()
            for kind in (PARAMETERS, BUFFERS, SUBMODULES)
        ]
        self._members = list(chain.from_iterable(self._live_views))
        self._watch = watch
        self._storages: set[int] = set()
        for weight in weights_of(model).values():
            self._storages |= watch.add(weight)

    def have_changed(self) -> bool:
        """Return whether any has been added, removed, replaced or written to since the start."""
        members = list(chain.from_iterable(self._live_views))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return True
        return not self._storages.isdisjoint(self._watch.written)
