"""Routes a block's attention through Blockstride, by ComfyUI's attention override."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from ....core.attention.kernel import Kernel
from ....core.models.block_hooks import BlockCall, wrapped
from ....core.models.compiled import untraced
from ....core.models.module_proxy import ModuleProxy
from ....core.models.spec import parameters_of
from ....core.parallel.attention_routing import AttentionRoute, AttentionRouter
from ....core.patches import foreign
from ....core.split.replicated import Attend
from ..compat import AttentionFunction, replacing_inner_attention
from . import kernels
from .backends import EXACT_KERNELS, OVERRIDE, PREFERRED, Options, Override, resolve_attention

ExitGraph = Callable[[str, Override, Options], Override]
"""Returns what a compiled block calls in place of an override.

It takes the attention's name in the block, the override, and the options that the override expects.
"""

_OPTIONAL_PARAMETERS = ("mask", "attn_precision", "skip_reshape", "skip_output_reshape")
"""The parameters of an attention function after `q, k, v, heads`, in their order."""


@dataclass(frozen=True)
class OverrideRouter(AttentionRouter):
    """Makes an attention take its route by putting an override into the block's options."""

    exit_graph: ExitGraph | None = None
    """It is given if the blocks are compiled."""

    def install(
        self, stack: ExitStack, call: BlockCall, name: str, route: AttentionRoute
    ) -> BlockCall:
        options = call.args.get("transformer_options")
        module = call.block.get_submodule(name)
        method = call.stage.method
        is_compiled_block = self.exit_graph is not None
        if options is None and _takes_options(call.block, method):
            # A pack's own forward may leave the options out.
            options = {}
            call = call.with_args(transformer_options=options)

        changes: dict[str, Any] = {OVERRIDE: self._make_override(name, route, options or {})}
        # An attention behind a prefix is a closure, which has options of its own.
        if options is None or route.how == "prefix":
            if name:
                stack.enter_context(_file_options_during_call(module, changes, is_compiled_block))
            else:
                stack.enter_context(_file_options(module, changes))
            return call

        if route.sharding and "img_slice" in options:
            changes["img_slice"] = [
                route.sharding.rows.position(token) for token in options["img_slice"]
            ]
        if not name:
            return call.with_args(transformer_options={**options, **changes})
        if is_compiled_block:
            stack.enter_context(_OptionsProxy(module, changes, method).in_place(call.block, name))
        else:
            stack.enter_context(wrapped(module, partial(_call_with_options, changes), method))
        return call

    def _make_override(self, name: str, route: AttentionRoute, options: Options) -> Override:
        override = partial(untraced(_attend), route, options)
        if self.exit_graph is None:
            return override
        return self.exit_graph(name, override, options)


def _takes_options(block: nn.Module, method: str) -> bool:
    parameters = parameters_of(block, method)
    return any(parameter.name == "transformer_options" for parameter in parameters)


def _call_with_options(
    changes: Options, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `forward` with these changes to its `transformer_options`, if it is given any."""
    if "transformer_options" in kwargs:
        kwargs["transformer_options"] = {**kwargs["transformer_options"], **changes}
    return forward(*args, **kwargs)


class _OptionsProxy(ModuleProxy):
    """Takes an attention module's place in a compiled block, and changes its options."""

    def __init__(self, module: nn.Module, changes: Options, method: str) -> None:
        super().__init__(module, _changes=changes, _method=method)

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._proxied, name)
        if name == self._method:
            return partial(_call_with_options, self._changes, attribute)
        return attribute

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call_with_options(self._changes, self._proxied, *args, **kwargs)


def _file_options(module: nn.Module, changes: Options) -> AbstractContextManager[None]:
    """Give these options to the attention function of the file that defines the module.

    This is for a model that passes no options down.
    """
    file = sys.modules[type(module).__module__]
    with_options = partial(_call_with_options, changes, transformer_options={})
    return wrapped(file, with_options, "optimized_attention")


