"""Routes a block's attention across the ranks and through Fast Attention, by ComfyUI's attention override."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from ...core.attention.fast import FastAttention, Question
from ...core.attention.orders import Order
from ...core.attention.ring import going_round, kernel_for, ring
from ...core.attention.ulysses import ulysses
from ...core.attention.window import Picture
from ...core.blocks.compiled import Cover
from ...core.blocks.family import Family, Misfit
from ...core.blocks.seam import Call, Outputs, Run, wrapped
from ...core.parallel.fusion import Band
from ...core.parallel.layout import SEQUENCE
from ...core.parallel.mesh import Mesh
from ...core.parallel.rows import Rows
from ...core.parallel.sequence import Sharding
from .backends import OVERRIDE, TORCHS, unwrapped

Override = Callable[..., Any]
Through = Callable[[str, Override, Mapping[str, Any]], Override]
"""Gives what a block calls in place of an override, given that one's name and the options that it expects."""


@dataclass(frozen=True)
class Sparing:
    """Fast Attention, for one model call."""

    attention: FastAttention
    order: Order
    family: Family
    model: nn.Module

    def picture(self, call: Call) -> Picture | None:
        """None if the block attends in full."""
        if call.stage.role != "main" or call.index not in self.order.tasks:
            return None
        counts = [call.totals.get(kind, 0) for kind in self.family.tokens]
        locate, total, last = self.family.picture, sum(counts), counts[-1]
        start = locate(self.model, call.args, total, torch.Size(self.order.grid).numel()) if locate else total - last
        picture = Picture(self.order.grid, start, total)
        if start >= 0 and picture.stop <= total:
            return picture
        self.attention.notices["The model has fewer tokens than its latent suggests, so it attended in full."] = None
        return None


@dataclass(frozen=True)
class Router:
    """The innermost layer."""

    sharding: Sharding | None = None
    sparing: Sparing | None = None
    through: Through | None = None

    def __call__(self, call: Call, run: Run) -> Outputs:
        sharding = None if isinstance(self.sharding, Band) and call.stage.role == "prelude" else self.sharding
        options, picture = call.args.get("transformer_options"), self.sparing.picture(call) if self.sparing else None
        overrides = []
        with ExitStack() as stack:
            for name, how in call.stage.attention.items():
                overrides.append(_Override(sharding, self.sparing, call.index, picture, how, options or {}))
                module = call.block.get_submodule(name)
                override = self.through(name, overrides[-1], options or {}) if self.through else overrides[-1]
                changes: dict[str, Any] = {OVERRIDE: override}
                if sharding and options and "img_slice" in options:
                    changes["img_slice"] = [sharding.rows.position(row) for row in options["img_slice"]]
                if options is None:
                    stack.enter_context(_rebound(module, changes, within=bool(name), compiled=bool(self.through)))
                elif name and self.through:
                    stack.enter_context(_Routed(module, changes).in_place(call.block, name))
                elif name:
                    stack.enter_context(wrapped(module, partial(_with_options, changes)))
                else:
                    call = call.with_args(transformer_options={**options, **changes})
            outputs = run(call)
        if sharding and any(override.how == "heads" and not override.called for override in overrides):
            raise Misfit(f"its {type(call.block).__name__} does not use ComfyUI's attention, so tokens can't be split")
        return outputs


