"""`fast` uses another attention kernel only where that is finite, close and faster.

ComfyUI's own stand in for Sage.
"""

import itertools
import uuid

import pytest
import torch
from comfy.cli_args import args
from comfy.ldm.modules.attention import attention_split

from blockstride.core.optimizations.fast_attention import adaptive
from blockstride.hosts.comfy.models import backends

FAST = "Accelerate", {"quality": "fast"}
CLIP = {"shape": (1, 16, 4, 32, 34), "steps": 3, "cfg": 1.0}
TIMER = "blockstride.core.attention.trial.seconds_of"


@pytest.fixture
def install(monkeypatch):
    """Installs a kernel under a new name, and has the clock show it so many times as fast as the
    usual one.
    """

    def install(kernel, gain=2):
        choice = backends.Choice(uuid.uuid4().hex, kernel, None)
        monkeypatch.setattr(backends, "faster_backend", lambda device: choice)
        clock(gain)
        return choice.name

    def clock(gain):
        seconds = itertools.cycle([gain, 1])  # the usual kernel is timed first
        monkeypatch.setattr(TIMER, lambda attention, device: next(seconds))

    monkeypatch.setattr(args, "use_pytorch_cross_attention", False)
    install.clock = clock
    return install


def rounding(*args, **kwargs):
    return attention_split(*args, **kwargs).bfloat16().float()


def black(*args, **kwargs):
    is_deep = kwargs["transformer_options"]["block_index"] == 4
    return rounding(*args, **kwargs) * (torch.nan if is_deep else 1)


def noisy(*args, **kwargs):
    result = rounding(*args, **kwargs)
    return result + result.roll(1, -1)


def broken(*args, **kwargs):
    raise RuntimeError("no kernel image is available")


def black_at_the_end(*args, **kwargs):
    is_late = kwargs["transformer_options"]["sigmas"][0] < 0.9
    return rounding(*args, **kwargs) * (torch.inf if is_late else 1)


def test_a_kernel_that_passes_is_used(comfy, install):
    name = install(rounding)
    run = comfy.sample("wan", FAST)
    assert f"attended with {name}" in run.report("Accelerate")["summary"]
    assert 0 < run.error(comfy.sample("wan")) < 0.01


def test_ranks_try_a_kernel_too_and_still_prove_their_split(comfy, install):
    def silent(q, k, v, *args, **kwargs):
        return v.new_zeros(q.shape)

    install(type(silent)(silent.__code__, {"__name__": "__main__"}))
    run = comfy.sample("wan", FAST, comfy.parallel(2))
    assert "too far from" in run.notices("Accelerate")
    assert run.differs_by(comfy.sample("wan")) < 1e-4
    assert run.report("ParallelConfig")["splits"]["replicated"] == 0


@pytest.mark.parametrize(
    ("kernel", "why"),
    [(black, "NaN or infinite"), (noisy, "too far from"), (broken, "no kernel image")],
)
def test_a_kernel_that_spoils_this_model_leaves_no_trace_in_the_picture(
    comfy, install, kernel, why
):
    install(kernel)
    run = comfy.sample("wan", FAST)
    assert torch.equal(run.value, comfy.sample("wan").value)
    assert why in run.notices("Accelerate")


def test_a_kernel_that_overflows_only_in_a_later_step_is_caught_there(comfy, install):
    install(black_at_the_end)
    run = comfy.sample("wan", FAST)
    assert 0 < run.error(comfy.sample("wan")) < 0.01
    assert "NaN or infinite" in run.notices("Accelerate")


@pytest.mark.parametrize(("first", "later"), [(0.5, 2), (2, 0.5)])
def test_the_first_timing_decides_for_every_later_run(comfy, install, first, later):
    install(rounding, first)
    run = comfy.sample("wan", FAST)
    assert torch.equal(run.value, comfy.sample("wan").value) == (first < 1)
    install.clock(later)
    assert torch.equal(comfy.sample("wan", FAST).value, run.value)


def test_the_backend_that_comfyui_was_started_with_stays(comfy, install, monkeypatch):
    install(rounding)
    monkeypatch.setattr(args, "use_pytorch_cross_attention", True)
    run = comfy.sample("wan", FAST)
    assert torch.equal(run.value, comfy.sample("wan").value)
    assert "to keep --use-pytorch-cross-attention as it is" in run.report("Accelerate")["reason"]


def test_a_checkpoints_own_kernel_is_left_alone(comfy, install):
    install(rounding)
    named = comfy.patch("name_a_kernel")
    run = comfy.scene("flux3", None, named, FAST)
    assert torch.equal(run.value, comfy.scene("flux3", None, named).value)
    assert (
        "to keep the checkpoint's own attention kernel as it is"
        in run.report("Accelerate")["reason"]
    )


@pytest.mark.slow(unless=["2-4"])
@pytest.mark.parametrize(("gain", "frames"), [(2, 4), (0.5, 8)])
def test_only_fast_takes_sparse_attention_and_only_where_it_is_faster(
    comfy, install, monkeypatch, gain, frames
):
    monkeypatch.setattr(adaptive, "_MIN_TOKENS", (500, 500))
    install.clock(gain)
    scene = CLIP | {"shape": (1, 16, frames, 32, 34)}
    close = comfy.sample("wan", ("Accelerate", {"quality": "close"}), **scene)
    assert list(close.report("Accelerate")["parts"]) == ["parallel"]
    assert "speeds up this run's attention" in close.report("Accelerate")["next_step"]
    fast = comfy.sample("wan", FAST, **scene)
    assert (fast.report("Accelerate")["parts"]["fast_attention"]["saved"] > 0.4) == (gain > 1)
    assert (
        torch.equal(fast.value, close.value)
        == ("no faster on this device" in fast.notices("Accelerate"))
        == (gain < 1)
    )
