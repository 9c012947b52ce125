"""The mutable objects that a patch can reach: what they hold, what has changed, and how to change them alike."""

import random
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from itertools import filterfalse
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from . import foreign
from .switches import set_switches, switches

Contents = dict[Any, Any]
SCALARS = bool, int, float, str, bytes, torch.dtype, type(None)
_SUMMED = torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int64, torch.int32, torch.bool
_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training"}
_PLAIN_CLASSES = "comfy.", "diffusers.", "peft.", "transformers.", f"{foreign.PACKAGE}."  # they pickle as they are


class Gone(Enum):
    """In a change, the value of what was deleted."""

    GONE = 0


GONE = Gone.GONE


class View(ABC):
    """Some of the state of something that each process has its own of."""

    @abstractmethod
    def read(self) -> Contents: ...

    @abstractmethod
    def write(self, change: Contents) -> None: ...


class Dice(View):
    """A process's random generators, and the switches that change how torch rounds."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._card = device, torch.get_device_module(device) if device.type in ("cuda", "xpu") else None

    def read(self) -> Contents:
        name, keys, *rest = np.random.get_state()
        found: Contents = {"python": random.getstate(), "numpy": (name, np.asarray(keys).tobytes(), *rest)}
        found |= {"cpu": _bytes(torch.get_rng_state())}
        found |= (
            {self._device.type: _bytes(self._card.get_rng_state(self._device))}
            if self._card and self._card.is_initialized()
            else {}
        )
        return found | {"switches": tuple(switches().items())}

    def write(self, change: Contents) -> None:
        for name, value in change.items():
            if name == "python":
                random.setstate(value)
            elif name == "numpy":
                np.random.set_state((value[0], np.frombuffer(value[1], np.uint32), value[2], value[3], value[4]))
            elif name == "cpu":
                torch.set_rng_state(_tensor(value))
            elif self._card and name == self._device.type:
                self._card.set_rng_state(_tensor(value), self._device)
            elif name == "switches":
                set_switches(dict(value))


def _bytes(state: Tensor) -> bytes:
    return state.numpy().tobytes()


def _tensor(state: bytes) -> Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


class Attributes(View):
    """Of one of the model's modules, without its weights. A hook's key is its dict's name and its number."""

    def __init__(
        self, module: nn.Module, skipped: Callable[[str], bool] = lambda name: False, layers_too: bool = False
    ) -> None:
        self.module, self._skipped = module, skipped
        self._all = layers_too or not foreign.is_layer(module)

    def read(self) -> Contents:
        own, kind, found = vars(self.module), type(self.module), Contents()
        for name in filterfalse(self._skipped, own.keys() - _TORCHS_OWN):
            if isinstance(getattr(kind, name, None), FunctionType):
                found |= {name: method} if (method := foreign.replaced(self.module, name)) else {}
            elif self._all:
                found[name] = own[name]
        for hooks in foreign.HOOKS:
            theirs = ((number, hook) for number, hook in own[hooks].items() if not foreign.is_ours(hook))
            found |= {(hooks, number): (hook, number in own[f"{hooks}_with_kwargs"]) for number, hook in theirs}
        return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], tuple), item[0])))

    def write(self, change: Contents) -> None:
        own = vars(self.module)
        for key, value in change.items():
            if isinstance(key, str):
                _put(own, key, value)
            else:
                _put(own[key[0]], key[1], value if value is GONE else value[0])
                _put(own[f"{key[0]}_with_kwargs"], key[1], True if value is not GONE and value[1] else GONE)


def _put(owner: Any, key: Any, value: Any) -> None:
    if value is not GONE:
        owner[key] = value
    elif key in owner:
        del owner[key]


