"""Whatever runs without Accelerate runs with it, and the user's other nodes do what they did."""

from contextlib import contextmanager

import pytest
import torch
from comfy import model_prefetch
from comfy.cli_args import args
from comfy.model_patcher import ModelPatcher
from torch.overrides import TorchFunctionMode

from blockstride.core.base.metrics import psnr
from blockstride.core.base.schedule import Schedule
from blockstride.core.optimizations import chunks
from blockstride.core.optimizations.fast_attention import adaptive
from blockstride.core.session import run as runs
from blockstride.demo.server import Failed
from blockstride.testbed.graph import Graph
from blockstride.tools.editor import rules

DEMO = "blockstride_demo_transformer"
EXACT = 1e-4
QUALITIES = "exact", "close", "fast"
CACHED = {"steps": 12, "cfg": 1.0}
CLIP = {"shape": (1, 16, 4, 32, 34), "steps": 3, "cfg": 1.0}
NO_ROOM = {"memory_mb": 1, "activations_mb": 1}


def accelerate(quality="close", devices="auto"):
    return "Accelerate", {"quality": quality, "devices": devices}


@pytest.fixture
def long_clips(monkeypatch):
    monkeypatch.setattr(adaptive, "_MIN_TOKENS", (500, 500))
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 100)


class Touches(TorchFunctionMode):
    """Notes each operation on a tensor that has one of these marks."""

    def __init__(self, *marks):
        super().__init__()
        self.marks, self.operations = marks, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if args and type(args[0]) is torch.Tensor and vars(args[0]).keys() & self.marks:
            self.operations.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("quality", QUALITIES)
def test_with_nothing_to_gain_it_installs_nothing_and_looks_at_no_block(
    comfy, watch, monkeypatch, quality
):
    seen, waits, looks = watch(), [], []
    logged = comfy.patch("log_wrappers", path=str(seen.path))
    plain = comfy.sample("wan", logged)
    monkeypatch.setattr(runs, "synchronize", waits.append)
    monkeypatch.setattr(
        "blockstride.core.patches.foreign.patches_on",
        lambda module, *rest: looks.append(module) or (),
    )
    run = comfy.sample("wan", logged, accelerate(quality))
    assert torch.equal(run.value, plain.value)
    assert seen.calls()[-1]["wrappers"] == ["outer_sample"]
    assert (waits, looks) == ([], [])
    assert run.report("Accelerate")["sampling_seconds"] > 0


def test_a_cache_alone_stays_outside_the_model(comfy, watch):
    seen = watch()
    run = comfy.sample(
        DEMO, comfy.patch("log_wrappers", path=str(seen.path)), accelerate(), **CACHED
    )
    assert run.report("Accelerate")["speedup"] > 1.3
    assert seen.calls()[-1]["wrappers"] == ["calc_cond_batch", "outer_sample", "predict_noise"]


@pytest.mark.parametrize("quality", QUALITIES)
def test_one_device_reads_no_tensor_that_a_patch_holds(comfy, quality):
    with Touches("off_limits", "off_limits_alone") as touches:
        comfy.sample(
            "wan", comfy.patch("hold_another_model", paged=True), accelerate(quality), **CACHED
        )
    assert touches.operations == []


def test_ranks_stand_aside_before_they_would_read_an_evicted_weight(comfy):
    holding = comfy.patch("hold_another_model", paged=True)
    with Touches("off_limits") as touches:
        run = comfy.sample("wan", holding, comfy.parallel(2))
    assert touches.operations == []
    assert "whose memory ComfyUI manages" in run.notices("ParallelConfig")
    assert torch.equal(run.value, comfy.sample("wan").value)


@pytest.mark.parametrize(
    "node", [accelerate("close"), accelerate("fast"), ("AutoCache", {"speedup": 2})], ids=str
)
def test_a_prediction_that_is_no_latent_passes_through(comfy, node):
    run = comfy.sample(DEMO, comfy.patch("predict_a_pair"), node, **CACHED)
    assert torch.equal(run.value, comfy.sample(DEMO, **CACHED).value)
    assert "can't be forecast" in run.notices(node[0])


@pytest.mark.parametrize("ranks", [1, 2])
def test_torchs_newer_switch_for_precision_is_read_and_reaches_the_ranks(
    comfy, watch, long_clips, ranks
):
    seen = watch()
    switch = comfy.patch("set_fp32_precision", path=str(seen.path))
    run = comfy.sample(
        "wan",
        switch,
        comfy.patch("pretend", **NO_ROOM),
        accelerate(),
        comfy.parallel(ranks),
        **CLIP,
    )
    assert run.report("Accelerate")["chunked_calls"] > 0
    assert {call["precision"] for call in seen.calls()} == {"tf32"}
    assert len({call["pid"] for call in seen.calls()}) == ranks


