"""Counts and times what the ranks do in one run, for the report."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..workers.worker import Worker
from .rank_jobs import RankReply


class RankStats:
    """The totals of a run. A *round* is the calls that the ranks make side by side."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.calls = 0
        self.calls_in_bands = 0
        self.most_busy_groups = 0
        """The most model groups that had work in one round."""
        self._rounds = 0
        self._idle_rounds = 0
        self._exchanged_bytes = 0
        self._seconds = 0.0
        self._overheads: list[float] = []
        self._compute_seconds = dict.fromkeys(workers, 0.0)
        self._memory_bytes = dict.fromkeys(workers, 0)

    @property
    def has_always_idled(self) -> bool:
        """Whether some rank had no work in each of the rounds."""
        return self._idle_rounds == self._rounds > 0

    def add_call(self, in_bands: bool) -> None:
        self.calls += 1
        if in_bands:
            self.calls_in_bands += 1

    def add_round(
        self, replies: Mapping[Worker, RankReply], busy_groups: int, seconds: float
    ) -> None:
        """Count a round that took so many seconds on the host's clock."""
        self._rounds += 1
        if len(replies) < len(self._compute_seconds):
            self._idle_rounds += 1
        self.most_busy_groups = max(self.most_busy_groups, busy_groups)
        self._seconds += seconds
        self._overheads.append(seconds - max(reply.seconds for reply in replies.values()))
        for worker, reply in replies.items():
            self._exchanged_bytes += reply.sent_bytes
            self._compute_seconds[worker] += reply.seconds - reply.waited_seconds
            self._memory_bytes[worker] = max(self._memory_bytes[worker], reply.memory_bytes)

    def counts(self) -> dict[str, int]:
        """Return the report's figures on calls and rounds."""
        return {
            "calls": self.calls,
            "calls_in_bands": self.calls_in_bands,
            "rounds": self._rounds,
            "exchanged_bytes": self._exchanged_bytes,
            "idle_rounds": self._idle_rounds,
        }

    def costs(self) -> dict[str, Any]:
        """Return the report's figures on time and memory. The lists have an entry for each rank."""
        compute_seconds = list(self._compute_seconds.values())
        return {
            "overhead_seconds": statistics.median(self._overheads or [0]),
            "compute_seconds": compute_seconds,
            "memory_bytes": list(self._memory_bytes.values()),
            "wait_seconds": [max(self._seconds - seconds, 0.0) for seconds in compute_seconds],
        }
