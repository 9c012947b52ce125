"""Reads the arguments of a call to a diffusers model."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

Arguments = Mapping[str, Any]
"""The arguments of a model call, by name."""


def parameter_names(module: nn.Module) -> list[str]:
    """Return the names of the parameters of a module's `forward`, without `self`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def arguments_by_name(module: nn.Module, args: Sequence[Any], kwargs: Arguments) -> dict[str, Any]:
    """Return all of a call's arguments by name, in the order of the module's signature."""
    names = parameter_names(module)
    arguments = dict(zip(names[: len(args)], args, strict=True), **kwargs)
    in_signature_order = {name: arguments[name] for name in names if name in arguments}
    return in_signature_order | arguments


def first_tensor(value: Any) -> Any:
    """Return the first tensor in nested containers, or None. Of a call's, that is the latent."""
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, Mapping | list | tuple):
        return None
    for item in value.values() if isinstance(value, Mapping) else value:
        tensor = first_tensor(item)
        if tensor is not None:
            return tensor
    return None


def fills_kv_cache(arguments: Arguments) -> bool:
    """Return whether this call stores keys and values in its `kv_cache` for later calls."""
    return arguments.get("kv_cache_mode") == "extract"