def _file_options_during_call(
    module: nn.Module, changes: Options, is_compiled_block: bool
) -> AbstractContextManager[None]:
    """Apply `_file_options` only while the module runs, since its block has other attentions."""

    def forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _file_options(module, changes):
            return stock(*args, **kwargs)

    return wrapped(module, torch.compiler.disable(forward) if is_compiled_block else forward)


def routed_below_overrides(attend: Attend) -> AbstractContextManager[None]:
    """Send every call of ComfyUI's attention functions to `attend`, after any override has run."""

    def replace(stock: AttentionFunction) -> AttentionFunction:
        return update_wrapper(partial(untraced(_attend_below_override), attend, stock), stock)

    return replacing_inner_attention(replace)


def _attend_below_override(
    attend: Attend,
    stock: AttentionFunction,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    keywords = dict(zip(_OPTIONAL_PARAMETERS, args, strict=False), **kwargs)
    options = dict(keywords.get("transformer_options") or {})
    options.pop(OVERRIDE, None)  # it has run already
    return _attend(attend, options, stock, q, k, v, heads, **keywords)


@contextmanager
def routed_above_override(attend: Attend, options: dict[str, Any]) -> Iterator[None]:
    """Send the calls that would reach the override in `options` to `attend` first.

    An override with a kernel of its own can be split only from here. It must get all the keys.
    """
    override = options.get(OVERRIDE)
    if override is None:
        yield
        return
    options[OVERRIDE] = partial(untraced(_attend), attend, dict(options))
    try:
        yield
    finally:
        options[OVERRIDE] = override


def _from_comfy_layout(tensor: Tensor, heads: int, heads_first: bool) -> Tensor:
    """Return a tensor of ComfyUI's as `[batch, tokens, heads, dim]`.

    It comes as `[batch, heads, tokens, dim]` with `heads_first`, and else as
    `[batch, tokens, heads * dim]`.
    """
    if heads_first:
        return tensor.transpose(1, 2)
    by_head: Tensor = tensor.flatten(2).unflatten(2, (heads, -1))
    return by_head


def _to_comfy_layout(tensor: Tensor, heads_first: bool) -> Tensor:
    """Undo `_from_comfy_layout`."""
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2)


def _attend(
    route: AttentionRoute | Attend,
    options: Options,
    stock: AttentionFunction,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Any = None,
    **kwargs: Any,
) -> Any:
    """Attend by way of the route. From `stock` on, the parameters are those of an override."""
    resolved = resolve_attention(options, stock, q.device, kwargs.pop(PREFERRED, None))
    function = resolved.combined()
    kwargs["transformer_options"] = options
    heads_first = kwargs.get("skip_reshape", False)
    output_heads_first = kwargs.get("skip_output_reshape", False)

    def attend_locally(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        local_heads = q.shape[2]
        qkv = [_to_comfy_layout(tensor, heads_first) for tensor in (q, k, v)]
        if callable(mask):  # the model's spec has put the model's own way of masking here
            precision = kwargs.get("attn_precision")
            output = mask(*qkv, local_heads, attn_precision=precision, transformer_options=options)
        else:
            output = function(*qkv, local_heads, mask=mask, **kwargs)
        return _from_comfy_layout(output, local_heads, output_heads_first)

    other_override = resolved.other_override
    is_exact = getattr(resolved.function, "__name__", "") in EXACT_KERNELS
    is_dense = kernels.is_dense(resolved.function, other_override)
    needs_order = other_override is not None or not is_dense
    is_plain = is_dense and (other_override is None or foreign.is_trusted(other_override))
    kernel = Kernel(attend_locally, is_exact, needs_order, kwargs.get("scale"), is_dense, is_plain)

    # With grouped-query attention, keys and values are narrower than the queries.
    key_heads = heads if heads_first else heads * k.shape[2:].numel() // q.shape[2:].numel()
    keys = _from_comfy_layout(k, key_heads, heads_first)
    values = _from_comfy_layout(v, key_heads, heads_first)
    queries = _from_comfy_layout(q, heads, heads_first)
    result = route(queries, keys, values, mask, kernel)
    if result is None:  # the route has nothing to change
        return function(q, k, v, heads, mask=mask, **kwargs)
    return _to_comfy_layout(result, output_heads_first)
