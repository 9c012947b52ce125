"""Auto Cache: skips whole model calls. A `Budget` says when, and `Velocities` what stands in."""

import math
import statistics
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from ..cache.budget import Budget, affordable, fewest
from ..cache.noise import FreshNoise
from ..cache.plan import Plan
from ..cache.schedule import Schedule, same_sigma
from ..cache.spacing import clock, usual_pace
from ..cache.velocity import Velocities, flow_time
from ..parallel.layout import Layout
from ..plans import Unsuited
from ..run.call import is_another_latent
from ..run.technique import Offer, Predict, Summary, Technique

if TYPE_CHECKING:  # its node imports this file when ComfyUI starts
    from ..run.workload import Workload

# These call the model once a step, add no noise, and move the latent by about the step size times each velocity.
# lms and ipndm_v lean on older velocities so hard that a correction does harm.
CORRECTED = {"euler", "res_multistep", "dpmpp_2m", "ipndm", "deis", "gradient_estimation", "unipc", "unipc_bh2"}
_POOR = 0.7  # the median error at which fewer steps tend to do as well
_LITTLE = 4 / 3  # below this speed-up the report says why
_NOISY_MOST, _NOISY_FEWEST = 1.6, 14  # the speed-up and the computed steps with which fresh noise is allowed for


@dataclass(frozen=True)
class AutoCacheSettings:
    speedup: float = 2.0
    plan: Plan | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.speedup < math.inf:
            raise ValueError(f"speedup is {self.speedup}. Set it to a number from 1 up.")


