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

_QUERIES, _KEYS = 256, 32  # at most, in a group and in a block
_MOST_GROUPS, _MOST_BLOCKS = 128, 1024  # with more tokens they grow, so that choosing takes a falling share of the work
_LANDMARKS, _PROBES, _TURNS = 32, 8, 2
_AT_ONCE = 1 << 22, 1 << 26  # gathered numbers: on a CPU what its cache holds, and on a card enough to keep it busy


@dataclass(frozen=True)
class SparseSettings:
    keep: float = 0.2

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            raise ValueError(f"keep is {self.keep}. Set it to a share above 0 and up to 1, such as 0.2.")


class Shape(NamedTuple):
    groups: int
    blocks: int
    block_size: int
    kept: int
    """Blocks, for each group."""

    @staticmethod
    def of(queries: int, keys: int, keep: float) -> "Shape":
        """`keep` is the share of the keys that a query meets, with the means."""
        groups, blocks = (1 << math.ceil(math.log2(max(n, 1))) for n in (queries / _QUERIES, keys / _KEYS))
        groups, blocks = min(groups, _MOST_GROUPS), min(blocks, _MOST_BLOCKS)
        size = -(-keys // blocks)
        kept = blocks if keep >= 1 else int((keep * keys - blocks) / max(size - 1, 1))
        return Shape(groups, blocks, size, min(max(kept, 1), blocks))

    @property
    def keys(self) -> int:
        """That a query meets."""
        return self.kept * self.block_size + self.blocks - self.kept


def _rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[i, index[i]]` for each `i`, by whole rows, which is several times as fast as `gather`."""
    flat = index.flatten(1) + x.shape[1] * torch.arange(len(x), device=x.device)[:, None]
    return x.flatten(0, 1).index_select(0, flat.flatten()).view(*index.shape, *x.shape[2:])


def _evenly(count: int, total: int, device: torch.device) -> Tensor:
    return (2 * torch.arange(count, device=device) + 1) * total // (2 * max(count, 1))


def _grouped(x: Tensor, other: Tensor, groups: int) -> Tensor:
    """The rows of `x` in so many equal groups, as `[heads, groups, rows]`. Those from `x`'s length on fill the groups up.

    Rows are alike if they score alike with some rows of the `other`. Each group is halved across its widest direction.
    """
    (heads, count, _), device = x.shape, x.device
    landmarks = other[:, _evenly(_LANDMARKS, other.shape[1], device)].float()
    places = (x @ (landmarks - landmarks.mean(1, keepdim=True)).mT.to(x.dtype)).float()
    places = torch.cat([places, places[:, _evenly(-count % groups, count, device)]], 1)
    order = torch.arange(places.shape[1], device=device).expand(heads, -1)
    for parts in (1 << level for level in range(groups.bit_length() - 1)):
        places = places.view(heads * parts, -1, _LANDMARKS)
        places = places - places.mean(1, keepdim=True)
        along = places.sum(2, keepdim=True) + places[..., :1]
        for _ in range(_TURNS):
            along = places @ torch.nn.functional.normalize(places.mT @ along, dim=1)
        ranks = along[..., 0].argsort(stable=True)
        places, order = _rows(places, ranks), order.reshape(ranks.shape).gather(1, ranks)
    return order.reshape(heads, groups, -1)


def _originals(order: Tensor, count: int) -> Tensor:
    every = torch.arange(count, device=order.device)
    return torch.cat([every, _evenly(order[0].numel() - count, count, order.device)])[order]


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, keep: float, scale: float, picture: slice = slice(None), bias: Tensor | None = None
) -> Tensor:
    """q, k, v and the result are `[batch, tokens, heads, dim]`. Keys outside the `picture` are always seen.

    `bias` is added to each key's score, as `[batch, heads, tokens]`.
    """
    (batch, _, heads, dim), results = q.shape, []
    bias = q.new_zeros(1, 1, k.shape[1]) if bias is None else bias
    bias, step = bias.expand(batch, heads, -1), max(_AT_ONCE[not q.is_cpu] // (k.shape[1] * dim), 1)
    for sample, at in ((sample, at) for sample in range(batch) for at in range(0, heads, step)):
        own = (x[sample, :, at : at + step].transpose(0, 1).contiguous() for x in (q, k, v))
        results.append(_of_heads(*own, bias[sample, at : at + step], keep, scale, picture))
    return torch.cat(results).unflatten(0, (batch, heads)).transpose(1, 2)


def _of_heads(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: float, scale: float, picture: slice) -> Tensor:
    """All are `[heads, tokens, ...]`."""
    (heads, queries, dim), (start, stop, _), device = q.shape, picture.indices(k.shape[1]), q.device
    shape = Shape.of(queries, stop - start, keep)
    groups = _originals(_grouped(q, k[:, picture], shape.groups), queries)
    blocks = _grouped(k[:, picture], q, shape.blocks)
    members = start + _originals(blocks, stop - start)
    biases = _rows(bias, members).float().masked_fill(blocks >= stop - start, -math.inf)
    grouped, keys, values = _rows(q, groups), _rows(k, members), _rows(v, members)
    shares = biases.softmax(2).nan_to_num()[:, :, None].to(k.dtype)
    means = [(shares @ x)[:, :, 0] for x in (keys, values)]

    # Some queries of each group meet all keys. That shows where a mean is furthest off, and how much weight it lacks.
    probes = grouped[:, :, _evenly(_PROBES, groups.shape[2], device)] * scale
    chosen, weights = zip(*(_choose(*one) for one in zip(probes, keys, biases, *means, strict=True)), strict=True)
    ranked, others = torch.stack(chosen), torch.cat([torch.arange(start), torch.arange(stop, k.shape[1])]).to(device)
    size = shape.blocks * shape.block_size
    exact = (ranked[..., : shape.kept, None] * shape.block_size + torch.arange(shape.block_size, device=device)).flatten(2)
    always = (size + shape.blocks + torch.arange(len(others), device=device)).expand(heads, shape.groups, -1)
    seen = torch.cat([exact, size + ranked[..., shape.kept :], always], 2)
    tables = [torch.cat([x.flatten(1, 2), mean, all_[:, others]], 1) for x, mean, all_ in zip((keys, values), means, (k, v), strict=True)]
    tail = torch.stack(weights).gather(2, ranked[..., shape.kept :])
    mask = torch.cat([_rows(biases.flatten(1), exact), tail, bias[:, None, others].expand(-1, shape.groups, -1)], 2)
    results, step = [], max(_AT_ONCE[not q.is_cpu] // (heads * seen.shape[2] * dim), 1)
    for some in (slice(at, at + step) for at in range(0, shape.groups, step)):
        gathered = (_rows(table, seen[:, some]) for table in tables)
        results.append(scaled_dot_product_attention(grouped[:, some], *gathered, mask[:, some, None].to(q.dtype), scale=scale))
    rows = torch.arange(groups[0].numel(), device=device).expand(heads, -1)
    places = rows.new_zeros(heads, queries).scatter_reduce(1, groups.flatten(1), rows, "amax")
    return _rows(torch.cat(results, 1).flatten(1, 2), places)


def _choose(probes: Tensor, keys: Tensor, biases: Tensor, mean_k: Tensor, mean_v: Tensor) -> tuple[Tensor, Tensor]:
    flat = probes.flatten(0, 1)
    scores = (flat @ keys.flatten(0, 1).mT).float().unflatten(1, biases.shape) + biases
    true = scores.logsumexp(2).unflatten(0, probes.shape[:2])
    guess = (flat @ mean_k.mT).float().unflatten(0, probes.shape[:2])
    total = true.logsumexp(2, keepdim=True)
    weight = (true - total).logsumexp(1) - (guess - total).logsumexp(1)
    return (true - total).logsumexp(1).argsort(descending=True, stable=True), weight
