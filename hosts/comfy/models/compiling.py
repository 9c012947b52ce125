"""Compiles ComfyUI's blocks: which they are, what stays outside their graphs, and how attention gets out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from types import FunctionType
from typing import Any

import torch
from comfy import model_prefetch
from comfy.ldm.modules import attention
from comfy.model_management import throw_exception_if_processing_interrupted
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....core.models.compiled import (
    Compiler,
    CompileSettings,
    Exit,
    between_graphs,
    is_compiled,
    is_unusual,
)
from ....core.models.layers import is_linear
from ....core.patches import foreign
from ....core.patches.state import names_in
from . import patches
from .backends import OVERRIDE, PREFERRED
from .fused_layers import is_fused

STOCK_KEY, _STOCK_SETTINGS = "torch.compile", "torch_compile_kwargs"


def stock_settings(model_options: Mapping[str, Any]) -> CompileSettings | None:
    """Those of TorchCompileModel, and of other packs' nodes that use ComfyUI's helper."""
    if (given := model_options.get(_STOCK_SETTINGS)) is None:
        return None
    return CompileSettings(
        str(given["backend"])[:100], "max-autotune" in str(given.get("mode")), given.get("dynamic")
    )


def has_compiled_parts(patcher: ModelPatcher) -> bool:
    """Return whether ComfyUI's node or another pack's has applied torch.compile to the model, or to parts of it."""
    if _STOCK_SETTINGS in patcher.model_options or any(
        map(is_compiled, patcher.object_patches.values())
    ):
        return True
    with patches.without_object_patches(patcher):
        return is_compiled(patcher.model.diffusion_model)


def uses_comfy_compiler(model: nn.Module, device: torch.device) -> bool:
    """Return whether a newer ComfyUI will record this model's allocations. Each model starts that in its own code."""
    is_enabled = getattr(model_prefetch, "malloc_graph_enabled", None)
    if not (is_enabled and is_enabled(device)):
        return False
    members = (
        member for kind in foreign.classes_of(model.modules()) for member in vars(kind).values()
    )
    methods = (member for member in members if isinstance(member, FunctionType))
    return any(
        name.startswith("malloc_graph") for method in methods for name in names_in(method.__code__)
    )


def is_opaque(device: torch.device, layer: Any) -> bool:
    """ComfyUI's layers may also be offloaded, or patched as they run."""
    if (
        not (is_linear(layer) or "Norm" in type(layer).__name__)
        or getattr(layer, "weight", None) is None
    ):
        return is_unusual(layer) or is_fused(layer)
    patched = getattr(layer, "weight_function", None) or getattr(layer, "bias_function", None)
    managed = (
        layer.weight.device != device or hasattr(layer, "_v") or hasattr(layer, "quant_format")
    )
    return bool(is_unusual(layer) or patched or managed)


@dataclass(frozen=True)
class _Break:
    """Calls a job between two graphs, with any arguments."""

    job: str

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return between_graphs(self.job, *args, **kwargs)


@dataclass(frozen=True)
class _Door:
    """The attention override that a graph sees."""

    way_out: Exit

    def __call__(
        self, stock: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, **kw: Any
    ) -> Tensor:
        del kw["transformer_options"]
        if PREFERRED in kw:  # it differs from layer to layer, so it can be no constant
            return _Break(self.way_out.job)(  # type: ignore[no-any-return]
                q, k, v, stock=stock.__name__, heads=heads, mask=mask, **kw
            )
        batch, tokens, dim = (
            (q.shape[0], *q.shape[2:])
            if kw.get("skip_reshape")
            else (*q.shape[:2], q.shape[2] // heads)
        )
        shape = (
            [batch, heads, tokens, dim]
            if kw.get("skip_output_reshape")
            else [batch, tokens, heads * dim]
        )
        kw["attn_precision"] = kw.get("attn_precision") == torch.float32
        tensors, named = ([q, k, v, mask], None) if isinstance(mask, Tensor) else ([q, k, v], mask)
        return self.way_out(tensors, shape, stock=stock.__name__, heads=heads, mask=named, **kw)


class Doors:
    """For one model call: every attention leaves the graph through a door, and runs as it always does."""

    def __init__(self, compiler: Compiler) -> None:
        self._compiler, compiler.before = compiler, self._before
        self._masks: dict[
            str, Any
        ] = {}  # a record may make a mask a function, which a graph knows by its name

    def through(self, name: str, override: Any, options: patches.Options) -> _Door:
        return _Door(
            self._compiler.exit(f"attention {name}", partial(self._attend, override, options))
        )

    def _attend(
        self, override: Any, options: Any, *tensors: Tensor, stock: str, heads: int, **kw: Any
    ) -> Any:
        """The other side of a door."""
        function = getattr(attention, stock, attention.optimized_attention)
        kw["mask"] = tensors[3] if len(tensors) > 3 else self._masks.get(kw["mask"], kw["mask"])
        kw |= {
            "attn_precision": torch.float32 if kw.get("attn_precision") else None,
            "transformer_options": options,
        }
        function = function if override else kw.pop(PREFERRED, function)
        return (partial(override, function) if override else function)(*tensors[:3], heads, **kw)

    def _before(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        throw_exception_if_processing_interrupted()  # ComfyUI's layers don't look while they are compiled
        self._masks = {
            name: value
            for name, value in kwargs.items()
            if isinstance(value, partial) and "mask" in name
        }
        kwargs |= {name: name for name in self._masks}

        def with_door(options: Any) -> Any:
            if not (isinstance(options, dict) and "sigmas" in options):
                return options
            if not isinstance(override := options.get(OVERRIDE), _Door):
                override = self.through("elsewhere", override, options)
            return {**patches.for_ranks(options), OVERRIDE: override}

        def given(name: Any, value: Any) -> Any:
            """A closure among the arguments is new in each call, and may store things."""
            if isinstance(value, FunctionType):
                return _Break(self._compiler.exit(f"argument {name}", value).job)
            return with_door(value)

        return list(starmap(given, enumerate(args))), {
            name: given(name, value) for name, value in kwargs.items()
        }
