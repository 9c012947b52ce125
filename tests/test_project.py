"""The commands that the README gives, and the package."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

from blockstride.dev import ROOT


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


@pytest.fixture
def clone(tmp_path):
    return shutil.copytree(ROOT, tmp_path / "my clone", ignore=shutil.ignore_patterns(".*", "output", "__pycache__"))


def test_the_demo_runs_three_ways_shows_the_prompt_and_leaves_comfyui_alone(clone):
    def comfyui():
        walk = os.walk(os.environ["COMFYUI_PATH"])
        return {(path, *sorted(folders + files), os.stat(path).st_mtime_ns) for path, folders, files in walk}

    before = comfyui()
    done = python(clone / "dev.py", "demo")
    assert done.returncode == 0, done.stderr
    assert comfyui() == before
    assert float(re.search(r"cached .* ([\d.]+) dB  skipped [1-9]", done.stdout)[1]) > 30
    assert re.search(r"two ranks .* (identical|[4-9]\d\.\d dB|1\d\d\.\d dB)  Ulysses 2 .* 2 exact bands", done.stdout)
    first = np.asarray(Image.open(clone / "output" / "demo.png"))[32:288, 8:264].astype(int)
    house, grass = np.median(first[150:180, 115:140], axis=(0, 1)), np.median(first[-12:], axis=(0, 1))
    assert house[0] > 2 * house[1]
    assert grass[1] > 1.3 * grass[0]


def test_a_wrong_comfyui_path_is_named(tmp_path):
    done = python(ROOT / "dev.py", "demo", env={**os.environ, "COMFYUI_PATH": str(tmp_path)})
    assert done.returncode == 1
    assert done.stderr.startswith(f"COMFYUI_PATH is {tmp_path}, which is not ComfyUI")


def test_the_wheel_holds_the_whole_pack_and_imports_without_torch(clone, tmp_path):
    done = python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, clone)
    assert done.returncode == 0, done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("blockstride-*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    for folder in ("core", "hosts", "nodes", "demo", "doctor", "editor", "web", "workflows"):
        files = [path.relative_to(clone) for path in (clone / folder).rglob("*.*")]
        assert [path for path in files if not (tmp_path / "site" / "blockstride" / path).exists()] == []
    assert (
        python("-S", "-B", "-c", "from blockstride import comfy_entrypoint", cwd=tmp_path / "site", env={}).returncode
        == 0
    )


def test_the_embedded_model_stays_under_15_mb():
    assert sum(path.stat().st_size for path in (ROOT / "demo").rglob("*")) < 15e6
