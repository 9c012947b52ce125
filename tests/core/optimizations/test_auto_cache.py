"""Auto Cache on made-up models, whose right answers are known."""

import math
import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.base.schedule import Schedule
from blockstride.core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from blockstride.core.optimizations.step_cache.budget import min_computed_steps
from blockstride.core.optimizations.step_cache.euler_check import EulerCheck
from blockstride.core.optimizations.step_cache.plan import CachePlan
from blockstride.core.optimizations.step_cache.spacing import forecast_clock
from blockstride.core.optimizations.step_cache.velocity import flow_time

LTX = [1.0, 0.99375, 0.9875, 0.98125, 0.975, 0.909375, 0.725, 0.421875, 0.0]


def shifted(steps, shift=3.0):
    return [
        shift * t / (1 + (shift - 1) * t) for t in (1 - step / steps for step in range(steps + 1))
    ]


def euler(velocity, sigmas, speedup=2.0, plan=None, flow=True, streams=()):
    """Returns the last latent, the computed steps and the cache."""
    setup = SamplingSetup("toy", "euler", sigmas)
    cache = AutoCache(
        AutoCacheSettings(speedup, plan and CachePlan(setup, plan)),
        SimpleNamespace(
            setup=setup,
            flow=flow,
            streams=streams,
            moves_calls=True,
            mask=None,
            latent_rounding=0.0,
        ),
    )
    x, computed = torch.ones(8, dtype=torch.float64), []
    for step, (sigma, after) in enumerate(pairwise(sigmas)):

        def model(x, sigma, step=step):
            computed.append(step)
            scale = 1 if flow else 1 + sigma
            return (
                x / scale - sigma / scale * torch.as_tensor(velocity(sigma / scale), dtype=x.dtype)
            )[None]

        x = x + (after - sigma) * (x - cache.predict(x, sigma, None, model)[0]) / sigma
    return x, computed, cache


@pytest.mark.slow(unless=["0", "1", "2"])
@pytest.mark.parametrize("seed", range(150))
def test_the_speedup_is_met_within_a_tenth_or_the_nearest_step_however_rough_the_model(seed):
    rng = random.Random(seed)
    steps, speedup, roughness = rng.randint(1, 70), rng.uniform(1, 6), rng.choice((0, 0.1, 3))
    sigmas = shifted(steps, rng.choice((1, 3, 12)))
    _, computed, cache = euler(lambda t: 1 + t * t + roughness * rng.random() ** 6, sigmas, speedup)
    if round(steps / speedup) < min_computed_steps(steps):
        assert len(computed) == min_computed_steps(steps)
        assert "out of reach" in cache.summary(None, [])[1][0]
    else:
        assert (
            len(computed) == round(steps / speedup)
            or abs(steps / len(computed) / speedup - 1) <= 0.1
        )
        assert all("poor" in notice and roughness for notice in cache.summary(None, [])[1])
    assert computed[0] == 0


@pytest.mark.parametrize("seed", range(50))
def test_a_plan_is_kept_to_exactly(seed):
    rng = random.Random(seed)
    steps = rng.randint(4, 60)
    plan = [0, *sorted(rng.sample(range(1, steps), rng.randint(1, steps - 1)))]
    assert euler(lambda t: rng.random(), shifted(steps, rng.choice((1, 12))), plan=plan)[1] == plan


@pytest.mark.parametrize("flow", [True, False])
@pytest.mark.parametrize("sigmas", [shifted(8), shifted(28, 12), LTX])
def test_the_corrector_makes_a_linear_velocity_exact(sigmas, flow, monkeypatch):
    def sample(**options):
        return euler(
            lambda t: 6 + np.interp(t, times[::-1], forecast_clock(times)[::-1]),
            sigmas,
            flow=flow,
            **options,
        )[0]

    sigmas = sigmas if flow else [0.95 * sigma / (1 - 0.95 * sigma) for sigma in sigmas]
    plan = [0, len(sigmas) // 2, len(sigmas) - 2]
    times = [flow_time(sigma, flow) for sigma in sigmas]
    plain, corrected = sample(speedup=1), sample(plan=plan)
    monkeypatch.setattr(EulerCheck, "takes_corrections", False)
    assert (corrected - plain).abs().max() < 1e-9 < 1e-4 < (sample(plan=plan) - plain).abs().max()


def test_a_line_through_two_close_points_is_not_followed_across_a_wide_gap(monkeypatch):
    """The first two sigmas are 0.006 apart, and the velocity jitters by 0.1: a slope of 16."""
    monkeypatch.setattr(EulerCheck, "takes_corrections", False)
    run = euler(lambda t: 1.1 if t == 1 else 1.0, LTX, plan=[0, 1, 7])[0]
    assert (run - euler(lambda t: 1.1 if t == 1 else 1.0, LTX, 1)[0]).abs().max() < 0.3 * 0.56


def test_a_model_that_cannot_be_forecast_gets_no_slope_and_a_notice():
    def velocity(t):
        return (-1.0) ** round(t * 12)

    setup = SamplingSetup("toy", "euler", [1 - step / 12 for step in range(13)])
    cache, x = (
        AutoCache(
            AutoCacheSettings(plan=CachePlan(setup, [0, 1, 2, 11])),
            SimpleNamespace(
                setup=setup, flow=True, streams=(), moves_calls=True, mask=None, latent_rounding=0.0
            ),
        ),
        torch.zeros(8),
    )
    guesses = [
        cache.predict(x, t, None, lambda x, t: (x - t * velocity(t))[None]) / -t
        for t in setup.sigmas[:4]
    ]
    assert torch.allclose(guesses[3], guesses[2])
    assert "poor" in cache.summary(None, [])[1][-1]


def test_rough_audio_is_noticed_beside_much_larger_video():
    def velocity(t):
        return [100.0] * 7 + [1 + t * t + math.exp(-(((t - 0.7) / 0.08) ** 2))]

    apart, pooled = (
        euler(velocity, shifted(50), 3.0, streams=streams)[1] for streams in ([7, 1], [])
    )
    assert len(apart) > len(pooled)


def test_a_sigma_that_the_schedule_repeats_is_found_where_the_run_is():
    schedule = Schedule([1.0, 0.8, 0.5, 0.8, 0.6, 0.0])
    assert [schedule.position(sigma) for sigma in (1.0, 0.9, 0.8, 0.5, 0.8, 0.6, 0.3)] == [
        0,
        0.5,
        1,
        2,
        3,
        4,
        4.5,
    ]


@pytest.mark.parametrize("speedup", [1.5, 2.0])
def test_the_three_large_steps_of_ltxs_distilled_schedule_are_computed(speedup):
    assert euler(lambda t: 1 + t, LTX, speedup)[1][-3:] == [5, 6, 7]
