import copy
import functools
import json
import math
import re
from collections import Counter

import pytest
from playwright.sync_api import expect

from blockstride.dev import ROOT
from blockstride.testbed.templates import official
from blockstride.tools.editor import node_types, rules

OFFICIAL = dict(official())
ADDED = "BlockstrideAccelerate", "BlockstrideVAE", "BlockstrideUpscaleModel"
KEEP_EXACT = "Keep the exact picture"
SAMPLERS = r"KSampler(Advanced)?|SamplerCustom|\w+Guider"


def command(canvas, name):
    canvas.js(
        "name => app.extensionManager.command.commands.find(one => one.label === name).function()",
        name,
    )
    dialog = canvas.page.get_by_role("dialog", name=name)
    expect(dialog).to_be_visible()
    return dialog


@pytest.mark.slow
def test_the_commands_are_in_the_edit_menu(classic):
    classic.open("cache_and_gpus")
    page = classic.page
    page.add_style_tag(
        content=".comfy-command-menu { transition-delay: 1s !important }"
    )  # as on a busy machine
    for name, expected in (("Accelerate this workflow", True), ("Remove the acceleration", False)):
        page.locator(".comfy-menu-button-wrapper").or_(
            page.get_by_test_id("comfy-menu-button")
        ).click()
        # Until it has faded in, the menu takes no notice of the pointer.
        expect(
            page.locator(".comfy-command-menu:not(.p-connected-overlay-enter-active)")
        ).to_be_visible()
        page.get_by_role("menuitem", name="Edit", exact=True).hover()
        page.get_by_role("menuitem", name=name).click()
        page.get_by_role("dialog", name=name).get_by_role("button", name="Close").click()
        assert bool(added(classic.prompt())) == expected
        expect(page.locator(".comfy-command-menu")).to_have_count(0)


def added(prompt):
    return sorted(node["class_type"] for node in prompt.values() if node["class_type"] in ADDED)


def without_ours(prompt):
    """A digest of each other node with all that leads to it.

    Ids don't count, since the frontend renumbers some.
    """

    def source(value):
        if not (isinstance(value, list) and value and value[0] in prompt):
            return value
        kind, inputs = prompt[value[0]]["class_type"], prompt[value[0]]["inputs"]
        return (
            source(inputs.get("model") or inputs.get("vae") or inputs["upscale_model"])
            if kind in ADDED
            else (digest(value[0]), value[1])
        )

    @functools.cache
    def digest(key):
        inputs = {name: source(value) for name, value in prompt[key]["inputs"].items()}
        return hash(
            repr(
                (
                    prompt[key]["class_type"],
                    sorted(one for one in inputs.items() if one[1] is not None),
                )
            )
        )

    return sorted(digest(key) for key, node in prompt.items() if node["class_type"] not in ADDED)


def until(canvas, count):
    script = (
        "async n => Object.values((await app.graphToPrompt()).output).filter(one => "
        "/^Blocks/.test(one.class_type))"
    )
    for _ in range(100):
        if len(canvas.js(script)) == count:
            return
        canvas.page.wait_for_timeout(100)
    pytest.fail(f"the workflow never had {count} of our nodes")


@pytest.mark.slow(unless=["classic"])
def test_one_command_accelerates_one_undo_takes_it_back_and_another_command_removes_it(canvas):
    canvas.open(OFFICIAL["video_wan2_2_14B_t2v"])
    plain, tabs = canvas.prompt(), canvas.js("app.extensionManager.workflow.openWorkflows.length")
    dialog = command(canvas, "Accelerate this workflow")
    expect(dialog.get_by_role("listitem")).to_have_count(2)
    expect(dialog).to_contain_text("before KSampler (Advanced)")
    expect(dialog).not_to_contain_text(re.compile("KSamplerAdvanced|#"))
    dialog.get_by_role("button", name="Close").click()
    fast = canvas.prompt()
    assert added(fast) == sorted([*ADDED[:2], ADDED[0]])
    assert without_ours(fast) == without_ours(plain)
    assert canvas.js("app.extensionManager.workflow.openWorkflows.length") == tabs
    assert canvas.js("app.extensionManager.workflow.activeWorkflow.isModified")

    dialog = command(canvas, "Accelerate this workflow")
    expect(dialog.get_by_role("heading", level=3)).to_have_text(["Left alone"])
    dialog.get_by_role("button", name="Close").click()
    assert canvas.prompt() == fast
    canvas.page.keyboard.press("Control+z")
    until(canvas, 0)
    assert canvas.prompt() == plain
    canvas.js("app.extensionManager.command.execute('Comfy.Redo')")
    until(canvas, 3)
    assert canvas.prompt() == fast

    command(canvas, "Remove the acceleration").get_by_role("button", name="Close").click()
    assert canvas.prompt() == plain


