"""Makes the sigmas for runs of our own."""

import numpy as np
import torch
from comfy import samplers
from comfy.model_patcher import ModelPatcher
from torch import Tensor


def scheduled(
    model: ModelPatcher, sampler: str, scheduler: str, steps: int, denoise: float
) -> Tensor:
    """Return the sigmas that KSampler would use."""
    ksampler = samplers.KSampler(model, steps, "cpu", sampler, scheduler, denoise)
    return torch.as_tensor(ksampler.sigmas)


def thinned(sigmas: Tensor, steps: int) -> Tensor:
    """Return a schedule of the same shape with another number of steps."""
    positions = np.linspace(0, len(sigmas) - 1, steps + 1)
    resampled = np.interp(positions, range(len(sigmas)), sigmas.tolist())
    return torch.tensor(resampled, dtype=torch.float32)
