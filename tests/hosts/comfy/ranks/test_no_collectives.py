"""Where no transport works: only gloo is allowed, and it can't make a device, as in some Windows
builds of torch.
"""

import pytest

EXACT = 1e-4


@pytest.fixture(scope="module")
def mute(start_comfyui, driver):
    env = {
        "BLOCKSTRIDE_EXCHANGE": "gloo",
        "GLOO_DEVICE_TRANSPORT": "none",
        "BLOCKSTRIDE_MAX_RANKS": "2",
    }
    with start_comfyui("--cpu", env=env) as server:
        yield driver(server)


@pytest.mark.long(unless=["degrees1-1.0-data", "degrees2-2.0-cfg"])
@pytest.mark.parametrize(
    ("degrees", "cfg", "axis"),
    [({"ulysses": 2}, 2.0, "cfg"), ({"pipeline": 2}, 1.0, "data"), ({"cfg": 1}, 2.0, "cfg")],
)
def test_ranks_fall_back_to_the_axes_that_need_none(mute, degrees, cfg, axis):
    options = {"cfg": cfg, "shape": (2, 16, 3, 6, 10)}
    spread = mute.sample("wan", mute.parallel(2, **degrees), **options)
    assert spread.report("ParallelConfig")[axis] == 2
    assert "failed the test of exchanging data" in spread.notices("ParallelConfig")
    assert spread.differs_by(mute.sample("wan", **options)) < EXACT


def test_a_block_cache_and_an_exact_decode_stay_in_comfyuis_process(mute):
    cache, shape = ("DBCache", {"threshold": 9.0}), (1, 16, 1, 8, 4)
    cached, decoded = (
        mute.sample("wan", cache, mute.parallel(2), steps=4),
        mute.decode("wan", shape, 2),
    )
    assert cached.differs_by(mute.sample("wan", cache, steps=4)) == 0
    assert decoded.differs_by(mute.decode("wan", shape, kind="VAEDecode")) == 0
    assert "own process" in cached.notices("ParallelConfig")
    assert "own process" in decoded.notices("VAEDecode")


def test_a_workflow_cannot_start_more_ranks_than_the_operator_allows(mute):
    spread = mute.sample("wan", mute.parallel(8, cfg=8))
    assert "at most 2 ranks" in spread.notices("ParallelConfig")
    assert len(mute.ranks()) == len(spread.report("ParallelConfig")["devices"]) == 2
