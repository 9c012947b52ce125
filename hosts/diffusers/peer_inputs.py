"""Keeps the inputs of the processes that torchrun started alike, since each runs the pipeline."""

import torch
from torch import Tensor

from ...core.workers.peers import Peers

_COMPARED_VALUES = 256
_TOLERANCE = 0.01


def share_rng_state(peers: Peers) -> None:
    """Give all processes the first one's RNG state, so that all draw the same unseeded noise."""
    device = peers.rank.device
    accelerator = None if device.type == "cpu" else torch.get_device_module(device)
    cpu_state = torch.get_rng_state()
    device_state = accelerator.get_rng_state() if accelerator else None
    first_cpu_state, first_device_state = peers.all_gather_object((cpu_state, device_state))[0]
    torch.set_rng_state(first_cpu_state)
    if accelerator and first_device_state is not None:
        accelerator.set_rng_state(first_device_state)


def check_same_latent(peers: Peers, latent: Tensor) -> None:
    """Raise `ValueError` in all processes unless their latents begin with about the same values."""
    first, *others = peers.all_gather_object(latent.flatten()[:_COMPARED_VALUES].float().cpu())
    for other in others:
        if other.shape != first.shape or not torch.allclose(other, first, _TOLERANCE, _TOLERANCE):
            raise ValueError(
                "The processes have different latents. "
                "Under torchrun, give all the same inputs and seed."
            )
