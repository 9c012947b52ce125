"""Has an upscale model ready in this process or on ranks, and runs batches of tiles there."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from spandrel import ImageModelDescriptor
from torch import Tensor

from .....core.parallel.upscale_tiles import TileRunner
from .....core.patches.rng import result_without_noise, with_rng
from .....core.workers.jobs import Job
from .....core.workers.rank import Rank
from ...compat import descriptor_with_model
from ...ranks.model_lifecycle import hand_over, loaded_on_ranks
from ...ranks.pool import POOL, poll
from .tiling import TILE_SIZE

Descriptor: TypeAlias = ImageModelDescriptor
"""What an UPSCALE_MODEL link carries."""
RunBatches = Callable[[Iterable[tuple[Tensor, bool]]], Iterator[Tensor]]
"""Takes batches, each with whether it is computed in half precision, and yields their results."""

_BYTES_PER_PIXEL = 3 * 4 * 384
"""ComfyUI's estimate of the memory for one input pixel, for each unit of the scale."""


def patcher_of(descriptor: Descriptor) -> ModelPatcher:
    """Return what loads the model. An older ComfyUI moves it by hand, and has none."""
    patcher = getattr(descriptor, "patcher", None)
    device = model_management.get_torch_device()
    return patcher or ModelPatcher(descriptor.model, device, torch.device("cpu"))


def load_here(descriptor: Descriptor) -> torch.device:
    """Put the model on ComfyUI's own device as the stock node does, and return that device."""
    patcher = patcher_of(descriptor)
    memory = _memory_for(descriptor, TILE_SIZE**2)
    if hasattr(descriptor, "patcher"):
        model_management.load_models_gpu([patcher], memory_required=memory)
    else:
        model_management.free_memory(memory + patcher.model_size(), patcher.load_device)
        descriptor.to(patcher.load_device)
    return torch.device(patcher.load_device)


@contextmanager
def in_this_process(descriptor: Descriptor) -> Iterator[RunBatches]:
    was_on = descriptor.device
    device = load_here(descriptor)

    def run_batches(batches: Iterable[tuple[Tensor, bool]]) -> Iterator[Tensor]:
        for batch, half in batches:
            poll()
            yield _upscale(descriptor, batch.to(device), half)

    try:
        yield run_batches
    finally:
        if not hasattr(descriptor, "patcher"):
            descriptor.to(was_on)


@contextmanager
def on_ranks(descriptor: Descriptor, devices: Sequence[str]) -> Iterator[RunBatches]:
    patcher = patcher_of(descriptor)
    hand_over(patcher, devices)
    workers = POOL.start(devices, poll)
    without_weights = descriptor_with_model(descriptor, None)
    memory = _memory_for(descriptor, TILE_SIZE**2)
    with loaded_on_ranks(patcher, workers, memory, together=False, whole=True) as key:

        def run_batches(batches: Iterable[tuple[Tensor, bool]]) -> Iterator[Tensor]:
            jobs: Iterator[Job] = (
                (with_rng, {}, _upscale_on_rank, key, without_weights, batch, batch.stride(), half)
                for batch, half in batches
            )
            answers = POOL.deal(workers, jobs, poll, model_management.intermediate_device())
            return map(result_without_noise, answers)

        yield run_batches


def _upscale_on_rank(
    rank: Rank,
    key: int,
    without_weights: Descriptor,
    batch: Tensor,
    strides: tuple[int, ...],
    half: bool,
) -> Tensor:
    """The batch gets its `strides` back, since they decide which kernels the model runs."""
    descriptor = descriptor_with_model(without_weights, rank.kept[key].patcher.model)
    as_on_the_host = batch.new_empty_strided(batch.shape, strides, device=rank.device).copy_(batch)
    return _upscale(descriptor, as_on_the_host, half)


def _upscale(descriptor: Descriptor, batch: Tensor, half: bool) -> Tensor:
    free_bytes = model_management.get_free_memory(batch.device)
    room_for_tiles = int(free_bytes // _memory_for(descriptor, batch.shape[-2:].numel()))
    return TileRunner(descriptor.model, descriptor, half).run(batch.float(), room_for_tiles)


def _memory_for(descriptor: Descriptor, pixels: int) -> int:
    return int(pixels * max(descriptor.scale, 1) * _BYTES_PER_PIXEL)
