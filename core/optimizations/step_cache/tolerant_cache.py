"""Accelerate's cache skips model calls for as long as the picture stays within a tolerance."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...base.notices import Report
from ...comm.layout import Layout
from ...runtime.optimization import Requirements
from .optimization import StepCache
from .tolerance import Tolerance
from .velocity import flow_time

if TYPE_CHECKING:
    from ...runtime.workload import Workload

# These are for the planner, which can't wait to see how smooth the model is.
_TYPICAL_GAIN = 2.0
_TYPICAL_MIN_COMPUTED_STEPS = 6

_WINDOW_CYCLE_STEPS = 4
"""Moving context windows show their jumps within so many steps. One calm step says nothing."""


class TolerantCache(StepCache):
    """A step cache that is paced by a tolerance."""

    def __init__(self, settings: float, workload: "Workload") -> None:
        """The only setting is the tolerance: the least PSNR against the plain run, in dB."""
        self._min_psnr = settings
        times = [flow_time(sigma, workload.flow) for sigma in workload.setup.sigmas]
        num_measurements = _WINDOW_CYCLE_STEPS if workload.windows_move else 1
        self._tolerance = Tolerance(self._min_psnr, times, num_measurements)
        super().__init__(self._tolerance, workload)

        possible_gain = max(workload.setup.steps / _TYPICAL_MIN_COMPUTED_STEPS, 1)
        self.requirements = Requirements(gain=min(possible_gain, _TYPICAL_GAIN))

    def summary(self, layout: Layout, all_stats: Sequence[object]) -> Report:
        report = super().summary(layout, all_stats)
        estimated_psnr = self._tolerance.estimated_psnr
        figures = report.figures | {
            "tolerance_psnr": self._min_psnr,
            "estimated_psnr": estimated_psnr if math.isfinite(estimated_psnr) else None,
            "adds_noise": self._forecaster.adds_noise,
        }
        return Report(f"{report.summary}, {figures['speedup']:.2f}x", report.notices, figures)
