"""Jobs that keep models on a rank. The rank's own copy of ComfyUI manages their memory."""

import gc
from dataclasses import dataclass
from typing import Any

from comfy import memory_management, model_management, model_prefetch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from comfy_aimdo import model_vbar

from ...core.workers.rank import Rank

Usage = dict[int, int]
"""The bytes that each model has on the rank's device."""


@dataclass
class Model:
    original: ModelPatcher
    patcher: ModelPatcher


def read(rank: Rank, key: int, recipe: tuple[Any, ...], dtype_flag: str) -> None:
    """Loads a model from its file, in the host's dtype and not the one that this card would choose."""
    before = dict(vars(args))
    setattr(args, dtype_flag, True)
    try:
        loader, arguments, *place = recipe
        loaded = loader(*arguments)
    finally:
        vars(args).update(before)
    patcher = loaded[place[0]] if place else loaded
    rank.kept[key] = Model(patcher, patcher)


def patch(rank: Rank, key: int, patches: dict[str, Any], version: Any, cast: bool, may_cast: bool) -> None:
    model = rank.kept[key]
    # Forcing a cast switches quantised kernels off, so only a card that would not cast by itself is told to.
    cast = cast or (may_cast and model.original.model.manual_cast_dtype is None)
    model.patcher = patcher = model.original.clone()
    patcher.patches, patcher.patches_uuid, patcher.force_cast_weights = patches, version, cast


def load(rank: Rank, key: int, memory: float, least_memory: float, pinned_bytes: float) -> tuple[Usage, int]:
    """Puts a model on the device, leaving `memory` for its work. Also returns what is then free."""
    if model_management.MAX_PINNED_MEMORY > 0:
        model_management.MAX_PINNED_MEMORY = pinned_bytes
    patcher = rank.kept[key].patcher
    model_management.load_models_gpu([patcher], memory_required=memory, minimum_memory_required=least_memory)
    return _usage(rank), patcher.get_free_memory(rank.device)


def unload(rank: Rank, key: int, size: float | None) -> Usage:
    """Moves `size` bytes of a model off the device, or all of it."""
    patcher = rank.kept[key].patcher
    if size is None:
        model_management.unload_model_and_clones(patcher)
    else:
        patcher.partially_unload(patcher.offload_device, size)
    model_management.soft_empty_cache()
    return _usage(rank)


def drop(rank: Rank, key: int) -> None:
    if key in rank.kept:
        unload(rank, key, None)
        del rank.kept[key]
        gc.collect()


def tidy(rank: Rank) -> None:
    """What ComfyUI does after each node. The allocator's spare blocks go too, since the host can't reclaim them."""
    rank.kept.pop("cache", None)
    if memory_management.aimdo_enabled:
        model_management.reset_cast_buffers()
        model_prefetch.cleanup_prefetch_queues()
        model_vbar.vbars_reset_watermark_limits()
    model_management.soft_empty_cache()


def _usage(rank: Rank) -> Usage:
    return {key: model.patcher.loaded_size() for key, model in rank.kept.items() if isinstance(key, int)}
