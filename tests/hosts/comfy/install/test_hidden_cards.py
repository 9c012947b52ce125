import os
import sys

import pytest

from blockstride.core.comm.parallel_config import ParallelConfig
from blockstride.hosts.comfy.install import hidden_cards
from blockstride.hosts.comfy.ranks import pool

pytestmark = pytest.mark.linux


@pytest.fixture
def two_cards(tmp_path, monkeypatch):
    """A program of NVIDIA's name lists them."""
    (program := tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\necho 'GPU 0: A\n  MIG 1g: B\nGPU 1: C'\n"
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    hidden_cards.count_installed.cache_clear()
    yield hidden_cards.count_installed()
    hidden_cards.count_installed.cache_clear()


@pytest.mark.parametrize(
    ("system", "main", "advice"),
    [
        ("win32", "pass --cuda-device all", "with --cuda-device all --disable-pinned-memory"),
        ("win32", "", "without --cuda-device"),
        ("linux", "pass --cuda-device all", "without --cuda-device"),
    ],
)
def test_the_node_gives_the_flags_that_this_comfyui_needs(
    two_cards, tmp_path, monkeypatch, system, main, advice
):
    (tmp_path / "main.py").write_text(main)
    monkeypatch.setattr(pool, "COMFYUI_FOLDER", tmp_path)
    monkeypatch.setattr(sys, "platform", system)
    monkeypatch.setattr(pool, "gpus", lambda: ["cuda:0"])
    notice = pool.fit(ParallelConfig(cfg=2))[1][-1]
    assert "sees 1 of this machine's 2 NVIDIA cards" in notice and advice in notice
    monkeypatch.setattr(pool, "gpus", lambda: ["cuda:0", "cuda:1"])
    assert pool.fit(ParallelConfig())[1] == []


@pytest.mark.parametrize("devices", [None, ("cuda:0",)])
def test_one_comfyui_for_each_card_gets_no_warning(two_cards, monkeypatch, devices):
    monkeypatch.setattr(pool, "gpus", lambda: ["cuda:0"])
    assert [notice.code for notice in pool.fit(ParallelConfig(devices))[1]] == ["single_device"]
