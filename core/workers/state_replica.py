"""A rank's copy of the state of a model and its patches. state_sync.py has the host's side."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..patches import foreign
from ..patches.contents import GONE, Contents, difference
from ..patches.rng import RngState
from ..patches.state import read_contents, write_contents
from ..patches.tracking import ChangeTracker
from ..patches.views import ModuleAttributes
from ..patches.writes import WriteWatch
from .pickling import PackedObject, pack
from .state_update import Change, StateUpdate, look_up

_WIDTH_ATTRIBUTES = ("in_features", "out_features", "normalized_shape")
"""These are never taken from the host, since a rank's layers may have been sharded."""


class StateReplica:
    """Applies the host's updates on a rank, and finds what a call changes there."""

    def __init__(
        self,
        modules: Mapping[str, nn.Module],
        device: torch.device,
        kept: Iterable[str],
        is_own: Callable[[str], bool],
    ) -> None:
        """Start with the model as it was sent.

        Args:
            modules: The model's modules, by path.
            device: The device whose RNG state is kept alike, beside the CPU's.
            kept: The paths of attributes that the host must not change, because they describe this
                rank's shard of the weights.
            is_own: Tells by its name whether each process has its own value of an attribute.
        """
        self.modules = modules
        self.objects: dict[int, Any] = {}
        """The tracked objects, by number."""
        self._kept_paths = set(kept)
        self._rng_state = RngState(device)
        self._rng_state_before: Contents = {}
        self._views = {path: ModuleAttributes(module, is_own) for path, module in modules.items()}
        self._originals: dict[tuple[Any, Any], Any] = {}
        """The value that `close` must restore for each owner and key."""
        self._write_watch = WriteWatch()
        self._tracker = ChangeTracker(self._write_watch)
        self._tracks_modules = False
        self._has_patches = False

    def apply(self, update: StateUpdate) -> None:
        """Make this rank's state the host's."""
        self.objects |= update.new
        for number, new_object in update.new.items():
            self._tracker.add(number, new_object, read_contents(new_object))
        for number in update.dropped:
            self._tracker.remove(number)
            del self.objects[number]
        for owner, change in update.changes:
            if owner is None:
                write_contents(self._rng_state, change)
            elif isinstance(owner, str):
                self._change_module(owner, change)
            elif isinstance(owner, type | ModuleType) and not foreign.is_local(owner):
                self._change_library(owner, change)
            else:
                write_contents(owner, change)

    @contextmanager
    def watching(self, has_patches: bool) -> Iterator[None]:
        """Have `changes` tell what happens within this context.

        Without patches, only the RNG state is watched: the modules are then the model's own affair.
        """
        self._rng_state_before = self._rng_state.read()
        self._has_patches = has_patches
        if has_patches:
            self._start_tracking_modules()
            self._tracker.changes()  # discards what has changed before now
        if has_patches and self._tracker.needs_watch:
            with self._write_watch:
                yield
        else:
            yield

    def changes(self) -> list[Change]:
        """Return what has changed since `watching` began."""
        changes: list[Change] = []
        rng_change = difference(self._rng_state_before, self._rng_state.read())
        if rng_change:
            changes.append((None, rng_change))
        if not self._has_patches:
            return changes
        for name, change, earlier in self._tracker.changes():
            if isinstance(name, int):
                changes.append((self.objects[name], change))
            else:  # a module's path
                changes.append((name, change))
                for key in change:
                    self._originals.setdefault((name, key), earlier.get(key, GONE))
        return changes

    def packed(self, changes: list[Change]) -> PackedObject:
        """Pack changes for `StateSync.take_over`. Modules and tracked objects go by their names."""
        named = [*self.modules.items(), *self.objects.items()]
        return pack(changes, known={id(value): (look_up, name) for name, value in named})

    def close(self) -> None:
        """Leave the model as it was sent."""
        for (owner, key), value in self._originals.items():
            target = self._views[owner] if isinstance(owner, str) else owner
            write_contents(target, {key: value})
        self._originals = {}
        self.objects = {}
        self._tracker = ChangeTracker(self._write_watch)

    def _start_tracking_modules(self) -> None:
        if self._tracks_modules:
            return
        self._tracks_modules = True
        for path, view in self._views.items():
            self._tracker.add(path, view, {})

    def _change_module(self, path: str, change: Contents) -> None:
        """Change the attributes and the hooks of one of the model's modules."""
        module = self.modules[path]
        for key, value in change.items():
            if not isinstance(key, str):
                # The host's hooks get negative numbers, which none of this rank's own have.
                hook_dict, hook_number = key
                key = (hook_dict, -1 - hook_number)
            if key in _WIDTH_ATTRIBUTES or f"{path}.{key}" in self._kept_paths:
                continue
            original = self._originals.setdefault((path, key), vars(module).get(str(key), GONE))
            is_method = hasattr(type(module), str(key))
            if value is GONE and is_method:
                value = original
            self._views[path].write({key: value})

    def _change_library(self, owner: type | ModuleType, change: Contents) -> None:
        """Change a library's class or module. What the host has removed gets its original back."""
        values = {}
        for key, value in change.items():
            original = self._originals.setdefault((owner, key), vars(owner).get(key, GONE))
            values[key] = original if value is GONE else value
        write_contents(owner, values)
