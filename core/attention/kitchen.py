"""Calls the fused int8 kernel for sparse attention in comfy_kitchen, which ComfyUI installs."""

import inspect
import math
from functools import cache
from importlib import import_module, util
from typing import Any

import torch
from torch import Tensor

from .window import Picture

_BLOCK_TOKENS = 64
_ALIGNMENT_BYTES = 16
_FIXED_HEAD_DIM = 128
"""The only width of a head in those versions that can't be asked about widths."""


@cache
def _library() -> Any:
    """Return the module comfy_kitchen, or None if it is missing or lacks the kernel."""
    if util.find_spec("comfy_kitchen") is None:
        return None
    library = import_module("comfy_kitchen")
    return library if hasattr(library, "sol_attn_is_available") else None


def fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Return whether the kernel is installed and takes these `[batch, tokens, heads, dim]`."""
    if not (q.shape == k.shape == v.shape and q.dtype in (torch.float16, torch.bfloat16)):
        return False
    library = _library()
    if library is None:
        return False
    is_available = library.sol_attn_is_available
    head_dim = q.shape[3]
    if len(inspect.signature(is_available).parameters) < 2:
        return head_dim == _FIXED_HEAD_DIM and bool(is_available(q.device))
    return bool(is_available(q.device, head_dim))


def attend(q: Tensor, k: Tensor, v: Tensor, keep: float, scale: float, picture: Picture) -> Tensor:
    """Return attention that is sparse within the picture, and dense for all other tokens.

    q, k, v and the result are `[batch, tokens, heads, dim]`. The kernel keeps only one run of
    blocks dense, so the tokens after the picture are rolled round to join those before it.
    """
    sol_attn = _library().sol_attn
    trailing = q.shape[1] - picture.stop
    dense_blocks = math.ceil((picture.start + trailing) / _BLOCK_TOKENS)
    dense_range = [0, dense_blocks]
    options = {
        "scale": scale,
        "sink_blocks": dense_range,
        "sink_q": dense_range,
        "topk_ratio": keep,
    }
    if "key_order_from" in inspect.signature(sol_attn).parameters:  # it then groups similar keys
        options["key_order_from"] = dense_blocks * _BLOCK_TOKENS
    qkv = (_aligned(_rolled(x, trailing)) for x in (q, k, v))
    return _rolled(sol_attn(*qkv, **options), -trailing)


def _rolled(x: Tensor, tokens: int) -> Tensor:
    return x.roll(tokens, 1) if tokens else x


def _aligned(x: Tensor) -> Tensor:
    """Return `x` if the kernel can load it in pieces of 16 bytes, and otherwise a copy."""
    outer_axes = zip(x.stride()[:-1], x.shape[:-1], strict=True)
    offsets = [stride for stride, size in outer_axes if size > 1]
    offsets.append(int(x.storage_offset()))
    is_aligned = all(offset * x.element_size() % _ALIGNMENT_BYTES == 0 for offset in offsets)
    if x.stride(-1) == 1 and is_aligned:
        return x
    return x.clone(memory_format=torch.contiguous_format)
