"""Tells whether a model's weights are still what ranks were given: by all their bytes, or by watching for writes."""

import os
import zlib
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from operator import is_

import torch
from torch import Tensor, nn

from .writes import WriteWatch, plain_tensors, raw_bytes

KINDS = "_parameters", "_buffers"
Place = tuple[str, str, str]
"""Of a weight: its module's path, one of `KINDS`, and its name."""
_MOST_THREADS = 8  # by then the RAM is the limit


def own_tensors(module: nn.Module) -> Iterator[tuple[str, str, Tensor]]:
    for kind in KINDS:
        yield from (
            (kind, name, tensor)
            for name, tensor in vars(module)[kind].items()
            if tensor is not None
        )


def weights_of(model: nn.Module) -> dict[Place, Tensor]:
    """Return all of a model's parameters and buffers."""
    modules = model.named_modules()
    return {
        (path, kind, name): tensor
        for path, module in modules
        for kind, name, tensor in own_tensors(module)
    }


def digest(weight: Tensor) -> Hashable:
    """Return something that is equal for two weights only if their layouts and all their bytes are."""
    parts: list[Hashable] = []
    for part in plain_tensors(weight):
        if part.is_meta:
            parts.append((part.dtype, tuple(part.shape), (), 0))
            continue
        strides = () if part.is_contiguous() else part.stride()
        with raw_bytes(part) as data:
            parts.append((part.dtype, tuple(part.shape), strides, zlib.crc32(data)))
    return tuple(parts)


def digests(weights: Iterable[Tensor], dtypes: Iterable[torch.dtype | None] = ()) -> list[Hashable]:
    """Return the digest of each, as it would be in its dtype if one is given. It reads them on several threads."""

    def digest_as(weight: Tensor, dtype: torch.dtype | None) -> Hashable:
        return digest(weight.detach().to(dtype) if dtype else weight)

    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as threads:
        return list(threads.map(digest_as, weights, chain(dtypes, repeat(None))))


class WatchedWeights:
    """Notices within a run that a model's layers or weights have changed. It is quick enough for every call."""

    def __init__(self, model: nn.Module, watch: WriteWatch) -> None:
        self._dicts = [
            vars(module)[kind].values()
            for module in model.modules()
            for kind in (*KINDS, "_modules")
        ]
        self._members = list(chain.from_iterable(self._dicts))
        self._watch = watch
        self._storages = {
            address for weight in weights_of(model).values() for address in watch.add(weight)
        }

    def have_changed(self) -> bool:
        members = list(chain.from_iterable(self._dicts))
        if len(members) != len(self._members) or not all(map(is_, members, self._members)):
            return True
        return not self._storages.isdisjoint(self._watch.written)
