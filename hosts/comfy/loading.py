"""Jobs that keep models on a rank. The rank's own copy of ComfyUI manages their memory."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from comfy import memory_management, model_management, model_patcher, model_prefetch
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


def read(rank: Rank, key: int, recipe: tuple[Any, ...], dtype_flag: str | None, dynamic: bool) -> None:
    """Loads a model from its file, in the host's dtype and not the one that this card would choose."""
    loader, arguments, *place = recipe
    options = {"disable_dynamic": True} if memory_management.aimdo_enabled and not dynamic else {}
    layer: Any = torch.nn.Module  # a rank has one thread, so these two may change for the length of the load
    before, stock = dict(vars(args)), layer._load_from_state_dict
    vars(args).update({dtype_flag: True} if dtype_flag else {})
    layer._load_from_state_dict = partialmethod(_keep_mapped, stock)
    try:
        loaded = loader(*arguments, **options)
    finally:
        vars(args).update(before)
        layer._load_from_state_dict = stock
    patcher = loaded[place[0]] if place else loaded
    rank.kept[key] = Model(patcher, patcher)


def _keep_mapped(module: Any, stock: Any, weights: Any, prefix: str, metadata: Any, *rest: Any) -> Any:
    """Without dynamic VRAM a layer copies its weights from the file. If no dtype changes, it may share the pages."""
    own = [(weight, weights.get(prefix + name)) for name, weight in module._parameters.items() if weight is not None]
    same = all(type(new) is torch.Tensor and (new.dtype, new.device) == (old.dtype, old.device) for old, new in own)
    if own and same and not module._buffers:
        metadata = {**metadata, "assign_to_params_buffers": True}
    return stock(module, weights, prefix, metadata, *rest)


def adopt(rank: Rank, key: int, model: Any, kind: Any, settings: dict[str, Any]) -> None:
    """Keeps a model that was sent whole. `kind` is its patcher's class, or None for ComfyUI's choice."""
    model.device = cpu = torch.device("cpu")
    patcher = (kind or model_patcher.CoreModelPatcher)(model, rank.device, cpu)
    vars(patcher).update(settings)
    rank.kept[key] = Model(patcher, patcher)


def part(rank: Rank, key: int, path: str | None) -> Any:
    """A submodule of a model, or for None its patcher."""
    patcher = rank.kept[key].patcher
    return patcher if path is None else patcher.model.get_submodule(path)


def patch(rank: Rank, key: int, changes: dict[str, Any], may_cast: bool) -> None:
    """`changes` are attributes of the host's patcher."""
    model = rank.kept[key]
    model.patcher.eject_model()
    model.patcher = patcher = model.original.clone()
    vars(patcher).update(changes)
    # Forcing a cast switches quantised kernels off, so only a card that would not cast by itself is told to.
    patcher.force_cast_weights |= may_cast and patcher.model.manual_cast_dtype is None


def load(rank: Rank, keys: Sequence[int], memory: float, least: float, pinned_bytes: float) -> tuple[Usage, int]:
    """Puts models on the device, leaving `memory` for their work. Also returns what is then free."""
    if model_management.MAX_PINNED_MEMORY > 0:
        model_management.MAX_PINNED_MEMORY = pinned_bytes
    patchers = [rank.kept[key].patcher for key in keys]
    rank.kept["loaded"] = patchers, {"memory_required": memory, "minimum_memory_required": least}
    model_management.load_models_gpu(patchers, **rank.kept["loaded"][1])
    return _usage(rank), patchers[0].get_free_memory(rank.device)


def reload_if_evicted(rank: Rank) -> None:
    """The host may have needed the room in the middle of a run. An unloaded model has lost its LoRAs."""
    (patchers, memory), loaded = rank.kept["loaded"], model_management.loaded_models()
    if any(patcher not in loaded for patcher in patchers):
        model_management.load_models_gpu(patchers, **memory)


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
    rank.kept.pop("run", None)
    for patcher in rank.kept.pop("loaded", [()])[0]:
        patcher.clean_hooks()
    if memory_management.aimdo_enabled:
        model_management.reset_cast_buffers()
        model_prefetch.cleanup_prefetch_queues()
        model_vbar.vbars_reset_watermark_limits()
    model_management.soft_empty_cache()


def _usage(rank: Rank) -> Usage:
    return {key: model.patcher.loaded_size() for key, model in rank.kept.items() if isinstance(key, int)}
