"""Every transformer of diffusers, with its records switched off."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import blockstride
from blockstride.hosts.diffusers.ranks import POOL
from blockstride.testbed import every_diffusers


@pytest.mark.long(
    unless=[
        "Cosmos3OmniTransformer",
        "LatteTransformer3DModel",
        "NucleusMoEImageTransformer2DModel",
        "SanaTransformer2DModel",
        "StableAudioDiTModel",
    ]
)
@pytest.mark.slow(
    unless=["Cosmos3OmniTransformer", "SanaTransformer2DModel", "StableAudioDiTModel"]
)
@pytest.mark.parametrize("name", every_diffusers.NAMES)
def test_it_is_split_exactly_on_two_and_three_ranks(products, expected_splits, name):
    model, arguments = every_diffusers.miniature(name)

    @torch.no_grad()
    def run():
        return torch.cat([one.flatten() for one in tree_leaves(model(**arguments)[:1])])

    plain, whole = products.here(run)
    for ranks in (2, 3):
        blockstride.enable_parallel(model, devices=["cpu"] * ranks, ulysses=ranks, records=False)
        first = run()
        assert (first - plain).abs().max() < 1e-4 * plain.abs().max()
        again, share = products.largest_share(POOL, run, whole)
        report = blockstride.report(model)["parallel"]
        assert torch.equal(again, first) and share < 1 / ranks + 0.3
        found = " and ".join(split for split, count in report["splits"].items() if count)
        assert (report["ulysses"], found) == (ranks, expected_splits["diffusers", name])
    blockstride.disable(model)
