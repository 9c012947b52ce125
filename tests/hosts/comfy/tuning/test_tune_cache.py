import json
import time

import pytest
import torch

from blockstride.core.base.metrics import psnr
from blockstride.demo.server import Failed

DEMO = "blockstride_demo_transformer"
RUN = {"steps": 28, "cfg": 1.0}


def tuning(comfy, *steps, name=DEMO, **inputs):
    """Its picture is saved. The last seed, which scores, is the one that `comfy.sample` uses."""
    graph = comfy.workflow(name, *steps)
    given = graph.nodes.pop("KSampler")["inputs"]
    links = {key: given[key] for key in ("model", "positive", "latent_image")}
    node, _ = graph.add("BlockstrideTuneCache", **links, **RUN | {"seeds": 1} | inputs)
    graph.nodes["RigSave"]["inputs"]["value"] = [node, 1]
    return graph


def planned(comfy, plan, *steps, name=DEMO, **sampler):
    return comfy.sample(
        name, lambda graph: ("AutoCache", {"plan": plan(graph)}), *steps, **RUN | sampler
    )


def loader(name):
    return lambda graph: graph.add("BlockstrideLoadCachePlan", name=name)


@pytest.fixture(scope="module")
def tuned(comfy):
    return comfy.run(tuning(comfy, speedup=3.0, save_as=" My plan.JSON "))


@pytest.fixture
def folder(comfy, tuned):
    return comfy.server.base / "user" / "blockstride" / "plans"


@pytest.mark.slow
def test_the_plan_does_what_the_node_reported_and_is_no_worse_than_auto_cache(comfy, watch, tuned):
    report, seen, whole = tuned.report("TuneCache"), watch(), watch()
    plain = comfy.sample(DEMO, whole.model(), **RUN)
    run = planned(comfy, lambda graph: report["plan"], seen.model())
    assert [whole.calls().index(call) for call in seen.calls()] == json.loads(report["plan"])[
        "computed"
    ]
    assert 28 / len(seen.calls()) == report["speedup"] == 28 / 9
    assert psnr(run.value, plain.value) == pytest.approx(report["psnr"], abs=0.01)
    assert run.notices("AutoCache") == ""
    assert run.error(plain) <= comfy.sample(DEMO, ("AutoCache", {"speedup": 3.12}), **RUN).error(
        plain
    )
    fewer = dict(report["curve"]["fewer steps"])[28 / 9]
    assert psnr(comfy.sample(DEMO, **RUN | {"steps": 9}).value, plain.value) == pytest.approx(
        fewer, abs=0.01
    )


def test_the_curve_is_drawn_with_both_lines(tuned):
    colours = (tuned.value[0, :340] * 255).round().flatten(0, 1)  # above the key
    for colour in ((0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)):
        assert (colours == torch.tensor(colour)).all(1).sum() > 150
    assert len(tuned.outputs["BlockstrideTuneCache"]["images"]) == 1


@pytest.mark.slow
def test_a_psnr_floor_gives_the_fastest_plan_that_keeps_it(comfy):
    low, high = (
        comfy.run(tuning(comfy, psnr_floor=floor, steps=16)).report("TuneCache")
        for floor in (35.0, 55.0)
    )
    assert 1 < high["speedup"] < low["speedup"]
    assert min(low["psnr"] - 35, high["psnr"] - 55) >= 0
    none = comfy.run(tuning(comfy, name="wan", psnr_floor=99.0, steps=6))
    assert none.report("TuneCache")["speedup"] == 1
    assert "psnr_floor_out_of_reach" in none.codes("TuneCache")


def test_a_saved_plan_loads_by_its_name_as_typed_and_is_read_again_when_it_changes(
    comfy, tuned, folder
):
    report = tuned.report("TuneCache")
    assert (folder / report["file"]).read_text() == report["plan"]
    assert report["file"] == "My plan.json"
    pasted = planned(comfy, lambda graph: report["plan"])
    assert torch.equal(planned(comfy, loader(" my PLAN")).value, pasted.value)
    for computed, encoding in (([0, 9, 18, 27], "utf-16"), ([0, 7, 14, 21, 27], "utf-8-sig")):
        (folder / "edited.json").write_text(
            json.dumps(json.loads(report["plan"]) | {"computed": computed}), encoding
        )
        assert planned(comfy, loader("edited.json")).report("AutoCache")["computed_calls"] == len(
            computed
        )


def test_a_saved_plans_name_may_be_typed_in_place_of_the_plan(comfy, tuned):
    assert "by the plan" in planned(comfy, lambda graph: "my plan ").report("AutoCache")["summary"]
    with pytest.raises(Failed, match="There is no plan 'another' in user/blockstride/plans"):
        planned(comfy, lambda graph: "another")


