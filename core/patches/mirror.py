"""Keeps the ranks' copies of a model's attributes and of its patches like the host's, for one run.

The host has the true state. Before a call it sends what has changed there, and afterwards it takes over what the call
has changed on the first rank. So a patch may keep state, and share it with code that runs on the host.
"""

import sys
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from operator import is_
from random import Random
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..workers.wire import Parcel, opened, pack
from . import foreign
from .state import GONE, Attributes, Contents, Dice, Snapshot, View, difference, reachable, read, write

Change = tuple[Any, Contents]
"""Its owner is a module's path, None for the dice, or the thing itself."""
_WIDTHS = "in_features", "out_features", "normalized_shape"  # a rank's layers may have been cut
_SDPA = "scaled_dot_product_attention"


class Update(NamedTuple):
    new: dict[int, Any]
    changes: list[Change]
    dropped: list[int]


class _Additions(View):
    """What others have put into a class, or into a file of the host's."""

    def __init__(self, owner: type | ModuleType) -> None:
        self.owner = owner

    def read(self) -> Contents:
        if self.owner is torch.nn.functional:  # a script's usual way to another kernel
            return {_SDPA: kernel} if foreign.is_foreign(kernel := getattr(self.owner, _SDPA)) else {}
        return foreign.in_class(self.owner) if isinstance(self.owner, type) else foreign.in_file(self.owner)

    def write(self, change: Contents) -> None:
        """Only the host changes these."""


class _Glance:
    """Tells quickly whether some containers hold other objects than when it was last asked."""

    def __init__(self, containers: Sequence[Collection[Any]]) -> None:
        self._containers, self._lengths, self._items = containers, list[int](), list[Any]()

    def has_changed(self) -> bool:
        lengths, items = list(map(len, self._containers)), list(chain.from_iterable(self._containers))
        changed = lengths != self._lengths or not all(map(is_, items, self._items))
        self._lengths, self._items = lengths, items
        return changed


def _parts(thing: Any) -> list[Collection[Any]]:
    """For a glance. Empty for what must be read in full."""
    if isinstance(thing, list | set | deque):
        return [thing]
    if isinstance(thing, FunctionType | type | Tensor | torch.Generator | Random):
        return []
    return [(own := thing if isinstance(thing, dict) else vars(thing)).keys(), own.values()]


def _sent(thing: Any, change: Contents) -> Contents:
    return {"sum": thing.clone()} if isinstance(thing, Tensor) else change


def _found(reflection: Any, name: int | str) -> Any:
    """On either side, what the other has by this number or path."""
    return reflection.modules[name] if isinstance(name, str) else reflection.things[name]


def _on_a_rank(rank: Any, key: Hashable, name: int | str) -> Any:
    return _found(rank.kept[key].reflection, name)


