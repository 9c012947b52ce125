"""The gather-KV strategy: in a block, a rank computes its own rows and leaves NaN in the others.

Tensors keep their length, so positions stay right. Only keys, values and the block's outputs are
exchanged. Whatever mixes another rank's rows into this rank's makes those NaN too, so a block's
first call shows which rank has which rows. Later calls of the same sizes repeat what the first has
found, and never wait for the device.

Reports and stored proofs call this strategy `lean`.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from ..attention.kernel import Kernel, Mask, repeat_kv
from ..base.numerics import float_tensors
from ..base.shards import Span, cut, paste
from ..base.torch_private import tree_map_only
from ..comm.layout import SEQUENCE
from ..parallel.attention_routing import SubstituteAttention
from .agreement import Diverged
from .replicated import Replicated

RowPlan = dict[Hashable, Any]
"""Which rows a block's first call found where, at each of its steps."""
Decision = TypeVar("Decision")
_MAX_SPANS = 16
"""Rows that fall into more spans are copied by an index, and not span by span."""


class RowsLost(Diverged):
    """Some rows are valid on no rank."""


def _is_valid(rows: Tensor) -> Tensor:
    """Return which rows of `[..., width]` have no NaN."""
    return ~rows.amax(-1).isnan()


class _RowSet:
    """Some positions along one axis. Only making it waits for the device."""

    def __init__(self, is_member: Tensor) -> None:
        edges = torch.nn.functional.pad(is_member.int(), (1, 1)).diff().nonzero()
        self.spans: list[Span] = [(start, stop) for start, stop in edges.view(-1, 2).tolist()]
        self.count = sum(stop - start for start, stop in self.spans)
        copies_by_spans = 0 < len(self.spans) <= _MAX_SPANS
        self._index = None if copies_by_spans else is_member.nonzero()[:, 0]

    def take(self, whole: Tensor, axis: int = 0) -> Tensor:
        """Return these rows of `whole`."""
        if self._index is None:
            return cut(whole, axis, self.spans)
        return whole.index_select(axis, self._index)

    def put(self, whole: Tensor, rows: Tensor, axis: int = 0) -> None:
        """Write `rows` to these positions of `whole`."""
        if self._index is None:
            paste(whole, rows, axis, self.spans)
        else:
            whole.index_copy_(axis, self._index, rows)

    def pad_with_nan(self, rows: Tensor, length: int, axis: int = 0) -> Tensor:
        """Return a tensor of this length that has `rows` at these positions, and NaN elsewhere."""
        whole = rows.new_empty(*rows.shape[:axis], length, *rows.shape[axis + 1 :])
        gap_start = 0
        if self._index is None:  # only the gaps between the spans need filling
            for start, stop in self.spans:
                whole.narrow(axis, gap_start, start - gap_start).fill_(torch.nan)
                gap_start = stop
        whole.narrow(axis, gap_start, length - gap_start).fill_(torch.nan)
        if self.count:
            self.put(whole, rows, axis)
        return whole


