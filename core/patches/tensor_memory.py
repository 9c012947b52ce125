"""Gets at the memory behind a tensor, whatever its class."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ..base.torch_private import make_subclass


def is_composite(tensor: Tensor) -> bool:
    """Return whether it keeps its numbers in other tensors, as a quantised tensor does."""
    return hasattr(type(tensor), "__tensor_flatten__")


def inner_tensors(composite: Any) -> list[Tensor]:
    """Return the tensors that a composite tensor is made of. They may be composite too."""
    names = composite.__tensor_flatten__()[0]
    return [getattr(composite, name) for name in names]


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the ordinary tensors that hold a tensor's numbers, on the same memory."""
    if is_composite(tensor):
        for inner in inner_tensors(tensor):
            yield from plain_tensors(inner)
    else:
        yield make_subclass(Tensor, tensor)


def storages_of(tensor: Tensor) -> set[int]:
    """Return the addresses of the memory that a tensor shares with its views."""
    addresses = {
        part.untyped_storage().data_ptr()
        for part in plain_tensors(tensor)
        if part.layout == torch.strided
    }
    return addresses - {0}  # that of empty and meta tensors


@contextmanager
def raw_bytes(tensor: Tensor) -> Iterator[Any]:
    """Give a plain tensor's bytes as a buffer in RAM, which is valid only within the context.

    Unlike `numpy`, it leaves the tensor's storage as it was.
    """
    in_ram = tensor.contiguous().cpu()
    yield (ctypes.c_char * in_ram.nbytes).from_address(in_ram.data_ptr())


def bytes_of(tensor: Tensor) -> bytes:
    """Return a copy of a plain tensor's bytes."""
    with raw_bytes(tensor) as data:
        return bytes(data)


def from_bytes(data: bytes) -> Tensor:
    """Return a copy of these bytes as a flat tensor of uint8."""
    if not data:  # `frombuffer` refuses an empty buffer
        return torch.empty(0, dtype=torch.uint8)
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
