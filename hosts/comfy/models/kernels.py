"""Knows the attention kernels that come with a checkpoint or with Model Sparse Attention."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import ModuleType
from typing import Any

from torch import nn

from ....core.base.torch_private import SUBMODULES
from ....core.patches import foreign
from ..compat import AttentionFunction, is_sparse_override
from .backends import EXACT_KERNELS, OVERRIDE, PREFERRED, Override

CHUNKED = "chunked_attention_override"
"""The key in the options of an override that takes the queries in chunks."""

_DENSE_KERNELS = {
    *EXACT_KERNELS,
    "attention_basic",
    "attention_split",
    "attention_sub_quad",
    "attention_sage",
    "attention3_sage",
    "attention_comfy_kitchen_int8",
}
_IMPORTED_NAMES = ("optimized_attention", "optimized_attention_masked")
"""A model's file imports ComfyUI's attention under these names."""


def is_dense(function: AttentionFunction, override: Override | None) -> bool:
    """Return whether attention is known to be dense, so that it may get only some queries."""
    return getattr(function, "__name__", "") in _DENSE_KERNELS and not is_sparse_override(override)


def files_with_preferred_kernels(model: nn.Module) -> list[ModuleType]:
    """Return the files of a model's code, if its checkpoint names a kernel for any layer."""
    if any(_preferred_kernel(module) for module in model.modules()):
        return foreign.files_of(foreign.classes_of(model.modules()))
    return []


def _preferred_kernel(module: nn.Module) -> AttentionFunction | None:
    preference = getattr(module, SUBMODULES).get("comfy_attention")
    return getattr(preference, "function", None)


@contextmanager
def keeping_preferred_kernels(files: list[ModuleType]) -> Iterator[None]:
    """Hand each layer's own kernel to our override. ComfyUI drops it when it meets an override."""
    with ExitStack() as stack:
        for file in files:
            variables = vars(file)
            for name in _IMPORTED_NAMES:
                if name in variables:
                    stack.callback(variables.update, {name: variables[name]})
                    variables[name] = _passing_preferred_kernel(variables[name])
        yield


@cache  # a compiled graph knows the result by its identity
def _passing_preferred_kernel(stock: AttentionFunction) -> AttentionFunction:
    if foreign.is_foreign(stock):
        return stock

    def attend(*args: Any, **kwargs: Any) -> Any:
        function = getattr(kwargs.get("preferred_attention"), "function", None)
        if function is not None and OVERRIDE in (kwargs.get("transformer_options") or {}):
            kwargs[PREFERRED] = function
        return stock(*args, **kwargs)

    return attend
