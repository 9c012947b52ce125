import json
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from blockstride.core.base.metrics import psnr
from blockstride.demo.server import Failed
from blockstride.testbed.graph import Graph
from blockstride.testbed.miniatures import MINIATURES, noise

DEMO = "blockstride_demo_transformer"
SHAPES = {"wan": (2, 16, 4, 12, 14), "flux": (2, 16, 14, 18)}
MIXED = "FSFF", "WBRS", "RWBW", "SRWB"


def widened(name):
    """A window pays only where the picture is much larger than the rest.

    SCAIL's reference fixes its sides.
    """
    spec = MINIATURES[name]
    (*first, height, width), *sound = spec.latent
    picture = (1, 16, 12, height, width) if name == "wan_scail" else (*first, 3 * height, 2 * width)
    scenes = (
        {"pose": {"pose_video_latent": noise(1, 16, 2, *picture[3:])}}
        if name == "wan_animate2"
        else spec.scenes
    )
    return replace(spec, latent=[picture, *sound], scenes=scenes)


@pytest.fixture(scope="module")
def fast(comfy):
    """A step that applies `rows`, repeated over the blocks, as a plan for this model
    in four steps.
    """

    @cache
    def calibrated(name, wide):
        spec = widened(name) if wide else None
        graph = (
            comfy.workflow(name, steps=4, cfg=1.0)
            if name in SHAPES
            else comfy.staged(name, "", steps=4, cfg=1.0, spec=spec)
        )
        return json.loads(comfy.calibrate(graph)["plan"])

    def step(name, rows=MIXED, plan=(), wide=False, **inputs):
        depth = len(calibrated(name, wide)["attention"][0])
        fields = (
            calibrated(name, wide)
            | {"attention": [(row * depth)[:depth] for row in rows]}
            | dict(plan)
        )
        return "FastAttention", {"plan": json.dumps(fields), **inputs}

    return step


def sample(comfy, name, *steps, **more):
    return comfy.sample(
        name, *steps, **{"steps": 4, "shape": SHAPES[name], "tokens": (7, 5)} | more
    )


@pytest.fixture(scope="module")
def alone(comfy, fast):
    return cache(lambda name: sample(comfy, name, fast(name)))


def pairs(calls):
    return sum(call["batch"] * call["heads"] * call["queries"] * call["keys"] for call in calls)


@pytest.mark.parametrize("name", SHAPES)
def test_an_all_full_plan_is_bit_identical(comfy, fast, name):
    full = sample(comfy, name, fast(name, "FFFF"), tokens=(7, 7))
    assert full.differs_by(sample(comfy, name, tokens=(7, 7))) == 0
    assert (full.report("FastAttention")["saved"], full.report("FastAttention")["held_bytes"]) == (
        0,
        0,
    )


@pytest.mark.slow(unless=["FRRR-reuse", "SSSS-share"])
@pytest.mark.parametrize(
    ("rows", "choice"), [("FWWW", "window"), ("FRRR", "reuse"), ("SSSS", "share")]
)
def test_each_choice_saves_the_work_that_it_reports(comfy, fast, watch, rows, choice):
    plain, ours = watch(), watch()
    sample(comfy, "flux", plain.step(), tokens=(7, 7))
    report = sample(comfy, "flux", ours.step(), fast("flux", rows), tokens=(7, 7)).report(
        "FastAttention"
    )
    assert 1 - pairs(ours.calls()) / pairs(plain.calls()) == pytest.approx(report["saved"])
    assert report["saved"] > 0.35 and report[choice] >= report["saved"]


@pytest.mark.long(
    unless=[
        "flux-2-degrees1",
        "flux-2-degrees2",
        "flux-4-degrees3",
        "wan-4-degrees4",
        "wan-4-degrees5",
        "wan-2-degrees6",
    ]
)
@pytest.mark.slow(unless=["flux-2-degrees1", "wan-4-degrees5", "wan-2-degrees6"])
@pytest.mark.parametrize(
    ("name", "ranks", "degrees"),
    [
        ("flux", 4, {"ulysses": 4}),
        ("flux", 2, {"ring": 2}),
        ("flux", 2, {"tensor": 2}),
        ("flux", 4, {"pipeline": 2, "ulysses": 2, "bands": 2, "warmup_steps": 9}),
        ("wan", 4, {"ring": 2, "ulysses": 2}),
        ("wan", 4, {"data": 2, "pipeline": 2}),
        ("wan", 2, {"cfg": 2}),
    ],
)
def test_ranks_match_one_process_under_the_same_plan(comfy, fast, alone, name, ranks, degrees):
    spread = sample(comfy, name, comfy.parallel(ranks, **degrees), fast(name))
    assert len(spread.report("ParallelConfig")["devices"]) == ranks, spread.notices(
        "ParallelConfig"
    )
    assert spread.differs_by(alone(name)) < 1e-4
    ours, theirs = (run.report("FastAttention") for run in (spread, alone(name)))
    assert (
        min(ours["reuse"], ours["window"], ours["share"]) > 0.1
        and ours["held_bytes"] == theirs["held_bytes"]
    )
    assert ("ulysses took cfg's ranks" in spread.notices("ParallelConfig")) == ("cfg" in degrees)


