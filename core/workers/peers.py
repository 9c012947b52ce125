"""Processes that all run the same script, as under torchrun, in the role of a pool."""

import os
import pickle
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import count
from queue import SimpleQueue
from typing import Any

import torch
from torch.distributed.distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from ..base.errors import RanksDisagreed, SpecMismatch, SpecMismatchOnRanks
from ..comm import cards
from ..comm.devices import NCCL, without_machine
from ..comm.rendezvous import Store, transport
from . import settings
from .jobs import Groups, Job, Poll, form_groups, groups_containing
from .messages import StartMessage
from .pickling import pack
from .rank import Rank
from .wire import Outbox, unpack
from .worker import members

_world_numbers = count()


@dataclass(eq=False)
class _Peer:
    """One of the processes, with the attributes of a `Worker` that hosts read."""

    number: int
    device: str
    remote_device: None = None
    notes: dict[Any, Any] = field(default_factory=dict)


class Peers:
    """Offers the methods of a `Pool` among processes that all run the same script.

    Every process is both the host and one rank. All make the same calls, and each runs its own job.
    """

    def __init__(self, devices: Sequence[str], number: int = 0, store: Store | None = None) -> None:
        """`devices` has an entry for each process, and `number` is this one's."""
        self.workers: list[Any] = [_Peer(index, device) for index, device in enumerate(devices)]
        self._local_worker = self.workers[number]
        self._first_transport = settings.first_transport() if store else NCCL
        start: StartMessage = {
            "number": number,
            "device": devices[number],
            "folders": [],
            "network": ("", 0, socket.gethostname()),
            "store": store,
            "first_transport": self._first_transport,
        }
        self.rank = Rank(start, requests=SimpleQueue(), reply=lambda: None)

    def transport(self, devices: Sequence[str]) -> str:
        """Return the transport that a group on these devices uses."""
        return transport(devices, self._first_transport)

    def why_no_collectives(self, devices: Sequence[str]) -> str:
        """Return "", since processes that run one script can't go on without collectives."""
        return ""

    def start(self, devices: Sequence[str], poll: Poll | None = None) -> list[Any]:
        """Return the first processes, one for each device. All are running already."""
        return self.workers[: len(devices)]

    def join(
        self, workers: Sequence[Any], groups: Groups, poll: Poll, pipelines: Groups = ()
    ) -> None:
        """Form and test the groups that this process belongs to."""
        problem = form_groups(
            self.rank,
            groups_containing(self._local_worker, groups),
            groups_containing(self._local_worker, pipelines),
        )
        if problem:
            raise RuntimeError(f"The processes failed the test of exchanging data ({problem}).")

    def tell(self, workers: Sequence[Any], function: Callable[..., Any], *args: Any) -> None:
        """Run a job at once, if this process is among the workers."""
        if self._local_worker in workers:
            function(self.rank, *args)

    def make_room(self, devices: list[str]) -> None:
        """Do nothing, since each process has its card to itself."""

    def rest(self) -> None:
        """Do nothing, since there is no shared memory to give back."""

    def call(
        self, jobs: Mapping[Any, Job], poll: Poll, device: torch.device | None = None, **_: Any
    ) -> list[Any]:
        """Run this process's job, if it has one, and return the results of all the jobs."""
        poll()
        function, *args = jobs.get(self._local_worker, (_do_nothing,))
        if len(self.workers) == 1:
            return [function(self.rank, *args)]
        try:
            results = self.all_gather_object(function(self.rank, *args), device)
        except SpecMismatch as error:  # all meet it at the same block
            results = self.all_gather_object(error, device)
        for result in results:
            if type(result) is SpecMismatch:
                raise SpecMismatchOnRanks(str(result))
            if isinstance(result, SpecMismatch):
                raise RanksDisagreed(str(result))
        return [results[worker.number] for worker in jobs]

    def all_gather_object(self, value: Any, device: torch.device | None = None) -> list[Any]:
        """Return every process's value, with tensors from a card on `device`."""
        group = self.rank.group(members(self.workers))
        (message,) = Outbox([]).post([pack(value)])
        local_bytes = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        local_bytes = local_bytes.to(group.device)
        sizes = group.stack(torch.tensor(len(local_bytes), device=group.device)).tolist()
        bytes_by_rank = group.gather(local_bytes, sizes).cpu().split(sizes)
        messages = (pickle.loads(data.numpy().tobytes()) for data in bytes_by_rank)
        return [unpack(message, device or torch.device("cpu")) for message in messages]


def _do_nothing(rank: Rank) -> None:
    """The job of a process that was given none."""


@cache
def torchrun_peers(listed: tuple[str, ...] | None) -> Peers:
    """Return the processes that torchrun has started, and make this one's device the current one.

    `listed` names the devices of one machine or of all. By default they are each machine's GPUs.
    """
    devices = _torchrun_devices(listed)
    store, number, _ = next(rendezvous("env://"))
    peers = Peers(devices, number, PrefixStore(f"blockstride {next(_world_numbers)}", store))
    cards.set_up(devices[number])
    return peers


def _torchrun_devices(listed: tuple[str, ...] | None) -> list[str]:
    """Return the device of each process. Several machines are named `node0`, `node1` and so on."""
    world_size = int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    if listed and len(listed) not in (local_size, world_size):
        raise ValueError(
            f"devices lists {len(listed)}, and torchrun started {world_size}. Leave devices out."
        )
    choices = listed or cards.gpus()[:local_size] or ["cpu"]
    devices = []
    for number in range(world_size):
        device = without_machine(choices[number % len(choices)])
        if local_size < world_size:
            device = f"node{number // local_size}/{device}"
        devices.append(device)
    return devices
