"""The commands that the README gives."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from blockstride.dev import ROOT


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, **options
    )


@pytest.fixture
def clone(tmp_path):
    return shutil.copytree(
        ROOT, tmp_path / "my clone", ignore=shutil.ignore_patterns(".*", "output", "__pycache__")
    )


@pytest.mark.slow
def test_the_demo_runs_three_ways_shows_the_prompt_and_leaves_comfyui_alone(clone):
    def comfyui():
        walk = os.walk(os.environ["COMFYUI_PATH"])
        return {
            (path, *sorted(folders + files), os.stat(path).st_mtime_ns)
            for path, folders, files in walk
        }

    before = comfyui()
    done = python(clone / "dev.py", "demo")
    assert done.returncode == 0, done.stderr
    assert comfyui() == before
    assert float(re.search(r"close .* ([\d.]+) dB  skipped (1[6-9]|20) of 30", done.stdout)[1]) > 35
    assert float(re.search(r"fast .* ([\d.]+) dB  skipped 2[0-4] of 30", done.stdout)[1]) > 30
    assert re.search(r"working ahead .* [1-9]\d* prompts ran on the second device", done.stdout)
    first = np.asarray(Image.open(clone / "output" / "demo.png"))[32:288, 8:264].astype(int)
    house, grass = (
        np.median(first[150:180, 115:140], axis=(0, 1)),
        np.median(first[-12:], axis=(0, 1)),
    )
    assert house[0] > 2 * house[1]
    assert grass[1] > 1.3 * grass[0]


def test_a_wrong_comfyui_path_is_named(tmp_path):
    done = python(ROOT / "dev.py", "demo", env={**os.environ, "COMFYUI_PATH": str(tmp_path)})
    assert done.returncode == 1
    assert done.stderr.startswith(f"COMFYUI_PATH is {tmp_path}, which is not ComfyUI")


@pytest.mark.slow(unless=["bench"])
@pytest.mark.parametrize("command", ["test", "bench"])
def test_without_a_card_the_gpu_commands_say_so(command):
    done = python(
        ROOT / "dev.py",
        command,
        "--gpu",
        "--torch-only",
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert (done.returncode, "sees no GPU" in done.stderr) == (1, True)


@pytest.mark.long
def test_the_gpu_tests_that_need_only_torch_pass_on_cpu_ranks_without_comfyui(clone):
    env = {
        **os.environ,
        "PYTHONPATH": "",
        "COMFYUI_PATH": "",
        "XDG_CACHE_HOME": str(clone / "cache"),
    }
    done = python(
        clone / "dev.py", "test", "--gpu", "--torch-only", "--devices", "cpu,cpu", env=env
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| DBCache, on each axis | 4 | 0 |" in (clone / "output" / "gpu-tests.md").read_text()
    assert not (clone / "cache").exists()


def test_the_embedded_model_stays_under_15_mb():
    assert sum(path.stat().st_size for path in (ROOT / "demo").rglob("*")) < 15e6