def qualities(prompt):
    return {node["inputs"]["quality"] for node in prompt.values() if node["class_type"] == ADDED[0]}


@pytest.mark.long(
    unless=[
        "classic-video_wan2_2_14B_t2v",
        "classic-video_ltx2_3_t2v",
        "classic-image_qwen_image_edit_2509",
        "vue-video_ltx2_3_t2v",
    ]
)
@pytest.mark.slow(unless=["classic-video_wan2_2_14B_t2v", "classic-video_ltx2_3_t2v"])
@pytest.mark.parametrize(
    "name", ["video_wan2_2_14B_t2v", "video_ltx2_3_t2v", "image_qwen_image_edit_2509"]
)
def test_a_button_keeps_the_exact_picture(canvas, name):
    canvas.open(OFFICIAL[name])
    plain = canvas.prompt()
    command(canvas, "Accelerate this workflow").get_by_role("button", name=KEEP_EXACT).click()
    expect(canvas.page.locator("dialog")).to_contain_text("The picture stays as it is")
    assert (qualities(canvas.prompt()), without_ours(canvas.prompt())) == (
        {"exact"},
        without_ours(plain),
    )


@pytest.mark.slow(unless=[f"classic-{KEEP_EXACT}-left0", "classic-Undo-left1"])
@pytest.mark.parametrize(("button", "left"), [(KEEP_EXACT, {"fast", "exact"}), ("Undo", {"fast"})])
def test_the_dialogs_buttons_act_on_the_new_nodes_and_keep_an_edit_behind_it(canvas, button, left):
    canvas.open("compare")
    earlier = """() => {
        app.graph.getNodeById(2).title = "Accelerate (added)";
        app.graph.remove(app.graph.getNodeById(10));
    }"""
    canvas.js(earlier)
    canvas.edit(2, quality="fast")
    dialog = command(canvas, "Accelerate this workflow")
    canvas.edit(7, steps=9)
    dialog.get_by_role("button", name=button).click()
    expect(canvas.page.locator("dialog")).to_contain_text(re.compile("to exact|Removed"))
    assert (canvas.prompt()["7"]["inputs"]["steps"], qualities(canvas.prompt())) == (9, left)


@pytest.mark.slow(unless=["classic"])
def test_without_a_server_the_command_says_what_is_wrong_and_what_to_do(canvas):
    canvas.open("cache_and_gpus")
    canvas.page.route("**/blockstride/edit/*", lambda route: route.abort("connectionrefused"))
    try:
        dialog = command(canvas, "Accelerate this workflow")
    finally:
        canvas.page.unroute("**/blockstride/edit/*")
    expect(dialog).to_contain_text(re.compile("does not answer.*not changed.*Start ComfyUI again"))
    canvas.errors = [error for error in canvas.errors if "ERR_CONNECTION_REFUSED" not in error]


@pytest.mark.slow
def test_my_own_accelerate_behind_a_switch_decides_and_a_detailers_vae_is_served(canvas):
    nodes = json.loads((ROOT / "workflows" / "api" / "blockstride_demo.json").read_text())
    switch = {"switch": True, "on_true": ["2", 0], "on_false": ["1", 0]}
    nodes["20"] = {"class_type": "ComfySwitchNode", "inputs": switch}
    nodes["7"]["inputs"]["model"] = ["20", 0]
    shared = {
        name: nodes["7"]["inputs"][name] for name in ("model", "positive", "negative", "seed")
    }
    detailer = {"image": ["9", 0], "vae": ["8", 0], **shared}
    nodes["21"] = {"class_type": "RigDetailer", "inputs": detailer}
    nodes["10"]["inputs"]["images"] = ["21", 0]
    canvas.open(nodes)
    canvas.page.wait_for_timeout(1000)  # until the switch has taken its type
    expect(command(canvas, "Accelerate this workflow")).to_contain_text(
        "Accelerate is there already"
    )
    prompt = canvas.prompt()
    assert added(prompt) == sorted(ADDED[:2])
    assert prompt[prompt["21"]["inputs"]["vae"][0]]["class_type"] == "BlockstrideVAE"


