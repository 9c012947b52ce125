"""Describes the attention function that a model would use without Blockstride."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Mask = Any
"""None, a tensor, or a function that stands for a pattern such as causal attention."""


@dataclass(frozen=True)
class Kernel:
    """The attention function of a plain run, with what may be assumed of it."""

    attend: Callable[[Tensor, Tensor, Tensor, Mask], Tensor]
    """Takes q, k, v and the mask. q, k, v and the result are `[batch, tokens, heads, dim]`."""
    matches_torch: bool
    """Whether torch's own kernel may take its place."""
    needs_order: bool = False
    """Whether it may depend on the order of the tokens, as another pack's override may."""
    scale: float | None = None
    """The factor on the scores, or None for the usual `dim ** -0.5`."""
    accepts_query_subset: bool = True
    """Whether it may be given only some of the queries. A sparse kernel may not."""
    is_plain: bool = True
    """Whether it computes nothing but attention, however it rounds."""


def repeat_kv(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Return keys and values with as many heads as `q`. Grouped-query attention has fewer.

    All tensors are `[batch, tokens, heads, dim]`.
    """
    repeats = q.shape[2] // k.shape[2]
    if repeats == 1:
        return k, v
    return k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2)


def select_mask_heads(mask: Mask, heads: slice) -> Mask:
    """Return the part of a mask that belongs to these heads. Most masks are the same for all."""
    if isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] > 1:
        return mask[:, heads]
    return mask


def reshape_key_mask(mask: Mask, keys: int) -> Mask:
    """Give a mask that is the same for all queries four axes: `[batch, heads, 1, keys]`."""
    if isinstance(mask, Tensor) and mask.ndim < 4:
        return mask.reshape(-1, 1, 1, keys)
    return mask
