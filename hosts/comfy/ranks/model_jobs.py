"""Holds the jobs that keep models on a rank. The rank's own ComfyUI manages their memory.

Each model is known by a `key`, which the host's `Resident` has chosen.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from comfy import memory_management, model_management, model_patcher, model_prefetch
from comfy.hooks import HookGroup
from comfy.model_patcher import ModelPatcher
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ....core.base.torch_switches import set_switches
from ....core.parallel.tensor import TensorParallelHooks
from ....core.parallel.weight_shares import WeightShare, keep_only_share
from ....core.patches.contents import GONE, Contents
from ....core.patches.views import ModuleAttributes
from ....core.patches.weights import WeightKey
from ....core.workers.rank import Rank
from ..models.cut_weights import cut_weights, patches_for_share
from ..models.patches import network_of
from . import memory_accounting, model_files
from .fingerprint import Fingerprint, take_fingerprint
from .mapped_loading import DeferredCasts, loading_into_ram


class Hook(NamedTuple):
    """As much of a hook LoRA as a patcher reads."""

    hook_ref: int
    """Its index in the patcher's `hook_patches`."""
    strength: float


class Hooks(NamedTuple):
    """Stands for ComfyUI's `HookGroup` on a rank."""

    hooks: tuple[Hook, ...]

    @staticmethod
    def of(patcher: ModelPatcher, group: HookGroup | None) -> "Hooks | None":
        """Return the hooks of a group that patch this model's weights, or None if none does."""
        refs = list(patcher.hook_patches)
        hooks = tuple(
            Hook(refs.index(hook.hook_ref), hook.strength)
            for hook in getattr(group, "hooks", ())
            if hook.hook_ref in refs
        )
        return Hooks(hooks) if hooks else None


class LoadRequest(NamedTuple):
    """The arguments of a call of `load_models_gpu`."""

    patchers: list[ModelPatcher]
    options: dict[str, float]


@dataclass
class RankModel:
    """A model as a rank keeps it."""

    original: ModelPatcher
    """The patcher without any patches."""
    patcher: ModelPatcher
    """Its clone with the host's current patches."""
    share: WeightShare | None
    exchanges: TensorParallelHooks | None
    modules: dict[str, nn.Module]
    """The modules by their path, whatever a patch or a share has since done to the tree."""
    fingerprint: Fingerprint | None
    """The fingerprint of its file, from before it was cut."""
    replaced_attributes: list[tuple[ModuleAttributes, Contents]] = field(default_factory=list)
    """The values that `set_attributes` has replaced."""
    load_request: LoadRequest | None = None
    """How it was loaded, for as long as it is in use."""


class Source(NamedTuple):
    """How a rank loads a model from its file."""

    recipe: model_files.Recipe
    dtype_flag: str | None
    """ComfyUI's flag for the host's dtype, which this card might not choose by itself."""
    is_dynamic: bool
    """Whether the host's model is under dynamic VRAM."""


def read(
    rank: Rank,
    key: int,
    share: WeightShare | None,
    source: Source,
    edited: Mapping[WeightKey, Tensor],
) -> None:
    """Load a model from its file, with the `edited` weights in place of the file's.

    The model stays in RAM, since ComfyUI has not yet freed memory on the card. If the file no
    longer loads, the rank keeps nothing.
    """
    drop(rank, key)
    loader, arguments, *output_index = model_files.to_local(source.recipe)
    options = {}
    if memory_management.aimdo_enabled and not source.is_dynamic:
        options["disable_dynamic"] = True
    casts: DeferredCasts = {}
    try:
        with loading_into_ram(source.dtype_flag, casts if share else None):
            output = loader(*arguments, **options)
    except Exception as error:
        logging.warning(
            "It can't load the model's file (%s), so ComfyUI will send the model.", error
        )
        return

    patcher = output[output_index[0]] if output_index else output
    network = network_of(patcher).module
    for (path, kind, name), weight in edited.items():
        module = network.get_submodule(path)
        vars(module)[kind][name] = weight
        casts.get(module, {}).pop(name, None)
    fingerprint = None if edited else take_fingerprint(network, casts)
    _keep(rank, key, patcher, share, fingerprint)
    _apply_casts(patcher.model, casts)


def _apply_casts(model: nn.Module, casts: DeferredCasts) -> None:
    """Cast what is left of the weights after the model was cut."""
    for module in model.modules():
        for name, dtype in casts.get(module, {}).items():
            weight = getattr(module, name)
            if weight is not None:
                weight.data = weight.data.to(dtype)


def adopt(
    rank: Rank,
    key: int,
    share: WeightShare | None,
    model: Any,
    patcher_class: type[ModelPatcher] | None,
    settings: dict[str, Any],
) -> None:
    """Keep a model that was sent whole. Without a `patcher_class`, ComfyUI chooses one."""
    drop(rank, key)
    cpu = torch.device("cpu")
    model.device = cpu
    patcher_class = patcher_class or model_patcher.CoreModelPatcher
    patcher = patcher_class(model, rank.device, cpu)
    vars(patcher).update(settings)
    _keep(rank, key, patcher, share)


def _keep(
    rank: Rank,
    key: int,
    patcher: ModelPatcher,
    share: WeightShare | None,
    fingerprint: Fingerprint | None = None,
) -> None:
    """Cut a model down to the rank's share, if it has one, and keep it under the key."""
    modules = dict(patcher.model.named_modules())
    exchanges = None
    if share:
        # On a CPU, a text encoder counts as loaded at once.
        model_management.unload_model_and_clones(patcher)
        network = network_of(patcher).module
        keep_only_share(network, share, cut_weights)
        patcher.size = 0  # it is counted again when asked for
        exchanges = TensorParallelHooks(network, share.slices)
    rank.kept[key] = RankModel(patcher, patcher, share, exchanges, modules, fingerprint)
    rank.usage = partial(_memory_usage, rank)


