"""Turns jobs and results into letters: tensors go by shared memory, and the rest by cloudpickle."""

import io
import math
import mmap
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from . import shared

PACKAGE = __name__.removesuffix(".core.workers.wire")
MAX_PICKLE_BYTES = 64 * 2**20
_ALIGNMENT = 64

Letter = tuple[bytes, str, int, list[tuple[int, tuple[int, ...], str, bool]]]
"""The pickle, the shared block's name and size, and each tensor's offset, shape, dtype and whether it was on a card.

It holds only built-in types, because a rank reads its pipe before it imports torch.
"""


class CannotSend(ValueError):
    pass


@dataclass(frozen=True)
class Parcel:
    data: bytes
    tensors: list[Tensor]


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, refused: tuple[type, ...]) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.by_value: list[ModuleType] = []
        self._refused = refused

    def persistent_id(self, value: Any) -> int | None:
        if type(value) in (Tensor, torch.nn.Parameter):
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._refused):
            raise CannotSend(f"it holds a {type(value).__name__}")
        if isinstance(value, type | FunctionType | ModuleType):
            # A module named after its path, as node files are, can't be imported on a rank.
            top = str(value.__name__ if isinstance(value, ModuleType) else value.__module__).partition(".")[0]
            foreign = top != PACKAGE and ("/" in top or "\\" in top) and top in sys.modules
            if foreign and top not in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[top])
                self.by_value.append(sys.modules[top])
        return super().reducer_override(value)


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, index: int) -> Tensor:
        return self._tensors[index]


def pack(value: Any, refused: tuple[type, ...] = ()) -> Parcel:
    """Copies no tensor. Raises `CannotSend` if `value` can't be pickled or holds one of the `refused` types."""
    file = io.BytesIO()
    packer = _Packer(file, refused)
    try:
        packer.dump(value)
    except Exception as error:
        raise CannotSend(str(error)) from error
    finally:
        for module in packer.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    if file.tell() > MAX_PICKLE_BYTES:
        raise CannotSend(f"it pickles to {file.tell() >> 20} MB, and the limit is {MAX_PICKLE_BYTES >> 20} MB")
    return Parcel(file.getvalue(), [tensor for _, tensor in packer.tensors.values()])


def _view(memory: mmap.mmap | None, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if memory is None or not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)


class Outbox:
    """One reused block of shared memory. Posting overwrites the letters posted before."""

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders, self._name = folders, ""
        self._memory: mmap.mmap | None = None

    def post(self, parcels: Sequence[Parcel]) -> list[Letter]:
        tensors = {id(tensor): tensor for parcel in parcels for tensor in parcel.tensors}
        offsets, size = {}, 0
        for key, tensor in tensors.items():
            offsets[key] = size
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        if size > len(self._memory or b""):
            self.release()
            self._name, self._memory = shared.create(self._folders, size)
        for key, tensor in tensors.items():
            _view(self._memory, offsets[key], tensor.shape, tensor.dtype).copy_(tensor.detach())

        def places(parcel: Parcel) -> list[tuple[int, tuple[int, ...], str, bool]]:
            return [(offsets[id(t)], tuple(t.shape), str(t.dtype)[6:], not t.is_cpu) for t in parcel.tensors]

        return [(parcel.data, self._name, size, places(parcel)) for parcel in parcels]

    def release(self) -> None:
        if self._memory is not None:
            shared.remove(self._name)
            self._memory = None


def unpack(letter: Letter, device: torch.device) -> Any:
    """Tensors that left from a card arrive on `device`, and the others on the CPU. All are copies."""
    data, name, size, places = letter
    memory = shared.attach(name, size) if places and size else None
    tensors = [
        _view(memory, offset, shape, getattr(torch, dtype)).to(device if on_card else "cpu", copy=True)
        for offset, shape, dtype, on_card in places
    ]
    try:
        return _Unpacker(data, tensors).load()
    except Exception as error:
        raise CannotSend(f"a rank could not rebuild what it was sent ({type(error).__name__}: {error})") from error
