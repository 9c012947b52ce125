"""Encodes and decodes in bands of rows, one for each rank, with the untiled result.

A rank holds the frames a few at a time. The model is given, or gets back, only their top left pixel, while the frames
themselves pass between the host and the layer that uses or makes them. That pixel also proves that the model does
nothing else to them.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from comfy.sd import VAE
from comfy.utils import ProgressBar
from torch import Tensor

from .....core.base.errors import CannotSend, SpecMismatch
from .....core.base.shards import shares
from .....core.comm.layout import Layout
from .....core.comm.mesh import Members
from .....core.models.block_hooks import wrapped
from .....core.parallel.vae_bands import MIN_ROWS, ROW_AXIS, Bands
from .....core.patches.rng import RngState, result_without_noise, results_with_noise, with_rng
from .....core.workers.rank import Rank
from .....core.workers.worker import Worker, members
from ...models.spec_lookup import name_of
from ...ranks import machine
from ...ranks.pool import POOL, poll
from ...ranks.send_model import hand_over, residing
from .front import front, prepared

PIECE_BYTES = 16 * 2**20
"""Of all bands together, unless one frame is larger."""
_CHUNK = "get_max_chunk_size"  # LTX's bytes to work on at once


@dataclass(frozen=True)
class Kind:
    layer: str
    """The module that first gets the frames, or last makes them, a few at a time."""
    patch: Callable[[Any], int] = lambda model: 1
    """The side of the squares of pixels that are channels there."""
    frames: int = 0
    """If more frames than these need no more memory."""


_LTX = "lightricks.vae.causal_video_autoencoder"
KINDS = {
    "modules.diffusionmodules.model.Encoder": Kind("encoder"),
    "modules.diffusionmodules.model.Decoder": Kind("decoder.conv_out"),
    "hunyuan_video.vae_refiner.Encoder": Kind("encoder"),
    "hunyuan_video.vae_refiner.Decoder": Kind("decoder.conv_out"),
    "wan.vae.Encoder3d": Kind("encoder"),
    "wan.vae.Decoder3d": Kind("decoder.head.2"),
    "wan.vae2_2.Encoder3d": Kind("encoder", lambda model: 2),
    "wan.vae2_2.Decoder3d": Kind("decoder.head.2", lambda model: 2),
    f"{_LTX}.Encoder": Kind("encoder.conv_in", lambda model: int(model.encoder.patch_size), 33),
    f"{_LTX}.Decoder": Kind("decoder.conv_out", lambda model: int(model.decoder.patch_size), 5),
}


class TooLarge(Exception):
    """By ComfyUI's estimate, a band would not fit its device."""


def kind_of(model: Any, method: str) -> Kind | None:
    half = getattr(model, f"{method}r", None)
    known = type(model).__module__.startswith("comfy.") and getattr(half, "refiner_vae", True)
    if name_of(half).startswith(_LTX) and not hasattr(_home(model), _CHUNK):
        return None
    return KINDS.get(name_of(half)) if known else None


def _home(model: Any) -> Any:
    return sys.modules[type(model.encoder).__module__]


