"""What ComfyUI has changed since 0.30.

Where the host lacks a model, `tests/newer` stands in for it.
"""

import sys
import types
from dataclasses import replace

import pytest
from comfy.cli_args import args

from blockstride.testbed import models
from blockstride.testbed.miniatures import MINIATURES

EXACT = 1e-4
ON_RANKS = [{"ulysses": 2}, {"ring": 2}, {"ulysses": 2, "records": False}, {"tensor": 2}]
OURS = {
    "compile": ("Compile", {"backend": "eager"}),
    "backend": ("AttentionBackend", {"backend": "pytorch"}),
}
OURS |= {"cache": ("DBCache", {"threshold": 0.0}), "windows": ("FastAttention", {})}


def exact(run, plain):
    return run.differs_by(plain) < EXACT * plain.value.abs().max()


def splits(run):
    report = run.report("ParallelConfig")
    assert len(report["devices"]) == 2, report["notices"]
    return {split for split, count in report["splits"].items() if count}


def test_a_denoise_mask_on_minimax_is_cut_with_the_tokens(comfy):
    plain = comfy.scene("minimax", None, masked := comfy.patch("rows_of_a_mask"))
    spread = comfy.scene("minimax", None, masked, comfy.parallel(2))
    assert (
        exact(spread, plain)
        and splits(spread) == {"record"}
        and not exact(comfy.scene("minimax", None), plain)
    )


def test_a_new_argument_that_a_node_gives_from_the_second_step_on_keeps_its_effect(comfy):
    def run(*steps):
        return comfy.scene("minimax", None, comfy.patch("replace_attention"), *steps, steps=4)

    plain, spread = run(), run(comfy.parallel(2), OURS["cache"])
    assert exact(spread, plain) and not exact(comfy.scene("minimax", None, steps=4), plain)
    assert splits(spread) == {"replicated"}
    assert "record" not in spread.notices("DBCache")


@pytest.mark.slow(unless=["backend", "cache", "windows"])
@pytest.mark.parametrize("way", [*OURS, *ON_RANKS], ids=str)
def test_a_checkpoints_own_kernel_keeps_its_effect(comfy, way):
    step = OURS[way] if isinstance(way, str) else comfy.parallel(2, **way)
    plain = comfy.scene("flux3", None, named := comfy.patch("name_a_kernel"), steps=2)
    run = comfy.scene("flux3", None, named, step, steps=2)
    assert exact(run, plain) and not exact(comfy.scene("flux3", None, steps=2), plain)
    assert isinstance(way, str) or (
        splits(run) == {"record"} if len(way) == 1 else "lean" in splits(run)
    )


@pytest.mark.slow(unless=["backend", "cache", "windows"])
@pytest.mark.parametrize("way", [*OURS, *ON_RANKS], ids=str)
def test_sparse_attention_keeps_its_effect_and_ranks_share_its_heads(comfy, watch, way):
    step, whole, seen = (
        OURS[way] if isinstance(way, str) else comfy.parallel(2, **way),
        watch(),
        watch(),
    )
    plain = comfy.scene(
        "wan_t2v", None, comfy.patch("sparse_attention", path=str(whole.path)), steps=2
    )
    run = comfy.scene(
        "wan_t2v", None, comfy.patch("sparse_attention", path=str(seen.path)), step, steps=2
    )
    assert exact(run, plain) and not exact(comfy.scene("wan_t2v", None, steps=2), plain)
    if isinstance(way, dict):
        assert splits(run) == {"record" if len(way) == 1 else "lean"}
        assert sorted(seen.by_process().values()) == [
            whole.by_process().total() * heads // 3 for heads in (1, 2)
        ]


@pytest.mark.parametrize(("way", "off"), [("backend", False), ("cache", True), ("ranks", True)])
def test_the_comfy_compiler_is_off_where_blocks_are_skipped_or_split(comfy, watch, way, off):
    seen = watch()
    comfy.scene(
        "flux3",
        None,
        comfy.patch("log_the_compiler", path=str(seen.path)),
        OURS.get(way, comfy.parallel(2)),
    )
    assert {call["off"] for call in seen.calls()} == {off} and not getattr(
        args, "disable_comfy_compiler", False
    )


