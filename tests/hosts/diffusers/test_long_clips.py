"""`accelerate`, adaptive sparse attention and chunks, in the library."""

import pytest
import torch
from accelerate import cpu_offload, hooks

import blockstride
from blockstride.core.optimizations import chunks
from blockstride.core.optimizations.fast_attention import adaptive
from blockstride.hosts.diffusers.workload import DiffusersWorkload
from blockstride.testbed.pipelines import MINIATURES

WAN, CLIP = (
    MINIATURES["wan"],
    {"height": 256, "width": 256, "num_frames": 9, "num_inference_steps": 2},
)


def error(one, other):
    return ((one - other).norm() / other.norm()).item()


def test_adaptive_attention_gives_the_same_on_ranks(monkeypatch):
    monkeypatch.setattr(adaptive, "_MIN_TOKENS", (500, 500))
    plain = WAN.run(pipe := WAN.build(), **CLIP)
    blockstride.enable_fast_attention(pipe, method=" Adaptive", keep=0.3)
    alone = WAN.run(pipe, **CLIP)
    assert blockstride.report(pipe)["fast_attention"]["saved"] > 0.25
    blockstride.enable_parallel(pipe, devices="cpu,cpu", ulysses=2)
    assert error(WAN.run(pipe, **CLIP), alone) < error(alone, plain) / 10 > 0
    blockstride.disable(pipe)
    with pytest.raises(ValueError, match=r"method is 'sol'\. Choose windows or adaptive"):
        blockstride.enable_fast_attention(pipe, method="sol")


def test_chunks_fetch_offloaded_weights_once(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 100)
    monkeypatch.setattr(DiffusersWorkload, "device_memory", lambda self: 1e5)
    plain, fetched, stock = (
        WAN.run(pipe := WAN.build(), **CLIP),
        [],
        hooks.AlignDevicesHook.pre_forward,
    )
    cpu_offload(pipe.transformer, torch.device("cpu"))
    monkeypatch.setattr(
        hooks.AlignDevicesHook,
        "pre_forward",
        lambda *args, **kw: fetched.append(args[1]) or stock(*args, **kw),
    )
    WAN.run(pipe, **CLIP)
    usual, layer = list(fetched), pipe.transformer.blocks[1].ffn.net[2]
    blockstride.accelerate(pipe, quality="exact")
    assert error(WAN.run(pipe, **CLIP), plain) < 1e-5
    assert blockstride.report(pipe)["chunks"]["chunked_calls"] > 0
    assert fetched.count(layer) == 2 * usual.count(layer) > 0
    assert layer.weight.is_meta


def test_accelerate_chooses_in_each_call_and_another_function_overrules_it():
    plain = {steps: WAN.run(pipe := WAN.build(), num_inference_steps=steps) for steps in (4, 24)}
    blockstride.accelerate(pipe, quality="Fast")
    assert torch.equal(WAN.run(pipe, num_inference_steps=4), plain[4])
    report = blockstride.report(pipe)["accelerate"]
    assert "too few to skip any" in report["reason"] and "Bake" not in report["next_step"]
    assert 0 < error(WAN.run(pipe, num_inference_steps=24), plain[24]) < 0.2
    assert list(blockstride.report(pipe)) == ["accelerate"]
    assert blockstride.report(pipe)["accelerate"]["speedup"] > 2
    blockstride.enable_cache(pipe, speedup=1)
    assert torch.equal(WAN.run(pipe, num_inference_steps=24), plain[24])
    with pytest.raises(ValueError, match="quality is 'best'"):
        blockstride.accelerate(pipe, quality="best")
