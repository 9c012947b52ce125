"""Keeps the nodes' panels up to date while a sampler runs."""

import time
from collections.abc import Mapping

from ....core.base.schedule import Schedule
from ....core.session.run import Run
from ..report import Reporter

_PAUSE_SECONDS = 0.25
_MOST_SHARE = 0.005  # of the run's time, since a summary takes longer as the steps add up


class Panels:
    def __init__(self, reporters: Mapping[str, Reporter], run: Run) -> None:
        self._reporters, self._run, self._due = reporters, run, 0.0
        self._schedule = Schedule(run.host.workload.setup.sigmas)

    def update(self, sigma: float) -> None:
        if self._reporters and (start := time.monotonic()) >= self._due:
            for name, reporter in self._reporters.items():
                line, _, figures = self._run.summary(name)
                figures.pop("advice", None)  # only a whole run shows that little was saved
                reporter.show(
                    {
                        "summary": line,
                        "notices": [],
                        **figures,
                        "steps_done": self._schedule.step(sigma) + 1,
                    }
                )
            self._due = start + max(_PAUSE_SECONDS, (time.monotonic() - start) / _MOST_SHARE)
