"""Adaptive sparse attention.

Similar queries form groups, and similar keys form blocks. Each group attends exactly to the blocks
that matter most to it. Every other block joins the same softmax as a single key, its mean.

Nothing is calibrated or stored, and each sample and head is treated by itself. So ranks that trade
heads get the result of one card.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .grouping import grid_coordinates, group_tokens, spaced_indices, take_rows
from .window import Picture

# Groups and blocks grow with the root of the tokens, so choosing takes a falling share of the work.
_GROUPS_PER_ROOT = 1 / 8
_BLOCKS_PER_ROOT = 4
_PROBES = 8
"""How many queries of a group are scored against all keys."""
_VOTERS = 128
"""How many queries of a group are scored against all blocks' means."""
_CPU_CHUNK_NUMBERS = 1 << 20
"""How many numbers a CPU works on at once: what its cache holds."""
_GPU_CHUNK_NUMBERS = 1 << 26
"""How many numbers a card works on at once: enough to keep it busy."""


@dataclass(frozen=True)
class SparseSettings:
    """What the user asks of sparse attention."""

    keep: float = 0.2
    """The share of dense attention's work that is done."""
    on_trial: bool = False
    """Whether it must first prove finite, close and faster than the model's own kernel."""

    def __post_init__(self) -> None:
        if not 0 < self.keep <= 1:
            raise ValueError(
                f"keep is {self.keep}. Set it to a share above 0 and up to 1, such as 0.2."
            )


class SparsePattern(NamedTuple):
    """How many groups of queries and blocks of keys there are, and how many blocks stay exact."""

    groups: int
    blocks: int
    block_size: int
    kept_blocks: int
    """How many blocks each group attends to exactly."""
    selection_cost: float
    """What choosing those blocks costs for each query, counted in keys."""

    @staticmethod
    def of(queries: int, keys: int, keep: float) -> "SparsePattern":
        """Return the pattern that does the share `keep` of dense attention's work.

        That share includes the means and the choosing.
        """
        groups = _nearest_power_of_two(_GROUPS_PER_ROOT * queries**0.5)
        blocks = _nearest_power_of_two(min(_BLOCKS_PER_ROOT * keys**0.5, keys))
        block_size = math.ceil(keys / blocks)
        # Choosing needs scores and no values, which is half of a key's work.
        selection_cost = groups * (_PROBES * keys + _VOTERS * blocks) / 2 / queries
        if keep >= 1:
            kept_blocks = blocks
        else:
            spare_keys = keep * keys - blocks - selection_cost
            kept_blocks = int(spare_keys / max(block_size - 1, 1))  # a kept block replaces its mean
        kept_blocks = min(max(kept_blocks, 1), blocks)
        return SparsePattern(groups, blocks, block_size, kept_blocks, selection_cost)

    @property
    def keys(self) -> int:
        """How many keys and means a query attends to."""
        return self.kept_blocks * self.block_size + self.blocks - self.kept_blocks

    @property
    def work(self) -> int:
        """The whole cost of a query, counted in keys."""
        return round(self.keys + self.selection_cost)


class _BlockEstimates(NamedTuple):
    """What each block means to each group. Both tensors end in `[groups, blocks]`."""

    errors: Tensor
    """How much is lost if the block's mean takes the place of its keys."""
    log_weights: Tensor
    """What is added to the score of that mean."""


def sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keep: float,
    scale: float,
    picture: Picture,
    first_query: int = 0,
    bias: Tensor | None = None,
) -> Tensor:
    """Return attention that is sparse within the picture. Keys outside it are always seen.

    q, k, v and the result are `[batch, tokens, heads, dim]`. `q` holds the picture's queries from
    `first_query` on. `bias` is added to each key's score, and is `[batch, heads, tokens]`.
    """
    batch, queries, heads, dim = q.shape
    output = q.new_empty(batch, queries, heads, v.shape[3])
    if bias is None:
        bias = q.new_zeros(k.shape[1])
    bias = bias.expand(batch, heads, -1)
    heads_at_once = _chunk_size(q, k.shape[1] * dim)
    for sample in range(batch):
        for first_head in range(0, heads, heads_at_once):
            chunk = slice(first_head, first_head + heads_at_once)
            chunk_q, chunk_k, chunk_v = (
                x[sample, :, chunk].transpose(0, 1).contiguous() for x in (q, k, v)
            )
            output[sample, :, chunk] = _attend_with_heads(
                chunk_q, chunk_k, chunk_v, bias[sample, chunk], keep, scale, picture, first_query
            ).transpose(0, 1)
    return output


