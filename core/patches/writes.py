"""Sees in-place writes to tensors that are too large to compare before every call.

A tensor's version can't tell: one made under inference mode has none, and a write through `.data`
leaves it as it was.
"""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..base.torch_private import (
    function_modes,
    is_default_device_mode,
    set_function_modes,
    tree_leaves,
)
from .tensor_memory import storages_of

_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"
_BITWISE = "and", "or", "xor", "lshift", "rshift"
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _ARITHMETIC + _BITWISE)}
_EXPORTS_TO_NUMPY = {"numpy", "__array__"}
"""They count as writes, since what numpy then does to the memory can't be seen."""
_ONLY_SETS_A_FLAG = {"requires_grad_"}


@cache
def _writes_first_argument(function_name: str) -> bool:
    name = function_name.partition(".")[0]  # an operator's overload follows the dot
    if name in _IN_PLACE_OPERATORS or name in _EXPORTS_TO_NUMPY:
        return True
    return name.endswith("_") and not name.endswith("__") and name not in _ONLY_SETS_A_FLAG


class WriteWatch(TorchFunctionMode):
    """Notes one thread's writes to the memory of the added tensors, between `start` and `stop`."""

    def __init__(self, before_write: Callable[[], None] = lambda: None) -> None:
        """`before_write` may raise, and so prevent the write."""
        super().__init__()
        self._before_write = before_write
        self._watched: set[int] = set()
        self._thread_id: int | None = None
        self.written: set[int] = set()
        """The addresses of the storages that were written to."""

    def add(self, tensor: Tensor) -> set[int]:
        """Watch a tensor and all its views, and return the addresses that `written` names it by."""
        storages = storages_of(tensor)
        self._watched |= storages
        return storages

    def remove(self, storages: set[int]) -> None:
        """Stop watching memory that is about to be freed. Another tensor may get its address."""
        self._watched -= storages
        self.written -= storages

    @property
    def is_active_in_this_thread(self) -> bool:
        """Whether it sees what the calling thread does."""
        return self._thread_id == threading.get_ident()

    def start(self) -> None:
        """Start to watch the calling thread, unless the watch has been started already.

        It goes beneath the function modes that are open, so that those can end before it does.
        """
        if self._thread_id is not None:
            return
        self._thread_id = threading.get_ident()
        modes = function_modes()
        bottom = [mode for mode in modes if is_default_device_mode(mode)]
        others = [mode for mode in modes if not is_default_device_mode(mode)]
        set_function_modes([*bottom, self, *others])

    def stop(self) -> None:
        """Leave this thread's modes. Among another thread's it stays, with nothing to watch."""
        self._thread_id = None
        self._watched = set()
        set_function_modes([mode for mode in function_modes() if mode is not self])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            name = getattr(func, "__name__", "")
            if _writes_first_argument(name) or kwargs.get("inplace"):
                self._note_write(args[0] if args else kwargs)
            elif "out" in kwargs:
                self._note_write(kwargs["out"])
            elif name == "__set__" and func.__self__.__name__ == "data":
                self._note_new_data(*args)
        return func(*args, **kwargs)

    def _note_write(self, targets: object) -> None:
        for target in tree_leaves(targets):
            if not isinstance(target, Tensor):
                continue
            watched_storages = storages_of(target) & self._watched
            if watched_storages:
                self._before_write()
                self.written |= watched_storages

    def _note_new_data(self, tensor: Tensor, data: Tensor) -> None:
        """Handle `tensor.data = data`.

        A module's `to` sets each weight's data to the same tensor, or to a copy on another device.
        Neither is a write.
        """
        is_alike = tensor.shape == data.shape and tensor.dtype == data.dtype
        is_moved = is_alike and tensor.device != data.device
        if is_moved and storages_of(tensor) & self._watched:
            self.remove(storages_of(tensor))
            self.add(data)
            return
        if is_alike and tensor.data_ptr() == data.data_ptr() and tensor.stride() == data.stride():
            return
        self._note_write(tensor)
