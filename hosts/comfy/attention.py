"""Routes a block's attention across the ranks, by ComfyUI's attention override."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from ...core.attention.ring import going_round, kernel_for, ring
from ...core.attention.ulysses import ulysses
from ...core.blocks.family import Misfit
from ...core.blocks.seam import Call, Outputs, Run, wrapped
from ...core.parallel.fusion import Band
from ...core.parallel.layout import SEQUENCE
from ...core.parallel.mesh import Mesh
from ...core.parallel.rows import Rows
from ...core.parallel.sequence import Sharding

OVERRIDE = "optimized_attention_override"
_TORCHS = "attention_pytorch", "attention_flash", "attention_xformers"  # exact, as torch's fused kernels are


def exchanging(sharding: Sharding, call: Call, run: Run) -> Outputs:
    """The innermost layer, inside `sharding`."""
    if isinstance(sharding, Band) and call.stage.role == "prelude":
        return run(call)
    options = call.args.get("transformer_options")
    overrides = {name: _Override(sharding, how, options or {}) for name, how in call.stage.attention.items()}
    with ExitStack() as stack:
        for name, override in overrides.items():
            module = call.block.get_submodule(name)
            if not name and options is not None:
                call = call.with_args(transformer_options=override.options)
            elif not name:
                stack.enter_context(override.bound(module))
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

    def bound(self, module: Any) -> AbstractContextManager[None]:
        """For a model that passes no options down. A rank has one thread, so it may rebind the name for one call."""
        home = sys.modules[type(module).__module__]
        return wrapped(home, partial(self.enter, transformer_options=None), "optimized_attention")

    def bind(self, module: Any, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.bound(module):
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
        # A block may build a mask from its own rows. Where those are all rows, bands must still remember it.
        if isinstance(mask, Tensor) and (mask.shape[-1] != rows.total or mask.shape[-2:] == (1, k.shape[axis])):
            mask = sharding.gather(mask, rows, -1).contiguous()
        q, k, v = (_ours(tensor, heads, heads_first) for tensor in (q, k, v))

        def attend(q: Tensor, k: Tensor, v: Tensor, own: slice = slice(None), mask: Any = mask) -> Tensor:
            count, qkv = q.shape[2], [_hosts(tensor, heads_first) for tensor in (q, k, v)]
            if callable(mask):  # a record has put the model's own way of masking here
                result = mask(
                    *qkv, count, attn_precision=kw.get("attn_precision"), transformer_options=self._plain_options
                )
            else:
                by_head = mask is not None and mask.ndim == 4 and mask.shape[1] > 1
                result = attention(*qkv, count, mask=mask[:, own] if by_head else mask, **kw)
            return _ours(result, count, heads_first_out)

        needs_all = mask is not None or theirs is not None or rows.has_copies
        if self.how == "keys" or isinstance(sharding, Band):
            k, v = sharding.gather(torch.stack([k, v]), rows, 2)
            result = attend(q, k, v) if self.how == "keys" else _with_own_queries(attend, q, k, v, mask, rows)
        elif needs_all or sharding.mesh.layout.ring == 1:
            # A ring never sees the whole sequence, which these need. Its ranks then trade heads as well.
            mesh, order = sharding.mesh, rows if needs_all else None
            result = ulysses((q, k, v), attend, mesh.group(*SEQUENCE), rows.counts, mesh.weights(*SEQUENCE), order)
        else:
            result = _round_a_ring(attend, (q, k, v), sharding.mesh, rows, stock.__name__ in _TORCHS, kw.get("scale"))
        return _hosts(result, heads_first_out)


def _with_own_queries(attend: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, rows: Rows) -> Any:
    if callable(mask):  # it tells queries by their place, so they must be there
        rows.put(placed := torch.zeros_like(k), q, 1)
        return rows.take(attend(placed, k, v), 1)
    return attend(q, k, v, mask=rows.take(mask, -2) if mask is not None and mask.shape[-2] == rows.total else mask)


def _round_a_ring(attend: Any, qkv: Sequence[Tensor], mesh: Mesh, rows: Rows, plain: bool, scale: Any) -> Tensor:
    """Ulysses among neighbours, and a ring among those groups. `plain` lets torch's kernel stand in for ComfyUI's."""
    width = mesh.layout.ulysses
    counts = [rows.counts[at : at + width] for at in range(0, len(rows.counts), width)]

    def round_it(q: Tensor, k: Tensor, v: Tensor, own: slice = slice(None)) -> Any:
        pieces = going_round(k, v, list(map(sum, counts)), mesh.group("ring"))
        if kernel := plain and kernel_for(q, k, v, scale):
            return ring(q, pieces, kernel)
        return attend(q, *torch.cat(list(pieces), 2))  # no log-sum-exp to merge by

    if width == 1:
        return cast(Tensor, round_it(qkv[0], qkv[1], qkv[2]))
    return ulysses(qkv, round_it, mesh.group("ulysses"), counts[mesh.index("ring")], mesh.weights("ulysses"), None)
