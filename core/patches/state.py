"""The mutable objects that a patch can reach: what they hold, what has changed, and how to change them alike.

Every object is one of four things. A *value* never changes. A *wrapper*, such as a tuple or a bound method, only refers
to other objects. A *thing* has contents that can be read in full and written in place. Anything else is *opaque*.
"""

import array
import logging
import pickle
import random
import struct
import sys
import threading
import types
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cache, cached_property, lru_cache, partial
from itertools import filterfalse
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import foreign
from .writes import plain_tensors, raw_bytes

Contents = dict[Any, Any]
SCALARS = bool, int, float, str, bytes, torch.dtype, type(None)
LARGE_BYTES = 1 << 20
"""The numbers of a larger tensor are not among its contents. A `WriteWatch` must see to those."""
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_SEQUENCES = list, set, deque, bytearray, array.array
_GENERATORS = torch.Generator, random.Random, np.random.BitGenerator, np.random.RandomState
_VALUES = (
    *(type, ModuleType, Enum, CodeType, slice, logging.Logger, weakref.ref, np.ufunc, type(np.sum)),
    *(
        torch.layout,
        torch.memory_format,
        torch.finfo,
        torch._ops.OpOverload,
        torch._ops.OpOverloadPacket,
    ),
    *(
        types.MemberDescriptorType,
        types.GetSetDescriptorType,
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
    ),
    *(type(threading.Lock()), type(threading.RLock()), type(cache(len))),
)
_POINTER_BYTES = struct.calcsize("P")


class Marker(Enum):
    GONE = 0
    """In a change, the value of what was deleted."""
    ITEMS = 1
    """The key of a sequence's items, of a generator's state, and of an array's numbers."""
    ORDER = 2
    """The key of the order of a dict's keys."""
    ATTRIBUTE = 3
    """With a name, the key of an attribute."""


GONE, ITEMS, ORDER, ATTRIBUTE = Marker


class View(ABC):
    """Some of the state of something that each process has its own of."""

    @abstractmethod
    def read(self) -> Contents: ...

    @abstractmethod
    def write(self, change: Contents) -> None: ...


class Attributes(View):
    """Of one of the model's modules, without its weights. A hook's key is its dict's name and its number."""

    def __init__(
        self, module: nn.Module, skipped: Callable[[str], bool] = lambda name: False
    ) -> None:
        self.module = module
        self._skipped = skipped

    def read(self) -> Contents:
        own = vars(self.module)
        found: Contents = {}
        for name in sorted(filterfalse(self._skipped, own.keys() - _TORCHS_OWN)):
            if not isinstance(getattr(type(self.module), name, None), FunctionType):
                found[name] = own[name]
            elif method := foreign.replaced(self.module, name):
                found[name] = method
        for hooks in foreign.HOOKS:
            for number, hook in own[hooks].items():
                if not foreign.is_ours(hook):
                    found[hooks, number] = hook, number in own[f"{hooks}_with_kwargs"]
        return found

    def write(self, change: Contents) -> None:
        own = vars(self.module)
        for key, value in change.items():
            if isinstance(key, str):
                _put(own, key, value)
            else:
                _put(own[key[0]], key[1], value if value is GONE else value[0])
                _put(
                    own[f"{key[0]}_with_kwargs"],
                    key[1],
                    True if value is not GONE and value[1] else GONE,
                )


class Fields(View):
    """Some of an object's attributes."""

    def __init__(self, owner: Any, skipped: Container[str]) -> None:
        self._fields = vars(owner)
        self._skipped = skipped

    def read(self) -> Contents:
        return {name: value for name, value in self._fields.items() if name not in self._skipped}

    def write(self, change: Contents) -> None:
        for name, value in change.items():
            _put(self._fields, name, value)


def _put(owner: Any, key: Any, value: Any) -> None:
    if value is not GONE:
        owner[key] = value
    elif key in owner:
        del owner[key]


def bytes_of(tensor: Tensor) -> bytes:
    with raw_bytes(tensor) as data:
        return bytes(data)


def from_bytes(data: bytes) -> Tensor:
    return (
        torch.frombuffer(bytearray(data), dtype=torch.uint8)
        if data
        else torch.empty(0, dtype=torch.uint8)
    )


def is_large(thing: Any) -> bool:
    return isinstance(thing, Tensor) and Tensor.numel(thing) * thing.element_size() > LARGE_BYTES


