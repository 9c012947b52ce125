"""Finds out quickly which of many stateful objects have changed since they were last looked at."""

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from . import foreign
from .contents import Contents, difference
from .state import is_large_tensor, read_contents, tensor_contents
from .tensor_memory import storages_of
from .views import ForeignAdditions, ModuleAttributes
from .writes import WriteWatch


class ContainerWatch:
    """Tells whether some containers hold other objects, by identity, than when last asked."""

    def __init__(self, containers: Sequence[Collection[Any]]) -> None:
        self.containers = containers
        self._lengths: list[int] = []
        self._items: list[Any] = []

    def has_changed(self) -> bool:
        """Return whether they have changed. The first call says so too, if there are any."""
        lengths = list(map(len, self.containers))
        items = chain.from_iterable(self.containers)
        if lengths == self._lengths and all(map(is_, items, self._items)):
            return False
        self._lengths = lengths
        self._items = list(chain.from_iterable(self.containers))
        return True


def _live_containers(obj: object) -> list[Collection[Any]]:
    """Return live views of all that an object refers to, or nothing if it must be read to know."""
    if isinstance(obj, ModuleAttributes):
        attributes = vars(obj.module)
        hooks = [attributes[hook_dict].values() for hook_dict in foreign.HOOK_DICTS]
        return [attributes.values(), *hooks]
    if isinstance(obj, ForeignAdditions):
        return [vars(obj.owner).values()]
    if type(obj) is list or type(obj) is set or type(obj) is deque:
        return [obj]
    if isinstance(obj, dict) and not getattr(obj, "__dict__", None):
        return [obj.keys(), obj.values()]
    return []


def tracker_references(obj: object) -> int:
    """Return how many references to an object a tracker's `ContainerWatch` for it holds."""
    return len(_live_containers(obj))


def memory_of(obj: object) -> set[int]:
    """Return the addresses of the memory that a tensor or an array may share with others."""
    while isinstance(obj, np.ndarray) and isinstance(obj.base, np.ndarray | Tensor):
        obj = obj.base
    if isinstance(obj, np.ndarray):
        return {obj.ctypes.data} if obj.size else set()
    if isinstance(obj, Tensor):
        return storages_of(obj)
    return set()


class TrackedChange(NamedTuple):
    """How one of a tracker's objects has changed."""

    name: Hashable
    change: Contents
    earlier: Contents
    """All that the object held before."""


@dataclass
class _Entry:
    obj: Any
    contents: Contents
    """What the object held when it was last read."""
    container_watch: ContainerWatch | None
    """A cheap test for a change. Without one, the object is read every time."""
    storages: set[int]
    """The memory of a large tensor, which the write watch sees to."""


class ChangeTracker:
    """Holds stateful objects by name, each with its contents as they were last seen."""

    def __init__(self, watch: WriteWatch) -> None:
        self._write_watch = watch
        self._entries: dict[Hashable, _Entry] = {}
        self._all_containers: ContainerWatch | None = None
        """One test for all entries that have a cheap one, since usually none has changed."""
        self._always_read: list[Hashable] = []

    @property
    def needs_watch(self) -> bool:
        """Whether it holds a large tensor, whose changes only a running `WriteWatch` sees."""
        return any(entry.storages for entry in self._entries.values())

    def add(self, name: Hashable, obj: object, contents: Contents) -> None:
        """Track an object. Its first change is the difference from `contents`."""
        containers = _live_containers(obj)
        container_watch = ContainerWatch(containers) if containers else None
        storages: set[int] = set()
        if isinstance(obj, Tensor) and is_large_tensor(obj):
            storages = self._write_watch.add(obj)
        self._entries[name] = _Entry(obj, contents, container_watch, storages)
        self._all_containers = None

    def remove(self, name: Hashable) -> None:
        """Forget an object, and stop watching its memory unless another one shares that."""
        storages = self._entries.pop(name).storages
        if storages and not any(storages & entry.storages for entry in self._entries.values()):
            self._write_watch.remove(storages)
        self._all_containers = None

    def accept(self, name: Hashable, change: Contents) -> None:
        """Take note of a change that the tracker's owner has made, so that it is not reported."""
        entry = self._entries[name]
        current = read_contents(entry.obj)
        untouched = {key: value for key, value in entry.contents.items() if key not in change}
        accepted = {key: current[key] for key in change if key in current}
        entry.contents = untouched | accepted
        self._write_watch.written -= entry.storages

    def changes(self) -> list[TrackedChange]:
        """Return the objects that have changed since the last call."""
        changes = []
        reported_writes: set[int] = set()
        for name in self._names_to_check():
            entry = self._entries[name]
            if entry.container_watch and not entry.container_watch.has_changed():
                continue
            earlier = entry.contents
            entry.contents = read_contents(entry.obj)
            change = difference(earlier, entry.contents)
            if entry.storages:
                # The tensor may have been moved, or given new data.
                storages = entry.storages | storages_of(entry.obj)
                if storages & self._write_watch.written:
                    change |= tensor_contents(entry.obj)
                    reported_writes |= storages
                entry.storages = self._write_watch.add(entry.obj)
            if change:
                changes.append(TrackedChange(name, change, earlier))
        # Only now, since several tensors may be views of the same memory.
        self._write_watch.written -= reported_writes
        return changes

    def _names_to_check(self) -> Iterable[Hashable]:
        if self._all_containers is None:
            containers: list[Collection[Any]] = []
            self._always_read = []
            for name, entry in self._entries.items():
                if entry.container_watch:
                    containers += entry.container_watch.containers
                else:
                    self._always_read.append(name)
            self._all_containers = ContainerWatch(containers)
        return self._entries if self._all_containers.has_changed() else self._always_read
