"""Scores one result against another, and saves the frames that Compare's panel shows."""

import statistics
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import folder_paths
import torch
from PIL import Image
from torch import Tensor

from ....core.base.metrics import psnr, ssim
from ....core.base.wording import counted
from ..ranks.pool import poll

MAX_SHOWN_FRAMES = 48


class Comparison(NamedTuple):
    difference: Tensor
    """`[frames, height, width, 3]`, grey: each pixel's largest difference over the colours, times
    the gain.
    """
    figures: dict[str, Any]
    """The keys of Compare's report."""


def frames_of(result: Any) -> Tensor:
    """Return an IMAGE or a VIDEO as `[frames, height, width, colours]`, without any alpha."""
    frames: Tensor = result if torch.is_tensor(result) else result.get_components().images
    return frames.flatten(0, -4)[..., :3]


def compare(plain: Tensor, accelerated: Tensor, gain: float) -> Comparison:
    """Score each frame against the plain run's."""
    if plain.shape != accelerated.shape or not plain.numel():
        raise ValueError(
            f"plain has {_size(plain)}, and accelerated has {_size(accelerated)}. "
            "Give both the same size and length."
        )
    difference = torch.empty((*plain.shape[:-1], 3))
    psnr_by_frame = []
    ssim_by_frame = []
    for index, plain_frame in enumerate(plain):
        poll()
        frame = accelerated[index].to(plain_frame.device)
        psnr_by_frame.append(psnr(frame[None], plain_frame[None], 1.0))
        ssim_by_frame.append(ssim(frame, plain_frame))
        largest = (frame - plain_frame).abs().amax(-1, keepdim=True)
        difference[index].copy_((gain * largest).nan_to_num(1.0).clamp(max=1))
    worst_frame = psnr_by_frame.index(min(psnr_by_frame))
    views = {"plain": plain, "accelerated": accelerated, "difference": difference}
    figures = {
        "psnr": statistics.fmean(psnr_by_frame),
        "ssim": statistics.fmean(ssim_by_frame),
        "worst_frame": worst_frame,
        "psnr_by_frame": psnr_by_frame,
        "ssim_by_frame": ssim_by_frame,
        "shown": _save_for_panel(views, worst_frame),
        "gain": gain,
    }
    return Comparison(difference, figures)


def _size(frames: Tensor) -> str:
    count, height, width, _ = frames.shape
    return f"{counted(count, 'frame')} of {width}x{height}"


def _save_for_panel(views: Mapping[str, Tensor], worst_frame: int) -> list[dict[str, int | str]]:
    """Save evenly spaced frames and the worst one, and return each one's index and file names."""
    count = len(views["plain"])
    evenly_spaced = torch.linspace(0, count - 1, min(count, MAX_SHOWN_FRAMES)).round().int()
    shown: list[dict[str, int | str]] = []
    for index in sorted({*evenly_spaced.tolist(), worst_frame}):
        files = {name: _save_frame(frames[index]) for name, frames in views.items()}
        shown.append({"frame": index, **files})
    return shown


def _save_frame(frame: Tensor) -> str:
    path = Path(folder_paths.get_temp_directory(), f"blockstride_compare_{uuid.uuid4().hex}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = (255 * frame.float().nan_to_num().clamp(0, 1)).round().byte().cpu()
    Image.fromarray(pixels.squeeze(-1).numpy()).save(path, compress_level=1)
    return path.name
