"""Passes self-attention through an optimization's hook, in one process and without a spec."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..attention import sdpa
from ..attention.kernel import Kernel, Mask, repeat_kv, reshape_key_mask
from ..parallel.attention_routing import SelfAttentionInfo

if TYPE_CHECKING:
    from .adapter import Adapter, ForwardPass


class AttentionWithoutSpec:
    """Wraps the blocks' methods for one pass through the model, and catches their attention."""

    def __init__(self, forward_pass: "ForwardPass", adapter: "Adapter") -> None:
        self._pass = forward_pass
        self._adapter = adapter
        self._is_in_block = False
        self._is_in_attention = False

    def __call__(
        self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_block:  # one of the block's methods calls another
            return forward(*args, **kwargs)
        arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        self._is_in_block = True
        try:
            with ExitStack() as stack:
                make_kernel = self._adapter.attending(stack, self._attend, block, arguments, False)
                stack.enter_context(sdpa.route_sdpa(self._attend, make_kernel, self._pass.compiler))
                return forward(*args, **kwargs)
        finally:
            self._is_in_block = False

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Mask, kernel: Kernel) -> Tensor:
        """Offer a self-attention to the hook. q, k and v are `[batch, tokens, heads, dim]`."""
        is_self_attention = q.shape[:2] == k.shape[:2]
        # A host's kernel may call torch's, which leads here again.
        if self._is_in_attention or not is_self_attention:
            return kernel.attend(q, k, v, mask)
        assert self._pass.attention
        tokens = k.shape[1]
        info = SelfAttentionInfo(
            call=None,
            is_first=True,
            queries=q.shape[:3].numel(),
            keys=tokens,
            is_square=True,
            mask=mask,
        )
        self._is_in_attention = True
        try:
            substitute = self._pass.attention(info)
            if substitute is None:
                return kernel.attend(q, k, v, mask)
            k, v = repeat_kv(q, k, v)
            return substitute([(0, tokens)], q, k, v, reshape_key_mask(mask, tokens), kernel)
        finally:
            self._is_in_attention = False
