"""Other packs' patches keep their effect, on ranks and under techniques."""

import json

import pytest
import torch

EXACT = 1e-4
# With the splits that its blocks get under ulysses.
KINDS = {
    "by_the_batch": "replicated",
    "override_by_the_batch": "replicated",
    "in_chunks": "replicated",
    "by_frames": "replicated",
    "by_place": "record replicated",
    "by_place_in_the_class": "replicated",
    "in_the_hosts_file": "replicated",
    "across_heads": "replicated",
    "mix_from_step_two": "replicated",
    "mix_once_told": "replicated",
    "count_in_blocks": "record replicated",
    "skip_by_value": "record",
    "read_on_the_host": "record",
    "draw": "record replicated",
    "hold_an_adapter": "record",
    "clone_to_prepare": "record",
    "change_as_it_loads": "record",
    "replace_a_module": "record replicated",
    "edit_a_weight": "record",
    "inject_a_hook": "record replicated",
    "compile_parts": "replicated",
    "hold_a_lock": "record",
    "hold_the_patcher_from_step_two": "record",
    "hook_during_calls": "record",
    "replace_a_forward": "record replicated",
    "import_what_only_the_host_has": "record",
}
SAMPLER = {"steps": 4, "sampler_name": "euler_ancestral"}


def splits(run):
    report = run.report("ParallelConfig")
    assert len(report["devices"]) > 1, report["notices"]
    return " ".join(split for split, count in report["splits"].items() if count)


def assert_exact(spread, plain):
    assert spread.differs_by(plain) < EXACT * max(1, plain.value.std())


@pytest.mark.long(
    unless=["by_place", "skip_by_value", "draw", "count_in_blocks", "read_on_the_host"]
)
@pytest.mark.slow(unless=["draw", "read_on_the_host"])
@pytest.mark.parametrize("name", KINDS)
def test_a_patch_runs_on_ranks_and_a_rerun_gives_the_same_bits_without_a_proof(comfy, name):
    plain = comfy.sample("wan", comfy.patch(name), **SAMPLER)
    assert plain.differs_by(comfy.sample("wan", **SAMPLER)) > 100 * EXACT
    # ComfyUI leaves a patch on the model until it loads it without, which would change the key.
    comfy.sample("wan", ("Accelerate", {"quality": "exact"}), steps=1)
    first, again = (
        comfy.sample("wan", comfy.parallel(2), comfy.patch(name), **SAMPLER) for _ in range(2)
    )
    assert splits(first) == KINDS[name]
    assert_exact(first, plain)
    assert (
        torch.equal(again.value, first.value)
        and not again.report("ParallelConfig")["proved_blocks"]
    )
    assert_exact(comfy.sample("wan", comfy.parallel(2), **SAMPLER), comfy.sample("wan", **SAMPLER))


@pytest.mark.slow
def test_comfyuis_cache_of_a_references_keys_runs_on_ranks(comfy):
    plain, spread = (
        comfy.scene("flux2", "reference", ("FluxKVCache", {}), *more)
        for more in ([], [comfy.parallel(2)])
    )
    assert_exact(spread, plain)
    assert splits(spread) and plain.differs_by(comfy.scene("flux2", "reference")) > 30 * EXACT


@pytest.mark.slow(unless=["True"])
@pytest.mark.parametrize("records", [True, False])
def test_a_patch_that_keeps_the_input_of_a_block_that_works_in_place_sees_it_change(comfy, records):
    plain = comfy.sample("flux", comfy.patch("keep_the_input"))
    for _ in range(2):
        assert_exact(
            spread := comfy.sample(
                "flux", comfy.patch("keep_the_input"), comfy.parallel(2, ulysses=2, records=records)
            ),
            plain,
        )
        assert splits(spread) == ("record" if records else "lean")


@pytest.mark.long(
    unless=[
        "by_the_batch-{'cfg': 2}",
        "by_frames-{'cfg': 2}",
        "by_frames-{'tensor': 2}",
        "across_heads-{'tensor': 2}",
        "count_in_blocks-{'cfg': 2}",
        "count_in_blocks-{'tensor': 2}",
        "count_in_blocks-{'ring': 3}",
        "skip_by_value-{'cfg': 2}",
        "skip_by_value-{'tensor': 2}",
    ]
)
@pytest.mark.slow(
    unless=["by_the_batch-{'cfg': 2}", "by_frames-{'tensor': 2}", "skip_by_value-{'cfg': 2}"]
)
@pytest.mark.parametrize("degrees", [{"cfg": 2}, {"tensor": 2}, {"ring": 3}], ids=str)
@pytest.mark.parametrize(
    "name", ["by_the_batch", "by_frames", "across_heads", "count_in_blocks", "skip_by_value"]
)
def test_it_does_so_on_other_axes(comfy, name, degrees):
    spread = comfy.sample(
        "wan", comfy.parallel(*degrees.values(), **degrees), comfy.patch(name), **SAMPLER
    )
    assert_exact(spread, comfy.sample("wan", comfy.patch(name), **SAMPLER))
    assert splits(spread) and ("ulysses took cfg's ranks" in spread.notices("ParallelConfig")) == (
        "cfg" in degrees
    )
    assert ("replicated" in splits(spread)) or name != "across_heads" or "tensor" not in degrees


