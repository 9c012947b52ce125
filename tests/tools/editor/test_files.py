"""`blockstride accelerate`, run inside a plain clone by a Python that has no packages."""

import json
import subprocess
import sys

import pytest
from PIL import Image, PngImagePlugin

from blockstride.dev import ROOT
from blockstride.testbed.templates import official
from blockstride.tools.editor import node_types, rules

CANVAS = dict(official())["flux_schnell"] | {"unknown to us": {"名前": "é 🎨", "seed": 2**64 - 1}}
API = {"1": {"class_type": "UNETLoader", "inputs": {"unet_name": "模型 é.safetensors"}}}
API |= {"2": {"class_type": "KSampler", "inputs": {"model": ["1", 0], "steps": 20}}}


def accelerate(source, target, *flags):
    command = sys.executable, "-ISB", ROOT, "accelerate", source, "-o", target, *flags
    return subprocess.run(command, capture_output=True, encoding="utf-8")


def expected(workflow):
    workflow = json.loads(json.dumps(workflow))
    assert rules.accelerate(workflow).changed
    return workflow


def picture(path, **texts):
    info = PngImagePlugin.PngInfo()
    for at, (key, value) in enumerate(texts.items()):
        info.add_text(key, json.dumps(value, ensure_ascii=False), zip=bool(at % 2))
    Image.effect_noise((16, 16), 50).save(path, pnginfo=info)
    return path


@pytest.mark.parametrize(
    "workflow", [CANVAS, API, {"prompt": API, "client_id": "me"}], ids=["canvas", "api", "request"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, workflow, encoding):
    source, target = tmp_path / "ワーク flow.json", tmp_path / "schnell ü.json"
    source.write_text(json.dumps(workflow, ensure_ascii=False, indent=2), encoding, newline="\r\n")
    assert "Accelerate, set to close, before KSampler" in accelerate(source, target).stdout
    assert (
        target.read_text("utf-8")
        == json.dumps(expected(workflow), ensure_ascii=False, indent=2) + "\n"
    )


def test_the_module_runs_in_a_clone_and_a_file_can_be_changed_in_place_and_back(tmp_path):
    (path := tmp_path / "mine.json").write_text(json.dumps(API))
    command = (
        sys.executable,
        "-ESB",
        "-m",
        "blockstride",
        "accelerate",
        path,
        "-o",
        path,
        "--no-cache",
    )
    subprocess.run(command, cwd=ROOT, check=True)
    assert [one["class_type"] for one in json.loads(path.read_bytes()).values()][2:] == [
        node_types.ACCELERATE.id
    ]
    assert "Removed Accelerate" in accelerate(path, path, "--remove").stdout
    assert json.loads(path.read_bytes()) == API
    assert list(tmp_path.iterdir()) == [path]


def test_a_picture_keeps_its_pixels_and_other_texts_and_both_its_workflows_change(tmp_path):
    source = picture(tmp_path / "in.png", prompt=API, workflow=CANVAS, author="me")
    assert (
        accelerate(source, tmp_path / "out.PNG").returncode
        == accelerate(source, tmp_path / "out.json").returncode
    )
    with Image.open(source) as before, Image.open(tmp_path / "out.PNG") as after:
        assert after.tobytes() == before.tobytes()
        texts = {key: json.loads(text) for key, text in after.text.items()}
    assert texts == {"prompt": expected(API), "workflow": expected(CANVAS), "author": "me"}
    assert json.loads((tmp_path / "out.json").read_bytes()) == texts["workflow"]


def oversized(path):
    with path.open("wb") as file:
        file.truncate(50_000_001)


REFUSED = {
    "is not valid JSON": lambda path: path.write_text(json.dumps(API)[:-9]),
    "neither a list of nodes": lambda path: path.write_text('{"name": "a package"}'),
    "neither a PNG nor text": lambda path: path.write_bytes(b"\xff\xd8\xff\xe0\x10JFIF"),
    "more than 100 levels": lambda path: path.write_text("[" * 102 + "]" * 102),
    "levels deep": lambda path: path.write_text("[" * 10**6),
    "1,000,000 lists and objects": lambda path: path.write_text("[" + "[]," * 16_000_000 + "0]"),
    "5,000,000 values": lambda path: path.write_text("[" + "0," * 5_000_001 + "0]"),
    "larger than 50,000,000 bytes": oversized,
    "the picture holds none": picture,
    "cut off or damaged": lambda path: path.write_bytes(
        picture(path, prompt=API).read_bytes()[:60]
    ),
    "No such file": lambda path: None,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_is_no_workflow_is_refused_in_one_line_and_nothing_is_overwritten(tmp_path, cause):
    source, target = tmp_path / "in.png", tmp_path / "out.json"
    REFUSED[cause](source)
    target.write_text("mine")
    done = accelerate(source, target)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, cause in line, str(source) in line, target.read_text()) == (
        1,
        True,
        True,
        "mine",
    )
