"""The shipped templates and help pages, in a real browser and through the API."""

import json
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from blockstride.dev import ROOT

from .conftest import EMPTY

WORKFLOWS = ROOT / "workflows"
NAMES = sorted(path.stem for path in WORKFLOWS.glob("*.json"))


def api_form(name):
    return json.loads((WORKFLOWS / "api" / f"{name}.json").read_text())


def test_every_template_is_listed_and_has_a_thumbnail(comfy):
    assert sorted(json.loads(comfy.server.get("/workflow_templates"))["blockstride"]) == NAMES
    assert len(NAMES) >= 13
    for name in NAMES:
        assert comfy.server.get(f"/api/workflow_templates/blockstride/{name}.jpg").startswith(
            b"\xff\xd8"
        )


@pytest.mark.slow
def test_every_template_opens_as_its_api_twin_and_lacks_only_its_files(canvas):
    for name in NAMES:
        canvas.open(name)
        opened = canvas.prompt()
        for node in opened.values():  # a later ComfyUI nests the codec under the format too
            node["inputs"].pop("format.codec", None)
        assert opened == api_form(name), name
        refused = canvas.refusals(api_form(name))
        of_files = "value_not_in_list", "custom_validation_failed"
        assert [one for one in refused if one[1] not in of_files or "Load" not in one[2]] == [], (
            name
        )


def test_no_node_of_a_template_covers_another_once_it_has_its_panel(classic):
    overlapping = """() => app.graph.nodes.flatMap((node, index, nodes) => nodes.slice(0, index)
        .filter(other => LiteGraph.overlapBounding(node.getBounding(), other.getBounding()))
        .map(other => [node.type, other.type]))"""
    found = {}
    for name in NAMES:
        classic.open(name)
        classic.js("app.graph.nodes.forEach(node => node.updateArea(app.canvas.ctx))")
        found[name] = classic.js(overlapping)
    assert {name: pairs for name, pairs in found.items() if pairs} == {}


def test_every_template_that_samples_has_accelerate_unless_it_shows_another_node():
    kinds = {name: {node["class_type"] for node in api_form(name).values()} for name in NAMES}
    without = {name for name in NAMES if "BlockstrideAccelerate" not in kinds[name]}
    assert without == {"cache_and_gpus", "parallel_upscale", "pipefusion_flux1", "tune_cache"}


@pytest.mark.parametrize("name", NAMES)
def test_a_template_says_where_to_download_each_of_its_models(name):
    for node in json.loads((WORKFLOWS / f"{name}.json").read_text("utf-8"))["nodes"]:
        files = [
            one
            for one in map(str, node.get("widgets_values") or ())
            if one.endswith(".safetensors")
        ]
        links = {
            one["name"]: one["url"]
            for one in node["properties"].get("models", ())
            if one["directory"]
        }
        assert all(
            links[file].startswith("https://huggingface.co/")
            for file in files
            if "blockstride_demo" not in file
        )


def test_saving_and_reloading_keeps_every_value_of_every_node(canvas):
    fill = """() => {
        for (const kind of Object.keys(LiteGraph.registered_node_types).filter(one => one.startsWith('Blockstride'))) {
            const node = app.graph.add(LiteGraph.createNode(kind));
            node.widgets?.filter(one => one.name != 'blockstride').forEach((widget, at) => {
                const others = { number: at + 2, boolean: !widget.value, string: `<b>${at}</b>` };
                const last = widget.options.values?.at(-1) ?? '';
                widget.value = widget.type == 'combo' ? last : others[typeof widget.value];
            });
        }
    }"""
    canvas.open(EMPTY)
    canvas.js(fill)
    before, saved = canvas.prompt(), canvas.saved()
    assert len(before) >= 19
    canvas.open(saved)
    assert canvas.prompt() == before
    for node in saved[
        "nodes"
    ]:  # a panel takes no place among the values. A seed has a second widget.
        assert len(node.get("widgets_values") or []) - ("Run" in node["type"]) == len(
            before[str(node["id"])]["inputs"]
        )


def test_a_workflow_saved_with_fewer_widgets_gets_the_defaults_for_the_rest(classic):
    saved = json.loads((WORKFLOWS / "cache_and_gpus.json").read_text())
    node = next(node for node in saved["nodes"] if node["type"] == "BlockstrideDBCache")
    node["widgets_values"] = [0.2, *node["widgets_values"][1:5]]
    classic.open(saved)
    assert classic.prompt()["2"]["inputs"] == api_form("cache_and_gpus")["2"]["inputs"] | {
        "threshold": 0.2
    }


