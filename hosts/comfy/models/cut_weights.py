"""Cuts ComfyUI's weights and weight patches down to a rank's share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor, nn

from ....core.base.errors import InvalidLayout
from ....core.base.quantization import (
    quantization_format,
    quantization_layout,
    quantization_params,
    stored_data,
)
from ....core.base.shards import Span, count_before, cut
from ....core.comm.layout import Layout
from ....core.models.layers import is_linear
from ....core.models.spec import ModelSpec
from ....core.parallel.tensor_slices import LayerCut, convrot_group
from ....core.parallel.weight_shares import WeightShare, compute_weight_shares, cut_layer
from ..compat import set_unquantized_shape
from .fused_layers import keep_hooks_on_fused_layers
from .patches import network_of

WeightPatch = tuple[float, Any, float, tuple[int, int, int] | None, Callable[..., Any] | None]
"""ComfyUI's `(strength, value, model_strength, offset, function)`.

An offset is `(axis, start, width)`, and limits the patch to that stretch of a fused weight.
"""
WeightPatches = Mapping[str, Sequence[WeightPatch]]
"""The patches of each weight, by the weight's name."""

_CUTTABLE_LAYOUTS = ("TensorCoreFP8", "TensorWiseINT8")
"""These have one scale for the layer, or one for each output."""
_DORA_SCALE_INDEX = {"lora": 4, "loha": 7, "lokr": 8}
"""The adapters that can be cut, with the place of the DoRA scale among their `weights`.

Without DoRA, they add something that does not depend on the weight.
"""
_LORA_MID_INDEX = 3


def shares_of(
    patcher: ModelPatcher, spec: ModelSpec, model_group: Layout, free_memory: Sequence[float]
) -> list[WeightShare]:
    """Return the share of the weights for each rank of a model group."""
    model = network_of(patcher).module
    return compute_weight_shares(model, patcher.model_size(), spec, model_group, free_memory)


def why_not_tensor(patcher: ModelPatcher, spec: ModelSpec) -> str:
    """Return why tensor parallelism can't cut this model faithfully, or "" if it can."""
    network = network_of(patcher)
    if any(patcher.injections.values()) or patcher.weight_wrapper_patches:
        return "a bypass LoRA or a weight wrapper works on whole layers"

    layers: dict[str, Any] = {}
    for stage in spec.stages:
        blocks = network.module.get_submodule(stage.blocks)
        modules = blocks.named_modules(prefix=f"{network.prefix}{stage.blocks}")
        layers |= {path: module for path, module in modules if is_linear(module)}
    try:
        for path, layer in layers.items():
            _check_cuttable(layer.weight, quantization_format(layer))
            first_output = LayerCut(0, ((0, 1),), layer.out_features)
            for patches in (patcher.patches, *patcher.hook_patches.values()):
                _cut_patches(patches.get(f"{path}.weight", ()), first_output)
    except InvalidLayout as error:
        return str(error)
    return ""


def cut_weights(layer: Any, layer_cut: LayerCut, keeps_bias: bool) -> None:
    """Cut a layer in place. Of the ranks that add their outputs up, only one `keeps_bias`."""
    cut_layer(layer, layer_cut, keeps_bias, _cut_weight)
    if isinstance(layer.weight, QuantizedTensor):
        keep_hooks_on_fused_layers()
    if layer_cut.then != "norm":
        set_unquantized_shape(layer, tuple(layer.weight.shape))


def patches_for_share(patches: WeightPatches, share: WeightShare, prefix: str) -> WeightPatches:
    """Return the patches of the weights that a rank holds, cut as those weights are."""
    other_stages = tuple(f"{prefix}{path}." for path in share.foreign)
    local_patches = {}
    for key, weight_patches in patches.items():
        path, _, name = key.removeprefix(prefix).rpartition(".")
        layer_cut = share.slices.cuts.get(path) if name in ("weight", "bias") else None
        if layer_cut is None:
            kept = weight_patches
        elif name == "bias" and layer_cut.axis != 0:  # the bias stays whole, on one rank only
            kept = weight_patches if share.first else []
        else:
            kept = _cut_patches(weight_patches, layer_cut)
        if kept and not key.startswith(other_stages):
            local_patches[key] = kept
    return local_patches


def _check_cuttable(weight: Tensor, format_name: str | None = None) -> None:
    """Raise `InvalidLayout` unless a piece of this weight is rounded as the whole is."""
    if type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point():
        return
    layout_name = quantization_layout(weight) or type(weight).__name__
    if isinstance(weight, QuantizedTensor) and layout_name.startswith(_CUTTABLE_LAYOUTS):
        return
    raise InvalidLayout(
        f"its weights are {format_name or layout_name}, whose rounding depends on whole layers"
    )


def _cut_weight(weight: Tensor, axis: int, pieces: Sequence[Span]) -> Any:
    """Return these pieces of a weight. Of a mapped file, only they are read."""
    _check_cuttable(weight)
    if not isinstance(weight, QuantizedTensor):
        return cut(weight.detach(), axis, pieces).contiguous()

    data = cut(stored_data(weight), axis, pieces).contiguous()
    params = quantization_params(weight)
    scale = params.scale
    if scale.ndim > axis and scale.shape[axis] == weight.shape[axis]:
        scale = cut(scale, axis, pieces).contiguous()
    params = dataclasses.replace(params, scale=scale, orig_shape=tuple(data.shape))
    return QuantizedTensor(data, quantization_layout(weight), params)