@pytest.mark.long(
    unless=[
        "hold_a_socket-degrees0-can't be sent",
        "remember_by_functools-degrees1-_remembered, whose functools cache",
        ("go_by_the_process-degrees2-computed different numbers"),
        "work_only_on_the_host-degrees3-KeyError",
    ]
)
@pytest.mark.slow(
    unless=[
        "hold_a_socket-degrees0-can't be sent",
        ("go_by_the_process-degrees2-computed different numbers"),
        "work_only_on_the_host-degrees3-KeyError",
    ]
)
@pytest.mark.parametrize(
    ("name", "degrees", "cause"),
    [
        ("hold_a_socket", {"ulysses": 2}, "can't be sent"),
        ("remember_by_functools", {"ulysses": 2}, "_remembered, whose functools cache"),
        ("go_by_the_process", {"ulysses": 2}, "computed different numbers"),
        ("work_only_on_the_host", {"ulysses": 2}, "KeyError"),
        ("count_calls", {"pipeline": 2}, "keeps state"),
    ],
)
def test_one_that_cannot_runs_in_one_process_and_its_node_is_named(comfy, name, degrees, cause):
    def run(*steps):
        graph = comfy.workflow(
            "wan", comfy.patch("nudge", size=0.1), *steps, comfy.patch(name), **SAMPLER
        )
        return comfy.run(graph), [
            key for key, node in graph.nodes.items() if node["inputs"].get("name") == name
        ]

    comfy.sample("wan", comfy.parallel(2))
    ranks, (spread, (node,)) = comfy.ranks(), run(comfy.parallel(2, **degrees))
    assert torch.equal(spread.value, run()[0].value)
    assert spread.report("ParallelConfig")["devices"] == [] and (
        comfy.ranks() == ranks or cause == "KeyError"
    )
    assert f"Patch (node {node})" in spread.notices("ParallelConfig") and cause in spread.notices(
        "ParallelConfig"
    )


@pytest.mark.parametrize("model", ["wan", "kandinsky"])
@pytest.mark.parametrize(
    "step",
    [("DBCache", {"threshold": 1e-9}), ("DBPrune", {"threshold": 1e-9}), ("FastAttention", {})],
    ids=str,
)
def test_a_technique_that_saves_nothing_changes_nothing_that_a_patch_sees(
    comfy, watch, model, step
):
    def run(*steps):
        seen, patch = (
            watch(),
            comfy.patch("by_the_batch" if model == "wan" else "override_by_the_batch"),
        )
        steps = patch, comfy.patch("log_calls", path=str(seen.path)), *steps
        return comfy.scene(
            "wan_t2v" if model == "wan" else model, None, *steps, steps=3
        ), seen.calls()

    (plain, calls), (idle, seen) = run(), run(step)
    assert seen == calls and len(calls) == 3
    assert torch.equal(idle.value, plain.value)


@pytest.mark.long(
    unless=[
        "DBCache-by_place_in_the_class",
        "DBCache-mix_from_step_two",
        "DBCache-None",
        "DBPrune-mix_from_step_two",
        "DBPrune-None",
        "FastAttention-by_place_in_the_class",
    ]
)
@pytest.mark.slow(unless=["DBCache-None", "DBPrune-mix_from_step_two"])
@pytest.mark.parametrize("patch", ["by_place_in_the_class", "mix_from_step_two", None])
@pytest.mark.parametrize(
    "step",
    [
        ("DBCache", {"threshold": 9.0}),
        ("DBPrune", {"threshold": 9.0}),
        ("FastAttention", {}),
        ("Compile", {"backend": "aot_eager"}),
    ],
    ids=lambda step: step[0],
)
def test_techniques_compose_with_the_lean_and_the_replicated_split(comfy, patch, step):
    def run(*steps):
        return comfy.sample(
            "wan",
            *[comfy.patch(patch)] * bool(patch),
            step,
            *steps,
            steps=10,
            cfg=1.0,
            shape=(1, 16, 3, 18, 18),
        )

    here, spread = run(), run(comfy.parallel(2, ulysses=2, records=bool(patch)))
    assert splits(spread) == ("replicated" if patch else "lean")
    assert_exact(spread, here)
    figure = {"FastAttention": "window", "Compile": "blocks"}.get(step[0], "skipped_blocks")
    assert (
        spread.report(step[0])[figure] == pytest.approx(here.report(step[0])[figure], rel=0.01)
        and here.report(step[0])[figure] > 0
    )


def test_a_new_prompt_seed_size_or_lora_strength_needs_no_proof_and_the_proof_is_one_more_call(
    comfy, watch
):
    stored = comfy.server.base / "user/blockstride/proofs.json"
    stored.unlink(missing_ok=True)

    def run(strength, **sampler):
        seen = watch()
        seen.path = seen.path.rename(f"{seen.path}spares")
        report = comfy.sample(
            "wan",
            comfy.lora(strength=strength),
            comfy.parallel(2),
            seen.layer("blocks.2.ffn.0"),
            steps=1,
            **sampler,
        ).report("ParallelConfig")
        return report["proved_blocks"], seen.by_process("rows").total()

    (proved, rows), (again, usual) = run(1.0), run(1.0)
    assert (proved, again, usual) == (6, 0, 2 * 45) and rows == 2 * usual
    assert run(0.5, seed=2, tokens=(9, 9), shape=(1, 16, 5, 8, 8))[0] == 0
    assert "record" in json.dumps(json.loads(stored.read_text()))
    stored.write_text('{"cut off')
    assert run(1.0)[0] == 6
