"""Every exact axis, alone and together."""

import math
from itertools import combinations

import pytest
import torch

from blockstride.core.comm.layout import AXES

EXACT = 1e-4
SHAPES = {"flux": (2, 16, 10, 14), "wan": (2, 16, 3, 6, 10), "vace": (2, 16, 3, 6, 10)}
SKIP_LAYERS = {
    "double_layers": "1",
    "single_layers": "0, 1",
    "scale": 2.0,
    "start_percent": 0.0,
    "end_percent": 1.0,
}


def on(comfy, **degrees):
    ranks = math.prod(degrees.values())
    return comfy.parallel(ranks, **degrees)


def assert_matches(spread, plain, **degrees):
    report = spread.report("ParallelConfig")
    assert {axis: report.get(axis) for axis in degrees} == degrees, report["notices"]
    assert spread.differs_by(plain) < EXACT


def assert_shared(comfy, watch, name, **degrees):
    """With a LoRA and a control.

    Every rank must do some of the blocks' work, and together little more than all.
    """
    whole, seen, control = watch(), watch(), {"flux": comfy.controlnet, "vace": comfy.vace}[name]
    lora, scene = (
        comfy.lora("flux_b" if name == "flux" else "wan_b"),
        {"shape": SHAPES[name], "steps": 2},
    )
    spread = comfy.sample(
        name, lora, on(comfy, **degrees), seen.work(), conditioning=control, **scene
    )
    assert_matches(
        spread, comfy.sample(name, lora, whole.work(), conditioning=control, **scene), **degrees
    )
    work, ranks = seen.by_process(), len(spread.report("ParallelConfig")["devices"])
    total = whole.by_process().total() - work.pop(comfy.server.process.pid, 0)  # the ControlNet's
    assert len(work) == ranks
    assert total <= work.total() < 1.15 * total, spread.report("ParallelConfig")
    assert max(work.values()) < total * math.prod(
        {2: 0.8, 3: 0.6}[degree] for degree in degrees.values()
    )


@pytest.mark.long(
    unless=[
        "data-2-vace",
        "ring-2-flux",
        "tensor-2-flux",
        "pipeline-2-flux",
        "pipeline-2-vace",
        "pipeline-3-flux",
        "pipeline-3-vace",
    ]
)
@pytest.mark.slow(unless=["pipeline-2-flux", "pipeline-2-vace", "pipeline-3-vace"])
@pytest.mark.parametrize("name", ["flux", "vace"])
@pytest.mark.parametrize(
    ("axis", "ranks"),
    [("data", 2), *((a, n) for a in ("ring", "tensor", "pipeline") for n in (2, 3))],
)
def test_each_axis_shares_the_work_and_matches_the_plain_run(comfy, watch, name, axis, ranks):
    assert_shared(comfy, watch, name, **{axis: ranks})


@pytest.mark.long(
    unless=[
        "cfg-tensor",
        "data-pipeline",
        "data-tensor",
        "pipeline-ring",
        "pipeline-tensor",
        "ulysses-tensor",
    ]
)
@pytest.mark.slow(unless=["cfg-tensor", "data-pipeline"])
@pytest.mark.parametrize("axes", list(combinations(AXES, 2)), ids="-".join)
def test_each_pair_of_axes_does(comfy, watch, axes):
    assert_shared(
        comfy, watch, "flux" if sum(map(AXES.index, axes)) % 2 else "vace", **dict.fromkeys(axes, 2)
    )


def test_a_ring_passes_keys_and_values_and_nothing_else(comfy):
    _, proved = (
        comfy.sample("wan", on(comfy, ring=3), steps=1, cfg=1.0, seed=seed) for seed in (1, 2)
    )
    state, sums = 45 * 96 * 4, 3 * 3 * 8
    # Each goes to two others. The second term joins the output, and the third compares it.
    assert proved.report("ParallelConfig")["exchanged_bytes"] == 2 * (6 * 2 * state + state + sums)


def test_a_ring_gathers_keys_for_an_attention_with_no_log_sum_exp(comfy):
    merged, gathered = (
        comfy.sample("wan", on(comfy, ring=2), *some)
        for some in ([], [comfy.patch("attend_otherwise")])
    )
    assert_matches(gathered, comfy.sample("wan"), ring=2)
    assert not torch.equal(gathered.value, merged.value)


