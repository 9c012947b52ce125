import re
from types import SimpleNamespace

import pytest
import torch
from comfy.samplers import SAMPLER_NAMES, sampler_object

from blockstride.core.base.metrics import psnr
from blockstride.core.base.plan_format import SamplingSetup
from blockstride.core.session.stopwatch import Stopwatch
from blockstride.hosts.comfy.sampling.workload import sampler_name

DEMO = "blockstride_demo_transformer"


def accelerate(quality="close", **inputs):
    return "Accelerate", {"quality": quality, **inputs}


def test_exact_changes_nothing_and_says_so_without_a_warning(comfy):
    run = comfy.sample(DEMO, accelerate("exact"), steps=12)
    assert torch.equal(run.value, comfy.sample(DEMO, steps=12).value)
    report = run.report("Accelerate")
    assert re.fullmatch(r"changed nothing, and sampling took [\d.]+ s", report["summary"])
    assert report["reason"] == "The quality exact skips no steps, and there is no second GPU."
    assert "try the quality close" in report["next_step"] and report["notices"] == []
    assert report["plain_seconds"] == pytest.approx(report["sampling_seconds"])


@pytest.mark.parametrize(
    ("name", "steps", "sampler", "why", "next_step"),
    [
        (DEMO, 1, "euler", "1 step is too few to skip any", "Only a second GPU"),
        (DEMO, 4, "euler", "4 steps are too few to skip any", "Only a second GPU"),
        (DEMO, 12, "lcm", "The sampler adds too much noise", "a sampler that adds no noise"),
        ("rougher", 12, "euler", "The model changes too much", "try the quality fast"),
    ],
)
def test_where_nothing_can_be_skipped_the_picture_stays_and_it_says_why_and_what_would_help(
    comfy, name, steps, sampler, why, next_step
):
    scene = {"steps": steps, "cfg": 1.0, "sampler_name": sampler, "scheduler": "simple"}
    shift = "ModelSamplingSD3", {"shift": 3.0}
    run = comfy.sample(name, shift, accelerate(), **scene)
    assert torch.equal(run.value, comfy.sample(name, shift, **scene).value)
    report = run.report("Accelerate")
    assert report["reason"].startswith(why) and next_step in report["next_step"]


@pytest.mark.parametrize("quality", ["exact", "close", "fast"])
def test_with_four_steps_no_other_quality_is_advised_but_a_queue_is(comfy, quality):
    report = comfy.sample(DEMO, accelerate(quality, devices="cpu,cpu"), steps=4).report(
        "Accelerate"
    )
    assert report["reason"] == (
        "4 steps are too few to skip any, and a second GPU would not make this run faster."
    )
    assert "queue several prompts" in report["next_step"]


@pytest.mark.parametrize(
    "inputs", [{"devices": "cpu"}, {"devices": "cpu,cpu", "work_ahead": False}]
)
def test_what_the_user_has_ruled_out_is_not_advised(comfy, inputs):
    report = comfy.sample(DEMO, accelerate(**inputs), steps=4).report("Accelerate")
    assert report["next_step"] == "There is nothing more to gain here."
    assert "no second GPU" not in report["reason"]


def test_each_report_names_its_sampler(comfy):
    graph = comfy.workflow(DEMO, accelerate())
    first = graph.nodes["KSampler"]["inputs"]
    second = graph.add("KSampler", **first | {"latent_image": ["KSampler", 0]})
    graph.nodes["KSampler2"]["_meta"] = {"title": "Refine"}
    graph.nodes["RigSave"]["inputs"]["value"] = second
    entries = comfy.run(graph).outputs["BlockstrideAccelerate"]["blockstride"]
    served = [(entry["for_node"], entry["for_title"]) for entry in entries]
    assert served == [("KSampler", "KSampler"), ("KSampler2", "Refine")]


def test_every_sampler_goes_by_the_name_that_the_user_chose():
    names = [sampler_name(sampler_object(name)) for name in SAMPLER_NAMES]
    assert names == [name.lower() for name in SAMPLER_NAMES]


@pytest.mark.parametrize(("stored", "chosen"), [("euler", "ddim"), ("unipc", "uni_pc")])
def test_a_plan_that_has_a_samplers_other_name_still_suits_it(stored, chosen):
    sigmas = [1.0, 0.5, 0.0]
    plan, run = SamplingSetup("Flux", stored, sigmas), SamplingSetup("Flux", chosen, sigmas)
    assert plan.check_applies_to(run) == []


@pytest.mark.parametrize("node", ["Accelerate", "AutoCache", "DBCache", "DBPrune"])
def test_one_of_a_thing_is_never_a_plural(comfy, node):
    report = comfy.sample("wan", (node, {}), steps=1, cfg=1.0).report(node)
    text = " ".join([report["summary"], report.get("reason", ""), *report["notices"]])
    assert re.search(r"\b1 (step|model call)\b", text)
    assert not re.search(r"\b1 (model )?(steps|calls|blocks)", text)


@pytest.mark.parametrize(("quality", "tolerance", "speedup"), [("close", 43, 2.2), ("fast", 29, 3)])
def test_it_says_what_it_skipped_and_what_compare_should_show(
    comfy, watch, quality, tolerance, speedup
):
    scene, seen = {"steps": 30, "cfg": 1.0}, watch()
    run = comfy.sample(DEMO, accelerate(quality), seen.model(), **scene)
    report = run.report("Accelerate")
    assert report["speedup"] == 30 / len(seen.calls()) >= speedup
    assert f"skipped {30 - len(seen.calls())} of 30 model calls" in report["summary"]
    assert f"Compare should show about {report['estimated_psnr']:.0f} dB" in report["reason"]
    assert re.search(r"so sampling took [\d.]+ s in place of about [\d.]+ s$", report["summary"])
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
    assert run.report("Accelerate")["reason"] == "Auto Cache decides which steps are skipped."


def test_it_adds_no_cache_to_comfyuis_own(comfy):
    lazy = (
        "LazyCache",
        {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False},
    )
    run = comfy.sample(DEMO, lazy, accelerate(), steps=12, cfg=1.0)
    assert torch.equal(run.value, comfy.sample(DEMO, lazy, steps=12, cfg=1.0).value)
    report = run.report("Accelerate")
    assert report["reason"].startswith("LazyCache decides which steps are skipped")
    assert "skip" not in report["summary"] and "quality" not in report["next_step"]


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
