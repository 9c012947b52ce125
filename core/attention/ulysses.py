"""Ulysses: ranks trade a shard of the tokens for a shard of the heads, attend, and trade back."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..base.shards import Parts, Span, TokenShard, shares, spans, ulysses_wave_count
from ..comm.group import Group

AttendToHeads = Callable[[Tensor, Tensor, Tensor, slice], Tensor]
"""Attention over the whole sequence, given q, k, v and which heads those are.

q, k, v and the result are `[batch, tokens, heads, dim]`.
"""
_Wave = Sequence[Span]
"""The heads that each rank attends with in one round of exchanges."""
_Pending = Callable[[], Tensor]
"""Waits for an exchange, and returns what has arrived as a flat tensor."""


def ulysses(
    qkv: Sequence[Tensor],
    attend: AttendToHeads,
    group: Group,
    counts: Sequence[int],
    weights: Parts,
    order: TokenShard | None,
    overlaps: bool = True,
) -> Tensor:
    """Return this rank's part of attention over the whole sequence.

    q, k, v and the result are `[batch, local tokens, heads, dim]`. Rank `i` has `counts[i]` tokens,
    and gets heads in proportion to `weights`. Neither tokens nor heads need divide evenly.

    Plain attention does not care in which order it sees the tokens. With `order`, it sees the
    sequence's own, which costs a copy and which masks and sparse patterns need.

    With `overlaps`, a rank works through its heads in waves. It attends to one wave while the next
    arrives and the previous one returns.
    """
    batch, local_tokens, heads, dim = qkv[0].shape
    wave_count = (
        ulysses_wave_count(batch * sum(counts), min(shares(heads, weights))) if overlaps else 1
    )
    waves = _plan_waves(heads, weights, wave_count)

    def sizes_at_home(wave: _Wave) -> list[int]:
        """Return the size of this rank's tokens in each rank's heads, for one tensor."""
        return [local_tokens * batch * (stop - start) * dim for start, stop in wave]

    def sizes_while_attending(wave: _Wave) -> list[int]:
        """Return the size of each rank's tokens in this rank's heads, for one tensor."""
        start, stop = wave[group.rank]
        return [tokens * batch * (stop - start) * dim for tokens in counts]

    def send_qkv(wave: _Wave) -> _Pending:
        send_sizes = [3 * size for size in sizes_at_home(wave)]
        receive_sizes = [3 * size for size in sizes_while_attending(wave)]
        buffer = qkv[0].new_empty(sum(send_sizes))
        for message, (start, stop) in zip(buffer.split(send_sizes), wave, strict=True):
            # Tokens are outermost, so that what arrives from all ranks is already one sequence.
            slots = message.view(local_tokens, 3, batch, stop - start, dim).permute(1, 2, 0, 3, 4)
            for slot, source in zip(slots, qkv, strict=True):
                slot.copy_(source[:, :, start:stop])
        return group.exchange(buffer, send_sizes, receive_sizes)

    def attend_to_wave(received: Tensor, wave: _Wave) -> Tensor:
        start, stop = wave[group.rank]
        if start == stop:  # this rank has no heads, so `received` is empty
            return received
        received = received.view(-1, 3, batch, stop - start, dim)  # [tokens, 3, batch, heads, dim]
        sequence = order.arrange(received, 0) if order else received
        q, k, v = sequence.permute(1, 2, 0, 3, 4)
        output = attend(q, k, v, slice(start, stop)).transpose(0, 1)  # [tokens, batch, heads, dim]
        if order:
            output = order.deal(output, 0)
        return output.contiguous().view(-1).to(received.dtype)

    def send_output(output: Tensor, wave: _Wave) -> _Pending:
        return group.exchange(output, sizes_while_attending(wave), sizes_at_home(wave))

    # An exchange leaves its queue as it is awaited, so that its buffers are freed early.
    arriving = deque([send_qkv(waves[0])])
    returning: deque[_Pending] = deque()
    for index, wave in enumerate(waves):
        if index + 1 < len(waves):
            arriving.append(send_qkv(waves[index + 1]))
        returning.append(send_output(attend_to_wave(arriving.popleft()(), wave), wave))

    outputs_by_heads: dict[Span, Tensor] = {}
    for wave in waves:
        messages = returning.popleft()().split(sizes_at_home(wave))
        for message, (start, stop) in zip(messages, wave, strict=True):
            output = message.view(local_tokens, batch, stop - start, dim)
            outputs_by_heads[start, stop] = output.transpose(0, 1)
    return torch.cat([outputs_by_heads[span] for span in sorted(outputs_by_heads)], dim=2)


def _plan_waves(heads: int, weights: Parts, wave_count: int) -> list[_Wave]:
    """Divide the heads among the ranks, and each rank's heads among the waves."""
    spans_by_rank = []
    for first_head, end_head in spans(heads, weights):
        local_spans = spans(end_head - first_head, wave_count)
        spans_by_rank.append(
            [(first_head + start, first_head + stop) for start, stop in local_spans]
        )
    return list(zip(*spans_by_rank, strict=True))
