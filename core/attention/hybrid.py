"""Hybrid sequence parallelism: Ulysses among neighbouring ranks, and a ring among those groups."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..comm.mesh import Mesh
from .kernel import Kernel
from .ring import circulate_kv, find_lse_kernel, ring
from .ulysses import ulysses


def hybrid_attention(
    attend: Callable[..., Tensor],
    qkv: Sequence[Tensor],
    mesh: Mesh,
    tokens: Sequence[int],
    kernel: Kernel,
) -> Tensor:
    """Return this rank's part of attention over the whole sequence.

    q, k, v and the result are `[batch, local tokens, heads, dim]`, and rank `i` has `tokens[i]`
    tokens. Where no kernel gives a log-sum-exp to merge by, all keys and values are collected and
    go to `attend(q, k, v)`.
    """
    degree = mesh.layout.ulysses
    tokens_by_group = [tokens[start : start + degree] for start in range(0, len(tokens), degree)]
    ring_tokens = [sum(group_tokens) for group_tokens in tokens_by_group]

    def attend_in_ring(q: Tensor, k: Tensor, v: Tensor, heads: slice = slice(None)) -> Tensor:
        kv_shards = circulate_kv(k, v, ring_tokens, mesh.group("ring"))
        lse_kernel = find_lse_kernel(q, k, v, kernel.scale) if kernel.matches_torch else None
        if lse_kernel is not None:
            return ring(q, kv_shards, lse_kernel)
        all_keys, all_values = torch.cat(list(kv_shards), 2)
        return attend(q, all_keys, all_values)

    if degree == 1:
        q, k, v = qkv
        return attend_in_ring(q, k, v)
    return ulysses(
        qkv,
        attend_in_ring,
        mesh.group("ulysses"),
        tokens_by_group[mesh.index("ring")],
        mesh.weights("ulysses"),
        order=None,
        overlaps=False,  # the groups differ in their tokens, and so would in their waves
    )
