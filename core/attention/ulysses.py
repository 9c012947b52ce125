"""Ulysses: ranks trade their share of the tokens for a share of the heads, attend, and trade back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..base.shards import Parts, Span, TokenShard, shares, spans, waves_for
from ..comm.group import Group

Attend = Callable[[Tensor, Tensor, Tensor, slice], Tensor]
"""Attention over the whole sequence for some heads: q, k, v and the result are `[batch, tokens, heads, dim]`."""


def ulysses(
    qkv: Sequence[Tensor], attend: Attend, group: Group, counts: Sequence[int], weights: Parts, order: TokenShard | None,
    overlaps: bool = True,
) -> Tensor:  # fmt: skip
    """q, k, v and the result are `[batch, own tokens, heads, dim]`. Neither tokens nor heads need divide evenly.

    Rank `i` has `counts[i]` tokens, and gets heads by `weights`. Plain attention does not care in which order it sees
    the tokens. With `order` it sees the sequence's own, which costs a copy and which masks and sparse patterns need.
    If it `overlaps`, a rank attends to its heads in waves, while the next arrives and the last returns.
    """
    batch, tokens, heads, dim = qkv[0].shape
    count = waves_for(batch * sum(counts), min(shares(heads, weights))) if overlaps else 1
    of_ranks = [
        [(at + a, at + b) for a, b in spans(stop - at, count)] for at, stop in spans(heads, weights)
    ]
    waves = list(zip(*of_ranks, strict=True))

    def sizes(wave: Sequence[Span]) -> tuple[list[int], list[int]]:
        """Of one of the tensors: by heads, and by tokens."""
        widths = [batch * (stop - start) * dim for start, stop in wave]
        return [tokens * width for width in widths], [
            count * widths[group.rank] for count in counts
        ]

    def send(wave: Sequence[Span]) -> Callable[[], Tensor]:
        """Tokens are outermost on the wire, so that what arrives from all ranks is already one sequence."""
        sent, expected = ([3 * size for size in some] for some in sizes(wave))
        packed = qkv[0].new_empty(sum(sent))
        for parcel, (start, stop) in zip(packed.split(sent), wave, strict=True):
            slots = parcel.view(tokens, 3, batch, stop - start, dim).permute(1, 2, 0, 3, 4)
            for slot, source in zip(slots, qkv, strict=True):
                slot.copy_(source[:, :, start:stop])
        return group.exchange(packed, sent, expected)

    def attended(got: Tensor, start: int, stop: int) -> Tensor:
        if start == stop:
            return got
        got = got.view(-1, 3, batch, stop - start, dim)
        q, k, v = (order.arrange(got, 0) if order else got).permute(1, 2, 0, 3, 4)
        result = attend(q, k, v, slice(start, stop)).transpose(0, 1)
        return (order.deal(result, 0) if order else result).contiguous().view(-1).to(got.dtype)

    coming, returning = [send(waves[0])], []
    for at, wave in enumerate(waves):
        coming += map(send, waves[at + 1 : at + 2])
        returning.append(
            group.exchange(attended(coming.pop(0)(), *wave[group.rank]), *reversed(sizes(wave)))
        )
    pieces: dict[Span, Tensor] = {}
    for wave in waves:
        for parcel, (start, stop) in zip(
            returning.pop(0)().split(sizes(wave)[0]), wave, strict=True
        ):
            pieces[start, stop] = parcel.view(tokens, batch, stop - start, dim).transpose(0, 1)
    return torch.cat([pieces[span] for span in sorted(pieces)], dim=2)