class InBands:
    """One call of `encode` or `decode`. It may raise `TooLarge`."""

    def __init__(self, vae: VAE, layout: Layout) -> None:
        self._vae = vae
        self._layout = layout
        self.devices = layout.devices
        self._counts: list[int] = []
        self._workers: list[Worker] = []

    def decode(self, latent: Tensor) -> Tensor:
        vae, images, done = self._vae, None, 0
        frames = vae.upscale_ratio[0](latent.shape[2]) if latent.ndim == 5 else 1
        bar = ProgressBar(len(latent) * frames)

        def paste(pieces: list[Tensor]) -> None:
            nonlocal images, done
            (_, channels, count, _, width), heights = (
                pieces[0].shape,
                [piece.shape[ROW_AXIS] for piece in pieces],
            )
            if images is None:
                shape = len(latent), channels, frames, sum(heights), width
                images = torch.empty(shape, device=vae.output_device, dtype=vae.vae_output_dtype())
            place = images[done // frames, None, :, done % frames : done % frames + count]
            for band, piece in zip(place.split(heights, ROW_AXIS), pieces, strict=True):
                band.copy_(piece)
            vae.process_output(place)  # in place
            bar.update_absolute(done := done + count)

        with self._ready("decode", latent.shape, latent.shape[ROW_AXIS]) as key:
            for sample in prepared(vae, "decode", latent).split(1):
                bands, rows = sample.split(self._counts, ROW_AXIS), sum(self._counts)
                chunks = [max(self._chunk() // rows, 1) * count for count in self._counts]
                rest = [(chunk, band, frames) for chunk, band in zip(chunks, bands, strict=True)]
                self._converse(_decode, key, rest, len(latent), take=paste)
        assert images is not None
        return (images if latent.ndim == 5 else images[:, :, 0]).movedim(1, -1)

    def encode(self, pixels: Tensor) -> Tensor:
        vae, ratio = self._vae, self._vae.spacial_compression_encode()

        def encode_all(batch: Tensor) -> Tensor:
            bar = ProgressBar(batch[:, 0, ..., 0, 0].numel())
            with self._ready("encode", batch.shape, batch.shape[ROW_AXIS] // ratio) as key:
                return torch.cat(
                    [encode_one(key, sample, len(batch), bar) for sample in batch.split(1)]
                )

        def encode_one(key: int, sample: Tensor, samples: int, bar: ProgressBar) -> Tensor:
            def frames(spans: list[slice]) -> Any:
                piece = _video(sample)[:, :, spans[0]]
                bar.update(piece.shape[2])
                bands = prepared(vae, "encode", piece).split(
                    [count * ratio for count in self._counts], ROW_AXIS
                )
                return [
                    band.movedim(1, -1) for band in bands
                ]  # channels stay last in memory, as without ranks

            patch = _kind(vae.first_stage_model, "encode").patch(vae.first_stage_model)
            corner, area = (
                prepared(vae, "encode", sample[..., :patch, :patch]).cpu(),
                sample.shape[-2:].numel(),
            )
            chunk, step = max(self._chunk() * patch**2 // area, 1), _frames_in_a_piece(sample, area)
            rest = [(chunk, corner, step)] * len(self._workers)
            return torch.cat(self._converse(_encode, key, rest, samples, answer=frames), ROW_AXIS)

        with front(vae, SimpleNamespace(encode=encode_all), pixels.device, pixels) as one:
            one.memory_used_encode = lambda *_: 0  # so the batch comes whole
            latent: Tensor = one.encode(pixels)
            return latent

    def _ready(self, method: str, shape: Sequence[int], rows: int) -> AbstractContextManager[int]:
        vae, most = self._vae, _kind(self._vae.first_stage_model, method).frames
        self.devices = devices = self._layout.devices[: rows // MIN_ROWS]
        if len(devices) < 2:
            raise CannotSend(f"the latent is {rows} high, and each band needs {MIN_ROWS} rows")
        counts = shares(rows, self._layout.speeds[: len(devices)] or len(devices))
        self._counts = list(counts if min(counts) >= MIN_ROWS else shares(rows, len(devices)))
        shape = 1, shape[1], min(shape[2], most or shape[2]), *shape[3:]
        memory = (
            getattr(vae, f"memory_used_{method}")(shape, vae.vae_dtype) * max(self._counts) / rows
        )
        if memory + vae.patcher.model_size() > min(machine.rooms(devices)):
            raise TooLarge(f"A band would need {memory / 2**30:.1f} GB")
        hand_over(vae.patcher, devices)
        self._workers = POOL.start(devices, poll)
        return residing(
            vae.patcher, self._workers, memory, True, vae.vae_dtype, whole=vae.disable_offload
        )

    def _chunk(self) -> int:
        return int(
            getattr(_home(self._vae.first_stage_model), _CHUNK, lambda device: 0)(self._vae.device)
        )

    def _converse(
        self, job: Any, key: int, rest: Sequence[Any], samples: int, **listeners: Any
    ) -> list[Any]:
        """Run a job for one of so many samples. A plain run would draw the noise of a whole batch at once."""
        rng = RngState(self._vae.device)
        common = with_rng, rng.read(), job, key, members(self._workers), self._counts
        jobs = {worker: (*common, *own) for worker, own in zip(self._workers, rest, strict=True)}
        answers = POOL.converse(jobs, poll, self._vae.output_device, **listeners)
        return (
            results_with_noise(answers, rng)
            if samples == 1
            else list(map(result_without_noise, answers))
        )


def _kind(model: Any, method: str) -> Kind:
    return KINDS[name_of(getattr(model, f"{method}r"))]


def _video(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim == 5 else tensor[:, :, None]


def _frames_in_a_piece(like: Tensor, area: int) -> int:
    return max(PIECE_BYTES // (like.shape[1] * area * like.element_size()), 1)


@contextmanager
def _banded(
    rank: Rank, model: Any, model_group: Members, counts: list[int], chunk: int
) -> Iterator[None]:
    """`chunk` is such that all ranks cut time at the same frames."""
    bands = Bands(rank.group(model_group), counts)

    def attend(_: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Any:
        keys, values = bands.gather(torch.stack([k, v])).contiguous()
        return pytorch_attention(
            q.contiguous(), keys, values
        )  # the kind that allows fewer queries than keys

    with ExitStack() as stack:
        for module in (
            module for module in model.modules() if "optimized_attention" in vars(module)
        ):
            stack.enter_context(wrapped(module, attend, "optimized_attention"))
        if hasattr(_home(model), _CHUNK):
            stack.enter_context(wrapped(_home(model), lambda *_: chunk, _CHUNK))
        with bands:
            yield


def _decode(
    rank: Rank,
    key: int,
    model_group: Members,
    counts: list[int],
    chunk: int,
    band: Tensor,
    frames: int,
) -> None:
    """A rank's job."""
    model, corners = rank.kept[key].patcher.model, list[Tensor]()
    kind, patch = _kind(model, "decode"), _kind(model, "decode").patch(model)

    def hand_on(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not (made := forward(*args, **kwargs)).numel():
            return made
        pixels = _video(made if patch == 1 else _home(model).unpatchify(made, patch))
        corners.append(pixels[..., :patch, :patch].clone())
        area = pixels.shape[-2:].numel() // counts[model_group.index(rank.member)] * sum(counts)
        if sum(corner.shape[2] for corner in corners) > frames:
            raise SpecMismatch("its decoder makes more frames than ComfyUI expects")
        for piece in pixels.split(_frames_in_a_piece(pixels, area), 2):
            rank.pause(piece)
        return made[..., :1, :1].clone()

    band, options = band.to(rank.device), {}
    if hasattr(model, "decode_output_shape"):
        options["output_buffer"] = band.new_empty(
            *model.decode_output_shape(band.shape)[:ROW_AXIS], patch, patch
        )
    with (
        wrapped(model.get_submodule(kind.layer), hand_on),
        _banded(rank, model, model_group, counts, chunk),
    ):
        result = _video(model.decode(band, **options))
    if result.shape[2] != frames or not _same(result, torch.cat(corners, 2)):
        raise SpecMismatch("its decoder changes the frames after its last layer")


def _encode(
    rank: Rank,
    key: int,
    model_group: Members,
    counts: list[int],
    chunk: int,
    corner: Tensor,
    step: int,
) -> Any:
    """A rank's job."""
    model, done = rank.kept[key].patcher.model, 0
    kind, patch = _kind(model, "encode"), _kind(model, "encode").patch(model)

    def patched(pixels: Tensor) -> Any:
        pixels = pixels if corner.ndim == 5 else pixels[:, :, 0]
        return pixels if patch == 1 else _home(model).patchify(pixels, patch)

    def fetch(forward: Callable[..., Tensor], given: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal done
        start, done = done, done + _video(given).shape[2]
        if not _same(given, patched(_video(corner)[:, :, start:done])):
            raise SpecMismatch("its encoder changes the frames before its first layer")
        pieces = (
            rank.pause(slice(at, min(at + step, done))).to(rank.device)
            for at in range(start, done, step)
        )
        return forward(patched(torch.cat(list(pieces), 1).movedim(-1, 1)), *args, **kwargs)

    with (
        wrapped(model.get_submodule(kind.layer), fetch),
        _banded(rank, model, model_group, counts, chunk),
    ):
        return model.encode(corner)


def _same(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
