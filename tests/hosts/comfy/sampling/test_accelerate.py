from types import SimpleNamespace

import pytest
import torch

from blockstride.core.likeness import psnr
from blockstride.core.run.gains import Stopwatch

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
    ("quality", "steps", "cfg", "sampler", "speedup", "why"),
    [
        ("close", 4, 1.0, "euler", 1, "4 steps are too few"),
        ("close", 8, 4.0, "euler", 1, "8 steps are too few for this sampler and cfg"),
        ("close", 8, 1.0, "euler_ancestral", 1, "euler_ancestral adds noise"),
        ("close", 20, 1.0, "lcm", 1, "lcm may add noise"),
        ("close", 12, 1.0, "euler", 2, "close allows that much for 12 steps of euler"),
        ("close", 30, 2.0, "euler", 2.5, "of 30 model calls"),
        ("fast", 30, 2.0, "euler", 3, "fast allows"),
    ],
)
def test_it_caches_as_much_as_this_very_run_bears(comfy, quality, steps, cfg, sampler, speedup, why):
    scene = {"steps": steps, "cfg": cfg, "sampler_name": sampler}
    run, plain = comfy.sample(DEMO, accelerate(quality), **scene), comfy.sample(DEMO, **scene)
    report = run.report("Accelerate")
    assert (report.get("speedup", 1), why in report["summary"]) == (pytest.approx(speedup, rel=0.1), True)
    assert torch.equal(run.value, plain.value) if speedup == 1 else 35 < psnr(run.value, plain.value) < 100
    assert report["plain_seconds"] > 0.5 * speedup * report["sampling_seconds"] > 0
    assert steps != 12 or torch.equal(run.value, comfy.sample(DEMO, accelerate(quality), **scene).value)


@pytest.mark.parametrize("first", [True, False])
def test_another_node_overrules_it_on_its_own_subject(comfy, first):
    theirs, scene = [("AutoCache", {"speedup": 1}), comfy.parallel(2)], {"steps": 12, "cfg": 1.0}
    run = comfy.sample("wan", *([accelerate(), *theirs] if first else [*theirs, accelerate()]), **scene)
    assert run.differs_by(comfy.sample("wan", **scene)) < 1e-4
    assert run.report("Accelerate")["left_to_others"] == {"cache": "Auto Cache", "parallel": "Parallel Config"}
    assert "Auto Cache decides that" in run.report("Accelerate")["summary"]


def test_it_adds_no_cache_to_comfyuis_own(comfy):
    lazy = "LazyCache", {"reuse_threshold": 0.2, "start_percent": 0.15, "end_percent": 0.95, "verbose": False}
    run = comfy.sample(DEMO, lazy, accelerate(), steps=12, cfg=1.0)
    assert torch.equal(run.value, comfy.sample(DEMO, lazy, steps=12, cfg=1.0).value)
    assert "LazyCache decides that" in run.report("Accelerate")["summary"]


def test_tuning_sets_its_cache_aside(comfy):
    def curve(*steps):
        graph = comfy.workflow(DEMO, *steps, steps=12, cfg=1.0)
        sampler = {name: value for name, value in graph.nodes.pop("KSampler")["inputs"].items() if name != "seed"}
        graph.nodes["RigSave"] = {"class_type": "BlockstrideTuneCache", "inputs": sampler | {"seeds": 1}}
        return comfy.server.run(graph.nodes).reports()["RigSave"]["curve"]

    assert curve(accelerate("fast")) == curve()


def test_the_estimate_keeps_loading_and_the_ranks_start_apart():
    watch, sparse = Stopwatch(100), SimpleNamespace(is_sparse=lambda step: step > 1, step_gain=9)
    watch.ranks_start = 7
    for turn, (start, end) in enumerate([(110, 119), (120, 124), (125, 127), (128, 130)]):
        watch.note(turn, turn, start, end)
    apart = {"sampling_seconds": 15, "loading_seconds": 3 + 5, "ranks_start_seconds": 7}
    assert watch.figures(2, 1.5, sparse) == apart | {"plain_seconds": 3 + 4 * 4 * 2 * 1.5}
