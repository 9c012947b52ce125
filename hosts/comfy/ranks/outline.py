"""Compares the host's model with the one that a rank has read from its file, since nodes may change it in place."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from ....core.patches import foreign
from ....core.patches.state import SCALARS
from ....core.patches.weights import samples

_SAMPLES = 3  # of each weight. The host may have to fetch each from the disk.
_OTHER = "other"


class Module(NamedTuple):
    kind: str
    """Empty for a layer, whose class depends on the card."""
    attributes: Mapping[str, str]
    weights: Mapping[str, tuple[torch.dtype, list[float]]]


Outline = Mapping[str, Module]


def _written(value: Any) -> str:
    plain = isinstance(value, SCALARS) or (
        isinstance(value, list | tuple) and all(isinstance(one, SCALARS) for one in value)
    )
    return repr(value) if plain else _OTHER


def outline(model: nn.Module) -> Outline:
    found = {}
    for path, module in model.named_modules():
        some = ((name, samples(one, _SAMPLES)) for name, one in module._parameters.items() if one is not None)
        weights = {
            name: (one.dtype, one.float().tolist()) for name, one in some if one is not None and one.is_floating_point()
        }
        attributes = {} if foreign.is_layer(module) else {name: _written(one) for name, one in vars(module).items()}
        found[path] = Module("" if foreign.is_layer(module) else type(module).__name__, attributes, weights)
    return found


def agree(one: Outline, other: Outline) -> bool:
    """In their layers and weights. Attributes can be sent by themselves."""
    if [(path, module.kind) for path, module in one.items()] != [(path, module.kind) for path, module in other.items()]:
        return False
    pairs = (
        (a.weights[name], b.weights[name])
        for a, b in zip(one.values(), other.values(), strict=True)
        for name in a.weights.keys() & b.weights
    )
    return all(_are_alike(*pair) for pair in pairs)


def _are_alike(one: tuple[torch.dtype, list[float]], other: tuple[torch.dtype, list[float]]) -> bool:
    """One may not have been cast yet."""
    if one[0] == other[0]:
        return repr(one) == repr(other)
    return any(torch.tensor(a[1]).to(b[0]).float().tolist() == b[1] for a, b in ((one, other), (other, one)))


def has(theirs: Outline, path: str, name: Any, value: Any) -> bool:
    """Whether a rank's module has this attribute already."""
    own = theirs[path].attributes.get(name) if path in theirs else None
    return own == _written(value) and not (own == _OTHER and callable(value) and foreign.is_foreign(value))
