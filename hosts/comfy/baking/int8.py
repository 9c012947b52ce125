"""ComfyUI's int8 format: which layers suit it, and what it does to their weights."""

import json

import torch
from comfy import quant_ops
from torch import Tensor, nn

from ....core.base.quantization import quantization_format
from ..compat import insists_on_full_precision

FORMAT = "int8_tensorwise"
_GROUP_SIZES = 256, 64, 16
"""So many inputs are rotated together, which evens out large weights. The first is the fastest."""
_MIN_WIDTH = 64
"""A narrower layer, such as a router, is quick anyway, and tends to be delicate."""
_CONVERTIBLE_FORMATS = None, "float8_e4m3fn", "float8_e5m2"


def is_supported() -> bool:
    """Return whether this ComfyUI can load the format."""
    return FORMAT in quant_ops.QUANT_ALGOS


def suitable_layers(network: nn.Module) -> dict[str, nn.Module]:
    """Return the linear layers inside blocks that could be stored in int8, by their paths."""
    in_blocks = {
        layer
        for blocks in network.modules()
        if isinstance(blocks, nn.ModuleList)
        for layer in blocks.modules()
    }
    return {
        path: layer
        for path, layer in network.named_modules()
        if layer in in_blocks and _is_suitable(layer)
    }


def _is_suitable(layer: nn.Module) -> bool:
    if type(layer).__name__ != "Linear" or not hasattr(layer, "comfy_cast_weights"):
        return False
    if (
        layer.weight is None
        or hasattr(layer, "pre_quant_scale")
        or insists_on_full_precision(layer)
    ):
        return False
    outputs, inputs = shape_of(layer)
    has_suitable_shape = min(outputs, inputs) >= _MIN_WIDTH and inputs % _GROUP_SIZES[-1] == 0
    return has_suitable_shape and quantization_format(layer) in _CONVERTIBLE_FORMATS


def shape_of(layer: nn.Module) -> tuple[int, int]:
    """Return a linear layer's `[outputs, inputs]`, without touching its weight."""
    return vars(layer)["out_features"], vars(layer)["in_features"]


def quantize(weight: Tensor) -> Tensor:
    """Return a weight of `[outputs, inputs]` as a quantised tensor."""
    quantized: Tensor = quant_ops.QuantizedTensor.from_float(
        weight,
        quant_ops.QUANT_ALGOS[FORMAT]["comfy_tensor_layout"],
        is_weight=True,
        per_channel=True,
        convrot=True,
        convrot_groupsize=_group_size(weight),
    )
    return quantized


def file_entries(quantized: Tensor) -> dict[str, Tensor]:
    """Return what a model's file holds of a quantised weight, by the names within its layer."""
    description = {"format": FORMAT, "convrot": True, "convrot_groupsize": _group_size(quantized)}
    description_bytes = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    return {**quantized.state_dict("weight"), "comfy_quant": description_bytes}  # type: ignore[attr-defined]


def relative_error(weight: Tensor, quantized: Tensor) -> float:
    """Return the rounding error, as a share of the weights of a typical input.

    A few huge columns set the step for all. They would hide that harm in a plain relative norm.
    """
    error = (quantized.dequantize() - weight).square_().mean().sqrt()
    typical_weight = weight.square().mean(dim=0).median().sqrt()
    return float(error / typical_weight) if error else 0.0


def _group_size(weight: Tensor) -> int:
    return next(size for size in _GROUP_SIZES if weight.shape[1] % size == 0)
