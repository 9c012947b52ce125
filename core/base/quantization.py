"""Questions about quantised weights, and the one place that names their private attributes."""

from typing import Any

from torch import Tensor, nn


def stored_data(weight: Tensor) -> Tensor:
    """Return the tensor that holds a weight's numbers, which is the weight unless it
    is quantised.
    """
    data: Tensor = getattr(weight, "_qdata", weight)
    return data


def quantization_params(weight: Tensor) -> Any:
    """Return a quantised weight's scales and settings, or None for a plain weight."""
    return getattr(weight, "_params", None)


def quantization_layout(weight: Tensor) -> str | None:
    """Return the name of a quantised weight's layout, or None for a plain weight."""
    return getattr(weight, "_layout_cls", None)


def quantization_format(layer: nn.Module) -> str | None:
    """Return the format that a layer was loaded in, such as `nvfp4`, or None for a plain layer."""
    return getattr(layer, "quant_format", None)


def is_paged(layer: object) -> bool:
    """Return whether this is a layer under ComfyUI's dynamic VRAM, which keeps its pages in `_v`.

    Reading a tensor that such a layer holds may end the process.
    """
    return isinstance(layer, nn.Module) and "_v" in vars(layer)


def may_be_quantized(layer: nn.Module) -> bool:
    """Return False only for a layer whose weight is surely plain, whoever may have quantised it."""
    weight = getattr(layer, "weight", None)
    if type(weight) is not nn.Parameter:
        return True
    return weight.element_size() == 1 or hasattr(layer, "quant_format")


def has_format_attribute(layer: nn.Module) -> bool:
    """Return whether a layer was made for quantised weights. Its format may still be None."""
    return hasattr(layer, "quant_format")
