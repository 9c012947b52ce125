"""Reads all that a mutable object holds, and writes changes back into it in place.

An object whose contents can be read in full and written in place is called *stateful*.
"""

import array
import pickle
import random
import struct
from abc import ABC
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import foreign
from .contents import ATTRIBUTE, GONE, ITEMS, ORDER, Contents, difference, set_or_delete
from .tensor_memory import bytes_of, from_bytes, plain_tensors
from .views import StateView

LARGE_BYTES = 1 << 20
"""The numbers of a larger tensor are not among its contents. A `WriteWatch` must see to those."""

_SEQUENCES = list, set, deque, bytearray, array.array
_GENERATORS = torch.Generator, random.Random, np.random.BitGenerator, np.random.RandomState
_STATEFUL_TYPES = StateView, FunctionType, type, dict, np.ndarray, *_SEQUENCES, *_GENERATORS
_ABC_BOOKKEEPING = frozenset(vars(ABC))
"""What Python itself keeps in an abstract class and its subclasses."""
_POINTER_BYTES = struct.calcsize("P")


def is_stateful(value: object) -> bool:
    """Return whether `read_contents` sees all that it holds."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided
    cls: type = type(value)
    return isinstance(value, _STATEFUL_TYPES) or is_pure_python(cls)


def is_large_tensor(value: object) -> bool:
    """Return whether it is a tensor of more than `LARGE_BYTES`."""
    return isinstance(value, Tensor) and Tensor.numel(value) * value.element_size() > LARGE_BYTES


@lru_cache(4096)
def is_pure_python(cls: type) -> bool:
    """Return whether its instances have no memory for anything but their attributes."""
    pointers = len(_slots_of(cls))
    if cls.__dictoffset__ > 0:
        pointers += 1
    if cls.__weakrefoffset__ > 0:
        pointers += 1
    max_size = object.__basicsize__ + pointers * _POINTER_BYTES
    return not cls.__itemsize__ and cls.__basicsize__ <= max_size


@lru_cache(4096)
def _slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """Return the descriptors of the `__slots__` of a class and its bases, by name."""
    slots = {}
    for base in cls.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, member in vars(base).items():
            if isinstance(member, MemberDescriptorType):
                slots[name] = member
    return slots


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that this code, or any function inside it, names."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += names_in(constant)
    return tuple(dict.fromkeys(names))


# Reading


def read_contents(obj: Any) -> Contents:
    """Return all that a stateful object holds. The objects that it refers to are not copied."""
    if isinstance(obj, StateView):
        return obj.read()
    if isinstance(obj, FunctionType):
        return _read_function(obj)
    if isinstance(obj, type):
        return _read_class(obj)
    attributes = _read_attributes(obj)
    return _read_items(obj) | attributes


def tensor_contents(tensor: Tensor) -> Contents:
    """Return a tensor's dtype, shape and bytes, however large it is, in the form of a change."""
    (plain,) = plain_tensors(tensor)
    return {ITEMS: (plain.dtype, tuple(plain.shape), bytes_of(plain))}


def _read_class(cls: type) -> Contents:
    """Return a class's methods and variables, without what Python keeps in it."""
    return {
        name: member
        for name, member in vars(cls).items()
        if (name[:2] != "__" or isinstance(member, FunctionType)) and name not in _ABC_BOOKKEEPING
    }


def _read_attributes(obj: object) -> Contents:
    contents = {(ATTRIBUTE, name): value for name, value in getattr(obj, "__dict__", {}).items()}
    cls: type = type(obj)
    for name, slot in _slots_of(cls).items():
        with suppress(AttributeError):  # the slot is empty
            contents[ATTRIBUTE, name] = slot.__get__(obj)
    return contents


def _read_items(obj: object) -> Contents:
    """Return what a container, an array or a random generator holds besides its attributes."""
    if isinstance(obj, dict):
        return {**obj, ORDER: tuple(obj)}
    if isinstance(obj, _SEQUENCES):
        return {ITEMS: tuple(obj)}
    if isinstance(obj, Tensor):
        return {} if is_large_tensor(obj) else tensor_contents(obj)
    if isinstance(obj, np.ndarray):
        return {ITEMS: tuple(obj.flat) if obj.dtype == object else obj.tobytes()}
    if isinstance(obj, torch.Generator):
        return {ITEMS: bytes_of(obj.get_state())}
    if isinstance(obj, random.Random):
        return {ITEMS: obj.getstate()}
    if isinstance(obj, np.random.BitGenerator):
        return {ITEMS: pickle.dumps(obj.state)}
    if isinstance(obj, np.random.RandomState):
        return {ITEMS: pickle.dumps(obj.get_state(legacy=False))}
    return {}


