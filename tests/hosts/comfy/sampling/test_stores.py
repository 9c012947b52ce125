"""No store outgrows what ComfyUI was told to leave free."""

import pytest

NODES = {"DBCache": {"threshold": 9.0}, "DBPrune": {"threshold": 9.0}, "FastAttention": {}}
each_node = pytest.mark.parametrize("node", NODES)


@each_node
def test_heun_stores_no_more_than_euler(comfy, node):
    settings = {"steps": 8, "cfg": 1.0, "shape": (1, 16, 4, 12, 14)}
    heun, euler = (
        comfy.sample("wan", (node, NODES[node]), sampler_name=name, **settings).report(node)
        for name in ("heun", "euler")
    )
    assert 0 < heun["held_bytes"] == euler["held_bytes"] <= heun["planned_bytes"]
    assert heun["spilled_calls"] == 0


def test_heun_runs_in_bands_from_the_end_of_the_warm_up(comfy):
    bands = comfy.parallel(2, pipeline=2, bands=2, warmup_steps=1)
    report = comfy.sample("wan", bands, sampler_name="heun", steps=3, cfg=1.0).report(
        "ParallelConfig"
    )
    assert (report["calls"], report["calls_in_bands"]) == (5, 4)


@pytest.mark.slow(
    unless=["standard_static-DBCache", "standard_uniform-FastAttention", "looped_uniform-DBPrune"]
)
@each_node
@pytest.mark.parametrize("schedule", ["standard_static", "standard_uniform", "looped_uniform"])
def test_context_windows_are_planned_for_even_when_they_move(comfy, node, schedule):
    windows = comfy.windows(schedule, context_length=9, context_overlap=2, causal_window_fix=True)
    report = comfy.sample(
        "wan", windows, (node, NODES[node]), steps=8, cfg=1.0, shape=(1, 16, 21, 8, 10)
    ).report(node)
    assert report["planned_bytes"] / 3 < report["held_bytes"] <= report["planned_bytes"]
    assert report["spilled_calls"] == 0


def test_a_pass_that_could_not_be_foreseen_stores_in_ram_and_is_still_skipped(comfy):
    layers = {"double_layers": "3", "single_layers": "", "scale": 2.0, "rescaling_scale": 0.0}
    guidance = "SkipLayerGuidanceDiT", layers | {"start_percent": 0.0, "end_percent": 1.0}
    report = comfy.sample("wan", guidance, ("DBCache", NODES["DBCache"]), steps=4).report("DBCache")
    assert (report["spilled_calls"], report["skipped_steps"]) == (4, [2, 3])


@pytest.mark.parametrize("name", ["minimax", "ltx2", "wan_t2v"])
def test_the_planner_expects_the_activations_that_comfyui_reserves(comfy, watch, name):
    comfy.scene(
        name,
        None,
        comfy.patch("watch_estimates", path=str((seen := watch()).path)),
        steps=1,
        cfg=1.0,
    )
    (one,) = seen.calls()
    assert one["ours"] == one["comfyui"] > 0


def test_torchs_switches_that_a_node_sets_before_a_run_reach_the_ranks(comfy, watch):
    run = comfy.sample(
        "wan",
        comfy.patch("set_switches", path=str((seen := watch()).path)),
        comfy.parallel(2),
        steps=1,
    )
    assert (
        len(run.report("ParallelConfig")["devices"])
        == len({call["pid"] for call in seen.calls()})
        == 2
    )
    assert all(call["accumulates"] and call["benchmarks"] for call in seen.calls())
