"""Trains the demo's model with ComfyUI's own model classes.

Run `python dev.py train vae` or `python dev.py train transformer`. The latent space is fixed first,
as a linear code of 8x8 patches, so the two parts can train side by side.
"""

import argparse
import json
import math
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from . import scenes, vocabulary

MODELS = Path(__file__).parent / "models"
TRANSFORMER = {
    "dim": 128,
    "num_heads": 4,
    "ffn_dim": 384,
    "num_layers": 12,
    "text_dim": vocabulary.WIDTH,
}
Loss = Callable[[], torch.Tensor]


class PatchCode:
    """Encodes each 8x8 patch in sixteen numbers.

    Three give its mean colour, placed so that ComfyUI's Wan preview shows it, and 13 give its
    detail.
    """

    def __init__(self) -> None:
        from comfy.latent_formats import Wan21

        self.format = Wan21()
        factors = torch.tensor(self.format.latent_rgb_factors)  # [16, 3]
        self.colour = torch.linalg.pinv(factors)
        self.bias = torch.tensor(self.format.latent_rgb_factors_bias)
        rng = random.Random(0)
        _, detail = self._split(torch.stack([scenes.draw(rng)[0] for _ in range(512)]))
        detail = detail.flatten(0, 2)
        variance, axes = torch.linalg.eigh(detail.T @ detail / len(detail))
        unseen = torch.linalg.svd(factors).U[:, 3:]  # the directions that the preview ignores
        self.detail = (axes[:, -13:] * variance[-13:] ** -0.25) @ unseen.T * 0.9

    @staticmethod
    def _split(pictures: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        patches = F.pixel_unshuffle(pictures, 8).movedim(1, -1).unflatten(-1, (3, 64))
        mean = patches.mean(-1, keepdim=True)
        return mean[..., 0], (patches - mean).flatten(-2)

    def __call__(self, pictures: torch.Tensor) -> torch.Tensor:
        """Return the latents, `[n, 16, 1, h/8, w/8]`, of pictures of shape `[n, 3, h, w]`."""
        mean, detail = self._split(pictures)
        latents = (mean - self.bias) @ self.colour + detail @ self.detail
        return torch.movedim(latents, -1, 1)[:, :, None]


def vae_task(rng: random.Random) -> tuple[torch.nn.Module, Loss]:
    """Return an untrained VAE, and a loss that teaches it the patch code."""
    from comfy.ldm.wan.vae import WanVAE

    code = PatchCode()
    vae = WanVAE(dim=12, z_dim=16, temperal_downsample=[False, True, True])
    for name, conv in vae.named_modules():
        if isinstance(conv, torch.nn.Conv2d | torch.nn.Conv3d):
            # A single frame meets only the last time slice of a causal kernel.
            live = conv.weight.data.zero_()[:, :, -1] if conv.weight.ndim == 5 else conv.weight.data
            live.normal_(
                std=(0.1 if name.endswith(("residual.6", "proj")) else 1) * live[0].numel() ** -0.5
            )
            conv.bias.data.zero_()  # type: ignore[union-attr]

    def crop() -> torch.Tensor:
        top, left = (min(max(int(rng.gauss(44, 28)), 0), scenes.SIZE - 48) for _ in range(2))
        return scenes.draw(rng)[0][:, top : top + 48, left : left + 48]

    def loss() -> torch.Tensor:
        pictures = torch.stack([crop() for _ in range(8)])
        latents = code(pictures)
        decoded = vae.decode(code.format.process_out(latents + 0.05 * torch.randn_like(latents)))
        encoded = code.format.process_in(vae.encode(pictures[:2, :, None]))
        decoder_loss = F.smooth_l1_loss(decoded[:, :, 0], pictures, beta=0.1)
        encoder_loss = F.mse_loss(encoded, latents[:2])
        return decoder_loss + encoder_loss

    return vae, loss


def _look_at_neighbours(attention: Any) -> None:
    """Start the four heads off looking one token up, down, left and right.

    Wan is slow to learn that unaided.
    """
    queries, keys = (layer.bias.data.view(4, 16, 2) for layer in (attention.q, attention.k))
    for head, offsets in enumerate(((1, 0), (-1, 0), (0, 1), (0, -1))):
        # RoPE's pairs for rows start at 6, and those for columns at 11.
        for first_pair, offset in zip((6, 11), offsets, strict=True):
            for pair, frequency in enumerate((1.0, 10000**-0.2), first_pair):
                keys[head, pair] = torch.tensor((2.0, 0.0))
                queries[head, pair] = 2 * torch.tensor(
                    (math.cos(offset * frequency), math.sin(offset * frequency))
                )
    attention.norm_q.weight.data.fill_(2.0)
    attention.norm_k.weight.data.fill_(2.0)


def flow_loss(velocity: Callable[..., torch.Tensor], rng: random.Random) -> Loss:
    code = PatchCode()

    def prompt(words: list[str]) -> torch.Tensor:
        kept = [] if rng.random() < 0.08 else [word for word in words if rng.random() > 0.04]
        return vocabulary.embed(" ".join(kept))

    def loss() -> torch.Tensor:
        pictures, words = zip(*(scenes.draw(rng) for _ in range(16)), strict=True)
        clean = code(torch.stack(pictures))
        noise = torch.randn_like(clean)
        sigma = torch.sigmoid(0.9 + 1.4 * torch.randn(len(clean)))
        noisy = torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1))
        return F.mse_loss(
            velocity(noisy, sigma, torch.stack([prompt(w) for w in words])), noise - clean
        )

    return loss


