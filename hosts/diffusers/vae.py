"""Runs a pipeline's VAE on ranks: exactly, in bands of rows, or by dealing out its own tiles."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor, nn

from ...core.base.errors import CannotSend
from ...core.base.shards import shares
from ...core.base.torch_private import CALL_IMPL
from ...core.comm.cards import move_tensors
from ...core.comm.layout import Layout
from ...core.comm.mesh import Members
from ...core.models.block_hooks import wrapped
from ...core.parallel.vae_bands import MIN_ROWS, ROW_AXIS, RowBandMode
from ...core.patches.rng import RngState, result_without_noise, results_with_noise, with_rng
from ...core.workers.rank import Rank
from ...core.workers.worker import members
from .arguments import Arguments
from .ranks import Ranks
from .stages import ParallelStage, Reporter, StageCall, StageOutcome

MODES = ("auto", "exact", "tiled")
_KNOWN_CLASSES = {
    f"AutoencoderKL{name}"
    for name in ("", "Flux2", "Wan", "QwenImage", "LTXVideo", "HunyuanVideo", "CogVideoX")
}
_SUBMODULE_OF = {"encode": "encoder", "decode": "decoder"}

# The channels of the dummy outputs with which the tiled code is rehearsed.
_DUMMY_LATENT_CHANNELS = 4  # an even number, for mean and variance
_DUMMY_PIXEL_CHANNELS = 12  # three colours, which a VAE may unpack from patches of 2 by 2


class _ChunkCall(NamedTuple):
    """A call of the encoder or decoder, for some frames of one tile."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Tile = list[_ChunkCall]
"""The calls for one tile, which continue each other in time through a cache."""