@dataclass
class GatherKV(Replicated):
    """Shares all token-wise work in one call of one block."""

    splits_activations: ClassVar[bool] = True

    plan: RowPlan = field(default_factory=dict)
    """An empty plan is filled by this call, and a filled one is followed."""
    _step: int = 0

    def gather_outputs(self, outputs: Any, inputs: Sequence[Tensor]) -> Any:
        """Return the block's outputs with every rank's rows. One that is an input stays that."""

        def gather(output: Tensor) -> Tensor:
            whole = output
            if output.ndim > 1 and float_tensors(output):
                whole = self._fill_in_rows(output.flatten(0, -2), may_be_zeroed=True)
                whole = whole.view(output.shape)
            if not any(output is tensor for tensor in inputs):
                return whole
            if whole.data_ptr() != output.data_ptr():
                output.copy_(whole)
            return output

        with self.agreement.working_alone():
            return tree_map_only(Tensor, gather, outputs)

    def _is_heavy(self, work: float) -> bool:
        return True  # a split module's output is not gathered, so any work pays

    def _decide_once(self, question: Hashable, decide: Callable[[], Decision]) -> Decision:
        """Return what the plan holds for the next step. `decide` runs only if it holds nothing."""
        self._step += 1
        key = (self._step, question)
        if key not in self.plan:
            self.plan[key] = decide()
        decision: Decision = self.plan[key]
        return decision

    def _run_on_local_rows(self, forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        """Apply `forward` to this rank's rows of `x`, and return `[rows, width]` amid NaN."""
        rows = x.flatten(0, -2)

        def find_local_rows() -> _RowSet:
            is_valid = _is_valid(rows)
            if not is_valid.all():
                return _RowSet(is_valid)
            # The input is still whole. This rank takes the same tokens of each sample.
            has_sample_axis = x.ndim > 2 and len(x) < x.shape[1:-1].numel()
            tokens = len(rows) // len(x) if has_sample_axis else len(rows)
            start, stop = self._local_span(tokens)
            positions = torch.arange(len(rows), device=x.device) % tokens
            return _RowSet((start <= positions) & (positions < stop))

        local = self._decide_once(x.shape, find_local_rows)
        # A rank without rows still runs one, which shows the output's width and type.
        output = forward((local.take(rows) if local.count else rows[:1])[None].contiguous())
        return local.pad_with_nan(output[0], len(rows))

    def _split_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Mask,
        kernel: Kernel,
        substitute: SubstituteAttention | None,
    ) -> Tensor:
        """Attend with this rank's queries to all keys, or if that can't be done split by heads."""
        k = self._fill_in_tokens(k)
        v = self._fill_in_tokens(v)
        may_split_queries = (
            kernel.accepts_query_subset
            and not callable(mask)
            and not (substitute and self.substitute_needs_all_queries)
        )

        def find_local_queries() -> _RowSet | None:
            """Return None unless each rank has some tokens of all samples, and none has all."""
            is_valid = _is_valid(q).all(2)  # [batch, tokens]
            is_local = is_valid.all(0)  # [tokens]
            is_shard = bool((is_valid == is_local).all() and is_local.any() and not is_local.all())
            if self.agreement.all_agree(is_shard and may_split_queries):
                return _RowSet(is_local)
            return None

        local = self._decide_once(("queries", q.shape, may_split_queries), find_local_queries)
        if local is None:
            return super()._split_attention(self._fill_in_tokens(q), k, v, mask, kernel, substitute)

        self.splits_made += 1
        queries = q.shape[1]
        if isinstance(mask, Tensor) and mask.ndim > 1 and mask.shape[-2] == queries:
            mask = local.take(mask, mask.ndim - 2)
        local_q = local.take(q, 1)
        k, v = repeat_kv(q, k, v)
        if substitute:
            output = substitute(local.spans, local_q, k, v, mask, kernel)
        else:
            output = kernel.attend(local_q, k, v, mask)
        return local.pad_with_nan(output, queries, 1)

    def _fill_in_tokens(self, x: Tensor) -> Tensor:
        """Return `[batch, tokens, heads, dim]` with every rank's tokens."""
        return self._fill_in_rows(x.flatten(2).flatten(0, 1)).view(x.shape)

    def _fill_in_rows(self, rows: Tensor, may_be_zeroed: bool = False) -> Tensor:
        """Return `[rows, width]` with every rank's rows, written in place if it is contiguous.

        With `may_be_zeroed`, the block may have turned NaN into zero, as Flux's blocks do.
        """
        rows_by_sender = self._decide_once(
            ("held", rows.shape), lambda: self._find_senders(rows, may_be_zeroed)
        )
        if not rows_by_sender:
            return rows
        self._check_inputs(("mend", *rows.shape))
        group = self.mesh.group(*SEQUENCE)
        counts = [row_set.count for row_set in rows_by_sender]
        whole = rows.contiguous()
        received = group.gather(rows_by_sender[group.rank].take(whole), counts).split(counts)
        for sender, row_set in enumerate(rows_by_sender):
            if sender != group.rank:
                row_set.put(whole, received[sender])
        return whole

    def _find_senders(self, rows: Tensor, may_be_zeroed: bool) -> list[_RowSet]:
        """Return the rows that each rank must send, or an empty list if all ranks have all rows."""
        group = self.mesh.group(*SEQUENCE)
        self.agreement.meet(("held", *rows.shape))
        # A row's grade is 0 with NaN, and otherwise 1. Where zeros are suspect, others get 2.
        is_valid = _is_valid(rows)
        local_grades = is_valid.to(torch.uint8)
        if may_be_zeroed:
            local_grades += (is_valid & rows.any(1)).to(torch.uint8)
        grades = group.stack(local_grades)  # [ranks, rows]
        best_grade, best_rank = grades.max(0)
        if not self.agreement.all_agree(bool(best_grade.all())):
            raise RowsLost("no rank has some of its rows")
        is_needed = (grades < best_grade).any(0)
        if not is_needed.any():
            return []
        return [_RowSet(is_needed & (best_rank == rank)) for rank in range(group.size)]
