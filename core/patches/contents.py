"""The form in which an object's state is read, compared and sent: a flat dict of what it holds.

A *change* has the same form. It holds only the entries that differ, with `GONE` for deleted ones.
"""

from enum import Enum
from types import MethodType
from typing import Any

import torch

Contents = dict[Any, Any]
SCALARS = bool, int, float, str, bytes, torch.dtype, type(None)
"""The types that are compared by value, and that refer to nothing."""


class Marker(Enum):
    """A key or a value in contents that no object's own can collide with."""

    GONE = 0
    """In a change, the value of what was deleted."""
    ITEMS = 1
    """The key of a sequence's items, of a generator's state, and of an array's numbers."""
    ORDER = 2
    """The key of the order of a dict's keys."""
    ATTRIBUTE = 3
    """`(ATTRIBUTE, name)` is the key of an attribute."""


GONE = Marker.GONE
ITEMS = Marker.ITEMS
ORDER = Marker.ORDER
ATTRIBUTE = Marker.ATTRIBUTE


def set_or_delete(mapping: Any, key: object, value: object) -> None:
    """Apply one entry of a change to a mapping."""
    if value is not GONE:
        mapping[key] = value
    elif key in mapping:
        del mapping[key]


def difference(old: Contents, new: Contents) -> Contents:
    """Return the change that turns `old` into `new`."""
    changed = {key: value for key, value in new.items() if not _is_same(old.get(key, GONE), value)}
    deleted = dict.fromkeys(old.keys() - new.keys(), GONE)
    return changed | deleted


def _is_same(first: Any, second: Any) -> bool:
    """Compare scalars, bound methods and tuples by value, and anything else by identity."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, tuple):
        if len(first) != len(second):
            return False
        if _has_only_ints_and_strings(first) and _has_only_ints_and_strings(second):
            return bool(first == second)  # much faster for long ones, such as a generator's state
        return all(map(_is_same, first, second))
    if isinstance(first, MethodType):
        return bool(first == second)
    if isinstance(first, SCALARS):
        are_both_nan = first != first and second != second
        return bool(first == second or are_both_nan)
    return False


def _has_only_ints_and_strings(items: tuple[Any, ...]) -> bool:
    return set(map(type, items)) <= {int, str}
