"""Holds the one pool of ranks that all nodes share."""

import logging
import pickle
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from comfy import memory_management, model_management
from comfy.cli_args import args

from ....core.base.notices import Notice
from ....core.comm.layout import Layout
from ....core.comm.parallel_config import ParallelConfig
from ....core.workers import settings
from ....core.workers.pool import Pool
from ....core.workers.remote_ranks import RemoteRankServer
from ..install import hidden_cards, paths
from ..report import OWN_PROCESS
from . import boot, memory_accounting
from .idle import IdleRanks

COMFYUI_FOLDER = Path(model_management.__file__).parents[1]
_IDLE_RANKS = IdleRanks()


def _rank_set_up() -> tuple[str, dict[str, Any]]:
    """Return the name of the module that sets a new rank up, and the settings for it."""
    _IDLE_RANKS.watch(POOL)
    boot_settings = {
        "root": str(COMFYUI_FOLDER),
        "args": pickle.dumps(vars(args)),  # its enums can't be read before the rank has a path
        "dynamic_vram": memory_management.aimdo_enabled,
    }
    return boot.__name__, boot_settings


POOL = Pool(_rank_set_up, memory_accounting.free_memory_for_ranks)
poll = model_management.throw_exception_if_processing_interrupted
"""Raises if the user has cancelled. The pool calls it while it waits."""


def open_lobby() -> None:
    """Let other machines join, if the operator has asked for that.

    A mistake in those settings is only logged, since it must not take the nodes away.
    """
    try:
        address = settings.listen()
        if address:
            POOL.remote_server = RemoteRankServer(
                address, settings.secret(), paths.versions(COMFYUI_FOLDER)
            )
            logging.info("Blockstride: other machines may join at %s.", address)
    except (ValueError, OSError) as error:
        logging.error("Blockstride: no other machine can join. %s", error)


def gpus() -> Sequence[str]:
    """Return the cards of this machine that ComfyUI sees."""
    devices = model_management.get_all_torch_devices()
    return [str(device) for device in devices if device.type in ("cuda", "xpu")]


def remote_devices() -> Sequence[str]:
    """Return the devices with which other machines have joined."""
    if not POOL.remote_server:
        return []
    joined = list(POOL.remote_server.joined_devices)  # a copy, since another thread changes them
    return sorted(entry.device for entry in joined)


class FitResult(NamedTuple):
    """The layout that this machine can give, with a notice for each thing that it lacks."""

    layout: Layout
    notices: list[Notice]


def fit(config: ParallelConfig) -> FitResult:
    """Return as much of a config as the devices that are present allow.

    While the queue is spread over the cards, a config that leaves the choice open gets only those
    of this process's group.
    """
    group = POOL.kept_devices
    if group is not None and (config.optional or config.is_fully_automatic):
        layout, _ = replace(config, devices=tuple(group)).fit(gpus(), limit=settings.max_ranks())
        return FitResult(layout, [])

    visible = gpus()
    layout, config_notices = config.fit(
        visible, remote_devices(), settings.max_ranks(), OWN_PROCESS
    )
    notices: list[Notice] = list(config_notices)
    requested = max(len(config.devices or ()), config.size())
    # If the config asks for no more than there is, any hidden cards are hidden on purpose.
    if requested > 1 and len(layout.devices) < requested:
        notices += hidden_cards.advice(COMFYUI_FOLDER, len(visible))
    return FitResult(layout, notices)


def start_early(config: ParallelConfig) -> None:
    """Let the ranks import torch while the rest of the workflow loads and encodes."""
    devices = fit(config).layout.devices
    if len(devices) > 1:
        POOL.start(devices)
