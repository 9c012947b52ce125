"""Holds the functions that the tables in specs.py refer to.

A `shard_` function cuts a block's argument down to a rank's token shard. A `_widths` function
gives the segments of a fused linear layer. A `picture_` function finds the picture's first token,
given the model, a block's arguments, and the token counts of the sequence and of the picture. A
`watch_` function picks the tokens that a cache measures.
"""

import copy
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ....core.base.shards import TokenShard
from ....core.models.per_token import ShardArgument, along, by_frame, ranges
from ....core.models.spec import PickWatchedTokens
from ..compat import guide_mask_attention

BlockArguments = Mapping[str, Any]


def flux_linear1_widths(block: Any) -> list[int]:
    """Return the widths of q, k and v, and of the MLP's one input, or two if it is gated."""
    mlp_inputs = block.mlp_hidden_dim_first // block.mlp_hidden_dim
    widths: list[int] = [block.hidden_size] * 3 + [block.mlp_hidden_dim] * mlp_inputs
    return widths


def flux_linear2_widths(block: Any) -> list[int]:
    """Return the widths of the attention's output and of the MLP's."""
    return [block.hidden_size, block.mlp_hidden_dim]


def lumina_qkv_widths(attention: Any) -> list[int]:
    """Return the widths of q, k and v, of which the last two may have fewer heads."""
    query_width = attention.head_dim * attention.n_local_heads
    key_width = attention.head_dim * attention.n_local_kv_heads
    return [query_width, key_width, key_width]


def sd3_qkv_widths(attention: Any) -> list[int]:
    return [attention.qkv.in_features] * 3


def llama_query_widths(attention: Any) -> list[int]:
    """Return one segment, even where it is twice as wide: Qwen 3.5 has a gate beside each head."""
    return [attention.q_proj.out_features]


def shard_wan_modulation(modulation: Tensor, shard: TokenShard) -> Tensor:
    """Cut the modulation if frames have their own timesteps: `[batch, frames, 6, width]`."""
    if modulation.ndim < 4 or modulation.shape[1] == 1:
        return modulation
    tokens_per_frame = math.ceil(shard.total / modulation.shape[1])
    local_modulation, _ = by_frame(modulation, tokens_per_frame, shard)
    return local_modulation


def shard_pose_keys(keys: Tensor, shard: TokenShard) -> Tensor:
    """Cut Wan Animate 2's pose keys or values, `[batch, tokens, ...]`, frame by frame."""
    frames = keys.shape[1] // shard.frame
    return shard.of_frames(frames).take(keys, 1)


def shard_frame_buffers(buffers: tuple[Tensor, ...], shard: TokenShard) -> tuple[Tensor, ...]:
    """Shorten Wan Animate 2's scratch buffers, `[batch, tokens, ...]`, to the shard's length."""
    shortened = []
    for buffer in buffers:
        frames = buffer.shape[1] // shard.frame
        local_tokens = shard.of_frames(frames).counts[shard.rank]
        shortened.append(buffer[:, :local_tokens])
    return tuple(shortened)


def shard_frame_size(tokens_per_frame: int, shard: TokenShard) -> int:
    """Return how many of a frame's tokens the rank has."""
    return shard.of_frames(1).counts[shard.rank]


def shard_ltx_rope(rope: tuple[Any, ...], shard: TokenShard) -> tuple[Any, ...]:
    """Cut the tokens of LTX's rotary embedding, which is a tuple of tensors and a flag."""
    items = []
    for item in rope:
        if isinstance(item, Tensor):
            token_axis = 2 if _has_heads_first(item) else 1
            item = along(token_axis)(item, shard)
        items.append(item)
    return tuple(items)


