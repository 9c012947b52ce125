"""Scores one result against another, and saves the frames that Compare's panel shows."""

import statistics
import uuid
from pathlib import Path
from typing import Any

import folder_paths
import torch
from PIL import Image
from torch import Tensor

from ....core.base.metrics import psnr, ssim
from ..ranks.pool import poll

MOST_SHOWN = 48


def frames_of(result: Any) -> Tensor:
    """`[frames, height, width, colours]` of an IMAGE or a VIDEO."""
    frames: Tensor = result if torch.is_tensor(result) else result.get_components().images
    return frames.flatten(0, -4)[..., :3]


def compare(plain: Tensor, accelerated: Tensor, gain: float) -> tuple[Tensor, dict[str, Any]]:
    """The difference, which is each pixel's largest over the colours times `gain`, and the report's figures."""
    if plain.shape != accelerated.shape or not plain.numel():
        sizes = [
            f"{len(one)} frames of {one.shape[2]}x{one.shape[1]}" for one in (plain, accelerated)
        ]
        raise ValueError(
            "plain has {}, and accelerated has {}. Give both the same size and length.".format(
                *sizes
            )
        )
    difference, scores = torch.empty((*plain.shape[:-1], 3)), []
    for one, other, place in zip(plain, accelerated, difference, strict=True):
        poll()
        other = other.to(one.device)
        scores.append((psnr(other[None], one[None], 1.0), ssim(other, one)))
        place.copy_(
            (gain * (other - one).abs().amax(-1, keepdim=True)).nan_to_num(1.0).clamp(max=1)
        )
    decibels, likeness = map(list, zip(*scores, strict=True))
    worst = decibels.index(min(decibels))
    spaced = torch.linspace(0, len(plain) - 1, min(len(plain), MOST_SHOWN)).round().int().tolist()
    views = {"plain": plain, "accelerated": accelerated, "difference": difference}
    shown = [
        {"frame": at} | {name: _saved(view[at]) for name, view in views.items()}
        for at in sorted({*spaced, worst})
    ]
    figures = {
        "psnr": statistics.fmean(decibels),
        "ssim": statistics.fmean(likeness),
        "worst_frame": worst,
    }
    return difference, figures | {
        "psnr_by_frame": decibels,
        "ssim_by_frame": likeness,
        "shown": shown,
        "gain": gain,
    }


def _saved(frame: Tensor) -> str:
    path = Path(folder_paths.get_temp_directory(), f"blockstride_compare_{uuid.uuid4().hex}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = (255 * frame.float().nan_to_num().clamp(0, 1)).round().byte().cpu()
    Image.fromarray(pixels.squeeze(-1).numpy()).save(path, compress_level=1)
    return path.name
