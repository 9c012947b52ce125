import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from blockstride.dev import ROOT
from blockstride.testbed import models
from blockstride.testbed.miniatures import WITH_RECORD
from blockstride.tools.doctor import hardware
from blockstride.tools.doctor.pack import scene


def doctor(*arguments, flags="-B", **env):
    env = os.environ | {"PYTHONPATH": "", "OMP_NUM_THREADS": "1", **env}
    command = sys.executable, flags, "-m", "blockstride", "doctor", *map(str, arguments)
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.mark.long
def test_it_tests_two_ranks_and_times_each_layout_of_a_model_and_names_no_folder(model_folder):
    model = model_folder / "diffusion_models" / "wan.safetensors"
    done = doctor(model, "--devices", "CPU cpu", "--size", "64 X 48 x 5", "--cfg", 3)
    assert done.returncode == 0, done.stdout + done.stderr
    for line in (
        r"ComfyUI 0\.",
        "cpu to cpu over shared memory: .* GB/s",
        "ok: Ulysses attention",
        "ok: Ring attention",
    ):
        assert re.search(f"^- {line}", done.stdout, re.M), line
    assert "ok: the embedded miniature, Ulysses 2" in done.stdout
    assert re.search(
        r"Split by their record: MiniMax H3;.*\n- Split lean or replicated.* MiniTrainDIT",
        done.stdout,
    )
    assert "a latent of 16x2x6x8" in done.stdout
    timed = re.findall(r"ok: (\w+) 2 is \d+\.\d+x as fast", done.stdout)
    assert timed == ["ulysses", "ring", "tensor", "pipeline", "cfg"]
    assert not re.search(
        "|".join(re.escape(str(path)) for path in (ROOT, Path.home(), model_folder)), done.stdout
    )


def test_a_wrong_exchange_fails_the_self_test(monkeypatch):
    def wrong(rank, model_group, dtype):
        group = rank.group(model_group)
        right = group.exchange
        group.exchange = lambda sent, *sizes: right(sent.roll(1), *sizes)
        return hardware._attention_errors(rank, model_group, dtype)

    monkeypatch.setattr(hardware, "_attention_errors", wrong)
    assert [line for line in hardware.tested(["cpu", "cpu"]) if line.startswith("FAILED")]


@pytest.mark.slow(unless=["ltx", "wan_5b", "qwen"])
@pytest.mark.parametrize("name", WITH_RECORD)
def test_it_can_make_up_a_prompt_and_a_latent_for_every_family(name):
    from comfy import model_patcher, sample

    spec, cpu = WITH_RECORD[name], torch.device("cpu")
    model = models.build(spec.host, spec.config)
    model.diffusion_model.load_state_dict(models.randomised(model.diffusion_model))
    patcher = model_patcher.ModelPatcher(model, cpu, cpu)
    positive, negative, latent = scene(patcher, *[512 if name == "pixart" else 64] * 2, 5)
    empty = latent["samples"]
    with torch.inference_mode():
        done = sample.sample(
            patcher,
            sample.prepare_noise(empty, 0),
            1,
            1,
            "euler",
            "simple",
            positive,
            negative,
            empty,
            seed=0,
        )
    assert done.unbind()[0].std() > 0


def test_a_python_without_torch_is_named():
    done = doctor(flags="-SB")
    assert (done.returncode, "FAILED: this Python has no torch" in done.stdout) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.safetensors"], "is not a file"),
        (["--size", "big"], "big"),
        (["--comfyui", "."], "not ComfyUI's folder"),
    ],
)
def test_a_wrong_argument_is_named_before_anything_starts(arguments, cause):
    done = doctor(*arguments)
    assert (done.returncode, done.stdout, cause in done.stderr) == (1, "", True)


@pytest.mark.slow
def test_without_comfyui_it_tests_what_needs_only_torch():
    done = doctor(COMFYUI_PATH="")
    assert (
        done.returncode,
        "ComfyUI was not found" in done.stdout,
        done.stdout.count("- ok: "),
    ) == (0, True, 2)
