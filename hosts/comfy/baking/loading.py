"""Loads a baked file. Ranks, and ComfyUI when it needs a second copy, repeat this call."""

from typing import Any

import comfy.sd
from comfy.model_patcher import ModelPatcher
from comfy.utils import load_torch_file

from ....core.base.quantization import quantization_format

_ENTRIES_WITHOUT_ATTRIBUTE = "weight_scale", "weight_scale_2", "comfy_quant"


def load_baked(path: str, options: dict[str, Any], disable_dynamic: bool = False) -> ModelPatcher:
    """Return what the stock loader makes of a file, ready to be merged with another model.

    For that, ComfyUI looks up every entry of the file as an attribute, and would fail on these.
    """
    patcher = comfy.sd.load_diffusion_model(path, options, disable_dynamic=disable_dynamic)
    # ComfyUI makes these classes anew for each model.
    layer_classes = {type(layer) for layer in patcher.model.modules() if quantization_format(layer)}
    for layer_class in layer_classes:
        for name in _ENTRIES_WITHOUT_ATTRIBUTE:
            setattr(layer_class, name, None)
    patcher.cached_patcher_init = (load_baked, (path, options))
    return patcher


def load_dequantized(
    path: str, options: dict[str, Any], disable_dynamic: bool = False
) -> ModelPatcher:
    """Return the model of a baked file with plain weights in all its layers."""
    tensors, metadata = load_torch_file(path, return_metadata=True)
    network = load_baked(path, options, disable_dynamic=True).model.diffusion_model
    for layer_path, layer in network.named_modules():
        if quantization_format(layer):
            for name in layer.state_dict().keys() - {"weight", "bias"}:
                del tensors[f"{layer_path}.{name}"]
            tensors[f"{layer_path}.weight"] = layer.weight.dequantize()
    patcher = comfy.sd.load_diffusion_model_state_dict(tensors, options, metadata, disable_dynamic)
    patcher.cached_patcher_init = (load_dequantized, (path, options))
    return patcher
