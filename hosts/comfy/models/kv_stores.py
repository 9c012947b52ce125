"""Handles the keys and values that a model stores by itself from step to step.

Each rank keeps its own store, for one run.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.comm.mesh import Mesh
from ....core.models.block_hooks import wrapped
from ....core.split.replicated import BLOCK_AXES
from .backends import Options

OPTION_KEYS = ("animate2_cache",)
"""A node leaves a store in the options under these keys."""
MODEL_ATTRIBUTES = (
    # A model makes its store when it is given its patcher, and frees it when that is taken away.
    "current_patcher",
    "prefix_cache",
    "prefix_cache_enabled",
    # Cosmos writes these in each call, and reads none.
    "affline_scale_log_info",
    "affline_emb",
    "crossattn_emb",
)
"""The attributes in which a model keeps the state of one process's run."""

_SELECT_PREFIX_CACHE = "select_prefix_cache"
"""The model's method that returns its store for a prefix, if any, and whether that is filled."""
_PREFIX_CACHE_OPTIONS = "qwen_image21_cache"
_WRITABLE_MODELS = "writable_models"
"""The method with which a newer ComfyUI's patcher makes the store as writable weights."""


class Store(Protocol):
    """A store that a node has left in the options."""

    store_device: torch.device

    def free(self) -> None: ...


def stores_in(options: Options) -> list[Store]:
    return [options[key] for key in OPTION_KEYS if options.get(key) is not None]


def is_store(value: object) -> bool:
    return hasattr(value, "store_device")


def open_for(patcher: ModelPatcher) -> None:
    """Give a model its patcher, as ComfyUI does before a run, so that it makes its store."""
    if getattr(patcher.model, "current_patcher", patcher) is not patcher:
        patcher.model.current_patcher = patcher


def move(store: Store, device: torch.device) -> None:
    """Have a store use a rank's device, unless the user has put it in RAM."""
    if store.store_device.type != "cpu":
        store.store_device = device


def close(patcher: ModelPatcher, guests: Sequence[Any]) -> None:
    """Free the model's own store, and those among the run's guests."""
    patcher.model.current_patcher = None
    for store in filter(is_store, guests):
        store.free()


def without_store_on_host(patcher: ModelPatcher) -> AbstractContextManager[None]:
    """Keep a newer ComfyUI from making the store, for which it would load the model here."""
    if not hasattr(patcher, _WRITABLE_MODELS):
        return nullcontext()
    return wrapped(patcher, lambda stock, *args, **kwargs: nullcontext(), _WRITABLE_MODELS)


@contextmanager
def without_writable_weights(
    patcher: ModelPatcher, model: nn.Module, options: dict[str, Any]
) -> Iterator[None]:
    """Have a rank's model make its store itself.

    Under dynamic VRAM it does so only if the options name a device for the store.
    """
    user_options = options.get(_PREFIX_CACHE_OPTIONS, {})
    expects_writable_weights = (
        hasattr(patcher, _WRITABLE_MODELS)
        and patcher.is_dynamic()
        and user_options.get("device", "auto") == "auto"
    )
    if not (expects_writable_weights and hasattr(model, _SELECT_PREFIX_CACHE)):
        yield
        return
    with_device = {**user_options, "device": "gpu"}

    def select(stock: Callable[..., Any], /, *args: Any) -> Any:
        """Let the model still place the store by the user's own options."""
        return stock(*(user_options if arg is with_device else arg for arg in args))

    options[_PREFIX_CACHE_OPTIONS] = with_device
    try:
        with wrapped(model, select, _SELECT_PREFIX_CACHE):
            yield
    finally:
        options[_PREFIX_CACHE_OPTIONS] = user_options


def agreeing_on_prefix_cache(model: nn.Module, mesh: Mesh) -> AbstractContextManager[None]:
    """Have a model store its prefix on all ranks or on none.

    It does so if it has the memory, which not all ranks may have. A pipeline's stages never can.
    """

    def select(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
        if mesh.size("pipeline") > 1:
            return None, False
        store, is_filled = stock(*args, **kwargs)
        group = mesh.group(*BLOCK_AXES)
        flags = torch.tensor([store is not None, is_filled], device=group.device).int()
        all_have_store, all_are_filled = group.stack(flags).all(0).tolist()
        if not all_have_store:
            return None, False
        return store, all_are_filled

    if hasattr(model, _SELECT_PREFIX_CACHE) and mesh.size("pipeline", *BLOCK_AXES) > 1:
        return wrapped(model, select, _SELECT_PREFIX_CACHE)
    return nullcontext()
