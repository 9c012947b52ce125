"""A rank: it runs the jobs that it is sent, in order."""

import os
from collections.abc import Callable, Hashable
from typing import Any

import torch

from ..parallel.group import Group
from .wire import Inbox, Outbox, pack, unpack

Members = tuple[tuple[int, str], ...]
"""The number and device of each rank in a group."""


class Rank:
    """The first argument of every job."""

    def __init__(self, number: int, device: str, folders: list[str]) -> None:
        self.number, self.device = number, torch.device(device)
        self.inbox, self.outbox = Inbox(), Outbox(folders)
        self.kept: dict[Hashable, Any] = {}
        """What jobs leave for later ones."""
        self._folder = folders[-1]
        self._groups: dict[Members, Group] = {}

    @property
    def sent(self) -> int:
        """The bytes that it has sent to other ranks."""
        return sum(group.sent for group in self._groups.values())

    def group(self, members: Members) -> Group:
        """Forms the group on first use, which every member must then do."""
        if members not in self._groups:
            self._groups[members] = Group(os.path.join(self._folder, "store"), dict(members), self.number)
        return self._groups[members]


def serve(start: dict[str, Any], receive: Callable[[], Any], reply: Callable[..., None]) -> None:
    rank = Rank(start["number"], start["device"], start["folders"])

    def run(wants_reply: bool, lent: bool, letter: Any) -> None:
        function, *args = unpack(letter, rank.device, rank, lent, rank.inbox)
        result = function(rank, *args)
        if wants_reply:
            reply("done", *rank.outbox.post([pack(result)]))

    with torch.inference_mode():
        while True:
            run(*receive())
