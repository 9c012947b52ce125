"""Adapts the way in which ComfyUI keeps and casts weights to blocks that are skipped or split."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from comfy import ops
from comfy.cli_args import args as comfy_args
from torch import Tensor, nn

from ....core.base.quantization import quantization_format
from ....core.comm.group import Group
from ....core.comm.layout import SEQUENCE
from ....core.comm.mesh import Mesh
from ....core.models.block_hooks import wrapped
from ....core.models.spec import ModelSpec
from ..compat import FULL_PRECISION_MATMUL

_NVFP4_RANGE = 448.0 * 6.0  # the largest block scale times the largest element


def reserving_memory(model: nn.Module, size: float) -> AbstractContextManager[None]:
    """Add `size` bytes to what ComfyUI expects the model's work to need."""

    def memory_required(stock: Callable[..., float], *args: Any, **kwargs: Any) -> float:
        return stock(*args, **kwargs) + size

    return wrapped(model, memory_required, "memory_required")


@contextmanager
def without_prefetching_skipped(
    model: nn.Module, spec: ModelSpec, is_skipped: Callable[[nn.Module], bool]
) -> Iterator[None]:
    """Keep ComfyUI from fetching the offloaded weights of a block that will be skipped.

    Some models fetch them before they call the block, by its `modules()`. A skipped one lists none.
    """

    def modules(block: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return iter(()) if is_skipped(block) else stock(*args, **kwargs)

    with ExitStack() as stack:
        for _, block in spec.blocks(model):
            stack.enter_context(wrapped(block, partial(modules, block), "modules"))
        yield


@contextmanager
def caching_cast_weights() -> Iterator[None]:
    """Have ComfyUI fetch and cast each layer's weights only once, however often the layer runs."""
    cached: dict[nn.Module, tuple[Tensor | None, Tensor | None]] = {}

    def cast_bias_weight(
        stock: Callable[..., Any], layer: Any, *args: Any, offloadable: bool = False, **kwargs: Any
    ) -> Any:
        if layer not in cached:
            weight, bias, stream = stock(layer, *args, offloadable=True, **kwargs)
            weight_copy = _copy_if_cast(weight, layer.weight)
            bias_copy = _copy_if_cast(bias, getattr(layer, "bias", None))
            cached[layer] = weight_copy, bias_copy
            ops.uncast_bias_weight(layer, weight, bias, stream)
        if offloadable:  # the caller also expects a stream to wait for
            return (*cached[layer], None)
        return cached[layer]

    with wrapped(ops, cast_bias_weight, "cast_bias_weight"):
        yield


def _copy_if_cast(tensor: Tensor | None, original: Tensor | None) -> Tensor | None:
    """Copy a weight that ComfyUI has cast, since the buffer that holds it is soon used again."""
    if tensor is None or tensor is original:
        return tensor
    return tensor.clone()


@contextmanager
def without_comfy_compiler() -> Iterator[None]:
    """Switch the Comfy compiler off.

    It records each block's allocations, which must repeat, and none of which may outlive the call.
    """
    was_disabled = getattr(comfy_args, "disable_comfy_compiler", False)
    comfy_args.disable_comfy_compiler = True
    try:
        yield
    finally:
        comfy_args.disable_comfy_compiler = was_disabled


def self_scaling_layers(blocks: Sequence[nn.Module], group: Group) -> list[nn.Module]:
    """Return the layers that quantise their input by its largest value, across all tokens.

    Whether they quantise at all depends on the card, so the ranks of the group decide together.
    """
    layers: list[nn.Module] = []
    for block in blocks:
        layers.extend(filter(_lacks_input_scale, block.modules()))
    if not layers:
        return []
    quantizing_here = sum(not getattr(layer, FULL_PRECISION_MATMUL) for layer in layers)
    quantizing_anywhere = group.sum(torch.tensor(quantizing_here, device=group.device)).item()
    return layers if quantizing_anywhere else []


def _lacks_input_scale(layer: nn.Module) -> bool:
    return quantization_format(layer) == "nvfp4" and getattr(layer, "input_scale", None) is None


@contextmanager
def sharing_input_scales(layers: list[nn.Module], mesh: Mesh) -> Iterator[None]:
    """Have these layers scale their input by the largest value in all ranks' token shards."""

    def forward(
        layer: nn.Module, stock: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        smoothing = getattr(layer, "pre_quant_scale", None)
        local_max = (x if smoothing is None else x * smoothing.to(x)).abs().amax()
        if mesh.meet:
            mesh.meet("scale")
        global_max = mesh.group(*SEQUENCE).stack(local_max).amax()
        vars(layer)["input_scale"] = global_max / _NVFP4_RANGE
        try:
            return stock(x, *args, **kwargs)
        finally:
            del vars(layer)["input_scale"]

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(wrapped(layer, partial(forward, layer)))
        yield
