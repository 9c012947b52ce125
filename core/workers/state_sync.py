"""Keeps the ranks' copies of a model's attributes and of its patches like the host's, for one run.

The host has the true state. Before a call it sends what has changed there, and afterwards it takes over what the call
has changed on the first rank. So a patch may keep state, and share it with code that runs on the host. State that can't
be read in full is never sent, so its run stays in one process.
"""

import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..base.errors import CannotSend
from ..patches import foreign
from ..patches.rng import RngState
from ..patches.state import (
    GONE,
    ITEMS,
    Attributes,
    Contents,
    View,
    difference,
    reachable,
    read,
    write,
)
from ..patches.tracking import Additions, Tracker, memory_of, own_references
from ..patches.writes import WriteWatch
from .wire import Parcel, Refusal, opened, pack

Change = tuple[Any, Contents]
"""Its owner is a module's path, None for the dice, or the thing itself."""
_WIDTHS = "in_features", "out_features", "normalized_shape"  # a rank's layers may have been cut


class Update(NamedTuple):
    new: dict[int, Any]
    changes: list[Change]
    dropped: list[int]


def _found(replica: Any, name: int | str) -> Any:
    """On either side, what the other has by this number or path."""
    return replica.modules[name] if isinstance(name, str) else replica.things[name]


def _on_a_rank(rank: Any, key: Hashable, name: int | str) -> Any:
    return _found(rank.kept[key].replica, name)


def _is_of_the_model(owner: Any) -> bool:
    return isinstance(owner, str | type | ModuleType)


class StateSync:
    """The host's side."""

    def __init__(
        self,
        key: Hashable,
        views: Mapping[str, Attributes],
        blocks: Sequence[nn.Module],
        device: torch.device,
        on_ranks: Callable[[str, Contents], Contents],
        watch: WriteWatch,
        stops: tuple[type, ...] = (),
    ) -> None:
        """`on_ranks` gives what ranks already have of a module's attributes. What `stops` names is not looked into."""
        self._key = key
        self._stops = stops
        self._blocks = blocks
        self.modules = {path: view.module for path, view in views.items()}
        self.things: dict[int, Any] = {}
        self.known: dict[int, Any] = {
            id(module): (_on_a_rank, key, path) for path, module in self.modules.items()
        }
        """For `pack`. A host may add what else ranks have their own of."""
        self.code: list[Any] = []
        """What others have done to the modules."""
        self.between_blocks = False
        self.version = 0
        """Counts the updates that changed a module or a class."""

        self._views: dict[Any, View] = {None: RngState(device), **views}
        self._of_model = Tracker(watch)
        self._of_model.add(None, self._views[None], {})
        for path, view in views.items():
            self._of_model.add(path, view, on_ranks(path, view.read()))
        classes = foreign.classes_of(self.modules.values())
        for owner in (*classes, *foreign.files_of(classes), torch.nn.functional):
            self._of_model.add(owner, Additions(owner), {})  # type: ignore[arg-type]
        self._of_things = Tracker(watch)
        self._new: dict[int, Contents] = {}
        self._refused: list[Any] = []
        self._taken_over: list[Change] = []
        self._waiting: list[Change] = []
        self._count = 0

    def _stop(self, value: Any) -> bool:
        return id(value) in self.known or isinstance(value, self._stops)

    def _refuse(self, value: Any, why: str = "") -> None:
        """Have `pack` refuse whatever holds it, so that the host can name the patch."""
        self._refused.append(value)  # its id must stay its own
        self.known[id(value)] = Refusal(
            why or f"it holds a {type(value).__name__}, whose state can't be compared"
        )

    def has_changes(self) -> bool:
        """Other than of the dice. They wait for the next update."""
        self._waiting += self._hosts_changes()
        return any(owner is not None for owner, _ in self._waiting)

    def _hosts_changes(self) -> list[Change]:
        changes: list[Change] = [(owner, change) for owner, change, _ in self._of_model.changes()]
        for number, change, _ in self._of_things.changes():
            thing = self.things[number]  # type: ignore[index]
            self._check_that_it_stands_alone(thing, change)
            changes.append((thing, change))
        return changes

    def _check_that_it_stands_alone(self, thing: Any, change: Contents) -> None:
        """Views of one array reach the ranks as copies, where a write to one would not show in the other."""
        if ITEMS in change and (memory := memory_of(thing)):
            others = (other for other in self.things.values() if other is not thing)
            if any(memory & memory_of(other) for other in others):
                raise CannotSend("a patch keeps state in several views of one array")

    def update(self, roots: Sequence[Any] = ()) -> Update | None:
        """What ranks need before a call that holds `roots`. Tell `sent` once it has been packed."""
        if hooks := foreign.on_every_module():
            raise CannotSend(f"{foreign.name_of(hooks[0])} hooks every module of this process")
        changes = [*self._waiting, *self._hosts_changes()]
        if not self.version or any(_is_of_the_model(owner) for owner, _ in changes):
            self._find_code()
        changes = [*self._taken_over, *changes]
        self._taken_over = []
        self._waiting = []
        new = {}
        given = (
            value for owner, change in changes if owner is not None for value in change.values()
        )
        for thing, contents in reachable([*roots, *given], self._stop, self._refuse):
            if isinstance(thing, dict | set) and any(
                type(key) is int and key in self.known for key in thing
            ):
                self._refuse(thing, "it knows layers by their id, which is another on each rank")
            self._count += 1
            new[self._count] = thing
            self._new[self._count] = contents
            if (
                isinstance(thing, FunctionType | type)
                and foreign.is_local(thing)
                and foreign.is_importable(thing)
            ):
                changes.append((thing, contents))  # it travels by name, without them
        return Update(new, changes, self._drop()) if new or changes else None

    def _find_code(self) -> None:
        model = self.modules[""]
        self.code = foreign.within(model)
        self.version += 1
        inside = {module for block in self._blocks for module in block.modules()}
        outside = (module for module in self.modules.values() if module not in inside)
        is_hooked = any(vars(block)[hooks] for block in self._blocks for hooks in foreign.HOOKS)
        self.between_blocks = bool(self.code) and (
            is_hooked or bool(foreign.within(model, outside))
        )

    def sent(self, update: Update) -> None:
        self.things |= update.new
        for number, thing in update.new.items():
            self.known[id(thing)] = _on_a_rank, self._key, number
            self._of_things.add(number, thing, self._new.pop(number))

    def _drop(self) -> list[int]:
        """Forget the things that nothing else refers to any more, such as the last step's tensors."""
        self.things[0] = object()  # it shows how many references are our own
        self._of_things.add(0, self.things[0], {})
        counts = {number: sys.getrefcount(self.things[number]) for number in self.things}
        dropped = [
            number
            for number in counts
            if counts[number] <= counts[0] + own_references(self.things[number])
        ]
        for number in dropped:
            self._of_things.remove(number)
            self.known.pop(id(self.things.pop(number)), None)
        return [number for number in dropped if number]

    def take_over(self, parcel: Parcel, device: torch.device) -> None:
        """What a call has changed on a rank. The next update gives it to all."""
        for owner, change in opened(parcel, device, self):
            if owner is None or isinstance(owner, str):
                self._views[owner].write(change)
                self._of_model.accept(owner, change)
            else:
                self._check_that_it_stands_alone(owner, change)
                write(owner, change)
                self._of_things.accept(self.known[id(owner)][2], change)
            self._taken_over.append((owner, change))


