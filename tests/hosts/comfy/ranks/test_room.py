"""What ComfyUI is told about the memory of cards that this machine need not have."""

from types import SimpleNamespace

import pytest
import torch
from comfy import model_management

from blockstride.core.workers.worker import Worker
from blockstride.hosts.comfy.ranks import memory_accounting, memory_proxy

GB, CARD = 1 << 30, torch.device("cuda:1")


def test_room_is_made_for_each_rank_on_this_machines_cards(monkeypatch):
    asked = []
    monkeypatch.setattr(
        model_management, "free_memory", lambda size, device: asked.append((size / GB, str(device)))
    )
    memory_proxy.POOL.make_room(["cuda:1", "cpu", "other/cuda:0", "cuda:0", "cuda:1"])
    assert asked == [(3, "cuda:1"), (1.5, "cuda:0")]


@pytest.fixture
def rank(monkeypatch):
    """It holds 20 GB of a card of 24, of which Windows says that 23 are free."""
    worker, calls = Worker.__new__(Worker), []
    vars(worker).update(
        device="cuda:1",
        remote_device=None,
        usage={7: 20 * GB, memory_accounting.PINNED: 5 * GB},
        calls=calls,
    )

    def unload(jobs, poll):
        calls.append(size := jobs[worker][2])
        worker.usage[7] -= size

    pretended = {"WINDOWS": True, "current_loaded_models": [], "MAX_PINNED_MEMORY": 12 * GB}
    pretended |= {"get_free_memory": lambda device, both=False: (23 * GB, 0) if both else 23 * GB}
    pretended |= {"get_total_memory": lambda device: 24 * GB, "soft_empty_cache": lambda: None}
    for name, value in pretended.items():
        monkeypatch.setattr(model_management, name, value)
    monkeypatch.setattr(memory_accounting, "PINNED_BUDGET", 12 * GB)
    monkeypatch.setattr(memory_proxy, "POOL", SimpleNamespace(workers=[worker], call=unload))
    memory_accounting._cap_free_memory.cache_clear()
    worker.proxy = memory_proxy.Proxy(7, "cuda:1")
    worker.proxy.size = 20 * GB
    model_management.current_loaded_models.append(
        loaded := model_management.LoadedModel(worker.proxy)
    )
    loaded.real_model = lambda: worker.proxy.model
    return worker


def test_on_windows_ranks_give_way_although_the_driver_does_not_count_them(rank):
    assert model_management.get_free_memory(CARD) == 3.5 * GB
    assert model_management.get_free_memory(torch.device("cuda:0")) == 23 * GB
    model_management.free_memory(6 * GB, CARD)
    assert rank.calls == [2.5 * GB]
    assert model_management.MAX_PINNED_MEMORY == 7 * GB


def test_a_rank_is_told_what_others_hold_of_its_card(rank):
    encoder = SimpleNamespace(device=CARD, model=SimpleNamespace(loaded_size=lambda: 2 * GB))
    model_management.current_loaded_models.append(encoder)
    assert memory_proxy.memory_held_by_others(rank) == 2.5 * GB


@pytest.mark.parametrize(("smallest_gb", "started"), [(2, 0), (0, 1)])
def test_no_rank_starts_for_a_text_encoder_that_is_left_alone(monkeypatch, smallest_gb, started):
    from comfy.sd import CLIP

    from blockstride.hosts.comfy.stages import text_encoder

    clip, starts = CLIP(no_init=True), []
    clip.patcher = SimpleNamespace(
        model=torch.nn.ModuleDict({"layers": torch.nn.ModuleList([torch.nn.Linear(1, 1)])})
    )
    monkeypatch.setattr(text_encoder, "_parts_of", lambda block: ["a part"])
    monkeypatch.setattr(text_encoder.pool, "start_early", starts.append)
    text_encoder.on_ranks(clip, text_encoder.Settings(None, smallest_gb, None))
    assert len(starts) == started
