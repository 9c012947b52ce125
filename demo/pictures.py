"""Fetches a run's pictures, scores them and lays them out."""

import io
import urllib.parse
from collections.abc import Mapping

import numpy as np
import torch
from PIL import Image, ImageDraw

from ..core.base import metrics
from .server import Result, Server

_NARROWEST = 256  # pixels; a smaller picture is enlarged


def pictures(server: Server, result: Result) -> np.ndarray:
    """Return a run's batch of pictures, one under another."""
    (files,) = (output["images"] for output in result.outputs.values() if "images" in output)
    opened = [
        Image.open(io.BytesIO(server.get(f"/view?{urllib.parse.urlencode(file)}")))
        for file in files
    ]
    return np.concatenate([np.asarray(picture) for picture in opened])


def psnr(picture: np.ndarray, reference: np.ndarray) -> float:
    return metrics.psnr(torch.from_numpy(picture)[None], torch.from_numpy(reference)[None], 255)


def likeness_of(picture: np.ndarray, reference: np.ndarray) -> str:
    return (
        "identical" if np.array_equal(picture, reference) else f"{psnr(picture, reference):.1f} dB"
    )


def side_by_side(columns: Mapping[str, np.ndarray]) -> Image.Image:
    """Return a sheet with the columns next to each other, each under its name."""
    height, width = next(iter(columns.values())).shape[:2]
    height, width = (size * max(1, _NARROWEST // width) for size in (height, width))
    sheet = Image.new("RGB", (len(columns) * (width + 8) + 8, height + 40), "white")
    for index, (name, column) in enumerate(columns.items()):
        left = 8 + index * (width + 8)
        sheet.paste(
            Image.fromarray(column).resize((width, height), Image.Resampling.LANCZOS), (left, 32)
        )
        ImageDraw.Draw(sheet).text((left, 6), name, "black", font_size=18)
    return sheet
