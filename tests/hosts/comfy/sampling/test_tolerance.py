"""Accelerate's qualities on the trained models, scored as the benchmark does: by the worst of a
batch's pictures.
"""

import pytest
import torch

from blockstride.benchmarks.closeness import Scene, Trial


def named(value):
    return getattr(value, "name", None)


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


@pytest.mark.long(
    unless=["flux-slg-20-euler-cfg4", "flux-windows-20-euler-cfg1", "flux-up-20-euler-cfg1"]
)
@pytest.mark.slow(unless=["flux-slg-20-euler-cfg4", "flux-windows-20-euler-cfg1"])
@pytest.mark.parametrize(
    "scene",
    [
        Scene("flux", 28, "euler_ancestral", cfg=5),
        Scene("flux", 20, "dpmpp_2m_sde"),
        Scene("flux", 20, "euler_cfg_pp"),
        Scene("flux", 20, cfg=4, kind="zero"),
        Scene("flux", 20, cfg=4, kind="momentum"),
        Scene("flux", 20, cfg=4, kind="slg"),
        Scene("flux", 20, kind="windows"),
        Scene("flux", 20, kind="up"),
    ],
    ids=named,
)
def test_close_keeps_the_worst_picture_of_a_run_that_is_hard_to_forecast(scene):
    score, _ = Trial(scene).accelerated("close")
    assert score.worst > 38


@pytest.mark.long(
    unless=[
        "flux-two-20-euler-cfg1-1.5",
        "flux-second-40-euler-cfg1-2",
        "flux-masked-20-euler-cfg1-1.5",
    ]
)
@pytest.mark.slow(unless=["flux-two-20-euler-cfg1-1.5", "flux-second-40-euler-cfg1-2"])
@pytest.mark.parametrize(
    ("scene", "work"),
    [
        (Scene("flux", 20, kind="two"), 1.5),
        (Scene("flux", 40, kind="second"), 2),
        (Scene("flux", 28, kind="renamed"), 2.3),
        (Scene("flux", 50), 3),
        (Scene("flux", 20, kind="masked"), 1.5),
    ],
    ids=named,
)
def test_close_gains_where_a_run_is_smooth_whatever_its_length_and_its_samplers_name(scene, work):
    score, estimates = Trial(scene).accelerated("close")
    assert score.work >= work
    assert score.worst > 40
    assert min(estimates) > 40


@pytest.mark.long(unless=["flux-plain-28-euler-cfg1-3.2"])
@pytest.mark.parametrize(
    ("scene", "work"),
    [
        (Scene("flux", 28), 3.2),
        (Scene("flux", 20, cfg=4), 2),
        (Scene("flux", 20, cfg=4, kind="slg"), 1.5),
    ],
    ids=named,
)
def test_fast_comes_closer_than_fewer_steps(scene, work):
    trial = Trial(scene)
    score, _ = trial.accelerated("fast")
    assert score.work >= work
    assert score.mean > trial.fewer_steps(score.work).mean + 1
