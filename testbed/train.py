"""Trains a Flux on the demo's scenes, as a second opinion on the caches: `dev.py train-flux`.

Unlike the demo's model it uses every wave of its timestep embedding, so it is not smooth in sigma
by construction.
"""

import random
from pathlib import Path
from typing import Any

import torch

from ..demo import train, vocabulary
from .miniatures import WITH_RECORD

FILE = Path(__file__).with_name("trained_flux.safetensors")
_SIZES = {
    "hidden_size": 96,
    "num_heads": 3,
    "axes_dim": [4, 14, 14],
    "theta": 100,
    "mlp_ratio": 3.0,
    "depth": 2,
    "depth_single_blocks": 8,
    "context_in_dim": vocabulary.WIDTH,
    "vec_in_dim": None,
}
CONFIG = WITH_RECORD["flux1"].config | _SIZES | {"guidance_embed": False}


def task(rng: random.Random) -> tuple[torch.nn.Module, train.Loss]:
    """Return the untrained model and its loss function."""
    from comfy.ldm.flux.model import Flux

    model = Flux(**CONFIG, operations=torch.nn, dtype=torch.float32)
    for name, weight in model.named_parameters():
        if "mod" in name.lower() or name.startswith("final_layer"):
            weight.data.zero_()
            if name.endswith("lin.bias"):
                weight.data.view(-1, model.hidden_size)[2::3] = 0.3  # the gates
    model.time_in.in_layer.weight.data.normal_(std=0.02)

    def velocity(noisy: torch.Tensor, sigma: torch.Tensor, text: torch.Tensor) -> Any:
        return model(noisy[:, :, 0].clone(), sigma, text, transformer_options={})[:, :, None]

    return model, train.flow_loss(velocity, rng)


def main() -> None:
    train.prepare()
    model, loss = task(random.Random(1))
    with torch.autograd.graph.allow_mutation_on_saved_tensors():  # Flux's blocks work in place
        train.fit(model, loss, 4500)
    train.save(model, FILE, CONFIG)


if __name__ == "__main__":
    main()
