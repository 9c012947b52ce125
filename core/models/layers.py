"""Questions about a model's layers that hold for any host."""

from torch import nn


def is_linear(module: object) -> bool:
    """By its attributes, since a host's quantised layers are no `nn.Linear`."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def size_of(module: nn.Module) -> int:
    return sum(getattr(weight, "_qdata", weight).nbytes for weight in module.parameters())
