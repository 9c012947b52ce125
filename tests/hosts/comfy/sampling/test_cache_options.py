"""The block caches' inputs, one by one."""

from collections import Counter

import pytest
import torch

from blockstride.demo.server import Failed
from blockstride.testbed.miniatures import WITH_RECORD

DEMO = "blockstride_demo_transformer"
block_caches = pytest.mark.parametrize("node", ["DBCache", "DBPrune"])


def eager(node="DBCache", **settings):
    return node, {"threshold": 9.0} | settings


@pytest.mark.long(
    unless=[
        "euler-settings0-expected0",
        "euler-settings1-expected1",
        "euler-settings2-expected2",
        "euler-settings3-expected3",
        "euler-settings4-expected4",
        "euler-settings5-expected5",
        "euler-settings6-expected6",
        "dpm_2-settings0-expected0",
        "dpm_2-settings1-expected1",
    ]
)
@pytest.mark.slow(
    unless=["euler-settings0-expected0", "euler-settings2-expected2", "dpm_2-settings1-expected1"]
)
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"max_skips": 3}, [2, 3, 4]),
        ({"max_skips_in_a_row": 2}, [2, 3, 5, 6, 8, 9]),
        ({"start_percent": 0.45, "end_percent": 0.75}, [5, 6, 7]),
        ({"step_mask": "\ufeff 1011, 0010\r\n01 "}, [1, 4, 5, 7, 8]),
        ({"step_mask": "1011001001", "threshold": 1e-3}, []),
        ({"step_mask": "1011001001", "threshold": 0.0, "mask_mode": "static"}, [1, 4, 5, 7, 8]),
        (
            {"step_mask": "0000000000", "mask_mode": "static", "warmup_steps": 3, "max_skips": 2},
            [3, 4],
        ),
    ],
)
@pytest.mark.parametrize("sampler", ["euler", "dpm_2"])
def test_limits_are_in_steps_whatever_the_samplers_calls(comfy, watch, settings, expected, sampler):
    if sampler != "euler" and "start_percent" in settings:
        pytest.skip("dpm_2 has a schedule of its own, and these limits go by sigma")
    seen = watch()
    run = comfy.sample(
        "wan", eager(**settings), seen.step(), steps=10, cfg=1.0, sampler_name=sampler
    )
    assert run.report("DBCache")["skipped_steps"] == expected
    first, later = (
        {call["sigma"] for call in seen.calls() if call["block"] == block} for block in (0, 3)
    )
    assert len(first - later) >= len(expected)
    assert sampler != "euler" or len(first - later) == len(expected)


def test_skipping_ends_when_the_changes_add_up_to_the_cap(comfy):
    changes = comfy.sample(DEMO, eager(), steps=10).report("DBCache")["changes"]
    cap = changes[2] + changes[3] + changes[4] / 2
    assert comfy.sample(DEMO, eager(max_total_change=cap), steps=10).report("DBCache")[
        "skipped_steps"
    ] == [2, 3, 4]


@pytest.mark.parametrize(("mask", "skipped"), [("101", [1, 3, 4]), ("1010110", [1, 3])])
def test_a_mask_of_another_length_says_so(comfy, mask, skipped):
    run = comfy.sample("wan", eager(step_mask=mask), steps=5)
    assert run.report("DBCache")["skipped_steps"] == skipped
    assert f"step_mask has {len(mask)} steps and the run has 5" in run.notices("DBCache")


@pytest.mark.parametrize(
    ("node", "settings", "message"),
    [
        ("DBCache", {"step_mask": "1102"}, "step_mask has '2'"),
        ("DBCache", {"start_percent": 0.6, "end_percent": 0.5}, "start must come before the end"),
        ("DBPrune", {"keep_blocks": "1, two"}, "keep_blocks has 'two'"),
        ("DBPrune", {"keep_blocks": "4-2"}, "keep_blocks has '4-2'"),
        ("DBPrune", {"keep_blocks": "2-6"}, "blocks are 0 to 5"),
    ],
)
def test_a_bad_setting_fails_on_its_own_node(comfy, node, settings, message):
    with pytest.raises(Failed, match=f"Blockstride{node}: .*{message}"):
        comfy.sample("wan", (node, settings))