def numbers_of(tensor: Tensor) -> Contents:
    """Return a tensor's dtype, shape and bytes, however large it is, as a change that `write` takes."""
    (plain,) = plain_tensors(tensor)
    return {ITEMS: (plain.dtype, tuple(plain.shape), bytes_of(plain))}


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that this code names, with those of the functions inside it."""
    inner = (
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in names_in(constant)
    )
    return tuple(dict.fromkeys([*code.co_names, *inner]))


@lru_cache(4096)
def _slots(kind: type) -> dict[str, Any]:
    """Return the descriptors of its `__slots__`, by name."""
    members = (
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).items()
    )
    return {
        name: member for name, member in members if isinstance(member, types.MemberDescriptorType)
    }


@lru_cache(4096)
def _is_written_in_python(kind: type) -> bool:
    """Return whether its instances have no room for anything but their attributes."""
    pointers = len(_slots(kind)) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    return (
        not kind.__itemsize__
        and kind.__basicsize__ <= object.__basicsize__ + pointers * _POINTER_BYTES
    )


def read(thing: Any) -> Contents:
    """Return all that a thing holds."""
    if isinstance(thing, View):
        return thing.read()
    if isinstance(thing, FunctionType):
        return _read_function(thing)
    if isinstance(thing, type):
        own = vars(thing).items()
        members = {
            name: member
            for name, member in own
            if name[:2] != "__" or isinstance(member, FunctionType)
        }
        return {name: member for name, member in members.items() if name != "_abc_impl"}
    found = {(ATTRIBUTE, name): value for name, value in getattr(thing, "__dict__", {}).items()}
    for name, slot in _slots(type(thing)).items():  # type: ignore[arg-type]
        with suppress(AttributeError):  # it is empty
            found[ATTRIBUTE, name] = slot.__get__(thing)
    return _read_items(thing) | found


def _read_items(thing: Any) -> Contents:
    if isinstance(thing, dict):
        return {**thing, ORDER: tuple(thing)}
    if isinstance(thing, _SEQUENCES):
        return {ITEMS: tuple(thing)}
    if isinstance(thing, Tensor):
        return {} if is_large(thing) else numbers_of(thing)
    if isinstance(thing, np.ndarray):
        return {ITEMS: tuple(thing.flat) if thing.dtype == object else thing.tobytes()}
    if isinstance(thing, torch.Generator):
        return {ITEMS: bytes_of(thing.get_state())}
    if isinstance(thing, random.Random):
        return {ITEMS: thing.getstate()}
    if isinstance(thing, np.random.BitGenerator):
        return {ITEMS: pickle.dumps(thing.state)}
    if isinstance(thing, np.random.RandomState):
        return {ITEMS: pickle.dumps(thing.get_state(legacy=False))}
    return {}


def _read_function(function: FunctionType) -> Contents:
    """A cell's key is its number, and a global's a tuple of its name. A variable of a pack's file follows in that."""
    names = names_in(function.__code__) if foreign.is_local(function) else ()
    variables: Contents = {
        (name,): function.__globals__[name] for name in names if name in function.__globals__
    }
    for number, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # it is empty
            variables[(number,)] = cell.cell_contents
    files = [(path, value) for path, value in variables.items() if foreign.is_local_file(value)]
    for path, file in files:
        for name in filter(vars(file).__contains__, names):
            variables[(*path, name)] = value = vars(file)[name]
            if foreign.is_local_file(value) and all(value is not seen for _, seen in files):
                files.append(((*path, name), value))
    return vars(function) | {
        path: value for path, value in variables.items() if not foreign.is_local_file(value)
    }


def write(thing: Any, change: Contents) -> None:
    """Change a thing in place, so that all who refer to it see that."""
    if isinstance(thing, View):
        return thing.write(change)
    for key, value in change.items():
        if isinstance(thing, type | ModuleType):
            delattr(thing, key) if value is GONE else setattr(thing, key, value)
        elif isinstance(thing, FunctionType):
            _write_variable(thing, key, value)
        elif type(key) is tuple and len(key) == 2 and key[0] is ATTRIBUTE:
            _write_attribute(thing, key[1], value)
        elif key is ITEMS:
            _write_items(thing, value)
        elif key is not ORDER:
            _put(thing, key, value)
    if ORDER in change and tuple(thing) != change[ORDER]:
        for key in change[ORDER]:
            thing[key] = thing.pop(key)


def _write_attribute(thing: Any, name: str, value: Any) -> None:
    slot = _slots(type(thing)).get(name)  # type: ignore[arg-type]
    if slot is None:
        _put(vars(thing), name, value)
    elif value is GONE:
        slot.__delete__(thing)
    else:
        slot.__set__(thing, value)


def _write_variable(function: FunctionType, key: Any, value: Any) -> None:
    if isinstance(key, str):
        return _put(vars(function), key, value)
    first, *inner = key
    cell = function.__closure__[first] if function.__closure__ and isinstance(first, int) else None
    if inner:
        file = cell.cell_contents if cell else function.__globals__[first]
        for name in inner[:-1]:
            file = vars(file)[name]
        _put(vars(file), inner[-1], value)
    elif cell:
        cell.cell_contents = None if value is GONE else value
    else:
        _put(function.__globals__, first, value)


