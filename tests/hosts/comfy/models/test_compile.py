"""Most tests trace with the `aot_eager` backend, which does all that inductor does but write and
build kernels.
"""

import pytest

TRACED = "Compile", {"backend": "aot_eager"}
STOCK = "TorchCompileModel", {"backend": "cudagraphs"}
SKIPPING = "DBCache", {"threshold": 10.0, "warmup_steps": 2, "max_skips_in_a_row": 1}
FAST = "FastAttention", {}
RUN = {"steps": 8, "shape": (1, 16, 4, 12, 14)}


@pytest.mark.slow
@pytest.mark.linux
def test_inductor_makes_one_graph_for_all_blocks_steps_and_skips(comfy):
    eager, compiled = (
        comfy.sample("wan", SKIPPING, FAST, *more, **RUN) for more in ((), [("Compile", {})])
    )
    report = compiled.report("Compile")
    assert (report["graphs"], report["new_graphs"], report["blocks"], report["notices"]) == (
        1,
        1,
        6,
        [],
    )
    assert (
        compiled.report("DBCache")["skipped_blocks"] > 0
        and compiled.report("FastAttention")["saved"] > 0
    )
    assert 0 < compiled.differs_by(eager) < 1e-4
    again = comfy.sample("wan", ("Compile", {}), comfy.lora(strength=0.5), FAST, SKIPPING, **RUN)
    assert again.report("Compile")["new_graphs"] == 0 and again.differs_by(compiled) > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["offloaded", "bypass"])
def test_a_lora_that_is_applied_in_each_call_changes_strength_without_a_new_graph(comfy, kind):
    def run(strength, *more):
        lora = comfy.lora(
            strength=strength,
            kind="LoraLoaderBypassModelOnly" if kind == "bypass" else "LoraLoaderModelOnly",
        )
        return comfy.sample(
            "wan", lora, *[comfy.patch("patch_as_it_runs")] * (kind == "offloaded"), *more, **RUN
        )

    first, second = run(1.0, TRACED), run(0.4, TRACED)
    assert (first.report("Compile")["graphs"], second.report("Compile")["new_graphs"]) == (1, 0)
    assert second.differs_by(run(0.4)) < 1e-4 < second.differs_by(first)


@pytest.mark.long(unless=["wan-degrees0-1", "flux-degrees1-2"])
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "degrees", "graphs"),
    [
        ("wan", {"ulysses": 2}, 1),
        ("flux", {"tensor": 2}, 2),
        ("wan", {"pipeline": 2, "bands": 2}, 1),
    ],
)
def test_ranks_compile_too_and_exchange_outside_the_graphs(comfy, name, degrees, graphs):
    steps, run = (
        (SKIPPING, FAST, comfy.parallel(2, **degrees)),
        RUN if name == "wan" else {"steps": 8},
    )
    compiled = comfy.sample(name, TRACED, *steps, **run)
    assert len(compiled.report("ParallelConfig")["devices"]) == 2 and not compiled.notices(
        "Compile"
    )
    assert graphs <= compiled.report("Compile")["graphs"] <= graphs + ("bands" in degrees)
    assert compiled.differs_by(comfy.sample(name, *steps, **run)) < 1e-4


@pytest.mark.slow
def test_the_stock_node_works_before_and_after_ours(comfy):
    eager = comfy.sample("wan", SKIPPING, **RUN)
    for steps, node in (
        ((STOCK, SKIPPING), "DBCache"),
        ((SKIPPING, comfy.parallel(2), STOCK), "DBCache"),
    ):
        compiled = comfy.sample("wan", *steps, **RUN)
        assert (
            compiled.differs_by(eager) < 1e-4 and compiled.report(node)["compiled"]["graphs"] == 1
        )
        assert "stock_compile_converted" in compiled.codes(node)
    assert len(compiled.report("ParallelConfig")["devices"]) == 2


@pytest.mark.slow(unless=["ltx2-1", "auraflow-2"])
@pytest.mark.parametrize(("name", "graphs"), [("minimax", 2), ("ltx2", 1), ("auraflow", 2)])
def test_like_blocks_of_other_families_share_a_graph(comfy, name, graphs):
    compiled = comfy.scene(name, "", ("Compile", {"backend": " Eager "}))
    assert (
        compiled.report("Compile")["graphs"] == graphs
        and compiled.differs_by(comfy.scene(name, "")) == 0
    )
    assert not compiled.outputs["Inspect"]["seen"][0]["wrapped"]


def test_a_guide_mask_crosses_the_graph_on_ranks(comfy):
    compiled = comfy.scene("ltx", "guide", ("Compile", {"backend": "eager"}), comfy.parallel(2))
    assert (
        compiled.report("Compile")["graphs"] == 1
        and compiled.differs_by(comfy.scene("ltx", "guide")) < 1e-4
    )


def test_what_cannot_be_compiled_runs_eagerly_and_says_why(comfy):
    for before, backend, notice in (
        ("register_compiler", "tensorrt", "torch has no backend 'tensorrt', but has"),
        (
            "register_compiler",
            "broken",
            "broken failed, so blocks ran uncompiled (OSError: no compiler here)",
        ),
        ("mix_in_blocks", "eager", "Patch (node Patch) runs inside blocks"),
    ):
        ours = comfy.sample("flux", comfy.patch(before), ("Compile", {"backend": backend}))
        assert (
            notice in ours.notices("Compile")
            and ours.differs_by(comfy.sample("flux", comfy.patch(before))) == 0
        )
