"""The kit for a GPU machine with no network."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from blockstride.dev import MANIFEST, ROOT
from blockstride.testbed import bundle
from blockstride.testbed.table import Table

PYTHON = "{}.{}".format(*sys.version_info)


def from_bundle(file, *arguments):
    env = {
        **os.environ,
        "PYTHONPATH": "",
        "COMFYUI_PATH": "",
        "XDG_CACHE_HOME": str(file.parent / "cache"),
    }
    command = (
        sys.executable,
        ROOT / "dev.py",
        "test",
        "--gpu",
        "--bundle",
        file,
        "--output",
        file.parent,
        *arguments,
    )
    return subprocess.run(command, capture_output=True, text=True, env=env)


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="a bundle is for Linux")
def test_comfyui_starts_and_samples_from_a_bundle(tmp_path):
    bundle.gather(Path(os.environ["COMFYUI_PATH"]), tmp_path / "tree", PYTHON, platform.machine())
    with tarfile.open(file := tmp_path / "kit.tar.xz", "w:xz", preset=0) as archive:
        archive.add(tmp_path / "tree", ".")
    done = from_bundle(file, "--devices", "cpu,cpu", "-k", "store_in_ram and linear-DBCache")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "as on the card | 1 | 0 |" in (tmp_path / "gpu-tests.md").read_text()
    assert [path.name[:7] for path in (tmp_path / "cache/blockstride").iterdir()] == ["bundle-"]


@pytest.mark.parametrize(
    ("made", "kept", "message"),
    [
        ({}, 60, "not a whole file"),
        ({"python": "2.7"}, None, f"Make it again with --python {PYTHON}"),
        ({"expects": ["json", "no_such_package"]}, None, "This Python lacks no_such_package."),
    ],
)
def test_a_bundle_that_does_not_suit_is_refused_with_the_cause(tmp_path, made, kept, message):
    (tmp_path / "tree").mkdir()
    usual = {"python": PYTHON, "machine": platform.machine(), "expects": []}
    (tmp_path / "tree" / MANIFEST).write_text(json.dumps(usual | made))
    bundle.pack(tmp_path / "tree", file := tmp_path / "kit.tar.xz")
    file.write_bytes(file.read_bytes()[:kept])
    done = from_bundle(file)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_a_run_that_is_cut_off_leaves_what_it_had_found(tmp_path):
    table = Table(argparse.Namespace(output=tmp_path), "found", "A caption.", ("Case", "Passed"))
    for row in (("one", 1), ("two", 1), ("one", 2)):
        table.put(row[0], row)
    assert table.path.read_text().endswith(
        "not finished.\n\n| Case | Passed |\n| --- | --- |\n| one | 2 |\n| two | 1 |\n"
    )
    table.finish()
    assert "not finished" not in table.path.read_text()
