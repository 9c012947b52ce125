"""A rank starts dynamic VRAM with whatever ComfyUI's own flags and library offer."""

import argparse
import copy
import pickle
import sys

import pytest
import torch
from comfy.cli_args import args
from comfy_aimdo import control

from blockstride.core.comm import cards
from blockstride.hosts.comfy.ranks import boot


def test_this_comfyuis_flags_reach_the_real_librarys_functions(monkeypatch):
    class Native:
        """In place of the shared library, which needs a card."""

        def __getattr__(self, name):
            return lambda *given: calls.setdefault(name, given) is not None

    calls, flags = {}, copy.copy(args)
    flags.reserve_vram, flags.vram_headroom = 2.0, 1.0
    monkeypatch.setattr(control, "lib", Native())
    monkeypatch.setattr(control, "devctxs", [])
    assert boot.start_dynamic_vram(flags) and boot.enable_dynamic_vram_on(flags, 3)
    assert calls["set_simple_vram_headroom"] == (2**31,)
    assert [list(one) for one in calls["init"][:2]] == [[3], [2**30]]


@pytest.mark.parametrize("flags", [{}, {"vram_headroom": 1.0, "disable_nvml_pressure": False}])
def test_the_older_library_of_comfyui_0_24_gets_only_what_it_takes(monkeypatch, flags):
    cards = []
    monkeypatch.setattr(control, "init", lambda implementation=None: True)
    monkeypatch.setattr(
        control, "init_devices", lambda ids: cards.extend([int(one) for one in ids]) is None
    )
    monkeypatch.setattr(control, "set_log_warning", lambda: None)
    older = argparse.Namespace(reserve_vram=1.0, **flags)
    assert boot.start_dynamic_vram(older) and boot.enable_dynamic_vram_on(older, 1)
    assert cards == [1]


@pytest.mark.parametrize("disabled", [False, True])
def test_a_rank_pins_memory_only_if_comfyui_may(monkeypatch, disabled):
    pinned = []
    runtime = argparse.Namespace(cudaHostRegister=lambda *given: pinned.append(given) or 0)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(cards, "_may_pin", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("cpu", "fast_disk", "cuda_malloc", "disable_pinned_memory"):
        monkeypatch.setattr(args, name, getattr(args, name))
    flags = pickle.dumps({"disable_pinned_memory": disabled})
    boot.set_up("cpu", {"root": sys.path[0], "args": flags, "dynamic_vram": False})
    assert cards.pin(torch.zeros(8), torch.device("cuda:1")) == bool(pinned) == (not disabled)
