"""Encodes and decodes in bands of rows, one for each rank, with the untiled result.

This is the host's side, which feeds the ranks their frames or collects them, a few at a time.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
from comfy.sd import VAE
from comfy.utils import ProgressBar
from torch import Tensor

from .....core.base.errors import CannotSend
from .....core.base.shards import shares
from .....core.comm.layout import Layout
from .....core.parallel.vae_bands import MIN_ROWS, ROW_AXIS
from .....core.patches.rng import RngState, result_without_noise, results_with_noise, with_rng
from .....core.workers.worker import Worker, members
from ...ranks import machine
from ...ranks.model_lifecycle import hand_over, loaded_on_ranks
from ...ranks.pool import POOL, poll
from .band_jobs import decode_band, encode_band
from .band_specs import (
    CHUNK_SIZE_FUNCTION,
    FRAME_AXIS,
    VIDEO_NDIM,
    as_video,
    band_spec,
    frames_per_piece,
    source_module,
)
from .proxy import prepare_input, vae_proxy


class BandTooLarge(Exception):
    """By ComfyUI's estimate, a band would not fit its device."""


def decoded_frames(vae: VAE, latent: Tensor) -> int:
    """Return how many frames each sample of a latent decodes to."""
    if latent.ndim != VIDEO_NDIM:
        return 1
    upscale_frames = vae.upscale_ratio[0]
    frame_count: int = upscale_frames(latent.shape[FRAME_AXIS])
    return frame_count


class _FrameCollector:
    """Puts the ranks' decoded pieces together, sample after sample and in the order of time."""

    def __init__(self, vae: VAE, batch_size: int, frame_count: int) -> None:
        self.video: Tensor | None = None
        """The result as `[batch, channels, frames, height, width]`, once a piece has come."""
        self._vae = vae
        self._batch_size = batch_size
        self._frame_count = frame_count
        self._frames_done = 0
        self._progress_bar = ProgressBar(batch_size * frame_count)

    def add(self, pieces: list[Tensor]) -> None:
        """Take each rank's band `[1, channels, frames, rows, width]` of the next few frames."""
        vae = self._vae
        _, channels, piece_frames, _, width = pieces[0].shape
        heights = [piece.shape[ROW_AXIS] for piece in pieces]
        if self.video is None:
            shape = (self._batch_size, channels, self._frame_count, sum(heights), width)
            self.video = torch.empty(shape, device=vae.output_device, dtype=vae.vae_output_dtype())

        sample, start = divmod(self._frames_done, self._frame_count)
        destination = self.video[sample, None, :, start : start + piece_frames]
        for band, piece in zip(destination.split(heights, ROW_AXIS), pieces, strict=True):
            band.copy_(piece)
        vae.process_output(destination)  # it works in place
        self._frames_done += piece_frames
        self._progress_bar.update_absolute(self._frames_done)


