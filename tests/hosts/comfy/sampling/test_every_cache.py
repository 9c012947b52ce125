"""What all three cache nodes promise."""

import re
import uuid

import pytest
import torch
from comfy.samplers import KSampler

from blockstride.demo.server import Failed
from blockstride.testbed.graph import Graph

DEMO = "blockstride_demo_transformer"
EAGER = {
    "AutoCache": {"speedup": 2.0},
    "DBCache": {"threshold": 9.0},
    "DBPrune": {"threshold": 9.0},
}
MILD = {"AutoCache": {"speedup": 1.5}, "DBCache": {}, "DBPrune": {}}
STOCK = {"reuse_threshold": 3.0, "start_percent": 0.0, "end_percent": 1.0, "verbose": False}
each_cache = pytest.mark.parametrize("node", EAGER)


def skipped(run, node):
    report = run.report(node)
    return (
        report["calls"] - report["computed_calls"]
        if node == "AutoCache"
        else report["skipped_blocks"]
    )


def assert_close_to_plain(sample, node, bound=0.06):
    """`sample(*steps)` runs a workflow. Returns the cached run and the plain one."""
    cached, plain = sample((node, MILD[node])), sample()
    assert skipped(cached, node) > 0, cached.notices(node)
    assert 0 < cached.error(plain) < bound
    return cached, plain


def most_error(sampler):
    """Return how far a cached run may stray, as a share of the distance to another
    seed's result.
    """
    if (
        sampler == "dpmpp_2s_ancestral_cfg_pp"
    ):  # on a flow model, its plain run is no picture either
        return 2
    if re.search("cfg_pp|lcm", sampler):
        return 0.9
    if re.search("ancestral|sde|seeds|sa_solver|ddpm|dpm_fast", sampler):
        return 0.55
    return 0.1


def grain(run):
    """The scenes are mostly flat from left to right, so this is the noise that is left."""
    return run.value.diff(dim=-1).abs().median()


@pytest.mark.long(unless=["euler", "res_multistep", "uni_pc"])
@pytest.mark.slow(unless=["euler"])
@pytest.mark.parametrize("sampler", KSampler.SAMPLERS)
def test_every_sampler_gives_sound_output_with_each_node(comfy, watch, sampler):
    """Sound output is as clean as the plain run's, and closer to it than another seed's."""
    settings, whole, seen = {"steps": 14, "cfg": 1.0, "sampler_name": sampler}, watch(), watch()
    shift = "ModelSamplingSD3", {"shift": 3.0}
    plain = comfy.sample(DEMO, shift, whole.model(), **settings)
    other = comfy.sample(DEMO, shift, **settings, seed=2).error(plain)
    auto = comfy.sample(DEMO, shift, ("AutoCache", {"speedup": 2.0}), seen.model(), **settings)
    for run in (
        auto,
        *(comfy.sample(DEMO, shift, (node, {}), **settings) for node in ("DBCache", "DBPrune")),
    ):
        assert grain(run) < 1.4 * grain(plain)
        assert run.error(plain) < most_error(sampler) * other
    calls, computed = (sum(call["branches"] for call in log.calls()) for log in (whole, seen))
    if sampler == "dpm_adaptive":
        assert computed < calls
    else:
        assert 1.8 <= calls / computed <= 2.2
        assert auto.report("AutoCache")["speedup"] == calls / computed


@pytest.mark.slow(unless=["False-DBPrune", "True-DBCache"])
@each_cache
@pytest.mark.parametrize("cancel", [False, True])
def test_a_run_after_an_error_or_a_cancel_is_bit_identical_and_no_state_is_left(
    comfy, node, cancel
):
    def live():
        graph = Graph()
        graph.add("CountCaches", nonce=uuid.uuid4().hex)
        return comfy.server.run(graph.nodes).outputs["CountCaches"]["live"][0]

    step, plain = (node, EAGER[node]), comfy.sample("wan", steps=8)
    first = comfy.sample("wan", step, steps=8)
    assert not torch.equal(first.value, plain.value)
    assert live() == 0
    with pytest.raises(Failed, match="interrupted" if cancel else "planted"):
        comfy.sample("wan", step, comfy.patch("stop_at", sigma=0.6, cancel=cancel), steps=8, seed=2)
    assert live() == 0
    assert torch.equal(comfy.sample("wan", step, steps=8).value, first.value)
    assert torch.equal(comfy.sample("wan", steps=8).value, plain.value)


@each_cache
def test_a_second_branch_on_the_unpatched_model_runs_plainly(comfy, node):
    def second_sampler(first_steps):
        graph = comfy.workflow("wan", *first_steps, steps=6)
        inputs = graph.nodes["KSampler"]["inputs"]
        nothing = graph.add("LatentMultiply", samples=["KSampler", 0], multiplier=0.0)
        second = graph.sample(
            ["UNETLoader", 0], inputs["positive"], inputs["negative"], nothing, steps=6
        )
        graph.nodes["RigSave"]["inputs"]["value"] = second
        return comfy.run(graph).value

    assert torch.equal(second_sampler([(node, EAGER[node])]), second_sampler([]))


