"""Jobs that keep models on a rank. The rank's own copy of ComfyUI manages their memory."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, partialmethod
from typing import Any, NamedTuple

import torch
from comfy import memory_management, model_management, model_patcher, model_prefetch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from comfy_aimdo import model_vbar
from torch import Tensor, nn

from ....core.base.torch_switches import set_switches
from ....core.models.block_hooks import wrapped
from ....core.parallel.tensor import Exchanges
from ....core.parallel.weight_shares import Share, keep_only
from ....core.patches.state import GONE, Attributes, Contents
from ....core.patches.weights import Place
from ....core.workers.rank import Rank
from ..models.cut_weights import cut_weights, own_patches
from ..models.patches import network
from . import model_files, room
from .fingerprint import Fingerprint, outline

_FIRST_DEVICES = "unet_inital_load_device", "unet_offload_device", "text_encoder_initial_device"


class Hook(NamedTuple):
    """As much of a hook LoRA as a patcher reads. `hook_ref` is its place in the patcher's `hook_patches`."""

    hook_ref: int
    strength: float


class Hooks(NamedTuple):
    hooks: tuple[Hook, ...]

    @staticmethod
    def of(patcher: ModelPatcher, group: Any) -> "Hooks | None":
        refs, active = list(patcher.hook_patches), getattr(group, "hooks", ())
        found = tuple(
            Hook(refs.index(hook.hook_ref), hook.strength)
            for hook in active
            if hook.hook_ref in refs
        )
        return Hooks(found) if found else None


@dataclass
class Model:
    original: ModelPatcher
    patcher: ModelPatcher
    share: Share | None
    exchanges: Exchanges | None
    modules: dict[str, nn.Module]
    """By path, whatever a patch or a share has since done to the tree."""
    outline: Fingerprint | None
    """Of its file, before it was cut."""
    own_attributes: list[tuple[Attributes, Contents]] = field(default_factory=list)
    """What `set_attributes` has replaced."""
    loaded: tuple[list[ModelPatcher], dict[str, float]] | None = None
    """While it is in use, what it was loaded with."""


class Source(NamedTuple):
    """How a rank loads a model from its file."""

    recipe: tuple[Any, ...]
    dtype_flag: str | None
    """ComfyUI's flag for the host's dtype, which need not be the one that this card would choose."""
    dynamic: bool


def read(
    rank: Rank, key: int, share: Share | None, source: Source, edited: Mapping[Place, Tensor]
) -> None:
    """Load a model, with the `edited` weights in place of its file's. It keeps nothing if the file no longer loads.

    The model stays in RAM, since ComfyUI has not yet made room on the card.
    """
    drop(rank, key)
    loader, arguments, *place = model_files.found_here(source.recipe)
    casts: dict[nn.Module, dict[str, torch.dtype]] = {}
    try:
        with _loading_into_ram(source.dtype_flag, casts if share else None):
            options = (
                {"disable_dynamic": True}
                if memory_management.aimdo_enabled and not source.dynamic
                else {}
            )
            loaded = loader(*arguments, **options)
    except Exception as error:
        logging.warning(
            "It can't load the model's file (%s), so ComfyUI will send the model.", error
        )
        return
    patcher = loaded[place[0]] if place else loaded
    for (path, kind, name), weight in edited.items():
        module = network(patcher)[0].get_submodule(path)
        vars(module)[kind][name] = weight
        casts.get(module, {}).pop(name, None)
    _keep(rank, key, patcher, share, None if edited else outline(network(patcher)[0], casts))
    for module in patcher.model.modules():
        for name, dtype in casts.get(module, {}).items():
            if (weight := getattr(module, name)) is not None:
                weight.data = weight.data.to(dtype)


@contextmanager
def _loading_into_ram(dtype_flag: str | None, casts: Any) -> Iterator[None]:
    """A rank has one thread, so all this may change for the length of a load."""
    layer: Any = nn.Module
    with ExitStack() as stack:
        stack.callback(vars(args).update, dict(vars(args)))
        stack.callback(setattr, layer, "_load_from_state_dict", layer._load_from_state_dict)
        vars(args).update({dtype_flag: True} if dtype_flag else {})
        layer._load_from_state_dict = partialmethod(
            _keep_mapped, layer._load_from_state_dict, casts
        )
        for name in _FIRST_DEVICES:
            stack.enter_context(
                wrapped(model_management, lambda *_, **__: torch.device("cpu"), name)
            )
        yield


def _keep_mapped(
    module: Any, stock: Any, casts: Any, weights: Any, prefix: str, metadata: Any, *rest: Any
) -> Any:
    """Without dynamic VRAM a layer copies its weights from the file. If no dtype changes, it may share the pages.

    With `casts`, it does so anyway, and the change is noted there: only the rank's share will need it.
    """
    own = {
        name: (old, weights.get(prefix + name))
        for name, old in module._parameters.items()
        if old is not None
    }
    plain = all(type(new) is torch.Tensor and new.device == old.device for old, new in own.values())
    if own and plain and not module._buffers and not metadata.get("assign_to_params_buffers"):
        changed = {name: old.dtype for name, (old, new) in own.items() if old.dtype != new.dtype}
        if changed and casts is not None:
            casts[module] = changed
        metadata = {**metadata, "assign_to_params_buffers": casts is not None or not changed}
    return stock(module, weights, prefix, metadata, *rest)


