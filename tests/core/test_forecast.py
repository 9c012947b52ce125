import pytest
import torch

from blockstride.core.cache.forecast import Forecast, residual
from blockstride.core.cache.settings import DBCacheSettings


def forecast_at(sigma, *points, linear=True):
    forecast = Forecast(linear)
    for at, value in points:
        forecast.add(at, {"x": torch.tensor(value)})
    return forecast.advance("x", torch.tensor(100.0), sigma).item() - 100


def test_a_line_is_followed_over_sigma_not_over_steps():
    assert forecast_at(0.6, (1.0, 7.0), (0.9, 1.0), (0.8, 2.0)) == pytest.approx(4.0)
    assert forecast_at(0.6, (0.9, 1.0), (0.8, 2.0), linear=False) == 2.0


def test_a_repeated_sigma_replaces_its_point():
    assert forecast_at(0.7, (0.9, 1.0), (0.8, 5.0), (0.8, 2.0)) == pytest.approx(3.0)


def test_a_line_is_not_followed_far_past_its_points():
    assert forecast_at(0.5, (1.0, 1.0), (0.994, 2.0)) == pytest.approx(5.0)


def test_an_fp16_residual_stays_finite():
    assert residual(torch.tensor([-6e4]).half(), torch.tensor([6e4]).half()).isfinite().all()


def test_the_defaults_follow_the_models_depth_and_the_runs_steps():
    assert [DBCacheSettings().middle(depth) for depth in (12, 57)] == [range(1, 12), range(2, 57)]
    assert [DBCacheSettings().warmup(steps) for steps in (4, 20, 50)] == [2, 3, 8]
