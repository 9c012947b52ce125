"""The jobs by which a rank encodes or decodes its band of rows.

A rank holds the frames only a few at a time. The model is given, or gets back, just their top left
corner, while the frames themselves pass between the host and the layer that uses or makes them. The
corner also proves that the model does nothing else to them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from torch import Tensor

from .....core.base.errors import SpecMismatch
from .....core.comm.mesh import Members
from .....core.models.block_hooks import wrapped
from .....core.parallel.vae_bands import ROW_AXIS, RowBandMode
from .....core.workers.rank import Rank
from .band_specs import (
    CHUNK_SIZE_FUNCTION,
    FRAME_AXIS,
    VIDEO_NDIM,
    as_video,
    band_spec,
    frames_per_piece,
    source_module,
)


def decode_band(
    rank: Rank,
    key: int,
    group_members: Members,
    band_rows: list[int],
    chunk_bytes: int,
    latent_band: Tensor,
    frame_count: int,
) -> None:
    """Decode a band of one sample, and hand its frames to the host as they are made."""
    model = rank.kept[key].patcher.model
    spec = band_spec(model, "decode")
    patch_size = spec.patch_size(model)
    local_rows = band_rows[group_members.index(rank.member)]
    corners: list[Tensor] = []

    def send_frames(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        if not output.numel():
            return output
        pixels = output if patch_size == 1 else source_module(model).unpatchify(output, patch_size)
        pixels = as_video(pixels)
        corners.append(pixels[..., :patch_size, :patch_size].clone())
        if sum(corner.shape[FRAME_AXIS] for corner in corners) > frame_count:
            raise SpecMismatch("its decoder makes more frames than ComfyUI expects")
        # By the area of the whole frame, all ranks cut their pieces at the same frames.
        frame_area = pixels.shape[-2:].numel() // local_rows * sum(band_rows)
        for piece in pixels.split(frames_per_piece(pixels, frame_area), FRAME_AXIS):
            rank.pause(piece)
        return output[..., :1, :1].clone()

    latent_band = latent_band.to(rank.device)
    options = {}
    if hasattr(model, "decode_output_shape"):  # otherwise it would allocate all frames in full
        leading_axes = model.decode_output_shape(latent_band.shape)[:ROW_AXIS]
        options["output_buffer"] = latent_band.new_empty(*leading_axes, patch_size, patch_size)
    with (
        wrapped(model.get_submodule(spec.layer), send_frames),
        _computing_in_bands(rank, model, group_members, band_rows, chunk_bytes),
    ):
        result = as_video(model.decode(latent_band, **options))

    has_all_frames = result.shape[FRAME_AXIS] == frame_count
    if not has_all_frames or not _are_identical(result, torch.cat(corners, FRAME_AXIS)):
        raise SpecMismatch("its decoder changes the frames after its last layer")


def encode_band(
    rank: Rank,
    key: int,
    group_members: Members,
    band_rows: list[int],
    chunk_bytes: int,
    corner: Tensor,
    piece_frames: int,
) -> Any:
    """Encode a band of one sample, asking the host for its frames as they are needed."""
    model = rank.kept[key].patcher.model
    spec = band_spec(model, "encode")
    patch_size = spec.patch_size(model)
    frames_done = 0

    def as_layer_input(video: Tensor) -> Any:
        pixels = video if corner.ndim == VIDEO_NDIM else video[:, :, 0]
        return pixels if patch_size == 1 else source_module(model).patchify(pixels, patch_size)

    def receive_frames(start: int, stop: int) -> Tensor:
        pieces = []  # each is [1, frames, height, width, channels]
        for first in range(start, stop, piece_frames):
            span = slice(first, min(first + piece_frames, stop))
            pieces.append(rank.pause(span).to(rank.device))
        return torch.cat(pieces, 1).movedim(-1, 1)

    def swap_in_frames(
        forward: Callable[..., Tensor], corner_input: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        nonlocal frames_done
        start = frames_done
        frames_done += as_video(corner_input).shape[FRAME_AXIS]
        expected = as_layer_input(as_video(corner)[:, :, start:frames_done])
        if not _are_identical(corner_input, expected):
            raise SpecMismatch("its encoder changes the frames before its first layer")
        return forward(as_layer_input(receive_frames(start, frames_done)), *args, **kwargs)

    with (
        wrapped(model.get_submodule(spec.layer), swap_in_frames),
        _computing_in_bands(rank, model, group_members, band_rows, chunk_bytes),
    ):
        return model.encode(corner)


@contextmanager
def _computing_in_bands(
    rank: Rank, model: Any, group_members: Members, band_rows: list[int], chunk_bytes: int
) -> Iterator[None]:
    """Have a model's operations exchange what they need of the other ranks' bands.

    `chunk_bytes` replaces LTX's own limit, so that all ranks cut time at the same frames.
    """
    bands = RowBandMode(rank.group(group_members), band_rows)

    def attend(original: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Any:
        keys, values = bands.gather(torch.stack([k, v])).contiguous()
        # Of ComfyUI's attentions for VAEs, this one allows fewer queries than keys.
        return pytorch_attention(q.contiguous(), keys, values)

    with ExitStack() as stack:
        for module in model.modules():
            if "optimized_attention" in vars(module):
                stack.enter_context(wrapped(module, attend, "optimized_attention"))
        python_module = source_module(model)
        if hasattr(python_module, CHUNK_SIZE_FUNCTION):
            stack.enter_context(wrapped(python_module, lambda *_: chunk_bytes, CHUNK_SIZE_FUNCTION))
        with bands:
            yield


def _are_identical(left: Tensor, right: Tensor) -> bool:
    return left.shape == right.shape and torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)
