"""The library has the checks and fallbacks that ComfyUI has."""

from types import SimpleNamespace

import diffusers
import pytest
import torch

import blockstride
from blockstride.core.base.errors import InvalidLayout
from blockstride.core.workers.pool import Pool
from blockstride.hosts.diffusers import ranks, send_model
from blockstride.hosts.diffusers.host import DiffusersHost
from blockstride.testbed.pipelines import MINIATURES

WAN = MINIATURES["wan"]


def test_bands_that_have_no_room_are_refused_with_the_figures(monkeypatch):
    monkeypatch.setattr(DiffusersHost, "memory", staticmethod(lambda device: 1e6))
    blockstride.enable_parallel(pipe := WAN.build(), devices="cpu,cpu", pipeline=2, bands=4)
    with pytest.raises(
        InvalidLayout,
        match=r"bands keeps .* GB of keys and values on each rank, and cpu has room for",
    ):
        WAN.run(pipe)


@pytest.mark.slow
def test_ranks_that_cannot_exchange_still_share_the_conditionings(monkeypatch):
    monkeypatch.setenv("GLOO_DEVICE_TRANSPORT", "none")
    monkeypatch.setenv("BLOCKSTRIDE_EXCHANGE", "gloo")
    monkeypatch.setattr(ranks, "POOL", pool := Pool(lambda: ("blockstride.core.comm.cards", None)))
    plain = WAN.run(pipe := WAN.build())
    blockstride.enable_parallel(pipe, devices="cpu,cpu", ulysses=2)
    spread, report = WAN.run(pipe), blockstride.report(pipe)["parallel"]
    pool.close()
    assert (report["cfg"], report["calls"], report["rounds"]) == (
        2,
        8,
        5,
    )  # the first step finds it out
    assert "failed the test of exchanging data" in report["notices"][0]
    assert (spread - plain).abs().max() < 1e-4


def test_ranks_compute_in_fp32_if_one_device_lacks_bf16(monkeypatch):
    pipe = WAN.build()
    pipe.transformer.to(torch.bfloat16)
    blockstride.enable_parallel(pipe, devices="cpu,cpu", ulysses=2)
    halved, before = WAN.run(pipe), blockstride.report(pipe)["parallel"]
    monkeypatch.setattr(
        DiffusersHost, "has_dtype", staticmethod(lambda device, dtype: device != "cpu")
    )
    common, after = WAN.run(pipe), blockstride.report(pipe)["parallel"]
    assert after["notices"] == ["The ranks compute in float32, which all their devices have."]
    assert after["weight_bytes"] == [2 * size for size in before["weight_bytes"]]
    assert (common.dtype, pipe.transformer.dtype) == (halved.dtype, torch.bfloat16)
    assert 0 < (common - halved).norm() < 0.05 * halved.norm()


def test_heun_stores_no_more_than_euler():
    def held(scheduler):
        blockstride.enable_cache(pipe := WAN.build(scheduler=scheduler), threshold=9.0)
        WAN.run(pipe, num_inference_steps=6)
        return blockstride.report(pipe)["cache"]["held_bytes"]

    assert (
        held(diffusers.FlowMatchHeunDiscreteScheduler())
        == held(diffusers.FlowMatchEulerDiscreteScheduler())
        > 0
    )


def test_a_card_is_free_before_another_model_goes_there(monkeypatch):
    """The pool only notes its jobs. One that is told, and not called, would not be waited for."""
    done, worker = [], type("Worker", (), {"notes": {}})()
    pool = SimpleNamespace(workers=[worker], tell=lambda *job: None)
    pool.call = lambda jobs, poll, **options: done.append(jobs[worker][0].__name__) or [0]
    monkeypatch.setattr(send_model, "empty_cache", lambda device: done.append(f"emptied {device}"))
    model, earlier = (
        torch.nn.Linear(1, 1),
        SimpleNamespace(offload=lambda: done.append("offloaded the encoder")),
    )
    model._hf_hook = SimpleNamespace(prev_module_hook=earlier, execution_device="cuda:0")
    resident = send_model.Resident(model, SimpleNamespace(pool=pool, poll=None))
    resident.send([worker])
    resident.rest()
    resident.home = torch.device("cpu")
    resident.take_back()
    assert done == [
        "offloaded the encoder",
        "emptied cuda:0",
        "adopt",
        "load",
        "offload",
        "drop",
    ]
