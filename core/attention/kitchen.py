"""The fused kernel for sparse attention in comfy_kitchen, which ComfyUI installs. It computes in int8."""

import inspect
from functools import cache
from importlib import import_module, util
from typing import Any

import torch
from torch import Tensor

from .window import Picture

_BLOCK = 64
_LOAD_BYTES = 16


@cache
def _library() -> Any:
    found = util.find_spec("comfy_kitchen") and import_module("comfy_kitchen")
    return found if hasattr(found, "sol_attn_is_available") else None


def fits(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not (
        q.shape == k.shape == v.shape and q.dtype in (torch.float16, torch.bfloat16) and _library()
    ):
        return False
    if (
        len(inspect.signature(ask := _library().sol_attn_is_available).parameters) < 2
    ):  # it then has one width
        return q.shape[3] == 128 and bool(ask(q.device))
    return bool(ask(q.device, q.shape[3]))


def _aligned(x: Tensor) -> Tensor:
    """Return `x` itself if the kernel can load it in pieces of 16 bytes, and otherwise a copy that it can."""
    offsets = [stride for stride, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
    offsets.append(int(x.storage_offset()))
    if x.stride(-1) == 1 and all(
        offset * x.element_size() % _LOAD_BYTES == 0 for offset in offsets
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def attend(q: Tensor, k: Tensor, v: Tensor, keep: float, scale: float, picture: Picture) -> Tensor:
    """It keeps one run of blocks dense, so the tokens after the `picture` come round to those before it."""
    function, after = _library().sol_attn, q.shape[1] - picture.stop
    dense = [0, -(-(picture.start + after) // _BLOCK)]
    options = {"scale": scale, "sink_blocks": dense, "sink_q": dense, "topk_ratio": keep}
    if "key_order_from" in inspect.signature(function).parameters:  # it then groups like keys
        options["key_order_from"] = dense[1] * _BLOCK
    result: Tensor = function(
        *(_aligned(x.roll(after, 1) if after else x) for x in (q, k, v)), **options
    )
    return result.roll(-after, 1) if after else result
