"""Sends a large tensor only once in a run, where every call has it again, as a conditioning does.

Hosts make such a tensor anew for each call, so it is recognised by its bytes. The host keeps a copy
of each tensor that the ranks keep, and tells them with each job what to store, reuse and drop.
"""

from collections.abc import Hashable
from itertools import count
from typing import NamedTuple

import torch
from torch import Tensor

from ..patches.tensor_memory import raw_bytes
from .pickling import PackedObject

_MIN_TENSOR_BYTES = 1 << 16
_BUDGET_BYTES = 128 << 20
_MAX_VARIANTS = 4
"""A slot that sees more tensors than this holds the latent or the like, and is given up."""
_NOT_CACHED = 0

_entry_numbers = count(1)

_Copy = Tensor | bytearray
"""The host's copy of a tensor's bytes, on the tensor's device."""


class CacheInstructions(NamedTuple):
    """What a rank must do with its cache to get all the tensors of a job."""

    numbers: list[int]
    """For each of the job's tensors:

    - 0 if it is sent and not to be cached,
    - `-n` if it is sent and to be stored as entry `n`,
    - `n` if it is not sent, being entry `n`.
    """
    dropped: list[int]
    """The entries to delete."""


class HostTensorCache:
    """The host's copies of the tensors that some ranks keep."""

    def __init__(self) -> None:
        self._slots: dict[Hashable, dict[int, _Copy]] = {}
        """The entries of each slot, which is one tensor's position in the jobs of one function."""
        self._given_up: set[Hashable] = set()

    def leave_out_cached(
        self, function: Hashable, job: PackedObject
    ) -> tuple[PackedObject, CacheInstructions]:
        """Return a job without the tensors that the ranks have, and the instructions for them."""
        instructions = CacheInstructions(numbers=[], dropped=[])
        to_send = []
        for position, tensor in enumerate(job.tensors):
            number = _NOT_CACHED
            if tensor.nbytes >= _MIN_TENSOR_BYTES:
                slot = (function, position, tensor.shape, tensor.dtype, tensor.device)
                number = self._look_up_or_store(slot, tensor, instructions.dropped)
            instructions.numbers.append(number)
            if number <= 0:
                to_send.append(tensor)
        return PackedObject(job.data, to_send), instructions

    def _look_up_or_store(self, slot: Hashable, tensor: Tensor, dropped: list[int]) -> int:
        """Return a tensor's value in `CacheInstructions.numbers`. This may add to `dropped`."""
        if slot in self._given_up:
            return _NOT_CACHED
        entries = self._slots.setdefault(slot, {})
        data = tensor.detach().contiguous().view(-1).view(torch.uint8)
        for number, copy in entries.items():
            if _is_equal(copy, data):
                return number

        if len(entries) == _MAX_VARIANTS or self._held_bytes() + data.nbytes > _BUDGET_BYTES:
            dropped.extend(entries)
            del self._slots[slot]
            self._given_up.add(slot)
            return _NOT_CACHED
        number = next(_entry_numbers)
        entries[number] = _copy_of(data)
        return -number

    def _held_bytes(self) -> int:
        return sum(len(copy) for entries in self._slots.values() for copy in entries.values())


class RankTensorCache(dict[int, Tensor]):
    """The tensors that a rank keeps, by their entry numbers."""

    def add_cached(self, instructions: CacheInstructions, received: list[Tensor]) -> list[Tensor]:
        """Return all of a job's tensors, given those that were sent.

        A job gets copies of cached tensors, since a model may work in place.
        """
        for number in instructions.dropped:
            del self[number]
        remaining = iter(received)
        tensors = []
        for number in instructions.numbers:
            if number == _NOT_CACHED:
                tensors.append(next(remaining))
                continue
            if number < 0:
                self[-number] = next(remaining)
            tensors.append(self[abs(number)].clone())
        return tensors


def _copy_of(data: Tensor) -> _Copy:
    """Copy a flat byte tensor. In RAM, a bytearray compares several times as fast as a tensor."""
    if not data.is_cpu:
        return data.clone()
    with raw_bytes(data) as buffer:
        return bytearray(buffer)


def _is_equal(copy: _Copy, data: Tensor) -> bool:
    if isinstance(copy, Tensor):
        return torch.equal(copy, data)
    with raw_bytes(data) as buffer:
        return bool(copy == buffer)
