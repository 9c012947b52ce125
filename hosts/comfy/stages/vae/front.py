"""A weightless copy of a VAE, through which ComfyUI's own code crops, tiles and blends."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.sd import VAE
from torch import Tensor

from ...ranks.memory_proxy import ModelOnRanks


@contextmanager
def front(vae: VAE, model: Any, device: torch.device, raw: Tensor | None = None) -> Iterator[VAE]:
    """`model` takes the place of the inner one, and gets its inputs on `device`.

    Given the `raw` input, it gets views of that, neither scaled nor cast, so that nothing is copied before its turn.
    """
    one = copy.copy(vae)
    one.first_stage_model, one.device = model, device
    one.patcher = ModelPatcher(ModelOnRanks(), device, torch.device("cpu"))
    if raw is not None:
        one.process_input, one.vae_dtype = lambda pixels: pixels, raw.dtype
    try:
        yield one
    finally:
        model_management.unload_model_and_clones(
            one.patcher, unload_additional_models=False, all_devices=True
        )


def prepared(vae: VAE, method: str, raw: Tensor) -> Tensor:
    """What the inner model is given."""
    ready: Tensor = (vae.process_input(raw) if method == "encode" else raw).to(vae.vae_dtype)
    return ready
