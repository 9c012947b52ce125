"""Sends a large tensor once a run, where every call has it again, as a conditioning does.

Hosts make it anew for each call, so it is known by its bits.
"""

from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ..patches.writes import raw_bytes
from .wire import Parcel

_SMALLEST, _BUDGET = 1 << 16, 128 << 20
_VARIANTS = (
    4  # at one place in a job. With more it is the latent, or the like, and the place is given up.
)
_numbers = count(1)


class Recall(NamedTuple):
    numbers: list[int]
    """For each of a job's tensors: 0 if it was sent, its number if the rank has it, and that negated if it is to."""
    dropped: list[int]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _kept(bits: Tensor) -> Tensor | bytearray:
    """In RAM, a bytearray is compared several times as fast as a tensor."""
    if not bits.is_cpu:
        return bits.clone()
    with raw_bytes(bits) as data:
        return bytearray(data)


def _same(kept: Tensor | bytearray, bits: Tensor) -> bool:
    if isinstance(kept, Tensor):
        return torch.equal(kept, bits)
    with raw_bytes(bits) as data:
        return bool(kept == data)


class Repeats:
    """The host's copies of what some ranks keep."""

    def __init__(self) -> None:
        self._places: dict[Hashable, dict[int, Tensor | bytearray] | None] = {}

    def thinned(self, function: Hashable, parcel: Parcel) -> tuple[Parcel, Recall]:
        recall = Recall([], [])
        for at, one in enumerate(parcel.tensors):
            place = function, at, one.shape, one.dtype, one.device
            recall.numbers.append(
                self._number(place, one, recall) if one.nbytes >= _SMALLEST else 0
            )
        sent = [
            one for one, number in zip(parcel.tensors, recall.numbers, strict=True) if number <= 0
        ]
        return Parcel(parcel.data, sent), recall

    def _number(self, place: Hashable, tensor: Tensor, recall: Recall) -> int:
        if (known := self._places.setdefault(place, {})) is None:
            return 0
        bits = _bits(tensor)
        if found := next((number for number, one in known.items() if _same(one, bits)), 0):
            return found
        held = sum(len(one) for some in self._places.values() for one in (some or {}).values())
        if len(known) == _VARIANTS or held + bits.nbytes > _BUDGET:
            recall.dropped.extend(known)
            self._places[place] = None
            return 0
        known[number := next(_numbers)] = _kept(bits)
        return -number


class Recalled(dict[int, Tensor]):
    """A rank's. A job gets copies, since a model may work in place."""

    def complete(self, recall: tuple[list[int], list[int]], sent: list[Tensor]) -> list[Tensor]:
        (numbers, dropped), coming = recall, iter(sent)
        for number in dropped:
            del self[number]
        found = []
        for number in numbers:
            if number < 0:
                self[-number] = next(coming)
            found.append(self[abs(number)].clone() if number else next(coming))
        return found