class StateReplica:
    """A rank's side."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        kept: Iterable[str],
        is_own: Callable[[str], bool],
    ) -> None:
        """`kept` are the paths of attributes that are this rank's own, since its weights are cut."""
        self.modules = modules
        self.things: dict[int, Any] = {}
        self._kept = set(kept)
        self._dice = RngState(device)
        self._views = {path: Attributes(module, is_own) for path, module in modules.items()}
        self._originals: dict[tuple[Any, Any], Any] = {}
        self._writes = WriteWatch()
        self._tracker = Tracker(self._writes)
        self._tracks_modules = False
        self._dice_before: Contents = {}
        self._has_patches = False

    def apply(self, update: Update) -> None:
        self.things |= update.new
        for number, thing in update.new.items():
            self._tracker.add(number, thing, read(thing))
        for number in update.dropped:
            self._tracker.remove(number)
            del self.things[number]
        for owner, change in update.changes:
            if isinstance(owner, str):
                self._set(owner, change)
            elif isinstance(owner, type | ModuleType) and not foreign.is_local(owner):
                own = {
                    key: self._originals.setdefault((owner, key), vars(owner).get(key, GONE))
                    for key in change
                }
                write(
                    owner,
                    {key: own[key] if value is GONE else value for key, value in change.items()},
                )
            else:
                write(self._dice if owner is None else owner, change)

    def _set(self, path: str, change: Contents) -> None:
        """A hook's number is negated, so that it is none of this rank's."""
        for key, value in change.items():
            key = key if isinstance(key, str) else (key[0], -1 - key[1])
            if key not in _WIDTHS and f"{path}.{key}" not in self._kept:
                original = self._originals.setdefault(
                    (path, key), vars(self.modules[path]).get(str(key), GONE)
                )
                is_method = hasattr(type(self.modules[path]), str(key))
                self._views[path].write({key: original if value is GONE and is_method else value})

    @contextmanager
    def watching(self, has_patches: bool) -> Iterator[None]:
        """Have `changes` tell what happens meanwhile. Without patches, the modules are the model's own affair."""
        self._dice_before = self._dice.read()
        self._has_patches = has_patches
        if has_patches and not self._tracks_modules:
            self._tracks_modules = True
            for path, view in self._views.items():
                self._tracker.add(path, view, {})
        if has_patches:
            self._tracker.changes()
        with self._writes if has_patches and self._tracker.needs_watch else nullcontext():
            yield

    def changes(self) -> list[Change]:
        """Return what has changed since `watching` began."""
        drawn = difference(self._dice_before, self._dice.read())
        found: list[Change] = [(None, drawn)] if drawn else []
        for name, change, earlier in self._tracker.changes() if self._has_patches else ():
            found.append((self.things[name] if isinstance(name, int) else name, change))
            for key in change if isinstance(name, str) else ():
                self._originals.setdefault((name, key), earlier.get(key, GONE))
        return found

    def packed(self, changes: list[Change]) -> Parcel:
        names: dict[Any, Any] = {**self.modules, **self.things}
        return pack(changes, known={id(thing): (_found, name) for name, thing in names.items()})

    def close(self) -> None:
        """Leaves the model as it was sent."""
        for (owner, key), value in self._originals.items():
            write(self._views[owner] if isinstance(owner, str) else owner, {key: value})
        self._originals = {}
        self.things = {}
        self._tracker = Tracker(self._writes)
