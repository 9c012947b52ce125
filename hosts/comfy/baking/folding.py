"""Tells the weight patches that can be folded into a file from those that must stay patches."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

from comfy.lora import calculate_shape
from comfy.model_patcher import ModelPatcher, get_key_weight
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor

from ....core.patches import foreign
from ....core.patches.contents import SCALARS

NETWORK = "diffusion_model."
"""The start of the names by which a patcher knows the weights that go into the file."""

Patches = Mapping[str, list[Any]]
"""ComfyUI's patches of each weight, by its name."""


class _MayChange(Exception):
    """A patch holds another pack's code or object, which may act differently in every step."""


@dataclass(frozen=True)
class Folding:
    """How a model's weight patches divide."""

    folded: Patches
    left: Patches
    description: list[Any]
    """All that decides what the folded patches do: nested lists of scalars and tensors."""


def divide_patches(patcher: ModelPatcher) -> Folding:
    """Fold the patches of each weight if all of them are known, and leave them otherwise."""
    descriptions = {}
    for name, patches in sorted(patcher.patches.items()):
        if not name.startswith(NETWORK) or is_replaced(patcher, name):
            continue
        try:
            description = _describe(patches)
        except _MayChange:
            continue
        weight, _, _ = get_key_weight(patcher.model, name)
        if calculate_shape(patches, weight, name) == weight.shape:
            descriptions[name] = description
    return Folding(
        folded={name: patcher.patches[name] for name in descriptions},
        left={name: patcher.patches[name] for name in patcher.patches if name not in descriptions},
        description=[[name, description] for name, description in descriptions.items()],
    )


def is_replaced(patcher: ModelPatcher, name: str) -> bool:
    """Return whether a node replaces this weight, or a module that it is in, while sampling."""
    return any(f"{name}.".startswith(f"{replaced}.") for replaced in patcher.object_patches)


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor) or type(value) in SCALARS:
        return value
    if foreign.is_foreign(value):
        raise _MayChange
    if isinstance(value, list | tuple):
        return [type(value).__name__, *map(_describe, value)]
    if isinstance(value, dict):
        return _describe(sorted(value.items()))
    if isinstance(value, WeightAdapterBase):
        return [type(value).__name__, _describe(value.weights)]
    if isinstance(value, MethodType) or (isinstance(value, FunctionType) and not value.__closure__):
        return foreign.name_of(value)  # such as the one that dequantises a merged model's weight
    raise _MayChange