def test_saving_never_overwrites_another_plan(comfy, folder):
    (folder / "taken.json").write_text("precious")
    names = [
        comfy.run(tuning(comfy, steps=5, save_as="taken")).report("TuneCache")["file"]
        for _ in range(2)
    ]
    assert names == ["taken (2).json"] * 2
    assert (folder / "taken.json").read_text() == "precious"


@pytest.mark.parametrize(
    "name", ["../outside", "..\\outside", "sub/plan", "C:plan", "..", "NUL", "x" * 101]
)
def test_a_plan_is_written_only_in_its_folder(comfy, watch, name):
    seen = watch()
    with pytest.raises(Failed, match="can't name a plan"):
        comfy.run(tuning(comfy, seen.model(), save_as=name))
    assert seen.calls() == []


def test_a_plan_is_read_only_in_its_folder(comfy, tuned, folder):
    (outside := folder.parent / "outside.json").write_text(tuned.report("TuneCache")["plan"])
    (folder / "link.json").symlink_to(outside)
    for name in ("../outside.json", str(outside), "link.json"):
        with pytest.raises(Failed, match="There is no plan"):
            planned(comfy, loader(name))


@pytest.mark.parametrize(
    ("name", "sampler", "computed", "notice"),
    [
        (DEMO, {"steps": 56}, 18, "was fitted to these"),
        (DEMO, {"sampler_name": "dpmpp_2m"}, 9, "tuned with euler"),
        ("trained_flux", {}, 14, "not used, because it is for WAN21_T2V with 12 blocks"),
    ],
)
def test_on_another_run_a_plan_adapts_or_says_why_not(
    comfy, watch, tuned, name, sampler, computed, notice
):
    seen = watch()
    run = planned(
        comfy, lambda graph: tuned.report("TuneCache")["plan"], seen.model(), name=name, **sampler
    )
    assert len(seen.calls()) == computed or (name != DEMO and len(seen.calls()) == computed + 1)
    assert notice in run.notices("AutoCache")


@pytest.mark.long(unless=["heun", "euler_ancestral"])
@pytest.mark.slow(unless=["euler_ancestral"])
@pytest.mark.parametrize("sampler", ["heun", "euler_ancestral", "euler_cfg_pp", "uni_pc"])
def test_it_takes_a_custom_sampler_and_sigmas_and_sets_an_earlier_cache_aside(comfy, sampler):
    graph = tuning(comfy, ("DBCache", {"threshold": 9.0}))
    inputs = graph.nodes["BlockstrideTuneCache"]["inputs"]
    inputs["sampler"] = graph.add("KSamplerSelect", sampler_name=sampler)
    inputs["sigmas"] = graph.add(
        "ManualSigmas", sigmas="1, .99375, .9875, .98125, .975, .909375, .725, .421875, 0"
    )
    run = comfy.run(graph)
    assert json.loads(run.report("TuneCache")["plan"])["sigmas"][5] == pytest.approx(0.909375)
    assert (run.report("TuneCache")["speedup"], "BlockstrideDBCache" in run.outputs) == (2, False)
    assert 15 < run.report("TuneCache")["psnr"] < 100


def test_it_tunes_a_model_of_video_and_audio(comfy):
    graph = tuning(comfy, name="minimax", steps=8)
    setting = json.dumps({"latent": [(1, 24, 2, 6, 10), (1, 32, 2, 5)], "text": 16})
    node, _ = graph.add("Scene", setting=setting, nonce="")
    graph.nodes["BlockstrideTuneCache"]["inputs"] |= {
        "positive": [node, 0],
        "latent_image": [node, 2],
    }
    report = comfy.run(graph).report("TuneCache")
    plain, planned = (
        comfy.scene("minimax", None, *steps, steps=8, cfg=1.0).value.split(
            [24 * 2 * 6 * 10, 32 * 2 * 5]
        )
        for steps in ([], [("AutoCache", {"plan": report["plan"]})])
    )
    scores = [psnr(ours[None], theirs[None]) for ours, theirs in zip(planned, plain, strict=True)]
    assert report["psnr"] == pytest.approx(min(scores), abs=0.01)
    assert max(scores) > min(scores) + 1


@pytest.mark.parametrize(
    ("inputs", "message"), [({"steps": 3}, "four steps or more"), ({"cfg": 4.0}, "a negative")]
)
def test_what_cannot_be_tuned_is_refused(comfy, inputs, message):
    with pytest.raises(Failed, match=message):
        comfy.run(tuning(comfy, **inputs))


def test_cancel_stops_it_and_saves_nothing(comfy, folder, tmp_path):
    started = tmp_path / "started"
    prompt = comfy.server.submit(
        tuning(comfy, comfy.patch("dawdle", path=str(started)), save_as="cancelled").nodes
    )
    deadline = time.monotonic() + 60
    while not started.exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    comfy.server.get("/interrupt", {})
    with pytest.raises(Failed, match="interrupted"):
        comfy.server.wait(prompt, 120)
    assert not (folder / "cancelled.json").exists()
