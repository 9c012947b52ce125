"""The tiles that Upscale Image (using Model) asks for. ComfyUI's own code cuts and blends them.

Images are `[frames, channels, height, width]` here, and a tile is a view of one frame.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from comfy import model_management
from comfy.utils import ProgressBar, tiled_scale
from torch import Tensor

TILE_SIZE = 512
_OVERLAP = 32


def tiles_of(images: Tensor) -> list[Tensor]:
    """Return the tiles in the order in which they are asked for."""
    windows = _windows_of(*images.shape[-2:])
    return [frame[..., rows, columns] for frame in images.split(1) for rows, columns in windows]


def blend(
    images: Tensor, upscale_tile: Callable[[Tensor], Tensor], scale: int, tile_count: int
) -> Tensor:
    """Return the upscaled images."""
    blended: Tensor = tiled_scale(
        images,
        upscale_tile,
        TILE_SIZE,
        TILE_SIZE,
        _OVERLAP,
        upscale_amount=scale,
        output_device=model_management.intermediate_device(),
        pbar=ProgressBar(tile_count),
    )
    return blended


def tiles_from(tile: Tensor) -> list[Tensor]:
    """Return this tile and those that will probably follow it, or none if that is unknown.

    A view's strides tell the size of the images that it was cut from.
    """
    if tile.ndim != 4 or len(tile) != 1 or 0 in tile.stride():
        return []
    frame_stride, _, row_stride, column_stride = tile.stride()
    channels = tile.shape[1]
    width = row_stride // column_stride
    height = frame_stride // max(channels * width, 1)
    frames = tile.untyped_storage().nbytes() // tile.element_size() // frame_stride
    channels_first = (channels * height * width, height * width, width, 1)
    channels_last = (channels * height * width, 1, width * channels, channels)
    if not frames or tile.stride() not in (channels_first, channels_last):
        return []

    tiles = tiles_of(tile.as_strided((frames, channels, height, width), tile.stride(), 0))
    for index, candidate in enumerate(tiles):
        if candidate.storage_offset() == tile.storage_offset() and candidate.shape == tile.shape:
            return tiles[index:]
    return []


@lru_cache(16)
def _windows_of(height: int, width: int) -> list[tuple[slice, slice]]:
    """Return the rows and columns of each tile, from a rehearsal that computes nothing."""
    windows = []

    def record(tile: Tensor) -> Tensor:
        top, left = divmod(int(tile.storage_offset()), width)
        windows.append((slice(top, top + tile.shape[-2]), slice(left, left + tile.shape[-1])))
        return torch.empty(1, 1, 1, 1, device="meta")

    frame = torch.empty(1, 1, height, width, device="meta")
    tiled_scale(frame, record, TILE_SIZE, TILE_SIZE, _OVERLAP, output_device="meta")
    return windows