def _with_options(changes: Mapping[str, Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "transformer_options" in kwargs:
        kwargs["transformer_options"] = {**kwargs["transformer_options"], **changes}
    return forward(*args, **kwargs)


class _Routed(Cover):
    def __init__(self, module: nn.Module, changes: Mapping[str, Any]) -> None:
        super().__init__(module, _changes=changes)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _with_options(self._changes, self._covered, *args, **kwargs)


@contextmanager
def _rebound(module: nn.Module, changes: Mapping[str, Any], within: bool, compiled: bool) -> Iterator[None]:
    """For a model that passes no options down: its file's attention gets them, if need be only `within` the module."""

    def bound() -> AbstractContextManager[None]:
        with_options = partial(_with_options, changes, transformer_options={})
        return wrapped(sys.modules[type(module).__module__], with_options, "optimized_attention")

    def forward(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with bound():
            return stock(*args, **kwargs)

    with wrapped(module, torch.compiler.disable(forward) if compiled else forward) if within else bound():
        yield


def _ours(tensor: Tensor, heads: int, heads_first: bool) -> Tensor:
    """To `[batch, tokens, heads, dim]`."""
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2).unflatten(2, (heads, -1))


def _hosts(tensor: Tensor, heads_first: bool) -> Tensor:
    return tensor.transpose(1, 2) if heads_first else tensor.flatten(2)


def _of_keys(mask: Any) -> bool:
    return isinstance(mask, Tensor) and mask.shape[-2] == 1


@dataclass
class _Override:
    """Whatever attends in a plain run, another pack's override included, gets whole sequences or whole windows."""

    sharding: Sharding | None
    sparing: Sparing | None
    block: int
    picture: Picture | None
    how: str
    options: Mapping[str, Any]
    called: bool = False

    def __call__(self, stock: Any, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, **kw: Any) -> Any:
        sharding, (stock, theirs) = self.sharding, unwrapped(self.options, stock, q.device)
        attention = partial(theirs, stock) if theirs else stock
        heads_first, heads_first_out = kw.get("skip_reshape", False), kw.get("skip_output_reshape", False)
        kw["transformer_options"], axis = self.options, 2 if heads_first else 1
        rows = self._rows(sharding, q.shape[axis], k.shape[axis]) if sharding else None
        # A block may build a mask from its own rows. Where those are all rows, bands must still remember it.
        own_mask = rows and isinstance(mask, Tensor)
        if sharding and rows and own_mask and (mask.shape[-1] != rows.total or mask.shape[-2:] == (1, k.shape[axis])):
            mask = sharding.gather(mask, rows, -1).contiguous()
        total = rows.total if rows else k.shape[axis]
        spared, self.called = self._spared(len(q) * heads * q.shape[axis], total, q.shape == k.shape, mask), True
        if not (sharding or spared):
            return attention(q, k, v, heads, mask=mask, **kw)
        q, k, v = (_ours(tensor, heads, heads_first) for tensor in (q, k, v))

        def plain(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Tensor:
            count, qkv = q.shape[2], [_hosts(tensor, heads_first) for tensor in (q, k, v)]
            if callable(mask):  # a record has put the model's own way of masking here
                result = mask(*qkv, count, attn_precision=kw.get("attn_precision"), transformer_options=self.options)
            else:
                result = attention(*qkv, count, mask=mask, **kw)
            return _ours(result, count, heads_first_out)

        def attend(q: Tensor, k: Tensor, v: Tensor, own: slice = slice(None), mask: Any = mask) -> Tensor:
            if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:
                mask = mask[:, own]
            if not spared:
                return plain(q, k, v, mask)
            mask = mask if mask is None or mask.ndim == 4 else mask.reshape(-1, 1, 1, total)
            return spared(rows.mine if rows and isinstance(sharding, Band) else [(0, total)], q, k, v, mask, plain)

        if not (sharding and rows):
            return _hosts(attend(q, k, v), heads_first_out)
        needs_all = mask is not None or theirs is not None or rows.has_copies or spared
        if self.how == "keys" or isinstance(sharding, Band):
            k, v = sharding.gather(torch.stack([k, v]), rows, 2)
            result = attend(q, k, v) if self.how == "keys" else _with_own_queries(attend, q, k, v, mask, rows)
        elif needs_all or sharding.mesh.layout.ring == 1:
            # A ring never sees the whole sequence, which these need. Its ranks then trade heads as well.
            mesh, order = sharding.mesh, rows if needs_all else None
            result = ulysses((q, k, v), attend, mesh.group(*SEQUENCE), rows.counts, mesh.weights(*SEQUENCE), order)
        else:
            result = _round_a_ring(attend, (q, k, v), sharding.mesh, rows, stock.__name__ in TORCHS, kw.get("scale"))
        return _hosts(result, heads_first_out)

    def _rows(self, sharding: Sharding, queries: int, keys: int) -> Rows:
        rows = sharding.rows
        if keys != rows.counts[rows.rank]:  # SD3.5 also attends among the picture's tokens alone
            rows = rows.only(list(rows.totals)[-1])
        if keys != rows.counts[rows.rank] or (self.how == "heads" and queries != keys):
            raise Misfit("a block attends to other tokens than its own")
        return rows

    def _spared(self, queries: int, keys: int, alike: bool, mask: Any) -> Callable[..., Tensor] | None:
        """Fast Attention, if it serves this call: a block's first self-attention, with no mask but of keys."""
        sparing, picture = self.sparing, self.picture
        if sparing is None or self.how != "heads":
            return None
        sparing.attention.work["full"] += queries * keys
        if picture is None or self.called:
            return None
        if not (alike and keys == picture.total and (mask is None or _of_keys(mask))):
            sparing.attention.notices["A mask or a patch shapes some attention, which was therefore full."] = None
            return None
        return lambda *rest: sparing.attention(sparing.order, Question(self.block, picture, *rest))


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
