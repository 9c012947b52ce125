"""The cases for adaptive sparse attention and for chunks of tokens."""

import os
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..core.attention import kitchen
from ..core.attention.sdpa import make_torch_kernel
from ..core.attention.sparse import SparsePattern, sparse_attention
from ..core.attention.window import Picture
from ..core.optimizations.fast_attention.inputs import AttentionInputs
from . import trained_attention
from .cases import Case, Subject, Way, wan
from .measures import Round, Servers, report_of, seconds_of, timed

KEEP = 0.2
_BLOCK = 64
_DENSE = make_torch_kernel(None, 0).attend


def sparse_kernel(case: Case, servers: Servers) -> Round:
    """Time sparse attention with its grouping and choosing, which takes as long on any values."""
    torch.set_num_threads(1)
    placement: Any = (
        {"device": "cuda", "dtype": torch.bfloat16} if torch.cuda.is_available() else {}
    )

    def measure(tokens: int, heads: int) -> dict[str, float]:
        q, k, v = torch.randn(3, 1, tokens, heads, 128, **placement)
        attend = kitchen.attend if kitchen.fits(q, k, v) else sparse_attention
        sparse = partial(
            attend, q, k, v, KEEP, 128**-0.5, Picture((tokens // 1600, 40, 40), 0, tokens)
        )
        sparse_before = seconds_of(sparse)
        dense = seconds_of(partial(_DENSE, q, k, v, None))
        sparse_after = seconds_of(sparse)
        mean_sparse = (sparse_before + sparse_after) / 2
        return {"seconds dense": dense, "speed-up": dense / mean_sparse}

    with torch.inference_mode():
        return {name: measure(**way.node) for name, way in case.ways.items()}


def sparse_step(case: Case, servers: Servers) -> Round:
    """Time the sparse steps as what they add to a plain run of one step: the first is dense."""
    ((name, way),) = case.ways.items()
    plain = timed(servers.main, replace(case, steps=1)).seconds
    result = servers.main.run(case.workflow(way.node))
    step = (result.seconds - plain) / (case.steps - 1)
    return {
        name: {
            "seconds a plain step": plain,
            "attention saved": report_of(result)["saved"],
            "speed-up": plain / step,
        }
    }


def published_rule(q: Tensor, k: Tensor, v: Tensor, pairs: float) -> Tensor:
    """Return Sol-Attn on one head of `[tokens, dim]`, with `pairs` keys for each query.

    It takes blocks of 64 in the sequence's order, and chooses among them by their means.
    """
    q_blocks, k_blocks, v_blocks = (x.split(_BLOCK) for x in (q, k, v))
    mean_q, mean_k, mean_v = (
        torch.stack([block.mean(0) for block in blocks])
        for blocks in (q_blocks, k_blocks, v_blocks)
    )
    sizes = torch.tensor([float(len(block)) for block in k_blocks])
    scale = q.shape[1] ** -0.5
    positions = torch.arange(len(sizes))
    results = []
    for position, queries in enumerate(q_blocks):
        scores = scale * mean_k @ mean_q[position]
        is_neighbour = (positions - position).abs() <= 1
        kept = scores.masked_fill(is_neighbour, torch.inf).topk(round(pairs / _BLOCK)).indices
        keys = torch.cat([k_blocks[index] for index in kept])
        values = torch.cat([v_blocks[index] for index in kept])
        # Each block that is not kept takes part as its mean.
        tail = (scores + sizes.log()).index_fill(0, kept, -torch.inf).expand(len(queries), -1)
        weights = torch.cat([scale * queries @ keys.T, tail], 1).softmax(1)
        results.append(weights @ torch.cat([values, mean_v]))
    return torch.cat(results)


def errors_of(sample: trained_attention.Sample) -> dict[str, float]:
    """Return each method's relative error at equal work."""
    _, grid, q, k, v, exact = sample
    total = q.shape[1]
    size = grid[0] * grid[1]
    asked = AttentionInputs(
        0,
        Picture(grid, total - size, total),
        [(0, total)],
        q,
        k,
        v,
        None,
        make_torch_kernel(None, 0).attend,
    )
    pairs = SparsePattern.of(size, size, KEEP).work
    scale = q.shape[3] ** -0.5
    heads = zip(*(x[0].unbind(1) for x in (q, k, v)), strict=True)
    results = {
        "adaptive": asked.with_other_queries(
            sparse_attention(q[:, asked.picture_rows], k, v, KEEP, scale, asked.picture)
        ),
        "windows": asked.with_other_queries(asked.windowed(pairs / size)[0]),
        "published": torch.stack([published_rule(a, b, c, pairs) for a, b, c in heads], 1),
    }
    return {name: float((result - exact).norm() / exact.norm()) for name, result in results.items()}


def sparse_error(case: Case, servers: Servers) -> Round:
    if not (photo := os.environ.get("BLOCKSTRIDE_PHOTO")):
        raise SystemExit(
            "Set BLOCKSTRIDE_PHOTO to the path of a photograph that is at least 1,600 pixels high."
        )
    with torch.inference_mode():
        errors = {
            sample.name: errors_of(sample) for sample in trained_attention.samples(Path(photo))
        }
    mean = {
        name: statistics.mean(by_method[name] for by_method in errors.values())
        for name in ("adaptive", "windows", "published")
    }
    ratios = {
        f"against {name}": {"times the error": mean["adaptive"] / mean[name]}
        for name in ("windows", "published")
    }
    return errors | ratios


def chunks(case: Case, servers: Servers) -> Round:
    from . import chunked_block

    return {"chunks": chunked_block.measured(32_000)}


def cases(devices: str) -> dict[str, Case]:
    cpu = "cpu" in devices

    def about(text: str) -> Subject:
        return Subject(text, "", lambda path: None, ())

    sizes = {
        f"{tokens:,} tokens": Way({"tokens": tokens, "heads": cpu_heads if cpu else 12}, target)
        for tokens, cpu_heads, target in ((16_000, 4, 3), (64_000, 1, 4))
    }
    long = wan("long_wan", 1, 10, 80, 80) if cpu else wan("deep_wan", 30, 21, 60, 104)
    rivals = {"against windows": Way({}, 0.5), "against published": Way({}, 1)}
    return {
        "sparse": Case("sparse_kernel", about("heads of 128, with a fifth kept"), sizes),
        "sparse-wan": Case(
            "sparse_step",
            long,
            {"adaptive": Way({"method": "adaptive"}, 1.5)},
            2,
            kind="FastAttention",
        ),
        "sparse-error": Case("sparse_error", about("trained attention over 16,000 tokens"), rivals),
        "chunks": Case(
            "chunks", about("a block of Wan 1.3B, 32,000 tokens"), {"chunks": Way({}, 0.6)}
        ),
    }