@pytest.mark.slow
def test_tuning_shows_progress_and_its_curve_and_the_pasted_plan_travels_with_the_workflow(classic):
    classic.open("tune_cache")
    classic.enter(6, batch_size=1)
    classic.js("window.seen = []; app.api.addEventListener('progress', e => seen.push(e.detail))")
    classic.run()
    expect(classic.panel(2)).to_contain_text("by the plan", timeout=180_000)
    classic.page.wait_for_function("() => app.graph.getNodeById(11).imgs?.length == 1")
    progress = [event["value"] for event in classic.js("seen") if event["node"] == "11"]
    assert len(set(progress)) > 5
    assert progress == sorted(progress)
    classic.reload()
    expect(classic.panel(11)).to_contain_text("where fewer steps give")
    classic.page.wait_for_function("() => app.graph.getNodeById(11).imgs?.length == 1")
    plan = classic.js("app.nodeOutputs['11'].blockstride[0].plan")
    classic.js(
        "() => { const node = app.graph.getNodeById(2); "
        "node.disconnectInput(node.findInputSlot('plan')) }"
    )
    classic.enter(2, plan=plan)
    classic.open(classic.saved())
    assert classic.prompt()["2"]["inputs"]["plan"] == plan


@pytest.mark.long(unless=["flux1_dev-flux", "pipefusion_flux1-flux", "wan21_text_to_video-wan"])
@pytest.mark.slow(unless=["pipefusion_flux1-flux", "wan21_text_to_video-wan"])
@pytest.mark.parametrize(
    ("name", "miniature"),
    [
        ("flux1_dev", "flux"),
        ("pipefusion_flux1", "flux"),
        ("wan21_text_to_video", "wan"),
        ("wan22_text_to_video", "wan"),
    ],
)
def test_a_real_models_template_runs_on_its_miniature(comfy, name, miniature):
    nodes = {
        key: node for key, node in api_form(name).items() if "CLIPLoader" not in node["class_type"]
    }
    small = {
        "unet_name": f"{miniature}.safetensors",
        "vae_name": f"{miniature}.safetensors",
        "devices": "cpu,cpu",
    }
    small |= {"width": 64, "height": 64, "length": 5, "mode": "exact"}
    for key, node in nodes.items():
        node["inputs"] = {name: small.get(name, value) for name, value in node["inputs"].items()}
        node["inputs"] |= {"steps": 3} if node["class_type"] == "KSampler" else {}
        if node["class_type"] == "CLIPTextEncode":
            nodes[key] = {
                "class_type": "RigText",
                "inputs": {"seed": int(key), "tokens": 7, "width": 16},
            }
    result = comfy.server.run(nodes)
    assert result.outputs["10"]["images"]
    if "fusion" in name:
        assert [result.reports()[key]["devices"] for key in "39"] == [["cpu", "cpu"]] * 2
        assert result.reports()["3"]["calls_in_bands"]
    else:
        assert result.reports()["2"]["quality"] == "close"


@pytest.mark.slow
def test_the_headless_example_prints_the_reports_and_the_files(comfy):
    command = (
        sys.executable,
        "-S",
        WORKFLOWS / "api" / "headless.py",
        WORKFLOWS / "api" / "blockstride_demo.json",
    )
    printed = subprocess.check_output([*command, comfy.server.url], text=True)
    assert "BlockstrideAccelerate: skipped" in printed
    assert printed.count("blockstride_demo_0") == 4


def test_every_node_has_a_help_page_that_names_its_inputs_and_a_tooltip_on_each(comfy):
    nodes = {
        key: one
        for key, one in json.loads(comfy.server.get("/object_info")).items()
        if "Blockstride" in key
    }
    assert sorted(nodes) == sorted(path.stem for path in (ROOT / "web" / "docs").iterdir())
    for key, node in nodes.items():
        page = comfy.server.get(f"/extensions/blockstride/docs/{key}.md").decode()
        assert page.startswith(f"# {node['display_name']}\n")
        for name, (_, options) in (
            node["input"].get("required", {}) | node["input"].get("optional", {})
        ).items():
            assert options.get("tooltip"), f"{key}: {name}"
            assert f"`{name}`" in page, f"{key}: {name}"
