"""ComfyUI's int8 MLPs fold their activation into the closing layer's kernel, and never call that layer."""

import inspect
from functools import cache
from typing import Any

from comfy import ops
from comfy.quant_ops import QuantizedTensor
from torch import Tensor, nn

from ....core.models.compiled import Cover
from ....core.patches import foreign

_NAME = "linear_input_act"


def is_fused(module: Any) -> bool:
    """Whether it is such an MLP, and takes nothing but its input."""
    code = getattr(type(module).forward, "__code__", None)
    if not (
        code
        and _NAME in code.co_names
        and any(hasattr(one, "quant_format") for one in module.children())
    ):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


@cache
def keep_hooks() -> None:
    """For a rank whose layers are cut, since our hooks on them do the exchanges."""
    if not (stock := getattr(ops, _NAME, None)):
        return

    def with_hooks(linear: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        hooks = linear._forward_hooks
        if not (
            isinstance(linear.weight, QuantizedTensor) and any(map(foreign.is_ours, hooks.values()))
        ):
            return stock(linear, x, *args, **kwargs)
        if (
            linear._forward_pre_hooks or len(args) + len(kwargs) > 1
        ):  # a layer without int8 weights is called
            return stock(Cover(linear, weight=None, forward=linear), x, *args, **kwargs)
        linear._forward_hooks = {}
        try:
            output = stock(linear, x, *args, **kwargs)
        finally:
            linear._forward_hooks = hooks
        for hook in filter(foreign.is_ours, hooks.values()):
            output = hook(linear, (x,), output)
        return output

    setattr(ops, _NAME, with_hooks)
