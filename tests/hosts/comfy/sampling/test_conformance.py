"""Every family is held to the same promises. To add one, add its record and its miniature."""

import pytest
import torch

from blockstride.hosts.comfy.models.spec_lookup import spec_of
from blockstride.hosts.comfy.models.specs import MODEL_SPECS
from blockstride.testbed import models
from blockstride.testbed.miniatures import MINIATURES, WITH_RECORD, WITHOUT_RECORD

EXACT = 1e-4
SCENES = [(name, scene) for name, spec in WITH_RECORD.items() for scene in (None, *spec.scenes)]
# The face encoder works at 512 x 512 in every call, so that scene runs only where nothing else can
# stand in for it.
BUSIEST = {
    name: next((s for s in reversed(spec.scenes) if s != "face"), None)
    for name, spec in MINIATURES.items()
}


ASIDES = {"qwen21": 2, "wan_animate2": 14}  # a block's, in seven steps


def rows(seen):
    return seen.by_process("rows")


def assert_matches(spread, plain, ranks):
    assert len(spread.report("ParallelConfig")["devices"]) == ranks, spread.notices(
        "ParallelConfig"
    )
    assert spread.differs_by(plain) < EXACT * max(1, plain.value.std())


def assert_by_record(spread):
    report = spread.report("ParallelConfig")
    assert (
        report["splits"]["record"] == sum(report["splits"].values()) > 0 and not report["notices"]
    ), report
    return True


@pytest.mark.long(
    unless=[
        "minimax-sound",
        "ltx-frames",
        "ltx-guide",
        "wan_vace-control",
        "qwen21-None",
        "qwen21-edit",
        "mage-edit",
        "flux3-reference",
        "pixart-None",
    ]
)
@pytest.mark.slow(unless=["ltx-guide", "qwen21-None", "mage-edit"])
@pytest.mark.parametrize(("name", "scene"), SCENES)
def test_two_and_three_ranks_share_the_tokens_and_match_the_plain_run(comfy, watch, name, scene):
    layer, whole, settings = (
        MINIATURES[name].layer,
        watch(),
        {"steps": 1, "cfg": 1.0} if scene == "face" else {"steps": 2},
    )
    plain = comfy.scene(name, scene, whole.layer(layer), **settings)
    assert scene is None or not torch.equal(
        plain.value, comfy.scene(name, "none", **settings).value
    )
    for ranks in (2, 3):
        seen = watch()
        assert_matches(
            spread := comfy.scene(
                name, scene, comfy.parallel(ranks), seen.layer(layer), **settings
            ),
            plain,
            ranks,
        )
        assert_by_record(spread)
        assert len(rows(seen)) == ranks
        assert rows(seen).total() == rows(whole).total()
        assert max(rows(seen).values()) < 1.15 * rows(whole).total() / ranks


@pytest.mark.long(
    unless=["minimax", "wan_t2v", "wan_vace", "wan_animate2", "qwen21", "flux3", "flux1"]
)
@pytest.mark.slow(unless=["wan_animate2", "qwen21"])
@pytest.mark.parametrize("name", WITH_RECORD)
def test_ring_tensor_and_pipeline_share_the_work_and_match_the_plain_run(comfy, watch, name):
    lora = "LoraLoaderModelOnly", {"lora_name": f"{name}.safetensors", "strength_model": 2.0}
    whole = watch()
    plain = comfy.scene(name, BUSIEST[name], lora, whole.work(), steps=1)
    for axis in ("ring", "tensor", "pipeline"):
        seen = watch()
        spread = comfy.scene(
            name, BUSIEST[name], lora, comfy.parallel(2, **{axis: 2}), seen.work(), steps=1
        )
        assert_matches(spread, plain, 2)
        assert axis == "pipeline" or assert_by_record(spread)
        assert len(seen.by_process()) == 2
        assert max(seen.by_process().values()) < 0.85 * whole.by_process().total()


