"""Each family once through the real server.

Its axes and techniques are in sampling/test_conformance.py.
"""

import pytest

from blockstride.testbed.miniatures import WITH_RECORD


@pytest.mark.long(
    unless=["ltx2", "ltx", "lumina", "wan_5b", "krea", "qwen", "mage", "flux1", "sd35"]
)
@pytest.mark.slow(unless=["ltx2", "ltx", "krea"])
@pytest.mark.parametrize("name", WITH_RECORD)
def test_a_cached_run_on_two_ranks_matches_that_in_one_process(comfy, name):
    cache = "DBCache", {"threshold": 9.0}
    alone, spread = (
        comfy.scene(name, None, cache, *ranks, cfg=1.0) for ranks in ([], [comfy.parallel(2)])
    )
    assert (
        spread.report("ParallelConfig")["ulysses"],
        spread.report("DBCache")["skipped_steps"],
    ) == (2, [2])
    assert spread.differs_by(alone) < 1e-4 * max(1, alone.value.std())