def get_fingerprint(rank: Rank, key: int) -> Fingerprint | None:
    """Return the fingerprint of the model that the rank has read, or None if it could not."""
    return rank.kept[key].fingerprint if key in rank.kept else None


def get_part(rank: Rank, key: int, path: str | None) -> Any:
    """Return a model's submodule, or its patcher if the path is None."""
    model: RankModel = rank.kept[key]
    return model.patcher if path is None else model.modules[path]


def set_attributes(rank: Rank, key: int, changes: Mapping[str, Contents]) -> None:
    """Undo all earlier changes to the modules' attributes, and make these."""
    model: RankModel = rank.kept[key]
    # Its object patches go on top again when it is next loaded.
    model.patcher.unpatch_model(unpatch_weights=False)
    while model.replaced_attributes:
        view, originals = model.replaced_attributes.pop()
        view.write(originals)
    for path, change in changes.items():
        module = model.modules[path]
        view = ModuleAttributes(module)
        originals = {name: vars(module).get(name, GONE) for name in change}
        model.replaced_attributes.append((view, originals))
        view.write(change)


def set_patches(rank: Rank, key: int, attributes: dict[str, Any], may_cast: bool) -> None:
    """Give a model a new patcher, with these attributes of the host's."""
    model: RankModel = rank.kept[key]
    model.patcher.eject_model()
    patcher = model.original.clone()
    model.patcher = patcher
    vars(patcher).update(attributes)
    if model.share:
        prefix = network_of(patcher).prefix
        patcher.patches = patches_for_share(patcher.patches, model.share, prefix)
        patcher.hook_patches = {
            hook: patches_for_share(patches, model.share, prefix)
            for hook, patches in patcher.hook_patches.items()
        }
    # Forcing a cast switches quantised kernels off, so only a card that would not cast by itself
    # is told to.
    if may_cast and patcher.model.manual_cast_dtype is None:
        patcher.force_cast_weights = True


def load(
    rank: Rank,
    keys: Sequence[int],
    options: dict[str, float],
    pinning_processes: int,
    held_by_others: float,
    torch_switches: dict[str, Any],
) -> float:
    """Put models on the device, with these options of `load_models_gpu`. Return the free bytes.

    The `pinning_processes` share the machine's budget of pinned memory. Other processes hold
    `held_by_others` bytes of the card.
    """
    pinned_share = memory_accounting.PINNED_BUDGET / pinning_processes
    memory_accounting.limit_pinned_memory(pinned_share - rank.pinned)
    memory_accounting.count_other_processes(lambda device: held_by_others)
    set_switches(torch_switches)

    patchers = [rank.kept[key].patcher for key in keys]
    rank.kept[keys[0]].load_request = LoadRequest(patchers, options)
    _mark_in_use(patchers, True)
    model_management.load_models_gpu(patchers, **options)
    return float(patchers[0].get_free_memory(rank.device))


def _mark_in_use(patchers: Sequence[ModelPatcher], is_in_use: bool) -> None:
    """Mark running models, or dynamic VRAM would unpin some of their weights to pin the next."""
    for patcher in patchers:
        if hasattr(patcher, "set_in_use_by_current_prompt"):
            patcher.set_in_use_by_current_prompt(is_in_use)


def ensure_loaded(model: RankModel, hooks: Hooks | None = None) -> None:
    """Make a model ready for a call under these hook LoRAs.

    If its memory was needed in the middle of a run, it is loaded again: an unloaded model has lost
    its LoRAs.
    """
    request = model.load_request
    if request is not None:
        loaded = model_management.loaded_models()
        if any(patcher not in loaded for patcher in request.patchers):
            model_management.load_models_gpu(request.patchers, **request.options)
    if hooks != model.patcher.current_hooks:
        model.patcher.patch_hooks(hooks)


def unload(rank: Rank, key: int, size: float | None) -> None:
    """Move `size` bytes of a model off the device, or all of it."""
    patcher = rank.kept[key].patcher
    if size is None:
        model_management.unload_model_and_clones(patcher)
    else:
        patcher.partially_unload(patcher.offload_device, size)
    model_management.soft_empty_cache()


def unload_all(rank: Rank) -> None:
    """Move every model off the device. They stay in RAM."""
    model_management.unload_all_models()
    model_management.soft_empty_cache()


def drop(rank: Rank, key: int) -> None:
    """Forget a model, if the rank has it."""
    if key in rank.kept:
        unload(rank, key, None)
        rank.free(key)


def clean_up(rank: Rank, key: int) -> None:
    """Do what ComfyUI does after each node.

    The allocator's spare blocks go too, since the host can't reclaim them.
    """
    model: RankModel | None = rank.kept.get(key)
    if model is not None:
        if model.load_request is not None:
            _mark_in_use(model.load_request.patchers, False)
        model.load_request = None
        model.patcher.clean_hooks()
    if memory_management.aimdo_enabled:
        model_management.reset_cast_buffers()
        model_prefetch.cleanup_prefetch_queues()
        model_vbar.vbars_reset_watermark_limits()
    model_management.soft_empty_cache()


def _memory_usage(rank: Rank) -> dict[int | str, int]:
    """Return each model's bytes on the device, and the rank's pinned RAM.

    Under dynamic VRAM, a model's bytes grow while it runs.
    """
    usage: dict[int | str, int] = {
        key: model.patcher.loaded_size() for key, model in rank.kept.items() if isinstance(key, int)
    }
    usage[memory_accounting.PINNED] = model_management.TOTAL_PINNED_MEMORY + rank.pinned
    return usage