@pytest.mark.slow(unless=["DBCache", "DBPrune"])
@each_cache
def test_two_samplers_on_split_sigmas_each_find_their_place(comfy, node):
    def sample(*steps):
        graph = comfy.workflow(DEMO, *steps)
        inputs = graph.nodes.pop("KSampler")["inputs"]
        shared = {
            name: inputs[name]
            for name in ("model", "positive", "negative", "sampler_name", "scheduler", "cfg")
        }
        latent = inputs["latent_image"]
        for start in (0, 12):
            span = {"start_at_step": start, "end_at_step": start + 12, "steps": 24, "noise_seed": 1}
            span |= {
                "add_noise": "disable" if start else "enable",
                "return_with_leftover_noise": "enable",
            }
            latent = graph.add("KSamplerAdvanced", latent_image=latent, **shared, **span)
        graph.nodes["RigSave"]["inputs"]["value"] = latent
        return comfy.run(graph)

    cached, _ = assert_close_to_plain(sample, node)
    reports = cached.outputs[f"Blockstride{node}"]["blockstride"]
    assert [report["steps"] for report in reports] == [12, 12]
    assert all(report["skipped_steps"] and 0 not in report["skipped_steps"] for report in reports)


@pytest.mark.long(
    unless=[
        "tiles-DBCache",
        "tiles-DBPrune",
        "shrink-AutoCache",
        "shrink-DBCache",
        "standard_static-AutoCache",
    ]
)
@pytest.mark.slow(unless=["tiles-DBCache", "shrink-AutoCache"])
@each_cache
@pytest.mark.parametrize("how", ["tiles", "shrink", "standard_static", "standard_uniform"])
def test_tiles_windows_and_a_change_of_size_never_get_a_stale_tensor(comfy, node, how):
    step = {"tiles": comfy.patch("tile"), "shrink": comfy.patch("shrink_until", sigma=0.93)}.get(
        how, comfy.windows(how)
    )
    shape = {"tiles": (1, 16, 1, 16, 32), "shrink": (1, 16, 1, 16, 16)}.get(how, (1, 16, 4, 8, 8))

    def sample(*steps):
        return comfy.sample(DEMO, step, *steps, steps=14, shape=shape)

    if node == "AutoCache":  # windows that move make the prediction jump from step to step
        assert_close_to_plain(sample, node, bound=0.4 if how == "standard_uniform" else 0.1)
    else:  # every call is made twice, so a skip is exact only if it reads its own state
        cached = sample(
            (node, {"threshold": 1e-4, "warmup_steps": 0}), comfy.patch("predict_twice")
        )
        assert skipped(cached, node) > 0.4 * cached.report(node)["blocks"]
        assert cached.differs_by(sample()) < 1e-2
        assert sample((node, EAGER[node])).value.isfinite().all()


def test_auto_cache_stands_down_for_a_sampler_that_predicts_tile_by_tile(comfy):
    tiles = comfy.patch("tile", around="prediction")
    cached = comfy.sample("wan", tiles, ("AutoCache", {}), steps=8, shape=(1, 16, 1, 8, 16))
    assert torch.equal(
        cached.value, comfy.sample("wan", tiles, steps=8, shape=(1, 16, 1, 8, 16)).value
    )
    assert "tiles" in cached.notices("AutoCache")


def negative_stops(graph, positive, negative):
    return positive, graph.add(
        "ConditioningSetTimestepRange", conditioning=negative, start=0.0, end=0.5
    )


def prompt_changes(graph, positive, negative):
    later = graph.add("BlockstrideDemoPrompt", text="a blue house on snow at noon")
    spans = (positive, 0.0, 0.3), (later, 0.3, 1.0)
    first, second = (
        graph.add("ConditioningSetTimestepRange", conditioning=c, start=a, end=b)
        for c, a, b in spans
    )
    return graph.add("ConditioningCombine", conditioning_1=first, conditioning_2=second), negative


def regions(graph, positive, negative):
    other = graph.add("BlockstrideDemoPrompt", text="a blue tree on snow at night")
    mask = graph.add("SolidMask", value=0.4, width=128, height=128)
    masked = graph.add(
        "ConditioningSetMask", conditioning=other, mask=mask, strength=1.0, set_cond_area="default"
    )
    return graph.add(
        "ConditioningCombine", conditioning_1=positive, conditioning_2=masked
    ), negative


@pytest.mark.long(
    unless=[
        "negative_stops-DBCache",
        "negative_stops-DBPrune",
        "prompt_changes-DBCache",
        "prompt_changes-DBPrune",
        "regions-AutoCache",
        "regions-DBCache",
    ]
)
@pytest.mark.slow(unless=["negative_stops-DBCache", "prompt_changes-DBPrune"])
@each_cache
@pytest.mark.parametrize("conditioning", [negative_stops, prompt_changes, regions])
def test_no_conditioning_reads_anothers_state(comfy, node, conditioning):
    cached, plain = assert_close_to_plain(
        lambda *steps: comfy.sample(DEMO, *steps, steps=24, conditioning=conditioning), node
    )
    assert cached.error(plain) < 0.5 * comfy.sample(DEMO, steps=24).error(plain)


