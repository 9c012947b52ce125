"""Slices diffusers' linear layers, with their LoRAs, for tensor parallelism."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...core.models.layers import is_linear
from ...core.parallel.tensor_slices import LayerCut
from ...core.parallel.weight_shares import cut_layer


def is_peft_layer(module: nn.Module) -> bool:
    """Return whether this is peft's wrapper around a layer, which holds the layer's adapters."""
    return hasattr(module, "base_layer")


def why_not_tensor(blocks: Sequence[nn.Module]) -> str:
    """Return why these blocks can't be sliced faithfully, or an empty string if they can."""
    for block in blocks:
        for module in block.modules():
            reason = _why_not_sliceable(module)
            if reason:
                return reason
    return ""


def _why_not_sliceable(module: nn.Module) -> str:
    processor = getattr(module, "processor", None)
    if isinstance(processor, nn.Module):
        return f"its {type(processor).__name__} has weights of its own"
    if not is_linear(module):
        return ""
    if is_peft_layer(module):
        if not _has_only_plain_loras(module):
            return "an adapter other than a plain LoRA depends on whole layers"
    # diffusers' quantisers have no mark in common, but each changes one of these two classes.
    elif type(module) is not nn.Linear or type(module.weight) is not nn.Parameter:
        return f"its {type(module).__name__} layers are quantised"
    return ""


def _has_only_plain_loras(layer: Any) -> bool:
    if not hasattr(layer, "lora_A") or any(getattr(layer, "use_dora", {}).values()):
        return False
    return all(factor.bias is None for factor in layer.lora_B.values())


def cut_with_loras(layer: Any, cut: LayerCut, is_first: bool) -> None:
    """Cut a layer down to a rank's slice, and each LoRA's factor that has the cut axis."""
    base_layer = getattr(layer, "base_layer", layer)
    cut_layer(base_layer, cut, is_first)
    if base_layer is layer:
        return
    layer.out_features, layer.in_features = base_layer.weight.shape
    # A weight is `[out, in]`, its `lora_A` is `[rank, in]` and its `lora_B` is `[out, rank]`.
    factors = layer.lora_A if cut.axis else layer.lora_B
    for factor in factors.values():
        cut_layer(factor, cut, is_first)
