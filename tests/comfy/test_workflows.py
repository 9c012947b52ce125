"""The shipped templates, in a real browser and through the API."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from blockstride.dev import ROOT

WORKFLOWS = ROOT / "workflows"
NAMES = sorted(path.stem for path in WORKFLOWS.glob("*.json"))
PROMPT = "async () => (await app.graphToPrompt()).output"


def api_form(name):
    return json.loads((WORKFLOWS / "api" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def open_template(comfy):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    comfy.server.get("/settings", {"Comfy.TutorialCompleted": True})
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program)

        def open_template(name):
            for context in browser.contexts:
                context.close()
            page = browser.new_page(viewport={"width": 1500, "height": 800})
            page.route(lambda url: not url.startswith(comfy.server.url), lambda route: route.abort())
            page.goto(f"{comfy.server.url}/?template={name}&source=blockstride")
            loaded = "() => window.app?.vueAppReady && app.graph.nodes.some(n => n.type.startsWith('Blockstride'))"
            page.wait_for_function(loaded, timeout=120_000)
            return page

        yield open_template


def test_every_template_is_listed_and_has_a_thumbnail(comfy):
    assert sorted(json.loads(comfy.server.get("/workflow_templates"))["blockstride"]) == NAMES
    assert len(NAMES) >= 3
    for name in NAMES:
        assert comfy.server.get(f"/api/workflow_templates/blockstride/{name}.jpg").startswith(b"\xff\xd8")


@pytest.mark.parametrize("name", NAMES)
def test_a_template_opens_as_its_api_twin(open_template, name):
    nodes = open_template(name).evaluate(PROMPT)
    assert {key: {"class_type": n["class_type"], "inputs": n["inputs"]} for key, n in nodes.items()} == api_form(name)


def test_the_demo_runs_from_the_canvas_and_the_nodes_say_what_they_did(open_template):
    page = open_template("blockstride_demo")
    for setting in (["devices", "cpu,cpu"], ["ulysses", 2]):
        page.evaluate("([name, to]) => app.graph.getNodeById(3).widgets.find(w => w.name == name).value = to", setting)
    page.get_by_test_id("queue-button").click()
    for text in ("Skipped", "Ulysses 2 on cpu, cpu", "2 exact bands"):
        expect(page.get_by_text(text)).to_be_visible(timeout=180_000)
    page.wait_for_function("() => app.graph.getNodeById(10).imgs?.length == 4")
    saved = page.evaluate("app.graph.serialize().nodes.find(n => n.id == 2).widgets_values")
    assert len(saved) == 18  # the report is not stored as a widget value


def test_a_workflow_saved_with_fewer_widgets_gets_the_defaults_for_the_rest(open_template):
    page, saved = open_template("blockstride_demo"), json.loads((WORKFLOWS / "blockstride_demo.json").read_text())
    node = next(node for node in saved["nodes"] if node["type"] == "BlockstrideDBCache")
    node["widgets_values"] = [0.2, *node["widgets_values"][1:5]]
    page.evaluate("workflow => app.loadGraphData(workflow)", saved)
    assert page.evaluate(PROMPT)["2"]["inputs"] == api_form("blockstride_demo")["2"]["inputs"] | {"threshold": 0.2}


def test_tuning_shows_progress_and_its_curve_and_the_pasted_plan_travels_with_the_workflow(open_template):
    page = open_template("tune_cache")
    page.evaluate("window.seen = []; app.api.addEventListener('progress', e => seen.push(e.detail))")
    page.get_by_test_id("queue-button").click()
    expect(page.get_by_text("by the plan")).to_be_visible(timeout=180_000)
    page.wait_for_function("() => app.graph.getNodeById(11).imgs?.length == 1")
    progress = [event["value"] for event in page.evaluate("seen") if event["node"] == "11"]
    assert len(set(progress)) > 5
    assert progress == sorted(progress)
    plan = page.evaluate("app.nodeOutputs['11'].blockstride[0].plan")
    paste = """async plan => {
        const node = app.graph.getNodeById(2);
        node.disconnectInput(node.findInputSlot('plan'));
        node.widgets.find(w => w.name == 'plan').value = plan;
        await app.loadGraphData(JSON.parse(JSON.stringify(app.graph.serialize())));
    }"""
    page.evaluate(paste, plan)
    assert page.evaluate(PROMPT)["2"]["inputs"]["plan"] == plan


@pytest.mark.parametrize(("name", "miniature"), [("flux1_dev", "flux"), ("wan21_text_to_video", "wan")])
def test_a_real_models_template_runs_on_its_miniature(comfy, name, miniature):
    nodes = {key: node for key, node in api_form(name).items() if "CLIPLoader" not in node["class_type"]}
    small = {"unet_name": f"{miniature}.safetensors", "vae_name": f"{miniature}.safetensors", "devices": "cpu,cpu"}
    small |= {"width": 64, "height": 64, "length": 5, "steps": 3, "ulysses": 2, "mode": "exact"}
    for key, node in nodes.items():
        node["inputs"] = {name: small.get(name, value) for name, value in node["inputs"].items()}
        if node["class_type"] == "CLIPTextEncode":
            nodes[key] = {"class_type": "RigText", "inputs": {"seed": int(key), "tokens": 7, "width": 16}}
    result = comfy.server.run(nodes)
    assert result.outputs["10"]["images"]
    assert [report["devices"] for key, report in result.reports().items() if key != "2"] == [["cpu", "cpu"]] * 2
