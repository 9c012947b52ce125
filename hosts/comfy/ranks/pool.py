"""The one pool that all nodes share."""

import logging
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy import memory_management, model_management
from comfy.cli_args import args

from ....core.comm.layout import Layout, ParallelConfig
from ....core.workers import settings
from ....core.workers.pool import Pool
from ....core.workers.remote_ranks import Lobby
from ..install import hidden_cards, paths
from ..report import OWN_PROCESS
from . import boot, room
from .idle import IdleRanks

_ROOT = Path(model_management.__file__).parents[1]
_IDLE_RANKS = IdleRanks()


def _set_up() -> tuple[str, dict[str, Any]]:
    """Return what a new rank sets itself up with."""
    _IDLE_RANKS.watch(POOL)
    return boot.__name__, {
        "root": str(_ROOT),
        "args": pickle.dumps(vars(args)),  # its enums can't be read before the rank has a path
        "dynamic_vram": memory_management.aimdo_enabled,
    }


POOL = Pool(_set_up, room.make_room)
poll = model_management.throw_exception_if_processing_interrupted


def open_lobby() -> None:
    """If the operator has asked for remote ranks. A mistake there must not take the nodes away."""
    try:
        if address := settings.listen():
            POOL.lobby = Lobby(address, settings.secret(), paths.versions(_ROOT))
            logging.info("Blockstride: other machines may join at %s.", address)
    except (ValueError, OSError) as error:
        logging.error("Blockstride: no other machine can join. %s", error)


def gpus() -> Sequence[str]:
    return [
        str(device)
        for device in model_management.get_all_torch_devices()
        if device.type in ("cuda", "xpu")
    ]


def remote() -> Sequence[str]:
    return sorted(seat.device for seat in list(POOL.lobby.seats)) if POOL.lobby else []


def fit(config: ParallelConfig) -> tuple[Layout, list[str]]:
    """Return the layout that this machine can give, with a notice for each thing that it lacks."""
    cards = gpus()
    layout, notices = config.fit(cards, remote(), settings.max_ranks(), OWN_PROCESS)
    if (
        len(layout.devices) < max(len(config.devices or ()), config.size()) > 1
    ):  # else cards are hidden on purpose
        notices += hidden_cards.advice(_ROOT, len(cards))
    return layout, notices


def start_early(config: ParallelConfig) -> None:
    """Lets the ranks import torch while the rest of the workflow loads and encodes."""
    if len(devices := fit(config)[0].devices) > 1:
        POOL.start(devices)
