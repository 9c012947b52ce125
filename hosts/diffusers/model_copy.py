"""Copies a module for ranks, without what ties it to this process."""

import copy
from typing import Any

from torch import Tensor, nn

from ...core.base.torch_private import (
    COMPILED_CALL_IMPL,
    FORWARD_HOOKS,
    FORWARD_PRE_HOOKS,
    PARAMETERS,
    SUBMODULES,
)
from ...core.patches.weights import direct_weights
from .compat import (
    ACCELERATE_HOOK,
    DIFFUSERS_HOOK_REGISTRY,
    FORWARD_UNDER_ACCELERATE,
    OUTPUT_HOOKS_INSTALLED,
)
from .offloading import real_weight

HOST_ONLY_ATTRIBUTES = {
    ACCELERATE_HOOK,
    FORWARD_UNDER_ACCELERATE,
    OUTPUT_HOOKS_INSTALLED,
    COMPILED_CALL_IMPL,
    DIFFUSERS_HOOK_REGISTRY,
    "_blockstride",
}
"""The attributes of a module that mean something only in the user's process."""


def copy_without_hooks(module: nn.Module, made: dict[int, Any]) -> Any:
    """Return a copy on the same weights, without what we and the libraries have hooked on.

    `made` collects the copies by the id of their originals, so that what was shared stays shared.
    """
    if id(module) in made:
        return made[id(module)]
    duplicate = copy.copy(module)
    made[id(module)] = duplicate
    _remove_hooks(duplicate)

    attributes = vars(duplicate)
    for kind, name, original in direct_weights(module):
        weight = real_weight(module, name, original)
        if kind == PARAMETERS and type(weight) in (nn.Parameter, Tensor):
            # With a parameter of its own, moving or cutting the copy leaves the original alone.
            parameter = nn.Parameter(weight.detach(), requires_grad=False)
            weight = made.setdefault(id(original), parameter)
        attributes[kind][name] = weight

    attributes[SUBMODULES] = {
        name: None if child is None else copy_without_hooks(child, made)
        for name, child in vars(module)[SUBMODULES].items()
    }
    return duplicate


def _remove_hooks(duplicate: nn.Module) -> None:
    """Strip a shallow copy of its hooks and replaced methods, and give it containers of its own."""
    attributes = vars(duplicate)
    for name, value in list(attributes.items()):
        replaces_method = callable(getattr(type(duplicate), name, None))
        if name in HOST_ONLY_ATTRIBUTES or replaces_method:
            del attributes[name]
        elif name.startswith((FORWARD_HOOKS, FORWARD_PRE_HOOKS)):  # the hooks, and their options
            attributes[name] = type(value)()
        elif isinstance(value, dict | set):
            attributes[name] = copy.copy(value)
