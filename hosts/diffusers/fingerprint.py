"""Fingerprints a module, to tell what has changed since ranks were given their copies."""

import hashlib
from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ...core.patches.contents import SCALARS
from ...core.patches.views import ModuleAttributes
from ...core.patches.weights import WeightKey, digests, direct_weights, weights_of
from ...core.workers.pickling import pack
from .compat import ACTIVE_ADAPTERS, ADAPTERS_DISABLED
from .model_copy import HOST_ONLY_ATTRIBUTES
from .offloading import real_weight

LORA_ATTRIBUTES = ("scaling", ACTIVE_ADAPTERS, ADAPTERS_DISABLED)
"""What switches and scales a peft layer's adapters. Ranks get these anew, with no new copy."""


def structure_fingerprint(model: nn.Module, is_state_synced: bool) -> Hashable:
    """Return something that changes when the model does, except for the numbers in its weights.

    With state sync, the run itself sends all attributes that are no plain numbers or strings.
    """
    facts: list[Any] = []
    for path, module in model.named_modules():
        attributes = ModuleAttributes(module, _is_left_out).read()
        if is_state_synced:
            attributes = {
                name: repr(value)
                for name, value in attributes.items()
                if isinstance(value, SCALARS)
            }
        processor_name = type(getattr(module, "processor", None)).__name__
        weight_names = [name for _, name, _ in direct_weights(module)]
        facts.append((path, id(type(module)), processor_name, weight_names, attributes))

    # An attribute that refers to one of the model's modules is packed as that module's path.
    modules_as_paths = {id(module): (str, path) for path, module in model.named_modules()}
    packed = pack(facts, known=modules_as_paths)
    return hashlib.sha256(packed.data).digest(), tuple(digests(packed.tensors))


def _is_left_out(attribute: str) -> bool:
    return attribute in HOST_ONLY_ATTRIBUTES or attribute in LORA_ATTRIBUTES


def weight_fingerprints(model: nn.Module) -> dict[Hashable, WeightKey]:
    """Return the place of each weight, under a fingerprint that changes with any of its bytes."""
    places = list(weights_of(model))
    weight_digests = digests(map(partial(_weight_at, model), places))
    return {(place, digest): place for place, digest in zip(places, weight_digests, strict=True)}


def _weight_at(model: nn.Module, place: WeightKey) -> Tensor:
    path, kind, name = place
    module = model.get_submodule(path)
    return real_weight(module, name, vars(module)[kind][name])
