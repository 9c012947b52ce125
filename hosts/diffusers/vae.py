"""A pipeline's VAE on ranks: exactly, in bands of rows, or by dealing out the tiles of its own tiled code."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DecoderOutput, DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from torch import Tensor

from ...core.base.errors import CannotSend
from ...core.base.shards import shares
from ...core.comm.cards import moved
from ...core.comm.layout import Layout
from ...core.comm.mesh import Members
from ...core.models.block_hooks import wrapped
from ...core.parallel.vae_bands import MIN_ROWS, ROW_AXIS, Bands
from ...core.patches.rng import RngState, result_without_noise, results_with_noise, with_rng
from ...core.workers.rank import Rank
from ...core.workers.worker import members
from .ranks import Ranks
from .stages import Reporter, Spread

MODES = "auto", "exact", "tiled"
_KNOWN = {
    f"AutoencoderKL{name}"
    for name in ("", "Flux2", "Wan", "QwenImage", "LTXVideo", "HunyuanVideo", "CogVideoX")
}
Tile = list[tuple[Any, dict[str, Any]]]
"""The calls of the encoder or decoder for one tile, which continue each other in time."""


class VAE(Spread):
    stays = True  # it is small, and blends the tiles

    def __init__(self, model: Any, ranks: Ranks, report: Reporter, mode: str) -> None:
        super().__init__(model, ranks, report)
        self._mode, self._method = mode, ""

    def install(self, stack: ExitStack) -> None:
        stack.callback(self.resident.come_home)
        for method in ("encode", "decode"):
            stack.enter_context(wrapped(self.model, partial(self._call, method), method))

    def _call(self, method: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._method = method
        with _tiling(self.model, self._mode):
            return self.call(stock, *args, **kwargs)

    def on_ranks(
        self, layout: Layout, stock: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str, dict[str, Any]]:
        if type(self.model).__name__ not in _KNOWN or not args:
            raise CannotSend(
                f"Blockstride has no record of {type(self.model).__name__}, or its input came by name"
            )
        try:
            result, line, devices = (self._in_tiles if self.model.use_tiling else self._in_bands)(
                layout, stock, args, kwargs
            )
        finally:
            self.resident.rest()
            self.ranks.pool.rest()
        return (
            result,
            f"{line} on {', '.join(devices)}",
            {"devices": list(devices), "call": self._method},
        )

    def _in_bands(
        self, layout: Layout, stock: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str, Sequence[str]]:
        model, method, (source, *rest) = self.model, self._method, args
        ratio = getattr(model, "spatial_compression_ratio", 0) or 2 ** (
            len(model.config.block_out_channels) - 1
        )
        rows, left = divmod(source.shape[ROW_AXIS], ratio if method == "encode" else 1)
        count = min(len(layout.devices), rows // MIN_ROWS)
        while (
            "CogVideoX" in type(model).__name__ and count and rows % count
        ):  # it cuts its convolutions by their size
            count -= 1
        if count < 2 or left:
            raise CannotSend(
                f"its input is {source.shape[ROW_AXIS]} high, which makes no two bands of whole latent rows"
            )
        workers, counts = self.started(layout.devices[:count]), shares(rows, count)
        self.resident.send(workers)
        bands = source.split([own * source.shape[ROW_AXIS] // rows for own in counts], ROW_AXIS)
        plain = kwargs | {"return_dict": False}
        rng = RngState(source.device)
        common = with_rng, rng.read(), _band, self.resident.key, method, members(workers), counts
        jobs = {
            worker: (*common, (band, *rest), plain)
            for worker, band in zip(workers, bands, strict=True)
        }
        parts = results_with_noise(self.ranks.pool.call(jobs, self.ranks.poll), rng)
        whole = torch.cat(parts, ROW_AXIS).to(source.device)
        result, kind = (
            (DiagonalGaussianDistribution(whole), AutoencoderKLOutput)
            if method == "encode"
            else (whole, DecoderOutput)
        )
        return (
            kind(result) if kwargs.get("return_dict", True) else (result,),
            f"{count} exact bands",
            layout.devices[:count],
        )

    def _in_tiles(
        self, layout: Layout, stock: Any, args: Any, kwargs: Any
    ) -> tuple[Any, str, Sequence[str]]:
        """Its code runs twice: to see which tiles it asks for, and to blend the ranks' results."""
        model, half, tiles = self.model, f"{self._method}r", list[Tile]()
        channels = (
            getattr(getattr(model, "quant_conv", None), "in_channels", 4)
            if half == "encoder"
            else 12
        )

        def noted(_: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            cache = kwargs.get("feat_cache")
            if not (
                tiles
                and (
                    kwargs.get("conv_cache")
                    or (cache is not None and cache is tiles[-1][0][1]["feat_cache"])
                )
            ):
                tiles.append([])
            tiles[-1].append(((x, *args), kwargs))
            nothing = x.new_zeros(len(x), channels, *[1] * (x.ndim - 2))
            return (nothing, True) if "conv_cache" in kwargs else nothing

        with wrapped(getattr(model, half), noted, "_call_impl"):
            stock(*args, **kwargs)
        if len(tiles) < 2:
            raise CannotSend("it makes only one tile")
        workers = self.ranks.pool.start(devices := layout.devices[: len(tiles)], self.ranks.poll)
        self.ranks.pool.join(workers, [], self.ranks.poll)
        self.resident.send(workers)
        job: Any = with_rng, {}, _tiles, self.resident.key, half
        jobs = {
            worker: (*job, tiles[place :: len(workers)]) for place, worker in enumerate(workers)
        }
        dealt = list(map(result_without_noise, self.ranks.pool.call(jobs, self.ranks.poll)))
        results = (
            one for at in range(len(tiles)) for one in dealt[at % len(workers)][at // len(workers)]
        )

        def made(_: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            result = next(results).to(x.device)
            return (result, True) if "conv_cache" in kwargs else result

        with wrapped(getattr(model, half), made, "_call_impl"):
            return stock(*args, **kwargs), f"{len(tiles)} tiles", devices


@contextmanager
def _tiling(model: Any, mode: str) -> Iterator[None]:
    before = getattr(model, "use_tiling", None)
    if before is not None and mode != "auto":
        model.use_tiling = mode == "tiled"
    try:
        yield
    finally:
        if before is not None:
            model.use_tiling = before


def _band(
    rank: Rank,
    key: Any,
    method: str,
    model_group: Members,
    counts: Sequence[int],
    args: Any,
    kwargs: Any,
) -> Any:
    """A rank's job. A decoder that draws noise draws it for the whole picture."""
    with Bands(rank.group(model_group), counts, attends=True):
        (result,) = getattr(rank.kept[key].model, method)(*moved(args, rank.device), **kwargs)
    return getattr(result, "parameters", result)


def _tiles(rank: Rank, key: Any, half: str, tiles: Sequence[Tile]) -> list[list[Tensor]]:
    """A rank's job."""
    module, found = getattr(rank.kept[key].model, half), []
    for tile in tiles:
        results, carried = [], None
        for args, kwargs in tile:
            kwargs = kwargs | ({"conv_cache": carried} if "conv_cache" in kwargs else {})
            result = module(*moved(args, rank.device), **kwargs)
            result, carried = result if "conv_cache" in kwargs else (result, None)
            results.append(result.cpu())
        tile[0][1].get("feat_cache", []).clear()
        found.append(results)
    return found