@pytest.mark.slow(
    unless=[
        "one_head-sizes0-{'ring': 3}",
        "one_head-sizes0-{'data': 3}",
        "flux-sizes1-{'tensor': 3}",
    ]
)
@pytest.mark.parametrize("degrees", [{"ring": 3}, {"tensor": 3}, {"data": 3}], ids=str)
@pytest.mark.parametrize(
    ("name", "sizes"), [("one_head", {}), ("flux", {"tokens": (2, 1), "shape": (2, 16, 2, 4)})]
)
def test_fewer_heads_tokens_or_samples_than_ranks_stay_exact(comfy, name, sizes, degrees):
    spread = comfy.sample(name, on(comfy, **degrees), **sizes)
    assert_matches(spread, comfy.sample(name, **sizes), **degrees)
    assert ("idled" in spread.notices("ParallelConfig")) == ("data" in degrees)


@pytest.mark.long(
    unless=[
        "DBCache-flux-{'pipeline': 2, 'cfg': 2}",
        "DBCache-vace-{'ring': 2}",
        "DBCache-vace-{'data': 2}",
        "DBPrune-vace-{'ring': 2}",
    ]
)
@pytest.mark.slow(unless=["DBCache-vace-{'ring': 2}"])
@pytest.mark.parametrize(
    "degrees",
    [{"ring": 2}, {"tensor": 2}, {"data": 2}, {"pipeline": 3}, {"pipeline": 2, "cfg": 2}],
    ids=str,
)
@pytest.mark.parametrize(
    ("node", "name"), [("DBCache", "flux"), ("DBCache", "vace"), ("DBPrune", "vace")]
)
def test_a_cache_decides_as_in_one_process(comfy, node, name, degrees):
    def run(threshold, *steps):
        cache, control = (
            (node, {"threshold": threshold, "last_blocks": 2 * (name == "vace")}),
            {"flux": comfy.controlnet},
        )
        return comfy.sample(
            name,
            cache,
            *steps,
            steps=6,
            shape=SHAPES[name],
            conditioning=control.get(name, comfy.vace),
        )

    changes = sorted(run(1e-9).report(node)["changes"][2:])
    alone, spread = (
        run((changes[1] + changes[2]) / 2, *steps) for steps in ([], [on(comfy, **degrees)])
    )
    assert 0 < alone.report(node)["skipped_blocks"] == spread.report(node)["skipped_blocks"]
    assert spread.report(node)["changes"][2:] == pytest.approx(
        alone.report(node)["changes"][2:], rel=1e-3
    )
    assert_matches(spread, alone, **degrees)


@pytest.mark.long(
    unless=[
        "nag-{'pipeline': 4}",
        "nag-{'data': 2}",
        "skip-{'pipeline': 4}",
        "skip-{'data': 2}",
        "between-{'data': 2}",
        "between-{'pipeline': 2, 'ulysses': 2}",
        "inside-{'pipeline': 4}",
        "inside-{'data': 2}",
        "inside-{'pipeline': 2, 'ulysses': 2}",
    ]
)
@pytest.mark.slow(
    unless=["nag-{'data': 2}", "skip-{'pipeline': 4}", "inside-{'pipeline': 2, 'ulysses': 2}"]
)
@pytest.mark.parametrize(
    "degrees", [{"pipeline": 4}, {"data": 2}, {"pipeline": 2, "ulysses": 2}], ids=str
)
@pytest.mark.parametrize(
    "step",
    [
        ("NAGuidance", {"nag_scale": 5.0, "nag_alpha": 0.5, "nag_tau": 1.5}),
        ("SkipLayerGuidanceDiT", SKIP_LAYERS | {"rescaling_scale": 0.0}),
        ("Patch", {"name": "mix_between_blocks", "options": "{}"}),
        ("Patch", {"name": "mix_in_blocks", "options": "{}"}),
    ],
    ids=["nag", "skip", "between", "inside"],
)
def test_other_nodes_patches_keep_their_effect(comfy, step, degrees):
    spread, plain = (
        comfy.sample("flux", step, *some, shape=SHAPES["flux"], steps=2)
        for some in ([on(comfy, **degrees)], [])
    )
    folded = "data" in degrees and step[0] == "Patch"
    assert_matches(spread, plain, **{"ulysses": 2} if folded else degrees)
    assert ("ulysses took the ranks of data" in spread.notices("ParallelConfig")) == folded


