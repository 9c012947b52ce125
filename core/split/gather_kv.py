"""The lean split: within a block, a rank computes only its own rows, and leaves NaN in the others.

Tensors keep their length, so positions stay right. Only keys, values and the block's outputs are exchanged. Whatever
mixes another rank's rows into its own makes them NaN too, so a block's first call shows which rank has which rows.
Later calls of the same sizes repeat what that found, and never wait for the device.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..attention.kernel import Kernel
from ..base.numerics import numbers
from ..base.shards import Span, cut, paste
from ..base.torch_private import tree_map_only
from ..comm.layout import SEQUENCE
from ..parallel.attention_routing import for_each_head
from .agreement import Diverged
from .replicated import Replicated

Plan = dict[Hashable, Any]
"""What a block's first call found, at each of its steps."""
_MOST_SPANS = 16


class Lost(Diverged):
    """No rank has some rows."""


def _valid(rows: Tensor) -> Tensor:
    return ~rows.amax(-1).isnan()


class _Some:
    """Rows along the first axis."""

    def __init__(self, flags: Tensor) -> None:
        edges = torch.nn.functional.pad(flags.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
        self.spans: list[Span] = [(start, stop) for start, stop in edges]
        self.count = sum(stop - start for start, stop in self.spans)
        self._index = None if 0 < len(edges) <= _MOST_SPANS else flags.nonzero()[:, 0]

    def take(self, whole: Tensor, axis: int = 0) -> Tensor:
        return (
            cut(whole, axis, self.spans)
            if self._index is None
            else whole.index_select(axis, self._index)
        )

    def amid_nan(self, own: Tensor, length: int, axis: int = 0) -> Tensor:
        whole = own.new_empty(*own.shape[:axis], length, *own.shape[axis + 1 :])
        edges = [0, *(edge for span in self.spans for edge in span if self._index is None), length]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            whole.narrow(axis, start, stop - start).fill_(torch.nan)
        return self.put(whole, own, axis) if self.count else whole

    def put(self, whole: Tensor, own: Tensor, axis: int = 0) -> Tensor:
        paste(whole, own, axis, self.spans) if self._index is None else whole.index_copy_(
            axis, self._index, own
        )
        return whole


@dataclass
class GatherKV(Replicated):
    plan: Plan = field(default_factory=dict)
    _step: int = 0
    gathers = False

    def _pays(self, work: float) -> bool:
        return True

    def _recall(self, what: Hashable, find: Callable[[], Any]) -> Any:
        self._step += 1
        if (self._step, what) not in self.plan:
            self.plan[self._step, what] = find()
        return self.plan[self._step, what]

    def _by_rows(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)

        def find() -> _Some:
            if not (valid := _valid(rows)).all():
                return _Some(valid)
            samples = len(x) if x.ndim > 2 and len(x) < x.shape[1:-1].numel() else 1
            start, stop = self._own(len(rows) // samples)
            places = torch.arange(len(rows), device=x.device) % (len(rows) // samples)
            return _Some((start <= places) & (places < stop))

        own: _Some = self._recall(x.shape, find)
        part = forward((own.take(rows) if own.count else rows[:1])[None].contiguous())[0]
        return own.amid_nan(part, len(rows))

    def _mended(self, rows: Tensor, zeroed: bool = False) -> Tensor:
        """With every rank's rows, in place. With `zeroed`, a block may have turned NaN into zero, as Flux's do."""
        group, shape = self.mesh.group(*SEQUENCE), rows.shape

        def find() -> list[_Some]:
            self.agreement.meet(("held", *shape))
            grades = group.stack(
                _valid(rows).to(torch.uint8) * (1 + rows.any(1).to(torch.uint8) if zeroed else 1)
            )
            best, holder = grades.max(0)
            if not self.agreement.all(bool(best.all())):
                raise Lost("no rank has some of its rows")
            lacking = (grades < best).any(0)
            return (
                [_Some(lacking & (holder == rank)) for rank in range(group.size)]
                if lacking.any()
                else []
            )

        if gives := self._recall(("held", shape), find):
            self._meet(("mend", *shape))
            counts, rows = [some.count for some in gives], rows.contiguous()
            got = group.gather(gives[group.rank].take(rows), counts).split(counts)
            for rank, some in enumerate(gives):
                some.put(rows, got[rank]) if rank != group.rank else None
        return rows

    def _whole(self, x: Tensor) -> Tensor:
        return self._mended(x.flatten(2).flatten(0, 1)).view(x.shape)

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Any, kernel: Kernel, spared: Any
    ) -> Tensor:
        def find() -> _Some | None:
            """None unless every rank has some tokens of all samples, and no rank has all."""
            valid = _valid(q).all(2)
            tokens = valid.all(0)
            fits = bool((valid == tokens).all() and tokens.any() and not tokens.all()) and by_query
            return _Some(tokens) if self.agreement.all(fits) else None

        k, v, by_query = self._whole(k), self._whole(v), kernel.by_query and not callable(mask)
        by_query &= not (spared and self.groups_queries)
        own: _Some | None = self._recall(("queries", q.shape, by_query), find)
        if own is None:
            return super()._attend(self._whole(q), k, v, mask, kernel, spared)
        self.shared += 1
        if isinstance(mask, Tensor) and mask.ndim > 1 and mask.shape[-2] == q.shape[1]:
            mask = own.take(mask, mask.ndim - 2)
        qkv = own.take(q, 1), *for_each_head(q, k, v)
        part = spared(own.spans, *qkv, mask, kernel) if spared else kernel.attend(*qkv, mask)
        return own.amid_nan(part, q.shape[1], 1)

    def finished(self, outputs: Any, inputs: Sequence[Tensor]) -> Any:
        """The block's outputs, whole. One that is an input stays that."""

        def whole(x: Tensor) -> Tensor:
            mended = (
                self._mended(x.flatten(0, -2), True).view(x.shape)
                if x.ndim > 1 and numbers(x)
                else x
            )
            if not any(x is one for one in inputs):
                return mended
            return x if mended.data_ptr() == x.data_ptr() else x.copy_(mended)

        with self.agreement.apart():
            return tree_map_only(Tensor, whole, outputs)
