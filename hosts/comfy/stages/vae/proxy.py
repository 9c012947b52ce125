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
def vae_proxy(
    vae: VAE, model: Any, device: torch.device, raw_input: Tensor | None = None
) -> Iterator[VAE]:
    """Yield a copy of the VAE whose inner model is `model`, which gets its inputs on `device`.

    With `raw_input`, the model gets views of that, neither scaled nor cast, so that nothing is
    copied before it is needed. `prepare_input` then does the rest, piece by piece.
    """
    proxy = copy.copy(vae)
    proxy.first_stage_model = model
    proxy.device = device
    proxy.patcher = ModelPatcher(ModelOnRanks(), device, torch.device("cpu"))
    if raw_input is not None:
        proxy.process_input = lambda pixels: pixels
        proxy.vae_dtype = raw_input.dtype
    try:
        yield proxy
    finally:
        model_management.unload_model_and_clones(
            proxy.patcher, unload_additional_models=False, all_devices=True
        )


def prepare_input(vae: VAE, method: str, raw_input: Tensor) -> Tensor:
    """Return pixels or a latent scaled and cast as the VAE's inner model takes them."""
    scaled: Tensor = vae.process_input(raw_input) if method == "encode" else raw_input
    return scaled.to(vae.vae_dtype)