def _attend_with_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    keep: float,
    scale: float,
    picture: Picture,
    first_query: int,
) -> Tensor:
    """Return sparse attention for some heads of one sample.

    q, k, v and the result are `[heads, tokens, dim]`, and `bias` is `[heads, tokens]`.
    """
    heads, query_count, _ = q.shape
    pattern = SparsePattern.of(query_count, picture.stop - picture.start, keep)

    # 1. Cluster the queries into groups, and the picture's keys into blocks.
    coordinates = grid_coordinates(picture.grid, q.device)
    query_coordinates = coordinates[first_query : first_query + query_count]
    picture_keys = k[:, picture.start : picture.stop]
    groups = group_tokens(q, picture_keys, query_coordinates, pattern.groups)
    blocks = group_tokens(picture_keys, q, coordinates, pattern.blocks)
    key_indices = picture.start + blocks.tokens
    queries = take_rows(q, groups.tokens)  # [heads, groups, group size, dim]
    keys = take_rows(k, key_indices)  # [heads, blocks, block size, dim]
    values = take_rows(v, key_indices)
    biases = take_rows(bias, key_indices).float().masked_fill(blocks.is_padding, -math.inf)

    # 2. Summarise each block by its mean, and estimate what each group would lose by that.
    pooling = biases.softmax(2).nan_to_num()[:, :, None].to(k.dtype)  # [heads, blocks, 1, size]
    mean_keys = (pooling @ keys)[:, :, 0]  # [heads, blocks, dim]
    mean_values = (pooling @ values)[:, :, 0]
    estimates = [
        _estimate_blocks(queries[head], keys[head], biases[head], mean_keys[head], scale)
        for head in range(heads)
    ]
    errors = torch.stack([estimate.errors for estimate in estimates])  # [heads, groups, blocks]
    log_weights = torch.stack([estimate.log_weights for estimate in estimates])

    # 3. Put all that a group may attend to in one table, and choose each group's rows of it.
    keys = _make_table(keys, mean_keys, k, picture)  # [heads, table rows, dim]
    values = _make_table(values, mean_values, v, picture)
    biases = _make_table(biases, log_weights[:, 0], bias, picture)
    ranking = errors.argsort(descending=True, stable=True)
    kept, averaged = ranking.tensor_split([pattern.kept_blocks], 2)
    visible = _visible_rows(kept, averaged, pattern, keys.shape[1])  # [heads, groups, visible]
    mask = take_rows(biases, visible)
    mask[..., : averaged.shape[2]] = log_weights.gather(2, averaged)  # these differ by group

    # 4. Attend within each group, and return to the order of the queries.
    outputs = _attend_by_group(queries, keys, values, visible, mask.to(q.dtype), scale)
    members = groups.tokens.flatten(1)  # [heads, groups * group size]
    slots = torch.arange(members.shape[1], device=q.device).expand(heads, -1)
    slot_of_query = slots.new_zeros(heads, query_count).scatter_reduce(1, members, slots, "amax")
    return take_rows(outputs.flatten(1, 2), slot_of_query)


