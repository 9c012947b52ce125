"""What ranks do on NVIDIA cards, with torch's answers about them forced."""

import socket
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from blockstride.core.comm import cards, channel
from blockstride.core.comm.devices import NCCL, NO_P2P, SHARED
from blockstride.core.workers.pool import Pool

CARD = torch.device("cuda:1")


@pytest.mark.parametrize(
    ("builds", "capability", "supported"),
    [
        (["sm_75", "sm_80", "sm_90a", "sm_120"], (6, 1), False),
        (["sm_75", "sm_80", "sm_90a", "sm_120"], (8, 9), True),
        (["sm_75", "sm_80", "sm_90a", "sm_120"], (9, 0), True),
        (["sm_50", "sm_86", "sm_90"], (12, 0), False),
        (["sm_50", "sm_86", "compute_86"], (12, 0), True),
    ],
)
def test_a_card_is_supported_by_its_own_generations_kernels_or_by_source(
    monkeypatch, builds, capability, supported
):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: builds)
    monkeypatch.setattr(
        cards,
        "properties",
        lambda device: SimpleNamespace(major=capability[0], minor=capability[1]),
    )
    assert cards.is_supported("cuda:1") == supported


@pytest.mark.parametrize(
    ("has_nccl", "first", "visible", "shown"),
    [
        (False, NCCL, None, "1"),
        (False, NCCL, "2, GPU-5e", "GPU-5e"),
        (True, SHARED, None, "1"),
        (True, NCCL, None, None),
        (True, NO_P2P, None, None),
    ],
)
def test_a_rank_sees_only_its_own_card_unless_nccl_needs_the_others(
    monkeypatch, has_nccl, first, visible, shown
):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    pool = Pool(lambda: ("", None))
    pool._first_transport = first
    environment = pool._start_message("cuda:1")["environment"]
    assert environment.get("CUDA_VISIBLE_DEVICES") == shown
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cards.local_device("cuda:1").index == (0 if shown else 1)


def test_the_sending_thread_starts_on_its_ranks_card(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch, "get_device_module", lambda device: mock.MagicMock())
    monkeypatch.setattr(
        torch.accelerator, "set_device_index", lambda at: chosen.append((threading.get_ident(), at))
    )
    with (
        socket.create_server(("127.0.0.1", 0)) as door,
        socket.create_connection(door.getsockname()) as line,
    ):
        channel.Sender(line, torch.zeros(64, dtype=torch.uint8), CARD).start(
            torch.ones(8, dtype=torch.uint8)
        )()
    ((thread, index),) = chosen
    assert (thread != threading.get_ident(), index) == (True, 1)