def test_the_dialogs_undo_takes_it_back(classic):
    classic.open(OFFICIAL["image_z_image_turbo"])
    command(classic, "Accelerate this workflow").get_by_role("button", name="Undo").click()
    until(classic, 0)


@pytest.mark.parametrize(
    "node_type",
    [node_types.ACCELERATE, node_types.VAE, node_types.UPSCALE_MODEL],
    ids=lambda kind: kind.id,
)
def test_the_editor_keeps_enough_space_for_a_node_and_its_panel(classic, node_type):
    width, height = classic.js("id => [...LiteGraph.createNode(id).size]", node_type.id)
    assert width <= node_type.size[0]
    assert height <= node_type.size[1]


def test_an_added_parallel_vae_stands_beside_its_user_and_its_words_fit(canvas):
    canvas.open("blockstride_demo")
    canvas.enter(6, batch_size=1)
    canvas.enter(7, steps=1)
    command(canvas, "Accelerate this workflow").get_by_role("button", name="Close").click()
    vae, decode = (
        next(n for n in canvas.saved()["nodes"] if n["type"] == kind)
        for kind in (ADDED[1], "VAEDecode")
    )
    assert math.dist(vae["pos"], decode["pos"]) < 450
    canvas.run()
    expect(canvas.panel(vae["id"])).to_contain_text("Decoded as usual", timeout=60_000)
    expect(canvas.panel(vae["id"]).locator(".blockstride-notice")).to_have_count(0)
    assert vae["title"] == "Parallel VAE (added)"
    assert (
        canvas.panel(vae["id"])
        .locator(".blockstride-page")
        .evaluate("e => e.scrollHeight <= e.clientHeight")
    )


@pytest.mark.slow(unless=["True"])
@pytest.mark.parametrize("turbo", [False, True])
def test_an_accelerated_template_runs_in_both_positions_of_its_switch_and_decides_anew(
    classic, comfy, turbo
):
    """Wan 2.2's has 20 steps, or 4 with its turbo switch on.

    A miniature stands in for its files.
    """
    rules.accelerate(workflow := copy.deepcopy(OFFICIAL["video_wan2_2_14B_t2v"]))
    classic.open(workflow)
    nodes = {
        key: node
        for key, node in classic.prompt().items()
        if node["class_type"] not in ("CLIPLoader", "MarkdownNote")
    }
    small = {
        "unet_name": "wan.safetensors",
        "vae_name": "wan.safetensors",
        "lora_name": "wan_a.safetensors",
    }
    small |= {"width": 64, "height": 64, "length": 5}
    for key, node in nodes.items():
        node["inputs"] = {name: small.get(name, value) for name, value in node["inputs"].items()}
        node["inputs"] |= {"value": turbo} if node["class_type"] == "PrimitiveBoolean" else {}
        if node["class_type"] == "CLIPTextEncode":
            nodes[key] = {
                "class_type": "RigText",
                "inputs": {"seed": len(key), "tokens": 7, "width": 16},
            }
    reports = [one for one in comfy.server.run(nodes).reports().values() if "quality" in one]
    assert [report.get("steps") for report in reports] == ([None, None] if turbo else [10, 10])


@pytest.mark.slow(unless=["classic"])
def test_the_usual_words_find_accelerate(canvas):
    canvas.open("blockstride_demo")
    for word in ("speed", "faster", "gpu", "multi gpu", "teacache"):
        canvas.js("app.extensionManager.command.execute('Workspace.SearchBox.Toggle')")
        canvas.page.get_by_role("combobox").last.fill(word)
        options = canvas.page.get_by_role("option")
        expect(options.filter(has_text="Accelerate").first).to_be_visible()
        if word == "speed":
            expect(options.first).to_contain_text("Accelerate")
        canvas.page.keyboard.press("Escape")
        expect(canvas.page.get_by_role("option")).to_have_count(0)