@pytest.mark.parametrize("how", ["helper", "module", "forward"])
def test_the_users_compile_stays_and_what_would_reach_into_it_gives_way(
    comfy, watch, slow_cpus, long_clips, how
):
    def sample(*steps):
        seen = watch()
        run = comfy.sample(
            "wan", comfy.patch("compile_a_part", how=how, path=str(seen.path)), *steps, **CLIP
        )
        return run, len(seen.calls())

    torch.compiler.reset()
    plain, graph_calls = sample()
    run, calls_with_ours = sample(comfy.patch("pretend", **NO_ROOM), accelerate("fast", "cpu,cpu"))
    assert calls_with_ours == graph_calls >= 3
    assert torch.equal(run.value, plain.value)
    report = run.report("Accelerate")
    assert report["left_to_others"] == dict.fromkeys(
        ["fast_attention", "chunks", "parallel"], "torch.compile"
    )
    assert "and the other GPUs to keep torch.compile as it is" in report["reason"]


def test_another_workflows_compile_is_not_taken_for_this_ones(comfy, watch, slow_cpus):
    comfy.sample(
        "wan", comfy.patch("compile_a_part", how="module", path=str(watch().path)), steps=1
    )
    run = comfy.sample("wan", accelerate("exact", "cpu,cpu"))
    assert run.report("Accelerate")["devices"] == ["cpu", "cpu"]
    assert run.differs_by(comfy.sample("wan")) < EXACT


@pytest.fixture
def comfy_compiler(monkeypatch):
    """A newer ComfyUI has its compiler on, and Wan has come to use it."""
    from comfy.ldm.wan.model import WanModel

    def record(self, device):
        model_prefetch.malloc_graph_begin(device)

    monkeypatch.setattr(model_prefetch, "malloc_graph_enabled", lambda device: True, raising=False)
    monkeypatch.setattr(
        WanModel, "record", type(record)(record.__code__, vars(model_prefetch)), raising=False
    )


@pytest.mark.parametrize("node", [accelerate("exact"), ("AutoCache", {"speedup": 1})], ids=str)
def test_chunks_give_way_to_comfyuis_compiler_and_say_so(
    comfy, watch, comfy_compiler, long_clips, node
):
    seen = watch()
    logged = comfy.patch("log_the_compiler", path=str(seen.path))
    run = comfy.sample("wan", logged, comfy.patch("pretend", **NO_ROOM), node, **CLIP)
    assert {call["off"] for call in seen.calls()} == {False}
    assert (
        "did without working in chunks to keep ComfyUI's compiler as it is"
        in run.report(node[0])["reason" if node[0] == "Accelerate" else "summary"]
    )


def test_beside_comfyuis_compiler_ranks_get_whole_calls_or_none(comfy, slow_cpus, comfy_compiler):
    guided, unguided = (
        comfy.sample("wan", accelerate("exact", "cpu,cpu"), cfg=cfg) for cfg in (2.0, 1.0)
    )
    assert "split the work over the CPU (CFG 2)" in guided.report("Accelerate")["summary"]
    assert unguided.report("Accelerate")["devices"] == []
    assert "to keep ComfyUI's compiler as it is" in unguided.report("Accelerate")["reason"]


@pytest.mark.parametrize(
    "theirs", ["another node's attention", "Attention Backend", "--use-split-cross-attention"]
)
def test_sparse_attention_gives_way_to_the_users_own(comfy, watch, monkeypatch, long_clips, theirs):
    steps = {
        "another node's attention": [watch().step()],
        "Attention Backend": [("AttentionBackend", {})],
    }
    monkeypatch.setattr(args, "use_split_cross_attention", theirs not in steps)
    run = comfy.sample("wan", *steps.get(theirs, ()), accelerate("fast"), **CLIP)
    assert run.differs_by(comfy.sample("wan", **CLIP)) < EXACT
    assert (
        f"did without sparse attention to keep {theirs} as it is"
        in run.report("Accelerate")["reason"]
    )


def test_a_patch_that_fails_when_a_step_is_skipped_gets_every_step_and_its_noise(comfy):
    needy = comfy.patch("need_every_step")
    run = comfy.sample(DEMO, needy, accelerate(), **CACHED)
    assert torch.equal(run.value, comfy.sample(DEMO, needy, **CACHED).value)
    assert "stood aside, because the run failed with it (KeyError" in run.notices("Accelerate")


