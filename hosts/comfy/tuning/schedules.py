"""Sigmas for runs of our own."""

import numpy as np
import torch
from comfy import samplers
from comfy.model_patcher import ModelPatcher
from torch import Tensor


def scheduled(
    model: ModelPatcher, sampler: str, scheduler: str, steps: int, denoise: float
) -> Tensor:
    """The sigmas that KSampler would use."""
    return torch.as_tensor(
        samplers.KSampler(model, steps, "cpu", sampler, scheduler, denoise).sigmas
    )


def thinned(sigmas: Tensor, steps: int) -> Tensor:
    """A schedule of the same shape, with other steps."""
    places = np.linspace(0, len(sigmas) - 1, steps + 1)
    return torch.tensor(np.interp(places, range(len(sigmas)), sigmas.tolist()), dtype=torch.float32)
