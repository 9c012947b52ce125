"""Every transformer of ComfyUI, with its records switched off."""

import sys

import pytest
import torch

from blockstride.testbed import every_comfy, models
from blockstride.testbed.miniatures import MINIATURES


@pytest.mark.long(unless=["hunyuan15", "cosmos", "SeedVR2", "HiDreamO1"])
@pytest.mark.slow(unless=["cosmos", "HiDreamO1"])
@pytest.mark.parametrize("name", [*MINIATURES, *every_comfy.OTHERS])
def test_it_is_split_exactly_on_two_and_three_ranks(
    comfy, model_folder, products, expected_splits, name
):
    spec = MINIATURES.get(name) or every_comfy.miniature(name)
    if name not in MINIATURES:
        models.miniature(model_folder, name, spec)
    kind = type(
        models.build(spec.host, spec.config, "cpu" if "ACE" in name else "meta").diffusion_model
    ).__name__
    scene = next((scene for scene in reversed(spec.scenes) if scene != "face"), None)

    def run(*steps):
        return comfy.scene(name, scene, *steps, steps=1, seed=20)

    plain, whole = products.here(run)
    for ranks in (2, 3):
        first = run(step := comfy.parallel(ranks, ulysses=ranks, records=False))
        assert first.differs_by(plain) < 1e-4 * plain.value.abs().max()
        pool = next(
            one.POOL
            for path, one in sys.modules.items()
            if path.endswith("comfy.ranks.pool") and one.POOL.workers
        )
        again, share = products.largest_share(pool, lambda step=step: run(step), whole)
        report = again.report("ParallelConfig")
        assert (
            torch.equal(again.value, first.value)
            and share < 1 / ranks + 0.3
            and not report["proved_blocks"]
        )
        found = " and ".join(split for split, count in report["splits"].items() if count)
        assert (report["ulysses"], found) == (ranks, expected_splits["ComfyUI", kind])
