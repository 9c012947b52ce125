"""Deals the tiles of ComfyUI's own tiled encode or decode to ranks.

Its code runs twice. A rehearsal, which computes nothing, shows which tiles it will ask for. Then
the ranks work ahead while it blends their results.
"""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from comfy.sd import VAE
from comfy.utils import ProgressBar
from torch import Tensor

from .....core.base.errors import CannotSend
from .....core.patches.rng import result_without_noise, with_rng
from .....core.workers.jobs import Job
from .....core.workers.rank import Rank
from .....core.workers.worker import Worker
from ...compat import MINIMAX_TILE_METHODS
from ...models.spec_lookup import name_of
from ...ranks.model_lifecycle import hand_over, loaded_on_ranks
from ...ranks.pool import POOL, poll
from .proxy import prepare_input, vae_proxy

VAECall = Callable[[VAE], Tensor]
"""Encodes or decodes the caller's input with the given VAE."""


class TiledResult(NamedTuple):
    """The blended output of a tiled call, and how it was made."""

    output: Tensor
    devices: Sequence[str]
    tile_count: int


def tiles_itself(vae: VAE) -> bool:
    """Return whether this is MiniMax H3's VAE, whose model always works in tiles of its own."""
    model = vae.first_stage_model
    if name_of(model) != "minimax.vae.MiniMaxH3VideoVAE":
        return False
    return all(hasattr(model, method) for method in MINIMAX_TILE_METHODS.values())


class TiledCall:
    """One call of `encode` or `decode`, which `run_tiled` makes on `source` in tiles."""

    def __init__(self, vae: VAE, method: str, source: Tensor, run_tiled: VAECall) -> None:
        self._vae = vae
        self._method = method
        self._source = source
        self._run_tiled = run_tiled
        self._tiles_itself = tiles_itself(vae)
        self._tile_method = MINIMAX_TILE_METHODS[method] if self._tiles_itself else method
        """The method of the inner model that computes one tile."""
        # MiniMax H3 blends frames inside its model, and on the GPU, as it does without ranks.
        self._blends_in_model = self._tiles_itself and method == "decode"
        self._model_device = vae.device if self._blends_in_model else source.device

    def run(self, devices: Sequence[str]) -> TiledResult:
        """Compute the tiles on as many of these devices as there are tiles, and blend them here."""
        vae = self._vae
        if getattr(vae, "handles_tiling", False) and not self._tiles_itself:
            model_name = type(vae.first_stage_model).__name__
            raise CannotSend(f"its {model_name} makes tiles in a way of its own")
        hand_over(vae.patcher, devices)
        tiles = self._rehearse()
        if len(tiles) < 2:
            raise CannotSend("it makes only one tile")

        devices = devices[: len(tiles)]
        workers = POOL.start(devices, poll)
        memory = self._estimate_memory(tiles)
        progress_bar = ProgressBar(len(tiles))
        with ExitStack() as stack:
            results = self._compute_tiles(stack, tiles, workers, memory, progress_bar)
            output = self._run_on_proxy(lambda tile: next(results), vae.output_device)
            return TiledResult(output, devices, len(tiles))

    def _rehearse(self) -> list[Tensor]:
        """Return the tiles that the tiled code asks for, in order, without computing any."""
        tiles: list[Tensor] = []

        def record(tile: Tensor) -> Tensor:
            tiles.append(tile)
            if self._tiles_itself:
                return _empty_minimax_result(self._vae, self._method, tile)
            return torch.empty([1] * tile.ndim, device="meta")

        self._run_on_proxy(record, torch.device("meta"))
        return tiles

    def _run_on_proxy(
        self, compute_tile: Callable[[Tensor], Tensor], output_device: torch.device
    ) -> Tensor:
        """Run the tiled code, with `compute_tile` in place of the model's work on each tile."""
        if self._tiles_itself:
            model = copy.copy(self._vae.first_stage_model)
            raw_input = None
        else:
            model = SimpleNamespace()
            raw_input = self._source
        vars(model)[self._tile_method] = compute_tile

        output_shape = getattr(model, "decode_output_shape", None)
        if output_shape and output_device.type == "meta":
            # The model writes into a buffer of this shape, which in a rehearsal has no samples.
            vars(model)["decode_output_shape"] = lambda shape: (0, *output_shape(shape)[1:])
        with vae_proxy(self._vae, model, self._model_device, raw_input) as proxy:
            proxy.output_device = output_device
            return self._run_tiled(proxy)

    def _estimate_memory(self, tiles: Sequence[Tensor]) -> Any:
        """Return the bytes to leave free on each device, by ComfyUI's estimate."""
        shapes = {tile.shape for tile in tiles}
        if self._blends_in_model:
            shapes.add(self._source.shape)
        estimate = getattr(self._vae, f"memory_used_{self._method}")
        return max(estimate(shape, self._vae.vae_dtype) for shape in shapes)

    def _compute_tiles(
        self,
        stack: ExitStack,
        tiles: Sequence[Tensor],
        workers: Sequence[Worker],
        memory: float,
        progress_bar: ProgressBar,
    ) -> Iterator[Tensor]:
        """Yield each tile's result in order. The VAE stays on the ranks until `stack` closes.

        As a generator, this loads the weights only after ComfyUI has freed memory for the proxy.
        """
        vae = self._vae
        key = stack.enter_context(
            loaded_on_ranks(
                vae.patcher, workers, memory, False, vae.vae_dtype, whole=vae.disable_offload
            )
        )
        jobs = (self._job_for(key, tile) for tile in tiles)
        result_device = self._model_device if self._tiles_itself else vae.output_device
        for answer in POOL.deal(workers, jobs, poll, result_device):
            result = result_without_noise(answer)
            progress_bar.update(1)
            yield result.to(result_device) if self._tiles_itself else result

    def _job_for(self, key: int, tile: Tensor) -> Job:
        if not self._tiles_itself:
            tile = prepare_input(self._vae, self._method, tile)
        return (with_rng, {}, _compute_tile, key, self._tile_method, tile)


def _empty_minimax_result(vae: VAE, method: str, tile: Tensor) -> Tensor:
    """Return a tensor in the shape of MiniMax H3's result for a tile, but with no samples."""
    frames, height, width = tile.shape[2:]
    time_ratio = vae.first_stage_model.vae_ratio_t
    space_ratio = vae.first_stage_model.vae_ratio
    if method == "decode":
        channels = vae.output_channels
        size = (frames * time_ratio, height * space_ratio, width * space_ratio)
    else:
        channels = 2 * vae.latent_channels  # for mean and variance
        size = (math.ceil(frames / time_ratio), height // space_ratio, width // space_ratio)
    return torch.empty(0, channels, *size, device="cpu")


def _compute_tile(rank: Rank, key: int, method: str, tile: Tensor) -> Any:
    """Encode or decode one tile on a rank."""
    compute = getattr(rank.kept[key].patcher.model, method)
    return compute(tile.to(rank.device))
