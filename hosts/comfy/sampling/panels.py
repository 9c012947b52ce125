"""Keeps the nodes' panels up to date while a sampler runs."""

import time
from collections.abc import Mapping

from ....core.base.schedule import Schedule
from ....core.session.run import Run
from ..report import Reporter

_MIN_PAUSE_SECONDS = 0.25
_MAX_TIME_SHARE = 0.005
"""The share of the run's time that updates may take. Summaries get slower as the steps add up."""


class Panels:
    """The panels that a browser shows for one run, by the name of their report."""

    def __init__(self, reporters: Mapping[str, Reporter], run: Run) -> None:
        self._reporters = reporters
        self._run = run
        self._schedule = Schedule(run.host.workload.setup.sigmas)
        self._next_update = 0.0

    def update(self, sigma: float) -> None:
        """Show the state after the prediction at this sigma, unless it is too soon for that."""
        if not self._reporters:
            return
        start = time.monotonic()
        if start < self._next_update:
            return
        steps_done = self._schedule.step(sigma) + 1
        for name, reporter in self._reporters.items():
            report = self._run.summary(name)
            report.figures.pop("advice", None)  # only a whole run shows that little was saved
            entry = {"summary": report.summary, "notices": [], **report.figures}
            reporter.show(entry | {"steps_done": steps_done})
        update_seconds = time.monotonic() - start
        self._next_update = start + max(_MIN_PAUSE_SECONDS, update_seconds / _MAX_TIME_SHARE)