def test_a_plan_that_does_not_share_keeps_cfg_parallel(comfy, fast):
    step = fast("wan", "FWRW")
    spread = sample(comfy, "wan", step, comfy.parallel(2, cfg=2))
    assert (
        spread.report("ParallelConfig")["cfg"] == 2
        and spread.differs_by(sample(comfy, "wan", step)) < 1e-4
    )


@pytest.mark.slow
def test_bands_take_windows_of_their_own_rows(comfy, fast):
    def in_bands(stages, *steps):
        return sample(
            comfy, "wan", comfy.parallel(stages, pipeline=stages, bands=2, warmup_steps=1), *steps
        )

    two, three = (in_bands(stages, fast("wan", "FFWW")) for stages in (2, 3))
    assert (
        two.report("ParallelConfig")["calls_in_bands"] == 6
        and two.report("FastAttention")["window"] == 0.5
    )
    assert two.differs_by(three) < 1e-4 < two.differs_by(in_bands(2))


@pytest.mark.long(unless=["minimax-sound", "qwen-edit", "sd35-", "qwen21-edit", "wan_scail-pose"])
@pytest.mark.slow(unless=["minimax-sound", "qwen21-edit"])
@pytest.mark.parametrize(
    ("name", "scene"),
    [
        ("minimax", "sound"),
        ("ltx2", ""),
        ("z_image", "omni"),
        ("qwen", "edit"),
        ("sd35", ""),
        ("pixart", ""),
        ("qwen21", "edit"),
        ("flux3", "reference"),
        ("wan_scail", "pose"),
        ("anima", ""),
        ("wan_animate2", "pose"),
    ],
)
def test_other_families_match_on_ranks(comfy, fast, name, scene):
    here, spread = (
        comfy.scene(
            name,
            scene,
            fast(name, MIXED, {"window": 0.01}, wide=True),
            *more,
            steps=4,
            spec=widened(name),
        )
        for more in ((), [comfy.parallel(2)])
    )
    assert len(spread.report("ParallelConfig")["devices"]) == 2 and spread.error(here) < 1e-5
    assert here.report("FastAttention")["window"] == pytest.approx(
        spread.report("FastAttention")["window"]
    )
    assert (
        here.report("FastAttention")["window"] > 0
        and not here.outputs["Inspect"]["seen"][0]["wrapped"]
    )


@pytest.mark.long(
    unless=["minimax-keyframe-30", "z_image-omni-35", "hunyuan-reference-45", "flux1-kontext-35"]
)
@pytest.mark.slow(unless=["minimax-keyframe-30", "flux1-kontext-35"])
@pytest.mark.parametrize(
    ("name", "scene", "size"),
    [
        ("minimax", "keyframe", 30),
        ("z_image", "omni", 35),
        ("krea", "reference", 35),
        ("hunyuan", "reference", 45),
        ("flux1", "kontext", 35),
    ],
)
def test_the_picture_is_found_among_text_and_references(comfy, fast, watch, name, scene, size):
    def second_step(*steps):
        seen = watch()
        comfy.scene(
            name, scene, comfy.patch("watch_blank", path=str(seen.path)), *steps, steps=4, cfg=1.0
        )
        sigma = sorted({call["sigma"] for call in seen.calls()})[-2]
        return [call for call in seen.calls() if call["sigma"] == sigma]

    def starts(values):
        """From the end, since Z-Image's refiner sees the picture first, without the text."""
        return [
            at - len(values)
            for at in range(len(values) - size + 1)
            if np.ptp(values[at : at + size]) < 1e-3
        ]

    calls = second_step()
    (start,) = next(filter(None, (starts(call["v"]) for call in calls)))
    plain, spared = (
        max(run, key=lambda call: len(call["v"]))["q"]
        for run in (calls, second_step(fast(name, "FRFF")))
    )
    assert spared == pytest.approx(plain[:start] + plain[start:][size:], abs=1e-3)


@pytest.mark.slow(unless=["cached1", "cached2"])
@pytest.mark.parametrize(
    "cached",
    [
        ("DBCache", {"threshold": 10.0, "warmup_steps": 1, "max_skips": 1}),
        ("DBPrune", {"threshold": 10.0, "warmup_steps": 3}),
        ("AutoCache", {"speedup": 1.3}),
    ],
)
def test_a_cache_and_fast_attention_both_work_here_and_on_ranks(comfy, fast, alone, cached):
    here = sample(comfy, "wan", cached, fast("wan"))
    assert sample(comfy, "wan", fast("wan"), comfy.parallel(2), cached).differs_by(here) < 1e-4
    assert here.report("FastAttention")["saved"] > 0.2 and here.differs_by(alone("wan")) > 1e-3


