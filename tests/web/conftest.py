"""ComfyUI's own frontend, in a real Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from blockstride.dev import ROOT

# The frontend's own errors: about a new user's files, the official templates' media and models, and
# its start.
ITS_OWN = (
    r"404.*(user\.css|userdata|/view\?|/templates/index|/default_workflow)|core workflow "
    r"templates|Content Security Policy"
)
ITS_OWN += "|graph accessed before initialization"
EMPTY = {"nodes": [], "links": [], "version": 0.4, "last_node_id": 0, "last_link_id": 0}
expect.set_options(timeout=30_000)  # the other lane of tests may take both cores for a while


class Canvas:
    def __init__(self, page, server):
        self.page, self.server, self.errors, self.js = page, server, [], page.evaluate
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", self._heard)

    def _heard(self, message):
        text = f"{message.text} {message.location['url']}"
        if message.type == "error" and not re.search(ITS_OWN, text):
            self.errors.append(text)

    def set(self, name, value):
        self.js("([name, value]) => app.extensionManager.setting.set(name, value)", [name, value])

    def open(self, workflow):
        """A template's name, or a workflow in either format. It takes the place of the open one."""
        if isinstance(workflow, str):
            workflow = json.loads((ROOT / "workflows" / f"{workflow}.json").read_text())
        if workflow.get("id") == self.js("app.rootGraph.id"):
            self.open(EMPTY)  # newer frontends would give a second open copy another id
        load = """async ([text, inCanvasFormat]) => {
            const tabs = app.extensionManager.workflow, earlier = tabs.activeWorkflow, data = JSON.parse(text);
            await (inCanvasFormat ? app.loadGraphData(data) : app.loadApiJson(data, crypto.randomUUID()));
            if (earlier !== tabs.activeWorkflow) await tabs.closeWorkflow(earlier);
        }"""
        self.js(load, [json.dumps(workflow), "nodes" in workflow])

    def reload(self):
        workflow = self.saved()
        self.page.reload()
        self.page.wait_for_function(
            "() => window.app?.vueAppReady && app.graph.nodes.length", timeout=60_000
        )
        self.open(workflow)

    def saved(self):
        return json.loads(self.js("JSON.stringify(app.rootGraph.serialize())"))

    def prompt(self):
        nodes = json.loads(
            self.js("async () => JSON.stringify((await app.graphToPrompt()).output)")
        )
        return {
            key: {"class_type": n.get("class_type"), "inputs": n["inputs"]}
            for key, n in nodes.items()
        }

    def enter(self, node, **values):
        """As typing does, which also tells the widget's listeners."""
        script = """([id, values]) => {
            for (const widget of app.canvas.graph.getNodeById(id).widgets.filter(({ name }) => name in values))
                widget.callback?.((widget.value = values[widget.name]));
        }"""
        self.js(script, [node, values])

    def edit(self, node, **values):
        """As `enter`, and then the key goes up, at which the frontend notes the change."""
        self.enter(node, **values)
        self.js("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")

    def panel(self, node):
        mark = (
            "id => app.canvas.graph.getNodeById(id).widgets.find(w => w.name == "
            "'blockstride').element.id = `of${id}`"
        )
        return self.page.locator(f"#{self.js(mark, node)}")

    def leave_subgraphs(self):
        """Otherwise the frontend may return to this workflow after the next one has been opened."""
        if self.js("app.canvas.graph !== app.rootGraph"):
            self.js("app.canvas.setGraph(app.rootGraph)")
            self.page.wait_for_function("location.hash === `#${app.rootGraph.id}`")

    def messages(self):
        """The toasts, as older and as newer frontends draw them."""
        return self.page.locator(".p-toast-message, [data-testid=toast]")

    def run(self):
        self.page.get_by_test_id("queue-button").click()

    def refusals(self, prompt):
        """What ComfyUI's validation has against a prompt, which is not queued."""
        return {tuple(one) for one in json.loads(self.server.get("/probes/validate", prompt))}


@pytest.fixture(scope="package")
def comfy(start_comfyui, driver):
    """A ComfyUI of its own. Other tests leave monkeypatches, and prompts that hold NaN."""
    frontend = os.environ.get("BLOCKSTRIDE_TEST_FRONTEND")
    flags = ["--front-end-root", frontend] if frontend else []
    with start_comfyui("--cpu", "--preview-method", "latent2rgb", *flags) as server:
        yield driver(server)


@pytest.fixture(scope="package")
def opened(comfy):
    names = (
        "chromium",
        "chromium-browser",
        "google-chrome",
        r"C:\Program Files\Google\Chrome\Application\chrome.exe",
    )
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None and not os.environ.get("CI"):
        pytest.skip("Chromium is not installed")
    settings = {
        "Comfy.TutorialCompleted": True,
        "Comfy.VueNodes.Enabled": False,
        "Comfy.Minimap.Visible": False,
        "LiteGraph.Canvas.MaximumFps": 5,  # it draws on the ranks' cores
    }
    comfy.server.get("/settings", settings)
    with sync_playwright() as playwright:
        only_the_server = (
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            "--no-proxy-server",
        )
        browser = playwright.chromium.launch(executable_path=program, args=only_the_server)
        canvas = Canvas(browser.new_page(viewport={"width": 1600, "height": 900}), comfy.server)
        canvas.page.goto(f"{comfy.server.url}/?template=blockstride_demo&source=blockstride")
        loaded = (
            "() => window.app?.vueAppReady && app.graph.nodes.some(n => "
            "n.type.startsWith('Blockstride'))"
        )
        canvas.page.wait_for_function(loaded, timeout=60_000)
        yield canvas


@pytest.fixture
def classic(opened):
    """A test fails on any error in the console."""
    opened.set("Comfy.VueNodes.Enabled", False)
    yield opened
    opened.js("document.querySelector('dialog')?.close()")
    opened.js("(app.extensionManager.toast.dismissAll ?? app.extensionManager.toast.removeAll)()")
    opened.leave_subgraphs()
    errors, opened.errors = opened.errors, []
    assert errors == []


@pytest.fixture(params=["classic", "vue"])
def canvas(classic, request):
    classic.set("Comfy.VueNodes.Enabled", request.param == "vue")
    yield classic
    assert (classic.page.locator(".lg-node[data-node-id]").count() > 0) == (request.param == "vue")
