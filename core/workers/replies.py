"""Waits for the ranks' replies, and turns a failure, a freeze or a timeout into one exception."""

import logging
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ..base.errors import CannotSend, RankError, RanksDisagreed, SpecMismatchOnRanks
from .jobs import Poll
from .worker import Done, Event, Failed, Mismatched, Worker, find_frozen

TIMED_OUT = "TimeoutError"
"""The `kind` of the `RankError` of a call that had a time limit and did not finish."""

_POLL_SECONDS = 0.05
_SAME_MISMATCH_SECONDS = 2
_ROOT_CAUSE_SECONDS = 1


class TimeLimit(NamedTuple):
    """How long replies may take."""

    seconds: float
    start: float
    """When the seconds began, by `time.monotonic`."""

    def has_passed(self) -> bool:
        return time.monotonic() - self.start > self.seconds


class ReplyQueue:
    """The replies that a pool's workers owe and have given."""

    def __init__(self, stop_ranks: Callable[[], None]) -> None:
        """`stop_ranks` is called when a failure leaves the ranks unusable."""
        self._stop_ranks = stop_ranks
        self.reset()

    def reset(self) -> None:
        """Start afresh. Whatever killed processes still report goes to the old queue."""
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        """Workers put their replies and failures here, from their own threads."""
        self.busy: set[Worker] = set()
        """The workers whose replies have not been read yet."""

    def wait_for_next(
        self,
        poll: Poll,
        freeze_seconds: float,
        time_limit: TimeLimit | None = None,
        job_count: int = 0,
    ) -> Done:
        """Return the next reply, or raise whatever a rank has met.

        `job_count` is the number of ranks that were given their jobs together, if any were.
        """
        while True:
            try:
                event = self.events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                stall = self._find_stall(freeze_seconds, time_limit)
                if stall:
                    raise self._handle_failure(stall) from None
                poll()
                continue
            if isinstance(event, Failed):
                raise self._handle_failure(event)
            if isinstance(event, Mismatched):
                raise self._handle_mismatch(event, is_first_reply=len(self.busy) == job_count)
            self.busy.remove(event.worker)
            return event

    def _find_stall(self, freeze_seconds: float, time_limit: TimeLimit | None) -> Failed | None:
        """Return the failure of a busy rank that is late or frozen, if there is one."""
        if time_limit and time_limit.has_passed():
            late = min(self.busy, key=lambda worker: worker.number)
            return Failed(late, TIMED_OUT, f"it gave no answer in {time_limit.seconds:g} s")
        freeze = find_frozen(self.busy, freeze_seconds)
        if freeze is None:
            return None
        # Ranks that wait for each other would reach the time limit too.
        kind = TIMED_OUT if time_limit and time_limit.seconds and freeze.is_deadlock else ""
        return Failed(freeze.worker, kind, f"{freeze.cause} (BLOCKSTRIDE_FREEZE_SECONDS)")

    def _handle_mismatch(self, mismatch: Mismatched, is_first_reply: bool) -> Exception:
        """Return the exception for a spec mismatch, and stop the ranks unless all have met it.

        If only some have, the others wait for an exchange that will never come.
        """
        self.busy.remove(mismatch.worker)
        with suppress(queue.Empty):
            while is_first_reply and self.busy:
                event = self.events.get(timeout=_SAME_MISMATCH_SECONDS)
                if not isinstance(event, Mismatched):
                    break
                self.busy.remove(event.worker)
        if self.busy or not is_first_reply:
            self._stop_ranks()
        if mismatch.blames_spec:
            return SpecMismatchOnRanks(mismatch.cause)
        return RanksDisagreed(mismatch.cause)

    def _handle_failure(self, failure: Failed) -> Exception:
        """Stop the ranks, and return the exception for the failure that began the trouble."""
        failure = self._root_cause(failure)
        self._stop_ranks()
        if failure.kind == "CannotSend":
            return CannotSend(failure.cause)
        if failure.kind == "RanksDisagreed":
            return RanksDisagreed(failure.cause)
        if failure.trace:
            logging.error("Blockstride %s: %s", failure.worker, failure.trace)
        cause = f"{failure.kind}: {failure.cause}" if failure.kind else failure.cause
        what = f"{failure.worker} failed: {cause.rstrip('.')}"
        message = f"Blockstride {what}. The next run starts fresh ranks."
        return RankError(message, failure.kind, what)

    def _root_cause(self, failure: Failed) -> Failed:
        """Look behind a failed exchange: the rank that broke it may say so a moment later."""
        with suppress(queue.Empty):
            while failure.kind == "ExchangeError":
                event = self.events.get(timeout=_ROOT_CAUSE_SECONDS)
                if isinstance(event, Failed) and event.worker is not failure.worker:
                    failure = event
        return failure
