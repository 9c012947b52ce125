"""The search, on a made-up run."""

import math
from itertools import pairwise

import pytest
import torch

from blockstride.core.base.metrics import psnr
from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.optimizations.step_cache.search import Tracks
from blockstride.core.optimizations.step_cache.spacing import forecast_clock
from blockstride.core.optimizations.step_cache.tuner import Tuner

SIGMAS = [1 - step / 24 for step in range(25)]
PLACES = forecast_clock(SIGMAS)


class Sampling:
    """The velocity is straight but for a kink at step 7.

    A plan scores by how close it computes to that.
    """

    def __init__(self, cancel_at=math.inf):
        self.reports, self.cancel_at = [], cancel_at

    def record(self, seed):
        track = torch.tensor([[1.0, place, abs(place - PLACES[7])] for place in PLACES[:-1]])
        return Tracks([track], [track], is_like_euler=True)

    def planned(self, seed, plan):
        return len(plan.computed) + 30 * (7 in plan.computed)

    def shortened(self, seed, steps):
        return 1.0

    def progress(self, done, total):
        self.reports.append((done, total))
        if len(self.reports) > self.cancel_at:
            raise KeyboardInterrupt


def tune(sampling, speedup=4.0, floor=0.0):
    return Tuner(sampling, SamplingSetup("toy", "euler", SIGMAS), True, 2).tune(speedup, floor)


def test_the_search_finds_the_step_that_matters_and_progress_only_rises():
    chosen, curve, notices = tune(sampling := Sampling())
    assert (7 in chosen.plan.computed, chosen.plan.speedup, notices) == (True, 4, [])
    assert [point.plan.speedup for point in curve] == [1.5, 2, 3, 4]
    assert all(before[0] <= after[0] <= after[1] for before, after in pairwise(sampling.reports))
    assert sampling.reports[-1][0] == sampling.reports[-1][1] < 10 * 24


def test_a_floor_is_met_with_the_fewest_steps():
    assert len(tune(Sampling(), floor=40.0)[0].plan.computed) == 10


def test_cancel_reaches_the_search_between_runs():
    with pytest.raises(KeyboardInterrupt):
        tune(Sampling(cancel_at=10))


def test_psnr_is_in_floating_point_and_a_broken_result_scores_nothing():
    reference = torch.tensor([[0, 255]], dtype=torch.uint8)
    assert psnr(torch.tensor([[255, 0]], dtype=torch.uint8), reference) == 0
    assert psnr(reference + 25.5, reference) == pytest.approx(20)
    assert psnr(torch.full((1, 2), math.nan), reference) == 0
