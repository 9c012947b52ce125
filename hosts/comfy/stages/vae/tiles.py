"""Deals the tiles of ComfyUI's own tiled encode or decode to ranks.

Its code runs twice. A rehearsal, which computes nothing, shows which tiles it will ask for. Then the ranks work ahead
while it blends their results.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from comfy.sd import VAE
from comfy.utils import ProgressBar
from torch import Tensor

from .....core.base.errors import CannotSend
from .....core.patches.rng import result_without_noise, with_rng
from .....core.workers.pool import Job
from .....core.workers.rank import Rank
from ...models.spec_lookup import name_of
from ...ranks.pool import POOL, poll
from ...ranks.send_model import hand_over, residing
from .front import front, prepared

_MINIMAX = {
    "encode": "_encode_moments",
    "decode": "_decode_pixels",
}  # each runs one tile of one chunk of frames


def tiles_itself(vae: VAE) -> bool:
    """Then its tiled result is its only one."""
    model = vae.first_stage_model
    return name_of(model) == "minimax.vae.MiniMaxH3VideoVAE" and all(
        hasattr(model, m) for m in _MINIMAX.values()
    )


def in_tiles(
    vae: VAE, method: str, source: Tensor, run: Callable[[VAE], Tensor], devices: Sequence[str]
) -> tuple[Tensor, Sequence[str], int]:
    """What `run(vae)` returns, which must encode or decode `source` in tiles; the devices used; and the tiles."""
    own = tiles_itself(vae)
    if getattr(vae, "handles_tiling", False) and not own:
        raise CannotSend(
            f"its {type(vae.first_stage_model).__name__} makes tiles in a way of its own"
        )
    name, tiles = _MINIMAX[method] if own else method, list[Tensor]()
    # MiniMax H3 blends frames inside its model, and on a card, as it does without ranks.
    home = vae.device if own and method == "decode" else source.device

    def through(function: Callable[[Tensor], Tensor], output_device: torch.device) -> Tensor:
        model: Any = copy.copy(vae.first_stage_model) if own else SimpleNamespace()
        vars(model)[name] = function
        if output_device.type == "meta" and (
            shape_of := getattr(model, "decode_output_shape", None)
        ):
            vars(model)["decode_output_shape"] = lambda shape: (
                0,
                *shape_of(shape)[1:],
            )  # it writes into such a buffer
        with front(vae, model, home, None if own else source) as one:
            one.output_device = output_device
            return run(one)

    def noted(tile: Tensor) -> Tensor:
        tiles.append(tile)
        return (
            _no_samples(vae, method, tile) if own else torch.empty([1] * tile.ndim, device="meta")
        )

    hand_over(vae.patcher, devices)
    through(noted, torch.device("meta"))
    if len(tiles) < 2:
        raise CannotSend("it makes only one tile")
    estimate, workers = (
        getattr(vae, f"memory_used_{method}"),
        POOL.start(devices[: len(tiles)], poll),
    )
    shapes = {tile.shape for tile in tiles} | (
        {source.shape} if own and method == "decode" else set()
    )
    memory, bar = max(estimate(shape, vae.vae_dtype) for shape in shapes), ProgressBar(len(tiles))

    def results(stack: ExitStack) -> Iterator[Tensor]:
        """The weights load only now, after ComfyUI has made its room for the front."""
        key = stack.enter_context(
            residing(vae.patcher, workers, memory, False, vae.vae_dtype, whole=vae.disable_offload)
        )
        ready = (tile if own else prepared(vae, method, tile) for tile in tiles)
        jobs: Iterator[Job] = ((with_rng, {}, _tile, key, name, tile) for tile in ready)
        for result in map(
            result_without_noise, POOL.deal(workers, jobs, poll, home if own else vae.output_device)
        ):
            bar.update(1)
            yield result.to(home) if own else result

    with ExitStack() as stack:
        dealt = results(stack)
        return (
            through(lambda tile: next(dealt), vae.output_device),
            devices[: len(tiles)],
            len(tiles),
        )


def _no_samples(vae: VAE, method: str, tile: Tensor) -> Tensor:
    """MiniMax H3's result for a tile, but for a batch of none."""
    model, (frames, height, width) = vae.first_stage_model, tile.shape[2:]
    time, space = model.vae_ratio_t, model.vae_ratio
    if method == "decode":
        return torch.empty(
            0, vae.output_channels, frames * time, height * space, width * space, device="cpu"
        )
    return torch.empty(
        0,
        2 * vae.latent_channels,
        -(-frames // time),
        height // space,
        width // space,
        device="cpu",
    )


def _tile(rank: Rank, key: int, method: str, tile: Tensor) -> Any:
    """A rank's job."""
    return getattr(rank.kept[key].patcher.model, method)(tile.to(rank.device))