def take_ltx_rope_heads(
    rope: tuple[Any, ...], take: Callable[[Tensor, int], Tensor]
) -> tuple[Any, ...]:
    """Cut the heads of LTX's rotary embedding, for tensor parallelism."""
    items = []
    for item in rope:
        if isinstance(item, Tensor):
            head_axis = 1 if _has_heads_first(item) else 2
            item = take(item, head_axis)
        items.append(item)
    return tuple(items)


def _has_heads_first(rope: Tensor) -> bool:
    """Return whether it is `[batch, heads, tokens, dim]`, as it may be in older ComfyUIs."""
    return rope.ndim == 4


def shard_ltx_timestep(timestep: Any, shard: TokenShard) -> Any:
    """Cut a tensor `[batch, tokens, ...]`, or a `CompressedTimestep`, which has a row per frame."""
    if isinstance(timestep, Tensor):
        return along(1)(timestep, shard)
    if timestep.num_frames * timestep.patches_per_frame <= 1:
        return timestep
    local = copy.copy(timestep)
    local.data, local.patches_per_frame = by_frame(local.data, local.patches_per_frame, shard)
    local.num_frames = local.data.shape[1]
    return local


def defer_ltx_guide_mask(mask: Any, shard: TokenShard) -> Any:
    """Turn a guide mask into the function that attends under it.

    That attends in slices of the queries, which must happen where the sequence is whole.
    """
    if isinstance(mask, Tensor):
        return mask
    return partial(guide_mask_attention(mask), guide_mask=mask)


def flux3_span_sharder(kind: str) -> ShardArgument:
    """Return the function that cuts FLUX 3's modulation spans among this kind of token."""

    def shard_spans(spans: Any, shard: TokenShard) -> list[Any]:
        # The first span modulates all tokens. A kernel is not given another that is empty here.
        kept = []
        for index, span in enumerate(ranges(kind)(spans, shard)):
            start, stop, *_ = span
            if index == 0 or start < stop:
                kept.append(span)
        return kept

    return shard_spans


def shard_anima_positions(embedding: Tensor, shard: TokenShard) -> Tensor:
    """Cut `[batch, time, height, width, channels]` to `[batch, 1, 1, tokens, channels]`."""
    return shard.take(embedding.flatten(1, 3), 1)[:, None, None]


def picture_at_start(model: nn.Module, args: BlockArguments, total: int, size: int) -> int:
    return 0


def picture_at_end(model: nn.Module, args: BlockArguments, total: int, size: int) -> int:
    """Locate a picture that ends the sequence, but for the padding that Z-Image adds."""
    multiple = getattr(model, "pad_tokens_multiple", None) or 1
    padding = -size % multiple
    return int(total - size - padding)


def picture_after_text(model: nn.Module, args: BlockArguments, total: int, size: int) -> int:
    """Locate the picture by the `img_slice` of the options, or else at the end."""
    start, *_ = args["transformer_options"].get("img_slice", [total - size])
    return int(start)


def picture_after_references(model: nn.Module, args: BlockArguments, total: int, size: int) -> int:
    """Locate SCAIL's video, which follows the references in the grid. The pose comes after it."""
    grid_tokens = math.prod(args["transformer_options"].get("grid_sizes", [0]))
    return int(grid_tokens - size)


def segment_watcher(argument: str, first: int, last: int | None = None) -> PickWatchedTokens:
    """Return the function that watches `[first:last]` of the ranges that an argument lists."""

    def watch_segments(tokens: Mapping[str, Tensor], args: BlockArguments) -> list[Tensor]:
        segments = args[argument][first:last]
        return [tokens["joint"][..., start:stop, :] for start, stop, *_ in segments]

    return watch_segments


def watch_after_prefix(tokens: Mapping[str, Tensor], args: BlockArguments) -> list[Tensor]:
    return [tokens["joint"][:, args["prefix_len"] :]]


def is_prefix_call(args: BlockArguments) -> bool:
    """Return whether a block of Qwen-Image 2.1 is called on the prefix alone, to store its keys."""
    return bool(args["prefix_len"] == args["x"].shape[1])
