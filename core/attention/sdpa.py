"""Intercepts calls of torch's `scaled_dot_product_attention` (SDPA)."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..models.compiled import Compiler, untraced
from ..models.graph_exits import GraphExit
from .kernel import Kernel, Mask, repeat_kv

KernelFactory = Callable[[float | None, float], Kernel]
"""Makes a kernel, given the scale and the dropout."""


def causal_marker() -> None:
    """Stand for `is_causal` in the place of a mask.

    It is a function because routing gives such a mask all tokens, in their order.
    """


def make_torch_kernel(scale: float | None, dropout: float) -> Kernel:
    """Return torch's own attention as a `Kernel`."""

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
        k, v = repeat_kv(q, k, v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))  # [batch, heads, tokens, dim]
        is_causal = mask is causal_marker
        attn_mask = None if is_causal else mask
        output = scaled_dot_product_attention(q, k, v, attn_mask, dropout, is_causal, scale=scale)
        return output.transpose(1, 2)

    return Kernel(attend, matches_torch=not dropout, scale=scale)


def _normalize_arguments(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[list[Tensor], dict[str, Any]]:
    """Turn SDPA's arguments into the tensors and the options that an interceptor passes on.

    `enable_gqa` is dropped, since the shapes show whether heads are grouped.
    """
    tensors = [query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)]
    if attn_mask is not None:
        new_axes = (None,) * (4 - attn_mask.ndim)
        tensors.append(attn_mask[new_axes])
    return tensors, {"scale": scale, "dropout": dropout_p, "is_causal": is_causal}


class SdpaInterceptor(TorchFunctionMode):
    """Sends calls of SDPA to `attend` while it is active, or with `once` only the first call.

    `attend` gets q, k and v as `[batch, tokens, heads, dim]`, then a mask of four axes if there is
    one, and `scale`, `dropout` and `is_causal` by name.
    """

    def __init__(self, attend: Callable[..., Tensor] | GraphExit, once: bool) -> None:
        super().__init__()
        self.attend = attend
        self.once = once
        self.done = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or self.done:
            return func(*args, **kwargs)
        tensors, options = _normalize_arguments(*args, **kwargs)
        q, _, v = tensors[:3]
        if q.ndim != 4 or (options["dropout"] and not self.once):
            return func(*args, **kwargs)
        self.done = self.once
        if isinstance(self.attend, GraphExit):  # a compiled graph must be told the output's shape
            output = self.attend(tensors, [*q.shape[:3], v.shape[3]], **options)
        else:
            output = self.attend(*tensors, **options)
        return output.transpose(1, 2)


def mask_of(tensors: tuple[Tensor, ...], is_causal: bool) -> Mask:
    """Return the mask of a call that `SdpaInterceptor` has passed on."""
    if len(tensors) > 3:
        return tensors[3]
    return causal_marker if is_causal else None


def route_sdpa(
    attend: Callable[..., Tensor], make_kernel: KernelFactory, compiler: Compiler | None
) -> SdpaInterceptor:
    """Return a mode in which every call of SDPA goes to `attend(q, k, v, mask, kernel)`."""
    handler = partial(untraced(_attend_with_kernel), attend, make_kernel)
    if compiler:
        return SdpaInterceptor(compiler.exit("sdpa", handler), once=False)
    return SdpaInterceptor(handler, once=False)


def _attend_with_kernel(
    attend: Callable[..., Tensor],
    make_kernel: KernelFactory,
    *tensors: Tensor,
    scale: float | None,
    dropout: float,
    is_causal: bool,
) -> Tensor:
    q, k, v = tensors[:3]
    return attend(q, k, v, mask_of(tensors, is_causal), make_kernel(scale, dropout))
