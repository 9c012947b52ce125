"""The attention kernels that come with a checkpoint or with ComfyUI's Model Sparse Attention."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from ....core.patches import foreign
from .backends import OVERRIDE, PREFERRED, TORCHS

CHUNKED = "chunked_attention_override"
_DENSE = {
    *TORCHS,
    *(f"attention_{name}" for name in ("basic", "split", "sub_quad", "sage", "comfy_kitchen_int8")),
}
_DENSE |= {"attention3_sage"}
_NAMES = "optimized_attention", "optimized_attention_masked"


def is_sparse(override: Any) -> bool:
    """Whether it is Model Sparse Attention's. That keeps no state, and treats each sample and head by itself."""
    code = override.__code__ if isinstance(override, FunctionType) else None
    return bool(
        code
        and code.co_filename.endswith("nodes_sparse_attention.py")
        and "previous" in code.co_freevars
    )


def behind(override: Any) -> Any:
    """The override that gets the calls which a sparse one declines."""
    return inspect.getclosurevars(override).nonlocals["previous"]


def goes_by_query(function: Any, override: Any) -> bool:
    return getattr(function, "__name__", "") in _DENSE and not is_sparse(override)


def files_with_preferences(model: nn.Module) -> list[ModuleType]:
    """Those of its code, if the checkpoint names a kernel for any layer."""
    named = (
        getattr(module._modules.get("comfy_attention"), "function", None)
        for module in model.modules()
    )
    return foreign.files_of(foreign.classes_of(model.modules())) if any(named) else []


@contextmanager
def preferences_kept(files: list[ModuleType]) -> Iterator[None]:
    """ComfyUI drops a layer's own kernel when it meets an override. This hands it to ours."""
    with ExitStack() as stack:
        for own, name in (
            (vars(file), name) for file in files for name in _NAMES if name in vars(file)
        ):
            stack.callback(own.update, {name: own[name]})
            own[name] = _keeping(own[name])
        yield


@cache  # a compiled graph knows it by its identity
def _keeping(stock: Callable[..., Any]) -> Callable[..., Any]:
    def attend(*args: Any, **kwargs: Any) -> Any:
        function = getattr(kwargs.get("preferred_attention"), "function", None)
        if function is not None and OVERRIDE in (kwargs.get("transformer_options") or {}):
            kwargs[PREFERRED] = function
        return stock(*args, **kwargs)

    return attend if not foreign.is_foreign(stock) else stock