OPTIONS = [
    {"cache": "hidden"},
    {"text_cache": "hidden"},
    {"forecast": "quadratic"},
    {"forecast": "chebyshev"},
]


@pytest.mark.long(
    unless=[
        "{'cache': 'hidden'}-DBPrune",
        "{'text_cache': 'hidden'}-DBCache",
        "{'forecast': 'quadratic'}-DBPrune",
    ]
)
@pytest.mark.slow(unless=["{'cache': 'hidden'}-DBPrune"])
@block_caches
@pytest.mark.parametrize("option", OPTIONS, ids=str)
def test_each_stand_in_is_its_own_and_is_the_same_on_ranks(comfy, node, option):
    base = {"warmup_steps": 4, "last_blocks": 1}  # a block after the middle reads the text
    plain, usual = comfy.sample("flux", steps=6), comfy.sample("flux", eager(node, **base), steps=6)
    chosen = comfy.on_ranks(
        lambda *steps: comfy.workflow("flux", eager(node, **base, **option), *steps, steps=6)
    )
    assert min(chosen.differs_by(usual), chosen.differs_by(plain)) > 1e-3
    again = (
        eager(node, **option, last_blocks=1, warmup_steps=0, threshold=1e-3),
        comfy.patch("predict_twice"),
    )
    repeated = comfy.sample("flux", *again, steps=6)
    assert repeated.report(node)["skipped_blocks"] > 0
    assert repeated.differs_by(plain) < 1e-4


def test_a_text_cache_on_a_model_with_no_text_stream_says_so(comfy):
    assert "text_cache does nothing" in comfy.sample("wan", eager(text_cache="hidden")).notices(
        "DBCache"
    )


@pytest.mark.long(unless=["{'probe': 'hidden'}", "{'subsample': 4}"])
@pytest.mark.slow(unless=["{'subsample': 4}"])
@pytest.mark.parametrize(
    "option", [{"probe": "hidden"}, {"subsample": 4}, {"important_tokens": 0.2}], ids=str
)
def test_each_measure_is_its_own_and_is_the_same_on_ranks(comfy, option):
    def changes(*steps, **settings):
        return comfy.sample(DEMO, eager(threshold=0.0, **settings), *steps, steps=8).report(
            "DBCache"
        )["changes"][1:]

    assert changes(**option) != pytest.approx(changes(), rel=1e-4)
    assert changes(comfy.parallel(3), **option) == pytest.approx(changes(**option), rel=1e-3)


