"""Finds out quickly which of many things have changed since they were last looked at."""

from collections import deque
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import is_
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from . import foreign
from .state import Attributes, Contents, View, difference, is_large, numbers_of, read
from .writes import WriteWatch, storages_of

_SDPA = "scaled_dot_product_attention"


class Additions(View):
    """What others have put into a class, or into a file of the host's."""

    def __init__(self, owner: type | ModuleType) -> None:
        self.owner = owner

    def read(self) -> Contents:
        if isinstance(self.owner, type):
            return foreign.in_class(self.owner)
        if self.owner.__name__ == "torch.nn.functional":  # a script's usual way to another kernel
            kernel = getattr(self.owner, _SDPA)
            return {_SDPA: kernel} if foreign.is_foreign(kernel) else {}
        return foreign.in_file(self.owner)

    def write(self, change: Contents) -> None:
        """Only the host changes these."""


class Glance:
    """Tells whether some containers hold other objects than when it was last asked."""

    def __init__(self, containers: Sequence[Collection[Any]]) -> None:
        self.containers = containers
        self._lengths: list[int] = []
        self._items: list[Any] = []

    def has_changed(self) -> bool:
        lengths = list(map(len, self.containers))
        if lengths == self._lengths and all(
            map(is_, chain.from_iterable(self.containers), self._items)
        ):
            return False
        self._lengths = lengths
        self._items = list(chain.from_iterable(self.containers))
        return True


def _containers(thing: Any) -> list[Collection[Any]]:
    """Return live views of all that it refers to, or nothing if it must be read to know."""
    if isinstance(thing, Attributes):
        own = vars(thing.module)
        return [own.values(), *(own[hooks].values() for hooks in foreign.HOOKS)]
    if isinstance(thing, Additions):
        return [vars(thing.owner).values()]
    if type(thing) in (list, set, deque):
        return [thing]
    if isinstance(thing, dict) and not getattr(thing, "__dict__", None):
        return [thing.keys(), thing.values()]
    return []


def own_references(thing: Any) -> int:
    """Return how often a tracker's glance refers to a thing."""
    return len(_containers(thing))


def memory_of(thing: Any) -> set[int]:
    """Return the addresses of the memory that a tensor or an array may share with others."""
    while isinstance(thing, np.ndarray) and isinstance(thing.base, np.ndarray | Tensor):
        thing = thing.base
    if isinstance(thing, np.ndarray):
        return {thing.ctypes.data} if thing.size else set()
    return storages_of(thing) if isinstance(thing, Tensor) else set()


@dataclass
class _Entry:
    thing: Any
    contents: Contents
    glance: Glance | None
    storages: set[int]
    """Those of a large tensor, which the watch sees to."""


class Tracker:
    """Holds things by a name, each with its contents as they were last seen."""

    def __init__(self, watch: WriteWatch) -> None:
        self._watch = watch
        self._entries: dict[Hashable, _Entry] = {}
        self._all: Glance | None = None
        """Over all entries that have one, since usually none has changed."""
        self._to_be_read: list[Hashable] = []

    @property
    def needs_watch(self) -> bool:
        return any(entry.storages for entry in self._entries.values())

    def add(self, name: Hashable, thing: Any, contents: Contents) -> None:
        containers = _containers(thing)
        storages = self._watch.add(thing) if is_large(thing) else set()
        self._entries[name] = _Entry(
            thing, contents, Glance(containers) if containers else None, storages
        )
        self._all = None

    def remove(self, name: Hashable) -> None:
        storages = self._entries.pop(name).storages
        if storages and not any(storages & entry.storages for entry in self._entries.values()):
            self._watch.remove(storages)
        self._all = None

    def accept(self, name: Hashable, change: Contents) -> None:
        """Take note of a change that its owner has made on purpose."""
        entry = self._entries[name]
        now = read(entry.thing)
        entry.contents = {key: value for key, value in entry.contents.items() if key not in change}
        entry.contents |= {key: now[key] for key in change if key in now}
        self._watch.written -= entry.storages

    def changes(self) -> list[tuple[Hashable, Contents, Contents]]:
        """Return the name of each thing that has changed since the last call, its change and its earlier contents."""
        if self._all is None:
            glances = (entry.glance for entry in self._entries.values() if entry.glance)
            self._all = Glance([container for glance in glances for container in glance.containers])
            self._to_be_read = [name for name, entry in self._entries.items() if not entry.glance]
        found = []
        seen_writes: set[int] = set()
        for name in self._entries if self._all.has_changed() else self._to_be_read:
            entry = self._entries[name]
            if entry.glance and not entry.glance.has_changed():
                continue
            earlier, entry.contents = entry.contents, read(entry.thing)
            change = difference(earlier, entry.contents)
            if entry.storages:
                storages = entry.storages | storages_of(
                    entry.thing
                )  # it may have been moved, or given new data
                if storages & self._watch.written:
                    change |= numbers_of(entry.thing)
                    seen_writes |= storages
                entry.storages = self._watch.add(entry.thing)
            if change:
                found.append((name, change, earlier))
        self._watch.written -= seen_writes
        return found
