"""Accelerate's plan for a long Wan video, on cards whose properties and measurements are forced."""

from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from blockstride.core.comm import cards
from blockstride.core.comm.hardware import Card, Link, Machine, Rates
from blockstride.core.policy.presets import Preset
from blockstride.core.policy.queue import sampling_costs
from blockstride.core.session.run import Run
from blockstride.core.workers.pool import Pool
from blockstride.testbed import plain

GB = 2**30
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def card(generation=8, free=24, bf16=70e12, fp16=70e12, fp32=17e12):
    flops = {BF16: bf16, FP16: fp16, FP32: fp32}
    facts = {"major": generation, "minor": 6, "total_memory": 24 * GB, "multi_processor_count": 82}
    return SimpleNamespace(**facts, free=free * GB, flops=flops)


RTX_3090, RTX_2080_TI = card(), card(7, bf16=7e12, fp16=50e12, fp32=13e12)


@pytest.fixture
def plan(monkeypatch):
    """Returns the placement, and the lists of devices that had to be measured for it."""

    def plan(*machine, quality="close", dtypes=(), steps=4, link=20e9):
        by_name = {f"cuda:{index}": facts for index, facts in enumerate(machine)}
        measured = []

        class Host(plain.PlainHost):
            memory = staticmethod(lambda device: 24 * GB)
            has_dtype = staticmethod(
                lambda device, dtype: dtype != BF16 or by_name[str(device)].major >= 8
            )

            def measured(self, devices, dtype):
                measured.append(devices)
                speeds = [by_name[device].flops[dtype] for device in devices]
                found = (
                    Card(device, 24 * GB, own, own, 20e9)
                    for device, own in zip(devices, speeds, strict=True)
                )
                return Machine(tuple(found), (Link(link, 60e-6),) * (len(devices) - 1))

            def rates(self, devices, dtype, sample):
                return (Rates(),) * len(devices)

        monkeypatch.setattr(cards, "gpus", lambda: list(by_name))
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda device: by_name[str(device)]
        )
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
        monkeypatch.setattr(
            torch.cuda, "mem_get_info", lambda device: (by_name[str(device)].free, 24 * GB)
        )
        monkeypatch.setattr(plain, "_transformer", lambda case, device: wan)
        case = plain.Case(BF16, grid=(21, 30, 52), steps=steps)
        host = Host(plain.PlainWorkload(case, torch.device("cuda:0")), Pool(lambda: ("", None)))
        host.dtypes = dtypes
        plan.host = host
        with closing(Run(host, [], None, Preset(quality))) as run:
            return run.placement, measured

    with torch.device("meta"):
        wan = plain.Transformer(plain.Block(12, 1536, 8960).to(BF16), 30)
    return plan


def test_two_like_cards_share_it(plan):
    assert plan(RTX_3090, RTX_3090)[0].layout.devices == ("cuda:0", "cuda:1")


def test_the_queue_is_told_what_each_size_of_group_gains_over_one_card(plan):
    plan(*[RTX_3090] * 4)
    speedups = sampling_costs(plan.host, [f"cuda:{index}" for index in range(4)]).speedups
    assert speedups[1] == 1 and 1.4 < speedups[2] < 2 < speedups[4] < 4


def test_one_step_does_not_pay_for_starting_them_and_nothing_is_measured(plan, monkeypatch):
    monkeypatch.setattr(plain.PlainWorkload, "tokens", lambda self: [16_000])
    placement, measured = plan(RTX_3090, RTX_3090, steps=1)
    assert (placement.layout.size(), measured) == (1, [])
    assert plan(RTX_3090, RTX_3090, steps=5)[0].layout.size() == 2


def test_a_small_measured_saving_does_not_pay_either(plan):
    placement, measured = plan(RTX_3090, card(bf16=9e12))
    assert (placement.layout.size(), len(measured)) == (1, 1)
    assert "does not pay for starting the other GPUs" in placement.reason


def test_one_card_is_priced_in_its_own_dtype(plan):
    """This model overflows in fp16, so together they would compute in fp32."""
    assert plan(RTX_3090, RTX_2080_TI)[0].layout.size() == 1


def test_a_common_dtype_is_taken_where_that_is_faster_but_never_for_exact(plan):
    assert plan(RTX_3090, RTX_2080_TI, dtypes=[FP16])[0].dtype == FP16
    placement, measured = plan(RTX_3090, RTX_2080_TI, dtypes=[FP16], quality="exact")
    assert (placement.layout.size(), measured) == (1, [])
    assert "the others lack bfloat16" in placement.reason


def test_the_cards_that_have_the_dtype_work_without_the_one_that_lacks_it(plan):
    placement, _ = plan(RTX_3090, RTX_2080_TI, RTX_3090)
    assert (placement.layout.devices, placement.dtype) == (("cuda:0", "cuda:2"), None)


@pytest.mark.parametrize(
    ("second", "why"),
    [(card(free=1), "other programs hold 23.0 of its 24 GB"), (card(6), "does not support it")],
)
def test_a_card_that_is_full_or_unsupported_is_left_out(plan, second, why):
    placement, measured = plan(RTX_3090, second)
    assert (placement.layout.size(), measured) == (1, [])
    (notice,) = placement.notices
    assert notice.startswith("cuda:1 was left out") and why in notice
    assert plan(RTX_3090, second, RTX_3090)[0].layout.devices == ("cuda:0", "cuda:2")


def test_a_card_that_is_partly_used_but_has_the_room_takes_part(plan):
    assert plan(RTX_3090, card(free=12))[0].layout.size() == 2
