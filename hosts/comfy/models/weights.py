"""What skipping and splitting must mind in the way that ComfyUI keeps weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from comfy import ops
from comfy.cli_args import args
from torch import Tensor, nn

from ....core.comm.group import Group
from ....core.comm.layout import SEQUENCE
from ....core.comm.mesh import Mesh
from ....core.models.block_hooks import wrapped
from ....core.models.spec import ModelSpec

_NVFP4_RANGE = 448.0 * 6.0  # the largest block scale times the largest element
_HANDLES = re.compile(
    r"_v(_.*)?|_pins?(_.*)?|_prefetch.*|_comfy_graph|dynamic_(vbars|pins|patchers)|.*_lowvram_function"
)


@cache
def is_handle(attribute: str) -> bool:
    """Return whether dynamic VRAM leaves a module's attribute there, for the memory of this process alone."""
    return bool(_HANDLES.fullmatch(attribute))


def reserving(model: nn.Module, size: float) -> AbstractContextManager[None]:
    """Adds so many bytes to what ComfyUI expects the model's work to need."""
    return wrapped(
        model, lambda stock, *args, **kwargs: stock(*args, **kwargs) + size, "memory_required"
    )


@contextmanager
def unfetched(
    model: nn.Module, spec: ModelSpec, skips: Callable[[nn.Module], bool]
) -> Iterator[None]:
    """Some models fetch a block's offloaded weights before they call it, by its `modules()`. A skipped one has none."""

    def modules(block: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return iter(()) if skips(block) else stock(*args, **kwargs)

    with ExitStack() as stack:
        for _, block in spec.blocks(model):
            stack.enter_context(wrapped(block, partial(modules, block), "modules"))
        yield


@contextmanager
def fetched_once() -> Iterator[None]:
    """Each layer keeps a copy of what ComfyUI first gives it, since the buffer that holds that is soon used again."""
    kept: dict[nn.Module, list[Any]] = {}

    def cast(
        stock: Callable[..., Any], layer: Any, *args: Any, offloadable: bool = False, **kwargs: Any
    ) -> Any:
        if layer not in kept:
            *given, stream = stock(layer, *args, offloadable=True, **kwargs)
            own = layer.weight, getattr(layer, "bias", None)
            kept[layer] = [
                new if new is None or new is old else new.clone()
                for new, old in zip(given, own, strict=True)
            ]
            ops.uncast_bias_weight(layer, *given, stream)
        return (*kept[layer], None) if offloadable else tuple(kept[layer])

    with wrapped(ops, cast, "cast_bias_weight"):
        yield


@contextmanager
def unrecorded() -> Iterator[None]:
    """The Comfy compiler records each block's allocations, which must repeat, and none may outlive the call."""
    before, args.disable_comfy_compiler = getattr(args, "disable_comfy_compiler", False), True
    try:
        yield
    finally:
        args.disable_comfy_compiler = before


def self_scaling(blocks: Sequence[nn.Module], group: Group) -> list[nn.Module]:
    """The layers that quantise their input by its own largest value, which depends on all rows."""
    modules = (module for block in blocks for module in block.modules())
    layers = [
        m
        for m in modules
        if getattr(m, "quant_format", None) == "nvfp4" and getattr(m, "input_scale", None) is None
    ]
    quantising = sum(not layer._full_precision_mm for layer in layers)  # that depends on the card
    return (
        layers if layers and group.sum(torch.tensor(quantising, device=group.device)).item() else []
    )


@contextmanager
def scaled_together(layers: list[nn.Module], mesh: Mesh) -> Iterator[None]:
    def forward(layer: Any, stock: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        smoothing = getattr(layer, "pre_quant_scale", None)
        largest = (x if smoothing is None else x * smoothing.to(x)).abs().amax()
        mesh.meet("scale") if mesh.meet else None
        vars(layer)["input_scale"] = mesh.group(*SEQUENCE).stack(largest).amax() / _NVFP4_RANGE
        try:
            return stock(x, *args, **kwargs)
        finally:
            del vars(layer)["input_scale"]

    with ExitStack() as stack:
        for layer in layers:
            stack.enter_context(wrapped(layer, partial(forward, layer)))
        yield
