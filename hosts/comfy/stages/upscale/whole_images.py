"""Upscales images for the Parallel Upscale node. The ranks work on while this process blends."""

from contextlib import closing

from comfy import model_management
from comfy_extras.nodes_upscale_model import ImageUpscaleWithModel
from torch import Tensor

from .....core.base.notices import Notice
from .devices import Descriptor
from .parallel_model import stock_descriptor
from .settings import Settings
from .tiling import blend, tiles_of
from .upscaling import FOREIGN_MODEL, Upscaling, is_stock

_SMALLER_TILES = Notice(
    "upscale_out_of_memory", "A tile did not fit in memory, so the stock node's smaller ones ran."
)


def upscale(descriptor: Descriptor, image: Tensor, settings: Settings) -> Tensor:
    """Return what Upscale Image (using Model) does for `[frames, height, width, channels]`."""
    descriptor = stock_descriptor(descriptor)
    notice = FOREIGN_MODEL
    if is_stock(descriptor):
        try:
            return _upscale_in_stock_tiles(descriptor, image, settings)
        except Exception as error:
            model_management.raise_non_oom(error)
            notice = _SMALLER_TILES
    upscaled: Tensor = ImageUpscaleWithModel.execute(descriptor, image)[0]
    settings.reporter.stayed(notice)
    return upscaled


def _upscale_in_stock_tiles(descriptor: Descriptor, image: Tensor, settings: Settings) -> Tensor:
    images = image.movedim(-1, -3)
    tiles = tiles_of(images)
    upscaling = Upscaling(descriptor, settings, tiles)
    with closing(upscaling.results(tiles)) as results:
        upscaled = blend(images, lambda tile: next(results), descriptor.scale, len(tiles))
    upscaling.report()
    return upscaled.movedim(-3, -1).clamp_(0, 1).to(model_management.intermediate_dtype())
