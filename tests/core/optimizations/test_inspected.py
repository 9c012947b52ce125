"""The cache on models that it has no record of."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from blockstride.core.base.model_call import CallLabel, CallNumbering
from blockstride.core.models.block_hooks import hooked_blocks
from blockstride.core.optimizations.block_cache.inspected import InspectedCache
from blockstride.core.optimizations.block_cache.ledger import Ledger
from blockstride.core.optimizations.block_cache.settings import DBCacheSettings


class Block(nn.Linear):
    def forward(self, x):
        return x + super().forward(x).tanh()


class Toy(nn.Module):
    def __init__(self, taps):
        super().__init__()
        self.refiner, self.blocks = (
            nn.ModuleList(Block(8, 8) for _ in range(depth)) for depth in (2, 5)
        )
        self.taps = taps

    def forward(self, x, text):
        for block in self.refiner:
            text = block(text)
        states = [x + text.mean()]
        for block in self.blocks:
            states.append(block(states[-1]))
        return sum(states[index] for index in self.taps)


def sample(model):
    settings, sigmas = DBCacheSettings(threshold=9.0), [1.0, 0.9, 0.8, 0.7, 0.0]
    cache, ledger, (x, text) = (
        InspectedCache(settings, model),
        Ledger(settings, sigmas),
        torch.randn(1, 23, 8).split(20, 1),
    )
    numbering = CallNumbering(sigmas)
    for sigma in sigmas[:-1]:

        def forward(layers, sigma=sigma):
            with hooked_blocks(model, cache.spec, layers), (cache.watching or nullcontext)():
                return model(x * sigma, text)

        output = cache.evaluate(ledger.issue(numbering.number(CallLabel(sigma))), forward)
    return cache, ledger.summary(), torch.equal(output, model(x * sigma, text))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


def test_the_main_list_is_cached_and_a_text_refiner_is_not():
    cache, (_, notices, figures), exact = sample(Toy(taps=[-1]))
    assert [stage.blocks for stage in cache.spec.stages] == ["blocks"]
    assert (figures["skipped_steps"], notices, exact) == ([2, 3], [], False)


def test_a_model_that_takes_something_from_inside_the_middle_is_never_skipped():
    _, (_, notices, figures), exact = sample(Toy(taps=[3, -1]))
    assert (figures["skipped_blocks"], exact) == (0, True)
    assert "did not give its output back" in notices[0]


def test_a_model_with_no_chain_of_blocks_says_so():
    model = Toy(taps=[-1])
    model.refiner = model.blocks = nn.ModuleList()
    _, (_, notices, _), exact = sample(model)
    assert exact
    assert "No chain of blocks" in notices[0]