@pytest.mark.long(
    unless=["shuffle_sides-AutoCache", "shuffle_sides-DBCache", "keep_sides_batched-DBPrune"]
)
@pytest.mark.slow(unless=["shuffle_sides-AutoCache"])
@each_cache
@pytest.mark.parametrize("patch", ["shuffle_sides", "keep_sides_batched"])
def test_conditionings_may_come_in_either_order_or_in_one_batch(comfy, watch, node, patch):
    seen = watch()
    assert_close_to_plain(
        lambda *steps: comfy.sample(DEMO, comfy.patch(patch), seen.model(), *steps, steps=24), node
    )
    assert patch == "shuffle_sides" or {call["branches"] for call in seen.calls()} == {2}


@pytest.mark.slow(unless=["DBCache"])
@each_cache
def test_a_perturbed_third_pass_keeps_its_effect(comfy, node):
    layers = {"double_layers": "5", "single_layers": "", "scale": 2.0, "rescaling_scale": 0.0}
    guidance = "SkipLayerGuidanceDiT", layers | {"start_percent": 0.0, "end_percent": 1.0}
    cached, plain = assert_close_to_plain(
        lambda *steps: comfy.sample(DEMO, guidance, *steps, steps=24), node
    )
    assert cached.error(plain) < 0.5 * comfy.sample(DEMO, steps=24).error(plain)


@pytest.mark.slow(unless=["flux-controlnet-DBPrune", "vace-vace-AutoCache", "wan-None-DBCache"])
@each_cache
@pytest.mark.parametrize(
    ("name", "control"), [("flux", "controlnet"), ("vace", "vace"), ("wan", None)]
)
def test_controls_and_block_patches_count_once(comfy, node, name, control):
    """On an unchanged input the stand-in is the true value, so any double count or
    loss would show.
    """
    settings = {
        "conditioning": control and getattr(comfy, control),
        "cfg": 1.0,
        "steps": 8 if "Auto" in node else 1,
    }
    patches = [
        comfy.patch("predict_twice"),
        *([] if control else [comfy.patch("mix_between_blocks")]),
    ]
    options = {"speedup": 2.0} if "Auto" in node else {"threshold": 0.01, "warmup_steps": 0}
    cached = comfy.sample(name, (node, options), *patches, **settings)
    plain = comfy.sample(name, *patches, **settings)
    assert skipped(cached, node) > 0
    if node == "AutoCache":  # whole predictions are forecast, with the control in them
        assert cached.error(plain) < 0.5 * comfy.sample(
            name, **settings | {"conditioning": None}
        ).error(plain)
    else:
        assert cached.differs_by(plain) < 1e-4


@pytest.mark.long(
    unless=[
        "4-blockstride_demo_transformer-DBCache",
        "4-trained_flux-AutoCache",
        "4-trained_flux-DBCache",
        "4-trained_flux-DBPrune",
        "10-blockstride_demo_transformer-DBCache",
        "10-blockstride_demo_transformer-DBPrune",
        "10-trained_flux-AutoCache",
        "10-trained_flux-DBCache",
        "10-trained_flux-DBPrune",
    ]
)
@pytest.mark.slow(
    unless=[
        "4-trained_flux-AutoCache",
        "4-trained_flux-DBCache",
        "10-blockstride_demo_transformer-DBPrune",
    ]
)
@each_cache
@pytest.mark.parametrize("name", [DEMO, "trained_flux"])
@pytest.mark.parametrize("steps", [4, 6, 10])
def test_a_short_run_saves_work_or_says_why_not(comfy, node, name, steps):
    run = comfy.sample(name, (node, {}), steps=steps, cfg=1.0)
    assert skipped(run, node) > 0 or "threshold" in run.notices(node)


@each_cache
@pytest.mark.parametrize("earlier", EAGER)
def test_of_two_of_our_caches_the_later_counts(comfy, node, earlier):
    run = comfy.sample("wan", (earlier, EAGER[earlier]), (node, EAGER[node] | MILD[node]), steps=8)
    assert torch.equal(
        run.value, comfy.sample("wan", (node, EAGER[node] | MILD[node]), steps=8).value
    )
    assert run.report(earlier)["summary"] == "not used"
    assert f"the later counts: node Blockstride{node}" in run.notices(earlier)


@pytest.mark.slow(unless=["EasyCache-AutoCache", "EasyCache-DBPrune", "LazyCache-DBCache"])
@each_cache
@pytest.mark.parametrize("stock", ["EasyCache", "LazyCache"])
def test_the_same_rule_holds_with_comfyuis_own_caches(comfy, node, stock):
    ours, theirs = (node, EAGER[node]), (stock, STOCK)
    for first, second in ((ours, theirs), (theirs, ours)):
        run = comfy.sample("wan", first, second, steps=8)
        assert torch.equal(run.value, comfy.sample("wan", second, steps=8).value)
        assert "the later counts" in run.notices(node)
        assert stock in run.notices(node)