def _cut_patches(patches: Sequence[WeightPatch], layer_cut: LayerCut) -> list[WeightPatch]:
    """Return one weight's patches after the cut, without those that lie outside it."""
    results = [_cut_patch(patch, layer_cut) for patch in patches]
    return [patch for patch in results if patch is not None]


def _cut_patch(patch: WeightPatch, layer_cut: LayerCut) -> WeightPatch | None:
    """Return a patch after the cut, or None if its stretch of the weight lies outside the cut."""
    strength, value, model_strength, offset, function = patch
    if function is not None:
        raise InvalidLayout("a weight patch rearranges whole layers")

    value_cut = layer_cut
    if offset:
        axis, start, width = offset
        if axis == layer_cut.axis:
            pieces = _pieces_within(layer_cut.pieces, start, width)
            offset = (axis, count_before(start, layer_cut.pieces), count_before(width, pieces))
            value_cut = LayerCut(axis, pieces, width)

    if not value_cut.pieces:
        # Cut it anyway, so that every rank raises for a kind of patch that can't be cut.
        _cut_value(value, dataclasses.replace(value_cut, pieces=((0, 0),)))
        return None
    return strength, _cut_value(value, value_cut), model_strength, offset, None


def _pieces_within(pieces: Sequence[Span], start: int, width: int) -> tuple[Span, ...]:
    """Return what these pieces cover of a stretch, counted from the stretch's start."""
    clipped = [(max(low - start, 0), min(high - start, width)) for low, high in pieces]
    return tuple((low, high) for low, high in clipped if low < high)


def _cut_value(value: Any, layer_cut: LayerCut) -> Any:
    """Cut the value of a patch, which is a model merge, an adapter or a plain tensor."""
    if isinstance(value, list):
        return _cut_merge(value, layer_cut)
    if isinstance(value, WeightAdapterBase):
        return _cut_adapter(value, layer_cut)
    return _cut_tensor_patch(value, layer_cut)


def _cut_merge(merge: list[Any], layer_cut: LayerCut) -> list[Any]:
    """Cut a merge, which lists the other model's weight and then that weight's own patches."""
    (weight, convert), *patches = merge
    if layer_cut.axis != 0 and convrot_group(weight) > 1:  # the cut may fall inside a group
        weight = weight.dequantize()
    weight = _cut_weight(weight, layer_cut.axis, layer_cut.pieces)
    return [(weight, convert), *_cut_patches(patches, layer_cut)]


def _cut_tensor_patch(value: tuple[Any, ...], layer_cut: LayerCut) -> tuple[str, tuple[Any, ...]]:
    """Cut a `(kind, (tensor, ...))`, or a bare `(tensor,)`, which is a difference."""
    kind, contents = value if len(value) == 2 else ("diff", value)
    tensor, *extras = contents
    axis = layer_cut.axis
    _, end = layer_cut.pieces[-1]
    if kind not in ("diff", "set") or (tensor.ndim > axis and tensor.shape[axis] < end):
        raise InvalidLayout(f"a weight patch of the kind {kind} needs whole layers")
    return kind, (_cut_weight(tensor, axis, layer_cut.pieces), *extras)


def _cut_adapter(adapter: WeightAdapterBase, layer_cut: LayerCut) -> WeightAdapterBase:
    if adapter.name not in _DORA_SCALE_INDEX:
        raise InvalidLayout(f"its {adapter.name} adapter depends on whole layers")
    if adapter.weights[_DORA_SCALE_INDEX[adapter.name]] is not None:
        raise InvalidLayout("its DoRA adapter depends on whole layers")

    # A LoRA starts with `[outputs, rank]` and `[rank, inputs]`, so the axis also picks the factor.
    axis = layer_cut.axis
    factors = list(adapter.weights)
    is_plain_lora = adapter.name == "lora" and factors[_LORA_MID_INDEX] is None
    if is_plain_lora and factors[axis].shape[axis] == layer_cut.width:
        factors[axis] = cut(factors[axis], axis, layer_cut.pieces).contiguous()
        return type(adapter)(adapter.loaded_keys, tuple(factors))
    return _CutAfterwards(adapter.loaded_keys, (adapter, layer_cut))


class _CutAfterwards(WeightAdapterBase):  # type: ignore[misc]
    """Wraps an adapter whose factors can't be cut, such as LoKr.

    It computes the change of the whole weight, one layer at a time, and cuts that.
    """

    name = "sliced"

    def __init__(self, loaded_keys: set[str], weights: tuple[WeightAdapterBase, LayerCut]) -> None:
        self.loaded_keys = loaded_keys
        self.weights = weights

    def calculate_weight(self, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        adapter, layer_cut = self.weights
        whole_shape = list(weight.shape)
        whole_shape[layer_cut.axis] = layer_cut.width
        zeros = torch.zeros(whole_shape, dtype=weight.dtype, device=weight.device)
        change = adapter.calculate_weight(zeros, *args, **kwargs)
        return weight.add_(cut(change, layer_cut.axis, layer_cut.pieces))