@pytest.mark.parametrize("inside", [False, True])
def test_reroute_points_stay_and_the_accelerated_demo_gives_the_same_picture(
    classic, comfy, inside
):
    classic.open("compare")
    prepare = """inside => {
        const graph = app.graph, link = (id, slot) => graph.getLink(graph.getNodeById(id).inputs[slot].link);
        graph.remove(graph.getNodeById(2));
        const point = graph.createReroute([500, 20], link(17, 0));
        graph.getNodeById(1).connect(0, graph.getNodeById(7), 0, point.id);
        graph.createReroute([900, 20], link(19, 1));
        if (inside) graph.convertToSubgraph(new Set([...graph.nodes.slice(1), ...graph.reroutes.values()]));
    }"""
    points = (
        "[app.rootGraph, ...app.rootGraph.subgraphs.values()].flatMap(g => "
        "[...g.reroutes.values()].map(r => r.pos[0]))"
    )
    classic.js(prepare, inside)
    plain, before = classic.prompt(), classic.js(points)
    assert len(before) == 2
    command(classic, "Accelerate this workflow").get_by_role("button", name="Close").click()
    assert classic.js(points) == before
    assert added(classic.prompt()) == sorted(ADDED[:2])
    assert without_ours(classic.prompt()) == without_ours(plain)
    assert classic.refusals(classic.prompt()) == set()
    command(classic, "Remove the acceleration").get_by_role("button", name="Close").click()
    assert (classic.prompt(), classic.js(points)) == (plain, before)


def test_what_is_added_has_every_widget_of_its_node_in_order(comfy):
    for kind in (node_types.ACCELERATE, node_types.VAE, node_types.UPSCALE_MODEL):
        info = json.loads(comfy.server.get(f"/object_info/{kind.id}"))[kind.id]
        specs = info["input"].get("required", {}) | info["input"]["optional"]
        defaults = [
            (name, options["default"])
            for name, (_, options) in specs.items()
            if "default" in options
        ]
        assert (
            list((kind.widgets | ({"mode": "auto"} if kind is node_types.VAE else {})).items())
            == defaults
        )
        assert kind.inputs == {
            name: type for name, (type, options) in specs.items() if "default" not in options
        }
        assert info["display_name"].startswith(kind.title)
        assert list(kind.outputs) == info["output_name"]


def check(canvas, plain, fast):
    assert without_ours(fast) == without_ours(plain)
    for node in fast.values():  # directly before the sampler, so after any switch
        if re.fullmatch(SAMPLERS, node["class_type"] or "") and "model" in node["inputs"]:
            assert fast[node["inputs"]["model"][0]]["class_type"] == "BlockstrideAccelerate"
    errors, earlier = (
        Counter(one[1:] for one in canvas.refusals(prompt)) for prompt in (fast, plain)
    )
    assert errors <= earlier


@pytest.mark.long(
    unless=[
        "flux_schnell",
        "gsl_starter_1_2",
        "image_qwen_image",
        "image_z_image_turbo",
        "video_ltx2_3_t2v",
        "video_wan2_2_14B_s2v",
    ]
)
@pytest.mark.slow(unless=["flux_schnell", "image_qwen_image", "image_z_image_turbo"])
@pytest.mark.parametrize("name", OFFICIAL)
def test_an_official_template_becomes_the_same_prompt_with_our_nodes_before_every_sampler(
    classic, name
):
    workflow = copy.deepcopy(OFFICIAL[name])
    classic.open(workflow)
    plain, known, classic.errors = classic.prompt(), set(classic.errors), []
    rules.accelerate(workflow)
    classic.open(workflow)
    check(classic, plain, classic.prompt())
    rules.accelerate(exported := copy.deepcopy(plain))
    check(classic, plain, exported)
    classic.errors = [error for error in classic.errors if error not in known]
