"""Pickles jobs and results with cloudpickle, and sets their tensors aside for wire.py to carry.

A job may hold other packs' patches, so this also handles much that cloudpickle can't or gets wrong.
"""

import importlib
import io
import marshal
import pickle
import sys
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor
from torch.nn import Parameter

from ..base.errors import CannotSend
from ..base.quantization import is_paged
from ..base.torch_private import make_subclass
from ..models.block_hooks import MethodWrapper, unwrap
from ..patches.foreign import defining_module, is_importable, is_local, recompile_recipe
from .messages import PACKAGE

MAX_PICKLE_BYTES = 64 << 20

_LOCK_FACTORIES = {type(factory()): factory for factory in (threading.Lock, threading.RLock)}
_CACHED_FUNCTION_TYPE = type(cache(len))
_CHANNELS_LAST_BY_NDIM = {4: "channels_last", 5: "channels_last_3d"}
_RECEIVERS_DEVICE = "device"
"""The persistent id of any GPU, which unpickles as the receiver's own device."""

KnownObjects = Mapping[int, Any]
"""The objects that the receiver has its own of, and that are therefore not pickled.

It maps the `id` of each to a job that returns the receiver's counterpart, or to a `Refusal`. If it
has a method `stand_for`, that may return such a job for an object of a refused type.
"""
_Reduced = tuple[Any, ...]
"""What `__reduce__` returns: a function that rebuilds an object, its arguments, and so on."""


class Refusal(str):
    """In place of a job in `KnownObjects`, the reason why that object must not be sent."""


@dataclass(frozen=True)
class PackedObject:
    """A pickle, and the tensors that it refers to by their indices."""

    data: bytes
    tensors: list[Tensor]


