"""Cuts ComfyUI's weights and weight patches down to a rank's share."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.quant_ops import QuantizedTensor
from comfy.weight_adapter import WeightAdapterBase
from torch import Tensor, nn

from ....core.base.errors import InvalidLayout
from ....core.base.shards import Span, before, cut
from ....core.comm.layout import Layout
from ....core.models.layers import is_linear
from ....core.models.spec import ModelSpec
from ....core.parallel.tensor import Cut, convrot_group
from ....core.parallel.weight_shares import Share, cut_layer, shared_out
from .fused_layers import keep_hooks
from .patches import network

Patches = Mapping[str, Sequence[Any]]
"""ComfyUI's weight patches, by the weight's name."""
_SLICED = "TensorCoreFP8", "TensorWiseINT8"  # one scale for the layer, or one for each output
_DORA_AT = {
    "lora": 4,
    "loha": 7,
    "lokr": 8,
}  # without DoRA, these add something that does not depend on the weight


def shares_of(
    patcher: ModelPatcher, spec: ModelSpec, model_group: Layout, rooms: Sequence[float]
) -> list[Share]:
    return shared_out(network(patcher)[0], patcher.model_size(), spec, model_group, rooms)


def why_not_tensor(patcher: ModelPatcher, spec: ModelSpec) -> str:
    """Empty if the model can be sliced faithfully."""
    model, prefix = network(patcher)
    if any(patcher.injections.values()) or patcher.weight_wrapper_patches:
        return "a bypass LoRA or a weight wrapper works on whole layers"
    blocks = {f"{prefix}{stage.blocks}": model.get_submodule(stage.blocks) for stage in spec.stages}
    layers = {
        path: m
        for top, one in blocks.items()
        for path, m in one.named_modules(prefix=top)
        if is_linear(m)
    }
    try:
        for path, layer in layers.items():
            _check(layer.weight, getattr(layer, "quant_format", None))
            whole = Cut(0, ((0, 1),), layer.out_features)
            for patches in (patcher.patches, *patcher.hook_patches.values()):
                for patch in patches.get(f"{path}.weight", ()):
                    _cut_patch(patch, whole)
    except InvalidLayout as error:
        return str(error)
    return ""


def _check(weight: Any, kind: str | None = None) -> None:
    plain = type(weight) in (Tensor, nn.Parameter) and weight.is_floating_point()
    if not (
        plain or (isinstance(weight, QuantizedTensor) and weight._layout_cls.startswith(_SLICED))
    ):
        kind = kind or getattr(weight, "_layout_cls", type(weight).__name__)
        raise InvalidLayout(f"its weights are {kind}, whose rounding depends on whole layers")


def _cut_weight(weight: Any, axis: int, pieces: Sequence[Span]) -> Any:
    """Of a mapped file, this reads only the pieces."""
    _check(weight)
    if not isinstance(weight, QuantizedTensor):
        return cut(weight.detach(), axis, pieces).contiguous()
    data, scale = cut(weight._qdata, axis, pieces).contiguous(), weight._params.scale
    if scale.ndim > axis and scale.shape[axis] == weight.shape[axis]:
        scale = cut(scale, axis, pieces).contiguous()
    params = dataclasses.replace(weight._params, scale=scale, orig_shape=tuple(data.shape))
    return QuantizedTensor(data, weight._layout_cls, params)


def cut_weights(layer: Any, one: Cut, first: bool) -> None:
    cut_layer(layer, one, first, _cut_weight)
    if isinstance(layer.weight, QuantizedTensor):
        keep_hooks()
    if one.then != "norm":
        layer._orig_shape = tuple(layer.weight.shape)


def own_patches(patches: Patches, share: Share, prefix: str) -> Patches:
    foreign, own = tuple(f"{prefix}{path}." for path in share.foreign), {}
    for key, some in patches.items():
        path, _, name = key.removeprefix(prefix).rpartition(".")
        one = share.slices.cuts.get(path) if name in ("weight", "bias") else None
        if one and one.axis and name == "bias":
            some = some if share.first else []
        elif one:
            some = [patch for patch in (_cut_patch(patch, one) for patch in some) if patch]
        if some and not key.startswith(foreign):
            own[key] = some
    return own


def _cut_patch(patch: Any, one: Cut) -> Any:
    """None if it lies outside the cut: a patch may cover only a stretch of a fused weight."""
    strength, value, kept, stretch, function = patch
    if function is not None:
        raise InvalidLayout("a weight patch rearranges whole layers")
    if stretch and stretch[0] == one.axis:
        _, start, width = stretch
        inside = [(max(low - start, 0), min(high - start, width)) for low, high in one.pieces]
        pieces = tuple((low, high) for low, high in inside if low < high)
        stretch, one = (
            (one.axis, before(start, one.pieces), before(width, pieces)),
            Cut(one.axis, pieces, width),
        )
    value = _cut_value(value, one if one.pieces else dataclasses.replace(one, pieces=((0, 0),)))
    return (strength, value, kept, stretch, None) if one.pieces else None


def _cut_value(value: Any, one: Cut) -> Any:
    if isinstance(value, list):  # a merge: the other model's weight, and its own patches
        (weight, convert), *patches = value
        own = (_cut_patch(patch, one) for patch in patches)
        if one.axis and convrot_group(weight) > 1:  # it may be cut inside a group
            weight = weight.dequantize()
        return [(_cut_weight(weight, one.axis, one.pieces), convert), *filter(None, own)]
    if not isinstance(value, WeightAdapterBase):
        kind, (tensor, *rest) = value if len(value) == 2 else ("diff", value)
        if kind not in ("diff", "set") or (
            tensor.ndim > one.axis and tensor.shape[one.axis] < one.pieces[-1][1]
        ):
            raise InvalidLayout(f"a weight patch of the kind {kind} needs whole layers")
        return kind, (_cut_weight(tensor, one.axis, one.pieces), *rest)
    if value.name not in _DORA_AT or value.weights[_DORA_AT[value.name]] is not None:
        raise InvalidLayout(
            f"its {'DoRA' if value.name in _DORA_AT else value.name} adapter depends on whole layers"
        )
    factors = list(value.weights)
    if (
        value.name == "lora"
        and factors[3] is None
        and factors[one.axis].shape[one.axis] == one.width
    ):
        factors[one.axis] = cut(factors[one.axis], one.axis, one.pieces).contiguous()
        return type(value)(value.loaded_keys, tuple(factors))
    return _CutAfterwards(value.loaded_keys, (value, one))


class _CutAfterwards(WeightAdapterBase):  # type: ignore[misc]
    """For an adapter whose factors can't be cut, such as LoKr: its whole change is made, one layer at a time."""

    name = "sliced"

    def __init__(self, loaded_keys: Any, weights: tuple[Any, Cut]) -> None:
        self.loaded_keys, self.weights = loaded_keys, weights

    def calculate_weight(self, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        (adapter, one), shape = self.weights, list(weight.shape)
        shape[one.axis] = one.width
        change = adapter.calculate_weight(
            torch.zeros(shape, dtype=weight.dtype, device=weight.device), *args, **kwargs
        )
        return weight.add_(cut(change, one.axis, one.pieces))