class BandedCall:
    """One call of `encode` or `decode`. Either may raise `BandTooLarge` or `CannotSend`."""

    def __init__(self, vae: VAE, layout: Layout) -> None:
        self.devices = layout.devices
        """The devices that take part, which are fewer than the layout's for a low picture."""
        self._vae = vae
        self._layout = layout
        self._band_rows: list[int] = []
        """The latent's rows in each rank's band."""
        self._workers: list[Worker] = []

    def decode(self, latent: Tensor) -> Tensor:
        """Return the pixels as `[batch, (frames,) height, width, channels]`."""
        frame_count = decoded_frames(self._vae, latent)
        collector = _FrameCollector(self._vae, len(latent), frame_count)
        latent_rows = latent.shape[ROW_AXIS]
        with self._loaded_on_ranks("decode", latent.shape, latent_rows) as key:
            for sample in prepare_input(self._vae, "decode", latent).split(1):
                bands = sample.split(self._band_rows, ROW_AXIS)
                chunk_bytes_per_row = max(self._chunk_bytes() // latent_rows, 1)
                rank_args = [
                    (chunk_bytes_per_row * rows, band, frame_count)
                    for rows, band in zip(self._band_rows, bands, strict=True)
                ]
                self._run_jobs(decode_band, key, rank_args, len(latent), take=collector.add)

        assert collector.video is not None
        pixels = collector.video if latent.ndim == VIDEO_NDIM else collector.video[:, :, 0]
        return pixels.movedim(1, -1)

    def encode(self, pixels: Tensor) -> Tensor:
        """Return the latent. ComfyUI's own code crops the pixels and arranges their axes."""
        model = SimpleNamespace(encode=self._encode_batch)
        with vae_proxy(self._vae, model, pixels.device, pixels) as proxy:
            proxy.memory_used_encode = lambda *_: 0  # so the batch comes whole
            latent: Tensor = proxy.encode(pixels)
            return latent

    def _encode_batch(self, batch: Tensor) -> Tensor:
        """Encode raw pixels `[batch, channels, (frames,) height, width]`, a sample at a time."""
        total_frames = len(batch) * as_video(batch).shape[FRAME_AXIS]
        progress_bar = ProgressBar(total_frames)
        latent_rows = batch.shape[ROW_AXIS] // self._vae.spacial_compression_encode()
        with self._loaded_on_ranks("encode", batch.shape, latent_rows) as key:
            latents = [
                self._encode_sample(key, sample, len(batch), progress_bar)
                for sample in batch.split(1)
            ]
            return torch.cat(latents)

    def _encode_sample(
        self, key: int, sample: Tensor, batch_size: int, progress_bar: ProgressBar
    ) -> Tensor:
        vae = self._vae
        band_heights = [rows * vae.spacial_compression_encode() for rows in self._band_rows]

        def next_bands(spans: list[slice]) -> list[Tensor]:
            """Return each rank's band of the frames that all of them ask for."""
            piece = as_video(sample)[:, :, spans[0]]
            progress_bar.update(piece.shape[FRAME_AXIS])
            bands = prepare_input(vae, "encode", piece).split(band_heights, ROW_AXIS)
            # The channels stay last in memory, as they do without ranks.
            return [band.movedim(1, -1) for band in bands]

        patch_size = band_spec(vae.first_stage_model, "encode").patch_size(vae.first_stage_model)
        corner = prepare_input(vae, "encode", sample[..., :patch_size, :patch_size]).cpu()
        frame_area = sample.shape[-2:].numel()
        # The model sees only the corner, so its limit shrinks by as much as its input.
        chunk_bytes = max(self._chunk_bytes() * patch_size**2 // frame_area, 1)
        piece_frames = frames_per_piece(sample, frame_area)
        rank_args = [(chunk_bytes, corner, piece_frames)] * len(self._workers)
        latent_bands = self._run_jobs(encode_band, key, rank_args, batch_size, answer=next_bands)
        return torch.cat(latent_bands, ROW_AXIS)

    def _loaded_on_ranks(
        self, method: str, shape: Sequence[int], latent_rows: int
    ) -> AbstractContextManager[int]:
        """Choose the bands, and return a context that holds the VAE on ranks and gives its key."""
        vae = self._vae
        self._choose_bands(latent_rows)
        memory = self._estimate_memory(method, shape) * max(self._band_rows) / latent_rows
        if memory + vae.patcher.model_size() > min(machine.usable_memory(self.devices)):
            raise BandTooLarge(f"A band would need {memory / 2**30:.1f} GB")
        hand_over(vae.patcher, self.devices)
        self._workers = POOL.start(self.devices, poll)
        return loaded_on_ranks(
            vae.patcher, self._workers, memory, True, vae.vae_dtype, whole=vae.disable_offload
        )

    def _choose_bands(self, latent_rows: int) -> None:
        """Share the rows by the devices' speeds, or evenly if that would make a band too low."""
        self.devices = self._layout.devices[: latent_rows // MIN_ROWS]
        band_count = len(self.devices)
        if band_count < 2:
            raise CannotSend(
                f"the latent is {latent_rows} high, and each band needs {MIN_ROWS} rows"
            )
        band_rows = shares(latent_rows, self._layout.speeds[:band_count] or band_count)
        if min(band_rows) < MIN_ROWS:
            band_rows = shares(latent_rows, band_count)
        self._band_rows = list(band_rows)

    def _estimate_memory(self, method: str, shape: Sequence[int]) -> Any:
        """Return ComfyUI's estimate of the bytes that one whole sample of this input needs."""
        vae = self._vae
        sample_shape = [1, *shape[1:]]
        max_frames = band_spec(vae.first_stage_model, method).max_frames_at_once
        if max_frames:
            sample_shape[FRAME_AXIS] = min(shape[FRAME_AXIS], max_frames)
        return getattr(vae, f"memory_used_{method}")(tuple(sample_shape), vae.vae_dtype)

    def _chunk_bytes(self) -> int:
        """Return the bytes that LTX's VAE works on at once in this process, or 0 for others."""
        chunk_size = getattr(source_module(self._vae.first_stage_model), CHUNK_SIZE_FUNCTION, None)
        return int(chunk_size(self._vae.device)) if chunk_size else 0

    def _run_jobs(
        self,
        job: Callable[..., Any],
        key: int,
        rank_args: Sequence[tuple[Any, ...]],
        batch_size: int,
        **pause_handlers: Any,
    ) -> list[Any]:
        """Run a job for one sample on each rank, and return their results.

        Only a batch of one may draw noise, since a plain run draws a whole batch's at once.
        """
        rng = RngState(self._vae.device)
        job_start = (with_rng, rng.read(), job, key, members(self._workers), self._band_rows)
        jobs = {
            worker: (*job_start, *args)
            for worker, args in zip(self._workers, rank_args, strict=True)
        }
        answers = POOL.call_with_pauses(jobs, poll, self._vae.output_device, **pause_handlers)
        if batch_size == 1:
            return results_with_noise(answers, rng)
        return [result_without_noise(answer) for answer in answers]
