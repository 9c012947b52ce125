"""Hooks a model's blocks for one pass. Everything comes off again when the given stack closes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, cast

from torch import nn

from ..models.block_hooks import AuxiliaryHook, BlockHook, call_directly, hooked_blocks, wrapped
from ..models.block_lists import forward_methods_of
from .adapter import ForwardPass
from .attention_without_spec import AttentionWithoutSpec
from .runner import RunnerContext


def install_hooks(
    stack: ExitStack,
    model: nn.Module,
    forward_pass: ForwardPass,
    hooks: Sequence[BlockHook],
    auxiliary_hook: AuxiliaryHook = call_directly,
) -> None:
    """Send each call of a block that the pass's spec names through `hooks`, outermost first."""
    if forward_pass.spec and hooks:
        stack.enter_context(hooked_blocks(model, forward_pass.spec, hooks, auxiliary_hook))
    if forward_pass.watching:
        stack.enter_context(forward_pass.watching())


def route_attention_without_spec(
    stack: ExitStack, context: RunnerContext, forward_pass: ForwardPass
) -> None:
    """Let the pass's `attention` reach the blocks of a model that has no spec to hook them by."""
    if forward_pass.attention and not forward_pass.spec:
        wrap_blocks(
            stack, context.inspected_blocks, AttentionWithoutSpec(forward_pass, context.adapter)
        )


def wrap_blocks(stack: ExitStack, blocks: Sequence[nn.Module], wrapper: Callable[..., Any]) -> None:
    """Turn every call of these blocks into `wrapper(block, original_method, *args, **kwargs)`."""
    for block in blocks:
        for method in forward_methods_of(cast(Any, type(block))):
            stack.enter_context(wrapped(block, partial(wrapper, block), method))
