"""Carries packed jobs and results between processes.

The pickle goes through a pipe, and the tensors through shared memory. Between machines they go
inside the message instead.
"""

import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..comm import shared_memory
from .pickling import PackedObject, unpickle

_ALIGNMENT = 64

TensorHeader = tuple[int, tuple[int, ...], str, bool]
"""A tensor's offset in the block, its shape, its dtype's name, and whether it was on a card."""
WireMessage = tuple[bytes, str | bytearray, int, list[TensorHeader]]
"""A pickle, the name of the shared block with its tensors, the block's size, and their headers.

Between machines the block itself stands in place of its name. A message holds only built-in types,
because a rank reads its pipe before it imports torch.
"""
_Block = mmap.mmap | bytearray


class Outbox:
    """One reused block of shared memory. Posting overwrites the tensors that were posted before."""

    def __init__(self, folders: Sequence[str]) -> None:
        """The block is made in one of `folders`. With none, messages are for another machine."""
        self._folders = folders
        self._name = ""
        self._memory: mmap.mmap | None = None

    def post(
        self, packed_objects: Sequence[PackedObject], poll: Callable[[], None] | None = None
    ) -> list[WireMessage]:
        """Copy the objects' tensors into the block, and return a message for each object.

        A tensor that several objects hold is copied once. `poll` is called after each copy.
        """
        tensors = {id(tensor): tensor for packed in packed_objects for tensor in packed.tensors}
        offsets = {}
        size = 0
        for key, tensor in tensors.items():
            offsets[key] = size
            size += _aligned(tensor.nbytes)

        block, block_in_message = self._reserve(size)
        for key, tensor in tensors.items():
            _view(block, offsets[key], tensor.shape, tensor.dtype).copy_(tensor.detach())
            if poll:
                poll()

        messages = []
        for packed in packed_objects:
            headers = [_header(tensor, offsets[id(tensor)]) for tensor in packed.tensors]
            messages.append((packed.data, block_in_message, size, headers))
        return messages

    def release(self) -> None:
        """Give the block up. It is freed once no receiver has it mapped."""
        if self._memory is not None:
            shared_memory.remove(self._name)
            self._memory = None

    def _reserve(self, size: int) -> tuple[_Block | None, str | bytearray]:
        """Return a block of at least this size, and what stands for it in a message."""
        if size and not self._folders:
            block = bytearray(size)
            return block, block
        capacity = 0 if self._memory is None else len(self._memory)
        if size > capacity:
            self.release()
            self._name, self._memory = shared_memory.create(self._folders, size)
        return self._memory, self._name


class Inbox:
    """Keeps a sender's block mapped, since mapping it anew costs a fault for every page."""

    def __init__(self) -> None:
        self._name = ""
        self._memory: mmap.mmap | None = None

    def open(self, name: str, size: int) -> mmap.mmap:
        """Return a mapping of at least so many bytes of a block."""
        if self._memory is None or name != self._name or len(self._memory) < size:
            self._memory = shared_memory.attach(name, size)
            self._name = name
        return self._memory

    def release(self) -> None:
        """Let go of the mapping."""
        self._memory = None


def message_without_tensors(packed: PackedObject) -> WireMessage:
    """Return the message for an object that holds no tensors. Any thread may call this."""
    return packed.data, "", 0, []


def unpack(
    message: WireMessage,
    device: torch.device,
    rank: object = None,
    lent: bool = False,
    inbox: Inbox | None = None,
    add_cached: Callable[[list[Tensor]], list[Tensor]] | None = None,
) -> Any:
    """Return the value in a message.

    Args:
        device: Where tensors arrive that left from a card. The others arrive on the CPU.
        rank: The first argument of the jobs that stand for known objects.
        lent: Whether the sender has left the block to its receivers. Their CPU tensors then share
            its pages until they are written to. Otherwise all tensors are copies.
        inbox: Keeps the block mapped for the next message.
        add_cached: Given the tensors that were sent, returns them with those that were left out.
    """
    data, block_in_message, size, headers = message
    block: _Block | None
    if isinstance(block_in_message, bytearray):
        block = block_in_message
    elif not (headers and size):
        block = None
    elif lent:
        block = shared_memory.attach(block_in_message, size, private=True)
    else:
        block = (inbox or Inbox()).open(block_in_message, size)

    tensors = []
    for offset, shape, dtype_name, was_on_card in headers:
        view = _view(block, offset, shape, getattr(torch, dtype_name))
        tensors.append(view.to(device if was_on_card else "cpu", copy=not lent))
    if add_cached:
        tensors = add_cached(tensors)
    return unpickle(PackedObject(data, tensors), device, rank)


def _aligned(size: int) -> int:
    """Round a number of bytes up to the alignment."""
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _header(tensor: Tensor, offset: int) -> TensorHeader:
    dtype_name = str(tensor.dtype).removeprefix("torch.")
    return offset, tuple(tensor.shape), dtype_name, not tensor.is_cpu


def _view(block: _Block | None, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return a contiguous tensor on a block's memory. An empty tensor needs no block."""
    count = math.prod(shape)
    if block is None or not count:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(block, dtype=dtype, count=count, offset=offset).view(shape)
