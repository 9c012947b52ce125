"""A rank that the pool has lent out, to run whole jobs by itself from another thread."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ..base.errors import RankError
from .jobs import Job, release_buffers
from .pickling import pack
from .rank import Rank
from .replies import ReplyQueue
from .wire import message_without_tensors, unpack
from .worker import Worker

_CANCEL_SECONDS = 1.5
"""A job that has not stopped so long after a cancel is ended with its process."""


class Lease:
    """Runs jobs on one rank, under the pool's supervision. A failure ends no other rank.

    Its holder's thread calls it, and hands it to `Pool.take_back` in the end.
    """

    def __init__(self, worker: Worker, freeze_seconds: float) -> None:
        self.worker = worker
        self._freeze_seconds = freeze_seconds
        self._replies = ReplyQueue(stop_ranks=self.kill)
        worker.events = self._replies.events
        self.is_recalled = False
        """Whether the rank is wanted back. Any thread may set this, and it cancels the job."""
        self.has_ended = threading.Event()

    def call(
        self, job: Job, device: torch.device, is_cancelled: Callable[[], bool] = lambda: False
    ) -> Any:
        """Run a job and return its result, or raise `RankError`.

        A job learns of a cancel from `Rank.is_asked_to_stop`, and should then return soon. Tensors
        from the rank's card arrive on `device`.
        """
        worker = self.worker
        deadline = None

        def watch_for_cancel() -> None:
            nonlocal deadline
            if deadline is None and (self.is_recalled or is_cancelled()):
                deadline = time.monotonic() + _CANCEL_SECONDS
                self._tell(_do_nothing)
            if deadline is not None and time.monotonic() > deadline:
                self.kill()
                raise RankError(f"Blockstride {worker} did not stop when it was cancelled.")

        (message,) = worker.outbox.post([pack(job)])
        worker.progress = b""
        self._replies.busy.add(worker)
        worker.send(message, wants_reply=True)
        reply = self._replies.wait_for_next(watch_for_cancel, self._freeze_seconds)
        result = unpack(reply.result, device)
        worker.outbox.release()
        return result

    def rest(self) -> None:
        """Give back the shared memory that the last result came through."""
        self._tell(release_buffers)

    def kill(self) -> None:
        """End the rank's process."""
        self.worker.failed = True
        self.worker.process.kill()

    def _tell(self, *job: Any) -> None:
        self.worker.send(message_without_tensors(pack(job)), wants_reply=False)


def _do_nothing(rank: Rank) -> None:
    """Be the request whose arrival cancels the job before it."""
