"""A rank from the inside: it runs the jobs that it is sent, in order."""

import gc
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import psutil
import torch

from ..base.errors import SpecMismatch
from ..comm.cards import local_device
from ..comm.group import Group
from ..comm.mesh import Members
from ..comm.rendezvous import Network, Rendezvous
from .messages import DONE, MISMATCH, PROGRESS, Reply, StartMessage
from .pickling import pack
from .tensor_cache import CacheInstructions, RankTensorCache
from .wire import Inbox, Outbox, unpack


class Paused(NamedTuple):
    """The reply of a job that is not finished."""

    value: Any


class _Resumed(BaseException):
    """Carries the host's answer from the `resume` job out to the `pause` that waits for it."""

    def __init__(self, answer: Any) -> None:
        super().__init__()
        self.answer = answer


class _Abandoned(BaseException):
    """Unwinds a paused job. No `except Exception` in the job can stop it."""


class Rank:
    """The state of a worker process, and the first argument of every job."""

    def __init__(self, start: StartMessage, requests: SimpleQueue[Any], reply: Reply) -> None:
        """The host's `requests` arrive in a queue, and `reply` sends the host a message."""
        self._requests = requests
        self._reply = reply
        self.number = start["number"]
        self.member = (self.number, start["device"])
        """The rank's entry in the `Members` of a group."""
        self.device = local_device(start["device"])

        self.inbox = Inbox()
        self.outbox = Outbox(start["folders"])
        self.tensor_cache = RankTensorCache()
        self.usage: Callable[[], dict[Any, int]] = dict
        """Returns the bytes that the rank holds, as its host counts them, for each reply."""
        self.kept: dict[Hashable, Any] = {}
        """What jobs leave for later ones, such as models."""

        network = Network(*start["network"]) if start["network"] else None
        self._rendezvous = Rendezvous(
            start["folders"], network, start.get("store"), start["first_transport"]
        )
        self._groups: dict[Members, Group] = {}

    @property
    def sent(self) -> int:
        """The bytes that the rank has sent to other ranks."""
        return sum(group.sent for group in self._groups.values())

    @property
    def pinned(self) -> int:
        """The bytes of RAM that the rank's groups keep pinned."""
        return sum(group.pinned for group in self._groups.values())

    def reset_wait_time(self) -> None:
        """Start `waited` from zero again."""
        for group in self._groups.values():
            group.reset_wait_time()

    def waited(self) -> float:
        """Return the seconds spent waiting for others. The device must have finished its work."""
        return sum(group.waited() for group in self._groups.values())

    def memory(self) -> int:
        """Return the bytes in use on the rank's whole card, or on a CPU those of this process."""
        if self.device.type == "cpu":
            return int(psutil.Process().memory_info().rss)
        free, total = torch.get_device_module(self.device).mem_get_info(self.device)
        return int(total - free)

    def free(self, key: Hashable) -> None:
        """Drop a kept model, which must have a mapping `modules`, and see that its memory is freed.

        A collection takes tenths of a second, so there is one only if a cycle holds some module.
        """
        # No variable may refer to the model, or it would survive.
        surviving_modules = WeakSet(self.kept.pop(key).modules.values())
        if surviving_modules:
            gc.collect()

    def group(self, members: Members) -> Group:
        """Return the group of these members. The first use forms it, which all must do together."""
        if members not in self._groups:
            self._groups[members] = Group(self._rendezvous, dict(members), self.number)
        return self._groups[members]

    def pause(self, value: Any) -> Any:
        """Hand the host a value in the middle of a job, and return the host's answer.

        Other jobs run meanwhile, until one is `resume` or `abandon`. See `Pool.call_with_pauses`.
        """
        self._send_result(Paused(value))
        try:
            while True:
                self.run_next()
        except _Resumed as resumed:
            return resumed.answer

    def report_progress(self, progress: bytes) -> None:
        """Tell the host how far the running job has come. See `Worker.progress`."""
        self._reply(PROGRESS, progress)

    def is_asked_to_stop(self) -> bool:
        """Return whether a request waits. That is how a `Lease` cancels the running job."""
        return not self._requests.empty()

    def run_next(self) -> None:
        """Wait for the next job, run it, and reply if the host wants that."""
        wants_reply, is_lent, message, instructions = self._requests.get()
        add_cached = None
        if instructions:
            add_cached = partial(self.tensor_cache.add_cached, CacheInstructions(*instructions))
        function, *args = unpack(message, self.device, self, is_lent, self.inbox, add_cached)
        try:
            result = function(self, *args)
        except SpecMismatch as error:
            if not wants_reply:
                raise
            # If all ranks say so, none is left waiting, and they may stay.
            self._reply(MISMATCH, str(error), type(error) is SpecMismatch)
        else:
            if wants_reply:
                self._send_result(result)

    def _send_result(self, value: Any) -> None:
        (message,) = self.outbox.post([pack(value)])
        self._reply(DONE, message, self.usage())


def resume(rank: Rank, answer: Any) -> NoReturn:
    """Make the paused job's `pause` return this answer. This is itself a job."""
    raise _Resumed(answer)


def abandon(rank: Rank) -> NoReturn:
    """Unwind the paused job, if there is one. This is itself a job."""
    raise _Abandoned


def serve(start: StartMessage, requests: SimpleQueue[Any], reply: Reply) -> None:
    """Run jobs until one fails. launcher.py calls this by name."""
    rank = Rank(start, requests, reply)
    with torch.inference_mode():
        while True:
            with suppress(_Abandoned):
                rank.run_next()
