"""Jobs that keep models on a rank. The rank's own copy of ComfyUI manages their memory."""

import gc
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partialmethod
from typing import Any

import torch
from comfy import memory_management, model_management, model_patcher, model_prefetch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from comfy_aimdo import model_vbar
from torch import nn

from ...core.blocks.seam import wrapped
from ...core.parallel.tensor import Exchanges
from ...core.workers.rank import Rank
from .shares import Share, keep_only, own_patches

Usage = dict[int, int]
"""The bytes that each model has on the rank's device."""


@dataclass
class Model:
    original: ModelPatcher
    patcher: ModelPatcher
    share: Share | None
    exchanges: Exchanges | None


def read(
    rank: Rank, key: int, share: Share | None, recipe: tuple[Any, ...], dtype_flag: str | None, dynamic: bool
) -> None:
    """Loads a model from its file, in the host's dtype and not the one that this card would choose."""
    drop(rank, key)
    loader, arguments, *place = recipe
    options = {"disable_dynamic": True} if memory_management.aimdo_enabled and not dynamic else {}
    casts: dict[nn.Module, dict[str, torch.dtype]] = {}
    layer: Any = nn.Module  # a rank has one thread, so all this may change for the length of the load
    before, stock = dict(vars(args)), layer._load_from_state_dict
    vars(args).update({dtype_flag: True} if dtype_flag else {})
    layer._load_from_state_dict = partialmethod(_keep_mapped, stock, casts if share else None)
    try:
        with ExitStack() as stack:
            for name in ("unet_inital_load_device", "unet_offload_device") if share else ():  # or all goes to the card
                stack.enter_context(wrapped(model_management, lambda *_, **__: torch.device("cpu"), name))
            loaded = loader(*arguments, **options)
    finally:
        vars(args).update(before)
        layer._load_from_state_dict = stock
    patcher = loaded[place[0]] if place else loaded
    _keep(rank, key, patcher, share)
    for module in patcher.model.modules():
        for name, dtype in casts.get(module, {}).items():
            if (weight := getattr(module, name)) is not None:
                weight.data = weight.data.to(dtype)


def _keep_mapped(module: Any, stock: Any, casts: Any, weights: Any, prefix: str, metadata: Any, *rest: Any) -> Any:
    """Without dynamic VRAM a layer copies its weights from the file. If no dtype changes, it may share the pages.

    With `casts`, it does so anyway, and the change is noted there: only the rank's share will need it.
    """
    own = {name: (old, weights.get(prefix + name)) for name, old in module._parameters.items() if old is not None}
    plain = all(type(new) is torch.Tensor and new.device == old.device for old, new in own.values())
    if own and plain and not module._buffers and not metadata.get("assign_to_params_buffers"):
        changed = {name: old.dtype for name, (old, new) in own.items() if old.dtype != new.dtype}
        if changed and casts is not None:
            casts[module] = changed
        metadata = {**metadata, "assign_to_params_buffers": casts is not None or not changed}
    return stock(module, weights, prefix, metadata, *rest)


def adopt(rank: Rank, key: int, share: Share | None, model: Any, kind: Any, settings: dict[str, Any]) -> None:
    """Keeps a model that was sent whole. `kind` is its patcher's class, or None for ComfyUI's choice."""
    drop(rank, key)
    model.device = cpu = torch.device("cpu")
    patcher = (kind or model_patcher.CoreModelPatcher)(model, rank.device, cpu)
    vars(patcher).update(settings)
    _keep(rank, key, patcher, share)


def _keep(rank: Rank, key: int, patcher: ModelPatcher, share: Share | None) -> None:
    if share:
        keep_only(patcher.model.diffusion_model, share)
        patcher.size = 0  # it is counted again when asked for
    exchanges = Exchanges(patcher.model.diffusion_model, share.slices) if share else None
    rank.kept[key] = Model(patcher, patcher, share, exchanges)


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
    if model.share:
        patcher.patches = own_patches(patcher.patches, model.share)
        patcher.hook_patches = {hook: own_patches(some, model.share) for hook, some in patcher.hook_patches.items()}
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
