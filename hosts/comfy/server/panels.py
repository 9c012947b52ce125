"""Keeps the nodes' panels up to date while a sampler runs."""

import time
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor

from ....core.cache.schedule import Schedule
from ....core.run.savings import Summary
from .report import Reporter

_PAUSE_SECONDS = 0.25
_MOST_SHARE = 0.005  # of the run's time, since a summary takes longer as the steps add up


class Run(Protocol):
    def summary(self) -> Summary: ...


class Live:
    def __init__(self, panels: Sequence[tuple[Reporter, Run]], sigmas: Sequence[float], reason: str) -> None:
        self._panels, self._schedule, self._reason, self._due = panels, Schedule(sigmas), reason, 0.0

    def predict(self, executor: Any, x: Tensor, timestep: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The outermost PREDICT_NOISE wrapper. It reads the sigma first, when that makes no one wait for the card."""
        sigma = float(timestep.flatten()[0])
        denoised = executor(x, timestep, *args, **kwargs)
        if (start := time.monotonic()) >= self._due:
            for reporter, run in self._panels:
                line, _, figures = run.summary()
                done = {"steps_done": self._schedule.step(sigma) + 1, "reason": self._reason}
                reporter.show({"summary": line, "notices": [], **figures, **done})
            self._due = start + max(_PAUSE_SECONDS, (time.monotonic() - start) / _MOST_SHARE)
        return denoised
