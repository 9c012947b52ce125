"""The optimization that Auto Cache and Accelerate's cache both extend."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ...base.notices import Notice, Report
from ...base.wording import counted
from ...comm.layout import Layout
from ...runtime.optimization import Optimization, Predict
from .forecaster import Forecaster
from .pacing import Pacing

if TYPE_CHECKING:  # A node imports this file when ComfyUI starts.
    from ...runtime.workload import Workload

_UNLIKE_CALLS = Notice(
    "unlike_calls_at_one_sigma",
    "The sampler makes unlike calls at one sigma, as for tiles. Apply DBCache tells them apart.",
)


class StepCache(Optimization):
    """Forecasts the model calls that its pacing leaves out."""

    name = "cache"
    unused = "skipped nothing"
    predicts = True

    def __init__(self, pacing: Pacing, workload: "Workload") -> None:
        self._pacing = pacing
        self._steps = max(workload.setup.steps, 1)
        self._forecaster = Forecaster(workload, pacing)

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        return self._forecaster.will_forecast(sigma, regime)

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        return self._forecaster.predict(x, sigma, regime, model)

    def summary(self, layout: Layout, all_stats: Sequence[object]) -> Report:
        calls = self._pacing.calls
        computed = self._pacing.computed
        error_by_step = self._forecaster.error_by_step
        errors = [error_by_step.get(step, math.nan) for step in range(self._steps)]
        figures = {
            "steps": self._steps,
            "skipped_steps": [step for step in range(self._steps) if step not in error_by_step],
            "calls": calls,
            "computed_calls": computed,
            "speedup": calls / computed if computed else 1.0,
            "errors": [float(error) if math.isfinite(error) else None for error in errors],
        }
        notices: list[Notice] = []
        if self._forecaster.has_unlike_calls:
            notices.append(_UNLIKE_CALLS)
        summary = f"computed {computed} of {counted(calls, 'model call')}"
        return Report(summary, notices, figures)
