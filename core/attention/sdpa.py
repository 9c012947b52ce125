"""Catches calls of torch's own attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..models.compiled import Compiler, Exit, untraced
from ..parallel.attention_routing import for_each_head
from .kernel import Kernel

KernelOf = Callable[[float | None, float], Kernel]
"""Given the scale and the dropout."""


def causal() -> None:
    """Stands for `is_causal` as a mask. To a route, a mask that is a function needs all tokens in their order."""


def torchs(scale: float | None, dropout: float) -> Kernel:
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (q, *for_each_head(q, k, v)))
        given = None if mask is causal else mask
        return scaled_dot_product_attention(
            q, k, v, given, dropout, mask is causal, scale=scale
        ).transpose(1, 2)

    return Kernel(attend, not dropout, scale=scale)


def _as_given(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, dropout_p: float = 0.0, is_causal: bool = False,
    scale: float | None = None, enable_gqa: bool = False,
) -> tuple[list[Tensor], dict[str, Any]]:  # fmt: skip
    """All of torch's arguments. The shapes show whether heads are grouped."""
    tensors = [query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)]
    masks = [] if attn_mask is None else [attn_mask[(None,) * (4 - attn_mask.ndim)]]
    return tensors + masks, {"scale": scale, "dropout": dropout_p, "is_causal": is_causal}


class Catching(TorchFunctionMode):
    """`attend` gets q, k and v as `[batch, tokens, heads, dim]`, a mask if there is one, and the rest by name."""

    def __init__(self, attend: Callable[..., Tensor] | Exit, once: bool) -> None:
        super().__init__()
        self.attend, self.once, self.done = attend, once, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not scaled_dot_product_attention or self.done:
            return func(*args, **(kwargs or {}))
        tensors, rest = _as_given(*args, **(kwargs or {}))
        if tensors[0].ndim != 4 or (rest["dropout"] and not self.once):
            return func(*args, **(kwargs or {}))
        self.done = self.once
        if isinstance(self.attend, Exit):
            return self.attend(
                tensors, [*tensors[0].shape[:3], tensors[2].shape[3]], **rest
            ).transpose(1, 2)
        return self.attend(*tensors, **rest).transpose(1, 2)


def mask_of(tensors: tuple[Tensor, ...], is_causal: bool) -> Any:
    return tensors[3] if len(tensors) > 3 else causal if is_causal else None


def routed(
    attend: Callable[..., Tensor], kernel_of: KernelOf, compiler: Compiler | None
) -> Catching:
    """Has every call of torch's attention go to `attend`, which takes what a `Route` does."""
    caught = partial(untraced(_from_torch), attend, kernel_of)
    return Catching(compiler.exit("sdpa", caught) if compiler else caught, once=False)


def _from_torch(
    attend: Any, kernel_of: KernelOf, *tensors: Tensor, scale: Any, dropout: float, is_causal: bool
) -> Any:
    return attend(*tensors[:3], mask_of(tensors, is_causal), kernel_of(scale, dropout))