def _read_function(function: FunctionType) -> Contents:
    """Return a function's attributes, its closure and, if it is local, the globals that it names.

    An attribute's key is its name. A variable's key is a path: `(index,)` for a cell and `(name,)`
    for a global. If the variable is a local Python module, the names of that module's variables
    continue the path, so `config.scale` is `("config", "scale")`.
    """
    names = names_in(function.__code__) if foreign.is_local(function) else ()
    variables: Contents = {
        (name,): function.__globals__[name] for name in names if name in function.__globals__
    }
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # the cell is empty
            variables[(index,)] = cell.cell_contents

    files = [(path, value) for path, value in variables.items() if foreign.is_local_file(value)]
    for path, file in files:  # the list grows as further files are found
        for name in names:
            if name not in vars(file):
                continue
            value = vars(file)[name]
            variables[(*path, name)] = value
            if foreign.is_local_file(value) and all(value is not seen for _, seen in files):
                files.append(((*path, name), value))

    leaves = {path: value for path, value in variables.items() if not foreign.is_local_file(value)}
    return vars(function) | leaves


# Writing


def write_contents(obj: Any, change: Contents) -> None:
    """Change a stateful object in place, so that all who refer to it see that."""
    if isinstance(obj, StateView):
        obj.write(change)
        return
    for key, value in change.items():
        if isinstance(obj, type | ModuleType):
            _write_member(obj, key, value)
        elif isinstance(obj, FunctionType):
            _write_variable(obj, key, value)
        elif type(key) is tuple and len(key) == 2 and key[0] is ATTRIBUTE:
            _write_attribute(obj, key[1], value)
        elif key is ITEMS:
            _write_items(obj, value)
        elif key is not ORDER:
            set_or_delete(obj, key, value)
    if ORDER in change and tuple(obj) != change[ORDER]:
        for key in change[ORDER]:
            obj[key] = obj.pop(key)


def _write_member(owner: type | ModuleType, name: str, value: object) -> None:
    if value is GONE:
        delattr(owner, name)
    else:
        setattr(owner, name, value)


def _write_attribute(obj: object, name: str, value: object) -> None:
    """Set or delete an attribute without running the object's own `__setattr__`."""
    cls: type = type(obj)
    slot = _slots_of(cls).get(name)
    if slot is None:
        set_or_delete(vars(obj), name, value)
    elif value is GONE:
        slot.__delete__(obj)
    else:
        slot.__set__(obj, value)


def _write_variable(function: FunctionType, key: str | tuple[Any, ...], value: object) -> None:
    """Write one entry of what `_read_function` returns."""
    if isinstance(key, str):
        set_or_delete(vars(function), key, value)
        return

    root, *names = key
    cell = None
    if function.__closure__ and isinstance(root, int):
        cell = function.__closure__[root]

    if names:
        file = cell.cell_contents if cell else function.__globals__[root]
        for name in names[:-1]:
            file = vars(file)[name]
        set_or_delete(vars(file), names[-1], value)
    elif cell:
        cell.cell_contents = None if value is GONE else value
    else:
        set_or_delete(function.__globals__, root, value)


def _write_items(obj: Any, items: Any) -> None:
    """Write what `_read_items` returns under `ITEMS`."""
    if isinstance(obj, set):
        obj.clear()
        obj.update(items)
    elif isinstance(obj, array.array):
        obj[:] = array.array(obj.typecode, items)
    elif isinstance(obj, list | deque | bytearray):
        obj.clear()
        obj.extend(items)
    elif isinstance(obj, Tensor):
        _write_tensor(obj, *items)
    elif isinstance(obj, np.ndarray) and obj.dtype == object:
        for index, item in enumerate(items):
            obj.flat[index] = item
    elif isinstance(obj, np.ndarray):
        obj[...] = np.frombuffer(items, obj.dtype).reshape(obj.shape)
    elif isinstance(obj, torch.Generator):
        obj.set_state(from_bytes(items))
    elif isinstance(obj, random.Random):
        obj.setstate(items)
    elif isinstance(obj, np.random.BitGenerator):
        obj.state = pickle.loads(items)
    else:  # a RandomState of numpy
        obj.set_state(pickle.loads(items))


def _write_tensor(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> None:
    """Give a tensor these numbers. It keeps its memory, and so its views, if they fit."""
    with torch.inference_mode(tensor.is_inference()):
        if data:
            numbers = from_bytes(data).view(dtype).view(shape)
        else:
            numbers = torch.empty(shape, dtype=dtype)
        (plain,) = plain_tensors(tensor)
        if plain.dtype == dtype and plain.shape == shape:
            plain.copy_(numbers)
        else:
            tensor.data = numbers.to(tensor.device)


# Snapshots


class ObjectContents(NamedTuple):
    """A stateful object, and what it held when it was read."""

    obj: Any
    contents: Contents


class ObjectChange(NamedTuple):
    """A stateful object, and how it has changed."""

    obj: Any
    change: Contents


class Snapshot:
    """Remembers what some stateful objects held, to compare with or to go back to."""

    def __init__(self, objects: Iterable[tuple[Any, Contents]]) -> None:
        self.held: Mapping[int, ObjectContents] = {
            id(obj): ObjectContents(obj, contents) for obj, contents in objects
        }
        """The objects and their contents, by each object's id."""

    def changes(self) -> list[ObjectChange]:
        """Return each object that has changed since, with its change."""
        changes = []
        for obj, contents in self.held.values():
            change = difference(contents, read_contents(obj))
            if change:
                changes.append(ObjectChange(obj, change))
        return changes

    def restore(self) -> None:
        """Put back all but the numbers in large tensors."""
        for obj, contents in self.held.values():
            write_contents(obj, difference(read_contents(obj), contents))
