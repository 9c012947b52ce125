"""An upscale model that gains whichever node calls it, one tile after another.

When it is asked for a tile, it also computes a *wave* of those that will probably follow. A result
is handed out only for a tile with the very same pixels, so a wrong guess costs nothing but time.
"""

import weakref
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from spandrel import ImageModelDescriptor
from torch import Tensor

from ...ranks import pool
from .devices import Descriptor, load_here
from .settings import Settings
from .tiling import tiles_from
from .upscaling import FOREIGN_MODEL, Upscaling, is_stock

_WAVE_BYTES = 1 << 30
"""The results of one wave take about this much RAM, unless that would leave devices idle."""
_MIN_WAVE_TILES_PER_DEVICE = 2
_OUR_ATTRIBUTE = "blockstride"


class _ComputedTile(NamedTuple):
    pixels: Tensor
    """A copy of the tile, in RAM."""
    result: Tensor


class _Lookahead:
    """Follows a node through its tiles. It keeps no view, so the node's images can be freed."""

    def __init__(self, descriptor: Descriptor, settings: Settings) -> None:
        self._descriptor = descriptor
        self._settings = settings
        self._wave: deque[_ComputedTile] = deque()
        self._upscaling: Upscaling | None = None
        self._tiles_left = 0
        self._images_address = 0

    def upscale(self, tile: Tensor) -> Tensor:
        if not self._was_expected(tile):
            self._start_wave(tile)
        result = self._wave.popleft().result.to(tile.device) if self._wave else self._call(tile)
        self._tiles_left -= 1
        if self._upscaling and self._tiles_left == 0:
            self._upscaling.report()
        return result

    def _was_expected(self, tile: Tensor) -> bool:
        """Return whether its result is ready, or it is one more of images that gain nothing."""
        if self._wave:
            return torch.equal(self._wave[0].pixels, tile.cpu())
        goes_on = self._tiles_left > 0 and tile.untyped_storage().data_ptr() == self._images_address
        return goes_on and self._upscaling is not None and self._upscaling.has_nothing_to_gain

    def _start_wave(self, tile: Tensor) -> None:
        """Compute this tile and the next ones, if they are known and that gains anything."""
        goes_on = not self._wave and self._tiles_left > 0
        self._wave.clear()
        tiles = tiles_from(tile) if tile.dtype == torch.float32 else []
        if not tiles:
            self._upscaling = None
            return
        if self._upscaling is None or not goes_on or len(tiles) != self._tiles_left:
            self._upscaling = Upscaling(self._descriptor, self._settings, tiles)
        self._tiles_left = len(tiles)
        self._images_address = tile.untyped_storage().data_ptr()
        if self._upscaling.has_nothing_to_gain:
            return

        wave = self._first_wave(tiles, self._upscaling.device_count)
        results = [result.cpu() for result in self._upscaling.results(wave)]
        copies = [tile.to("cpu", copy=True) for tile in wave]
        self._wave.extend(map(_ComputedTile, copies, results))
        weakref.finalize(tile.untyped_storage(), self._wave.clear)  # for a node that is cancelled

    def _first_wave(self, tiles: Sequence[Tensor], device_count: int) -> Sequence[Tensor]:
        result_bytes = max(tile.nbytes for tile in tiles) * self._descriptor.scale**2
        tiles_per_device = _WAVE_BYTES // result_bytes // device_count
        return tiles[: max(tiles_per_device, _MIN_WAVE_TILES_PER_DEVICE) * device_count]

    def _call(self, tile: Tensor) -> Tensor:
        if self._descriptor.device != tile.device:  # it has left the card to the ranks
            load_here(self._descriptor)
        result: Tensor = self._descriptor(tile)
        return result


class ParallelUpscaleModel(ImageModelDescriptor):  # type: ignore[misc]
    """It shares all that it has with the user's upscale model."""

    blockstride: _Lookahead

    def __call__(self, image: Tensor) -> Tensor:
        return self.blockstride.upscale(image)


def with_lookahead(descriptor: Descriptor, settings: Settings) -> Descriptor:
    """Return a copy of an upscale model that works ahead, or the model itself if it can't."""
    descriptor = stock_descriptor(descriptor)
    if not is_stock(descriptor):
        settings.reporter.stayed(FOREIGN_MODEL)
        return descriptor
    if not settings.config.is_fully_automatic:
        pool.start_early(settings.config)
    attributes = vars(descriptor) | {_OUR_ATTRIBUTE: _Lookahead(descriptor, settings)}
    return _new_descriptor(ParallelUpscaleModel, attributes)


def stock_descriptor(descriptor: Descriptor) -> Descriptor:
    """Return a `ParallelUpscaleModel` as an ordinary one, and anything else as it is."""
    if not isinstance(descriptor, ParallelUpscaleModel):
        return descriptor
    attributes = {name: value for name, value in vars(descriptor).items() if name != _OUR_ATTRIBUTE}
    return _new_descriptor(ImageModelDescriptor, attributes)


def _new_descriptor(descriptor_class: Any, attributes: Mapping[str, Any]) -> Descriptor:
    """Return an instance with these attributes, without the constructor, which loads weights."""
    descriptor: Descriptor = object.__new__(descriptor_class)
    vars(descriptor).update(attributes)
    return descriptor