@lru_cache(4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    """Return the globals and attributes that this code names, with those of the functions inside it."""
    inner = (name for one in code.co_consts if isinstance(one, CodeType) for name in names_in(one))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def read(thing: Any) -> Contents:
    if isinstance(thing, View):
        return thing.read()
    if isinstance(thing, dict):
        return dict(thing)
    if isinstance(thing, list | set | deque):
        return {"items": tuple(thing)}
    if isinstance(thing, Tensor):
        return {"sum": repr(thing.sum(dtype=torch.float32).item())}  # an inference tensor has no version
    if isinstance(thing, torch.Generator | random.Random):
        return {"state": thing.getstate() if isinstance(thing, random.Random) else _bytes(thing.get_state())}
    if isinstance(thing, FunctionType):
        names, found = names_in(thing.__code__) if foreign.is_local(thing) else (), Contents(vars(thing))
        for at, cell in enumerate(thing.__closure__ or ()):
            with suppress(ValueError):  # it is empty
                found[at] = cell.cell_contents
        return found | {(name,): thing.__globals__[name] for name in names if name in thing.__globals__}
    if isinstance(thing, type):
        own = ((name, one) for name, one in vars(thing).items() if name[:2] != "__" or isinstance(one, FunctionType))
        return {name: one for name, one in own if name != "_abc_impl"}
    return dict(vars(thing))


def write(thing: Any, change: Contents) -> None:
    if isinstance(thing, View):
        return thing.write(change)
    for key, value in change.items():
        if isinstance(thing, dict):
            _put(thing, key, value)
        elif isinstance(thing, list | set | deque):
            thing.clear()
            thing.update(value) if isinstance(thing, set) else thing.extend(value)
        elif isinstance(thing, Tensor):
            thing.copy_(value) if isinstance(value, Tensor) else None  # a sum can't be undone
        elif isinstance(thing, torch.Generator | random.Random):
            thing.setstate(value) if isinstance(thing, random.Random) else thing.set_state(_tensor(value))
        elif isinstance(thing, type | ModuleType):
            setattr(thing, key, value) if value is not GONE else delattr(thing, key)
        elif isinstance(thing, FunctionType) and isinstance(key, tuple):
            _put(thing.__globals__, key[0], value)
        elif isinstance(thing, FunctionType) and thing.__closure__ and isinstance(key, int):
            thing.__closure__[key].cell_contents = None if value is GONE else value
        else:
            _put(vars(thing), key, value)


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


def _is_mutable(value: Any) -> bool:
    if isinstance(value, dict | list | set | deque | View | torch.Generator | random.Random):
        return True
    if isinstance(value, FunctionType):
        return foreign.is_local(value) or not foreign.is_importable(value)
    if isinstance(value, Tensor):
        return type(value) is Tensor and value.dtype in _SUMMED and not (value.is_meta or value.is_sparse)
    if isinstance(value, type):
        return foreign.is_local(value)
    kind = type(value)
    plain = hasattr(value, "__dict__") and not isinstance(value, ModuleType | Enum)
    return plain and (
        isinstance(value, SimpleNamespace | nn.Module)
        or foreign.is_local(kind)
        or kind.__module__.startswith(_PLAIN_CLASSES)
    )


def reachable(roots: Iterable[Any], stops: Callable[[Any], bool]) -> Iterator[tuple[Any, Contents]]:
    """Yield each mutable thing once, with its contents. No layer of any of the host's models is entered."""
    seen, waiting = dict[int, Any](), list(roots)[::-1]
    while waiting:
        if isinstance(value := waiting.pop(), SCALARS) or id(value) in seen or stops(value):
            continue
        seen[id(value)] = value
        if foreign.is_hosts_layer(value):
            continue
        if isinstance(value, tuple | frozenset):
            waiting += value
        elif isinstance(value, MethodType | staticmethod | classmethod):
            waiting += [value.__func__, getattr(value, "__self__", None)]
        elif isinstance(value, partial):
            waiting += [value.func, value.args, *value.keywords.values()]
        elif remake := foreign.rewrapped(value):
            waiting += remake[1]
        elif _is_mutable(value):
            yield value, (contents := read(value))
            waiting += [*contents.values(), type(value)]
            waiting += (value.__defaults__ or ()) if isinstance(value, FunctionType) else ()


class Snapshot:
    """What some things held when it was taken."""

    def __init__(self, things: Iterable[tuple[Any, Contents]]) -> None:
        self.held: Mapping[int, tuple[Any, Contents]] = {id(thing): (thing, contents) for thing, contents in things}

    def changes(self) -> list[tuple[Any, Contents]]:
        changes = ((thing, difference(old, read(thing))) for thing, old in self.held.values())
        return [(thing, change) for thing, change in changes if change]

    def restore(self) -> None:
        """All but the numbers in tensors."""
        for thing, old in self.held.values():
            write(thing, difference(read(thing), old))
