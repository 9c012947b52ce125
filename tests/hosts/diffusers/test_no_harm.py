"""`accelerate` keeps to the rules that it has in ComfyUI."""

import itertools

import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

import blockstride
from blockstride.core.workers import survey
from blockstride.core.workers.pool import Pool
from blockstride.hosts.diffusers import ranks
from blockstride.hosts.diffusers.attention import BackendChoice
from blockstride.hosts.diffusers.host import DiffusersHost
from blockstride.testbed.pipelines import MINIATURES

WAN = MINIATURES["wan"]


def test_the_users_compile_stays(monkeypatch):
    def backend(graph, inputs):
        return lambda *args: graph_calls.append(1) or graph(*args)

    graph_calls = []
    monkeypatch.setattr(survey, "_FLOPS_OF_A_CPU", 1e3)
    pipe = WAN.build()
    pipe.transformer.compile_repeated_blocks(backend=backend)
    plain, plain_calls = WAN.run(pipe), len(graph_calls)
    blockstride.accelerate(pipe, quality="exact", devices="cpu,cpu")
    assert torch.equal(WAN.run(pipe), plain)
    assert len(graph_calls) == 2 * plain_calls > 0
    assert blockstride.report(pipe)["accelerate"]["left_to_others"] == {"parallel": "torch.compile"}


@pytest.mark.parametrize("pays", [False, True])
def test_ranks_start_only_if_they_may_pay_and_their_failure_fails_nothing(monkeypatch, pays):
    starts = []
    monkeypatch.setattr(ranks, "POOL", Pool(lambda: starts.append(1) or ("no_such_module", None)))
    monkeypatch.setattr(survey, "_FLOPS_OF_A_CPU", 1e3 if pays else 1e10)
    plain = WAN.run(pipe := WAN.build())
    blockstride.accelerate(pipe, quality="exact", devices="cpu,cpu")
    assert torch.equal(WAN.run(pipe), plain)
    notices = " ".join(blockstride.report(pipe)["accelerate"]["notices"])
    assert bool(starts) == ("no_such_module" in notices) == pays


@pytest.mark.parametrize("factor", [1.01, torch.nan])
def test_a_faster_kernel_is_used_only_if_it_passes_its_trial(monkeypatch, factor):
    def kernel(query, key, value, **options):
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return factor * torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(
            1, 2
        )

    seconds = itertools.cycle([2, 1])  # the usual kernel is timed first
    monkeypatch.setattr(
        "blockstride.core.attention.trial.seconds_of", lambda attention, device: next(seconds)
    )
    monkeypatch.setitem(
        _AttentionBackendRegistry._backends, AttentionBackendName._NATIVE_MATH, kernel
    )
    monkeypatch.setattr(
        DiffusersHost,
        "faster_kernel",
        lambda self: BackendChoice(AttentionBackendName._NATIVE_MATH),
    )
    plain = WAN.run(pipe := WAN.build())
    blockstride.accelerate(pipe, quality="fast")
    error = (WAN.run(pipe) - plain).norm() / plain.norm()
    report = blockstride.report(pipe)["accelerate"]
    if factor == 1.01:
        assert 0 < error < 0.01 and "attended with _native_math" in report["summary"]
    else:
        assert error == 0 and "NaN or infinite" in report["notices"][0]