def adopt(
    rank: Rank, key: int, share: Share | None, model: Any, kind: Any, settings: dict[str, Any]
) -> None:
    """Keeps a model that was sent whole. `kind` is its patcher's class, or None for ComfyUI's choice."""
    drop(rank, key)
    model.device = cpu = torch.device("cpu")
    patcher = (kind or model_patcher.CoreModelPatcher)(model, rank.device, cpu)
    vars(patcher).update(settings)
    _keep(rank, key, patcher, share)


def _keep(
    rank: Rank,
    key: int,
    patcher: ModelPatcher,
    share: Share | None,
    found: Fingerprint | None = None,
) -> None:
    modules = dict(patcher.model.named_modules())
    if share:
        model_management.unload_model_and_clones(
            patcher
        )  # on a CPU, a text encoder counts as loaded at once
        keep_only(network(patcher)[0], share, cut_weights)
        patcher.size = 0  # it is counted again when asked for
    exchanges = Exchanges(network(patcher)[0], share.slices) if share else None
    rank.kept[key] = Model(patcher, patcher, share, exchanges, modules, found)
    rank.usage = partial(_usage, rank)


def outline_of(rank: Rank, key: int) -> Fingerprint | None:
    """Return that of the model which the rank has read, or None if it could not."""
    return rank.kept[key].outline if key in rank.kept else None


def set_attributes(rank: Rank, key: int, changes: Mapping[str, Contents]) -> None:
    """Make the modules differ from those that the rank was given by these changes, and by no earlier ones."""
    model: Model = rank.kept[key]
    model.patcher.unpatch_model(
        unpatch_weights=False
    )  # its object patches go on top again when it is next loaded
    while model.own_attributes:
        view, own = model.own_attributes.pop()
        view.write(own)
    for path, change in changes.items():
        view = Attributes(model.modules[path])
        model.own_attributes.append(
            (view, {name: vars(view.module).get(name, GONE) for name in change})
        )
        view.write(change)


def part(rank: Rank, key: int, path: str | None) -> Any:
    """A submodule of a model, or for None its patcher."""
    return rank.kept[key].patcher if path is None else rank.kept[key].modules[path]


def patch(rank: Rank, key: int, changes: dict[str, Any], may_cast: bool) -> None:
    """`changes` are attributes of the host's patcher."""
    model = rank.kept[key]
    model.patcher.eject_model()
    model.patcher = patcher = model.original.clone()
    vars(patcher).update(changes)
    if model.share:
        own = partial(own_patches, share=model.share, prefix=network(patcher)[1])
        patcher.patches = own(patcher.patches)
        patcher.hook_patches = {hook: own(some) for hook, some in patcher.hook_patches.items()}
    # Forcing a cast switches quantised kernels off, so only a card that would not cast by itself is told to.
    patcher.force_cast_weights |= may_cast and patcher.model.manual_cast_dtype is None


def load(
    rank: Rank,
    keys: Sequence[int],
    wanted: dict[str, float],
    pinners: int,
    others: float,
    switches: dict[str, Any],
) -> float:
    """Puts models on the device, with what is `wanted` of `load_models_gpu`, and returns what is then free.

    So many processes share the machine's budget of pinned memory, and `others` hold so many bytes of the card.
    """
    room.pin_at_most(room.PINNED_BUDGET / pinners - rank.pinned)
    room.count_others(lambda device: others)
    set_switches(switches)
    patchers = [rank.kept[key].patcher for key in keys]
    rank.kept[keys[0]].loaded = patchers, wanted
    _in_use(patchers, True)
    model_management.load_models_gpu(patchers, **wanted)
    return float(patchers[0].get_free_memory(rank.device))


def _in_use(patchers: Sequence[ModelPatcher], now: bool) -> None:
    """Otherwise dynamic VRAM takes a running model's pinned weights to pin its next."""
    for patcher in patchers:
        if hasattr(patcher, "set_in_use_by_current_prompt"):
            patcher.set_in_use_by_current_prompt(now)


def ready(model: Model, hooks: Hooks | None = None) -> None:
    """Loads it again if its room was needed in the middle of a run, since an unloaded model has lost its LoRAs."""
    (patchers, wanted), loaded = model.loaded or ([], {}), model_management.loaded_models()
    if any(patcher not in loaded for patcher in patchers):
        model_management.load_models_gpu(patchers, **wanted)
    if hooks != model.patcher.current_hooks:
        model.patcher.patch_hooks(hooks)


def unload(rank: Rank, key: int, size: float | None) -> None:
    """Moves `size` bytes of a model off the device, or all of it."""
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
    if key in rank.kept:
        unload(rank, key, None)
        rank.free(key)


def tidy(rank: Rank, key: int) -> None:
    """What ComfyUI does after each node. The allocator's spare blocks go too, since the host can't reclaim them."""
    if model := rank.kept.get(key):
        _in_use(model.loaded[0] if model.loaded else (), False)
        model.loaded = None
        model.patcher.clean_hooks()
    if memory_management.aimdo_enabled:
        model_management.reset_cast_buffers()
        model_prefetch.cleanup_prefetch_queues()
        model_vbar.vbars_reset_watermark_limits()
    model_management.soft_empty_cache()


def _usage(rank: Rank) -> dict[Any, int]:
    """Under dynamic VRAM it grows while the model runs."""
    sizes: dict[Any, int] = {
        key: one.patcher.loaded_size() for key, one in rank.kept.items() if isinstance(key, int)
    }
    return sizes | {room.PINNED: model_management.TOTAL_PINNED_MEMORY + rank.pinned}
