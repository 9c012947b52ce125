"""The keys that a model stores by itself from step to step. Each rank keeps its own, for one run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.comm.mesh import Mesh
from ....core.models.block_hooks import wrapped
from ....core.split.replicated import BLOCK

OPTIONS = ("animate2_cache",)
"""A node leaves such a store under these keys."""
ATTRIBUTES: tuple[str, ...] = "current_patcher", "prefix_cache", "prefix_cache_enabled"
"""The model makes one here when it is given its patcher, and frees it when that is taken away."""
ATTRIBUTES += (
    "affline_scale_log_info",
    "affline_emb",
    "crossattn_emb",
)  # Cosmos notes these in each call, and reads none
_CHOICE = "select_prefix_cache"
_PREFIX_OPTIONS = "qwen_image21_cache"
_WRITABLE = "writable_models"


def in_options(options: Mapping[str, Any]) -> list[Any]:
    return [options[key] for key in OPTIONS if options.get(key) is not None]


def open_for(patcher: ModelPatcher) -> None:
    if getattr(patcher.model, "current_patcher", patcher) is not patcher:
        patcher.model.current_patcher = patcher


def move(store: Any, device: torch.device) -> None:
    store.store_device = store.store_device if store.store_device.type == "cpu" else device


def is_store(guest: Any) -> bool:
    return hasattr(guest, "store_device")


def close(patcher: ModelPatcher, guests: Sequence[Any]) -> None:
    patcher.model.current_patcher = None
    for store in filter(is_store, guests):
        store.free()


def not_on_the_host(patcher: ModelPatcher) -> AbstractContextManager[None]:
    """Keep a newer ComfyUI from making the store as writable weights, for which it would load the model here."""
    if not hasattr(patcher, _WRITABLE):
        return nullcontext()
    return wrapped(patcher, lambda stock, *args, **kwargs: nullcontext(), _WRITABLE)


@contextmanager
def without_writable_weights(
    patcher: ModelPatcher, model: nn.Module, options: dict[str, Any]
) -> Iterator[None]:
    """Have a rank's model make its store itself. Under dynamic VRAM it does so only if a device is named for it."""
    given = options.get(_PREFIX_OPTIONS, {})
    expects_them = (
        hasattr(patcher, _WRITABLE)
        and patcher.is_dynamic()
        and given.get("device", "auto") == "auto"
    )
    if not (expects_them and hasattr(model, _CHOICE)):
        yield
        return
    naming_a_device = options[_PREFIX_OPTIONS] = {**given, "device": "gpu"}

    def choose(stock: Callable[..., Any], /, *args: Any) -> Any:
        """The model still places the store by the user's own options."""
        return stock(*(given if argument is naming_a_device else argument for argument in args))

    try:
        with wrapped(model, choose, _CHOICE):
            yield
    finally:
        options[_PREFIX_OPTIONS] = given


@contextmanager
def chosen_together(model: nn.Module, mesh: Mesh) -> Iterator[None]:
    """A model stores its prefix if it has the room, which not all ranks may have. A pipeline's stages can't."""

    def choose(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        if mesh.size("pipeline") > 1:
            return None, False
        (cache, filled), group = stock(*args, **kwargs), mesh.group(*BLOCK)
        has, filled = (
            group.stack(torch.tensor([cache is not None, filled], device=group.device).int())
            .all(0)
            .tolist()
        )
        return (cache, filled) if has else (None, False)

    with ExitStack() as stack:
        if hasattr(model, _CHOICE) and mesh.size("pipeline", *BLOCK) > 1:
            stack.enter_context(wrapped(model, choose, _CHOICE))
        yield