@pytest.mark.slow(unless=["1-minimax-DBCache", "1-minimax-DBPrune", "2-ltx2-DBPrune"])
@block_caches
@pytest.mark.parametrize("name", ["minimax", "ltx2"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_change_in_the_audio_alone_forces_a_compute(comfy, node, name, ranks):
    def skipped(*steps):
        cache, twice = (node, {"threshold": 0.5, "warmup_steps": 0}), comfy.patch("predict_twice")
        return comfy.scene(
            name, None, cache, twice, *steps, comfy.parallel(ranks), steps=1, cfg=1.0
        ).report(node)

    assert skipped()["skipped_blocks"] == 2
    for stream in (0, 1):
        report = skipped(comfy.patch("stir", stream=stream))
        assert (report["skipped_blocks"], report["changes"][0] > 0.5) == (0, True)


@block_caches
def test_comfyui_keeps_room_for_the_store_unless_it_is_in_ram(comfy, watch, node):
    def planned(*steps):
        seen = watch()
        run = comfy.sample(
            "wan", comfy.patch("watch_planning", path=str(seen.path)), *steps, steps=4
        )
        return run, torch.tensor(seen.calls()[0], dtype=torch.float64)

    (_, bare), (on_device, room), (in_ram, less) = (
        planned(),
        planned(eager(node)),
        planned(eager(node, store="ram")),
    )
    assert (room - bare >= on_device.report(node)["held_bytes"]).all()
    assert ((less - bare > 0) & (less - bare < 0.6 * (room - bare))).all()
    assert torch.equal(in_ram.value, on_device.value)


@pytest.mark.long(
    unless=[
        "minimax-DBCache",
        "ltx2-DBCache",
        "ltx2-DBPrune",
        "z_image-DBCache",
        "qwen21-DBCache",
        "flux3-DBCache",
        "flux3-DBPrune",
        "flux1-DBCache",
        "flux1-DBPrune",
    ]
)
@pytest.mark.slow(unless=["ltx2-DBCache", "flux3-DBPrune", "flux1-DBCache"])
@block_caches
@pytest.mark.parametrize("name", WITH_RECORD)
def test_the_planned_memory_is_near_what_is_held(comfy, node, name):
    report = comfy.scene(name, None, eager(node)).report(node)
    assert report["held_bytes"] <= report["planned_bytes"] < 2 * report["held_bytes"]


def test_a_linear_forecast_holds_three_hidden_states_and_two_for_each_further_conditioning(comfy):
    held = [
        comfy.sample("wan", eager(), steps=6, cfg=cfg).report("DBCache")["held_bytes"]
        for cfg in (1.0, 2.0)
    ]
    assert held == [states * 45 * 96 * 4 for states in (3, 5)]


def runs_by_block(seen):
    return Counter(call["block"] for call in seen.calls() if call["keys"] == 45)


def test_dbprune_never_prunes_the_first_the_last_and_the_kept_blocks(comfy, watch):
    seen = watch()
    step = eager("DBPrune", last_blocks=1, keep_blocks=" 2 - 3,\r\n")
    report = comfy.sample("wan", step, seen.step(), steps=5, cfg=1.0).report("DBPrune")
    assert runs_by_block(seen) == {0: 5, 1: 2, 2: 5, 3: 5, 4: 2, 5: 5}
    assert (report["skips_by_block"], report["blocks"]) == ([0, 3, 0, 0, 3], 30)


@pytest.mark.parametrize("ranks", [1, 2])
def test_dbprune_stays_under_its_memory_cap_and_says_so(comfy, watch, ranks):
    seen, block = watch(), 3 * 45 * 96 * 4
    step = eager("DBPrune", memory_gb=4.5 * block / 2**30)
    run = comfy.sample("wan", step, seen.step(), comfy.parallel(ranks), steps=5)
    assert runs_by_block(seen) == {
        index: ranks * (4 if index in (1, 2) else 10) for index in range(6)
    }
    assert 0 < run.report("DBPrune")["held_bytes"] <= 4.5 * block / ranks
    assert "memory_gb" in run.notices("DBPrune")


@pytest.mark.long(unless=["2-degrees1", "4-degrees2"])
@pytest.mark.slow(unless=["2-degrees1"])
@pytest.mark.parametrize(
    ("ranks", "degrees"), [(3, {}), (2, {"cfg": 2}), (4, {"cfg": 2, "ulysses": 2})]
)
def test_dbprune_decides_block_by_block_and_alike_on_ranks(comfy, watch, ranks, degrees):
    step, here, there = ("DBPrune", {"relax": True}), watch(), watch()
    alone = comfy.sample(DEMO, step, here.layer("blocks.6.ffn.0"), steps=20)
    spread = comfy.sample(
        DEMO, step, comfy.parallel(ranks, **degrees), there.layer("blocks.6.ffn.0"), steps=20
    )
    skips = alone.report("DBPrune")["skips_by_block"]
    assert len(set(skips)) > 2
    assert spread.report("DBPrune")["skips_by_block"] == skips
    assert spread.differs_by(alone) < 1e-4
    assert len({call["pid"] for call in there.calls()}) == ranks
    assert (
        sum(call["rows"] for call in there.calls())
        == 64 * len(here.calls())
        == 64 * (40 - skips[6])
    )


def test_dbprune_ranks_stay_in_step_when_a_patch_leaves_a_block_out_for_one_side(comfy):
    guidance = "SkipLayerGuidanceDiTSimple", {"double_layers": "2", "single_layers": ""}
    guidance[1].update(start_percent=0.0, end_percent=1.0)
    run = comfy.on_ranks(
        lambda *steps: comfy.workflow("wan", eager("DBPrune"), guidance, *steps, steps=5)
    )
    assert run.report("DBPrune")["skipped_blocks"] > 0
