"""PipeFusion."""

import pytest

from blockstride.demo.server import Failed

EXACT = 1e-4


def fused(comfy, ranks=2, **settings):
    return comfy.parallel(ranks, **{"pipeline": 2, "bands": 3, "warmup_steps": 1} | settings)


@pytest.mark.long(unless=["wan-2-{}", "flux-2-{'bands': 4}", "vace-2-{}", "wan-4-{'data': 2}"])
@pytest.mark.slow(unless=["wan-2-{}"])
@pytest.mark.parametrize(
    ("name", "ranks", "settings"),
    [
        ("wan", 2, {}),
        ("wan", 3, {"pipeline": 3, "bands": 2, "warmup_steps": 2}),
        ("flux", 2, {"bands": 4}),
        ("vace", 2, {}),
        ("wan", 4, {"cfg": 2}),
        ("wan", 4, {"tensor": 2}),
        ("wan", 4, {"data": 2}),
        ("wan", 4, {"ulysses": 2}),
    ],
    ids=str,
)
def test_bands_match_the_same_loop_in_one_process(comfy, watch, name, ranks, settings):
    scene = {"conditioning": {"flux": comfy.controlnet, "vace": comfy.vace}.get(name), "steps": 4}
    scene |= {"shape": (2, 16, 3, 8, 12)} if ranks == 4 else {}
    step, seen, whole = fused(comfy, ranks, **settings), watch(), watch()
    loop = comfy.patch(
        "band_loop",
        bands=step[1]["bands"],
        warmup=step[1]["warmup_steps"],
        text=7 * (name == "flux"),
    )
    spread, oracle = (
        comfy.sample(name, step, seen.work(), **scene),
        comfy.sample(name, loop, **scene),
    )
    assert spread.differs_by(oracle) < EXACT, spread.notices("ParallelConfig")
    assert spread.differs_by(comfy.sample(name, whole.work(), **scene)) > 100 * EXACT
    assert (
        seen.by_process().total() < 1.3 * whole.by_process().total()
    )  # the oracle does it all for each band


@pytest.mark.long(unless=["{}-DBCache"])
@pytest.mark.slow
@pytest.mark.parametrize("node", ["DBCache", "DBPrune"])
@pytest.mark.parametrize("settings", [{}, {"ranks": 4, "cfg": 2}], ids=str)
def test_a_block_cache_skips_within_bands(comfy, node, settings):
    name, step = "blockstride_demo_transformer", fused(comfy, warmup_steps=2, **settings)
    uncached, cached = (
        comfy.sample(name, step, steps=16),
        comfy.sample(name, step, (node, {}), steps=16),
    )
    assert cached.report(node)["skipped_blocks"] > 10
    assert cached.report("ParallelConfig")["calls_in_bands"] == 28
    assert 0 < cached.error(uncached) < 0.1


def test_a_patch_that_may_look_at_any_token_keeps_its_calls_exact(comfy):
    patch = comfy.patch("mix_between_blocks")
    spread = comfy.sample("wan", fused(comfy), patch)
    assert spread.differs_by(comfy.sample("wan", patch)) < EXACT
    assert "without bands" in spread.notices("ParallelConfig")


def test_a_run_that_ends_within_the_warm_up_is_exact_and_says_so(comfy):
    spread = comfy.sample("wan", fused(comfy, warmup_steps=3))
    assert spread.differs_by(comfy.sample("wan")) < EXACT
    assert "bands_need_warmup" in spread.codes("ParallelConfig")


def test_keys_and_values_that_would_not_fit_are_refused_up_front(comfy):
    with pytest.raises(Failed, match=r"bands keeps .* cpu has room for .* Set bands to 1"):
        comfy.sample("wan", comfy.patch("pretend", memory_mb=0.3), fused(comfy))
