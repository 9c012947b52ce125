"""Turns jobs and results into letters: tensors go by shared memory, and the rest by cloudpickle."""

import importlib
import io
import marshal
import math
import mmap
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.nn import Parameter

from ..base.errors import CannotSend
from ..comm import shared_memory
from ..models.block_hooks import Wrapper, beneath
from ..patches.foreign import home, is_importable, is_local, is_paged, rewrapped

PACKAGE = __name__.removesuffix(".core.workers.wire")
MAX_PICKLE_BYTES = 64 * 2**20
_ALIGNMENT = 64
_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}
_CACHED = type(cache(len))

Letter = tuple[bytes, str | bytearray, int, list[tuple[int, tuple[int, ...], str, bool]]]
"""The pickle, the shared block's name and size, and each tensor's offset, shape, dtype and whether it was on a card.

Between machines the block itself stands in place of its name. A letter holds only built-in types, because a rank reads
its pipe before it imports torch.
"""
Known = Mapping[int, Any]
"""For the id of each object that a rank has its own of, a job that returns it there.

If it has a method `stand_for`, that may give such a job for an object of a refused type.
"""


class Refusal(str):
    """In place of a job in `Known`, the reason why that object must not be sent."""


@dataclass(frozen=True)
class Parcel:
    data: bytes
    tensors: list[Tensor]


def _dead() -> Any:
    return weakref.ref(set[Any]())


def _retyped(kind: Any, plain: Tensor, attributes: dict[str, Any], memory_format: Any) -> Any:
    tensor = Tensor._make_subclass(
        kind, plain.contiguous(memory_format=getattr(torch, memory_format))
    )
    vars(tensor).update(attributes)
    return tensor


def _memory_format(weight: Tensor) -> str:
    """Return the name of its format. A letter holds every tensor contiguously."""
    name = {4: "channels_last", 5: "channels_last_3d"}.get(weight.ndim)
    if (
        name
        and not weight.is_contiguous()
        and weight.is_contiguous(memory_format=getattr(torch, name))
    ):
        return name
    return "contiguous_format"


def _rewrapped(
    kind: Any, inner: dict[str, Tensor], context: Any, shape: Any, stride: Any, parameter: bool
) -> Any:
    tensor = kind.__tensor_unflatten__(inner, context, shape, stride)
    return Parameter(tensor, requires_grad=False) if parameter else tensor


def _itself(value: Any) -> Any:
    return value


def _fill(instance: Any, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, refused: tuple[type, ...], known: Known) -> None:
        super().__init__(file)
        self.tensors: dict[int, tuple[int, Tensor]] = {}
        self.by_value: list[ModuleType] = []
        self._refused, self._known, self._stand_for = (
            refused,
            known,
            getattr(known, "stand_for", None),
        )
        self._cells: dict[int, tuple[CellType, CellType]] = {}

    def persistent_id(self, value: Any) -> Any:
        if (job := self._known.get(id(value))) is not None:
            if isinstance(job, Refusal):
                raise CannotSend(job)
            return job
        if self._stand_for and isinstance(value, self._refused):
            return self._stand_for(value)
        if type(value) is Tensor:
            return self.tensors.setdefault(id(value), (len(self.tensors), value))[0]
        return "device" if type(value) is torch.device and value.type != "cpu" else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._refused):
            raise CannotSend(f"it holds a {type(value).__name__}")
        if is_paged(value):
            raise CannotSend("it holds layers of another model, whose memory ComfyUI manages")
        kind = type(value)
        if kind is Wrapper:  # a patch has taken it for the forward that it wraps
            return _itself, (beneath(value),)
        if kind in _LOCKS:  # a rank has one thread
            return _LOCKS[kind], ()
        if kind is _CACHED and not is_importable(
            value
        ):  # what it holds can't be read, and may be a patch's state
            raise CannotSend(
                f"it uses {value.__name__}, whose functools cache belongs to one process"
            )
        if (
            kind is weakref.ref
        ):  # what it refers to dies on arrival, unless something else holds it there
            return (weakref.ref, (referent,)) if (referent := value()) is not None else (_dead, ())
        if kind is CodeType:  # cloudpickle forgets its file, which Triton and tracebacks read
            return marshal.loads, (marshal.dumps(value),)
        if remake := rewrapped(value):
            return remake
        if isinstance(value, Tensor) and hasattr(
            kind, "__tensor_flatten__"
        ):  # quantised, around plain tensors
            names, context = kind.__tensor_flatten__(value)
            inner = {name: getattr(value, name) for name in names}
            return _rewrapped, (
                kind,
                inner,
                context,
                value.shape,
                value.stride(),
                isinstance(value, Parameter),
            )
        if isinstance(value, Tensor):
            plain = Tensor._make_subclass(Tensor, value)
            return _retyped, (kind, plain, vars(value), _memory_format(plain))
        if (
            isinstance(value, ModuleType)
            and kind is not ModuleType
            and sys.modules.get(value.__name__) is value
        ):
            return importlib.import_module, (
                value.__name__,
            )  # as torch.ops, which cloudpickle does not know for one
        if isinstance(value, type | FunctionType | ModuleType):
            self._by_value_if_foreign(
                str(value.__name__ if isinstance(value, ModuleType) else value.__module__)
            )
        elif hasattr(kind, "__getattr__") and not hasattr(kind, "__setstate__"):
            # ComfyUI's model configs answer None to any name, which unpickling would take for `__setstate__`.
            made = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            if isinstance(made, tuple) and len(made) == 5 and isinstance(made[2], dict):
                return *made, _fill
        reduced = super().reducer_override(value)
        if (
            kind is FunctionType
            and reduced is NotImplemented
            and is_local(value)
            and home(value) != value.__module__
        ):
            reduced = self._dynamic_function_reduce(
                value
            )  # it has taken the name of the function that it replaces
        return (
            self._sharing_cells(value, reduced)
            if kind is FunctionType and reduced is not NotImplemented
            else reduced
        )

    def _sharing_cells(self, function: FunctionType, reduced: Any) -> Any:
        """Closures that share a variable go on sharing it. cloudpickle gives each a cell of its own."""
        cells = tuple(
            self._cells.setdefault(id(cell), (CellType(), cell))[0]
            for cell in function.__closure__ or ()
        )
        make, (*args, closure), *rest = reduced
        return make, (*args, closure and cells), *rest

    def _by_value_if_foreign(self, module: str) -> None:
        """A module named after its path, as node files are, can't be imported on a rank. The path may hold dots."""
        top = next(
            (name for name in accumulate(module.split("."), "{}.{}".format) if name in sys.modules),
            "",
        )
        if (
            top != PACKAGE
            and ("/" in top or "\\" in top)
            and top not in cloudpickle.list_registry_pickle_by_value()
        ):
            cloudpickle.register_pickle_by_value(sys.modules[top])
            self.by_value.append(sys.modules[top])


