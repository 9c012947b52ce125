"""The package as pip installs it, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from comfy_config.config_parser import extract_node_configuration
from packaging.requirements import Requirement

from blockstride.demo.run import variant
from blockstride.demo.server import Server
from blockstride.dev import ROOT
from blockstride.hosts.comfy.install.paths import VERSION


def run(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, encoding="utf-8", **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """From a git repository, by way of a wheel."""
    folder = tmp_path_factory.mktemp("pip")
    clone = shutil.copytree(
        ROOT, folder / "clone", ignore=shutil.ignore_patterns(".*", "output", "__pycache__")
    )
    for arguments in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "all"],
    ):
        run("git", *arguments, cwd=clone, check=True)
    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        folder / "my site",
    )
    done = run(*pip, f"git+{clone.as_uri()}")
    assert done.returncode == 0, done.stderr
    return folder / "my site"


def install(site, folder):
    (script,) = site.glob("*/blockstride.exe" if sys.platform == "win32" else "bin/blockstride")
    return run(
        script, "install", folder, env=os.environ | {"PYTHONPATH": str(site), "PYTHONUTF8": "1"}
    )


@pytest.mark.slow
def test_the_package_holds_the_whole_pack_and_imports_without_torch(site):
    for folder in ("core", "hosts", "nodes", "demo", "tools", "web", "workflows"):
        files = [
            path.relative_to(ROOT) for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"
        ]
        assert [path for path in files if not (site / "blockstride" / path).exists()] == []
    assert (
        run(
            sys.executable, "-ESB", "-c", "from blockstride import comfy_entrypoint", cwd=site
        ).returncode
        == 0
    )


@pytest.mark.slow
def test_the_loader_brings_nodes_web_files_and_templates_and_starts_no_process(
    site, tmp_path, driver
):
    (home := tmp_path / "Mein ComfyUI é" / "custom_nodes").mkdir(parents=True)
    for typed in (home.parent, f' "{home}" '):
        assert "Restart ComfyUI" in install(site, typed).stdout
    flags = ["--cpu", "--use-pytorch-cross-attention"]
    with Server(
        tmp_path / "base", flags, {"blockstride": home / "blockstride"}, {"OMP_NUM_THREADS": "1"}
    ) as server:
        assert driver(server).ranks() == []
        assert "/extensions/blockstride/main.js" in json.loads(server.get("/extensions"))
        assert b"registerExtension" in server.get("/extensions/blockstride/main.js")
        assert "blockstride_demo" in json.loads(server.get("/workflow_templates"))["blockstride"]
        assert server.get("/api/workflow_templates/blockstride/blockstride_demo.jpg")
        workflow = variant(cache=True, devices="cpu,cpu")
        workflow["7"]["inputs"]["steps"] = 2
        assert server.run(workflow).reports()["3"]["devices"] == ["cpu", "cpu"]
        assert all(str(site) in rank.cmdline()[-1] for rank in driver(server).ranks())


def test_the_loader_finds_a_moved_installation_and_names_a_lost_one(site, tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    install(site, tmp_path)
    (tmp_path / "custom_nodes" / "blockstride" / "home.txt").write_text(str(tmp_path / "gone"))
    loader = sys.executable, "-SB", tmp_path / "custom_nodes" / "blockstride" / "__init__.py"
    assert run(*loader, env=os.environ | {"PYTHONPATH": str(site)}).returncode == 0
    assert "Install it again" in run(*loader, env=os.environ | {"PYTHONPATH": ""}).stderr


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("models/mine", "not ComfyUI's folder"),
        ("custom_nodes/blockstride/__init__.py", "not Blockstride's loader"),
        ("custom_nodes/another name/blockstride.py", "already loads Blockstride"),
    ],
)
def test_install_writes_over_nothing_and_makes_no_second_copy(site, tmp_path, file, cause):
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("mine")
    done = install(site, tmp_path)
    assert (done.returncode, cause in done.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.rglob("*") if path.is_file()] == ["mine"]


def test_the_registrys_fields_are_there_and_the_requirements_are_floors_that_comfyui_meets():
    config, ours = extract_node_configuration(ROOT), (ROOT / "requirements.txt").read_text().split()
    assert (config.project.version, config.project.dependencies) == (VERSION, ours)
    assert config.tool_comfy.publisher_id and config.tool_comfy.display_name
    lines = Path(os.environ["COMFYUI_PATH"], "requirements.txt").read_text().splitlines()
    theirs = {one.name: one for one in map(Requirement, filter(re.compile(r"\w").match, lines))}
    for one in map(Requirement, ours):
        (floor,) = one.specifier
        assert floor.operator == ">="
        assert one.name not in theirs or all(
            own.version in one.specifier for own in theirs[one.name].specifier
        )
