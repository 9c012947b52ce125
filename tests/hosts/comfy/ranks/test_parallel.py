import json

import pytest
import torch

EXACT = 1e-4
TOKENS = {"flux": 35 + 7, "wan": 45}


def assert_matches(spread, plain, ranks):
    assert len(spread.report("ParallelConfig")["devices"]) == ranks, spread.notices(
        "ParallelConfig"
    )
    assert spread.differs_by(plain) < EXACT


@pytest.mark.slow(unless=["flux-2", "wan-2"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_ulysses_matches_the_plain_run_and_splits_the_heads(comfy, watch, name, ranks):
    plain, seen = comfy.sample(name), watch()
    assert_matches(comfy.sample(name, comfy.parallel(ranks)), plain, ranks)
    assert_matches(comfy.sample(name, seen.step(), comfy.parallel(ranks)), plain, ranks)
    heads = {call["pid"]: call["heads"] for call in seen.calls() if call["keys"] == TOKENS[name]}
    assert sorted(heads.values()) == {2: [1, 2], 3: [1, 1, 1]}[ranks]
    assert comfy.server.process.pid not in {call["pid"] for call in seen.calls()}


def test_each_rank_holds_only_its_share_of_the_tokens(comfy, watch):
    seen = watch()
    comfy.sample("wan", comfy.parallel(2), seen.step())
    assert {call["queries"] for call in seen.calls() if call["keys"] == 7} == {
        23,
        22,
    }  # cross-attention is local


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("one_head", {}),
        ("flux", {"tokens": (2, 1), "shape": (2, 16, 2, 4)}),
        ("wan", {"shape": (1, 16, 1, 2, 2)}),
        ("flux", {"shape": (3, 16, 9, 7)}),
    ],
)
def test_fewer_heads_or_tokens_than_ranks_and_odd_sizes_stay_exact(comfy, name, sizes):
    assert_matches(comfy.sample(name, comfy.parallel(3), **sizes), comfy.sample(name, **sizes), 3)


@pytest.mark.long(unless=["flux-2", "wan-2", "wan-3"])
@pytest.mark.slow(unless=["wan-2"])
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["flux", "wan"])
def test_loras_before_and_after_the_node_reach_every_rank(comfy, name, ranks):
    def lora(which, strength):
        return comfy.lora(f"{name}_{which}", strength)

    plain, processes = [], []
    for before, after in (
        [[], []],
        [[lora("a", 1)], []],
        [[lora("a", 1)], [lora("b", 1)]],
        [[], [lora("b", -0.5)]],
    ):
        plain.append(comfy.sample(name, *before, *after))
        assert_matches(comfy.sample(name, *before, comfy.parallel(ranks), *after), plain[-1], ranks)
        assert all(plain[-1].differs_by(other) > 100 * EXACT for other in plain[:-1])
        processes.append(comfy.ranks())
    assert_matches(comfy.sample(name, comfy.parallel(ranks)), plain[0], ranks)
    assert processes[0] == processes[-1]


@pytest.mark.long(
    unless=[
        "flux-controlnet-2-degrees0",
        "flux-controlnet-3-degrees1",
        "flux-controlnet-2-degrees2",
        "vace-vace-2-degrees0",
        "vace-vace-2-degrees2",
    ]
)
@pytest.mark.slow(unless=["flux-controlnet-2-degrees0", "vace-vace-2-degrees2"])
@pytest.mark.parametrize(("ranks", "degrees"), [(2, {}), (3, {}), (2, {"cfg": 2})])
@pytest.mark.parametrize(("name", "control"), [("flux", "controlnet"), ("vace", "vace")])
def test_controlnet_and_vace_keep_their_effect(comfy, name, control, ranks, degrees):
    control = getattr(comfy, control)
    plain = comfy.sample(name, conditioning=control)
    assert plain.differs_by(comfy.sample(name)) > 100 * EXACT
    assert_matches(
        comfy.sample(name, comfy.parallel(ranks, **degrees), conditioning=control), plain, ranks
    )


@pytest.mark.parametrize("name", ["flux", "wan"])
@pytest.mark.parametrize("tokens", [(7, 7), (11, 2)])
def test_cfg_parallel_runs_both_sides_at_once_on_a_full_host(comfy, watch, name, tokens):
    seen = (
        watch()
    )  # each side waits inside the model for the other, so one after the other would fail
    steps = comfy.patch("full_host"), comfy.parallel(2, cfg=2), seen.step(together=2)
    assert_matches(comfy.sample(name, *steps, tokens=tokens), comfy.sample(name, tokens=tokens), 2)
    branches = {(call["pid"], *call["branches"]) for call in seen.calls()}
    assert sorted(side for _, side in branches) == [0, 1]


