"""Adaptive sparse attention: each group of like queries attends to the blocks of like keys that matter most to it.

Every other block joins the same softmax as one key, its mean. Nothing is calibrated or stored, and each sample and head
is treated by itself, so ranks that trade heads get the result of one card.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .grouping import evenly, grouped, places_in, rows
from .window import Picture

_GROUPS, _BLOCKS = (
    1 / 8,
    4,
)  # times the root of the tokens, so that choosing takes a falling share of the work
_PROBES, _VOTERS = (
    8,
    128,
)  # the queries of a group that meet all keys, and those that meet all means
_AT_ONCE = (
    1 << 20,
    1 << 26,
)  # numbers: on a CPU what its cache holds, and on a card enough to keep it busy


@dataclass(frozen=True)
class SparseSettings:
    keep: float = 0.2
    on_trial: bool = False
    """Whether it must first prove finite, close and faster than the model's own kernel."""

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            raise ValueError(
                f"keep is {self.keep}. Set it to a share above 0 and up to 1, such as 0.2."
            )


class Shape(NamedTuple):
    groups: int
    blocks: int
    block_size: int
    kept: int
    """Blocks, for each group."""
    choosing: float
    """What that takes for each query, in keys. It needs scores and no values, which is half of a key's work."""

    @staticmethod
    def of(queries: int, keys: int, keep: float) -> "Shape":
        """`keep` is the share of dense attention's work, with the means and the choosing."""
        wanted = _GROUPS * queries**0.5, min(_BLOCKS * keys**0.5, keys)
        groups, blocks = (1 << round(math.log2(max(count, 1))) for count in wanted)
        size, choosing = (
            -(-keys // blocks),
            groups * (_PROBES * keys + _VOTERS * blocks) / 2 / queries,
        )
        kept = blocks if keep >= 1 else int((keep * keys - blocks - choosing) / max(size - 1, 1))
        return Shape(groups, blocks, size, min(max(kept, 1), blocks), choosing)

    @property
    def keys(self) -> int:
        """That a query meets."""
        return self.kept * self.block_size + self.blocks - self.kept

    @property
    def work(self) -> int:
        return round(self.keys + self.choosing)


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, keep: float, scale: float, picture: Picture, first: int = 0,
    bias: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """q, k, v and the result are `[batch, tokens, heads, dim]`. Keys outside the `picture` are always seen.

    q has the picture's queries from the `first` on. `bias` is added to each key's score, as `[batch, heads, tokens]`.
    """
    (batch, _, heads, dim), result = q.shape, q.new_empty(*q.shape[:3], v.shape[3])
    bias = (q.new_zeros(k.shape[1]) if bias is None else bias).expand(batch, heads, -1)
    step = max(_AT_ONCE[not q.is_cpu] // (k.shape[1] * dim), 1)
    for sample, own in (
        (sample, slice(at, at + step)) for sample in range(batch) for at in range(0, heads, step)
    ):
        qkv = [x[sample, :, own].transpose(0, 1).contiguous() for x in (q, k, v)]
        result[sample, :, own] = _of_heads(
            qkv, bias[sample, own], keep, scale, picture, first
        ).transpose(0, 1)
    return result


def _of_heads(
    qkv: list[Tensor], bias: Tensor, keep: float, scale: float, picture: Picture, first: int
) -> Tensor:
    """All are `[heads, tokens, ...]`."""
    (q, k, v), own = qkv, slice(picture.start, picture.stop)
    (heads, count, dim), device = q.shape, q.device
    shape, places = (
        Shape.of(count, picture.stop - picture.start, keep),
        places_in(picture.grid, device),
    )
    groups, _ = grouped(q, k[:, own], places[first : first + count], shape.groups)
    blocks, is_filler = grouped(k[:, own], q, places, shape.blocks)
    queries, keys, values, biases = (
        rows(q, groups),
        *(rows(x, picture.start + blocks) for x in (k, v, bias)),
    )
    biases = biases.float().masked_fill(is_filler, -math.inf)
    shares = biases.softmax(2).nan_to_num()[:, :, None].to(k.dtype)
    mean_keys, mean_values = ((shares @ x)[:, :, 0] for x in (keys, values))
    found = [
        _weighed(queries[at], keys[at], biases[at], mean_keys[at], scale) for at in range(heads)
    ]
    constraints, weights = map(torch.stack, zip(*found, strict=True))

    # Each group takes its keys from one table: the blocks' own, their means, and those outside the picture.
    def table(exact: Tensor, means: Tensor, whole: Tensor) -> Tensor:
        return torch.cat(
            [exact.flatten(1, 2), means, whole[:, : own.start], whole[:, own.stop :]], 1
        )

    keys, values, biases = (
        table(keys, mean_keys, k),
        table(values, mean_values, v),
        table(biases, weights[:, 0], bias),
    )
    kept, rest = constraints.argsort(descending=True, stable=True).tensor_split([shape.kept], 2)
    exact = (
        kept[..., None] * shape.block_size + torch.arange(shape.block_size, device=device)
    ).flatten(2)
    others = torch.arange(blocks[0].numel() + shape.blocks, keys.shape[1], device=device).expand(
        heads, shape.groups, -1
    )
    seen = torch.cat([blocks[0].numel() + rest, exact, others], 2)
    mask = rows(biases, seen)
    mask[..., : rest.shape[2]] = weights.gather(2, rest)

    results, step = [], max(_AT_ONCE[not q.is_cpu] // (heads * seen.shape[2] * dim), 1)
    for some, index, added in zip(
        *(x.split(step, 1) for x in (queries, seen, mask.to(q.dtype))), strict=True
    ):
        attended = some, rows(keys, index), rows(values, index), added[:, :, None]
        results.append(scaled_dot_product_attention(*attended, scale=scale))
    slots = torch.arange(groups[0].numel(), device=device).expand(heads, -1)
    slots = slots.new_zeros(heads, count).scatter_reduce(1, groups.flatten(1), slots, "amax")
    return rows(torch.cat(results, 1).flatten(1, 2), slots)


def _weighed(
    queries: Tensor, keys: Tensor, biases: Tensor, means: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """For one head, as `[groups, blocks]`: the error if a block's mean stands in for it, and that mean's log weight.

    The error goes with the squares of its keys' shares in the softmax. A mean's score falls short of its keys' by as
    much as they differ, and the weight makes up for that.
    """
    probes, voters = (
        scale * queries[:, evenly(count, queries.shape[1], keys.device)]
        for count in (_PROBES, _VOTERS)
    )
    scores = (probes @ keys.flatten(0, 1).T).float() + biases.flatten()
    shares = scores.softmax(2).unflatten(2, biases.shape)
    totals = (scores.amax(2) - shares.amax((2, 3)).log())[..., None]
    weights = shares.sum((1, 3)).log() - ((probes @ means.T).float() - totals).logsumexp(1)
    weights = weights.nan_to_num(-math.inf, neginf=-math.inf).maximum(biases.logsumexp(1))
    votes = ((voters @ means.T).float() + weights[:, None]).softmax(2).square().mean(
        1
    ) / biases.shape[1]
    return torch.linalg.vector_norm(shares, dim=3).square().mean(1) + votes, weights
