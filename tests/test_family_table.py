"""Keeps the table in docs/guide/models.md true, and tests the counts behind it."""

import json
import os
from pathlib import Path
from unittest import mock

import pytest

from blockstride.dev import ROOT
from blockstride.hosts.comfy.models.specs import MODEL_SPECS
from blockstride.testbed import templates
from blockstride.tools.doctor.families import survey

NAMES = {spec.name for spec in MODEL_SPECS.values()}


def test_the_manual_lists_each_family():
    lines = (
        (ROOT / "docs/guide/models.md")
        .read_text("utf-8")
        .partition("## Families")[2]
        .partition("##")[0]
    )
    rows = [line.split("|")[1].strip() for line in lines.splitlines() if line.startswith("| ")][1:]
    assert {name for row in rows for name in row.split("; ")} == NAMES


def test_every_official_template_with_a_sampler_is_classified():
    classified = dict(templates.classified())
    assert len(classified) == 210 and classified["video_wan2_2_14B_s2v"] == {"Wan S2V"}
    assert set().union(*classified.values()) <= {*NAMES, templates.UNET, templates.INSPECTED}


def test_use_is_shared_among_a_templates_models(tmp_path):
    loaded = {
        "a": ["flux3-image", "sam3.1"],
        "b": ["qwen_image_2.1_int8", "sd_xl_base"],
        "c": ["tomorrows"],
    }
    for name, files in loaded.items():
        nodes = [
            {"type": "KSampler"},
            *({"type": "UNETLoader", "widgets_values": [file]} for file in files),
        ]
        (tmp_path / f"{name}.json").write_text(json.dumps({"nodes": nodes}))
    counts = [
        {"name": name, "usage": count} for name, count in zip("abcd", (5, 4, 1, 90), strict=True)
    ]
    (tmp_path / "index.json").write_text(json.dumps([{"templates": counts}]))
    expected = {"FLUX 3": 0.5, "Qwen-Image 2.1": 0.2, templates.UNET: 0.2, templates.INSPECTED: 0.1}
    assert templates.usage(tmp_path) == pytest.approx(expected)


def test_the_survey_notices_a_much_used_family_that_has_lost_its_record(monkeypatch):
    from comfy.ldm.krea2 import model

    monkeypatch.syspath_prepend(comfyui := Path(os.environ["COMFYUI_PATH"]))
    shares, sound = {"Krea 2": 0.06, "Anima": 0.005, templates.INSPECTED: 0.04}, survey(comfyui)
    assert (
        not sound.lost
        and "MiniTrainDIT" in sound.others
        and {*sound.fitting, *sound.absent} == NAMES
    )
    assert len(sound.fitting) >= 19 and templates.unserved(shares, sound.fitting) == []
    with mock.patch.object(model.SingleStreamBlock, "forward", lambda self, x, vec, freqs, gate: x):
        changed = survey(comfyui)
    assert "new argument gate" in changed.lost["Krea 2"] and templates.unserved(
        shares, changed.fitting
    ) == ["Krea 2"]