class Mirror:
    """The host's side."""

    def __init__(
        self, key: Hashable, views: Mapping[str, Attributes], blocks: Sequence[nn.Module], device: torch.device,
        has: Callable[[str, Any, Any], bool], stops: tuple[type, ...] = (),
    ) -> None:  # fmt: skip
        """`has` tells the attributes that ranks already have. What `stops` names is not looked into."""
        self._key, self._stops, self.modules = key, stops, {path: view.module for path, view in views.items()}
        self._blocks, self.between_blocks = blocks, False
        self.things: dict[int, Any] = {}
        self.known: dict[int, tuple[Any, ...]] = {id(one): (_on_a_rank, key, at) for at, one in self.modules.items()}
        """For `pack`. A host may add what else ranks have their own of."""
        self.unsettled = False
        """Whether host code has changed a patch's numbers since the first call, as for a step's."""
        self.code: list[Any] = []
        """What others have done to the modules."""
        self.version = 0
        """Counts the updates that changed a module or a class."""
        self._contents: dict[int, Contents] = {}
        self._views: dict[Hashable, tuple[Any, View, Contents]] = {None: (None, Dice(device), {})}
        for path, view in views.items():
            self._views[path] = path, view, {name: one for name, one in view.read().items() if has(path, name, one)}
        classes = foreign.classes_of(self.modules.values())
        owners: list[Any] = [*classes, *foreign.files_of(classes), torch.nn.functional]
        self._views |= {owner: (owner, _Additions(owner), {}) for owner in owners}
        hooks = [vars(module)[name] for module in self.modules.values() for name in foreign.HOOKS]
        self._of_modules = _Glance([one.values() for one in (*map(vars, [*self.modules.values(), *owners]), *hooks)])
        self._of_things, self._others = _Glance([]), list[int]()
        self._taken_over: list[Change] = []
        self._waiting: list[Change] = []
        self._count = 0

    def _stop(self, value: Any) -> bool:
        return id(value) in self.known or isinstance(value, self._stops)

    def has_changes(self) -> bool:
        """Other than of the dice. They wait for the next update."""
        self._waiting += self._hosts_changes()
        return any(owner is not None for owner, _ in self._waiting)

    def _hosts_changes(self) -> list[Change]:
        changes: list[Change] = []
        for name in self._views if self._of_modules.has_changed() else [None]:
            owner, view, old = self._views[name]
            if change := difference(old, new := view.read()):
                changes.append((owner, change))
                self._views[name] = owner, view, new
        for number in self.things if self._of_things.has_changed() else self._others:
            if change := difference(self._contents[number], new := read(thing := self.things[number])):
                changes.append((thing, _sent(thing, change)))
                self._contents[number] = new
        return changes

    def update(self, roots: Sequence[Any] = ()) -> Update | None:
        """What ranks need before a call that holds `roots`. Tell `sent` once it has been packed."""
        changes, new = [*self._waiting, *self._hosts_changes()], {}
        numbers = (one for owner, change in changes if owner is not None for one in change.values())
        self.unsettled |= bool(self.version) and any(type(one) in (int, float) for one in numbers)
        if not self.version or any(isinstance(owner, str | type | ModuleType) for owner, _ in changes):
            self._find_code()
        changes, self._taken_over, self._waiting = [*self._taken_over, *changes], [], []
        given = (change for owner, change in changes if not (owner is None or isinstance(owner, Tensor)))
        for thing, contents in reachable([*roots, *(one for change in given for one in change.values())], self._stop):
            self._count += 1
            new[self._count], self._contents[self._count] = thing, contents
            if isinstance(thing, FunctionType | type) and foreign.is_local(thing) and foreign.is_importable(thing):
                changes.append((thing, contents))  # it travels by name, without them
        return Update(new, changes, self._drop()) if new or changes else None

    def _find_code(self) -> None:
        model, inside = self.modules[""], {one for block in self._blocks for one in block.modules()}
        self.code, self.version = foreign.within(model), self.version + 1
        hooked = any(vars(block)[hooks] for block in self._blocks for hooks in foreign.HOOKS)
        outside = (one for one in self.modules.values() if one not in inside)
        self.between_blocks = bool(self.code) and (hooked or bool(foreign.within(model, outside)))

    def sent(self, update: Update) -> None:
        self.things |= update.new
        self.known |= {id(thing): (_on_a_rank, self._key, number) for number, thing in update.new.items()}
        parts = {number: _parts(thing) for number, thing in self.things.items()}
        self._of_things = _Glance([part for some in parts.values() for part in some])
        self._of_things.has_changed()
        self._others = [number for number, some in parts.items() if not some]

    def _drop(self) -> list[int]:
        """The things that nothing else refers to any more, such as the last step's tensors."""
        self._of_things, self.things[0] = _Glance([]), object()
        counts = {number: sys.getrefcount(self.things[number]) for number in self.things}
        del self.things[0]
        dropped = [number for number in self.things if counts[number] <= counts[0]]
        for number in dropped:
            del self.known[id(self.things.pop(number))], self._contents[number]
        return dropped

    def take_over(self, parcel: Parcel, device: torch.device) -> None:
        """What a call has changed on a rank. The next update gives it to all."""
        for owner, change in opened(parcel, device, self):
            if owner is None or isinstance(owner, str):
                _, view, old = self._views[owner]
                view.write(change)
                self._views[owner] = owner, view, {k: v for k, v in (old | change).items() if v is not GONE}
            else:
                write(owner, change)
                self._contents[self.known[id(owner)][2]] = read(owner)
            self._taken_over.append((owner, change))

    def patches(self, roots: Iterable[Any]) -> list[tuple[Any, Contents]]:
        """All that this code and the code on the modules can reach, as it is now."""
        own = {id(thing) for thing in self.things.values()}
        return list(reachable([*roots, *self.code], lambda value: id(value) not in own and self._stop(value)))


