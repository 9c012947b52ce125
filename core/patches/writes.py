"""Sees in-place writes to tensors that are too large to compare before every call.

A tensor's version can't tell: one made under inference mode has none, and a write through `.data` leaves it as it was.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, overrides
from torch.utils._device import DeviceContext

from ..base.torch_private import tree_leaves

_ALSO_WRITING = {
    "__setitem__",
    "numpy",
    "__array__",
}  # what numpy then does to the memory can't be seen
_OPERATORS = (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
_ALSO_WRITING |= {f"__i{operator}__" for operator in _OPERATORS}
_ONLY_MARKING = {"requires_grad_"}


def plain_tensors(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the ordinary tensors that hold its numbers. A quantised tensor has several."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield from plain_tensors(getattr(tensor, name))
    else:
        yield Tensor._make_subclass(Tensor, tensor)


def storages_of(tensor: Tensor) -> set[int]:
    """Return the addresses of the memory that it shares with its views."""
    parts = (part for part in plain_tensors(tensor) if part.layout == torch.strided)
    return {part.untyped_storage().data_ptr() for part in parts} - {0}


@contextmanager
def raw_bytes(tensor: Tensor) -> Iterator[Any]:
    """Give a plain tensor's bytes as a buffer in RAM. Unlike `numpy`, it leaves the tensor's storage as it was."""
    in_ram = tensor.contiguous().cpu()
    yield (ctypes.c_char * in_ram.nbytes).from_address(in_ram.data_ptr())


@cache
def _writes(function_name: str) -> bool:
    name = function_name.partition(".")[0]  # an operator's overload follows the dot
    is_in_place = name.endswith("_") and not name.endswith("__") and name not in _ONLY_MARKING
    return is_in_place or name in _ALSO_WRITING


class WriteWatch(overrides.TorchFunctionMode):
    """Between `start` and `stop`, it notes the writes of one thread to the memory of the tensors that were added."""

    def __init__(self, before_write: Callable[[], None] = lambda: None) -> None:
        """`before_write` may raise, and so prevent the write."""
        super().__init__()
        self._before_write = before_write
        self._watched: set[int] = set()
        self._thread: int | None = None
        self.written: set[int] = set()
        """The addresses of the storages that were written to."""

    def add(self, tensor: Tensor) -> set[int]:
        """Watch a tensor and all its views. Return the addresses by which `written` will name it."""
        storages = storages_of(tensor)
        self._watched |= storages
        return storages

    def remove(self, storages: set[int]) -> None:
        """Stop watching memory that is about to be freed, since another tensor may get its address."""
        self._watched -= storages
        self.written -= storages

    @property
    def is_on_here(self) -> bool:
        """Whether it sees what the calling thread does."""
        return self._thread == threading.get_ident()

    def start(self) -> None:
        """Go beneath the modes that are open, so that they can end before this one does."""
        if self._thread is None:
            self._thread = threading.get_ident()
            modes = overrides._get_current_function_mode_stack()
            default_device = [
                mode for mode in modes if isinstance(mode, DeviceContext)
            ]  # it insists on the bottom
            _set_modes(
                [*default_device, self, *(mode for mode in modes if mode not in default_device)]
            )

    def stop(self) -> None:
        """Leave this thread's modes. In another thread's it stays, with nothing to watch."""
        self._thread = None
        self._watched = set()
        _set_modes(
            [mode for mode in overrides._get_current_function_mode_stack() if mode is not self]
        )

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            name = getattr(func, "__name__", "")
            if _writes(name) or kwargs.get("inplace"):
                self._note(args[0] if args else kwargs)
            elif "out" in kwargs:
                self._note(kwargs["out"])
            elif name == "__set__" and func.__self__.__name__ == "data":
                self._note_new_data(*args)
        return func(*args, **kwargs)

    def _note(self, targets: Any) -> None:
        for tensor in tree_leaves(targets):
            if isinstance(tensor, Tensor) and (hit := storages_of(tensor) & self._watched):
                self._before_write()
                self.written |= hit

    def _note_new_data(self, tensor: Tensor, data: Tensor) -> None:
        """A module's `to` sets each weight's data, to the same tensor or to a copy on another device."""
        is_alike = (tensor.shape, tensor.dtype) == (data.shape, data.dtype)
        is_moved = is_alike and tensor.device != data.device
        if is_moved and storages_of(tensor) & self._watched:
            self.remove(storages_of(tensor))
            self.add(data)
        elif not (
            is_alike and tensor.data_ptr() == data.data_ptr() and tensor.stride() == data.stride()
        ):
            self._note(tensor)


def _set_modes(modes: list[Any]) -> None:
    """torch only pushes and pops modes, and has no public way to look at them."""
    for _ in overrides._get_current_function_mode_stack():
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)
