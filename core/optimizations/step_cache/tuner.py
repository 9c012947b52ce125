"""Finds a plan by real runs: a replay proposes the steps, the tuning seeds choose, and one more seed scores."""

import math
import statistics
from dataclasses import dataclass
from typing import Protocol

from ...base.metrics import IDENTICAL
from ...base.plan_format import Setup
from .budget import fewest
from .plan import Plan
from .search import Replay, Tracks
from .velocity import flow_time

_CURVE = 1.5, 2.0, 3.0, 4.0


class Sampling(Protocol):
    """The user's model, prompts and sampler. Seeds count from 0, and scores are against that seed's plain run."""

    def record(self, seed: int) -> Tracks:
        """Make the plain run."""

    def planned(self, seed: int, plan: Plan) -> float: ...

    def shortened(self, seed: int, steps: int) -> float: ...

    def progress(self, done: int, total: int) -> None:
        """Expects so many steps in all. It raises on Cancel."""


@dataclass(frozen=True)
class Point:
    plan: Plan
    psnr: float
    fewer_steps: float
    """The score of simply running as many steps as the plan computes."""


class Tuner:
    def __init__(self, sampling: Sampling, setup: Setup, flow: bool, seeds: int) -> None:
        """The seed after the last of `seeds` has no say in which steps a plan computes."""
        if not setup.falls or setup.steps <= 3:
            raise ValueError(
                f"Tune Cache needs four steps or more, with falling sigmas. This run has {max(setup.steps, 0)}."
            )
        self._sampling, self._setup, self._flow, self._seeds = sampling, setup, flow, seeds
        self._points: dict[int, Point] = {}
        self._done = self._expected = 0

    def tune(self, speedup: float, floor: float) -> tuple[Point, list[Point], list[str]]:
        """The chosen point, the curve and notices. A `floor` above 0 goes before `speedup`."""
        steps, notices = self._setup.steps, []
        counts = sorted({self._count(one) for one in _CURVE} - {steps}, reverse=True)
        self._expected = (
            (self._seeds + 1) * steps
            + 2 * sum(counts)
            + (2 + 4 * self._seeds) * self._count(speedup)
        )
        tracks = []
        for seed in range(self._seeds + 1):
            self._advance(steps)
            tracks.append(self._sampling.record(seed))
        velocities = [track for run in tracks[:-1] for track in run.velocities]
        pictures = [track for run in tracks[:-1] for track in run.pictures]
        times = [flow_time(sigma, self._flow) for sigma in self._setup.sigmas]
        self._replay = Replay(times, velocities, pictures, tracks[0].is_like_euler)
        self._points[steps] = Point(Plan(self._setup, range(steps)), IDENTICAL, IDENTICAL)

        for count in counts:
            self._measure(count)
        if floor:
            chosen = self._fastest_above(floor)
            if chosen.plan.speedup == 1:
                notices.append(f"No plan that skips a step keeps {floor:g} dB. Lower psnr_floor.")
        else:
            chosen = self._measure(self._count(speedup), thorough=True)
            if round(steps / speedup) < fewest(steps):
                notices.append(
                    f"Of {steps} steps {fewest(steps)} must be computed, so {speedup:g}x is out of reach."
                )
        if chosen.fewer_steps > chosen.psnr:
            notices.append(
                f"Simply running {len(chosen.plan.computed)} steps comes closer than this plan."
            )
        self._sampling.progress(self._done, self._done)
        return (
            chosen,
            [self._points[count] for count in sorted(self._points, reverse=True)[1:]],
            notices,
        )

    def _count(self, speedup: float) -> int:
        return max(round(self._setup.steps / speedup), fewest(self._setup.steps))

    def _advance(self, steps: int) -> None:
        self._expected = max(self._expected, self._done + steps)
        self._sampling.progress(self._done, self._expected)
        self._done += steps

    def _score(self, seed: int, plan: Plan) -> float:
        self._advance(len(plan.computed))
        return self._sampling.planned(seed, plan)

    def _measure(self, count: int, thorough: bool = False) -> Point:
        """A quick point takes the replay's word. A thorough one runs every proposal, and Auto Cache's own choice."""
        known = self._points.get(count)
        if known and (count == self._setup.steps or not thorough):
            return known
        plans = [
            Plan(self._setup, steps)
            for steps in self._replay.proposals(count, lambda: self._advance(0))
        ]
        plan, seeds = plans[0], range(self._seeds)
        if thorough and len(plans) > 1:
            plan = max(
                plans, key=lambda plan: statistics.fmean(self._score(seed, plan) for seed in seeds)
            )
        if known is None:
            self._advance(count)
        fewer = known.fewer_steps if known else self._sampling.shortened(self._seeds, count)
        if known is None or known.plan != plan:
            self._points[count] = Point(plan, self._score(self._seeds, plan), fewer)
        return self._points[count]

    def _fastest_above(self, floor: float) -> Point:
        """A bisection, which starts from the curve. The floor must hold on the tuning seeds too."""

        def holds(count: int) -> bool:
            point = self._measure(count)
            return point.psnr >= floor and all(
                self._score(seed, point.plan) >= floor for seed in range(self._seeds)
            )

        failing, holding = fewest(self._setup.steps) - 1, self._setup.steps
        while holding - failing > 1:
            middle = (failing + holding) / 2
            measured = [count for count in self._points if failing < count < holding]
            count = min(measured, key=lambda count: abs(count - middle), default=math.ceil(middle))
            failing, holding = (failing, count) if holds(count) else (count, holding)
        return self._points[holding]
