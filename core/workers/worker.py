"""A rank as the host sees it: where its jobs go, what it has said, and whether it is frozen."""

import logging
import queue
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

from ..comm.mesh import Members
from .heartbeat import BEAT_SECONDS
from .process import Deliver, Process
from .remote_ranks import Seat
from .wire import Inbox, Outbox

_REMEMBERED = 1000


class Log:
    """Passes ranks' lines on to the host's log, each once."""

    def __init__(self) -> None:
        self._said: OrderedDict[str, object] = OrderedDict()

    def say(self, worker: "Worker", level: int, text: str) -> None:
        mine = object()
        if text.strip() and self._said.setdefault(text, mine) is mine:
            for line in text.rstrip().splitlines():
                logging.log(
                    level,
                    "Blockstride %s: %s",
                    worker,
                    "".join(c if c.isprintable() else " " for c in line),
                )
            if len(self._said) > _REMEMBERED:
                self._said.popitem(last=False)


class Worker:
    def __init__(
        self, start: dict[str, Any], seat: Seat | None, events: "queue.SimpleQueue[Any]", log: Log
    ) -> None:
        """Replies and failures go to `events`."""
        self.launch(start, seat, events, log)

    def launch(
        self, start: dict[str, Any], seat: Seat | None, events: "queue.SimpleQueue[Any]", log: Log
    ) -> None:
        """Also in place of a process that was killed, with other `events`."""
        self.number: int = start["number"]
        self.device: str = start["device"]
        self.seat, self.failed, self._events, self._log = seat, False, events, log
        self.inbox, self.outbox = Inbox(), Outbox([] if seat else start["folders"])
        self.notes: dict[Any, Any] = {}
        """What the host knows about this process."""
        self.usage: dict[Any, int] = {}
        """As of its latest reply."""
        self.last_used = time.monotonic()
        """When it was started, or last given a job that it must answer."""
        self._heard = self._worked = self.last_used
        self._waits, self._place, self._answered, self._owes = False, "", False, False
        run: Callable[[dict[str, Any], Deliver], Process | Seat] = seat.start if seat else Process
        self.process = run(start, partial(self._receive, events))

    def __str__(self) -> str:
        return f"rank {self.number} on {self.device}"

    def state(self, busy: bool) -> str:
        """A rank that has answered a cancelled run's last job is idle, though nobody has read the answer."""
        if self.failed or not (busy and self._owes):
            return "failed" if self.failed else "idle"
        return "working" if self._answered else "starting"

    def send(self, wants_reply: bool, lent: bool, letter: Any, recall: Any = None) -> None:
        if wants_reply:
            self._worked = self.last_used = time.monotonic()
            self._owes = True
        self.process.send((wants_reply, lent, letter, recall and tuple(recall)))

    def _receive(self, events: Any, message: tuple[Any, ...]) -> None:
        if events is not self._events:
            return
        (status, *rest), self._heard = message, time.monotonic()
        if status == "beat":
            working, self._waits, self._place = rest
            self._worked = self._heard if working else self._worked
        elif status == "log":
            self._log.say(self, *rest)
        else:
            self.failed, self._answered = self.failed or status not in ("done", "misfit"), True
            self.usage, self._owes = rest[1] if status == "done" else self.usage, False
            events.put((self, "failed", "", *rest, "") if status == "ended" else (self, *message))

    @staticmethod
    def frozen(busy: Collection["Worker"], seconds: float) -> tuple["Worker", str] | None:
        """One that has got nowhere for so long, and how. A rank that waits for the others is not the one to blame."""
        now = time.monotonic()
        still = sorted(
            (worker for worker in busy if now - worker._worked > seconds),
            key=lambda worker: worker._worked,
        )
        silent = [worker for worker in busy if now - worker._heard > 4 * BEAT_SECONDS]
        for worker in still:
            if worker in silent:
                return worker, f"it froze, and gave no sign of life for {seconds:g} s"
            if not worker._waits:
                return worker, f"it froze for {seconds:g} s at {worker._place}"
        if len(still) == len(busy):
            return still[0], f"it froze, and waited {seconds:g} s for ranks that sent nothing"
        return None


def members(workers: Iterable[Worker]) -> Members:
    return tuple((worker.number, worker.device) for worker in workers)
