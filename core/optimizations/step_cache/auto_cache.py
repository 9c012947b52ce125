"""Auto Cache skips as many model calls as give the speed-up that the user asks for."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...base.errors import NotApplicable
from ...base.notices import Notice, Report
from ...base.wording import counted
from ...comm.layout import Layout
from ...runtime.optimization import Requirements
from .budget import MIN_SHARE_OF_SPEEDUP, Budget, affordable_calls, min_computed_steps
from .optimization import StepCache
from .plan import CachePlan
from .spacing import default_pace
from .velocity import flow_time

if TYPE_CHECKING:  # A node imports this file when ComfyUI starts.
    from ...runtime.workload import Workload

_POOR_MEDIAN_ERROR = 0.7
"""Above this error, simply running fewer steps tends to do as well."""
_LOW_SPEEDUP = 4 / 3
"""Below this speed-up, the report says why so little was saved."""

# Within these limits, centring makes up for the fresh noise that a sampler adds.
_MAX_SPEEDUP_WITH_NOISE = 1.6
_MIN_COMPUTED_WITH_NOISE = 14

_POOR_FORECASTS = Notice(
    "poor_forecasts",
    "Forecasts were poor. Lower speedup, use Tune Cache, or compare with simply fewer steps.",
)
_SAMPLER_ADDS_NOISE = Notice(
    "sampler_adds_noise",
    "This sampler adds fresh noise, which can't be forecast, so details will differ from the "
    "plain run's. A sampler that adds none, such as euler or dpmpp_2m, keeps the picture.",
)
_INPUTS_CHANGE = Notice(
    "inputs_change_during_run",
    "More was computed than asked, because prompts, controls or sizes change during the run.",
)


@dataclass(frozen=True)
class AutoCacheSettings:
    """The speed-up to reach, or a plan that is followed instead if it suits the run."""

    speedup: float = 2.0
    plan: CachePlan | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.speedup < math.inf:
            raise ValueError(f"speedup is {self.speedup}. Set it to a number from 1 up.")


class AutoCache(StepCache):
    """A step cache that is paced by a budget of computed calls."""

    def __init__(self, settings: AutoCacheSettings, workload: "Workload") -> None:
        setup = workload.setup
        self._target_speedup = settings.speedup
        self._is_flow = workload.flow
        self._plan_notices: list[Notice] = []

        pace = None
        if settings.plan:
            try:
                pace, self._plan_notices = settings.plan.pace(setup)
                self._target_speedup = settings.plan.speedup
            except NotApplicable as error:
                text = f"The plan was not used, because {error}. Tune Cache makes one for this run."
                self._plan_notices = [Notice("cache_plan_not_applicable", text)]
        self._is_planned = pace is not None

        affordable = affordable_calls(setup.steps, self._target_speedup)
        computed_steps = max(affordable, min_computed_steps(setup.steps))
        if pace is None:
            times = [flow_time(sigma, workload.flow) for sigma in setup.sigmas]
            pace = default_pace(times, computed_steps)

        self._budget = Budget(pace, self._target_speedup, self._is_planned)
        super().__init__(self._budget, workload)
        self.requirements = Requirements(gain=max(setup.steps, 1) / max(computed_steps, 1))

    def summary(self, layout: Layout, all_stats: Sequence[object]) -> Report:
        report = super().summary(layout, all_stats)
        figures = report.figures
        speedup = figures["speedup"]

        line = report.summary
        if self._is_planned:
            line += " by the plan"
        line += f", {speedup:.2f}x"

        notices = [*self._plan_notices, *report.notices]
        if not report.notices:
            notices += self._explain_missed_target(speedup)

        errors = [error for error in figures["errors"] if error is not None]
        if errors and speedup > 1:
            median_error = statistics.median(errors)
            line += f", forecasts off by about {median_error:.0%}"
            if median_error > _POOR_MEDIAN_ERROR:
                notices.append(_POOR_FORECASTS)

        if self._forecaster.adds_noise and speedup > 1 and not self._makes_up_for_noise(speedup):
            notices.append(_SAMPLER_ADDS_NOISE)

        if speedup < _LOW_SPEEDUP and not notices:
            fix = "Tune it for a higher speed-up" if self._is_planned else "Raise speedup"
            figures["advice"] = (
                f"Little was saved, since {self._target_speedup:.3g}x was asked of "
                f"{counted(self._steps, 'step')}. {fix}."
            )
        return Report(line, notices, figures)

    def _explain_missed_target(self, speedup: float) -> list[Notice]:
        """Return a notice that says why `speedup` is less than was asked for, if it is."""
        target = self._target_speedup
        if self._budget.is_out_of_reach and speedup < target:
            text = (
                f"Of {counted(self._steps, 'step')} at least "
                f"{min_computed_steps(self._steps)} must be "
                f"computed, so {target:.3g}x is out of reach. "
                "Parallel Config speeds up every step, and Apply DBPrune skips parts of one."
            )
            return [Notice("speedup_out_of_reach", text)]

        calls = self._budget.calls
        most_expected = max(calls / (MIN_SHARE_OF_SPEEDUP * target), calls / target + 1)
        if self._budget.computed > most_expected:
            return [_INPUTS_CHANGE]
        return []

    def _makes_up_for_noise(self, speedup: float) -> bool:
        return (
            self._is_flow
            and self._forecaster.can_centre
            and speedup <= _MAX_SPEEDUP_WITH_NOISE
            and self._budget.computed >= _MIN_COMPUTED_WITH_NOISE
        )
