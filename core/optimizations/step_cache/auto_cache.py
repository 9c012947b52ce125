"""Auto Cache: skips whole model calls, so many as give the speed-up that the user asks for."""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ...base.errors import NotApplicable
from ...base.notices import Report
from ...comm.layout import Layout
from ...runtime.optimization import Optimization, Predict, Requirements
from .budget import Budget, affordable, fewest
from .forecaster import Forecaster
from .pacing import Pacing
from .plan import Plan
from .spacing import usual_pace
from .velocity import flow_time

if TYPE_CHECKING:  # its node imports this file when ComfyUI starts
    from ...runtime.workload import Workload

_POOR = 0.7  # the median error at which fewer steps tend to do as well
_LITTLE = 4 / 3  # below this speed-up the report says why
_NOISY_MOST, _NOISY_FEWEST = (
    1.6,
    14,
)  # the speed-up and the computed steps with which fresh noise is allowed for


class CallCache(Optimization):
    """Forecasts the model calls that its pacing leaves out."""

    name, unused, predicts = "cache", "skipped nothing", True

    def __init__(self, pacing: Pacing, workload: "Workload") -> None:
        self._pacing = pacing
        self._steps = max(workload.setup.steps, 1)
        self._forecaster = Forecaster(workload, pacing)

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        return self._forecaster.will_forecast(sigma, regime)

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        return self._forecaster.predict(x, sigma, regime, model)

    def summary(self, layout: Layout, all_stats: Sequence[Any]) -> Report:
        calls, computed = self._pacing.calls, self._pacing.computed
        errors = [self._forecaster.errors.get(step, math.nan) for step in range(self._steps)]
        figures = {
            "steps": self._steps,
            "skipped_steps": [
                step for step in range(self._steps) if step not in self._forecaster.errors
            ],
            "calls": calls,
            "computed_calls": computed,
            "speedup": calls / computed if computed else 1.0,
            "errors": [float(error) if math.isfinite(error) else None for error in errors],
        }
        notices = []
        if self._forecaster.has_unlike_calls:
            notices.append(
                "The sampler makes unlike calls at one sigma, as for tiles. Apply DBCache tells them apart."
            )
        return Report(f"computed {computed} of {calls} model calls", notices, figures)


@dataclass(frozen=True)
class AutoCacheSettings:
    speedup: float = 2.0
    plan: Plan | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.speedup < math.inf:
            raise ValueError(f"speedup is {self.speedup}. Set it to a number from 1 up.")


class AutoCache(CallCache):
    def __init__(self, settings: AutoCacheSettings, workload: "Workload") -> None:
        setup = workload.setup
        self._speedup = settings.speedup
        self._is_flow = workload.flow
        self._notices: list[str] = []
        pace = None
        if settings.plan:
            try:
                pace, self._notices = settings.plan.pace(setup)
                self._speedup = settings.plan.speedup
            except NotApplicable as error:
                self._notices = [
                    f"The plan was not used, because {error}. Tune Cache makes one for this run."
                ]
        self._planned = pace is not None
        times = [flow_time(sigma, workload.flow) for sigma in setup.sigmas]
        count = max(affordable(setup.steps, self._speedup), fewest(setup.steps))
        self._budget = Budget(pace or usual_pace(times, count), self._speedup, self._planned)
        super().__init__(self._budget, workload)
        self.requirements = Requirements(max(setup.steps, 1) / max(count, 1))

    def summary(self, layout: Layout, all_stats: Sequence[Any]) -> Report:
        line, notices, figures = super().summary(layout, all_stats)
        speedup = figures["speedup"]
        notices = [*self._notices, *(notices or self._why_slower(speedup))]
        line += f"{' by the plan' if self._planned else ''}, {speedup:.2f}x"
        errors = [error for error in figures["errors"] if error is not None]
        if errors and speedup > 1:
            line += f", forecasts off by about {statistics.median(errors):.0%}"
            if statistics.median(errors) > _POOR:
                notices.append(
                    "Forecasts were poor. Lower speedup, use Tune Cache, or compare with simply fewer steps."
                )
        if self._forecaster.adds_noise and speedup > 1 and not self._allows_for_noise(speedup):
            notices.append(
                "This sampler adds fresh noise, which can't be forecast, so details will differ from the plain run's. "
                "A sampler that adds none, such as euler or dpmpp_2m, keeps the picture."
            )
        if speedup < _LITTLE and not notices:
            fix = "Tune it for a higher speed-up" if self._planned else "Raise speedup"
            figures["advice"] = (
                f"Little was saved, since {self._speedup:.3g}x was asked of {self._steps} steps. {fix}."
            )
        return Report(line, notices, figures)

    def _why_slower(self, speedup: float) -> list[str]:
        calls, steps = self._budget.calls, self._steps
        if self._budget.limited and speedup < self._speedup:
            return [
                f"Of {steps} steps at least {fewest(steps)} must be computed, so {self._speedup:.3g}x is out of reach. "
                "Parallel Config speeds up every step, and Apply DBPrune skips parts of one."
            ]
        if self._budget.computed > max(calls / (0.9 * self._speedup), calls / self._speedup + 1):
            return [
                "More was computed than asked, because prompts, controls or sizes change during the run."
            ]
        return []

    def _allows_for_noise(self, speedup: float) -> bool:
        is_mild = speedup <= _NOISY_MOST and self._budget.computed >= _NOISY_FEWEST
        return self._is_flow and self._forecaster.can_centre and is_mild