def pack(
    value: Any, refused: tuple[type, ...] = (), known: KnownObjects | None = None
) -> PackedObject:
    """Pickle a value without copying any tensor.

    Raises `CannotSend` if it can't be pickled, or holds an instance of one of the `refused` types.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, refused, {} if known is None else known)
    try:
        pickler.dump(value)
    except Exception as error:
        raise CannotSend(str(error)) from error
    finally:
        for module in pickler.modules_by_value:
            cloudpickle.unregister_pickle_by_value(module)
    size = file.tell()
    if size > MAX_PICKLE_BYTES:
        raise CannotSend(
            f"it pickles to {size >> 20} MB, and the limit is {MAX_PICKLE_BYTES >> 20} MB"
        )
    return PackedObject(file.getvalue(), pickler.tensors)


def unpickle(packed: PackedObject, device: torch.device, receiver: object) -> Any:
    """Rebuild a packed value. `receiver` is the first argument of the jobs for known objects."""
    try:
        return _Unpickler(packed, device, receiver).load()
    except Exception as error:
        raise CannotSend(
            f"a rank could not rebuild what it was sent ({type(error).__name__}: {error})"
        ) from error


class _Unpickler(pickle.Unpickler):
    """Resolves the persistent ids of `_Pickler`."""

    def __init__(self, packed: PackedObject, device: torch.device, receiver: object) -> None:
        super().__init__(io.BytesIO(packed.data))
        self._tensors = packed.tensors
        self._device = device
        self._receiver = receiver

    def persistent_load(self, persistent_id: Any) -> Any:
        if isinstance(persistent_id, tuple):
            function, *args = persistent_id
            return function(self._receiver, *args)
        if persistent_id == _RECEIVERS_DEVICE:
            return self._device
        return self._tensors[persistent_id]


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The pickler behind `pack`."""

    def __init__(self, file: io.BytesIO, refused: tuple[type, ...], known: KnownObjects) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []
        self.modules_by_value: list[ModuleType] = []
        """The modules that this has registered with cloudpickle, which `pack` must undo."""
        self._refused = refused
        self._known = known
        self._stand_for = getattr(known, "stand_for", None)
        self._tensor_indices: dict[int, int] = {}
        self._cells: dict[int, tuple[CellType, CellType]] = {}
        """By a closure cell's id: its empty substitute, and the cell, which keeps the id taken."""

    def persistent_id(self, value: Any) -> Any:
        """Return a job for a known object, an index for a tensor, a name for a GPU, or None."""
        job = self._known.get(id(value))
        if job is not None:
            if isinstance(job, Refusal):
                raise CannotSend(job)
            return job
        if self._stand_for and isinstance(value, self._refused):
            return self._stand_for(value)
        if type(value) is Tensor:
            if id(value) not in self._tensor_indices:
                self._tensor_indices[id(value)] = len(self.tensors)
                self.tensors.append(value)
            return self._tensor_indices[id(value)]
        if type(value) is torch.device and value.type != "cpu":
            return _RECEIVERS_DEVICE
        return None

    def reducer_override(self, value: Any) -> Any:
        """Return how to rebuild a value, or `NotImplemented` to leave that to pickle."""
        self._check_can_send(value)
        reduced = _reduce_special_type(value)
        if reduced is not None:
            return reduced

        value_type = type(value)
        if isinstance(value, ModuleType):
            self._pickle_by_value_if_needed(str(value.__name__))
        elif isinstance(value, type | FunctionType):
            self._pickle_by_value_if_needed(str(value.__module__))
        elif hasattr(value_type, "__getattr__") and not hasattr(value_type, "__setstate__"):
            reduced = _reduce_with_state_setter(value)
            if reduced is not None:
                return reduced

        if value_type is FunctionType:
            return self._reduce_function(value)
        return super().reducer_override(value)

    def _check_can_send(self, value: Any) -> None:
        if isinstance(value, self._refused):
            raise CannotSend(f"it holds a {type(value).__name__}")
        if is_paged(value):
            raise CannotSend("it holds layers of another model, whose memory ComfyUI manages")
        if type(value) is _CACHED_FUNCTION_TYPE and not is_importable(value):
            # What the cache holds can't be read, and may be a patch's state.
            raise CannotSend(
                f"it uses {value.__name__}, whose functools cache belongs to one process"
            )

    def _reduce_function(self, function: FunctionType) -> Any:
        """Return how to rebuild a function by value, or `NotImplemented` if it goes by its name."""
        reduced = super().reducer_override(function)
        if reduced is NotImplemented:
            has_borrowed_name = (
                is_local(function) and defining_module(function) != function.__module__
            )
            if not has_borrowed_name:
                return NotImplemented
            # It has taken the name of the function that it replaces, which a rank would find.
            reduced = self._dynamic_function_reduce(function)
        return self._with_shared_cells(function, reduced)

    def _with_shared_cells(self, function: FunctionType, reduced: _Reduced) -> _Reduced:
        """Keep closures' shared variables shared. cloudpickle gives each a cell of its own."""
        substitutes = []
        for cell in function.__closure__ or ():
            substitute, _ = self._cells.setdefault(id(cell), (CellType(), cell))
            substitutes.append(substitute)
        make_function, (*args, closure), *rest = reduced
        if closure:
            closure = tuple(substitutes)
        return make_function, (*args, closure), *rest

    def _pickle_by_value_if_needed(self, module_name: str) -> None:
        """Have a module's code pickled by value if a rank can't import it.

        That is so for a module that is named after its path, as ComfyUI's node files are.
        """
        root = _root_module_name(module_name)
        if root == PACKAGE or not ("/" in root or "\\" in root):
            return
        if root not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[root])
            self.modules_by_value.append(sys.modules[root])


def _root_module_name(module_name: str) -> str:
    """Return the shortest dotted prefix that is a loaded module, or "". A path may hold dots."""
    parts = module_name.split(".")
    for length in range(1, len(parts) + 1):
        prefix = ".".join(parts[:length])
        if prefix in sys.modules:
            return prefix
    return ""


