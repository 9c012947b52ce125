"""Routes a block's attention across the ranks, by ComfyUI's attention override."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.attention.ulysses import ulysses
from ...core.blocks.family import Misfit
from ...core.blocks.seam import Call, Outputs, Run, wrapped
from ...core.parallel.sequence import Sharding

OVERRIDE = "optimized_attention_override"


def exchanging(sharding: Sharding, call: Call, run: Run) -> Outputs:
    """The innermost layer, inside `sharding`."""
    options = call.args.get("transformer_options")
    overrides = {name: _Override(sharding, how, options or {}) for name, how in call.stage.attention.items()}
    with ExitStack() as stack:
        for name, override in overrides.items():
            module = call.block.get_submodule(name)
            if not name and options is not None:
                call = call.with_args(transformer_options=override.options)
            else:
                stack.enter_context(
                    wrapped(module, override.enter if options is not None else partial(override.bind, module))
                )
        outputs = run(call)
    if any(override.how == "heads" and not override.called for override in overrides.values()):
        raise Misfit(f"its {type(call.block).__name__} does not use ComfyUI's attention, so tokens can't be split")
    return outputs


def _ours(tensor: Tensor, heads: int, heads_first: bool) -> Tensor:
    """To `[batch, tokens, heads, dim]`."""
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2).unflatten(2, (heads, -1))


def _hosts(tensor: Tensor, heads_first: bool) -> Tensor:
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2)


class _Override:
    """Whatever attends in a plain run, another pack's override included, gets whole sequences."""

    def __init__(self, sharding: Sharding, how: str, options: dict[str, Any]) -> None:
        self._sharding, self.how, self._plain_options = sharding, how, options
        self.called = False

    @property
    def options(self) -> dict[str, Any]:
        options = {**self._plain_options, OVERRIDE: self}
        if "img_slice" in options:
            options["img_slice"] = [self._sharding.rows.position(row) for row in options["img_slice"]]
        return options

    def enter(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return forward(
            *args, **kwargs | ({"transformer_options": self.options} if "transformer_options" in kwargs else {})
        )

    def bind(self, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a model that passes no options down. A rank has one thread, so it may rebind the name for one call."""
        with wrapped(
            sys.modules[type(module).__module__], partial(self.enter, transformer_options=None), "optimized_attention"
        ):
            return forward(*args, **kwargs)

    def __call__(self, stock: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, **kw: Any) -> Any:
        self.called = True
        sharding, rows, theirs = self._sharding, self._sharding.rows, self._plain_options.get(OVERRIDE)
        attention = partial(theirs, stock) if theirs else stock
        heads_first, heads_first_out = kw.get("skip_reshape", False), kw.get("skip_output_reshape", False)
        kw["transformer_options"], axis = self._plain_options, 2 if heads_first else 1
        if k.shape[axis] != rows.counts[rows.rank]:  # SD3.5 also attends among the picture's tokens alone
            rows = rows.only(list(rows.totals)[-1])
        if k.shape[axis] != rows.counts[rows.rank] or (self.how == "heads" and q.shape[axis] != k.shape[axis]):
            raise Misfit("a block attends to other tokens than its own")
        if isinstance(mask, Tensor) and mask.shape[-1] != rows.total:
            mask = sharding.gather(mask, rows, -1).contiguous()  # the block built it from its own rows
        if self.how == "keys":
            k, v = sharding.gather(torch.stack([k, v]), rows, axis + 1)
            return attention(q, k, v, heads, mask=mask, **kw)

        def attend(q: Tensor, k: Tensor, v: Tensor, own: slice) -> Tensor:
            count, qkv = q.shape[2], [_hosts(tensor, heads_first) for tensor in (q, k, v)]
            if callable(mask):  # a record has put the model's own way of masking here
                result = mask(
                    *qkv, count, attn_precision=kw.get("attn_precision"), transformer_options=self._plain_options
                )
            else:
                by_head = mask is not None and mask.ndim == 4 and mask.shape[1] > 1
                result = attention(*qkv, count, mask=mask[:, own] if by_head else mask, **kw)
            return _ours(result, count, heads_first_out)

        q, k, v = (_ours(tensor, heads, heads_first) for tensor in (q, k, v))
        ordered = mask is not None or theirs is not None
        return _hosts(ulysses(q, k, v, attend, rows, sharding.group, ordered), heads_first_out)
