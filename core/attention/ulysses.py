"""Ulysses: ranks trade their share of the tokens for a share of the heads, attend, and trade back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..parallel.group import Group
from ..parallel.rows import Parts, Rows, shares, spans

Attend = Callable[[Tensor, Tensor, Tensor, slice], Tensor]
"""Attention over the whole sequence for some heads: q, k, v and the result are `[batch, tokens, heads, dim]`."""


def ulysses(
    qkv: Sequence[Tensor], attend: Attend, group: Group, counts: Sequence[int], weights: Parts, order: Rows | None
) -> Tensor:
    """q, k, v and the result are `[batch, own tokens, heads, dim]`. Neither tokens nor heads need divide evenly.

    Rank `i` has `counts[i]` tokens, and gets heads by `weights`. Plain attention does not care in which order it sees
    the tokens. With `order` it sees the sequence's own, which costs a copy and which masks and sparse patterns need.
    """
    batch, tokens, heads, dim = qkv[0].shape
    head_counts, head_spans = shares(heads, weights), spans(heads, weights)
    own_heads = head_counts[group.rank]
    by_heads = [tokens * batch * count * dim for count in head_counts]
    by_tokens = [count * batch * own_heads * dim for count in counts]

    # Tokens are outermost on the wire, so that what arrives from all ranks is already one sequence.
    sizes = [3 * size for size in by_heads]
    packed = qkv[0].new_empty(sum(sizes))
    for parcel, (start, stop) in zip(packed.split(sizes), head_spans, strict=True):
        slots = parcel.view(tokens, 3, batch, stop - start, dim).permute(1, 2, 0, 3, 4)
        for slot, source in zip(slots, qkv, strict=True):
            slot.copy_(source[:, :, start:stop])
    got = group.exchange(packed, sizes, [3 * size for size in by_tokens])()
    del packed, parcel, slots, slot

    if own_heads:
        got = got.view(-1, 3, batch, own_heads, dim)
        q, k, v = (order.arrange(got, 0) if order else got).permute(1, 2, 0, 3, 4)
        result = attend(q, k, v, slice(*head_spans[group.rank])).transpose(0, 1)
        result = (order.deal(result, 0) if order else result).contiguous().view(-1).to(got.dtype)
        del q, k, v
    else:
        result = got
    del got

    parcels = group.exchange(result, by_tokens, by_heads)().split(by_heads)
    pieces = [parcel.view(tokens, batch, count, dim) for parcel, count in zip(parcels, head_counts, strict=True)]
    return torch.cat([piece.transpose(0, 1) for piece in pieces], dim=2)
