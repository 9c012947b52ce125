"""Ring attention: each rank keeps its queries, while all ranks' keys and values go round."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.backends import cuda

from ..base.torch_private import (
    cpu_attention_with_lse,
    cudnn_attention_with_lse,
    efficient_attention_with_lse,
    flash_attention_with_lse,
)
from ..comm.group import Group

LseKernel = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Attention that returns its output and each query's log-sum-exp (LSE) of the scores.

q, k, v and the output are `[batch, heads, tokens, dim]`.
"""
_HEAD_DIM_MULTIPLE = 8
"""What the CUDA kernels need. Only torch's public function pads other widths."""


def find_lse_kernel(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> LseKernel | None:
    """Return torch's fused kernel for these `[batch, tokens, heads, dim]`, if it has one.

    The order of preference is ComfyUI's.
    """
    if q.is_cpu:
        return partial(cpu_attention_with_lse, scale=scale)
    if not q.is_cuda or q.shape[-1] % _HEAD_DIM_MULTIPLE != 0:
        return None
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    # No mask, no dropout, not causal, and no grouped queries.
    params = cuda.SDPAParams(q, k, v, None, 0.0, False, False)
    if cuda.can_use_flash_attention(params):
        return partial(flash_attention_with_lse, scale=scale)
    if cuda.can_use_cudnn_attention(params):
        return partial(cudnn_attention_with_lse, scale=scale)
    if cuda.can_use_efficient_attention(params):
        return partial(efficient_attention_with_lse, scale=scale)
    return None


def circulate_kv(k: Tensor, v: Tensor, counts: Sequence[int], group: Group) -> Iterator[Tensor]:
    """Yield each rank's keys and values in turn, as `[2, batch, tokens, heads, dim]`.

    Rank `i` has `counts[i]` tokens. The next shard is on its way while the caller uses this one.
    """
    batch, _, heads, dim = k.shape
    next_rank = (group.rank + 1) % group.size
    previous_rank = (group.rank - 1) % group.size
    kv = torch.stack([k, v]).contiguous()
    numbers_per_token = kv.numel() // counts[group.rank]
    for step in range(1, group.size):
        incoming_tokens = counts[(group.rank - step) % group.size]
        send_sizes = [0] * group.size
        send_sizes[next_rank] = kv.numel()
        receive_sizes = [0] * group.size
        receive_sizes[previous_rank] = incoming_tokens * numbers_per_token
        wait = group.exchange(kv.view(-1), send_sizes, receive_sizes)
        yield kv
        kv = wait().view(2, batch, incoming_tokens, heads, dim)
    yield kv


def ring(q: Tensor, kv_shards: Iterator[Tensor], kernel: LseKernel) -> Tensor:
    """Attend to one shard of keys and values after another, and merge the partial softmaxes.

    q and the result are `[batch, local tokens, heads, dim]`. Each shard is
    `[2, batch, tokens, heads, dim]`.
    """
    queries = q.shape[1]

    def attend_to(kv: Tensor) -> tuple[Tensor, Tensor]:
        k, v = kv.transpose(2, 3)
        output, lse = kernel(q.transpose(1, 2), k, v)
        lse = lse.flatten(2)[:, :, :queries, None]  # some kernels pad it, or add an axis
        return output.float(), lse  # [batch, heads, queries, dim] and [batch, heads, queries, 1]

    output, lse = attend_to(next(kv_shards))
    for shard_output, shard_lse in map(attend_to, kv_shards):
        # The shard's share of the softmax so far is exp(shard_lse) / (exp(lse) + exp(shard_lse)).
        output.lerp_(shard_output, torch.sigmoid(shard_lse - lse))
        lse = torch.logaddexp(lse, shard_lse)
    return output.to(q.dtype).transpose(1, 2)
