"""Accelerate's cache: it skips whole model calls for as long as the picture stays within a tolerance."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ...base.notices import Report
from ...comm.layout import Layout
from ...runtime.optimization import Requirements
from .auto_cache import CallCache
from .tolerance import Tolerance
from .velocity import flow_time

if TYPE_CHECKING:
    from ...runtime.workload import Workload

_USUAL_GAIN = 2.0  # for the planner, which can't wait to see how smooth the model is
_USUALLY_COMPUTED = 6
_WINDOW_CYCLE = 4  # steps over which moving context windows show their jumps, which one calm step says nothing about


class TolerantCache(CallCache):
    def __init__(self, settings: float, workload: "Workload") -> None:
        """The setting is the tolerance: the least PSNR against the plain run, in dB."""
        self._decibels = settings
        times = [flow_time(sigma, workload.flow) for sigma in workload.setup.sigmas]
        self._tolerance = Tolerance(settings, times, _WINDOW_CYCLE if workload.windows_move else 1)
        super().__init__(self._tolerance, workload)
        self.requirements = Requirements(
            min(max(workload.setup.steps / _USUALLY_COMPUTED, 1), _USUAL_GAIN)
        )

    def summary(self, layout: Layout, all_stats: Sequence[Any]) -> Report:
        line, notices, figures = super().summary(layout, all_stats)
        estimate = self._tolerance.decibels
        figures["tolerance_psnr"] = self._decibels
        figures["estimated_psnr"] = estimate if math.isfinite(estimate) else None
        figures["adds_noise"] = self._forecaster.adds_noise
        return Report(f"{line}, {figures['speedup']:.2f}x", notices, figures)
