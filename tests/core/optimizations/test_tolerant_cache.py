"""Accelerate's cache on made-up models, whose right answers are known."""

import math
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.optimizations.step_cache.tolerant_cache import TolerantCache

SIGMAS = torch.linspace(1, 0, 41).tolist()


def smooth(time):
    return 1 + time


def wavy(time):
    return 1 + 0.3 * math.sin(25 * time)


def sample(velocity, decibels=43.0, sampler="euler", sigmas=SIGMAS, streams=(), mask=None):
    """Return the last latent and the steps that were computed.

    The velocity is a function of the time alone.
    """
    workload = SimpleNamespace(
        setup=SamplingSetup("toy", sampler, sigmas), flow=True, streams=streams, mask=mask
    )
    vars(workload).update(moves_calls=True, latent_rounding=0.0, windows_move=False)
    cache = TolerantCache(decibels, workload)
    x = torch.ones_like(torch.tensor(velocity(1.0), dtype=torch.float64))
    computed = []

    def model(x, sigma):
        computed.append(sigmas.index(sigma))
        return (x - sigma * torch.tensor(velocity(sigma), dtype=x.dtype))[None]

    for sigma, next_sigma in pairwise(sigmas):
        x = x + (next_sigma - sigma) * (x - cache.predict(x, sigma, None, model)[0]) / sigma
    return x, computed


def test_a_tighter_tolerance_computes_more_and_the_error_stays_near_it():
    def velocity(time):
        return [[wavy(time)]]

    plain, every_step = sample(velocity, math.inf)
    assert len(every_step) == 40
    counts = []
    for decibels in 25, 35, 45:
        x, computed = sample(velocity, decibels)
        counts.append(len(computed))
        assert (x - plain).abs().max() < 2 * 10 ** (-decibels / 20)
    assert counts[0] < counts[1] < counts[2] < 40


def test_the_hardest_picture_of_a_batch_decides():
    _, easy = sample(lambda time: [[smooth(time)]])
    _, hard = sample(lambda time: [[wavy(time)]])
    _, mixed = sample(lambda time: [[smooth(time)]] * 15 + [[wavy(time)]])
    assert len(mixed) >= len(hard) - 1 > 1.5 * len(easy)


def test_rough_sound_counts_beside_much_larger_video():
    def velocity(time):
        return [[100 * smooth(time)] * 7 + [wavy(time)]]

    assert len(sample(velocity, streams=[7, 1])[1]) > 1.5 * len(sample(velocity)[1])


def test_what_a_mask_keeps_does_not_count():
    def velocity(time):
        return [[smooth(time), wavy(time)]]

    _, masked = sample(velocity, mask=torch.tensor([[1.0, 0.0]]))
    assert len(sample(velocity)[1]) > 1.5 * len(masked)


@pytest.mark.parametrize("name", ["euler_ancestral", "lcm", "unheard of"])
def test_a_samplers_name_decides_nothing(name):
    def velocity(time):
        return [[wavy(time)]]

    assert sample(velocity, sampler=name)[1] == sample(velocity)[1]


def test_nothing_is_forecast_from_a_prediction_that_is_not_finite():
    _, computed = sample(lambda time: [[smooth(time) if time > 0.5 else math.nan]])
    first = next(step for step in computed if SIGMAS[step] <= 0.5)
    assert computed[computed.index(first) :] == list(range(first, 40))
