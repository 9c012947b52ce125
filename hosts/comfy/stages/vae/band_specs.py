"""The VAEs that can be split exactly into bands of rows, and the layers where their frames pass."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import Tensor

from ...models.spec_lookup import name_of

CHUNK_SIZE_FUNCTION = "get_max_chunk_size"
"""The function in the file of LTX's VAE that says how many bytes it works on at once."""
VIDEO_NDIM = 5
"""A video is `[batch, channels, frames, height, width]`, and a picture lacks the frames."""
FRAME_AXIS = 2

_PIECE_BYTES = 16 * 2**20
"""The most that passes between the host and all ranks at once, unless one frame is larger."""


@dataclass(frozen=True)
class BandSpec:
    """Describes an encoder or a decoder."""

    layer: str
    """The path of the module that first gets the frames, or last makes them, a few at a time."""
    patch_size: Callable[[Any], int] = lambda model: 1
    """Given the model, returns the side of the squares of pixels that are channels there."""
    max_frames_at_once: int = 0
    """More frames than these need no more memory. 0 means that there is no such limit."""


_LTX = "lightricks.vae.causal_video_autoencoder"
_SPECS = {
    "modules.diffusionmodules.model.Encoder": BandSpec("encoder"),
    "modules.diffusionmodules.model.Decoder": BandSpec("decoder.conv_out"),
    "hunyuan_video.vae_refiner.Encoder": BandSpec("encoder"),
    "hunyuan_video.vae_refiner.Decoder": BandSpec("decoder.conv_out"),
    "wan.vae.Encoder3d": BandSpec("encoder"),
    "wan.vae.Decoder3d": BandSpec("decoder.head.2"),
    "wan.vae2_2.Encoder3d": BandSpec("encoder", lambda model: 2),
    "wan.vae2_2.Decoder3d": BandSpec("decoder.head.2", lambda model: 2),
    f"{_LTX}.Encoder": BandSpec("encoder.conv_in", lambda model: int(model.encoder.patch_size), 33),
    f"{_LTX}.Decoder": BandSpec("decoder.conv_out", lambda model: int(model.decoder.patch_size), 5),
}
_SUBMODULE_OF = {"encode": "encoder", "decode": "decoder"}


def supports_bands(model: Any, method: str) -> bool:
    """Return whether a VAE's inner model can `encode` or `decode` in bands."""
    submodule = getattr(model, _SUBMODULE_OF[method], None)
    if not type(model).__module__.startswith("comfy."):
        return False
    if not getattr(submodule, "refiner_vae", True):
        return False
    name = name_of(submodule)
    if name.startswith(_LTX) and not hasattr(source_module(model), CHUNK_SIZE_FUNCTION):
        return False
    return name in _SPECS


def band_spec(model: Any, method: str) -> BandSpec:
    """Return the spec for a model and method that `supports_bands`."""
    return _SPECS[name_of(getattr(model, _SUBMODULE_OF[method]))]


def source_module(model: Any) -> ModuleType:
    """Return the Python module that defines a VAE's encoder, and helpers such as `patchify`."""
    return sys.modules[type(model.encoder).__module__]


def as_video(tensor: Tensor) -> Tensor:
    """Return a video as it is, and a picture as a video of one frame."""
    return tensor if tensor.ndim == VIDEO_NDIM else tensor[:, :, None]


def frames_per_piece(pixels: Tensor, frame_area: int) -> int:
    """Return how many frames of this area, and otherwise like `pixels`, pass at once."""
    frame_bytes = pixels.shape[1] * frame_area * pixels.element_size()
    return max(_PIECE_BYTES // frame_bytes, 1)
