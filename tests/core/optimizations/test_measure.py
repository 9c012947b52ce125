import math

import pytest
import torch
from torch import nn

from blockstride.core.base.model_call import CallLabel, CallNumbering
from blockstride.core.models.block_hooks import hooked_blocks
from blockstride.core.models.spec import ModelSpec, Stage
from blockstride.core.optimizations.block_cache import measure
from blockstride.core.optimizations.block_cache.inspected import cache_from_spec
from blockstride.core.optimizations.block_cache.ledger import Ledger
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings


def change(new, old, important=0.0):
    return measure.relative_change(measure.change_sums(new, old, important))


def test_the_change_is_the_mean_difference_over_the_mean_size_in_pieces_of_any_size(monkeypatch):
    new, old = torch.randn(2, 3, 11, 8, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(measure, "_MAX_CHUNK_NUMEL", 50)
    assert change([new], [old]) == pytest.approx(
        ((new - old).abs().mean() / old.abs().mean()).item()
    )


def test_important_tokens_are_measured_alone_if_there_are_any():
    old, new = torch.ones(4, 8), torch.tensor([[1.01], [1.01], [1.01], [1.5]]).expand(4, 8)
    assert [change([new], [old], bound) for bound in (0, 0.1, 0.6)] == pytest.approx(
        [0.1325, 0.5, 0.1325]
    )


def test_a_small_stream_is_not_drowned_out_and_an_empty_one_is_passed_over():
    video, audio = torch.full((1000, 8), 50.0), torch.ones(2, 8)
    assert change([video, 2 * audio], [video, audio]) == 1
    assert change([2 * video, audio[:0]], [video, audio[:0]]) == 1


def test_fp16_near_overflow_is_summed_in_fp32():
    old = torch.full((64, 64), 6e4).half()
    assert change([old / 2], [old]) == pytest.approx(0.5, 1e-3)


class Block(nn.Module):
    def forward(self, x):
        return x * 1.5


def skips(settings, inputs):
    """`inputs` has, for each step, the model's input or one for each block."""
    model = nn.ModuleDict({"blocks": nn.ModuleList(Block() for _ in range(9))})
    spec = ModelSpec("toy", ["img"], [Stage("blocks", {"x": ["img"]}, "x")])
    sigmas = [1 - step / len(inputs) for step in range(len(inputs) + 1)]
    cache, ledger = cache_from_spec(settings, spec, model), Ledger(settings, sigmas)
    numbering = CallNumbering(sigmas)
    for sigma, given in zip(sigmas, inputs, strict=False):

        def forward(layers, given=given):
            with hooked_blocks(model, spec, layers):
                values = given if isinstance(given, list) else [given] * 9
                return [
                    block(torch.full((4, 8), v).half())
                    for block, v in zip(model.blocks, values, strict=True)
                ]

        cache.evaluate(ledger.issue(numbering.number(CallLabel(sigma))), forward)
    return ledger.summary()[2]["skips_by_block"]


@pytest.mark.parametrize("kind", [DBCacheSettings, DBPruneSettings])
@pytest.mark.parametrize("inputs", [[0.0, 0.0], [1.0, math.inf], [math.nan, 1.0], [0.0, 1.0]])
def test_a_measure_that_is_not_finite_means_compute(kind, inputs):
    assert skips(kind(threshold=9.0, warmup_steps=0), [1.0, 1.0]) == [0] + [1] * 8
    assert skips(kind(threshold=9.0, warmup_steps=0), inputs) == []


@pytest.mark.parametrize(("first", "pruned"), [(1.125, [0] * 5 + [1, 1, 1]), (1.25, [])])
def test_the_threshold_relaxes_to_a_quarter_above_the_first_five_changes_up_to_twice_itself(
    first, pruned
):
    inputs = [1.0, [first] * 6 + [1.125, 1.15, 1.17]]
    assert skips(DBPruneSettings(threshold=0.1, warmup_steps=0, relax=True), inputs) == pruned
    assert skips(DBPruneSettings(threshold=0.1, warmup_steps=0), inputs) == []
