"""Makes patches that refer to one model refer to another.

Only the objects on the way from a patch to the old model are copied. All others stay shared, so a
patch keeps its tensors and its counters.
"""

import copy
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor

from ..base.torch_private import is_compiled
from . import foreign
from .contents import ORDER, SCALARS, Contents
from .reachability import is_stateless, referents_of_wrapper
from .state import is_stateful, read_contents, write_contents


class CannotRetarget(Exception):
    """An object refers to the old model in a way that a copy can't change."""

    def __init__(self, holder: object) -> None:
        super().__init__(foreign.name_of(holder))


class Retargeter:
    """Copies objects with substitutions. What several of them share, their copies share too."""

    def __init__(self, substitute: Callable[[Any], Any]) -> None:
        """`substitute` returns what takes an object's place, or None if nothing does."""
        self._substitute = substitute
        self._seen: dict[int, Any] = {}  # it holds the objects, so that their ids stay their own
        self._contents: dict[int, Contents] = {}
        self._holders: dict[int, list[int]] = defaultdict(list)
        self._affected: set[int] = set()
        self._copies: dict[int, Any] = {}

    def retarget(self, value: Any) -> Any:
        """Return a copy that refers to the substitutes, or the value itself if it needs none."""
        self._explore(value)
        return self._copy(value)

    def _explore(self, root: object) -> None:
        """Find all objects from which one with a substitute can be reached."""
        newly_affected = []
        pending: list[tuple[int | None, Any]] = [(None, root)]
        while pending:
            holder_id, value = pending.pop()
            if isinstance(value, (*SCALARS, Tensor)):
                continue
            if holder_id is not None:
                self._holders[id(value)].append(holder_id)
                if id(value) in self._affected:
                    newly_affected.append(holder_id)
            if id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            substitute = self._substitute(value)
            if substitute is None:
                pending += [(id(value), referent) for referent in self._referents(value)]
            else:
                self._copies[id(value)] = substitute
                newly_affected.append(id(value))

        while newly_affected:
            value_id = newly_affected.pop()
            if value_id not in self._affected:
                self._affected.add(value_id)
                newly_affected += self._holders[value_id]

    def _referents(self, value: Any) -> Iterable[Any]:
        if isinstance(value, weakref.ref):
            return [value()]
        referents = referents_of_wrapper(value)
        if referents is not None:
            return referents
        if is_stateless(value) or foreign.is_managed_layer(value) or not is_stateful(value):
            return ()
        contents = self._contents[id(value)] = read_contents(value)
        if isinstance(value, FunctionType):
            return [*contents.values(), value.__defaults__, value.__kwdefaults__]
        return [*contents.values(), type(value)]

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._affected:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        is_shared = isinstance(value, type | ModuleType) or id(type(value)) in self._affected
        if is_shared or is_compiled(value):
            raise CannotRetarget(value)
        if isinstance(value, FunctionType):
            return self._copy_function(value)
        if id(value) in self._contents:
            return self._copy_stateful(value)
        # A cycle through a mutable object may have led back here, and made the copy.
        return self._copies.setdefault(id(value), self._copy_wrapper(value))

    def _copy_wrapper(self, value: Any) -> Any:
        if isinstance(value, tuple | frozenset):
            make = getattr(value, "_make", type(value))
            return make([self._copy(item) for item in value])
        if isinstance(value, MethodType):
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if type(value) is partial:
            keywords = {name: self._copy(item) for name, item in value.keywords.items()}
            duplicate = partial(self._copy(value.func), *self.retarget(value.args), **keywords)
            vars(duplicate).update(self.retarget(vars(value)))
            return duplicate
        raise CannotRetarget(value)

    def _copy_stateful(self, value: Any) -> Any:
        contents = self._contents[id(value)]
        if id(contents.get(ORDER)) in self._affected:  # a dict with modules for keys
            raise CannotRetarget(value)
        duplicate = self._copies[id(value)] = copy.copy(value)
        if duplicate is value:
            raise CannotRetarget(value)
        affected = {key: item for key, item in contents.items() if id(item) in self._affected}
        write_contents(duplicate, {key: self._copy(item) for key, item in affected.items()})
        return duplicate

    def _copy_function(self, function: FunctionType) -> FunctionType:
        cells = list(function.__closure__ or ())
        new_cells = []
        for key, item in self._contents[id(function)].items():
            if isinstance(key, str) or id(item) not in self._affected:  # a string is an attribute
                continue
            index, *rest = key
            if rest or isinstance(index, str):  # it is a global, which others see too
                raise CannotRetarget(function)
            if id(cells[index]) not in self._copies:
                self._copies[id(cells[index])] = CellType()
                new_cells.append((self._copies[id(cells[index])], item))
            cells[index] = self._copies[id(cells[index])]

        duplicate = FunctionType(function.__code__, function.__globals__, closure=tuple(cells))
        self._copies[id(function)] = duplicate
        for cell, item in new_cells:
            cell.cell_contents = self._copy(item)
        for name in ("__module__", "__name__", "__qualname__", "__defaults__", "__kwdefaults__"):
            setattr(duplicate, name, self._copy(getattr(function, name)))
        vars(duplicate).update({name: self._copy(item) for name, item in vars(function).items()})
        return duplicate
