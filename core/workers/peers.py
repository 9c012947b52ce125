"""Processes that all run the same script, as under torchrun, or this process alone."""

import os
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from typing import Any

import torch
from torch.distributed.distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from ..base.errors import RanksDisagreed, SpecMismatch, SpecMismatchOnRanks
from ..comm import cards
from ..comm.devices import NCCL, on_its_machine
from ..comm.rendezvous import transport
from . import settings
from .pool import Groups, Job, Poll, form, own_groups
from .rank import Rank
from .wire import Outbox, pack, unpack
from .worker import members

_worlds = count()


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
        start = {
            "number": number,
            "device": devices[number],
            "folders": [],
            "network": network,
            "store": store,
        }
        self._first = settings.first_transport() if store else NCCL
        self.rank = Rank(start | {"first_transport": self._first}, lambda: None, lambda: None)

    @staticmethod
    def alone(device: torch.device) -> "Peers":
        """A pool of one. Its jobs are plain calls, so nothing is pickled or copied."""
        peers = Peers(["cpu"])
        peers.rank.device, peers.rank.alone = device, True
        return peers

    def transport(self, devices: Sequence[str]) -> str:
        return transport(devices, self._first)

    def why_no_collectives(self, devices: Sequence[str]) -> str:
        """Processes that run one script can't go on without them."""
        return ""

    def start(self, devices: Sequence[str], poll: Poll | None = None) -> list[Any]:
        return self.workers[: len(devices)]

    def join(
        self, workers: Sequence[Any], groups: Groups, poll: Poll, pipelines: Groups = ()
    ) -> None:
        if why := form(self.rank, own_groups(self._me, groups), own_groups(self._me, pipelines)):
            raise RuntimeError(f"The processes failed the test of exchanging data ({why}).")

    def tell(self, workers: Sequence[Any], function: Callable[..., Any], *args: Any) -> None:
        if self._me in workers:
            function(self.rank, *args)

    def make_room(self, devices: list[str]) -> None:
        """Each process has its card to itself."""

    def rest(self) -> None:
        """It has no shared memory to give back."""

    def call(
        self, jobs: Mapping[Any, Job], poll: Poll, device: torch.device | None = None, **_: Any
    ) -> list[Any]:
        poll()
        function, *args = jobs.get(self._me, (lambda rank: None,))
        if len(self.workers) == 1:
            return [function(self.rank, *args)]
        try:
            results = self.everyones(function(self.rank, *args), device)
        except SpecMismatch as error:  # all meet it at the same block
            results = self.everyones(error, device)
        if misfit := next((result for result in results if isinstance(result, SpecMismatch)), None):
            raise (SpecMismatchOnRanks if type(misfit) is SpecMismatch else RanksDisagreed)(
                str(misfit)
            )
        return [results[worker.number] for worker in jobs]

    def everyones(self, value: Any, device: torch.device | None = None) -> list[Any]:
        group, letter = self.rank.group(members(self.workers)), Outbox([]).post([pack(value)])[0]
        own = torch.frombuffer(bytearray(pickle.dumps(letter)), dtype=torch.uint8).to(group.device)
        counts = group.stack(torch.tensor(len(own), device=group.device)).tolist()
        letters = (
            pickle.loads(one.numpy().tobytes())
            for one in group.gather(own, counts).cpu().split(counts)
        )
        return [unpack(letter, device or torch.device("cpu")) for letter in letters]


@cache
def of_torchrun(listed: tuple[str, ...] | None) -> Peers:
    size, here = (
        int(os.environ["WORLD_SIZE"]),
        int(os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"])),
    )
    if listed and len(listed) not in (here, size):
        raise ValueError(
            f"devices lists {len(listed)}, and torchrun started {size}. Leave devices out."
        )
    own = [on_its_machine(device) for device in listed or cards.gpus()[:here] or ["cpu"]]
    devices = [f"{f'node{at // here}/' * (here < size)}{own[at % len(own)]}" for at in range(size)]
    store, number, _ = next(rendezvous("env://"))
    peers = Peers(devices, number, PrefixStore(f"blockstride {next(_worlds)}", store))
    cards.set_up(devices[number])
    return peers