@pytest.mark.long(
    unless=[
        "ltx2",
        "z_image",
        "wan_t2v",
        "wan_vace",
        "wan_animate2",
        "qwen21",
        "flux3",
        "flux1",
        "auraflow",
    ]
)
@pytest.mark.slow(unless=["z_image", "qwen21", "flux3"])
@pytest.mark.parametrize(
    "name", [name for name in MINIATURES if name != "minimax"]
)  # it takes no batch
def test_data_parallel_gives_the_same_pictures(comfy, watch, name):
    seen = watch()
    spread = comfy.scene(
        name, None, comfy.parallel(2, data=2), seen.layer(MINIATURES[name].layer), batch=3, steps=1
    )
    assert_matches(spread, comfy.scene(name, None, batch=3, steps=1), 2)
    assert max(rows(seen).values()) == 2 * min(rows(seen).values())


@pytest.mark.long(
    unless=[
        "minimax",
        "ltx2",
        "z_image",
        "wan_t2v",
        "wan_vace",
        "wan_animate2",
        "qwen21",
        "flux3",
        "flux1",
    ]
)
@pytest.mark.slow(unless=["minimax", "wan_t2v", "qwen21"])
@pytest.mark.parametrize("name", WITH_RECORD)
def test_bands_on_an_unchanged_input_give_the_exact_output(comfy, name):
    steps = comfy.patch("rehearse"), comfy.parallel(2, pipeline=2, bands=3, warmup_steps=1)
    spread, plain = (
        comfy.scene(name, BUSIEST[name], *some, steps=2) for some in (steps, steps[:1])
    )
    report = spread.report("ParallelConfig")
    assert report["calls_in_bands"] == report["calls"] / 2 * (name not in ASIDES), report["notices"]
    assert report["calls"] and ("without bands" in spread.notices("ParallelConfig")) == (
        name in ASIDES
    )
    assert spread.differs_by(plain) < 10 * EXACT * max(1, plain.value.std())


@pytest.mark.long(
    unless=[
        "minimax",
        "ltx2",
        "z_image",
        "wan_t2v",
        "wan_vace",
        "wan_animate2",
        "qwen21",
        "flux3",
        "auraflow",
    ]
)
@pytest.mark.slow(unless=["wan_animate2", "qwen21", "auraflow"])
@pytest.mark.parametrize("name", MINIATURES)
def test_threshold_zero_is_bit_identical_and_nothing_is_left_behind(comfy, name):
    plain, cached = (
        comfy.scene(name, BUSIEST[name], *steps)
        for steps in ([], [("DBCache", {"threshold": 0.0})])
    )
    assert torch.equal(cached.value, plain.value)
    assert cached.report("DBCache")["changes"][2] > 0
    assert ("no record" in cached.notices("DBCache")) == (name in WITHOUT_RECORD)
    skipping = comfy.scene(name, BUSIEST[name], ("DBCache", {"threshold": 9.0}))
    assert not torch.equal(skipping.value, plain.value)
    assert not skipping.outputs["Inspect"]["seen"][0]["wrapped"]
    assert torch.equal(comfy.scene(name, BUSIEST[name]).value, plain.value)


@pytest.mark.long(
    unless=[
        "ltx-DBCache",
        "lumina-DBCache",
        "wan_5b-DBCache",
        "qwen-DBCache",
        "mage-DBCache",
        "flux3-DBPrune",
        "flux1-DBPrune",
        "sd35-DBCache",
        "ernie-DBCache",
    ]
)
@pytest.mark.slow(unless=["ltx-DBCache", "qwen-DBCache", "flux3-DBPrune"])
@pytest.mark.parametrize("node", ["DBCache", "DBPrune"])
@pytest.mark.parametrize("name", MINIATURES)
def test_a_skip_on_an_unchanged_input_gives_the_computed_output(comfy, name, node):
    steps = (node, {"threshold": 1e-3, "warmup_steps": 0}), comfy.patch("predict_twice")
    cached, plain = (
        comfy.scene(name, BUSIEST[name], *steps, steps=2),
        comfy.scene(name, BUSIEST[name], steps=2),
    )
    assert cached.report(node)["skipped_blocks"] > 0
    assert cached.differs_by(plain) < EXACT * max(1, plain.value.std())