def test_cfg_parallel_and_ulysses_work_together(comfy, watch):
    seen = watch()
    spread = comfy.sample("flux", comfy.parallel(4, cfg=2, ulysses=2), seen.step(together=4))
    assert_matches(spread, comfy.sample("flux"), 4)
    work = {call["pid"]: (*call["branches"], call["heads"]) for call in seen.calls()}
    assert sorted(work.values()) == [(0, 1), (0, 2), (1, 1), (1, 2)]


def test_cfg_parallel_handles_regions_and_a_negative_that_stops(comfy):
    def regional(graph, positive, negative):
        area = {"width": 64, "height": 64, "x": 16, "y": 0, "strength": 1.0}
        region = graph.add("ConditioningSetArea", conditioning=graph.text(5, 3, 16), **area)
        both = graph.add("ConditioningCombine", conditioning_1=positive, conditioning_2=region)
        return both, graph.add(
            "ConditioningSetTimestepRange", conditioning=negative, start=0.0, end=0.5
        )

    plain = comfy.sample("flux", conditioning=regional, steps=4)
    assert_matches(
        comfy.sample("flux", comfy.parallel(2, cfg=2), conditioning=regional, steps=4), plain, 2
    )


def test_cfg_parallel_says_when_it_had_nothing_to_do(comfy):
    spread = comfy.sample("wan", comfy.parallel(2, cfg=2), cfg=1.0)
    assert_matches(spread, comfy.sample("wan", cfg=1.0), 2)
    assert "idled" in spread.notices("ParallelConfig")
    assert not comfy.sample("wan", comfy.parallel(2, cfg=2)).notices("ParallelConfig")


SKIP_LAYERS = {
    "double_layers": "1",
    "single_layers": "1",
    "scale": 2.0,
    "start_percent": 0.0,
    "end_percent": 1.0,
}
WINDOWS = {
    "context_length": 2,
    "context_overlap": 1,
    "context_schedule": "standard_static",
    "context_stride": 1,
}
WINDOWS |= {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False}
WINDOWS |= {"cond_retain_index_list": "", "split_conds_to_windows": False}
WINDOWS |= {"latent_retain_index_list": "", "causal_window_fix": False}


@pytest.mark.slow
@pytest.mark.parametrize("degrees", [{"ulysses": 2}, {"cfg": 2}])
@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("flux", ("NAGuidance", {"nag_scale": 5.0, "nag_alpha": 0.5, "nag_tau": 1.5})),
        ("flux", ("SkipLayerGuidanceDiT", SKIP_LAYERS | {"rescaling_scale": 0.0})),
        ("wan", ("ModelSamplingSD3", {"shift": 2.0})),
        ("wan", ("ContextWindowsManual", WINDOWS)),
        ("wan", ("Patch", {"name": "mix_between_blocks", "options": "{}"})),
        ("flux", ("Patch", {"name": "mix_between_blocks", "options": "{}"})),
        ("flux", ("Patch", {"name": "mix_in_blocks", "options": "{}"})),
    ],
    ids=str,
)
def test_other_nodes_patches_keep_their_effect_on_ranks(comfy, name, step, degrees):
    plain = comfy.sample(name, step)
    assert plain.differs_by(comfy.sample(name)) > 100 * EXACT
    assert_matches(comfy.sample(name, comfy.parallel(2, **degrees), step), plain, 2)


def test_a_rerun_is_bit_identical_whatever_ran_between(comfy):
    runs = [
        comfy.sample("flux", comfy.parallel(ranks), shape=(ranks - 1, 16, 10, 14))
        for ranks in (2, 3, 2)
    ]
    assert [len(run.report("ParallelConfig")["devices"]) for run in runs] == [2, 3, 2]
    assert torch.equal(runs[2].value, runs[0].value)


def test_the_host_neither_loads_nor_uses_its_weights(comfy, tmp_path, watch):
    comfy.server.get("/free", {"unload_models": True})
    plain, log, seen = comfy.sample("wan"), tmp_path / "loaded", watch()
    spread = comfy.sample(
        "wan", comfy.parallel(2), seen.work(), comfy.patch("watch_loaded_models", path=str(log))
    )
    assert_matches(spread, plain, 2)
    assert len(seen.by_process().keys() - {comfy.server.process.pid}) == len(seen.by_process()) == 2
    loaded = json.loads(log.read_text())
    assert [size < 10_000 for name, size in loaded if name == "WAN21"] == [True]  # the stand-in
    assert max(size for name, size in loaded if name == "ModelOnRanks") > 1_000_000
