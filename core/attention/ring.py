"""Ring attention: a rank keeps its queries, while every rank's keys and values go round."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.backends import cuda

from ..comm.group import Group

Kernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Attention that also gives each query's log-sum-exp. q, k, v and the result are `[batch, heads, tokens, dim]`."""


def kernel_for(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Kernel | None:
    """torch's fused kernel for these `[batch, tokens, heads, dim]`, if it has one. The order is ComfyUI's."""
    aten = torch.ops.aten
    if q.is_cpu:
        return lambda *qkv: aten._scaled_dot_product_flash_attention_for_cpu(*qkv, scale=scale)
    if q.is_cuda and q.shape[-1] % 8 == 0:  # the public function would pad other widths
        like = cuda.SDPAParams(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, 0.0, False, False
        )
        if cuda.can_use_flash_attention(like):
            return lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, scale=scale)[:2]
        if cuda.can_use_cudnn_attention(like):
            return lambda *qkv: aten._scaled_dot_product_cudnn_attention(
                *qkv, None, True, scale=scale
            )[:2]
        if cuda.can_use_efficient_attention(like):
            return lambda *qkv: aten._scaled_dot_product_efficient_attention(
                *qkv, None, True, scale=scale
            )[:2]
    return None


def going_round(k: Tensor, v: Tensor, counts: Sequence[int], group: Group) -> Iterator[Tensor]:
    """Each rank's `[2, batch, tokens, heads, dim]` in turn. The next is on its way while the caller uses this one."""
    held, (batch, _, *rest), ranks = torch.stack([k, v]).contiguous(), k.shape, range(group.size)
    token = held.numel() // counts[group.rank]
    for evaluation in range(1, group.size):
        coming = counts[(group.rank - evaluation) % group.size]
        sizes = [held.numel() * (peer == (group.rank + 1) % group.size) for peer in ranks]
        expected = [coming * token * (peer == (group.rank - 1) % group.size) for peer in ranks]
        arrival = group.exchange(held.view(-1), sizes, expected)
        yield held
        held = arrival().view(2, batch, coming, *rest)
    yield held


def ring(q: Tensor, pieces: Iterator[Tensor], kernel: Kernel) -> Tensor:
    """q and the result are `[batch, own tokens, heads, dim]`."""

    def partial_result(piece: Tensor) -> tuple[Tensor, Tensor]:
        result, weight = kernel(q.transpose(1, 2), *piece.transpose(2, 3))
        return result.float(), weight.flatten(2)[
            :, :, : q.shape[1], None
        ]  # some kernels pad it, or add an axis

    total, weight = partial_result(next(pieces))
    for result, own in map(partial_result, pieces):
        total.lerp_(result, torch.sigmoid(own - weight))
        weight = torch.logaddexp(weight, own)
    return total.to(q.dtype).transpose(1, 2)