@pytest.mark.long(unless=["minimax", "z_image", "wan_t2v", "qwen21", "flux3", "flux1"])
@pytest.mark.slow(unless=["minimax", "wan_t2v", "qwen21"])
@pytest.mark.parametrize("name", MINIATURES)
def test_ranks_skip_the_same_steps_as_one_process(comfy, watch, name):
    def run(threshold, *steps):
        return comfy.scene(
            name, BUSIEST[name], ("DBCache", {"threshold": threshold}), *steps, steps=7
        )

    changes = sorted(run(0.0).report("DBCache")["changes"][2:])
    threshold, layer, here, there = (
        min((changes[1] + changes[2]) / 2, 10),
        MINIATURES[name].layer,
        watch(),
        watch(),
    )
    alone, spread = (
        run(threshold, here.layer(layer)),
        run(threshold, comfy.parallel(2), there.layer(layer)),
    )
    skipped = alone.report("DBCache")["skipped_steps"]
    assert 0 < len(skipped) < 5
    assert spread.report("DBCache")["skipped_steps"] == skipped
    assert_matches(spread, alone, 2)
    assert len(here.calls()) == MINIATURES[name].cfg * (7 - len(skipped)) + ASIDES.get(name, 0)
    assert len(rows(there)) == 2
    assert rows(there).total() == rows(here).total()


@pytest.mark.long(
    unless=["minimax", "ltx2", "wan_t2v", "wan_vace", "wan_animate2", "qwen21", "flux3", "auraflow"]
)
@pytest.mark.slow(unless=["wan_t2v", "qwen21", "flux3"])
@pytest.mark.parametrize("name", MINIATURES)
def test_dbprune_is_bit_identical_at_threshold_zero_and_prunes_alike_on_ranks(comfy, name):
    def run(threshold, *steps):
        return comfy.scene(
            name, BUSIEST[name], ("DBPrune", {"threshold": threshold}), *steps, steps=4
        )

    plain, alone, spread = (
        comfy.scene(name, BUSIEST[name], steps=4),
        run(9.0),
        run(9.0, comfy.parallel(2)),
    )
    assert torch.equal(run(0.0).value, plain.value)
    assert not torch.equal(alone.value, plain.value)
    assert spread.report("DBPrune")["skips_by_block"] == alone.report("DBPrune")["skips_by_block"]
    assert_matches(spread, alone, 2)


@pytest.mark.long(
    unless=[
        "minimax",
        "ltx2",
        "z_image",
        "wan_t2v",
        "wan_vace",
        "wan_animate2",
        "qwen21",
        "flux3",
        "auraflow",
    ]
)
@pytest.mark.slow(unless=["minimax", "wan_animate2", "qwen21"])
@pytest.mark.parametrize("name", MINIATURES)
def test_a_lora_is_effective_under_cfg_parallel_and_ulysses(comfy, name):
    lora = "LoraLoaderModelOnly", {"lora_name": f"{name}.safetensors", "strength_model": 2.0}
    plain = comfy.scene(name, None, lora)
    assert plain.differs_by(comfy.scene(name, None)) > 10 * EXACT * max(1, plain.value.std())
    for degrees in ({"cfg": 2}, {"ulysses": 2}):
        spread = comfy.scene(name, None, comfy.parallel(2, **degrees), lora)
        assert_matches(spread, plain, 2)
        report = spread.report("ParallelConfig")
        assert (
            (report["cfg"], report["rounds"]) == (2, 3)
            if "cfg" in degrees
            else report["ulysses"] == 2
        )


@pytest.mark.parametrize("name", WITH_RECORD)
def test_the_record_fits_the_full_size_model(name):
    spec = WITH_RECORD[name]
    if not hasattr(models.supported_models, spec.host):
        pytest.skip(f"this ComfyUI has no {spec.host}")
    model = models.build(spec.host, spec.config | spec.full_size, "meta").diffusion_model
    spec, why_not = spec_of(model)
    assert spec, why_not
    in_blocks = sum(
        p.numel() for stage in spec.stages for block in stage.of(model) for p in block.parameters()
    )
    assert len(spec.blocks(model)) >= 12
    assert in_blocks > max(5e8, 0.7 * sum(p.numel() for p in model.parameters()))


def test_every_record_has_a_miniature():
    present = [spec for spec in WITH_RECORD.values() if hasattr(models.supported_models, spec.host)]
    found = {
        spec_of(models.build(spec.host, spec.config, "meta").diffusion_model)[0].name
        for spec in present
    }
    lacking = (
        {spec.name for spec in MODEL_SPECS.values()} - found - {"MiniMax H3 Image"}
    )  # no ComfyUI at hand has it
    assert len(lacking) == len(WITH_RECORD) - len(present)