def test_a_fault_in_our_own_cache_costs_only_the_cache(comfy, monkeypatch):
    monkeypatch.setattr(Schedule, "position", None)
    run = comfy.sample(DEMO, accelerate(), **CACHED)
    assert torch.equal(run.value, comfy.sample(DEMO, **CACHED).value)
    assert "TypeError" in run.notices("Accelerate")


def test_a_run_that_it_cannot_describe_runs_as_usual(comfy):
    run = comfy.sample(DEMO, comfy.patch("hide_the_conditionings"), accelerate(), **CACHED)
    assert torch.equal(run.value, comfy.sample(DEMO, **CACHED).value)
    assert "run_not_understood" in run.codes("Accelerate")


@pytest.mark.parametrize("devices", ["auto", "cpu,cpu"])
@pytest.mark.parametrize(
    ("cancel", "message"), [(False, "^KSampler: the planted fault$"), (True, "^interrupted$")]
)
def test_the_users_own_error_and_a_cancel_come_through(comfy, slow_cpus, devices, cancel, message):
    with pytest.raises(Failed, match=message):
        comfy.sample(
            "wan",
            comfy.patch("stop_at", sigma=0.8, cancel=cancel),
            accelerate("close", devices),
            **CACHED,
        )
    assert comfy.sample("wan", accelerate("exact", "cpu,cpu")).report("Accelerate")["devices"] == [
        "cpu",
        "cpu",
    ]


def test_a_pack_that_fails_at_the_sight_of_our_wrappers_runs_without_them(comfy):
    run = comfy.sample(DEMO, comfy.patch("object_to_wrappers"), accelerate(), **CACHED)
    assert torch.equal(run.value, comfy.sample(DEMO, **CACHED).value)
    assert "stood aside" in run.notices("Accelerate")


@pytest.mark.parametrize("devices", ["auto", "cpu,cpu"])
def test_a_pack_may_deep_copy_the_options(comfy, slow_cpus, devices):
    copying = comfy.patch("copy_the_options")
    run = comfy.sample(DEMO, copying, accelerate("close", devices), **CACHED)
    report = run.report("Accelerate")
    assert (report["notices"], bool(report["devices"])) == ([], devices != "auto")
    assert report["speedup"] > 1.3
    assert psnr(run.value, comfy.sample(DEMO, copying, **CACHED).value) > 40


@pytest.mark.slow(unless=["memory-the planted shortage"])
@pytest.mark.parametrize(
    ("how", "cause"), [("memory", "the planted shortage"), ("exit", "exited with code 3")]
)
def test_when_its_ranks_fail_the_prompt_finishes_with_the_cache_and_the_next_waits(
    comfy, slow_cpus, how, cause
):
    alone = comfy.sample(DEMO, accelerate(), **CACHED)
    run = comfy.sample(
        DEMO, comfy.patch("fail_on_ranks", how=how), accelerate("close", "cpu,cpu"), **CACHED
    )
    assert torch.equal(run.value, alone.value)
    assert psnr(run.value, comfy.sample(DEMO, **CACHED).value) < 100
    assert cause in run.notices("Accelerate")
    later = comfy.sample(DEMO, accelerate("close", "cpu,cpu"), **CACHED)
    assert "failed a few minutes ago" in later.notices("Accelerate")
    assert slow_cpus.workers == []


def test_a_worker_that_cannot_start_costs_only_time(comfy, slow_cpus, monkeypatch):
    slow_cpus.close()
    monkeypatch.setattr(slow_cpus, "_set_up", lambda: ("no_such_module", None))
    run = comfy.sample("wan", accelerate("exact", "cpu,cpu"))
    assert torch.equal(run.value, comfy.sample("wan").value)
    assert "No module named 'no_such_module'" in run.notices("Accelerate")


def test_no_process_starts_for_a_run_that_is_too_short_to_pay_for_it(comfy, slow_cpus, monkeypatch):
    starts, start = [], slow_cpus.start
    monkeypatch.setattr("blockstride.core.workers.survey._FLOPS_OF_A_CPU", 1e8)
    monkeypatch.setattr(slow_cpus, "start", lambda *given: starts.append(given) or start(*given))
    short = comfy.sample("wan", accelerate("exact", "cpu,cpu"), steps=2).report("Accelerate")
    assert (short["devices"], starts, short["notices"]) == ([], [], [])
    assert "a second GPU would not make this run faster" in short["reason"]
    assert (
        comfy.sample("wan", accelerate("exact", "cpu,cpu"), steps=12).report("Accelerate")[
            "devices"
        ]
        == ["cpu"] * 2
    )


