"""Queries, keys and values of trained attention, on a photograph.

Random weights have no structure to find.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..core.attention.sdpa import SdpaInterceptor, make_torch_kernel
from ..demo import published

DINO, _LAYERS, _SIDE = "facebook/dinov2-small", (2, 5, 8, 11), 126


class Sample(NamedTuple):
    """The tensors are `[1, tokens, heads, dim]`. The picture's tokens come last."""

    name: str
    grid: tuple[int, int]
    q: Tensor
    k: Tensor
    v: Tensor
    exact: Tensor


def _pixels(photo: Path, side: int) -> Tensor:
    picture = ImageOps.fit(Image.open(photo).convert("RGB"), (side, side))
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1)[None] / 255


def _caught(run: Any) -> list[tuple[Tensor, ...]]:
    found = []

    def attend(*qkv: Tensor, **rest: Any) -> Tensor:
        exact = make_torch_kernel(None, 0).attend(qkv[0], qkv[1], qkv[2], None)
        found.append((*qkv, exact))
        return exact

    with torch.inference_mode(), SdpaInterceptor(attend, once=False):
        run()
    return found


def samples(photo: Path) -> Iterator[Sample]:
    """Four of DINOv2's layers, and the middle block of the encoder of Stable Diffusion's VAE."""
    from diffusers import AutoencoderKL
    from transformers import AutoModel

    dino: Any = AutoModel.from_pretrained(DINO, attn_implementation="sdpa")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    layers = _caught(lambda: dino((_pixels(photo, 14 * _SIDE) - mean) / deviation))
    yield from (Sample(f"DINOv2, layer {at + 1}", (_SIDE, _SIDE), *layers[at]) for at in _LAYERS)
    vae = AutoencoderKL.from_pretrained(published.VAE)
    yield Sample(
        "the VAE", (128, 128), *_caught(lambda: vae.encode(2 * _pixels(photo, 1024) - 1))[0]
    )