class _Unpacker(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Tensor], device: torch.device, rank: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors, self._device, self._rank = tensors, device, rank

    def persistent_load(self, name: Any) -> Any:
        if isinstance(name, tuple):
            return name[0](self._rank, *name[1:])
        return self._device if name == "device" else self._tensors[name]


def pack(value: Any, refused: tuple[type, ...] = (), known: Known | None = None) -> Parcel:
    """Copies no tensor. Raises `CannotSend` if `value` can't be pickled or holds one of the `refused` types."""
    file = io.BytesIO()
    packer = _Packer(file, refused, {} if known is None else known)
    try:
        packer.dump(value)
    except Exception as error:
        raise CannotSend(str(error)) from error
    finally:
        for module in packer.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    if file.tell() > MAX_PICKLE_BYTES:
        raise CannotSend(
            f"it pickles to {file.tell() >> 20} MB, and the limit is {MAX_PICKLE_BYTES >> 20} MB"
        )
    return Parcel(file.getvalue(), [tensor for _, tensor in packer.tensors.values()])


def _view(
    memory: mmap.mmap | bytearray | None, offset: int, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    if memory is None or not math.prod(shape):
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(memory, dtype=dtype, count=math.prod(shape), offset=offset).view(shape)


class Outbox:
    """One reused block of shared memory. Posting overwrites the letters posted before.

    With no folders, it is for another machine.
    """

    def __init__(self, folders: Sequence[str]) -> None:
        self._folders, self._name = folders, ""
        self._memory: mmap.mmap | None = None

    def post(
        self, parcels: Sequence[Parcel], poll: Callable[[], None] | None = None
    ) -> list[Letter]:
        tensors = {id(tensor): tensor for parcel in parcels for tensor in parcel.tensors}
        offsets, size = {}, 0
        for key, tensor in tensors.items():
            offsets[key] = size
            size += -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        own = None if self._folders else bytearray(size)
        if own is None and size > len(self._memory or b""):
            self.release()
            self._name, self._memory = shared_memory.create(self._folders, size)
        for key, tensor in tensors.items():
            _view(own or self._memory, offsets[key], tensor.shape, tensor.dtype).copy_(
                tensor.detach()
            )
            if poll:
                poll()

        def places(parcel: Parcel) -> list[tuple[int, tuple[int, ...], str, bool]]:
            return [
                (offsets[id(t)], tuple(t.shape), str(t.dtype)[6:], not t.is_cpu)
                for t in parcel.tensors
            ]

        return [(parcel.data, own or self._name, size, places(parcel)) for parcel in parcels]

    def release(self) -> None:
        if self._memory is not None:
            shared_memory.remove(self._name)
            self._memory = None


class Inbox:
    """Keeps the sender's block mapped, since mapping it anew costs a fault for every page."""

    def __init__(self) -> None:
        self._name = ""
        self._memory: mmap.mmap | None = None

    def open(self, name: str, size: int) -> mmap.mmap:
        if self._memory is None or name != self._name or len(self._memory) < size:
            self._name, self._memory = name, shared_memory.attach(name, size)
        return self._memory

    def release(self) -> None:
        self._memory = None


def unpack(
    letter: Letter, device: torch.device, rank: Any = None, lent: bool = False, inbox: Inbox | None = None,
    complete: Callable[[list[Tensor]], list[Tensor]] | None = None,
) -> Any:  # fmt: skip
    """Tensors that left from a card arrive on `device`, and the others on the CPU.

    They are copies, unless the block is `lent`: then all who unpack it share its pages until they write to them.
    `complete` adds those that were left out.
    """
    data, name, size, places = letter
    attach = partial(shared_memory.attach, private=True) if lent else (inbox or Inbox()).open
    memory = (
        name if isinstance(name, bytearray) else attach(name, size) if places and size else None
    )
    tensors = [
        _view(memory, offset, shape, getattr(torch, dtype)).to(
            device if on_card else "cpu", copy=not lent
        )
        for offset, shape, dtype, on_card in places
    ]
    return opened(Parcel(data, complete(tensors) if complete else tensors), device, rank)


def opened(parcel: Parcel, device: torch.device, rank: Any) -> Any:
    """`rank` is the first argument of the jobs that stand for known objects."""
    try:
        return _Unpacker(parcel.data, parcel.tensors, device, rank).load()
    except Exception as error:
        raise CannotSend(
            f"a rank could not rebuild what it was sent ({type(error).__name__}: {error})"
        ) from error
