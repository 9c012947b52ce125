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
from ..core.attention.sdpa import torchs
from ..core.attention.sparse import Shape, sparse_attention
from ..core.attention.window import Picture
from ..core.optimizations.fast_attention.cached_attention import Question
from . import trained_attention
from .cases import Case, Subject, Way, wan
from .measures import Round, Servers, report_of, seconds_of, timed

KEEP, _BLOCK = 0.2, 64
_DENSE = torchs(None, 0).attend


def sparse_kernel(case: Case, servers: Servers) -> Round:
    """With the grouping and the choosing. Its time does not depend on the values."""
    torch.set_num_threads(1)
    place: Any = {"device": "cuda", "dtype": torch.bfloat16} if torch.cuda.is_available() else {}

    def one(tokens: int, heads: int) -> dict[str, float]:
        q, k, v = torch.randn(3, 1, tokens, heads, 128, **place)
        attend = kitchen.attend if kitchen.fits(q, k, v) else sparse_attention
        ours = partial(
            attend, q, k, v, KEEP, 128**-0.5, Picture((tokens // 1600, 40, 40), 0, tokens)
        )
        before, dense, after = map(seconds_of, [ours, partial(_DENSE, q, k, v, None), ours])
        return {"seconds dense": dense, "speed-up": 2 * dense / (before + after)}

    with torch.inference_mode():
        return {name: one(**way.node) for name, way in case.ways.items()}


def sparse_step(case: Case, servers: Servers) -> Round:
    """The first step is dense, so the others are timed as what they add to a plain run of one step."""
    ((name, way),), plain = case.ways.items(), timed(servers.main, replace(case, steps=1)).seconds
    ours = servers.main.run(case.workflow(way.node))
    step = (ours.seconds - plain) / (case.steps - 1)
    return {
        name: {
            "seconds a plain step": plain,
            "attention saved": report_of(ours)["saved"],
            "speed-up": plain / step,
        }
    }


def published_rule(q: Tensor, k: Tensor, v: Tensor, pairs: float) -> Tensor:
    """Sol-Attn on one head, with so many keys for each query: blocks of 64 in the sequence's order, by their means."""
    blocks = [x.split(_BLOCK) for x in (q, k, v)]
    mean_q, mean_k, mean_v = (torch.stack([block.mean(0) for block in some]) for some in blocks)
    sizes, scale = torch.tensor([float(len(block)) for block in blocks[1]]), q.shape[1] ** -0.5
    places, results = torch.arange(len(sizes)), []
    for at, own in enumerate(blocks[0]):
        scores = scale * mean_k @ mean_q[at]
        kept = (
            scores.masked_fill((places - at).abs() <= 1, torch.inf)
            .topk(round(pairs / _BLOCK))
            .indices
        )
        keys, values = (torch.cat([some[index] for index in kept]) for some in blocks[1:])
        tail = (scores + sizes.log()).index_fill(0, kept, -torch.inf).expand(len(own), -1)
        results.append(
            torch.cat([scale * own @ keys.T, tail], 1).softmax(1) @ torch.cat([values, mean_v])
        )
    return torch.cat(results)


def errors_of(sample: trained_attention.Sample) -> dict[str, float]:
    """Relative, at equal work."""
    (_, grid, q, k, v, exact), total = sample, sample.q.shape[1]
    size = grid[0] * grid[1]
    asked = Question(
        0, Picture(grid, total - size, total), [(0, total)], q, k, v, None, torchs(None, 0).attend
    )
    pairs, scale = Shape.of(size, size, KEEP).work, q.shape[3] ** -0.5
    heads = zip(*(x[0].unbind(1) for x in (q, k, v)), strict=True)
    results = {
        "adaptive": asked.around(
            sparse_attention(q[:, asked.own], k, v, KEEP, scale, asked.picture)
        ),
        "windows": asked.around(asked.windowed(pairs / size)[0]),
        "published": torch.stack([published_rule(a, b, c, pairs) for a, b, c in heads], 1),
    }
    return {name: float((result - exact).norm() / exact.norm()) for name, result in results.items()}


def sparse_error(case: Case, servers: Servers) -> Round:
    if not (photo := os.environ.get("BLOCKSTRIDE_PHOTO")):
        raise SystemExit(
            "Set BLOCKSTRIDE_PHOTO to the path of a photograph that is at least 1,600 pixels high."
        )
    with torch.inference_mode():
        found = {
            sample.name: errors_of(sample) for sample in trained_attention.samples(Path(photo))
        }
    mean = {
        name: statistics.mean(one[name] for one in found.values())
        for name in ("adaptive", "windows", "published")
    }
    ratios = {
        f"against {name}": {"times the error": mean["adaptive"] / mean[name]}
        for name in ("windows", "published")
    }
    return found | ratios


def chunks(case: Case, servers: Servers) -> Round:
    from . import chunked_block

    return {"chunks": chunked_block.measured(32_000)}


def cases(devices: str) -> dict[str, Case]:
    cpu = "cpu" in devices

    def about(text: str) -> Subject:
        return Subject(text, "", lambda path: None, ())

    sizes = {
        f"{n:,} tokens": Way({"tokens": n, "heads": few if cpu else 12}, preset)
        for n, few, preset in ((16_000, 4, 3), (64_000, 1, 4))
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
