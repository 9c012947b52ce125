"""Reaches a block's attention by ComfyUI's attention override."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from comfy.ldm.modules import attention
from torch import Tensor, nn

from ....core.attention.kernel import Kernel
from ....core.models.block_hooks import BlockCall, wrapped
from ....core.models.compiled import Cover, untraced
from ....core.models.spec import parameters_of
from ....core.parallel.attention_routing import Route, Router
from ....core.patches import foreign
from ....core.split.replicated import Attend
from . import kernels
from .backends import OVERRIDE, PREFERRED, TORCHS, unwrapped

Override = Callable[..., Any]
Through = Callable[[str, Override, Mapping[str, Any]], Override]
"""Gives what a block calls in place of an override, given that one's name and the options that it expects."""


@dataclass(frozen=True)
class Overriding(Router):
    through: Through | None = None

    def install(self, stack: ExitStack, call: BlockCall, name: str, route: Route) -> BlockCall:
        options, module = call.args.get("transformer_options"), call.block.get_submodule(name)
        method = call.stage.method
        if options is None and _takes_options(
            call.block, method
        ):  # a pack's own forward may leave them out
            call = call.with_args(transformer_options=(options := {}))
        override: Override = partial(untraced(_attend), route, options or {})
        changes: dict[str, Any] = {
            OVERRIDE: self.through(name, override, options or {}) if self.through else override
        }
        if (
            options is None or route.how == "prefix"
        ):  # that attention is a closure, with options of its own
            stack.enter_context(
                _rebound(module, changes, within=bool(name), compiled=bool(self.through))
            )
            return call
        if route.sharding and "img_slice" in options:
            changes["img_slice"] = [
                route.sharding.rows.position(row) for row in options["img_slice"]
            ]
        if not name:
            return call.with_args(transformer_options={**options, **changes})
        if self.through:
            stack.enter_context(_Routed(module, changes, method).in_place(call.block, name))
        else:
            stack.enter_context(wrapped(module, partial(_with_options, changes), method))
        return call


def _takes_options(block: nn.Module, method: str) -> bool:
    return any(one.name == "transformer_options" for one in parameters_of(block, method))


def _with_options(
    changes: Mapping[str, Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if "transformer_options" in kwargs:
        kwargs["transformer_options"] = {**kwargs["transformer_options"], **changes}
    return forward(*args, **kwargs)


class _Routed(Cover):
    def __init__(self, module: nn.Module, changes: Mapping[str, Any], method: str) -> None:
        super().__init__(module, _changes=changes, _method=method)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._covered, name)
        return partial(_with_options, self._changes, found) if name == self._method else found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _with_options(self._changes, self._covered, *args, **kwargs)


@contextmanager
def _rebound(
    module: nn.Module, changes: Mapping[str, Any], within: bool, compiled: bool
) -> Iterator[None]:
    """For a model that passes no options down: its file's attention gets them, if need be only `within` the module."""

    def bound() -> AbstractContextManager[None]:
        with_options = partial(_with_options, changes, transformer_options={})
        return wrapped(sys.modules[type(module).__module__], with_options, "optimized_attention")

    def forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with bound():
            return stock(*args, **kwargs)

    with (
        wrapped(module, torch.compiler.disable(forward) if compiled else forward)
        if within
        else bound()
    ):
        yield


@contextmanager
def beneath_overrides(attend: Attend) -> Iterator[None]:
    """ComfyUI's attention functions hand an override the function in this cell, or else call it."""
    wrappers = {
        one
        for one in vars(attention).values()
        if getattr(one, "__name__", "").startswith("attention") and hasattr(one, "__wrapped__")
    }
    with ExitStack() as stack:
        for wrapper in (one for one in wrappers if "func" in one.__code__.co_freevars):
            cell = wrapper.__closure__[wrapper.__code__.co_freevars.index("func")]
            stack.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = update_wrapper(
                partial(untraced(_beneath), attend, cell.cell_contents), cell.cell_contents
            )
        yield


def _beneath(
    attend: Attend, stock: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, *args: Any, **kw: Any
) -> Any:
    named = dict(
        zip(("mask", "attn_precision", "skip_reshape", "skip_output_reshape"), args, strict=False),
        **kw,
    )
    options = {
        key: value
        for key, value in (named.get("transformer_options") or {}).items()
        if key != OVERRIDE
    }
    return _attend(attend, options, stock, q, k, v, heads, **named)


@contextmanager
def above_override(attend: Attend, options: dict[str, Any]) -> Iterator[None]:
    """An override with a kernel of its own is split only from here. It must get all the keys."""
    if (theirs := options.get(OVERRIDE)) is not None:
        options[OVERRIDE] = partial(untraced(_attend), attend, dict(options))
    try:
        yield
    finally:
        options.update({OVERRIDE: theirs} if theirs is not None else {})


def _ours(tensor: Tensor, heads: int, heads_first: bool) -> Tensor:
    """To `[batch, tokens, heads, dim]`."""
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2).unflatten(2, (heads, -1))


def _hosts(tensor: Tensor, heads_first: bool) -> Tensor:
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2)


def _attend(
    route: Route | Attend, options: Mapping[str, Any], stock: Any, q: Tensor, k: Tensor, v: Tensor, heads: int,
    mask: Any = None, **kw: Any,
) -> Any:  # fmt: skip
    stock, theirs = unwrapped(options, stock, q.device, kw.pop(PREFERRED, None))
    function, kw["transformer_options"] = partial(theirs, stock) if theirs else stock, options
    heads_first, heads_first_out = (
        kw.get("skip_reshape", False),
        kw.get("skip_output_reshape", False),
    )

    def plain(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
        count, qkv = q.shape[2], [_hosts(tensor, heads_first) for tensor in (q, k, v)]
        if callable(mask):  # a record has put the model's own way of masking here
            result = mask(
                *qkv, count, attn_precision=kw.get("attn_precision"), transformer_options=options
            )
        else:
            result = function(*qkv, count, mask=mask, **kw)
        return _ours(result, count, heads_first_out)

    like_torchs, by_query = (
        getattr(stock, "__name__", "") in TORCHS,
        kernels.goes_by_query(stock, theirs),
    )
    is_plain = by_query and (theirs is None or foreign.is_trusted(theirs))
    kernel = Kernel(
        plain, like_torchs, theirs is not None or not by_query, kw.get("scale"), by_query, is_plain
    )
    key_heads = heads if heads_first else heads * k.shape[2:].numel() // q.shape[2:].numel()
    keys, values = (_ours(tensor, key_heads, heads_first) for tensor in (k, v))
    result = route(_ours(q, heads, heads_first), keys, values, mask, kernel)
    return (
        function(q, k, v, heads, mask=mask, **kw)
        if result is None
        else _hosts(result, heads_first_out)
    )