def test_the_memory_cap_holds_and_gives_the_same_result_on_ranks(comfy, fast, alone):
    whole = alone("wan").report("FastAttention")
    assert whole["held_bytes"] <= whole["planned_bytes"]
    cap = round(whole["planned_bytes"] / 2 / 2**30, 6)
    capped = sample(comfy, "wan", fast("wan", memory_gb=cap))
    assert 0 < capped.report("FastAttention")["held_bytes"] <= cap * 2**30
    assert 0 < capped.report("FastAttention")["saved"] < whole["saved"]
    assert "fast_attention_memory_limit" in capped.codes("FastAttention")
    assert (
        sample(comfy, "wan", fast("wan", memory_gb=cap, store="ram"), comfy.parallel(2)).differs_by(
            capped
        )
        < 1e-4
    )


def test_nothing_carries_over_from_a_failed_run_or_between_tiles(comfy, fast, alone):
    with pytest.raises(Failed):
        sample(comfy, "wan", fast("wan"), comfy.patch("stop_at", sigma=0.8, cancel=False))
    graph = Graph()
    graph.add("CountCaches", nonce="after fast attention")
    assert comfy.server.run(graph.nodes).outputs["CountCaches"]["live"] == [0]
    assert sample(comfy, "wan", fast("wan")).differs_by(alone("wan")) == 0
    tiled = sample(comfy, "wan", comfy.patch("tile"), fast("wan", "FFFR"))
    first = sample(comfy, "wan", comfy.patch("tile"), fast("wan", "FFFR"), comfy.parallel(2))
    assert tiled.report("FastAttention")["reuse"] == 0.25 and tiled.differs_by(first) < 1e-4


def test_a_plan_for_another_model_depth_or_size_is_refused_or_adapted(comfy, fast, alone):
    usual = sample(comfy, "wan", ("FastAttention", {}))
    for step, reason in (
        (fast("flux"), "it is for Flux with 4 blocks, and this is WAN21_T2V with 6 blocks"),
        (
            fast("wan", plan={"attention": MIXED}),
            "it has choices for 4 blocks, and this model has 6",
        ),
    ):
        refused = sample(comfy, "wan", step)
        assert f"The built-in policy ran in place of the plan, because {reason}" in refused.notices(
            "FastAttention"
        )
        assert refused.differs_by(usual) == 0
    assert "for 3 x 3 x 5 tokens, and its window was scaled to 4 x 6 x 7" in alone("wan").notices(
        "FastAttention"
    )
    assert "other sigmas (4 steps)" in sample(comfy, "wan", fast("wan"), steps=6).notices(
        "FastAttention"
    )


def test_what_it_cannot_serve_attends_in_full_and_says_why(comfy, fast):
    for name, scene, step, notice in (
        ("auraflow", "", ("FastAttention", {}), "no record of MMDiT"),
        ("ltx", "guide", fast("ltx"), "A mask or a patch shapes some attention"),
        ("wan_t2v", "", ("FastAttention", {}), "too few tokens for a window"),
    ):
        ours = comfy.scene(name, scene, step, steps=4, cfg=1.0)
        assert notice in ours.notices("FastAttention")
        assert ours.differs_by(comfy.scene(name, scene, steps=4, cfg=1.0)) == 0


def test_the_built_in_policy_is_modest_on_a_trained_model(comfy):
    plain, ours = (
        comfy.sample(DEMO, *steps, steps=12, cfg=1.0) for steps in ((), [("FastAttention", {})])
    )
    assert (
        0.2 < ours.report("FastAttention")["saved"] < 0.4
        and 35 < psnr(ours.value, plain.value) < 100
    )


def test_a_calibrated_plan_is_saved_loaded_and_keeps_its_promise(comfy, watch):
    calls = watch()
    graph = comfy.workflow(DEMO, calls.model(), steps=12, cfg=1.0)
    report = comfy.calibrate(graph, saving=0.5, save_as="Half", first_seed=0)
    assert len(calls.calls()) == 3 * 12 and report["file"] == "Half.json"
    assert 0.5 <= report["saved"] < 0.55 and report["psnr"] > 30

    def loaded(graph):
        return "FastAttention", {"plan": graph.add("BlockstrideLoadCachePlan", name="half")}

    plain, ours = (
        comfy.sample(DEMO, *steps, steps=12, cfg=1.0, seed=1) for steps in ((), [loaded])
    )
    assert ours.report("FastAttention")["saved"] == report["saved"] and not ours.notices(
        "FastAttention"
    )
    assert psnr(ours.value, plain.value) == pytest.approx(report["psnr"], abs=0.01)
    with pytest.raises(Failed, match="Give it to Apply Fast Attention"):
        comfy.sample(DEMO, ("AutoCache", {"plan": report["plan"]}))