class AutoCache(Technique):
    name, unused, predicts = "cache", "skipped nothing", True

    def __init__(self, settings: AutoCacheSettings, workload: "Workload") -> None:
        setup, flow = workload.setup, workload.flow
        self._schedule, self._speedup = Schedule(setup.sigmas), settings.speedup
        self._notices: list[str] = []
        self._kind = flow, setup.sampler in CORRECTED, workload.streams
        pace = None
        if settings.plan:
            try:
                pace, self._notices = settings.plan.pace(setup)
                self._speedup = settings.plan.speedup
            except Unsuited as error:
                self._notices = [f"The plan was not used, because {error}. Tune Cache makes one for this run."]
        if setup.sampler == "dpm_adaptive":
            self._notices.append("dpm_adaptive picks its own steps, and may take more of them among forecasts.")
        self._planned = pace is not None
        times = [flow_time(sigma, flow) for sigma in setup.sigmas]
        count = max(affordable(setup.steps, self._speedup), fewest(setup.steps))
        self._clock = clock(times)
        self._budget = Budget(pace or usual_pace(times, count), self._speedup, self._planned)
        self._velocities = Velocities(*self._kind)
        self._noise = None if setup.sampler in CORRECTED or self._speedup == 1 else FreshNoise(flow)
        self._moves, self.offer = workload.moves_calls, Offer(max(setup.steps, 1) / max(count, 1))
        self._forgiving = flow or "sde" not in setup.sampler  # measured: otherwise the picture is lost even at 1.5x
        self._before: tuple[Tensor, float, float, Any] | None = None
        self._errors: dict[int, float] = {}
        self._off = False

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        continues = self._before is not None and self._before[3][1] == regime and not self._off and sigma > 0
        return continues and bool(self._velocities) and not self._budget.is_due

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        """The first prediction is judged. No forecast spans a change of `regime`."""
        position = self._schedule.position(sigma)
        step = min(int(position), self._schedule.steps - 1)
        if breaks := self._breaks(x, sigma, position, (x.shape, regime)):
            self._velocities = Velocities(*self._kind)
        self._moves &= position == self._budget.calls  # with several calls a step, their weights are unknown
        if self._noise and not self._off:
            self._noise.measure(x, sigma)
            if breaks or not self._moves:
                self._noise.forget()
        if self._velocities and not self._budget.is_due:
            denoised = self._forecast(x, sigma, position)
        else:
            denoised = self._compute(x, sigma, position, model)
            self._errors[step] = self._velocities.error
            self._budget.spend(position, self._velocities.error)
        if self._noise and not self._off:
            self._noise.remember(x, sigma, denoised[0])
        return denoised

    def _forecast(self, x: Tensor, sigma: float, position: float) -> Tensor:
        self._budget.skip()
        self.has_forecast = True
        noise = self._noise if self._noise and self._noise.is_added else None
        denoised = self._velocities.forecast(x, sigma, self._place(position), noisy=noise is not None)
        if noise:
            noise.skip(x, sigma, self._next_sigma(position), denoised)
        return denoised

    def _compute(self, x: Tensor, sigma: float, position: float, model: Predict) -> Tensor:
        if sigma <= 0 or self._speedup == 1 or self._off:
            return model(x, sigma)
        next_sigma = self._next_sigma(position)
        if self._noise and self._noise.is_pending:
            x, sigma = self._noise.centre(x, sigma, next_sigma)
        denoised = self._velocities.observe(x, sigma, self._place(position), model(x, sigma), next_sigma)
        return self._noise.mend(denoised) if self._noise else denoised

    def _place(self, position: float) -> float:
        return float(np.interp(position, range(len(self._clock)), self._clock))

    def _next_sigma(self, position: float) -> float:
        return self._schedule.sigmas[min(int(position) + 1, self._schedule.steps)]

    def _breaks(self, x: Tensor, sigma: float, position: float, regime: Hashable) -> bool:
        """Whether this call does not continue the one before."""
        before, self._before = self._before, (x, sigma, position, regime)
        if before is None or self._off:
            return False
        old_x, old_sigma, old_position, old_regime = before
        if self._budget.calls == 1 and same_sigma(sigma, old_sigma):
            self._off = regime != old_regime or is_another_latent(x, old_x)
        return self._off or regime != old_regime or position < old_position - 1 or sigma <= 0

    def summary(self, layout: Layout, accounts: Sequence[Any]) -> Summary:
        budget, steps, notices = self._budget, self._schedule.steps, list(self._notices)
        speedup = budget.calls / budget.computed if budget.computed else 1.0
        if self._off:
            notices.append("The sampler makes unlike calls at one sigma, as for tiles. Apply DBCache tells them apart.")
        elif budget.limited and speedup < self._speedup:
            notices.append(
                f"Of {steps} steps at least {fewest(steps)} must be computed, so {self._speedup:.3g}x is out of reach. "
                "Parallel Config speeds up every step, and Apply DBPrune skips parts of one."
            )
        elif budget.computed > max(budget.calls / (0.9 * self._speedup), budget.calls / self._speedup + 1):
            notices.append("More was computed than asked, because prompts, controls or sizes change during the run.")
        line = f"computed {budget.computed} of {budget.calls} model calls{' by the plan' * self._planned}"
        errors = [self._errors.get(step, math.nan) for step in range(steps)]
        figures = {"steps": steps, "skipped_steps": [step for step in range(steps) if step not in self._errors]}
        counts = {"calls": budget.calls, "computed_calls": budget.computed, "speedup": speedup}
        measured: dict[str, Any] = {"errors": [error if math.isfinite(error) else None for error in errors]}
        finite = list(filter(math.isfinite, errors)) if speedup > 1 else []
        missed = f", forecasts off by about {statistics.median(finite):.0%}" if finite else ""
        if finite and statistics.median(finite) > _POOR:
            notices.append("Forecasts were poor. Lower speedup, use Tune Cache, or compare with simply fewer steps.")
        allowed_for = self._moves and self._forgiving and speedup <= _NOISY_MOST and budget.computed >= _NOISY_FEWEST
        if self._noise and self._noise.is_added and speedup > 1 and not allowed_for:
            notices.append(
                "This sampler adds fresh noise, which can't be forecast, so details will differ from the plain run's. "
                "A sampler that adds none, such as euler or dpmpp_2m, keeps the picture."
            )
        if speedup < _LITTLE and not notices:
            fix = "Tune it for a higher speed-up" if self._planned else "Raise speedup"
            measured["advice"] = f"Little was saved, since {self._speedup:.3g}x was asked of {steps} steps. {fix}."
        return f"{line}, {speedup:.2f}x{missed}", notices, {**figures, **counts, **measured}