def test_data_parallel_keeps_an_ancestral_samplers_noise_on_a_unet(comfy):
    scene = {"shape": (3, 4, 8, 8), "sampler_name": "euler_ancestral"}
    plain, spread = (
        comfy.sample("SmallUNet", **scene),
        comfy.sample("SmallUNet", on(comfy, data=3), **scene),
    )
    assert spread.report("ParallelConfig")["data"] == 3
    assert not spread.notices("ParallelConfig")
    assert spread.differs_by(plain) < EXACT * plain.value.std()


def test_cfg_parallel_runs_every_region_on_a_rank_of_its_own(comfy, watch):
    def regional(graph, positive, negative):
        for seed, x in ((5, 0), (6, 32)):
            area = {"width": 64, "height": 64, "x": x, "y": 0, "strength": seed / 4}
            region = graph.add("ConditioningSetArea", conditioning=graph.text(seed, 3, 16), **area)
            positive = graph.add(
                "ConditioningCombine", conditioning_1=positive, conditioning_2=region
            )
        return positive, negative

    seen, scene = watch(), {"conditioning": regional, "cfg": 1.0}
    spread = comfy.sample("flux", on(comfy, cfg=3), seen.step(together=3), **scene)
    assert_matches(spread, comfy.sample("flux", **scene), cfg=3)
    assert [spread.report("ParallelConfig")[key] for key in ("calls", "rounds")] == [9, 3]


@pytest.mark.parametrize("axis", ["ulysses", "ring", "tensor", "pipeline", "data"])
def test_a_slower_device_gets_a_smaller_share(comfy, watch, axis):
    seen, shape = watch(), (3, *SHAPES["wan"][1:])
    spread = comfy.sample(
        "wan", comfy.parallel(2, speeds="0.5, 1", **{axis: 2}), seen.work(), shape=shape, steps=1
    )
    assert_matches(spread, comfy.sample("wan", shape=shape, steps=1), **{axis: 2})
    slow, fast = (work for _, work in sorted(seen.by_process().items()))
    assert 1.4 < fast / slow < 2.1


def test_ranks_compute_in_a_dtype_that_all_devices_have(comfy):
    half = "ModelComputeDtype", {"dtype": "bf16"}
    spread = comfy.sample("wan", comfy.patch("pretend", lacks="bf16"), half, on(comfy, ulysses=2))
    assert "compute in float32" in spread.notices("ParallelConfig")
    assert_matches(spread, comfy.sample("wan"), ulysses=2)
    assert comfy.sample("wan", half, on(comfy, ulysses=2)).differs_by(spread) > 10 * EXACT


@pytest.mark.long
@pytest.mark.parametrize(
    "degrees",
    [{"pipeline": 2, "ring": 2, "tensor": 2}, {"cfg": 2, "data": 2, "ulysses": 2}],
    ids=str,
)
def test_eight_ranks_do_too(comfy, watch, degrees):
    assert_shared(comfy, watch, "flux", **degrees)


@pytest.mark.slow
def test_more_cfg_ranks_than_conditionings_give_a_notice_that_says_what_to_set(comfy):
    run = comfy.sample("wan", comfy.parallel(3, cfg=3))
    assert run.codes("ParallelConfig") == ["cfg_above_conditionings"]
    assert "Set cfg to 2" in run.notices("ParallelConfig")
    assert comfy.sample("wan", comfy.parallel(2, cfg=2)).codes("ParallelConfig") == []


@pytest.mark.parametrize("cfg", [1.0, 2.0])
def test_so_does_data_when_a_node_samples_one_tile_at_a_time(comfy, cfg):
    """Texts of unlike lengths, as real prompts have, keep the two branches out of one batch."""
    run = comfy.sample("wan", comfy.parallel(2, data=2), cfg=cfg, tokens=(7, 37))
    assert run.codes("ParallelConfig") == ["batch_smaller_than_data"]
    assert "Use ulysses in place of data" in run.notices("ParallelConfig")
