"""Keeps the ranks' copies of a model's attributes and of its patches like the host's, for one run.

The host has the true state. Before a call it sends what has changed there, and afterwards it takes
over what the call has changed on the first rank. So a patch may keep state, and share it with code
that runs on the host. State that can't be read in full is never sent, so its run stays in one
process.

This is the host's side. state_replica.py has the ranks'.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from ..base.errors import CannotSend
from ..patches import foreign
from ..patches.contents import ITEMS, Contents
from ..patches.reachability import reachable
from ..patches.rng import RngState
from ..patches.state import write_contents
from ..patches.tracking import ChangeTracker, memory_of, tracker_references
from ..patches.views import ForeignAdditions, ModuleAttributes, StateView
from ..patches.writes import WriteWatch
from .pickling import PackedObject, Refusal, unpickle
from .rank import Rank
from .state_update import Change, StateUpdate, look_up

_PROBE_NUMBER = 0  # the numbers of real objects start at 1


def _look_up_on_rank(rank: Rank, key: Hashable, name: int | str) -> Any:
    """Return a rank's counterpart of a module or a tracked object. This runs while it unpickles."""
    return look_up(rank.kept[key].replica, name)


class StateSync:
    """Finds what has changed on the host, and takes over what has changed on a rank."""

    def __init__(
        self,
        key: Hashable,
        views: Mapping[str, ModuleAttributes],
        blocks: Sequence[nn.Module],
        device: torch.device,
        on_ranks: Callable[[str, Contents], Contents],
        watch: WriteWatch,
        stops: tuple[type, ...] = (),
    ) -> None:
        """Start to track a model.

        Args:
            key: The entry of `Rank.kept` whose `replica` is the other side.
            views: The attributes of each of the model's modules, by path.
            blocks: The model's transformer blocks.
            device: The device whose RNG state is kept alike, beside the CPU's.
            on_ranks: Given a module's path and attributes, returns what ranks already have of them.
            watch: Notices writes to large tensors.
            stops: Types whose instances are not looked into.
        """
        self._key = key
        self._stop_types = stops
        self._blocks = blocks
        self.modules = {path: view.module for path, view in views.items()}
        self.objects: dict[int, Any] = {}
        """The tracked objects that ranks have been sent, by number."""
        self.known: dict[int, Any] = {
            id(module): (_look_up_on_rank, key, path) for path, module in self.modules.items()
        }
        """The `KnownObjects` for `pack`. A host may add what else ranks have their own of."""
        self.code: list[Any] = []
        """The hooks and replaced methods that others have put on the modules."""
        self.between_blocks = False
        """Whether some of that code runs between the blocks, and not only inside them."""
        self.version = 0
        """Counts the updates that changed a module or a class."""

        self._views: dict[str | None, StateView] = {None: RngState(device)}
        self._views.update(views)
        self._model_tracker = ChangeTracker(watch)
        self._model_tracker.add(None, self._views[None], {})
        for path, view in views.items():
            self._model_tracker.add(path, view, on_ranks(path, view.read()))
        classes = foreign.classes_of(self.modules.values())
        for owner in (*classes, *foreign.files_of(classes), torch.nn.functional):
            self._model_tracker.add(owner, ForeignAdditions(owner), {})  # type: ignore[arg-type]

        self._object_tracker = ChangeTracker(watch)
        self._last_number = 0
        self._unsent_contents: dict[int, Contents] = {}
        """The contents of each object that has a number but has not been sent yet."""
        self._refused: list[Any] = []
        self._changes_from_rank: list[Change] = []
        self._unsent_changes: list[Change] = []

    def has_changes(self) -> bool:
        """Return whether anything but the RNG state has changed. It waits for the next update."""
        self._unsent_changes += self._collect_changes()
        return any(owner is not None for owner, _ in self._unsent_changes)

    def update(self, roots: Sequence[Any] = ()) -> StateUpdate | None:
        """Return what ranks need before a call that holds `roots`, or None if they need nothing.

        Call `sent` once the update has been packed.
        """
        global_hooks = foreign.on_every_module()
        if global_hooks:
            name = foreign.name_of(global_hooks[0])
            raise CannotSend(f"{name} hooks every module of this process")

        changes = [*self._unsent_changes, *self._collect_changes()]
        if not self.version or any(_is_part_of_model(owner) for owner, _ in changes):
            self._find_foreign_code()
        changes = [*self._changes_from_rank, *changes]
        self._changes_from_rank = []
        self._unsent_changes = []

        new_objects = self._number_new_objects([*roots, *_values_in(changes)])
        for number, new_object in new_objects.items():
            if _travels_without_contents(new_object):
                changes.append((new_object, self._unsent_contents[number]))
        if not new_objects and not changes:
            return None
        return StateUpdate(new_objects, changes, self._drop_unreferenced())

    def sent(self, update: StateUpdate) -> None:
        """Note that ranks have an update's new objects, which from now on travel by number."""
        self.objects |= update.new
        for number, new_object in update.new.items():
            self.known[id(new_object)] = (_look_up_on_rank, self._key, number)
            self._object_tracker.add(number, new_object, self._unsent_contents.pop(number))

    def take_over(self, packed_changes: PackedObject, device: torch.device) -> None:
        """Apply what a call has changed on a rank. The next update gives it to all ranks."""
        for owner, change in unpickle(packed_changes, device, self):
            if owner is None or isinstance(owner, str):
                self._views[owner].write(change)
                self._model_tracker.accept(owner, change)
            else:
                self._check_for_shared_memory(owner, change)
                write_contents(owner, change)
                _, _, number = self.known[id(owner)]
                self._object_tracker.accept(number, change)
            self._changes_from_rank.append((owner, change))

    def _collect_changes(self) -> list[Change]:
        """Return what has changed on the host since this was last called."""
        changes: list[Change] = [
            (owner, change) for owner, change, _ in self._model_tracker.changes()
        ]
        for number, change, _ in self._object_tracker.changes():
            owner = self.objects[number]  # type: ignore[index]
            self._check_for_shared_memory(owner, change)
            changes.append((owner, change))
        return changes

    def _check_for_shared_memory(self, owner: Any, change: Contents) -> None:
        """Raise `CannotSend` if an array has changed that shares memory with another tracked one.

        Views of one array reach the ranks as copies, so a write to one would not show in the other.
        """
        if ITEMS not in change:
            return
        addresses = memory_of(owner)
        if not addresses:
            return
        for other in self.objects.values():
            if other is not owner and addresses & memory_of(other):
                raise CannotSend("a patch keeps state in several views of one array")

    def _find_foreign_code(self) -> None:
        """Update `code`, `between_blocks` and `version`."""
        model = self.modules[""]
        self.code = foreign.patches_within(model)
        self.version += 1
        inside_blocks = {module for block in self._blocks for module in block.modules()}
        outside_blocks = (module for module in self.modules.values() if module not in inside_blocks)
        has_block_hooks = any(_has_hooks(block) for block in self._blocks)
        self.between_blocks = bool(self.code) and (
            has_block_hooks or bool(foreign.patches_within(model, outside_blocks))
        )

    def _number_new_objects(self, roots: Sequence[Any]) -> dict[int, Any]:
        """Give a number to each untracked mutable object that the roots reach, and return those."""
        new_objects = {}
        for new_object, contents in reachable(roots, self._stops_at, self._refuse):
            if self._is_keyed_by_ids(new_object):
                reason = "it knows layers by their id, which is another on each rank"
                self._refuse(new_object, reason)
            self._last_number += 1
            new_objects[self._last_number] = new_object
            self._unsent_contents[self._last_number] = contents
        return new_objects

    def _stops_at(self, value: Any) -> bool:
        return id(value) in self.known or isinstance(value, self._stop_types)

    def _is_keyed_by_ids(self, value: Any) -> bool:
        """Return whether it is a dict or a set that holds the `id` of a known object as a key."""
        if not isinstance(value, dict | set):
            return False
        return any(type(key) is int and key in self.known for key in value)

    def _refuse(self, value: Any, reason: str = "") -> None:
        """Have `pack` refuse whatever holds a value, so that the host can name the patch."""
        self._refused.append(value)  # if it were freed, another object could get its id
        reason = reason or f"it holds a {type(value).__name__}, whose state can't be compared"
        self.known[id(value)] = Refusal(reason)

    def _drop_unreferenced(self) -> list[int]:
        """Forget the objects that only this refers to, and return their numbers.

        The last step's tensors are such objects. This goes by reference counts, so no local
        variable may hold a tracked object while they are taken.
        """
        # Nothing else refers to the probe, so its count shows how many references are our own.
        self.objects[_PROBE_NUMBER] = object()
        self._object_tracker.add(_PROBE_NUMBER, self.objects[_PROBE_NUMBER], {})
        counts = {number: sys.getrefcount(self.objects[number]) for number in self.objects}
        unreferenced = [
            number
            for number, count in counts.items()
            if count <= counts[_PROBE_NUMBER] + tracker_references(self.objects[number])
        ]
        for number in unreferenced:
            self._object_tracker.remove(number)
            self.known.pop(id(self.objects.pop(number)), None)
        return [number for number in unreferenced if number != _PROBE_NUMBER]


def _is_part_of_model(owner: Any) -> bool:
    """Return whether a change's owner is a module's path, a class or a Python module."""
    return isinstance(owner, str | type | ModuleType)


def _has_hooks(module: nn.Module) -> bool:
    return any(vars(module)[hooks] for hooks in foreign.HOOK_DICTS)


def _values_in(changes: Sequence[Change]) -> list[Any]:
    """Return the new values in these changes, except those of the RNG state."""
    values: list[Any] = []
    for owner, change in changes:
        if owner is not None:
            values.extend(change.values())
    return values


def _travels_without_contents(value: Any) -> bool:
    """Return whether it is a patch's function or class that is pickled by its name alone."""
    if not isinstance(value, FunctionType | type):
        return False
    return foreign.is_local(value) and foreign.is_importable(value)
