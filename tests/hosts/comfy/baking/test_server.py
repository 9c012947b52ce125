"""Bake Model in a real server, with one device and with two."""

import uuid
from pathlib import Path

import pytest

from blockstride.hosts.comfy.baking import int8

pytestmark = pytest.mark.skipif(not int8.is_supported(), reason="this ComfyUI has no int8")


@pytest.mark.linux
def test_one_file_serves_one_device_and_two(comfy):
    steps = comfy.lora(), ("Bake", {"precision": "int8"})
    plain = comfy.sample("wan", steps[0])
    alone = comfy.sample("wan", comfy.patch("renew", nonce=uuid.uuid4().hex), *steps)
    spread = comfy.sample("wan", *steps, comfy.parallel(2, cfg=2))
    file = Path(alone.report("Bake")["file"])
    assert file.parent == comfy.server.base / "models" / "blockstride_baked"
    assert 0 < alone.error(plain) < 0.02 and spread.error(alone) < 0.02
    assert spread.report("ParallelConfig")["devices"] == ["cpu", "cpu"]
    maps = [Path(f"/proc/{rank.pid}/maps").read_text() for rank in comfy.ranks()]
    assert sum(file.name in text for text in maps) == 2
