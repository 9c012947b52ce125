"""Describes a model fully enough to tell whether a rank's copy, read from the file, is what the host holds."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ....core.patches import foreign
from ....core.patches.state import GONE, SCALARS, Attributes, Contents
from ....core.patches.weights import Place, digests, own_tensors, weights_of
from ..models import own_caches
from ..models.weights import is_handle

_BOOKKEEPING = {
    "weight_function",
    "bias_function",
    "seed_key",
    "factory_kwargs",
    *own_caches.ATTRIBUTES,
}
_BOOKKEEPING |= {"_full_precision_mm"}  # it depends on the card
_BOOKKEEPING |= {"model_loaded_weight_memory", "model_lowvram", "model_offload_buffer_memory"}
_BOOKKEEPING |= {"lowvram_patch_counter", "current_weight_patches_uuid", "device"}
Layers = tuple[tuple[str, str, tuple[str, ...]], ...]
"""Each module's path, its class, and the names of its weights."""
Casts = Mapping[nn.Module, Mapping[str, torch.dtype]]
"""The dtypes that some weights are yet to get."""


@dataclass(frozen=True)
class Fingerprint:
    layers: Layers
    attributes: Mapping[str, Mapping[str, str | None]]
    """For each module, what `written` makes of its attributes."""
    weights: Mapping[Place, Hashable]


def is_bookkeeping(name: str) -> bool:
    """Return whether ComfyUI keeps an attribute on a module for loading it, or for one process's run."""
    return is_handle(name) or "comfy_" in name or name in _BOOKKEEPING


def written(value: Any) -> str | None:
    """Return a text that says all about a value that can't change, or None for any other."""
    if isinstance(value, (*SCALARS, torch.device)):
        return repr(value)
    if isinstance(value, tuple):
        items = list(map(written, value))
        return None if None in items else f"{type(value).__name__}{items}"
    is_code = isinstance(value, type) or (
        isinstance(value, FunctionType) and foreign.is_importable(value)
    )
    return (
        f"{value.__module__}.{value.__qualname__}"
        if is_code and not foreign.is_foreign(value)
        else None
    )


def layers_of(model: nn.Module) -> Layers:
    """ComfyUI's own classes go by their last name, since the rest depends on the card."""
    found = []
    for path, module in model.named_modules():
        kind = type(module)
        name = (
            f"{kind.__module__}.{kind.__qualname__}" if foreign.is_foreign(kind) else kind.__name__
        )
        found.append((path, name, tuple(sorted(weight for _, weight, _ in own_tensors(module)))))
    return tuple(found)


def digests_of(model: nn.Module, casts: Casts | None = None) -> dict[Place, Hashable]:
    """Return a digest of every byte of each weight."""
    modules = dict(model.named_modules())
    weights = weights_of(model)
    dtypes = [casts.get(modules[path], {}).get(name) for path, _, name in weights] if casts else []
    return dict(zip(weights, digests(weights.values(), dtypes), strict=True))


def attributes_of(model: nn.Module) -> dict[str, dict[str, str | None]]:
    found = {}
    for path, module in model.named_modules():
        attributes = Attributes(module, is_bookkeeping).read()
        found[path] = {
            name: written(value) for name, value in attributes.items() if isinstance(name, str)
        }
    return found


def outline(model: nn.Module, casts: Casts) -> Fingerprint:
    return Fingerprint(layers_of(model), attributes_of(model), digests_of(model, casts))


def on_ranks(theirs: Fingerprint, path: str, own: Contents) -> Contents:
    """Return a rank's attributes of a module: the host's `own` value where that is the same, and else a new object."""
    found: Contents = {}
    for name, text in theirs.attributes.get(path, {}).items():
        value = own.get(name, GONE)
        found[name] = value if text is not None and text == written(value) else object()
    return found
