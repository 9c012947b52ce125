"""Every family's real pipeline, against its plain run."""

from functools import cache

import pytest
import torch

import blockstride
from blockstride.hosts.diffusers.arguments import arguments_by_name
from blockstride.testbed.pipelines import MINIATURES

each_family = pytest.mark.parametrize("name", MINIATURES)
SKIPPING = {"threshold": 100.0, "warmup_steps": 2, "max_skips_in_a_row": 1}


@cache
def plain(name, batch=1):
    return MINIATURES[name].run(MINIATURES[name].build(), batch)


@pytest.fixture
def pipe(name):
    yield (built := MINIATURES[name].build())
    blockstride.disable(built)


def error(one, other):
    assert one.shape == other.shape
    return float((one - other).norm() / other.norm())


@pytest.mark.long(
    unless=["flux1", "flux2", "qwen", "z_image", "wan", "ltx", "pixart", "cogvideox", "latte"]
)
@pytest.mark.slow(unless=["flux1", "flux2", "qwen"])
@each_family
def test_with_nothing_to_skip_it_is_bit_identical(name, pipe):
    blockstride.enable_attention_backend(pipe, "sdpa")
    for enable, settings in (
        (blockstride.enable_cache, {"threshold": 0}),
        (blockstride.enable_pruning, {"threshold": 0}),
        (blockstride.enable_cache, {"speedup": 1}),
    ):
        enable(pipe, **settings)
        assert torch.equal(MINIATURES[name].run(pipe), plain(name))


@pytest.mark.long(
    unless=[
        "ulysses-flux2",
        "ring-wan",
        "tensor-sd3",
        "pipeline-wan",
        "pipeline-ltx",
        "cfg-flux1",
        "cfg-z_image",
        "data-flux1",
        "data-z_image",
    ]
)
@pytest.mark.slow(unless=["pipeline-wan", "cfg-flux1", "data-z_image"])
@each_family
@pytest.mark.parametrize("axis", ["ulysses", "ring", "tensor", "pipeline", "cfg", "data"])
def test_each_axis_splits_the_work_and_matches_the_plain_run(name, pipe, axis):
    blockstride.enable_parallel(pipe, devices="cpu,cpu", **{axis: 2})
    batch = 2 if axis in ("data", "ulysses") or name == "flux2" else 1
    assert error(MINIATURES[name].run(pipe, batch), plain(name, batch)) < 1e-5
    report = blockstride.report(pipe)["parallel"]
    assert (report["notices"], report.get(axis), report.get("idle_rounds")) == ([], 2, 0)
    assert (report["exchanged_bytes"] > 0) == (axis not in ("cfg", "data"))
    whole = sum(weight.nbytes for weight in pipe.transformer.parameters())
    assert (max(report["weight_bytes"]) < 0.95 * whole) == (axis in ("tensor", "pipeline"))


@pytest.mark.long(
    unless=[
        "enable_cache-ulysses-ltx",
        "enable_cache-ulysses-sd3",
        "enable_pruning-cfg-flux1",
        "enable_pruning-cfg-flux2",
        "enable_pruning-cfg-qwen",
        "enable_pruning-cfg-wan",
        "enable_pruning-cfg-ltx",
        "enable_pruning-cfg-sd3",
        "enable_pruning-cfg-latte",
    ]
)
@pytest.mark.slow(
    unless=["enable_cache-ulysses-ltx", "enable_pruning-cfg-wan", "enable_pruning-cfg-sd3"]
)
@each_family
@pytest.mark.parametrize(
    ("enable", "axis"),
    [("enable_cache", "ulysses"), ("enable_pruning", "cfg"), ("enable_cache", "pipeline")],
)
def test_a_cache_skips_the_same_on_ranks(name, pipe, enable, axis):
    getattr(blockstride, enable)(
        pipe, **SKIPPING if enable == "enable_cache" else {"threshold": 100.0}
    )
    here, skipped = MINIATURES[name].run(pipe), blockstride.report(pipe)["cache"]["skipped_blocks"]
    assert skipped > 0 and error(here, plain(name)) > 0
    blockstride.enable_parallel(pipe, devices="cpu,cpu", **{axis: 2})
    assert error(MINIATURES[name].run(pipe), here) < 1e-5
    report = blockstride.report(pipe)
    assert (report["cache"]["skipped_blocks"], report["parallel"][axis]) == (skipped, 2)


@each_family
def test_a_skip_on_an_unchanged_input_gives_the_computed_output(name, pipe):
    calls = []
    with pipe.transformer.register_forward_pre_hook(
        lambda _, *given: calls.append(given), with_kwargs=True
    ):
        MINIATURES[name].run(pipe, num_inference_steps=2)
    model, name = pipe.transformer, "t" if name == "z_image" else "timestep"
    kwargs = arguments_by_name(model, *calls[0])
    blockstride.enable_cache(model, threshold=0.01, warmup_steps=0)
    first = model(**kwargs)[0][0]
    later = kwargs[name] + 1e-6 if name == "t" else kwargs[name].float() * (1 - 2e-7)
    assert error(model(**kwargs | {name: later})[0][0], first) < 1e-3
    assert blockstride.report(model)["cache"]["skipped_blocks"] > 0


@each_family
def test_auto_cache_makes_half_the_calls(name, pipe):
    calls = []
    pipe.transformer.register_forward_hook(lambda *_: calls.append(1))
    pipe.scheduler.register_to_config(
        clip_sample=False
    )  # random weights would be clipped everywhere
    expected, every = MINIATURES[name].run(pipe, num_inference_steps=12), len(calls)
    blockstride.enable_cache(pipe, speedup=2)
    assert 0 < error(MINIATURES[name].run(pipe, num_inference_steps=12), expected) < 0.5
    assert len(calls) == every * 1.5 and blockstride.report(pipe)["cache"]["speedup"] == 2


@pytest.mark.slow(unless=["flux2", "z_image", "wan"])
@each_family
def test_a_calibrated_plan_saves_attention_alike_here_and_on_ranks(name, pipe):
    spec = MINIATURES[name]
    blockstride.enable_fast_attention(
        pipe, plan=blockstride.calibrate_attention(pipe, threshold=2, **spec.arguments())
    )
    here, report = spec.run(pipe), blockstride.report(pipe)["fast_attention"]
    assert report["saved"] > 0.1 and not report["notices"] and error(here, plain(name)) > 0
    blockstride.enable_parallel(pipe, devices="cpu,cpu", ring=2)
    assert error(spec.run(pipe), here) < 1e-5 and blockstride.report(pipe)["parallel"]["ring"] == 2
