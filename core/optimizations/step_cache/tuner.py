"""Finds a cache plan by real runs.

A replay proposes the steps, runs on the tuning seeds choose among the proposals, and a run on one
more seed, which is held out from both, scores the choice.
"""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...base.metrics import IDENTICAL
from ...base.notices import Notice
from ...base.plan_format import SamplingSetup
from .budget import MIN_COMPUTED_STEPS, min_computed_steps
from .plan import CachePlan
from .search import Replay, Tracks
from .velocity import flow_time

_CURVE_SPEEDUPS = (1.5, 2.0, 3.0, 4.0)
_MAX_PROPOSALS = 4
"""A replay proposes at most so many plans. Only the estimate of the progress uses this."""


class Sampling(Protocol):
    """Runs the user's model, prompts and sampler.

    Seeds count from 0. A score is the PSNR against the plain run with the same seed.
    """

    def record(self, seed: int) -> Tracks:
        """Make the plain run, and return its recording."""

    def planned(self, seed: int, plan: CachePlan) -> float:
        """Return the score of a run with this plan."""

    def shortened(self, seed: int, steps: int) -> float:
        """Return the score of a run that has only so many steps, and no cache."""

    def progress(self, done: int, total: int) -> None:
        """Show how many steps are done of those expected, and raise if the user has cancelled."""


@dataclass(frozen=True)
class ScoredPlan:
    """A plan, with its score on the held-out seed."""

    plan: CachePlan
    psnr: float
    fewer_steps: float
    """The score of simply running as many steps as the plan computes."""


class TuningResult(NamedTuple):
    """What Tune Cache has found."""

    chosen: ScoredPlan
    curve: list[ScoredPlan]
    """Every scored plan that skips a step, by rising speed-up."""
    notices: list[Notice]


