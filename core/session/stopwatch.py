"""Times a run, and estimates how long it would have taken without Blockstride."""

import statistics
from collections import defaultdict

from ..optimizations.fast_attention.adaptive import SparseAttention


class Stopwatch:
    """The times of one run, in seconds. An evaluation takes as long as its model calls together."""

    def __init__(self, now: float) -> None:
        self._run_start = now
        self._last_call_end = now
        self.ranks_start = 0.0
        """The time spent on starting and measuring ranks."""
        self.restart()

    def restart(self) -> None:
        """Forget the calls so far. Their time then counts as loading."""
        self._first_call_start = 0.0
        self._seconds_by_evaluation: defaultdict[int, float] = defaultdict(float)
        self._step_by_evaluation: dict[int, int] = {}

    def note(self, evaluation: int, step: int, start: float, end: float) -> None:
        """Count a model call."""
        if not self._first_call_start:
            self._first_call_start = start
        self._last_call_end = end
        self._step_by_evaluation[evaluation] = step
        self._seconds_by_evaluation[evaluation] += end - start

    def figures(
        self, cache_gain: float, ranks_gain: float, sparse: SparseAttention | None
    ) -> dict[str, float]:
        """Return the report's times, given the speed-ups by the cache and by the ranks.

        The first evaluation also loads weights and proves the split. What it takes beyond a usual
        one counts as loading.
        """
        durations = list(self._seconds_by_evaluation.values())
        if not durations:
            return {}
        dense_seconds = self._dense_evaluation_seconds(sparse)
        warm_up = max(durations[0] - dense_seconds, 0)
        sampling = self._last_call_end - self._first_call_start - warm_up
        in_model = sum(durations) - warm_up
        in_dense_model = dense_seconds * len(durations) if sparse else in_model
        before_first_call = max(self._first_call_start - self._run_start - self.ranks_start, 0)
        return {
            "sampling_seconds": sampling,
            "plain_seconds": sampling - in_model + in_dense_model * cache_gain * ranks_gain,
            "loading_seconds": before_first_call + warm_up,
            "ranks_start_seconds": self.ranks_start,
        }

    def _dense_evaluation_seconds(self, sparse: SparseAttention | None) -> float:
        """Return how long an evaluation with dense attention takes, once the model is warm."""
        (_, first), *later = self._seconds_by_evaluation.items()
        if not later:
            return first
        if not sparse:
            return statistics.mean(seconds for _, seconds in later)
        dense = [
            seconds
            for evaluation, seconds in later
            if not sparse.is_sparse(self._step_by_evaluation[evaluation])
        ]
        if dense:
            return statistics.mean(dense)
        return min(first, statistics.mean(seconds for _, seconds in later) * sparse.step_gain)