@pytest.mark.slow(unless=["True"])
@pytest.mark.parametrize("flow_map", [False, True])
def test_a_model_that_looks_up_its_sigma_is_called_only_at_the_schedules(
    comfy, model_folder, watch, flow_map
):
    spec = replace(MINIATURES["flux3"], config=MINIATURES["flux3"].config | {"flow_map": flow_map})
    models.miniature(model_folder, name := f"flux3_{flow_map}", spec)

    def sigmas(*steps):
        seen = watch()
        comfy.scene(
            name,
            None,
            *steps,
            seen.model(),
            steps=12,
            cfg=1.0,
            spec=spec,
            sampler_name="euler_ancestral",
        )
        return {call["sigma"] for call in seen.calls()}

    assert (sigmas(("AutoCache", {"speedup": 3.0})) < sigmas()) == flow_map
    spread, plain = (
        comfy.scene(name, None, *steps, spec=spec) for steps in ([comfy.parallel(2)], [])
    )
    assert exact(spread, plain) and splits(spread) == {"record"}


def test_ranks_store_a_prefix_for_one_run(comfy):
    """The same prompt has other keys under another strength."""
    for strength in (2.0, -2.0):
        lora = comfy.lora("qwen21", strength)
        spread = comfy.scene("qwen21", "edit", lora, comfy.parallel(2), steps=4)
        assert exact(spread, comfy.scene("qwen21", "edit", lora, steps=4)) and splits(spread) == {
            "record"
        }
        assert spread.report("ParallelConfig")["asides"] == 3


@pytest.mark.parametrize("why", ["switched off", "one rank is full"])
def test_without_a_stored_prefix_the_tokens_take_another_split(comfy, why):
    comfy.scene("qwen21", "edit", comfy.parallel(2))
    pool = next(
        one.POOL
        for path, one in sys.modules.items()
        if path.endswith("comfy.ranks.pool") and one.POOL.workers
    )

    def fill(rank, full):
        for patcher in (kept.patcher for kept in rank.kept.values() if hasattr(kept, "patcher")):
            patcher.get_free_memory = lambda device: 0
            None if full else vars(patcher).pop("get_free_memory")

    job = types.FunctionType(fill.__code__, {"__name__": "__main__"})
    pool.call({pool.workers[1]: (job, why != "switched off")}, lambda: None)
    try:
        steps = [comfy.patch("store_no_prefix")] * (why == "switched off")
        spread = comfy.scene("qwen21", "edit", *steps, comfy.parallel(2))
    finally:
        pool.call({pool.workers[1]: (job, False)}, lambda: None)
    assert exact(spread, comfy.scene("qwen21", "edit")) and splits(spread) == {"lean"}


@pytest.mark.slow(unless=["cfg", "pipeline"])
@pytest.mark.parametrize("axis", ["ulysses", "cfg", "pipeline"])
def test_ranks_keep_a_pose_cache_of_their_own(comfy, watch, axis):
    layer, whole, seen = "blocks.1.ffn.0", watch(), watch()
    steps = comfy.patch("cache_the_pose"), comfy.parallel(2, **{axis: 2})
    plain = comfy.scene("wan_animate2", "pose", steps[0], whole.layer(layer), steps=4)
    for _ in range(2):
        spread = comfy.scene("wan_animate2", "pose", *steps, seen.layer(layer), steps=4)
        assert (
            exact(spread, plain)
            and spread.report("ParallelConfig")[axis.replace("cfg", "ulysses")] == 2
        )
    assert len(seen.by_process("rows")) == (1 if axis == "pipeline" else 2)
    assert seen.by_process("rows").total() == 2 * whole.by_process("rows").total()


@pytest.mark.long(unless=["2-qwen21", "2-flux3", "2-wan_animate2"])
@pytest.mark.slow(unless=["2-flux3"])
@pytest.mark.parametrize("name", ["qwen21", "flux3", "wan_animate2", "anima"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled_blocks_give_the_plain_picture(comfy, name, ranks):
    scene = {"qwen21": "edit", "wan_animate2": "pose"}.get(name)
    run = comfy.scene(name, scene, OURS["compile"], comfy.parallel(ranks))
    assert (
        exact(run, comfy.scene(name, scene))
        and run.report("Compile")["graphs"]
        and not run.notices("Compile")
    )


@pytest.mark.slow(unless=["qwen21", "wan_scail"])
@pytest.mark.parametrize("name", ["qwen21", "flux3", "wan_animate2", "wan_scail"])
def test_int8_weights_with_a_lora_are_split_by_the_record(comfy, model_folder, name):
    models.quantised(
        *(model_folder / f"diffusion_models/{name}{end}.safetensors" for end in ("", "8")),
        "int8_tensorwise",
    )

    def run(file, *steps):
        return comfy.scene(
            file,
            min(MINIATURES[name].scenes),
            comfy.lora(name),
            *steps,
            steps=1,
            spec=MINIATURES[name],
        )

    plain, spread = run(f"{name}8"), run(f"{name}8", comfy.parallel(2))
    assert spread.error(plain) < 0.3 * run(name).error(plain) and splits(spread) == {"record"}
