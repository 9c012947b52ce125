"""Writes a baked file, with one layer in memory at a time."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, BinaryIO

import torch
from comfy import model_management
from comfy.lora import calculate_weight
from comfy.model_patcher import ModelPatcher, get_key_weight
from torch import Tensor

from ....core.base.quantization import quantization_layout
from ....core.policy.baking import MAX_LAYER_ERROR
from ....core.storage.file_cache import Facts
from ....core.storage.tensor_file import TensorFileWriter
from . import int8
from .folding import NETWORK
from .recipe import Recipe

_INT8_ENTRIES = "weight_scale", "comfy_quant"


def write_model(
    patcher: ModelPatcher, recipe: Recipe, advance: Callable[[int], None], file: BinaryIO
) -> Facts:
    """Write the file of a recipe. `advance` is told of the recipe's tensors that are done."""
    added_names = [f"{path}.{name}" for path in recipe.int8_layers for name in _INT8_ENTRIES]
    writer = TensorFileWriter(file, [*recipe.tensors, *added_names], recipe.metadata)
    int8_layers = set(recipe.int8_layers)
    int8_count = 0
    for path, names in _names_by_layer(recipe).items():
        prefix = f"{path}." if path else ""
        entries = {}
        if path in int8_layers:
            entries = _in_int8(patcher, recipe, f"{prefix}weight")
        if entries:
            int8_count += 1
        kept_names = [name for name in names if name == "bias" or not entries]
        entries |= _in_own_precision(patcher, recipe, prefix, kept_names)
        for name, tensor in entries.items():
            writer.add(prefix + name, tensor)
        advance(len(names))
    writer.finish()
    return {"int8_layers": int8_count, "spared_layers": len(int8_layers) - int8_count}


def _names_by_layer(recipe: Recipe) -> dict[str, list[str]]:
    names = defaultdict(list)
    for full_name in recipe.tensors:
        path, _, name = full_name.rpartition(".")
        names[path].append(name)
    return names


def _in_int8(patcher: ModelPatcher, recipe: Recipe, name: str) -> dict[str, Tensor]:
    """Return the entries of a patched weight in int8, or none if it would suffer."""
    key = NETWORK + name
    stored, _, dequantize = get_key_weight(patcher.model, key)
    weight = model_management.cast_to_device(stored, patcher.load_device, torch.float32, copy=True)
    if dequantize:
        weight = dequantize(weight, inplace=True)
    weight = calculate_weight(recipe.folding.folded.get(key, []), weight, key)
    quantized = int8.quantize(weight)
    is_close = int8.relative_error(weight, quantized) <= MAX_LAYER_ERROR
    return int8.file_entries(quantized) if is_close else {}


def _in_own_precision(
    patcher: ModelPatcher, recipe: Recipe, prefix: str, names: list[str]
) -> dict[str, Tensor]:
    """Return some of a layer's entries, as ComfyUI patches them when it loads the model.

    It rounds a quantised weight at random. Rounding to the nearest would undo most of a LoRA.
    """
    entries = {name: recipe.tensors[prefix + name] for name in names}
    for name in names:
        key = NETWORK + prefix + name
        if key in recipe.folding.folded:
            weight: Any = patcher.patch_weight_to_device(
                key, patcher.load_device, return_weight=True
            )
            entries |= weight.state_dict(name) if quantization_layout(weight) else {name: weight}
    return entries
