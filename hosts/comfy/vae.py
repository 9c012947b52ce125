"""Decodes a latent in bands of rows, one for each rank."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from comfy import model_management
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
from comfy.ldm.modules.diffusionmodules.model import Decoder, pytorch_attention
from comfy.ldm.wan.vae import WanVAE
from comfy.sd import VAE
from torch import Tensor, nn

from ...core.blocks.seam import wrapped
from ...core.parallel.bands import MIN_ROWS, ROW_AXIS, Bands
from ...core.parallel.group import transport
from ...core.parallel.layout import ParallelConfig
from ...core.parallel.rows import shares
from ...core.workers.pool import RankError, members
from ...core.workers.rank import Members, Rank
from ...core.workers.wire import CannotSend
from .ranks import POOL, gpus, poll
from .report import Reporter
from .resident import Resident, finish, hand_over, load

MODES = ("auto", "exact")


def decode(vae: VAE, latent: Tensor, mode: str, config: ParallelConfig, reporter: Reporter) -> Any:
    """What `vae.decode(latent)` returns."""
    start, (layout, notices) = time.perf_counter(), config.fit(gpus())
    devices, images = layout.devices[: latent.shape[ROW_AXIS] // MIN_ROWS], None
    if len(devices) < len(layout.devices) > 1:
        notices.append(f"The latent is {latent.shape[ROW_AXIS]} high, and each band needs {MIN_ROWS} rows.")
    if len(devices) > 1:
        try:
            images = _in_bands(vae, latent, devices)
        except CannotSend as error:
            notices.append(f"The VAE ran in ComfyUI's own process, because {error}.")
        except RankError as error:
            if mode == "exact" or error.kind != "OutOfMemoryError":
                raise
            notices.append("A rank ran out of memory, so ComfyUI's own decode took over, which may use tiles.")
    line = f"{len(devices)} exact bands on {', '.join(devices)} over {transport(devices)}"
    if images is None:
        line, devices, images = "one process", (), vae.decode(latent)
    reporter.say(line, notices, {"devices": list(devices)}, time.perf_counter() - start)
    return images


def _splits_by_rows(vae: VAE) -> bool:
    model = vae.first_stage_model
    if type(model) in (AutoencodingEngine, AutoencoderKL):
        return type(model.decoder) is Decoder and isinstance(model.decoder.conv_in, nn.Conv2d)
    return type(model) is WanVAE


def _in_bands(vae: VAE, latent: Tensor, devices: Sequence[str]) -> Tensor:
    if type(vae) is not VAE or "decode" in vars(vae) or not _splits_by_rows(vae):
        raise CannotSend(f"Blockstride can't split this kind ({type(vae.first_stage_model).__name__})")
    hand_over(vae.patcher, devices)
    if vae.latent_dim == 2 and latent.ndim == 5:
        latent = latent[:, :, 0]
    counts = list(shares(latent.shape[ROW_AXIS], len(devices)))
    memory = vae.memory_used_decode(latent.shape, vae.vae_dtype) * counts[0] / sum(counts)
    workers, resident = POOL.start(devices), Resident.of(vae.patcher)
    try:
        POOL.join(workers, [workers], poll)
        resident.send(vae.patcher, workers, vae.vae_dtype, "vae")
        model_management.load_models_gpu(resident.proxies(vae.patcher, workers), memory_required=memory)
        at_once = max(1, int(load([resident], workers, memory, memory) / memory))
        images, group = None, members(workers)
        for at in range(0, len(latent), at_once):
            bands = latent[at : at + at_once].to(vae.vae_dtype).split(counts, ROW_AXIS)
            jobs = {
                w: (_decode_band, resident.key, band, counts, group) for w, band in zip(workers, bands, strict=True)
            }
            parts = POOL.call(jobs, poll, vae.output_device)
            heights = [part.shape[ROW_AXIS] for part in parts]
            if images is None:
                shape = len(latent), *parts[0].shape[1:ROW_AXIS], sum(heights), parts[0].shape[-1]
                images = torch.empty(shape, device=vae.output_device, dtype=vae.vae_output_dtype())
            for target, part in zip(images[at : at + at_once].split(heights, ROW_AXIS), parts, strict=True):
                target.copy_(part)
    finally:
        finish(workers)
    assert images is not None
    vae.process_output(images)  # in place
    return images.movedim(1, -1)


def _decode_band(rank: Rank, key: int, band: Tensor, counts: list[int], group: Members) -> Any:
    """A rank's job."""
    model, bands = rank.kept[key].patcher.model, Bands(rank.group(group), counts)

    def attend(_: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Any:
        keys, values = bands.gather(torch.stack([k, v])).contiguous()
        return pytorch_attention(q.contiguous(), keys, values)  # the kind that allows fewer queries than keys

    with ExitStack() as stack:
        for module in model.decoder.modules():
            if "optimized_attention" in vars(module):
                stack.enter_context(wrapped(module, attend, "optimized_attention"))
        with bands:
            return model.decode(band.to(rank.device))
