"""Finds the mutable objects that a patch can reach.

Every object is of one of four kinds:
- A *wrapper*, such as a tuple or a bound method, only refers to other objects.
- A *stateless* object never changes, or travels by its name so that each process has its own.
- A *stateful* object has contents that can be read in full and written in place.
- Anything else is *opaque*.
"""

import logging
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.torch_private import OPERATOR_TYPES
from . import foreign
from .contents import SCALARS
from .state import ObjectContents, is_pure_python, is_stateful, read_contents
from .tensor_memory import inner_tensors, is_composite

_STATELESS_TYPES = (
    *SCALARS,
    # Python
    Enum,
    CodeType,
    slice,
    logging.Logger,
    weakref.ref,
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    type(threading.Lock()),
    type(threading.RLock()),
    type(cache(len)),
    # numpy
    np.ufunc,
    type(np.sum),
    # torch
    torch.layout,
    torch.memory_format,
    torch.finfo,
    *OPERATOR_TYPES,
)


def is_stateless(value: object) -> bool:
    """Return whether it never changes, or travels by its name so that each process has its own."""
    if isinstance(value, FunctionType):
        return foreign.is_importable(value) and not foreign.is_local(value)
    if isinstance(value, type):
        return not foreign.is_local(value)
    if isinstance(value, Tensor):
        return value.is_meta
    if isinstance(value, ModuleType):
        return not foreign.is_local_file(value)
    return isinstance(value, _STATELESS_TYPES) or _is_immutable_builtin(type(value))


def _is_immutable_builtin(cls: Any) -> bool:
    """Return whether a class of Python's or of an extension's is hashed by value.

    By Python's rules, its instances must then keep their value.
    """
    if cls.__hash__ in (None, object.__hash__):
        return False
    return not is_pure_python(cls) or cls.__module__.partition(".")[0] in sys.stdlib_module_names


def referents_of_wrapper(value: object) -> Iterable[Any] | None:
    """Return what a wrapper refers to, or None if it is no wrapper."""
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, MethodType | staticmethod | classmethod):
        return value.__func__, getattr(value, "__self__", None)
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
        is_bound_to_instance = getattr(value, "__module__", None) is None
        return (value.__self__,) if is_bound_to_instance else ()
    if isinstance(value, partial):
        return value.func, value.args, *value.keywords.values()
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return (value.func,)
    if isinstance(value, types.MappingProxyType):
        return value.values()
    if isinstance(value, np.random.Generator):
        return (value.bit_generator,)
    if isinstance(value, Tensor) and is_composite(value):
        return inner_tensors(value)
    if recipe := foreign.recompile_recipe(value):
        _, arguments = recipe
        return arguments
    return None


def reachable(
    roots: Iterable[Any],
    stops: Callable[[Any], bool],
    on_opaque: Callable[[Any], None] = lambda value: None,
) -> Iterator[ObjectContents]:
    """Yield each stateful object that can be reached from `roots` once, with its contents.

    The search enters no object for which `stops` is true, and no layer that the host manages.
    `on_opaque` is told of each opaque object.
    """
    seen: dict[int, Any] = {}  # it holds the objects, so that their ids stay their own
    pending = list(roots)[::-1]
    while pending:
        value = pending.pop()
        if isinstance(value, SCALARS) or id(value) in seen or stops(value):
            continue
        seen[id(value)] = value

        referents = referents_of_wrapper(value)
        if referents is not None:
            pending += referents
        elif is_stateless(value) or foreign.is_managed_layer(value):
            continue
        elif is_stateful(value):
            contents = read_contents(value)
            yield ObjectContents(value, contents)
            pending += [*contents.values(), type(value)]
            if isinstance(value, FunctionType):
                pending += [value.__defaults__, *(value.__kwdefaults__ or {}).values()]
        else:
            on_opaque(value)
