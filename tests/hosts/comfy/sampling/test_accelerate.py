from types import SimpleNamespace

import pytest
import torch

from blockstride.core.base.metrics import psnr
from blockstride.core.session.stopwatch import Stopwatch

DEMO = "blockstride_demo_transformer"


def accelerate(quality="close", **inputs):
    return "Accelerate", {"quality": quality, **inputs}


def test_exact_changes_nothing_and_says_so_without_a_warning(comfy):
    run = comfy.sample(DEMO, accelerate("exact"), steps=12)
    assert torch.equal(run.value, comfy.sample(DEMO, steps=12).value)
    report = run.report("Accelerate")
    assert (report["summary"], report["notices"]) == (
        "ran as usual: exact skips nothing, and there is no second GPU to use",
        [],
    )
    assert report["plain_seconds"] == pytest.approx(report["sampling_seconds"])


@pytest.mark.parametrize(
    ("name", "steps", "sampler", "why"),
    [
        (DEMO, 4, "euler", "5 steps or more are needed"),
        (DEMO, 12, "lcm", "the sampler adds more noise in each step than close could forecast"),
        (
            "rougher",
            12,
            "euler",
            "the model changes more from step to step than close could forecast",
        ),
    ],
)
def test_where_nothing_can_be_skipped_the_picture_stays_and_it_says_why(
    comfy, name, steps, sampler, why
):
    scene = {"steps": steps, "cfg": 1.0, "sampler_name": sampler, "scheduler": "simple"}
    shift = "ModelSamplingSD3", {"shift": 3.0}
    run = comfy.sample(name, shift, accelerate(), **scene)
    assert torch.equal(run.value, comfy.sample(name, shift, **scene).value)
    assert f"no steps were skipped, since {why}" in run.report("Accelerate")["summary"]


@pytest.mark.parametrize(("quality", "tolerance", "speedup"), [("close", 43, 2.2), ("fast", 29, 3)])
def test_it_says_what_it_skipped_and_what_compare_should_show(
    comfy, watch, quality, tolerance, speedup
):
    scene, seen = {"steps": 30, "cfg": 1.0}, watch()
    run = comfy.sample(DEMO, accelerate(quality), seen.model(), **scene)
    report = run.report("Accelerate")
    assert report["speedup"] == 30 / len(seen.calls()) >= speedup
    assert f"skipped {30 - len(seen.calls())} of 30 model calls" in report["summary"]
    assert f"Compare should show about {report['estimated_psnr']:.0f} dB" in report["summary"]
    assert report["tolerance_psnr"] == tolerance < report["estimated_psnr"] + 3
    assert tolerance < psnr(run.value, comfy.sample(DEMO, **scene).value) < 100
    assert report["plain_seconds"] > 0.5 * speedup * report["sampling_seconds"] > 0


def test_the_picture_does_not_depend_on_what_ran_earlier(comfy):
    first = comfy.sample(DEMO, accelerate(), steps=12, cfg=1.0)
    comfy.sample(DEMO, accelerate(), steps=20, cfg=4.0, seed=2)
    assert first.report("Accelerate")["speedup"] > 1
    assert torch.equal(comfy.sample(DEMO, accelerate(), steps=12, cfg=1.0).value, first.value)


@pytest.mark.parametrize(
    ("habit", "options", "steps", "cfg", "speedup"),
    [
        ("tell_a_lower_sigma", {"share": 0.97}, 30, 1.0, 2),
        ("draw_the_noise_again", {}, 20, 1.0, 1),
        ("lower_the_cfg_in_each_step", {}, 30, 2.0, 1.4),
    ],
)
def test_close_holds_under_other_packs_samplers_and_guiders(
    comfy, habit, options, steps, cfg, speedup
):
    patch, scene = comfy.patch(habit, **options), {"steps": steps, "cfg": cfg}
    run = comfy.sample(DEMO, patch, accelerate(), **scene)
    assert (run.report("Accelerate")["speedup"] >= speedup, run.notices("Accelerate")) == (True, "")
    assert psnr(run.value, comfy.sample(DEMO, patch, **scene).value) > 40


@pytest.mark.slow(unless=["False"])
@pytest.mark.parametrize("first", [True, False])
def test_another_node_overrules_it_on_its_own_subject(comfy, first):
    theirs, scene = [("AutoCache", {"speedup": 1}), comfy.parallel(2)], {"steps": 12, "cfg": 1.0}
    run = comfy.sample(
        "wan", *([accelerate(), *theirs] if first else [*theirs, accelerate()]), **scene
    )
    assert run.differs_by(comfy.sample("wan", **scene)) < 1e-4
    assert run.report("Accelerate")["left_to_others"] == {
        "cache": "Auto Cache",
        "parallel": "Parallel Config",
    }
    assert "Auto Cache decides that" in run.report("Accelerate")["summary"]


def test_it_adds_no_cache_to_comfyuis_own(comfy):
    lazy = (
        "LazyCache",
        {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False},
    )
    run = comfy.sample(DEMO, lazy, accelerate(), steps=12, cfg=1.0)
    assert torch.equal(run.value, comfy.sample(DEMO, lazy, steps=12, cfg=1.0).value)
    assert "LazyCache decides that" in run.report("Accelerate")["summary"]


def test_tuning_sets_its_cache_aside(comfy):
    def curve(*steps):
        graph = comfy.workflow(DEMO, *steps, steps=12, cfg=1.0)
        sampler = {
            name: value
            for name, value in graph.nodes.pop("KSampler")["inputs"].items()
            if name != "seed"
        }
        graph.nodes["RigSave"] = {
            "class_type": "BlockstrideTuneCache",
            "inputs": sampler | {"seeds": 1},
        }
        return comfy.server.run(graph.nodes).reports()["RigSave"]["curve"]

    assert curve(accelerate("fast")) == curve()


def test_the_estimate_keeps_loading_and_the_ranks_start_apart():
    watch, sparse = Stopwatch(100), SimpleNamespace(is_sparse=lambda step: step > 1, step_gain=9)
    watch.ranks_start = 7
    for evaluation, (start, end) in enumerate([(110, 119), (120, 124), (125, 127), (128, 130)]):
        watch.note(evaluation, evaluation, start, end)
    apart = {"sampling_seconds": 15, "loading_seconds": 3 + 5, "ranks_start_seconds": 7}
    assert watch.figures(2, 1.5, sparse) == apart | {"plain_seconds": 3 + 4 * 4 * 2 * 1.5}