def test_ranks_that_a_prompt_does_not_use_give_their_memory_back(comfy):
    def loaded_on_ranks(*steps):
        graph = comfy.workflow("wan", *steps)
        graph.add("AskRanks", nonce="", after=["KSampler", 0])
        return sum(map(sum, comfy.run(graph).outputs["AskRanks"]["bytes"]))

    before = comfy.sample("wan", comfy.lora(), comfy.parallel(2))
    assert loaded_on_ranks() > 0
    comfy.sample("flux", comfy.lora("flux_a"), accelerate())
    assert loaded_on_ranks() == 0
    assert torch.equal(comfy.sample("wan", comfy.lora(), comfy.parallel(2)).value, before.value)


@pytest.mark.parametrize("sampler", ["euler_cfg_pp", "res_multistep_cfg_pp"])
def test_the_negative_of_a_cfg_pp_sampler_gets_its_own_rank_at_a_cfg_of_1(
    comfy, slow_cpus, sampler
):
    scene = {"cfg": 1.0, "sampler_name": sampler}
    run = comfy.sample("wan", accelerate("exact", "cpu,cpu"), **scene)
    ranks = run.report("Accelerate")["parts"]["parallel"]
    assert (ranks["cfg"], ranks["calls"], ranks["rounds"]) == (2, 6, 3)
    assert run.differs_by(comfy.sample("wan", **scene)) < EXACT


def test_a_newer_comfyuis_handles_and_writable_weights_stay_out_of_the_ranks_way(
    comfy, monkeypatch
):
    @contextmanager
    def writable_models(self, conds, shape, options):
        loads.append(self)
        yield

    loads = []
    monkeypatch.setattr(ModelPatcher, "writable_models", writable_models, raising=False)
    steps = comfy.patch("leave_block_handles"), comfy.patch("enter_writable_models")
    spread = comfy.scene("qwen21", "edit", *steps, comfy.parallel(2))
    assert (spread.report("ParallelConfig")["devices"], loads) == (["cpu", "cpu"], [])
    plain = comfy.scene("qwen21", "edit", *steps)
    assert len(loads) == 1
    assert spread.differs_by(plain) < EXACT * plain.value.abs().max()


@pytest.mark.parametrize("pays", [False, True])
def test_the_editors_parallel_vae_starts_ranks_only_for_a_decode_that_pays(
    comfy, slow_cpus, monkeypatch, pays
):
    def decode(ours):
        graph = Graph()
        vae = graph.add("NarrowVAE", name="wan22")
        vae = graph.add(rules.VAE.id, vae=vae, **rules.VAE.widgets) if ours else vae
        graph.add(
            "RigSave",
            value=graph.add(
                "VAEDecode", vae=vae, samples=graph.latent(1, 48, 1, 32, 32, scale=1.0)
            ),
        )
        return comfy.run(graph)

    starts, start = [], slow_cpus.start
    monkeypatch.setattr(slow_cpus, "start", lambda *given: starts.append(given) or start(*given))
    monkeypatch.setattr("blockstride.hosts.comfy.ranks.pool.gpus", lambda: ["cpu", "cpu"])
    monkeypatch.setattr("blockstride.core.workers.survey._FLOPS_OF_A_CPU", 1e6 if pays else 4e13)
    run = decode(ours=True)
    assert (bool(starts), len(run.report("VAE")["devices"]), run.notices("VAE")) == (
        pays,
        2 * pays,
        "",
    )
    assert run.differs_by(decode(ours=False)) < EXACT


def test_two_calls_that_only_an_option_tells_apart_are_not_forecast_from_each_other(comfy):
    editing = comfy.patch("edit_from_two_prompts")
    run = comfy.sample(DEMO, editing, accelerate("fast"), **CACHED)
    assert torch.equal(run.value, comfy.sample(DEMO, editing, **CACHED).value)


@pytest.mark.slow(unless=["('count_in_the_guider', 'work_only_on_the_host')"])
@pytest.mark.parametrize(
    "habit", [("count_in_the_guider", "work_only_on_the_host"), ("refine_with_a_lora",)], ids=str
)
def test_a_second_attempt_starts_as_the_first_did(comfy, habit):
    steps = [comfy.patch(name) for name in habit]
    run = comfy.sample("wan", *steps, comfy.parallel(2), steps=4)
    assert run.report("ParallelConfig")["devices"] == []
    assert torch.equal(run.value, comfy.sample("wan", *steps, steps=4).value)
