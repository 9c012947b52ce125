"""A rank: it runs the jobs that it is sent, in order."""

import gc
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn
from weakref import WeakSet

import psutil
import torch

from ..base.errors import SpecMismatch
from ..comm.cards import own_device
from ..comm.group import Group
from ..comm.mesh import Members
from ..comm.rendezvous import Meeting
from .repeats import Recalled
from .wire import Inbox, Outbox, pack, unpack


class Paused(NamedTuple):
    """The reply of a job that is not finished."""

    value: Any


class _Resumed(BaseException):
    pass


class _Abandoned(BaseException):
    pass


class Rank:
    """The first argument of every job."""

    def __init__(
        self, start: dict[str, Any], receive: Callable[[], Any], reply: Callable[..., None]
    ) -> None:
        folders, self._receive, self._reply = start["folders"], receive, reply
        self.number: int = start["number"]
        self.alone = False
        """Whether it is the host's own process, as a pool of one."""
        self.member = self.number, start["device"]
        self.device = own_device(start["device"])
        self.inbox, self.outbox, self.recalled = Inbox(), Outbox(folders), Recalled()
        self.usage: Callable[[], dict[Any, int]] = dict
        """The bytes that it holds, as a host counts them. They go with each reply."""
        self.kept: dict[Hashable, Any] = {}
        """What jobs leave for later ones."""
        self._meeting = Meeting(
            folders, start["network"], start.get("store"), start["first_transport"]
        )
        self._groups: dict[Members, Group] = {}

    @property
    def sent(self) -> int:
        """The bytes that it has sent to other ranks."""
        return sum(group.sent for group in self._groups.values())

    @property
    def pinned(self) -> int:
        """The bytes of RAM that its exchanges keep pinned."""
        return sum(group.pinned for group in self._groups.values())

    def forget_waits(self) -> None:
        for group in self._groups.values():
            group.forget_waits()

    def waited(self) -> float:
        return sum(group.waited() for group in self._groups.values())

    def memory(self) -> int:
        """The bytes in use on its card by anyone, or on a CPU those of this process."""
        if self.device.type == "cpu":
            return int(psutil.Process().memory_info().rss)
        free, total = torch.get_device_module(self.device).mem_get_info(self.device)
        return int(total - free)

    def free(self, key: Hashable) -> None:
        """A kept model. A collection takes tenths of a second, so there is one only if a cycle holds some `modules`."""
        if WeakSet(self.kept.pop(key).modules.values()):
            gc.collect()

    def group(self, members: Members) -> Group:
        """Forms the group on first use, which every member must then do."""
        if members not in self._groups:
            self._groups[members] = Group(self._meeting, dict(members), self.number)
        return self._groups[members]

    def pause(self, value: Any) -> Any:
        """Hands the host a value in the middle of a job, and returns its answer. See `Pool.converse`."""
        self._answer(Paused(value))
        try:
            while True:
                self.run_next()
        except _Resumed as resumed:
            return resumed.args[0]

    def run_next(self) -> None:
        wants_reply, lent, letter, recall = self._receive()
        complete = recall and partial(self.recalled.complete, recall)
        function, *args = unpack(letter, self.device, self, lent, self.inbox, complete)
        try:
            result = function(self, *args)
        except SpecMismatch as error:
            if not wants_reply:
                raise
            # If all ranks say so, none is left waiting, and they may stay.
            self._reply("misfit", str(error), type(error) is SpecMismatch)
        else:
            if wants_reply:
                self._answer(result)

    def _answer(self, value: Any) -> None:
        self._reply("done", *self.outbox.post([pack(value)]), self.usage())


def resume(rank: Rank, answer: Any) -> NoReturn:
    raise _Resumed(answer)


def abandon(rank: Rank) -> NoReturn:
    """Unwinds the paused job, if there is one."""
    raise _Abandoned


def serve(start: dict[str, Any], receive: Callable[[], Any], reply: Callable[..., None]) -> None:
    rank = Rank(start, receive, reply)
    with torch.inference_mode():
        while True:
            with suppress(_Abandoned):
                rank.run_next()
