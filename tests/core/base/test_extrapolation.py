import pytest
import torch

from blockstride.core.base.extrapolation import POINTS_KEPT, Forecast, residual
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings


def forecast_at(sigma, *points, kind="linear"):
    forecast = Forecast(kind)
    for at, value in points:
        forecast.add(at, {"x": torch.tensor(value)})
    return forecast.advance("x", torch.tensor(100.0), sigma).item() - 100


def test_a_line_is_followed_over_sigma_not_over_steps():
    assert forecast_at(0.6, (1.0, 7.0), (0.9, 1.0), (0.8, 2.0)) == pytest.approx(4.0)
    assert forecast_at(0.6, (0.9, 1.0), (0.8, 2.0), kind="none") == 2.0


def test_a_repeated_sigma_replaces_its_point():
    assert forecast_at(0.7, (0.9, 1.0), (0.8, 5.0), (0.8, 2.0)) == pytest.approx(3.0)


def test_a_line_is_not_followed_far_past_its_points():
    assert forecast_at(0.5, (1.0, 1.0), (0.994, 2.0)) == pytest.approx(5.0)


def test_the_second_order_follows_a_parabola_over_uneven_sigmas():
    points = [(sigma, 10 * sigma**2) for sigma in (1.0, 0.95, 0.7)]
    assert forecast_at(0.5, *points, kind="quadratic") == pytest.approx(2.5, abs=1e-4)


def test_the_chebyshev_blend_keeps_a_trend_and_damps_jitter():
    sigmas = [1 - step / 20 for step in range(12)]
    assert forecast_at(
        0.35, *[(sigma, 3 * sigma) for sigma in sigmas], kind="chebyshev"
    ) == pytest.approx(1.05, 1e-3)
    jitter = [(sigma, 0.1 * (-1) ** step) for step, sigma in enumerate(sigmas)]
    assert abs(forecast_at(0.35, *jitter, kind="chebyshev")) < 0.7 * abs(forecast_at(0.35, *jitter))


@pytest.mark.parametrize("kind", POINTS_KEPT)
def test_a_forecast_keeps_a_bounded_number_of_values_and_a_constant_exactly(kind):
    forecast, value = (
        Forecast(kind),
        torch.randn(100, generator=torch.Generator().manual_seed(0)).bfloat16(),
    )
    for step in range(30):
        forecast.add(1 - step / 40, {"x": value.clone()})
    assert len(forecast.tensors) == POINTS_KEPT[kind]
    assert torch.equal(forecast.advance("x", value, 0.2, add=False), value)


def test_an_fp16_residual_stays_finite():
    assert residual(torch.tensor([-6e4]).half(), torch.tensor([6e4]).half()).isfinite().all()


def test_the_defaults_follow_the_models_depth_and_the_runs_steps():
    assert [DBCacheSettings().middle(depth) for depth in (12, 57)] == [range(1, 12), range(2, 57)]
    assert [DBCacheSettings().warmup(steps) for steps in (4, 20, 50)] == [2, 3, 8]