def _estimate_blocks(
    queries: Tensor, keys: Tensor, biases: Tensor, mean_keys: Tensor, scale: float
) -> _BlockEstimates:
    """Estimate for one head, from a few queries of each group, how well means replace blocks.

    `queries` is `[groups, group size, dim]`, `keys` is `[blocks, block size, dim]`, `biases` is
    `[blocks, block size]`, and `mean_keys` is `[blocks, dim]`.
    """
    group_size = queries.shape[1]
    block_size = biases.shape[1]
    probes = scale * queries[:, spaced_indices(_PROBES, group_size, keys.device)]
    voters = scale * queries[:, spaced_indices(_VOTERS, group_size, keys.device)]

    # The probes' exact attention.
    scores = (probes @ keys.flatten(0, 1).T).float() + biases.flatten()  # [groups, probes, keys]
    attention = scores.softmax(2).unflatten(2, biases.shape)  # [groups, probes, blocks, size]
    lse = (scores.amax(2) - attention.amax((2, 3)).log())[..., None]  # [groups, probes, 1]

    # A mean's score falls short of its keys' by as much as they differ. The weight makes up for it.
    log_exact_mass = attention.sum((1, 3)).log()  # [groups, blocks]
    log_mean_mass = ((probes @ mean_keys.T).float() - lse).logsumexp(1)
    log_weights = (log_exact_mass - log_mean_mass).nan_to_num(-math.inf, neginf=-math.inf)
    log_weights = log_weights.maximum(biases.logsumexp(1))

    # The error goes with the squares of the keys' shares in the softmax.
    voter_scores = (voters @ mean_keys.T).float() + log_weights[:, None]  # [groups, voters, blocks]
    voter_errors = voter_scores.softmax(2).square().mean(1) / block_size
    probe_errors = torch.linalg.vector_norm(attention, dim=3).square().mean(1)
    return _BlockEstimates(probe_errors + voter_errors, log_weights)


def _make_table(blocks: Tensor, means: Tensor, sequence: Tensor, picture: Picture) -> Tensor:
    """Return `[heads, rows, ...]`: the blocks' tokens, their means, and all other tokens."""
    before_picture = sequence[:, : picture.start]
    after_picture = sequence[:, picture.stop :]
    return torch.cat([blocks.flatten(1, 2), means, before_picture, after_picture], 1)


def _visible_rows(
    kept: Tensor, averaged: Tensor, pattern: SparsePattern, table_rows: int
) -> Tensor:
    """Return the table's rows that each group sees, as `[heads, groups, visible]`.

    The means of the `averaged` blocks come first, then the tokens of the `kept` blocks, and then
    the tokens outside the picture.
    """
    first_mean = pattern.blocks * pattern.block_size
    within_block = torch.arange(pattern.block_size, device=kept.device)
    exact = (kept[..., None] * pattern.block_size + within_block).flatten(2)
    outside = torch.arange(first_mean + pattern.blocks, table_rows, device=kept.device)
    outside = outside.expand(len(kept), pattern.groups, -1)
    return torch.cat([first_mean + averaged, exact, outside], 2)


def _attend_by_group(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, mask: Tensor, scale: float
) -> Tensor:
    """Return each group's dense attention to its visible rows of the tables `keys` and `values`.

    `queries` and the result are `[heads, groups, group size, dim]`. `visible` and `mask` are
    `[heads, groups, visible]`.
    """
    heads, groups, _, dim = queries.shape
    groups_at_once = _chunk_size(queries, heads * visible.shape[2] * dim)
    outputs = []
    for first_group in range(0, groups, groups_at_once):
        chunk = slice(first_group, first_group + groups_at_once)
        output = scaled_dot_product_attention(
            queries[:, chunk],
            take_rows(keys, visible[:, chunk]),
            take_rows(values, visible[:, chunk]),
            mask[:, chunk, None],
            scale=scale,
        )
        outputs.append(output)
    return torch.cat(outputs, 1)


def _chunk_size(like: Tensor, numbers_per_item: int) -> int:
    """Return how many items to work on at once, on the device of `like`."""
    numbers = _CPU_CHUNK_NUMBERS if like.is_cpu else _GPU_CHUNK_NUMBERS
    return max(numbers // numbers_per_item, 1)


def _nearest_power_of_two(count: float) -> int:
    return 1 << round(math.log2(max(count, 1)))