def _reduce_special_type(value: Any) -> _Reduced | None:
    """Return how to rebuild a value that cloudpickle can't handle, or None for any other."""
    value_type = type(value)
    if value_type is MethodWrapper:  # a patch has taken our hook for the forward that it wraps
        return _identity, (unwrap(value),)
    if value_type in _LOCK_FACTORIES:  # a new lock will do, since a rank has one thread
        return _LOCK_FACTORIES[value_type], ()
    if value_type is weakref.ref:
        # What it refers to dies on arrival, unless something else holds it there.
        referent = value()
        if referent is None:
            return _dead_reference, ()
        return weakref.ref, (referent,)
    if value_type is CodeType:  # cloudpickle forgets its file, which Triton and tracebacks read
        return marshal.loads, (marshal.dumps(value),)
    if compile_again := recompile_recipe(value):
        return compile_again
    if isinstance(value, Tensor):
        return _reduce_tensor_subclass(value)
    if _is_imported_module_subclass(value):
        # cloudpickle does not recognise these as modules. `torch.ops` is one.
        return importlib.import_module, (value.__name__,)
    return None


def _is_imported_module_subclass(value: Any) -> bool:
    if not isinstance(value, ModuleType) or type(value) is ModuleType:
        return False
    return sys.modules.get(value.__name__) is value


def _reduce_tensor_subclass(tensor: Tensor) -> _Reduced:
    """Express a subclass by plain tensors, so that its data travels like any tensor's."""
    subclass: Any = type(tensor)
    if hasattr(subclass, "__tensor_flatten__"):  # a wrapper around plain tensors, as when quantised
        names, context = subclass.__tensor_flatten__(tensor)
        inner = {name: getattr(tensor, name) for name in names}
        is_parameter = isinstance(tensor, Parameter)
        args = (subclass, inner, context, tensor.shape, tensor.stride(), is_parameter)
        return _rebuild_wrapper_tensor, args
    plain = make_subclass(Tensor, tensor)
    return _rebuild_tensor_subclass, (subclass, plain, vars(tensor), _memory_format_name(plain))


def _memory_format_name(tensor: Tensor) -> str:
    """Return the name of a tensor's memory format, which is lost on the wire."""
    name = _CHANNELS_LAST_BY_NDIM.get(tensor.ndim)
    if name is None or tensor.is_contiguous():
        return "contiguous_format"
    if tensor.is_contiguous(memory_format=getattr(torch, name)):
        return name
    return "contiguous_format"


def _reduce_with_state_setter(value: Any) -> _Reduced | None:
    """Return how to rebuild an object without looking up its `__setstate__`, if that is possible.

    ComfyUI's model configs answer None to any name, which unpickling would take for that method.
    """
    reduced = value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
    if not isinstance(reduced, tuple) or len(reduced) != 5:
        return None
    function, args, state, list_items, dict_items = reduced
    if not isinstance(state, dict):
        return None
    return function, args, state, list_items, dict_items, _set_attributes


# The receiver calls the functions below while it unpickles.


def _identity(value: Any) -> Any:
    return value


def _dead_reference() -> weakref.ref[set[Any]]:
    return weakref.ref(set())


def _set_attributes(instance: Any, attributes: dict[str, Any]) -> None:
    vars(instance).update(attributes)


def _rebuild_tensor_subclass(
    subclass: type[Tensor], plain: Tensor, attributes: dict[str, Any], memory_format: str
) -> Tensor:
    plain = plain.contiguous(memory_format=getattr(torch, memory_format))
    tensor = make_subclass(subclass, plain)
    vars(tensor).update(attributes)
    return tensor


def _rebuild_wrapper_tensor(
    subclass: Any,
    inner: dict[str, Tensor],
    context: Any,
    shape: torch.Size,
    stride: tuple[int, ...],
    is_parameter: bool,
) -> Tensor:
    tensor: Tensor = subclass.__tensor_unflatten__(inner, context, shape, stride)
    return Parameter(tensor, requires_grad=False) if is_parameter else tensor
