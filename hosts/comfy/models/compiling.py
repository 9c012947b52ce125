"""Supports compiling ComfyUI's blocks: what stays outside their graphs, and how it is reached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import torch
from comfy import model_prefetch
from comfy.ldm.modules import attention
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....core.base.quantization import has_format_attribute, is_paged
from ....core.models.compiled import Compiler, CompileSettings, is_compiled
from ....core.models.graph_exits import GraphExit, call_between_graphs
from ....core.models.layers import is_linear, is_nonstandard_layer
from ....core.patches import foreign
from ....core.patches.state import names_in
from ..compat import AttentionFunction
from . import patches
from .backends import OVERRIDE, PREFERRED, Options, Override
from .fused_layers import is_fused_mlp

STOCK_KEY = "torch.compile"
"""The key of the wrapper that ComfyUI's own compile helper adds."""
_STOCK_SETTINGS = "torch_compile_kwargs"
"""The key of that helper's settings in the model's options."""
_MAX_BACKEND_LENGTH = 100


def stock_settings(model_options: Mapping[str, Any]) -> CompileSettings | None:
    """Return the settings of TorchCompileModel, or of another node that uses ComfyUI's helper."""
    settings = model_options.get(_STOCK_SETTINGS)
    if settings is None:
        return None
    backend = str(settings["backend"])[:_MAX_BACKEND_LENGTH]
    autotune = "max-autotune" in str(settings.get("mode"))
    return CompileSettings(backend, autotune, settings.get("dynamic"))


def has_compiled_parts(patcher: ModelPatcher) -> bool:
    """Return whether any node has applied torch.compile to the model, or to parts of it."""
    if _STOCK_SETTINGS in patcher.model_options:
        return True
    if any(is_compiled(patch) for patch in patcher.object_patches.values()):
        return True
    with patches.without_object_patches(patcher):
        return is_compiled(patcher.model.diffusion_model)


def uses_comfy_compiler(model: nn.Module, device: torch.device) -> bool:
    """Return whether a newer ComfyUI will record this model's allocations.

    Each model starts the recording in its own code, so this searches the model's methods.
    """
    is_enabled = getattr(model_prefetch, "malloc_graph_enabled", None)
    if not (is_enabled and is_enabled(device)):
        return False
    for module_class in foreign.classes_of(model.modules()):
        if any(_starts_recording(member) for member in vars(module_class).values()):
            return True
    return False


def _starts_recording(member: object) -> bool:
    if not isinstance(member, FunctionType):
        return False
    return any(name.startswith("malloc_graph") for name in names_in(member.__code__))


def is_opaque(device: torch.device, layer: nn.Module) -> bool:
    """Return whether a layer must run outside the graph.

    Besides the reasons of any host, ComfyUI may offload a layer, or patch it as it runs.
    """
    is_linear_or_norm = is_linear(layer) or "Norm" in type(layer).__name__
    if not is_linear_or_norm or getattr(layer, "weight", None) is None:
        return is_nonstandard_layer(layer) or is_fused_mlp(layer)
    is_patched = getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None)
    is_offloaded = layer.weight.device != device or is_paged(layer)
    return bool(
        is_nonstandard_layer(layer) or is_patched or is_offloaded or has_format_attribute(layer)
    )


@dataclass(frozen=True)
class _GraphBreak:
    """Calls one of the compiler's jobs between two graphs, so it may take any arguments."""

    job: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return call_between_graphs(self.job, *args, **kwargs)


@dataclass(frozen=True)
class _GraphOverride:
    """The attention override that a graph sees. It passes the call on to eager code."""

    graph_exit: GraphExit

    def __call__(
        self,
        stock: AttentionFunction,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Any = None,
        **kwargs: Any,
    ) -> Any:
        del kwargs["transformer_options"]
        if PREFERRED in kwargs:  # it differs from layer to layer, so it can't be a constant
            graph_break = _GraphBreak(self.graph_exit.job)
            return graph_break(q, k, v, stock=stock.__name__, heads=heads, mask=mask, **kwargs)

        if kwargs.get("skip_reshape"):
            batch, _, tokens, dim = q.shape
        else:
            batch, tokens = q.shape[:2]
            dim = q.shape[2] // heads
        if kwargs.get("skip_output_reshape"):
            output_shape = [batch, heads, tokens, dim]
        else:
            output_shape = [batch, tokens, heads * dim]

        # The keywords must be literals, so the dtype becomes a flag, and a mask joins the tensors.
        kwargs["attn_precision"] = kwargs.get("attn_precision") == torch.float32
        tensors = [q, k, v]
        if isinstance(mask, Tensor):
            tensors.append(mask)
            mask = None
        return self.graph_exit(
            tensors, output_shape, stock=stock.__name__, heads=heads, mask=mask, **kwargs
        )


class AttentionExits:
    """Makes every attention of one model call leave the compiled graph, and run eagerly."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler = compiler
        self._mask_functions: dict[str, AttentionFunction] = {}
        """A model's spec may turn a mask into a function, which a graph knows only by its name."""
        compiler.before = self._prepare_arguments

    def through(self, name: str, override: Override | None, options: Options) -> Override:
        """Return the override through which the graph's attention `name` reaches `override`."""
        job = partial(self._attend_eagerly, override, options)
        return _GraphOverride(self._compiler.exit(f"attention {name}", job))

    def _attend_eagerly(
        self,
        override: Override | None,
        options: Options,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask_tensor: Tensor | None = None,
        /,
        *,
        stock: str,
        heads: int,
        **kwargs: Any,
    ) -> Any:
        """Rebuild the call that a `_GraphOverride` took apart, and make it."""
        if mask_tensor is not None:
            kwargs["mask"] = mask_tensor
        else:
            kwargs["mask"] = self._mask_functions.get(kwargs["mask"], kwargs["mask"])
        kwargs["attn_precision"] = torch.float32 if kwargs.get("attn_precision") else None
        kwargs["transformer_options"] = options

        function = getattr(attention, stock, attention.optimized_attention)
        if override:
            return override(function, q, k, v, heads, **kwargs)
        function = kwargs.pop(PREFERRED, function)
        return function(q, k, v, heads, **kwargs)

    def _prepare_arguments(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return a block's arguments without what would make its graph differ in each call."""
        # ComfyUI's layers don't look for an interrupt while they are compiled.
        throw_exception_if_processing_interrupted()
        self._mask_functions = {
            name: value
            for name, value in kwargs.items()
            if isinstance(value, partial) and "mask" in name
        }
        for name in self._mask_functions:
            kwargs[name] = name
        graph_args = [self._prepare_argument(index, value) for index, value in enumerate(args)]
        graph_kwargs = {name: self._prepare_argument(name, value) for name, value in kwargs.items()}
        return graph_args, graph_kwargs

    def _prepare_argument(self, name: int | str, value: Any) -> Any:
        if isinstance(value, FunctionType):  # a closure is new in each call, and may store things
            return _GraphBreak(self._compiler.exit(f"argument {name}", value).job)
        is_options = isinstance(value, dict) and "sigmas" in value
        if not is_options:
            return value
        override = value.get(OVERRIDE)
        if not isinstance(override, _GraphOverride):
            override = self.through("elsewhere", override, value)
        return {**patches.options_for_ranks(value), OVERRIDE: override}
