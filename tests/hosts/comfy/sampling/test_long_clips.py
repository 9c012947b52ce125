"""Adaptive sparse attention and chunks of tokens.

Their limits are lowered, so that miniatures count as long.
"""

from dataclasses import replace

import pytest

from blockstride.core.optimizations import chunks
from blockstride.core.optimizations.fast_attention import adaptive
from blockstride.testbed.miniatures import MINIATURES

EXACT, ADAPTIVE = 1e-4, ("FastAttention", {"method": "adaptive", "keep": 0.3})
CLIP = {"shape": (1, 16, 4, 32, 34), "steps": 2, "cfg": 1.0}
NO_ROOM = {"memory_mb": 1, "activations_mb": 1}


@pytest.fixture(autouse=True)
def short(monkeypatch):
    monkeypatch.setattr(adaptive, "_MIN_TOKENS", (500, 500))
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 100)


def long(comfy, name, *steps):
    spec = MINIATURES[name]
    (*first, height, width), *sound = spec.latent
    spec = replace(spec, latent=[(*first, 6 * height, 5 * width), *sound])
    return comfy.scene(name, None, *steps, spec=spec, steps=2, cfg=1.0)


@pytest.mark.slow(unless=["wan_t2v", "minimax"])
@pytest.mark.parametrize("name", ["wan_t2v", "minimax", "flux1", "kandinsky"])
def test_it_saves_attention_with_or_without_a_record_and_ranks_get_the_same(comfy, name):
    plain, alone, spread = (
        long(comfy, name, *steps) for steps in ([], [ADAPTIVE], [ADAPTIVE, comfy.parallel(2)])
    )
    report = alone.report("FastAttention")
    assert (0.25 < report["saved"] < 0.4, report["notices"]) == (True, [])
    assert alone.differs_by(plain) > 10 * EXACT
    assert spread.report("ParallelConfig")["ulysses"] == 2
    assert spread.report("FastAttention")["saved"] == pytest.approx(report["saved"], abs=0.01)
    assert spread.error(alone) < alone.error(plain) / 10


@pytest.mark.slow(unless=["{'ring': 2}"])
@pytest.mark.parametrize(
    "degrees", [{"ring": 2}, {"tensor": 2}, {"ulysses": 2, "records": False}], ids=str
)
def test_other_splits_get_the_same_too(comfy, degrees):
    plain, alone = (comfy.sample("wan", *steps, **CLIP) for steps in ([], [ADAPTIVE]))
    assert (
        comfy.sample("wan", ADAPTIVE, comfy.parallel(2, **degrees), **CLIP).error(alone)
        < alone.error(plain) / 10
    )


@pytest.mark.slow(unless=["wan_t2v"])
@pytest.mark.parametrize("name", ["wan_t2v", "kandinsky"])
def test_it_works_in_compiled_blocks(comfy, name):
    plain, alone = long(comfy, name), long(comfy, name, ADAPTIVE)
    compiled = long(comfy, name, ADAPTIVE, ("Compile", {"backend": "eager"}))
    assert compiled.report("Compile")["graphs"] > 0
    assert compiled.error(alone) < alone.error(plain) / 10


def test_a_cache_skips_beside_it(comfy):
    run = comfy.sample("wan", ADAPTIVE, ("DBCache", {"threshold": 9.0}), **CLIP | {"steps": 4})
    assert (run.report("DBCache")["skipped_steps"], run.report("FastAttention")["saved"] > 0.2) == (
        [2, 3],
        True,
    )


@pytest.mark.parametrize(
    ("inputs", "more", "shape", "why"),
    [
        ({"keep": 1.0}, [], CLIP["shape"], "been no faster"),
        ({}, [], (1, 16, 3, 6, 10), "faster for fewer than 500 tokens"),
        ({}, ["across_heads"], CLIP["shape"], "has its own attention, which was kept"),
    ],
)
def test_where_it_would_not_pay_or_would_drop_a_patch_it_changes_nothing_and_says_so(
    comfy, inputs, more, shape, why
):
    steps, scene = list(map(comfy.patch, more)), CLIP | {"shape": shape}
    run = comfy.sample("wan", *steps, (ADAPTIVE[0], ADAPTIVE[1] | inputs), **scene)
    assert run.differs_by(comfy.sample("wan", *steps, **scene)) == 0
    assert (run.report("FastAttention")["saved"], why in run.notices("FastAttention")) == (0, True)


@pytest.mark.slow(unless=["[]", "ulysses", "tensor"])
@pytest.mark.parametrize(
    "more", [[], [("Compile", {"backend": "eager"})], "ulysses", "tensor"], ids=str
)
def test_mlps_run_in_chunks_by_themselves_where_activations_would_not_fit(comfy, more):
    steps = [
        ("AutoCache", {"speedup": 1}),
        *([comfy.parallel(2, **{more: 2})] if isinstance(more, str) else more),
    ]
    run = comfy.sample("wan", comfy.patch("pretend", **NO_ROOM), *steps, **CLIP)
    assert run.report("AutoCache")["chunked_calls"] >= 12
    assert run.differs_by(comfy.sample("wan", **CLIP)) < EXACT
    assert "chunked_calls" not in comfy.sample("wan", *steps, **CLIP).report("AutoCache")


def test_an_mlp_that_another_pack_has_patched_sees_all_rows_once(comfy, watch):
    steps = (
        comfy.patch("pretend", **NO_ROOM),
        ("AutoCache", {"speedup": 1}),
        (seen := watch()).layer("blocks.1.ffn.0"),
    )
    assert comfy.sample("wan", *steps, **CLIP).report("AutoCache")["chunked_calls"] == 10
    assert len(seen.calls()) == 2
