"""Handles ComfyUI's int8 MLPs, which never call their closing layer.

They fold the activation into that layer's kernel, by `ops.linear_input_act`.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from comfy import ops
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ....core.base.quantization import has_format_attribute
from ....core.base.torch_private import FORWARD_HOOKS, FORWARD_PRE_HOOKS
from ....core.models.module_proxy import ModuleProxy
from ....core.patches import foreign

_FUSED_OP = "linear_input_act"


def is_fused_mlp(module: nn.Module) -> bool:
    """Return whether a module is such an MLP, and takes nothing but its input."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None or _FUSED_OP not in code.co_names:
        return False
    if not any(has_format_attribute(child) for child in module.children()):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


@cache
def keep_hooks_on_fused_layers() -> None:
    """Make the fused kernel run our hooks on the closing layer, from now on.

    On a rank whose layers are cut, those hooks do the exchanges.
    """
    stock: Callable[..., Any] | None = getattr(ops, _FUSED_OP, None)
    if stock is None:
        return

    def with_hooks(linear: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        hooks = getattr(linear, FORWARD_HOOKS)
        is_quantized = isinstance(linear.weight, QuantizedTensor)
        if not (is_quantized and any(map(foreign.is_ours, hooks.values()))):
            return stock(linear, x, *args, **kwargs)

        fuses_more_than_activation = len(args) + len(kwargs) > 1
        if getattr(linear, FORWARD_PRE_HOOKS) or fuses_more_than_activation:
            # ComfyUI does call a layer that seems to have no int8 weights.
            return stock(ModuleProxy(linear, weight=None, forward=linear), x, *args, **kwargs)

        setattr(linear, FORWARD_HOOKS, {})  # in case ComfyUI calls the layer after all
        try:
            output = stock(linear, x, *args, **kwargs)
        finally:
            setattr(linear, FORWARD_HOOKS, hooks)
        for hook in filter(foreign.is_ours, hooks.values()):
            output = hook(linear, (x,), output)
        return output

    setattr(ops, _FUSED_OP, with_hooks)
