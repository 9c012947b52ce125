"""Passes a block's self-attention through a technique, in one process and with no record."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ..attention import sdpa
from ..attention.kernel import Kernel
from ..parallel.attention_routing import Asked, for_each_head

if TYPE_CHECKING:
    from .adapter import Adapter, ForwardPass


class Anywhere:
    """For one pass through the model."""

    def __init__(self, one: "ForwardPass", adapter: "Adapter") -> None:
        self._one, self._adapter, self._in_block, self._attending = one, adapter, False, False

    def __call__(
        self, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._in_block:  # one of its methods calls another
            return forward(*args, **kwargs)
        with ExitStack() as stack:
            self._in_block = True
            stack.callback(setattr, self, "_in_block", False)
            kernel = self._adapter.attending(
                stack, self._attend, block, {**dict(enumerate(args)), **kwargs}, False
            )
            stack.enter_context(sdpa.routed(self._attend, kernel, self._one.compiler))
            return forward(*args, **kwargs)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel) -> Tensor:
        """A host's kernel may call torch's, which comes here again."""
        if self._attending or q.shape[:2] != k.shape[:2]:
            return kernel.attend(q, k, v, mask)
        assert self._one.attention
        self._attending = True
        try:
            if not (
                spared := self._one.attention(
                    Asked(None, True, q.shape[:3].numel(), k.shape[1], True, mask)
                )
            ):
                return kernel.attend(q, k, v, mask)
            mask = mask if mask is None or mask.ndim == 4 else mask.reshape(-1, 1, 1, k.shape[1])
            return spared([(0, q.shape[1])], q, *for_each_head(q, k, v), mask, kernel)
        finally:
            self._attending = False