def _write_items(thing: Any, items: Any) -> None:
    if isinstance(thing, set):
        thing.clear()
        thing.update(items)
    elif isinstance(thing, array.array):
        thing[:] = array.array(thing.typecode, items)
    elif isinstance(thing, list | deque | bytearray):
        thing.clear()
        thing.extend(items)
    elif isinstance(thing, Tensor):
        _write_numbers(thing, *items)
    elif isinstance(thing, np.ndarray) and thing.dtype == object:
        for place, item in enumerate(items):
            thing.flat[place] = item
    elif isinstance(thing, np.ndarray):
        thing[...] = np.frombuffer(items, thing.dtype).reshape(thing.shape)
    elif isinstance(thing, torch.Generator):
        thing.set_state(from_bytes(items))
    elif isinstance(thing, random.Random):
        thing.setstate(items)
    elif isinstance(thing, np.random.BitGenerator):
        thing.state = pickle.loads(items)
    else:
        thing.set_state(pickle.loads(items))


def _write_numbers(tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> None:
    with torch.inference_mode(tensor.is_inference()):
        numbers = (
            from_bytes(data).view(dtype).view(shape) if data else torch.empty(shape, dtype=dtype)
        )
        (plain,) = plain_tensors(tensor)
        if (plain.dtype, plain.shape) == (dtype, shape):
            plain.copy_(numbers)
        else:
            tensor.data = numbers.to(tensor.device)


def same(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, tuple):
        return len(one) == len(other) and (
            one == other if _is_plain(one) and _is_plain(other) else all(map(same, one, other))
        )
    if isinstance(one, MethodType):
        return bool(one == other)
    return isinstance(one, SCALARS) and (one == other or (one != one and other != other))


def _is_plain(items: tuple[Any, ...]) -> bool:
    return set(map(type, items)) <= {int, str}


def difference(old: Contents, new: Contents) -> Contents:
    changed = {key: value for key, value in new.items() if not same(old.get(key, GONE), value)}
    return changed | dict.fromkeys(old.keys() - new.keys(), GONE)


def _wrapped_in(value: Any) -> Iterable[Any] | None:
    """Return what a wrapper refers to, or None if it is no wrapper."""
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        return (value.__self__,) if getattr(value, "__module__", None) is None else ()
    if isinstance(value, partial):
        return value.func, value.args, *value.keywords.values()
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return (value.func,)
    if isinstance(value, types.MappingProxyType):
        return value.values()
    if isinstance(value, np.random.Generator):
        return (value.bit_generator,)
    if isinstance(value, Tensor) and hasattr(type(value), "__tensor_flatten__"):
        return [getattr(value, name) for name in value.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    remake = foreign.rewrapped(value)
    return remake and remake[1]


def is_value(value: Any) -> bool:
    """Return whether it never changes, or travels by its name so that each process has its own."""
    if isinstance(value, FunctionType):
        return foreign.is_importable(value) and not foreign.is_local(value)
    if isinstance(value, type):
        return not foreign.is_local(value)
    if isinstance(value, Tensor):
        return value.is_meta
    if isinstance(value, ModuleType):
        return not foreign.is_local_file(value)
    kind: Any = type(value)
    is_hashed_by_value = kind.__hash__ not in (
        None,
        object.__hash__,
    )  # which, by Python's rules, it must then keep
    is_builtin = (
        not _is_written_in_python(kind)
        or kind.__module__.partition(".")[0] in sys.stdlib_module_names
    )
    return isinstance(value, (*SCALARS, *_VALUES)) or (is_hashed_by_value and is_builtin)


def _is_thing(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided
    if isinstance(value, (View, FunctionType, type, dict, np.ndarray, *_SEQUENCES, *_GENERATORS)):
        return True
    return _is_written_in_python(type(value))  # type: ignore[arg-type]


def reachable(
    roots: Iterable[Any],
    stops: Callable[[Any], bool],
    on_opaque: Callable[[Any], None] = lambda value: None,
) -> Iterator[tuple[Any, Contents]]:
    """Yield each thing once, with its contents. No layer of any of the host's models is entered."""
    seen: dict[int, Any] = {}
    waiting = list(roots)[::-1]
    while waiting:
        value = waiting.pop()
        if isinstance(value, SCALARS) or id(value) in seen or stops(value):
            continue
        seen[id(value)] = value
        if (inner := _wrapped_in(value)) is not None:
            waiting += inner
        elif is_value(value) or foreign.is_hosts_layer(value):
            continue
        elif _is_thing(value):
            contents = read(value)
            yield value, contents
            waiting += [*contents.values(), type(value)]
            if isinstance(value, FunctionType):
                waiting += [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        else:
            on_opaque(value)


class Snapshot:
    """What some things held when it was taken."""

    def __init__(self, things: Iterable[tuple[Any, Contents]]) -> None:
        self.held: Mapping[int, tuple[Any, Contents]] = {
            id(thing): (thing, contents) for thing, contents in things
        }

    def changes(self) -> list[tuple[Any, Contents]]:
        changes = ((thing, difference(old, read(thing))) for thing, old in self.held.values())
        return [(thing, change) for thing, change in changes if change]

    def restore(self) -> None:
        """Put back all but the numbers in large tensors."""
        for thing, old in self.held.values():
            write(thing, difference(read(thing), old))