def transformer_task(rng: random.Random) -> tuple[torch.nn.Module, Loss]:
    """Return an untrained Wan transformer, and its flow-matching loss."""
    from comfy.ldm.wan.model import WanModel

    model = WanModel(**TRANSFORMER, operations=torch.nn, dtype=torch.float32)
    for block in model.blocks:
        block.modulation.data.zero_()[:, 2::3] = 0.3  # the two gates
    for block in model.blocks[::2]:
        _look_at_neighbours(block.self_attn)
    for weight in (model.head.modulation, model.head.head.weight, model.time_projection[1].weight):
        weight.data.zero_()
    # Only the slow waves of the timestep embedding are used: the fast ones stay noise in so short a
    # training.
    slow = (torch.arange(256) % 128 >= 60).float()
    model.time_embedding[0].weight.data *= slow
    model.time_embedding[0].weight.register_hook(lambda grad: grad * slow)
    return model, flow_loss(
        lambda noisy, sigma, text: model(noisy, 1000 * sigma, text, transformer_options={}), rng
    )


def _orthogonal(matrices: torch.Tensor) -> torch.Tensor:
    """Run Muon's Newton-Schulz iteration on a stack of matrices, in fp32.

    `torch.optim.Muon` uses bf16, which most CPUs emulate.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    x = F.normalize(matrices.flatten(1)).view(matrices.shape)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x


def fit(model: torch.nn.Module, loss: Loss, steps: int) -> None:
    """Train with Muon on the blocks' matrices and AdamW on the rest.

    The rate warms up, and later decays linearly.
    """
    matrices_by_shape: dict[torch.Size, list[Any]] = {}
    other_weights: list[Any] = []
    for name, weight in model.named_parameters():
        if "blocks." in name and weight.ndim == 2:
            matrices_by_shape.setdefault(weight.shape, []).append(weight)
        else:
            other_weights.append(weight)
    momenta = {
        shape: torch.zeros(len(weights), *shape) for shape, weights in matrices_by_shape.items()
    }
    adam = torch.optim.AdamW(other_weights, betas=(0.9, 0.98), weight_decay=0, fused=True)
    start = time.monotonic()
    total = 0.0
    for step in range(1, steps + 1):
        value = loss()
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        rate = adam.param_groups[0]["lr"] = 2e-3 * min(step / 50, 1.0, 1.5 * (1 - step / steps))
        adam.step()
        for shape, weights in matrices_by_shape.items():
            gradients = torch.stack([weight.grad for weight in weights])
            updates = _orthogonal(gradients.lerp(momenta[shape].lerp_(gradients, 0.05), 0.95))
            for weight, update in zip(weights, updates, strict=True):
                weight.data.sub_(update, alpha=0.2 * rate * max(shape) ** 0.5)
        model.zero_grad()
        total += value.item()
        if step % 50 == 0:
            print(
                f"step {step}/{steps}  loss {total / 50:.4f}  {time.monotonic() - start:.0f} s",
                flush=True,
            )
            total = 0.0


def prepare() -> None:
    from comfy.cli_args import args

    args.cpu = args.use_pytorch_cross_attention = True
    import comfy.model_management

    comfy.model_management.in_training = True  # selects the differentiable rope
    torch.manual_seed(0)
    torch.set_flush_denormal(True)


def save(model: torch.nn.Module, path: Path, config: dict[str, Any] | None) -> None:
    weights = {name: value.half().contiguous() for name, value in model.state_dict().items()}
    save_file(weights, path, {"config": json.dumps({"transformer": config})} if config else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("vae", "transformer"))
    part = parser.parse_args().part
    prepare()
    if part == "vae":
        model, loss = vae_task(random.Random(1))
        fit(model, loss, steps=2600)
        save(model, MODELS / "vae" / "blockstride_demo_vae.safetensors", None)
    else:
        model, loss = transformer_task(random.Random(1))
        fit(model, loss, steps=4500)
        path = MODELS / "diffusion_models" / "blockstride_demo_transformer.safetensors"
        save(model, path, TRANSFORMER)


if __name__ == "__main__":
    main()
