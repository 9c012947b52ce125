"""Models with no record, an outdated one, or one from another pack."""

import json

import pytest

from blockstride.dev import ROOT

EXACT = 1e-4


def test_a_unet_gets_cfg_parallel_and_a_notice_from_the_cache(comfy):
    run = comfy.sample("SmallUNet", ("DBCache", {"threshold": 9.0}), comfy.parallel(3))
    assert run.differs_by(comfy.sample("SmallUNet")) < EXACT * run.value.std()
    assert [run.report("ParallelConfig")[key] for key in ("cfg", "calls", "rounds")] == [2, 6, 3]
    assert "UNet" in run.notices("DBCache")
    alone = comfy.sample("SmallUNet", comfy.parallel(2), cfg=1.0)
    assert alone.report("ParallelConfig")["splits"]["lean"] == 4 * 3
    assert alone.differs_by(comfy.sample("SmallUNet", cfg=1.0)) < EXACT * run.value.std()


def test_a_block_that_has_outgrown_its_record_gets_a_notice_and_the_right_picture(comfy):
    steps = (
        comfy.patch("change_the_class", new_argument=True),
        comfy.parallel(2),
        ("DBCache", {"threshold": 0.0}),
    )
    run = comfy.sample("wan", *steps)
    assert run.differs_by(comfy.sample("wan")) < EXACT
    assert run.report("ParallelConfig")["splits"]["lean"] > 0
    assert "new argument per_token_gate" in run.notices("ParallelConfig")


def documented_record():
    return json.loads(
        (ROOT / "docs/development.md").read_text().split("blockstride_family = ")[1].split("```")[0]
    )


@pytest.mark.slow
def test_another_pack_can_add_a_record(comfy, watch):
    seen, plain = watch(), comfy.scene("kandinsky", None)
    steps = comfy.patch("change_the_class", record=documented_record()), comfy.parallel(3)
    spread = comfy.scene(
        "kandinsky", None, *steps, seen.layer("visual_transformer_blocks.2.feed_forward.in_layer")
    )
    assert spread.report("ParallelConfig")["ulysses"] == 3, spread.notices("ParallelConfig")
    assert spread.differs_by(plain) < EXACT
    assert len({call["pid"] for call in seen.calls()}) == 3
    sliced = comfy.scene("kandinsky", None, steps[0], comfy.parallel(4, tensor=2, pipeline=2))
    assert sliced.report("ParallelConfig")["tensor"] == 2, sliced.notices("ParallelConfig")
    assert sliced.differs_by(plain) < EXACT


@pytest.mark.slow(unless=["change0-no longer fits", "change2-does not hold"])
@pytest.mark.parametrize(
    ("change", "notice"),
    [
        ({"blocks": "gone"}, "no longer fits"),
        ({"role": "odd"}, "not a valid record"),
        ({"attention": {"feed_forward": "heads"}}, "does not hold"),
    ],
)
def test_a_wrong_record_gets_a_notice_and_the_right_picture_and_the_ranks_live_on(
    comfy, change, notice
):
    record = documented_record()
    record["stages"][0] |= change
    comfy.sample("wan", comfy.parallel(2))
    ranks = comfy.ranks()
    run = comfy.scene(
        "kandinsky", None, comfy.patch("change_the_class", record=record), comfy.parallel(2)
    )
    assert run.differs_by(comfy.scene("kandinsky", None)) < EXACT
    assert notice in run.notices("ParallelConfig")
    assert comfy.ranks() == ranks


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wrong_record_costs_only_what_needs_the_blocks(comfy, ranks):
    record, auto = documented_record(), ("AutoCache", {})
    record["stages"][0]["returns"] = ["visual_embed"]
    steps = (
        comfy.patch("change_the_class", record=record),
        auto,
        ("FastAttention", {}),
        comfy.parallel(ranks, cfg=ranks),
    )
    run = comfy.scene("kandinsky", None, *steps, steps=6)
    assert run.differs_by(comfy.scene("kandinsky", None, auto, steps=6)) < EXACT
    assert run.report("AutoCache")["speedup"] == 2
    assert "spec_mismatch" in run.codes("FastAttention")
    assert len(run.report("ParallelConfig")["devices"]) == 2 * (ranks - 1)


@pytest.mark.parametrize("degrees", [{"ulysses": 2}, {"ulysses": 3}, {"ring": 2}], ids=str)
def test_grouped_query_attention_is_split_exactly(comfy, degrees):
    stage = {"blocks": "layers", "streams": {"hidden_states": ["all"]}, "returns": "hidden_states"}
    stage |= {
        "per_token": {"image_rotary_emb": 1},
        "shared": ["attention_mask", "temb"],
        "attention": {"attn": "heads"},
    }
    record = comfy.patch(
        "change_the_class", record={"name": "OmniGen2", "tokens": ["all"], "stages": [stage]}
    )
    spread = comfy.scene("omnigen", None, record, comfy.parallel(*degrees.values(), **degrees))
    assert spread.report("ParallelConfig").items() >= degrees.items(), spread.notices(
        "ParallelConfig"
    )
    assert spread.differs_by(comfy.scene("omnigen", None)) < EXACT
