"""What passes between the host's `StateSync` and the ranks' `StateReplica`s.

Both sides know a module of the model by its path, and any other mutable object that a patch can
reach by a number that the host has given it. Those are the *tracked objects*.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from torch import nn

from ..patches.contents import Contents

Change = tuple[Any, Contents]
"""An owner, and those of its contents that have changed.

The owner is a module's path, None for the RNG state, or else the changed object itself. This is a
plain tuple, since there may be thousands to pickle in a call.
"""


class StateUpdate(NamedTuple):
    """What ranks must apply before a call, to have the host's state."""

    new: dict[int, Any]
    """The objects to track from now on, by number."""
    changes: list[Change]
    dropped: list[int]
    """The numbers of the objects that are no longer tracked."""


class StateHolder(Protocol):
    """What both sides have."""

    @property
    def modules(self) -> Mapping[str, nn.Module]:
        """The model's modules, by path."""

    @property
    def objects(self) -> Mapping[int, Any]:
        """The tracked objects, by number."""


def look_up(holder: StateHolder, name: int | str) -> Any:
    """Return this side's counterpart of what the other side has under a number or a path."""
    if isinstance(name, str):
        return holder.modules[name]
    return holder.objects[name]