class Reflection:
    """A rank's side."""

    def __init__(
        self, modules: Mapping[str, nn.Module], device: torch.device, kept: Iterable[str], is_own: Callable[[str], bool]
    ) -> None:
        """`kept` are the paths of attributes that are this rank's own, since its weights are cut."""
        self.modules, self.things, self._kept, self._dice = modules, dict[int, Any](), set(kept), Dice(device)
        self._originals: dict[tuple[Any, Any], Any] = {}
        self._before, self._is_own = Snapshot([]), is_own

    @cached_property
    def _views(self) -> dict[str, Attributes]:
        return {path: Attributes(module, self._is_own) for path, module in self.modules.items()}

    def apply(self, update: Update) -> None:
        self.things |= update.new
        for number in update.dropped:
            del self.things[number]
        for owner, change in update.changes:
            if isinstance(owner, str):
                self._set(owner, change)
            elif isinstance(owner, type | ModuleType) and not foreign.is_local(owner):
                own = {key: self._originals.setdefault((owner, key), vars(owner).get(key, GONE)) for key in change}
                write(owner, {key: own[key] if value is GONE else value for key, value in change.items()})
            else:
                write(self._dice if owner is None else owner, change)

    def _set(self, path: str, change: Contents) -> None:
        """A hook's number is negated, so that it is none of this rank's."""
        for key, value in change.items():
            key = key if isinstance(key, str) else (key[0], -1 - key[1])
            if key not in _WIDTHS and f"{path}.{key}" not in self._kept:
                original = self._originals.setdefault((path, key), vars(self.modules[path]).get(str(key), GONE))
                is_method = hasattr(type(self.modules[path]), str(key))
                self._views[path].write({key: original if value is GONE and is_method else value})

    def watch(self, patches: bool) -> None:
        """Before a call. Without `patches`, only the dice are watched."""
        things = [self._dice, *self.things.values(), *self._views.values()] if patches else [self._dice]
        self._before = Snapshot((thing, read(thing)) for thing in things)

    def changes(self) -> list[Change]:
        """Since `watch`."""
        changes, found = self._before.changes(), list[Change]()
        paths = {id(view): path for path, view in self._views.items()} | {id(self._dice): None} if changes else {}
        for thing, change in changes:
            found.append((paths.get(id(thing), thing), _sent(thing, change)))
            for key in change if isinstance(thing, Attributes) else ():
                self._originals.setdefault((found[-1][0], key), self._before.held[id(thing)][1].get(key, GONE))
        self._before = Snapshot([])
        return found

    def packed(self, changes: list[Change]) -> Parcel:
        names: dict[Any, Any] = {**self.modules, **self.things}
        return pack(changes, known={id(thing): (_found, name) for name, thing in names.items()})

    def close(self) -> None:
        """Leaves the model as it was sent."""
        for (owner, key), value in self._originals.items():
            write(self._views[owner] if isinstance(owner, str) else owner, {key: value})
        self._originals, self.things = {}, {}