class ParallelVAE(ParallelStage):
    """A VAE whose `encode` and `decode` run on ranks, in tiles if its tiling is on."""

    stays_on_device = True  # it is small, and blends the tiles

    def __init__(self, model: nn.Module, ranks: Ranks, report: Reporter, mode: str) -> None:
        super().__init__(model, ranks, report)
        self._mode = mode
        self._method = ""
        """Whether the present call is `encode` or `decode`."""

    def install(self, stack: ExitStack) -> None:
        stack.callback(self.resident.take_back)
        for method in ("encode", "decode"):
            stack.enter_context(wrapped(self.model, partial(self._call_method, method), method))

    def _call_method(
        self, method: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._method = method
        with _tiling_for_mode(self.model, self._mode):
            return self.call(original, *args, **kwargs)

    def run_on_ranks(self, layout: Layout, call: StageCall) -> StageOutcome:
        class_name = type(self.model).__name__
        if class_name not in _KNOWN_CLASSES or not call.args:
            raise CannotSend(
                f"Blockstride has no record of {class_name}, or its input came by name"
            )
        try:
            if self.model.use_tiling:
                return self._run_in_tiles(layout, call)
            return self._run_in_bands(layout, call)
        finally:
            self.resident.rest()
            self.ranks.pool.rest()

    def _outcome(self, result: Any, pieces: str, devices: Sequence[str]) -> StageOutcome:
        figures = {"devices": list(devices), "call": self._method}
        return StageOutcome(result, f"{pieces} on {', '.join(devices)}", figures)

    def _run_in_bands(self, layout: Layout, call: StageCall) -> StageOutcome:
        source, *other_args = call.args
        height = source.shape[ROW_AXIS]
        latent_rows, band_count = self._plan_bands(height, len(layout.devices))
        devices = layout.devices[:band_count]
        workers = self.start_group(devices)
        band_rows = shares(latent_rows, band_count)
        self.resident.send(workers)

        bands = source.split([rows * height // latent_rows for rows in band_rows], ROW_AXIS)
        kwargs = call.kwargs | {"return_dict": False}
        rng = RngState(source.device)
        job = (_run_band, self.resident.key, self._method, members(workers), band_rows)
        job_start = (with_rng, rng.read(), *job)
        jobs = {
            worker: (*job_start, (band, *other_args), kwargs)
            for worker, band in zip(workers, bands, strict=True)
        }
        band_outputs = results_with_noise(self.ranks.pool.call(jobs, self.ranks.poll), rng)
        output = torch.cat(band_outputs, ROW_AXIS).to(source.device)
        result = self._as_return_value(output, call.kwargs.get("return_dict", True))
        return self._outcome(result, f"{band_count} exact bands", devices)

    def _plan_bands(self, height: int, device_count: int) -> tuple[int, int]:
        """Return the latent's rows and the number of bands, for an input of this height."""
        model = self.model
        compression = getattr(model, "spatial_compression_ratio", 0)
        if not compression:
            compression = 2 ** (len(model.config.block_out_channels) - 1)
        latent_rows, remainder = divmod(height, compression if self._method == "encode" else 1)

        band_count = min(device_count, latent_rows // MIN_ROWS)
        if "CogVideoX" in type(model).__name__:
            # It cuts its convolutions by their size, so all bands must be equally high.
            while band_count and latent_rows % band_count:
                band_count -= 1
        if band_count < 2 or remainder:
            raise CannotSend(
                f"its input is {height} high, which makes no two bands of whole latent rows"
            )
        return latent_rows, band_count

    def _as_return_value(self, output: Tensor, return_dict: bool) -> Any:
        """Wrap the joined bands as the VAE's own method wraps its output."""
        if self._method == "decode":
            return DecoderOutput(output) if return_dict else (output,)
        distribution = DiagonalGaussianDistribution(output)
        return AutoencoderKLOutput(distribution) if return_dict else (distribution,)

    def _run_in_tiles(self, layout: Layout, call: StageCall) -> StageOutcome:
        """Run the VAE's tiled code twice: to see which tiles it asks for, and to blend them."""
        submodule = _SUBMODULE_OF[self._method]
        tiles = self._rehearse(submodule, call)
        if len(tiles) < 2:
            raise CannotSend("it makes only one tile")
        devices = layout.devices[: len(tiles)]
        outputs = iter(self._compute_tiles(submodule, tiles, devices))

        def replay(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            return _with_dummy_cache(next(outputs).to(x.device), kwargs)

        with wrapped(getattr(self.model, submodule), replay, CALL_IMPL):
            return self._outcome(call.run_here(), f"{len(tiles)} tiles", devices)

    def _rehearse(self, submodule: str, call: StageCall) -> list[Tile]:
        """Return the tiles that a call hands to the encoder or decoder, without computing them."""
        tiles: list[Tile] = []
        if submodule == "encoder":
            quant_conv = getattr(self.model, "quant_conv", None)
            channels = getattr(quant_conv, "in_channels", _DUMMY_LATENT_CHANNELS)
        else:
            channels = _DUMMY_PIXEL_CHANNELS

        def record(original: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not tiles or not _continues(tiles[-1], kwargs):
                tiles.append([])
            tiles[-1].append(_ChunkCall((x, *args), kwargs))
            one_pixel = [1] * (x.ndim - 2)
            return _with_dummy_cache(x.new_zeros(len(x), channels, *one_pixel), kwargs)

        with wrapped(getattr(self.model, submodule), record, CALL_IMPL):
            call.run_here()
        return tiles

    def _compute_tiles(
        self, submodule: str, tiles: Sequence[Tile], devices: Sequence[str]
    ) -> list[Tensor]:
        """Deal the tiles to ranks in turn, and return all calls' outputs in order."""
        pool = self.ranks.pool
        workers = pool.start(devices, self.ranks.poll)
        pool.join(workers, [], self.ranks.poll)
        self.resident.send(workers)

        job = (_run_tiles, self.resident.key, submodule)
        jobs: dict[Any, tuple[object, ...]] = {
            worker: (with_rng, {}, *job, tiles[index :: len(workers)])
            for index, worker in enumerate(workers)
        }
        by_rank = [result_without_noise(answer) for answer in pool.call(jobs, self.ranks.poll)]
        outputs = []
        for tile_index in range(len(tiles)):
            position, rank_index = divmod(tile_index, len(workers))
            outputs.extend(by_rank[rank_index][position])
        return outputs


def _continues(tile: Tile, kwargs: Arguments) -> bool:
    """Return whether a call goes on with the cache of this tile's calls."""
    if kwargs.get("conv_cache"):
        return True
    feat_cache = kwargs.get("feat_cache")
    return feat_cache is not None and feat_cache is tile[0].kwargs["feat_cache"]


def _with_dummy_cache(output: Tensor, kwargs: Arguments) -> Any:
    """Add a cache to an output if the caller expects one. The tile's next call brings it back."""
    return (output, True) if "conv_cache" in kwargs else output


@contextmanager
def _tiling_for_mode(model: Any, mode: str) -> Iterator[None]:
    """Switch a VAE's tiling on or off for one call, unless the mode is `auto`."""
    previous = getattr(model, "use_tiling", None)
    if previous is not None and mode != "auto":
        model.use_tiling = mode == "tiled"
    try:
        yield
    finally:
        if previous is not None:
            model.use_tiling = previous


def _run_band(
    rank: Rank,
    key: Hashable,
    method: str,
    group_members: Members,
    band_rows: Sequence[int],
    args: Sequence[Any],
    kwargs: Arguments,
) -> Any:
    """Encode or decode a rank's band. A decoder that draws noise draws the whole picture's."""
    with RowBandMode(rank.group(group_members), band_rows, attends=True):
        run = getattr(rank.kept[key].model, method)
        (result,) = run(*move_tensors(args, rank.device), **kwargs)
    return getattr(result, "parameters", result)  # an encoder returns a distribution


def _run_tiles(
    rank: Rank, key: Hashable, submodule: str, tiles: Sequence[Tile]
) -> list[list[Tensor]]:
    """Return the output of each call of each of a rank's tiles."""
    module = getattr(rank.kept[key].model, submodule)
    return [_run_tile(module, tile, rank.device) for tile in tiles]


def _run_tile(module: nn.Module, tile: Tile, device: torch.device) -> list[Tensor]:
    outputs = []
    conv_cache = None
    for call in tile:
        if "conv_cache" in call.kwargs:
            kwargs = call.kwargs | {"conv_cache": conv_cache}
            output, conv_cache = module(*move_tensors(call.args, device), **kwargs)
        else:
            output = module(*move_tensors(call.args, device), **call.kwargs)
        outputs.append(output.cpu())
    # The job's arguments would keep this tile's cache on the device while the next tiles run.
    tile[0].kwargs.get("feat_cache", []).clear()
    return outputs
