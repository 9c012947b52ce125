"""Describes a model for the choice of a precision. It reads none of the model's weights."""

import math
from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Any

from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.base.errors import CannotBake
from ....core.base.quantization import stored_data
from ....core.policy.baking import Candidate
from ..ranks import machine
from . import int8, timing


def check_loader(patcher: ModelPatcher) -> None:
    """Raise `CannotBake` unless ComfyUI's own classes hold the model's weights."""
    has_stock_patcher = type(patcher).__module__ == ModelPatcher.__module__
    config = getattr(patcher.model, "model_config", None)
    if not has_stock_patcher or config is None or config.custom_operations is not None:
        raise CannotBake("bake_foreign_loader", "another pack keeps its weights in its own way")


def describe(patcher: ModelPatcher, layers: Mapping[str, nn.Module]) -> Candidate:
    """Describe a model, of which these `layers` may be stored in int8."""
    why_no_int8 = ""
    if not int8.is_supported():
        why_no_int8 = "this ComfyUI is too old to load that"
    elif not layers:
        why_no_int8 = "its blocks have no layer that would get smaller"
    (usable_bytes,) = machine.usable_memory([str(patcher.load_device)])
    return Candidate(
        model_bytes=patcher.model_size(),
        int8_bytes=patcher.model_size() - sum(map(_saved_bytes, layers.values())),
        usable_bytes=usable_bytes - model_management.minimum_inference_memory(),
        has_loras=bool(patcher.patches),
        why_no_int8=why_no_int8,
        int8_speedup=partial(_int8_speedup, patcher, layers),
    )


def _saved_bytes(layer: Any) -> int:
    return stored_data(layer.weight).nbytes - math.prod(int8.shape_of(layer))


def _int8_speedup(patcher: ModelPatcher, layers: Mapping[str, nn.Module]) -> float | None:
    """Time a layer of the shape that most of the weights are in."""
    weights_by_shape: Counter[tuple[int, int]] = Counter()
    for layer in layers.values():
        weights_by_shape[int8.shape_of(layer)] += math.prod(int8.shape_of(layer))
    ((shape, _),) = weights_by_shape.most_common(1)
    layer = next(layer for layer in layers.values() if int8.shape_of(layer) == shape)
    return timing.int8_speedup(layer, patcher.load_device, patcher.model.get_dtype_inference())
