"""Works out how many tokens a picture has along each axis, from a model's config and a call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .arguments import Arguments, first_tensor

Grid = tuple[int, ...]
"""The tokens along each axis, such as `(frames, height, width)`. It is empty if unknown."""
GridFinder = Callable[[Any, Arguments], Grid]


def _count_patches(lengths: Sequence[Any], patch_sizes: Sequence[int | None]) -> Grid:
    """Return the patches along each axis. An axis without a patch size has one for each item."""
    return tuple(
        math.ceil(length / (patch_size or 1))
        for length, patch_size in zip(lengths, patch_sizes, strict=True)
    )


def _count_coordinates(positions: Tensor) -> Grid:
    """Return the distinct values on each axis of `[tokens, axes]`. This waits for the device."""
    return tuple(len(axis.unique()) for axis in positions.T)


def from_position_ids(config: Any, args: Arguments) -> Grid:
    """Return the grid of a picture that ends a joint sequence, unless its tokens form none."""
    picture_tokens = args["hidden_states"].shape[1]
    grid = _count_coordinates(args["position_ids"][-picture_tokens:])
    return grid if math.prod(grid) == picture_tokens else ()


def from_image_ids(config: Any, args: Arguments) -> Grid:
    """Return the grid by `img_ids`, without references, which have another first coordinate."""
    image_ids = args["img_ids"]  # [tokens, axes], perhaps with a batch axis in front
    ids = image_ids.reshape(-1, *image_ids.shape[-2:])[0]
    picture_ids = ids[ids[:, 0] == ids[0, 0]]
    return _count_coordinates(picture_ids[:, 1:3])


def image(config: Any, args: Arguments) -> Grid:
    """Return the grid of a latent `[..., height, width]` that is cut into square patches."""
    return _count_patches(args["hidden_states"].shape[-2:], [config.patch_size] * 2)


def _video(config: Any, args: Arguments, frame_axis: int) -> Grid:
    frames = args["hidden_states"].shape[frame_axis]
    return _count_patches([frames], [config.patch_size_t]) + image(config, args)


def hunyuan_video(config: Any, args: Arguments) -> Grid:
    """Return the grid of a latent `[batch, channels, frames, height, width]`."""
    return _video(config, args, frame_axis=2)


def cogvideox(config: Any, args: Arguments) -> Grid:
    """Return the grid of a latent `[batch, frames, channels, height, width]`."""
    return _video(config, args, frame_axis=1)


def wan(config: Any, args: Arguments) -> Grid:
    """Return the grid of a video latent whose config has a patch size for each axis."""
    return _count_patches(args["hidden_states"].shape[2:], config.patch_size)


def z_image(config: Any, args: Arguments) -> Grid:
    """Return the grid of the first of a list of latents `[channels, frames, height, width]`."""
    return _count_patches(first_tensor(args).shape[-3:], (1, 2, 2))


def ltx(config: Any, args: Arguments) -> Grid:
    """Return the grid that the call states, or else all tokens as one line."""
    lengths = [args.get(name) for name in ("num_frames", "height", "width")]
    if all(lengths):
        return _count_patches(lengths, (1, 1, 1))
    return (args["hidden_states"].shape[1],)


def qwen_image(config: Any, args: Arguments) -> Grid:
    """Return the first shape in `img_shapes`, however deeply the pipeline has nested it."""
    shapes = args["img_shapes"]
    while not isinstance(shapes[0], int):
        shapes = shapes[0]
    return tuple(shapes)


def qwen_image_21(config: Any, args: Arguments) -> Grid:
    """Return the first sample's last shape, since its references come before the picture."""
    return tuple(args["img_shapes"][0][-1])


def unknown(config: Any, args: Arguments) -> Grid:
    """Return no grid, so that the model gets no attention windows."""
    return ()
