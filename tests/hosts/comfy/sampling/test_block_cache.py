from collections import Counter

import pytest
import torch

DEMO = "blockstride_demo_transformer"


def cache(**settings):
    return "DBCache", settings


@pytest.mark.parametrize(
    ("name", "control"), [("flux", None), ("wan", None), ("flux", "controlnet"), ("vace", "vace")]
)
def test_threshold_zero_is_bit_identical(comfy, name, control):
    settings = {"conditioning": control and getattr(comfy, control), "steps": 5}
    cached = comfy.sample(name, cache(threshold=0.0), **settings)
    assert torch.equal(cached.value, comfy.sample(name, **settings).value)
    assert cached.report("DBCache")["blocks"] > cached.report("DBCache")["skipped_blocks"] == 0
    assert "threshold_below_every_change" in cached.codes("DBCache")


def test_the_blocks_reported_as_skipped_never_run(comfy, watch):
    seen = watch()
    report = comfy.sample(
        "wan",
        cache(threshold=9.0, first_blocks=2, last_blocks=1, warmup_steps=3),
        seen.step(),
        steps=5,
    )
    report = report.report("DBCache")
    runs = Counter(call["block"] for call in seen.calls() if call["keys"] == 45)
    assert runs == {0: 10, 1: 10, 2: 6, 3: 6, 4: 6, 5: 10}
    assert (report["skipped_steps"], report["blocks"], report["skipped_blocks"]) == (
        [3, 4],
        60,
        60 - runs.total(),
    )


def test_the_defaults_save_work_and_keep_the_trained_models_picture(comfy):
    plain, cached = comfy.sample(DEMO, steps=30), comfy.sample(DEMO, cache(), steps=30)
    assert cached.report("DBCache")["skipped_blocks"] > 0.3 * cached.report("DBCache")["blocks"]
    as_few_steps = comfy.sample(DEMO, steps=30 - len(cached.report("DBCache")["skipped_steps"]))
    assert 0 < cached.error(plain) < min(0.05, as_few_steps.error(plain))


def test_the_linear_forecast_beats_repeating_the_residual(comfy):
    plain = comfy.sample(DEMO, steps=30)
    linear, held = (
        comfy.sample(DEMO, cache(forecast=forecast), steps=30) for forecast in ("linear", "none")
    )
    assert linear.error(plain) < held.error(plain)


@pytest.mark.parametrize(
    ("name", "control", "last"),
    [("flux", "controlnet", 0), ("vace", "vace", 0), ("vace", "vace", 2)],
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_control_counts_exactly_once_in_a_skipped_call(comfy, name, control, last, ranks):
    """The model is called twice on one input, so the stored residual is the true one."""
    settings = {"conditioning": getattr(comfy, control), "steps": 1, "cfg": 1.0}
    steps = (
        cache(threshold=0.01, last_blocks=last, warmup_steps=0),
        comfy.patch("predict_twice"),
        comfy.parallel(ranks),
    )
    cached = comfy.sample(name, *steps, **settings)
    assert cached.report("DBCache")["skipped_blocks"] > 0
    assert cached.differs_by(comfy.sample(name, **settings)) < 1e-4


@pytest.mark.long(unless=["flux-2-degrees0", "flux-2-degrees2"])
@pytest.mark.slow(unless=["flux-2-degrees2"])
@pytest.mark.parametrize(
    ("ranks", "degrees"), [(2, {}), (3, {}), (2, {"cfg": 2}), (4, {"cfg": 2, "ulysses": 2})]
)
@pytest.mark.parametrize("name", [DEMO, "flux"])
def test_ranks_skip_the_same_steps_as_one_process(comfy, watch, name, ranks, degrees):
    changes = sorted(
        comfy.sample(name, cache(threshold=0.0), steps=16).report("DBCache")["changes"][3:]
    )
    threshold = (changes[8] + changes[9]) / 2
    steps, seen = [cache(threshold=threshold), comfy.parallel(ranks, **degrees)], watch()
    alone = comfy.sample(name, steps[0], steps=16)
    spread = comfy.sample(name, *(steps if ranks == 2 else steps[::-1]), seen.step(), steps=16)
    skipped = alone.report("DBCache")["skipped_steps"]
    assert (
        set() < set(skipped) < set(range(3, 16))
    )  # after the warm-up, some are skipped and some are not
    assert spread.report("DBCache")["skipped_steps"] == skipped
    assert spread.differs_by(alone) < 1e-4
    calls = [call for call in seen.calls() if call["block"] == 1]
    sigmas = sorted({call["sigma"] for call in seen.calls()}, reverse=True)
    assert len({call["pid"] for call in calls}) == ranks
    assert {sigmas.index(call["sigma"]) for call in calls} == set(range(16)) - set(skipped)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rerun_is_bit_identical_and_the_unpatched_model_is_untouched(comfy, ranks):
    plain, steps = comfy.sample("wan", steps=8), (cache(threshold=9.0), comfy.parallel(ranks))
    first = comfy.sample("wan", *steps, steps=8)
    assert first.differs_by(plain) > 0.01
    comfy.sample("wan", *steps, steps=5, shape=(2, 16, 2, 4, 4), seed=2)
    graph = comfy.workflow("wan", *steps, steps=8)
    graph.add("Inspect", nonce="", after=["KSampler", 0], model=["UNETLoader", 0])
    again = comfy.run(graph)
    assert torch.equal(again.value, first.value)
    (seen,) = again.outputs["Inspect"]["seen"]
    assert not seen["in_group"]
    assert not seen["wrapped"]
    assert torch.equal(comfy.sample("wan", steps=8).value, plain.value)


def test_an_ancestral_samplers_fresh_noise_counts_as_change(comfy):
    runs = (
        comfy.sample(DEMO, cache(threshold=0.0), steps=10, sampler_name=name)
        for name in ("euler", "euler_ancestral")
    )
    smooth, noisy = (run.report("DBCache")["changes"][1:5] for run in runs)
    assert all(a < b for a, b in zip(smooth, noisy, strict=True))


def test_two_samplers_on_one_model_each_have_their_own_state_and_report(comfy):
    graph = comfy.workflow("wan", cache(threshold=9.0), steps=6)
    inputs = graph.nodes["KSampler"]["inputs"]
    larger = graph.add(
        "LatentUpscaleBy", samples=["KSampler", 0], upscale_method="nearest-exact", scale_by=2.0
    )
    second = graph.sample(
        inputs["model"], inputs["positive"], inputs["negative"], larger, steps=4, denoise=0.5
    )
    graph.nodes["RigSave"]["inputs"]["value"] = second
    run = comfy.run(graph)
    assert [
        report["skipped_steps"] for report in run.outputs["BlockstrideDBCache"]["blockstride"]
    ] == [
        [2, 3, 4, 5],
        [2, 3],
    ]
    twin = graph.add("BlockstrideDBCache", model=["UNETLoader", 0], threshold=9.0)
    graph.nodes["KSampler2"]["inputs"]["model"] = twin
    assert torch.equal(comfy.run(graph).value, run.value)


def test_a_run_too_short_to_cache_says_so(comfy):
    assert "warm-up" in comfy.sample("wan", cache(), steps=2).notices("DBCache")


def test_no_blocks_left_in_the_middle_is_a_plain_run_with_a_notice(comfy):
    run = comfy.sample("wan", cache(threshold=9.0, first_blocks=3, last_blocks=3), steps=5)
    assert run.differs_by(comfy.sample("wan", steps=5)) < 1e-4
    assert "no_block_to_skip" in run.codes("DBCache")
