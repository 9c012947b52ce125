"""A rank as the host sees it: where its jobs go, what it has said, and whether it is frozen."""

import logging
import queue
import time
from collections import OrderedDict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from ..comm.mesh import Members
from .heartbeat import BEAT_SECONDS
from .messages import BEAT, DONE, ENDED, LOG, MISMATCH, PROGRESS, StartMessage
from .process import Process
from .remote_ranks import RemoteDevice
from .tensor_cache import CacheInstructions
from .wire import Inbox, Outbox, WireMessage

_REMEMBERED_TEXTS = 1000
_SILENT_AFTER_BEATS = 4


class Done(NamedTuple):
    """A job has returned."""

    worker: "Worker"
    result: WireMessage


class Mismatched(NamedTuple):
    """A job has raised a `SpecMismatch`, and its rank is ready for the next."""

    worker: "Worker"
    cause: str
    blames_spec: bool
    """Whether it was that very class. A subclass says that the ranks disagreed."""


class Failed(NamedTuple):
    """A rank can't go on."""

    worker: "Worker"
    kind: str
    """The name of the exception's class, if there was an exception."""
    cause: str
    trace: str = ""


Event = Done | Mismatched | Failed


class RankLog:
    """Passes the ranks' lines on to the host's log. What several ranks say is logged once."""

    def __init__(self) -> None:
        self._logged: OrderedDict[str, object] = OrderedDict()

    def write(self, worker: "Worker", level: int, text: str) -> None:
        """Log a rank's text, unless it has lately been logged. Any thread may call this."""
        if not text.strip():
            return
        # Of several threads with one text, only one finds its own token here.
        token = object()
        if self._logged.setdefault(text, token) is not token:
            return
        for line in text.rstrip().splitlines():
            printable = "".join(char if char.isprintable() else " " for char in line)
            logging.log(level, "Blockstride %s: %s", worker, printable)
        if len(self._logged) > _REMEMBERED_TEXTS:
            self._logged.popitem(last=False)


class Worker:
    """The host's handle on one rank. It is usable once it has been launched."""

    def __init__(self, device: str) -> None:
        self.device = device

    def launch(
        self,
        start: StartMessage,
        remote_device: RemoteDevice | None,
        events: queue.SimpleQueue[Event],
        log: RankLog,
    ) -> None:
        """Start the rank's process, whose replies and failures will go to `events`.

        It may replace a process that was killed.
        """
        self.number = start["number"]
        self.remote_device = remote_device
        """The other machine's device that the rank runs on, or None on this machine."""
        self.failed = False
        self.events = events
        """Where the rank's replies and failures go. A lease puts its own queue here."""
        self._launch = object()
        self.progress = b""
        """What the running job has last given to `Rank.report_progress`."""
        self._log = log
        self.inbox = Inbox()
        self.outbox = Outbox([] if remote_device else start["folders"])
        self.notes: dict[Any, Any] = {}
        """Whatever the host wants to remember about this process."""
        self.usage: dict[Any, int] = {}
        """What `Rank.usage` gave with the latest reply."""
        self.last_used = time.monotonic()
        """When the rank was started, or last given a job that it must answer."""
        self._has_replied = False
        self._owes_reply = False

        # What the heartbeats have told.
        self.last_heard = self.last_used
        self.last_progress = self.last_used
        self.in_collective = False
        self.code_location = ""

        deliver = partial(self._receive, self._launch)
        self.process: Process | RemoteDevice
        if remote_device:
            remote_device.start(start, deliver)
            self.process = remote_device
        else:
            self.process = Process(start, deliver)

    def __str__(self) -> str:
        return f"rank {self.number} on {self.device}"

    def state(self, busy: bool) -> str:
        """Return what the rank is doing, for users. `busy` says that a reply is still unread.

        A rank that has answered a cancelled run's last job is idle, though nobody has read that.
        """
        if self.failed:
            return "failed"
        if not (busy and self._owes_reply):
            return "idle"
        return "working" if self._has_replied else "starting"

    def send(
        self,
        job: WireMessage,
        wants_reply: bool,
        is_lent: bool = False,
        cache_instructions: CacheInstructions | None = None,
    ) -> None:
        """Queue a job for `Rank.run_next`. If it `is_lent`, the rank does not copy its tensors."""
        if wants_reply:
            self.last_used = time.monotonic()
            self.last_progress = self.last_used
            self._owes_reply = True
        # A request may hold only built-in types.
        plain_instructions = None if cache_instructions is None else tuple(cache_instructions)
        self.process.send((wants_reply, is_lent, job, plain_instructions))

    def _receive(self, launch: object, message: tuple[Any, ...]) -> None:
        """Handle a message from the rank, on the thread that has read it."""
        if launch is not self._launch:  # it is from a process that has been replaced
            return
        self.last_heard = time.monotonic()
        status, *fields = message
        if status == BEAT:
            makes_progress, self.in_collective, self.code_location = fields
            if makes_progress:
                self.last_progress = self.last_heard
        elif status == LOG:
            level, text = fields
            self._log.write(self, level, text)
        elif status == PROGRESS:
            (self.progress,) = fields
        else:
            self.events.put(self._record_reply(status, fields))

    def _record_reply(self, status: str, fields: list[Any]) -> Event:
        """Update the worker's state for a reply or a failure, and return it as an event."""
        event: Event
        if status == DONE:
            result, self.usage = fields
            event = Done(self, result)
        elif status == MISMATCH:
            event = Mismatched(self, *fields)
        elif status == ENDED:
            (cause,) = fields
            event = Failed(self, "", cause)
        else:
            event = Failed(self, *fields)
        if isinstance(event, Failed):
            self.failed = True
        self._has_replied = True
        self._owes_reply = False
        return event


class Freeze(NamedTuple):
    """A worker that has stopped making progress."""

    worker: Worker
    cause: str
    is_deadlock: bool = False
    """Whether all busy ranks are waiting for each other."""


def find_frozen(busy: Collection[Worker], seconds: float) -> Freeze | None:
    """Return a busy worker that has made no progress for so long, if there is one.

    A rank that waits in a collective is blamed only if all of them do.
    """
    now = time.monotonic()
    stalled = [worker for worker in busy if now - worker.last_progress > seconds]
    stalled.sort(key=lambda worker: worker.last_progress)
    for worker in stalled:
        if now - worker.last_heard > _SILENT_AFTER_BEATS * BEAT_SECONDS:
            return Freeze(worker, f"it froze, and gave no sign of life for {seconds:g} s")
        if not worker.in_collective:
            return Freeze(worker, f"it froze for {seconds:g} s at {worker.code_location}")
    if len(stalled) == len(busy):
        cause = f"it froze, and waited {seconds:g} s for ranks that sent nothing"
        return Freeze(stalled[0], cause, is_deadlock=True)
    return None


def members(workers: Iterable[Worker]) -> Members:
    """Return the workers' numbers and devices, by which ranks name a group."""
    return tuple((worker.number, worker.device) for worker in workers)
