"""Describes a model fully enough to tell whether a rank's copy is what the host holds."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import NamedTuple

import torch
from torch import nn

from ....core.patches import foreign
from ....core.patches.contents import GONE, SCALARS, Contents
from ....core.patches.views import ModuleAttributes
from ....core.patches.weights import WeightKey, digests, direct_weights, weights_of
from ..compat import FULL_PRECISION_MATMUL, is_dynamic_vram_handle
from ..models import kv_stores

_BOOKKEEPING = {
    "weight_function",
    "bias_function",
    "seed_key",
    "factory_kwargs",
    "model_loaded_weight_memory",
    "model_lowvram",
    "model_offload_buffer_memory",
    "lowvram_patch_counter",
    "current_weight_patches_uuid",
    "device",
    FULL_PRECISION_MATMUL,
    *kv_stores.MODEL_ATTRIBUTES,
}

PendingCasts = Mapping[nn.Module, Mapping[str, torch.dtype]]
"""The dtypes that some weights are yet to get, by module and name."""


class ModuleEntry(NamedTuple):
    """One module of a model's tree."""

    path: str
    class_name: str
    weight_names: tuple[str, ...]


@dataclass(frozen=True)
class Fingerprint:
    """A model's structure, settings and weights, in a form that can be sent and compared."""

    structure: tuple[ModuleEntry, ...]
    attributes: Mapping[str, Mapping[str, str | None]]
    """For each module's path, what `_describe` makes of its attributes."""
    weights: Mapping[WeightKey, Hashable]
    """The digest of each weight."""


def take_fingerprint(model: nn.Module, casts: PendingCasts) -> Fingerprint:
    """Return the fingerprint that a model will have after these casts."""
    return Fingerprint(structure_of(model), attributes_of(model), digests_of(model, casts))


def is_bookkeeping(name: str) -> bool:
    """Return whether ComfyUI keeps this attribute on a module for loading, or for one run."""
    return is_dynamic_vram_handle(name) or "comfy_" in name or name in _BOOKKEEPING


def structure_of(model: nn.Module) -> tuple[ModuleEntry, ...]:
    """Return an entry for each module."""
    entries = []
    for path, module in model.named_modules():
        module_class = type(module)
        if foreign.is_foreign(module_class):
            class_name = f"{module_class.__module__}.{module_class.__qualname__}"
        else:  # the rest of the name of one of ComfyUI's classes depends on the card
            class_name = module_class.__name__
        weight_names = sorted(name for _, name, _ in direct_weights(module))
        entries.append(ModuleEntry(path, class_name, tuple(weight_names)))
    return tuple(entries)


def digests_of(model: nn.Module, casts: PendingCasts | None = None) -> dict[WeightKey, Hashable]:
    """Return a digest of every byte of each weight, as it will be after these casts."""
    weights = weights_of(model)
    dtypes = []
    if casts:
        modules = dict(model.named_modules())
        dtypes = [casts.get(modules[path], {}).get(name) for path, _, name in weights]
    return dict(zip(weights, digests(weights.values(), dtypes), strict=True))


def attributes_of(model: nn.Module) -> dict[str, dict[str, str | None]]:
    """Return a description of each attribute of each module, but for ComfyUI's bookkeeping."""
    descriptions = {}
    for path, module in model.named_modules():
        attributes = ModuleAttributes(module, is_bookkeeping).read()
        descriptions[path] = {
            name: _describe(value) for name, value in attributes.items() if isinstance(name, str)
        }
    return descriptions


def attributes_on_rank(rank_fingerprint: Fingerprint, path: str, on_host: Contents) -> Contents:
    """Return the attributes that a module has on a rank, to compare with those `on_host`.

    Each is the host's own value if it is known to be the same, and else an object equal to nothing.
    """
    attributes: Contents = {}
    for name, description in rank_fingerprint.attributes.get(path, {}).items():
        value = on_host.get(name, GONE)
        is_same = description is not None and description == _describe(value)
        attributes[name] = value if is_same else object()
    return attributes


def _describe(value: object) -> str | None:
    """Return a text that says all about an immutable value, or None for any other value."""
    if isinstance(value, (*SCALARS, torch.device)):
        return repr(value)
    if isinstance(value, tuple):
        items = [_describe(item) for item in value]
        return None if None in items else f"{type(value).__name__}{items}"
    if isinstance(value, type | FunctionType):
        is_known_by_name = isinstance(value, type) or foreign.is_importable(value)
        if is_known_by_name and not foreign.is_foreign(value):
            return f"{value.__module__}.{value.__qualname__}"
    return None