class Tuner:
    """Tunes a plan for one model, sampler and schedule."""

    _replay: Replay
    """It exists once the plain runs are recorded."""

    def __init__(self, sampling: Sampling, setup: SamplingSetup, flow: bool, seeds: int) -> None:
        """`seeds` is the number of tuning seeds. The next one is held out."""
        if not setup.has_falling_sigmas or setup.steps <= MIN_COMPUTED_STEPS:
            raise ValueError(
                "Tune Cache needs four steps or more, with falling sigmas. "
                f"This run has {max(setup.steps, 0)}."
            )
        self._sampling = sampling
        self._setup = setup
        self._flow = flow
        self._tuning_seeds = range(seeds)
        self._held_out_seed = seeds
        self._scored_by_count: dict[int, ScoredPlan] = {}
        """The best plan so far for each number of computed steps."""
        self._steps_done = 0
        self._steps_expected = 0

    def tune(self, speedup: float, floor: float) -> TuningResult:
        """Find the best plan for `speedup` or, given a PSNR `floor`, the fastest that keeps it."""
        steps = self._setup.steps
        target_count = self._count_for(speedup)
        curve_counts = {self._count_for(point) for point in _CURVE_SPEEDUPS} - {steps}
        self._steps_expected = self._estimate_steps(sum(curve_counts), target_count)

        self._replay = self._record_plain_runs()
        plain_plan = CachePlan(self._setup, range(steps))
        self._scored_by_count[steps] = ScoredPlan(plain_plan, IDENTICAL, IDENTICAL)
        for count in sorted(curve_counts, reverse=True):
            self._find_plan(count)

        if floor:
            chosen = self._fastest_above(floor)
        else:
            chosen = self._find_plan(target_count, thorough=True)
        self._sampling.progress(self._steps_done, self._steps_done)

        counts = sorted(self._scored_by_count.keys() - {steps}, reverse=True)
        curve = [self._scored_by_count[count] for count in counts]
        return TuningResult(chosen, curve, self._notices_for(chosen, speedup, floor))

    def _count_for(self, speedup: float) -> int:
        """Return how many steps a plan with this speed-up computes."""
        steps = self._setup.steps
        return max(round(steps / speedup), min_computed_steps(steps))

    def _estimate_steps(self, curve_steps: int, target_count: int) -> int:
        """Return about how many steps all runs together will compute."""
        num_seeds = len(self._tuning_seeds)
        recording = (num_seeds + 1) * self._setup.steps
        # Scoring takes two runs: one with the plan, and one with simply fewer steps.
        scoring = 2 * (curve_steps + target_count)
        choosing = _MAX_PROPOSALS * num_seeds * target_count
        return recording + scoring + choosing

    def _record_plain_runs(self) -> Replay:
        """Make the plain run for every seed, and return a replay of those for the tuning seeds."""
        runs = []
        for seed in (*self._tuning_seeds, self._held_out_seed):
            self._announce_run(self._setup.steps)
            runs.append(self._sampling.record(seed))
        tuning_runs = runs[:-1]
        velocities = [track for run in tuning_runs for track in run.velocities]
        pictures = [track for run in tuning_runs for track in run.pictures]
        times = [flow_time(sigma, self._flow) for sigma in self._setup.sigmas]
        return Replay(times, velocities, pictures, corrects=runs[0].is_like_euler)

    def _announce_run(self, steps: int) -> None:
        """Report the progress before a run that computes so many steps. This raises on Cancel."""
        self._steps_expected = max(self._steps_expected, self._steps_done + steps)
        self._sampling.progress(self._steps_done, self._steps_expected)
        self._steps_done += steps

    def _score(self, seed: int, plan: CachePlan) -> float:
        self._announce_run(len(plan.computed))
        return self._sampling.planned(seed, plan)

    def _mean_tuning_score(self, plan: CachePlan) -> float:
        return statistics.fmean(self._score(seed, plan) for seed in self._tuning_seeds)

    def _find_plan(self, count: int, thorough: bool = False) -> ScoredPlan:
        """Find and score a plan that computes `count` steps.

        A quick search takes the replay's first proposal. A thorough one runs every proposal,
        Auto Cache's own choice included.
        """
        known = self._scored_by_count.get(count)
        if known and (count == self._setup.steps or not thorough):
            return known

        proposals = self._replay.proposals(count, poll=lambda: self._announce_run(0))
        plans = [CachePlan(self._setup, steps) for steps in proposals]
        plan = plans[0]
        if thorough and len(plans) > 1:
            plan = max(plans, key=self._mean_tuning_score)

        if known is None:
            self._announce_run(count)
            fewer_steps_psnr = self._sampling.shortened(self._held_out_seed, count)
        elif known.plan == plan:
            return known
        else:
            fewer_steps_psnr = known.fewer_steps
        scored = ScoredPlan(plan, self._score(self._held_out_seed, plan), fewer_steps_psnr)
        self._scored_by_count[count] = scored
        return scored

    def _fastest_above(self, floor: float) -> ScoredPlan:
        """Return the fastest plan that keeps `floor`, by a bisection that starts from the curve."""
        failing = min_computed_steps(self._setup.steps) - 1
        passing = self._setup.steps
        while passing - failing > 1:
            count = self._count_to_try(failing, passing)
            if self._keeps_floor(self._find_plan(count), floor):
                passing = count
            else:
                failing = count
        return self._scored_by_count[passing]

    def _count_to_try(self, failing: int, passing: int) -> int:
        """Return a count near the middle of the two, and one that is already scored if possible."""
        middle = (failing + passing) / 2
        scored = [count for count in self._scored_by_count if failing < count < passing]
        return min(scored, key=lambda count: abs(count - middle), default=math.ceil(middle))

    def _keeps_floor(self, scored: ScoredPlan, floor: float) -> bool:
        """Return whether a plan reaches `floor` on the held-out seed and on every tuning seed."""
        return scored.psnr >= floor and all(
            self._score(seed, scored.plan) >= floor for seed in self._tuning_seeds
        )

    def _notices_for(self, chosen: ScoredPlan, speedup: float, floor: float) -> list[Notice]:
        steps = self._setup.steps
        min_count = min_computed_steps(steps)
        notices: list[Notice] = []
        if floor and chosen.plan.speedup == 1:
            text = f"No plan that skips a step keeps {floor:g} dB. Lower psnr_floor."
            notices.append(Notice("psnr_floor_out_of_reach", text))
        if not floor and round(steps / speedup) < min_count:
            text = (
                f"Of {steps} steps {min_count} must be computed, so {speedup:g}x is out of reach."
            )
            notices.append(Notice("speedup_out_of_reach", text))
        if chosen.fewer_steps > chosen.psnr:
            text = f"Simply running {len(chosen.plan.computed)} steps comes closer than this plan."
            notices.append(Notice("fewer_steps_beat_plan", text))
        return notices
