"""Who runs the jobs: a pool of ranks, the processes that torchrun started, or this process alone."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ...core.comm import cards
from ...core.comm.devices import machine_of
from ...core.comm.layout import Layout, ParallelConfig
from ...core.workers import settings
from ...core.workers.peers import Peers, of_torchrun
from ...core.workers.pool import Poll, Pool


def set_up(device: str, settings: None) -> None:
    """A new rank's first call."""
    cards.set_up(device)
    import diffusers.models.attention_dispatch  # noqa: F401  (slow, so better now than when the first job waits)


POOL = Pool(lambda: (__name__, None))


def _never() -> None:
    """Only Ctrl-C cancels a script."""


@dataclass(frozen=True)
class Ranks:
    """What `enable_parallel` was given, and where that runs."""

    config: ParallelConfig
    pool: Any
    poll: Poll = _never

    @staticmethod
    def of(config: ParallelConfig) -> "Ranks":
        if int(os.environ.get("WORLD_SIZE", 1)) < 2 or "MASTER_ADDR" not in os.environ:
            return Ranks(config, POOL)
        peers = of_torchrun(config.devices)
        return Ranks(replace(config, devices=tuple(peer.device for peer in peers.workers)), peers)

    def fit(self) -> tuple[Layout, list[str]]:
        if isinstance(self.pool, Peers):
            devices = self.config.devices or ()
            return self.config.fit(
                [d for d in devices if d.startswith(("cuda", "xpu"))],
                list(filter(machine_of, devices)),
            )
        return self.config.fit(cards.gpus(), (), settings.max_ranks())
