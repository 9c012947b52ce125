"""Answers questions about a model's layers that hold for any host."""

from torch import Tensor, nn

from ..base.quantization import stored_data
from ..base.torch_private import FORWARD_HOOKS


def is_linear(module: object) -> bool:
    """Return whether it has a linear layer's attributes. Quantised layers may be no `nn.Linear`."""
    return hasattr(module, "in_features") and hasattr(module, "out_features")


def size_of(module: nn.Module) -> int:
    """Return how many bytes a module's parameters take, as they are stored."""
    return sum(stored_data(weight).nbytes for weight in module.parameters())


def is_nonstandard_layer(layer: object) -> bool:
    """Return whether it is a linear layer or a norm that is hooked, wrapped or quantised."""
    if not (is_linear(layer) or "Norm" in type(layer).__name__):
        return False
    weight = getattr(layer, "weight", None)
    if not isinstance(weight, Tensor):
        return is_linear(layer)  # an offloaded linear layer may have no weight yet
    has_plain_weight = type(weight) is nn.Parameter and weight.element_size() > 1
    return not has_plain_weight or bool(getattr(layer, FORWARD_HOOKS)) or "forward" in vars(layer)
