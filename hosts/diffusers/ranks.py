"""Chooses who runs the jobs: a pool of ranks, or the processes that torchrun has started."""

import os
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from ...core.base.notices import Notice
from ...core.comm import cards
from ...core.comm.devices import machine_of
from ...core.comm.layout import Layout
from ...core.comm.parallel_config import ParallelConfig
from ...core.workers import settings
from ...core.workers.jobs import Poll
from ...core.workers.peers import Peers, torchrun_peers
from ...core.workers.pool import Pool

AnyPool: TypeAlias = Any
"""A `Pool`, or under torchrun the `Peers`, which take the same calls but have no common base."""
AnyWorker: TypeAlias = Any
"""One of the `workers` of an `AnyPool`."""


def set_up(device: str, settings: None) -> None:
    """Prepare a new rank. The pool calls this by name, before any job."""
    cards.set_up(device)
    # This import is slow, so it is better done now than while the first job waits.
    import diffusers.models.attention_dispatch  # noqa: F401


POOL = Pool(lambda: (__name__, None))


def never_cancel() -> None:
    """Do nothing when the pool polls for a cancel, since only Ctrl-C cancels a script."""


def _is_under_torchrun() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ


@dataclass(frozen=True)
class Ranks:
    """A parallel config, and the pool that it runs on."""

    config: ParallelConfig
    pool: AnyPool
    poll: Poll = never_cancel

    @staticmethod
    def of(config: ParallelConfig) -> "Ranks":
        """Return the config on torchrun's processes if there are any, or else on `POOL`."""
        if not _is_under_torchrun():
            return Ranks(config, POOL)
        peers = torchrun_peers(config.devices)
        devices = tuple(peer.device for peer in peers.workers)
        return Ranks(replace(config, devices=devices), peers)

    def fit(self) -> tuple[Layout, list[Notice]]:
        """Return the layout that the devices allow, with a notice for each thing that they lack."""
        if not isinstance(self.pool, Peers):
            return self.config.fit(cards.gpus(), (), settings.max_ranks())
        devices = self.config.devices or ()
        local_gpus = [device for device in devices if device.startswith(("cuda", "xpu"))]
        remote_devices = [device for device in devices if machine_of(device)]
        return self.config.fit(local_gpus, remote_devices)
