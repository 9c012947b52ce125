"""Who runs the jobs: a pool of ranks, the processes that torchrun started, or this process alone."""

import os
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from typing import Any

import psutil
import torch
from torch.distributed.distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from ...core.blocks.family import Misfit
from ...core.parallel.devices import machine_of, on_its_machine
from ...core.parallel.group import own_device
from ...core.parallel.layout import Layout, ParallelConfig
from ...core.parallel.planner import USABLE
from ...core.workers import settings
from ...core.workers.pool import Job, Poll, Pool
from ...core.workers.rank import Rank
from ...core.workers.wire import CannotSend, Outbox, pack, unpack
from ...core.workers.worker import members

_worlds = count()


def set_up(device: str, settings: None) -> None:
    """A new rank's first call."""
    if device != "cpu":
        torch.accelerator.set_device_index(int(device.partition(":")[2]))
    import diffusers.models.attention_dispatch  # noqa: F401  (slow, so better now than when the first job waits)


@dataclass(eq=False)
class _Peer:
    number: int
    device: str
    seat: None = None
    notes: dict[Any, Any] = field(default_factory=dict)


class Peers:
    """Stands in for a pool, among processes that all run the same script. Each does its own job of every call."""

    def __init__(self, devices: Sequence[str], number: int = 0, store: Any = None) -> None:
        self.workers: list[Any] = [_Peer(*one) for one in enumerate(devices)]
        self._me, network = self.workers[number], ("", 0, socket.gethostname())
        start = {"number": number, "device": devices[number], "folders": [], "network": network, "store": store}
        self.rank = Rank(start, lambda: None, lambda: None)

    def start(self, devices: Sequence[str], poll: Poll | None = None) -> list[Any]:
        return self.workers[: len(devices)]

    def join(self, workers: Sequence[Any], groups: Sequence[Sequence[Any]], poll: Poll) -> None:
        for group in (group for group in groups if self._me in group and len(group) > 1):
            self.rank.group(members(group))

    def tell(self, workers: Sequence[Any], function: Callable[..., Any], *args: Any) -> None:
        if self._me in workers:
            function(self.rank, *args)

    def rest(self) -> None:
        """It has no shared memory to give back."""

    def call(self, jobs: Mapping[Any, Job], poll: Poll, device: torch.device | None = None, **_: Any) -> list[Any]:
        poll()
        function, *args = jobs.get(self._me, (lambda rank: None,))
        if len(self.workers) == 1:
            return [function(self.rank, *args)]
        try:
            results = self.everyones(function(self.rank, *args), device)
        except Misfit as error:  # all meet it at the same block
            results = self.everyones(error, device)
        if misfit := next((result for result in results if isinstance(result, Misfit)), None):
            raise CannotSend(str(misfit))
        return [results[worker.number] for worker in jobs]

    def everyones(self, value: Any, device: torch.device | None = None) -> list[Any]:
        group, letter = self.rank.group(members(self.workers)), Outbox([]).post([pack(value)])[0]
        own = torch.frombuffer(bytearray(pickle.dumps(letter)), dtype=torch.uint8).to(group.device)
        counts = group.stack(torch.tensor(len(own), device=group.device)).tolist()
        letters = (pickle.loads(one.numpy().tobytes()) for one in group.gather(own, counts).cpu().split(counts))
        return [unpack(letter, device or torch.device("cpu")) for letter in letters]


POOL = Pool(lambda: (__name__, None))


def gpus() -> list[str]:
    kind = getattr(torch.accelerator.current_accelerator(), "type", "")
    return [f"{kind}:{at}" for at in range(torch.accelerator.device_count())] if kind in ("cuda", "xpu") else []


def memory(device: str) -> float:
    """The total, which unlike the free memory is the same in every run."""
    own = own_device(device)
    if own.type == "cpu":
        return float(psutil.virtual_memory().total)
    return float(torch.get_device_module(own).get_device_properties(own).total_memory)


def rooms(devices: Sequence[str]) -> list[float]:
    return [USABLE * memory(device) / devices.count(device) for device in devices]


@cache
def _torchruns(listed: tuple[str, ...] | None) -> Peers:
    size, here = int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]))
    if listed and len(listed) not in (here, size):
        raise ValueError(f"devices lists {len(listed)}, and torchrun started {size}. Leave devices out.")
    own = [on_its_machine(device) for device in listed or gpus()[:here] or ["cpu"]]
    devices = [f"{f'node{at // here}/' * (here < size)}{own[at % len(own)]}" for at in range(size)]
    store, number, _ = next(rendezvous("env://"))
    peers = Peers(devices, number, PrefixStore(f"blockstride {next(_worlds)}", store))
    if peers.rank.device.type != "cpu":
        torch.accelerator.set_device_index(peers.rank.device.index)
    return peers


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
        peers = _torchruns(config.devices)
        return Ranks(replace(config, devices=tuple(peer.device for peer in peers.workers)), peers)

    def fit(self) -> tuple[Layout, list[str]]:
        if isinstance(self.pool, Peers):
            devices = self.config.devices or ()
            return self.config.fit(
                [d for d in devices if d.startswith(("cuda", "xpu"))], list(filter(machine_of, devices))
            )
        return self.config.fit(gpus(), (), settings.max_ranks())
