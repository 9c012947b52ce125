import json
import re
import uuid
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import pytest
import torch
from playwright.sync_api import expect

from blockstride.dev import ROOT
from blockstride.hosts.comfy.queue.reports import card_facts
from blockstride.hosts.comfy.ranks import pool
from blockstride.hosts.comfy.server import routes

SLOW = {"timeout": 180_000}
HOSTILE = "<img src=x onerror=window.hacked=1>"
# Every state that a panel passes through from a run's first report on, however quickly.
WATCH = """panel => {
    const seen = (window.states = []);
    const bars = kind => panel.querySelector(`.blockstride-blocks .blockstride-${kind}`)?.getAttribute('d').match(/M/g);
    const note = () => seen.push([bars('computed')?.length ?? 0, bars('skipped')?.length ?? 0]);
    new MutationObserver(() => (seen.length || panel.textContent.includes(', at step ')) && note())
        .observe(panel, { childList: true, subtree: true });
}"""
# The server's answers about reports arrive only at the moment when another workflow has been
# opened.
HOLD = """() => {
    const [api, held] = [app.api, (window.held = [])];
    api.fetchApi = async (route, options) => {
        const response = await Object.getPrototypeOf(api).fetchApi.call(api, route, options);
        if (!route.endsWith('/reports')) return response;
        const answer = await response.json();
        await new Promise(release => held.push(release));
        return { json: async () => answer };
    };
    app.registerExtension({ name: 'Late', afterConfigureGraph: () => held.splice(0).forEach(release => release()) });
}"""


def seed():
    return uuid.uuid4().int % 2**31


def last_report(canvas, node):
    (entry,) = json.loads(canvas.server.get("/history?max_items=1")).values()
    return entry["outputs"][node]["blockstride"][-1]


def finish(canvas):
    canvas.js(
        "window.done = false; app.api.addEventListener('execution_success', () => done = "
        "true, { once: true })"
    )
    canvas.run()
    canvas.page.wait_for_function("done", **SLOW)


def into_a_subgraph(canvas):
    """Move all nodes but the one that saves."""
    inner = "new Set(app.graph.nodes.filter(node => node.id != 10))"
    canvas.js(f"() => {{ window.made = app.graph.convertToSubgraph({inner}) }}")


@pytest.mark.long(unless=["classic"])
@pytest.mark.slow
def test_the_demo_fills_the_timeline_as_it_runs_and_the_ranks_show_their_work(canvas):
    canvas.open("cache_and_gpus")
    canvas.enter(3, devices="cpu,cpu", ulysses=2)
    canvas.enter(7, seed=seed())
    timeline, ranks, sizes = (
        canvas.panel(2),
        canvas.panel(3),
        "[2, 3].map(id => [...app.graph.getNodeById(id).size])",
    )
    expect(ranks.locator("legend")).to_have_text(["Ulysses 2"])
    timeline.evaluate(WATCH)
    before = canvas.js(sizes)
    finish(canvas)
    expect(canvas.panel(9)).to_contain_text("2 exact bands")
    report, states = last_report(canvas, "2"), canvas.js("states")
    assert len({steps for steps, _ in states}) > 3
    assert states == sorted(states)
    assert states[-1] == [30, len(report["skipped_steps"])]
    assert report["skips_by_step"] == [
        [[1, 11]] * (step in report["skipped_steps"]) for step in range(30)
    ]
    expect(timeline).to_contain_text(
        f"{report['skipped_blocks'] / report['blocks']:.0%} of the work saved"
    )
    expect(timeline.locator(".blockstride-threshold")).to_be_attached()
    timeline.locator(".blockstride-charts").hover(position={"x": 2, "y": 5})
    expect(timeline).to_contain_text("Step 1: computed")

    expect(ranks).to_contain_text("Ulysses 2 on cpu, cpu over shared memory")
    expect(ranks.locator(".blockstride-rank")).to_have_text(
        [re.compile(r"cpuidle[1-9]\d?% · \d\.\d GB")] * 2
    )
    assert canvas.js(sizes) == before
    assert [
        len(node["widgets_values"]) for node in canvas.saved()["nodes"] if node["id"] in (2, 3)
    ] == [18, 11]


@pytest.mark.slow
def test_a_cache_that_saves_little_says_what_to_change_and_only_in_its_own_tab(classic):
    classic.open("cache_and_gpus")
    classic.enter(6, batch_size=1)
    classic.enter(2, max_skips=2)
    classic.enter(7, seed=seed())
    classic.js(
        "window.heard = []; app.api.addEventListener('blockstride', ({ detail }) => "
        "heard.push(detail.entry))"
    )
    finish(classic)
    expect(classic.panel(2)).to_contain_text(
        re.compile("Little was saved, since .* by .*max_skips")
    )
    assert {"advice" in entry for entry in classic.js("heard") if "steps_done" in entry} == {False}
    ran = classic.saved()
    classic.open("cache_and_gpus")
    classic.enter(7, seed=seed())
    classic.page.wait_for_timeout(800)
    expect(classic.panel(2)).to_contain_text("Run the workflow")
    classic.open(ran)
    expect(classic.panel(2)).to_contain_text("Little was saved")


def test_a_late_answer_about_one_workflow_does_not_show_in_the_next(classic):
    classic.open("cache_and_gpus")
    classic.enter(6, batch_size=1)
    classic.enter(7, seed=seed(), steps=4)
    finish(classic)
    expect(classic.panel(2)).to_contain_text("of the work saved")
    classic.js(HOLD)
    classic.enter(2, max_skips=2)
    classic.page.wait_for_function("held.length")
    classic.open("cache_and_gpus")
    classic.js("delete app.api.fetchApi")
    assert "Run the workflow" in classic.panel(2).inner_text()


@pytest.mark.slow(unless=["classic"])
def test_a_cache_inside_a_subgraph_has_its_timeline_when_that_is_opened(canvas):
    canvas.open("cache_and_gpus")
    canvas.enter(6, batch_size=1)
    canvas.enter(7, seed=seed(), steps=12)
    into_a_subgraph(canvas)
    finish(canvas)
    canvas.js("app.canvas.openSubgraph(made.subgraph, made.node)")
    cache, config = canvas.js(
        "['Cache', 'Config'].map(end => made.subgraph.nodes.find(n => n.type.endsWith(end)).id)"
    )
    expect(canvas.panel(cache)).to_contain_text("of the work saved")
    expect(canvas.panel(config)).to_contain_text("Found no GPU")


@pytest.mark.slow(unless=["classic-True", "vue-False"])
@pytest.mark.parametrize("typed", [True, False])
def test_wrong_degrees_show_before_anything_is_queued(canvas, typed):
    canvas.open("cache_and_gpus")
    expect(canvas.panel(3)).to_contain_text("This machine has no GPU")
    canvas.enter(3, devices="cpu,cpu", ulysses=2, cfg=2)
    if not typed:
        canvas.open(canvas.saved())
    expect(canvas.panel(3).get_by_role("alert")).to_contain_text(
        "needs 4 ranks, but devices lists 2"
    )
    canvas.enter(3, devices="CPU cpu cpu cpu")
    expect(canvas.panel(3).locator("legend")).to_have_text(["CFG 2", "Ulysses 2", "Ulysses 2"])


def test_a_panel_lives_on_after_an_undo(canvas):
    canvas.open("cache_and_gpus")
    for devices in ("cpu,cpu", "nonsense"):
        canvas.edit(3, devices=devices)
    expect(canvas.panel(3).get_by_role("alert")).to_be_visible()
    canvas.js("app.extensionManager.command.execute('Comfy.Undo')")
    expect(canvas.page.get_by_text("The planner will choose among cpu, cpu")).to_be_visible()


@pytest.mark.long(unless=["vue"])
@pytest.mark.slow
def test_compare_wipes_between_the_results_and_shows_their_difference(canvas):
    canvas.open("compare")
    canvas.enter(6, batch_size=2)
    for sampler, chosen in zip((7, 17), [seed()] * 2, strict=True):
        canvas.enter(sampler, seed=chosen, steps=12)
    finish(canvas)
    panel, report = canvas.panel(10), last_report(canvas, "10")
    expect(panel).to_contain_text(f"PSNR {report['psnr']:.1f} dB, SSIM {report['ssim']:.4f}")
    expect(canvas.panel(2)).to_contain_text("model calls, so sampling took")
    assert 15 < report["psnr"] < 70
    expect(panel.get_by_alt_text("plain")).to_have_js_property("naturalWidth", 128)
    wipe = panel.get_by_label("Wipe")
    wipe.click(position={"x": 20, "y": 60})
    assert float(wipe.input_value()) < 20
    expect(panel.get_by_alt_text("plain")).to_have_css(
        "clip-path", re.compile(rf" {100 - float(wipe.input_value()):g}%")
    )
    expect(panel.get_by_alt_text("difference")).to_be_hidden()
    panel.get_by_role("button", name="Difference").click()
    expect(panel.get_by_alt_text("difference")).to_be_visible()
    panel.get_by_label("Frame").fill("1")
    expect(panel).to_contain_text(f"Frame 2 of 2: {report['psnr_by_frame'][1]:.1f} dB")
    ran = canvas.saved()
    canvas.edit(7, steps=11)
    expect(panel).to_contain_text(re.compile("The workflow has changed since.*Frame 2 of 2"))
    expect(panel.get_by_alt_text("difference")).to_be_visible()
    canvas.open("blockstride_demo")
    canvas.open(ran)
    expect(canvas.panel(10)).to_contain_text(f"PSNR {report['psnr']:.1f} dB")


def fits(panel):
    return panel.locator(".blockstride-page").evaluate("e => e.scrollHeight <= e.clientHeight")


def small_demo(canvas, **more):
    canvas.open("blockstride_demo")
    canvas.enter(6, batch_size=1)
    canvas.enter(7, seed=seed(), steps=14, **more)


@pytest.mark.slow
def test_accelerate_shows_its_choice_and_its_gain_and_keeps_them_only_while_they_are_true(canvas):
    small_demo(canvas, cfg=1)
    finish(canvas)
    report, first = last_report(canvas, "2"), canvas.saved()
    skipped = f"Skipped {len(report['skipped_steps'])} of 14"
    expect(canvas.panel(2)).to_contain_text(re.compile(f"{skipped} .* in place of about"))
    expect(canvas.panel(2)).to_contain_text(f"{report['reason']} {report['next_step']}")
    assert fits(canvas.panel(2))
    canvas.enter(10, filename_prefix=uuid.uuid4().hex)
    canvas.js("app.graph.getNodeById(9).title = 'So that only the title and the last node differ'")
    finish(canvas)  # ComfyUI has cached the sampler
    canvas.reload()
    expect(canvas.panel(2)).to_contain_text(skipped)
    expect(canvas.panel(2)).not_to_contain_text("From ")

    canvas.edit(7, seed=seed())
    expect(canvas.panel(2)).to_contain_text("From the last run, which had another seed.")
    canvas.edit(7, steps=4)
    expect(canvas.panel(2)).to_contain_text("The workflow has changed since")
    finish(canvas)
    expect(canvas.panel(2)).to_contain_text(re.compile("4 steps are too few.*Only a second GPU"))
    canvas.open(first)  # as from the first run's PNG
    expect(canvas.panel(2)).to_contain_text(skipped)
    canvas.js("app.graph.getNodeById(2).mode = 4")
    canvas.edit(2)
    expect(canvas.panel(2)).to_have_class(re.compile("blockstride-stale"))


@pytest.mark.slow(unless=["vue"])
def test_accelerate_shows_outside_a_subgraph_in_one_message_for_the_latest_prompt(canvas):
    small_demo(canvas)
    into_a_subgraph(canvas)
    finish(canvas)
    message = canvas.messages().get_by_text(re.compile("model calls.*sampling took.*GPU"))
    expect(message).to_contain_text(re.compile("Skipped . of 14"))
    assert message.evaluate("e => e.scrollHeight <= e.clientHeight + 1")

    canvas.js("made.subgraph.nodes.find(n => n.type == 'KSampler').widgets[2].value = 2")
    finish(canvas)
    expect(canvas.messages()).to_have_text([re.compile("2 steps are too few")], timeout=5_000)


@pytest.mark.slow
def test_another_node_in_a_subgraph_has_a_message_only_for_a_notice(classic):
    nodes = json.loads((ROOT / "workflows" / "api" / "blockstride_demo.json").read_text())
    backend = {"backend": "no such kernel", "model": ["1", 0]}
    nodes["11"] = {"class_type": "BlockstrideAttentionBackend", "inputs": backend}
    nodes["12"] = {"class_type": "BlockstrideVAE", "inputs": {"vae": nodes["9"]["inputs"]["vae"]}}
    del nodes["2"]
    nodes["6"]["inputs"]["batch_size"] = 1
    nodes["7"]["inputs"] |= {"steps": 1, "seed": seed(), "model": ["11", 0]}
    nodes["9"]["inputs"]["vae"] = ["12", 0]
    classic.open(nodes)
    into_a_subgraph(classic)
    finish(classic)
    expect(classic.messages()).to_have_text([re.compile("Attention Backend.*no such kernel")])
    classic.js("app.canvas.openSubgraph(made.subgraph, made.node)")
    expect(classic.panel(12)).to_contain_text("Decoded as usual")
    assert fits(classic.panel(11))


def test_every_node_that_reports_has_a_panel(classic):
    without_panel = """() => Object.keys(LiteGraph.registered_node_types)
        .filter(kind => kind.startsWith('Blockstride'))
        .filter(kind => !LiteGraph.createNode(kind).widgets?.some(w => w.name == 'blockstride'))"""
    silent = ["DemoPrompt", "LoadCachePlan", "LoadPipeline", "WarmUpSteps"]
    assert sorted(classic.js(without_panel)) == [f"Blockstride{name}" for name in silent]


@pytest.mark.slow(unless=["classic"])
def test_two_samplers_show_their_total_and_each_its_own_run_while_it_is_in_the_workflow(canvas):
    nodes = json.loads((ROOT / "workflows" / "api" / "blockstride_demo.json").read_text())
    nodes["6"]["inputs"]["batch_size"] = 1
    nodes["7"]["inputs"] |= {"steps": 2, "seed": seed()}
    second = nodes["7"]["inputs"] | {"steps": 12, "latent_image": ["7", 0]}
    nodes["8000"] = {"class_type": "KSampler", "inputs": second, "_meta": {"title": "Refine"}}
    nodes["9"]["inputs"]["samples"] = ["8000", 0]
    canvas.open(nodes)
    panel = canvas.panel(2)
    for steps in (12, 13):  # the second time, ComfyUI has cached the first sampler
        canvas.edit(8000, steps=steps, control_after_generate="fixed")
        canvas.edit(7, control_after_generate="fixed")
        finish(canvas)
        canvas.page.wait_for_timeout(800)
        expect(panel.get_by_role("button")).to_have_text(["KSampler", "Refine"])
        panel.get_by_role("button", name="Refine").dispatch_event("click")
        expect(panel).to_contain_text(re.compile(f"In all, sampling took.*of {steps} model calls"))
        panel.get_by_role("button", name="KSampler").dispatch_event("click")
        expect(panel).to_contain_text("2 steps are too few")
    canvas.edit(7, cfg=1.5)
    expect(panel).to_contain_text(re.compile("The workflow has changed since.*2 steps are too few"))

    canvas.js("app.graph.getNodeById(8000).mode = 4")
    canvas.edit(7, cfg=2)
    finish(canvas)
    expect(panel.get_by_role("button")).to_have_count(0)
    expect(panel).to_contain_text("2 steps are too few")
    expect(panel).not_to_contain_text(re.compile("In all|changed since"))


@pytest.mark.slow(unless=["vue"])
def test_after_a_cancel_the_last_finished_result_stands_and_says_so(canvas):
    small_demo(canvas)
    finish(canvas)
    canvas.edit(7, steps=5000, sampler_name="lcm")
    canvas.run()
    expect(canvas.panel(2)).to_contain_text("At step")
    canvas.server.get("/interrupt", {})
    expect(canvas.panel(2)).to_contain_text(re.compile("did not finish.*of 14 model calls"))


@pytest.mark.long(unless=["classic"])
@pytest.mark.slow
def test_tune_caches_words_and_curve_are_of_one_run(canvas):
    canvas.open("tune_cache")
    canvas.js("for (const id of [10, 9, 7]) app.graph.remove(app.graph.getNodeById(id))")
    canvas.enter(6, batch_size=1)
    runs = []
    for steps in (5, 6):
        canvas.edit(11, steps=steps, speedup=1.5, seeds=1, cfg=1, first_seed=seed())
        finish(canvas)
        (entry,) = json.loads(canvas.server.get("/history?max_items=1")).values()
        runs.append((canvas.saved(), entry["outputs"]["11"]))
    first_workflow, first_output = runs[0]
    values = next(node for node in first_workflow["nodes"] if node["id"] == 11)["widgets_values"]
    canvas.edit(11, steps=5, first_seed=values[9])
    expect(canvas.panel(11)).to_contain_text(first_output["blockstride"][0]["summary"])
    shown = "name => app.nodeOutputs['11'].images[0].filename === name"
    canvas.page.wait_for_function(shown, arg=first_output["images"][0]["filename"])


@pytest.mark.slow(unless=["classic"])
def test_a_node_keeps_its_width_under_the_properties_panel(canvas):
    small_demo(canvas)
    panel = canvas.panel(2)
    expect(panel).to_be_visible()
    is_laid_out = "panel => panel.offsetWidth <= app.graph.getNodeById(2).size[0]"
    canvas.page.wait_for_function(is_laid_out, arg=panel.element_handle())
    measure = "panel => [panel.offsetWidth, app.graph.getNodeById(2).size[0]]"
    before = panel.evaluate(measure)
    canvas.js("app.canvas.selectNode(app.graph.getNodeById(2))")
    toggle = canvas.page.get_by_role("button", name="Toggle properties panel")
    toggle.click()
    try:
        expect(canvas.page.get_by_test_id("properties-panel")).to_contain_text("quality")
        canvas.page.wait_for_timeout(500)
        assert panel.evaluate(measure) == before
    finally:
        toggle.last.click()


def test_nodes_2_keeps_a_typed_threshold_to_three_decimals(classic):
    classic.set("Comfy.VueNodes.Enabled", True)
    classic.open("cache_and_gpus")
    field = classic.page.locator('.lg-node[data-node-id="2"]').get_by_role("spinbutton").first
    field.fill("0.085")
    field.press("Enter")
    expect(field).to_have_value("0.085")
    assert classic.prompt()["2"]["inputs"]["threshold"] == 0.085


@pytest.mark.long(unless=["vue"])
@pytest.mark.slow
def test_after_a_cancel_the_ranks_are_idle_and_after_another_degree_no_figures_stand(canvas):
    canvas.open("cache_and_gpus")
    canvas.enter(3, devices="cpu,cpu", ulysses=2)
    canvas.enter(7, seed=seed(), steps=500)
    canvas.run()
    expect(canvas.panel(3)).to_contain_text("computing", **SLOW)
    canvas.server.get("/interrupt", {})
    expect(canvas.panel(3).locator(".blockstride-state")).to_have_text(["idle"] * 2, timeout=20_000)
    canvas.enter(7, steps=1)
    finish(canvas)
    expect(canvas.panel(3)).to_contain_text("computing")
    canvas.enter(3, ulysses=1, ring=2)
    expect(canvas.panel(3).locator("legend")).to_have_text(["Ring 2"])
    expect(canvas.panel(3)).not_to_contain_text("computing")


@pytest.fixture
def real_cards(monkeypatch):
    """What our own code says of two cards, as torch describes those."""
    names = {"cuda:0": "NVIDIA GeForce RTX 4090", "cuda:1": "NVIDIA RTX PRO 6000 Blackwell <Max-Q>"}

    def properties(device):
        return SimpleNamespace(name=names[str(device)], total_memory=24 << 30)

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(pool, "gpus", lambda: list(names))
    monkeypatch.setattr(pool, "remote_devices", lambda: ["box/cuda:0"])
    return names


@pytest.mark.slow(unless=["classic"])
def test_parallel_configs_panel_names_real_cards_and_other_machines_ranks(canvas, real_cards):
    def answer(route):
        query = dict(parse_qsl(urlsplit(route.request.url).query))
        ranks = [{"device": "cuda:0", "state": "idle"}, {"device": "box/cuda:0", "state": "failed"}]
        route.fulfill(json=routes.describe_layout(query) | {"ranks": ranks})

    canvas.page.route("**/blockstride/layout*", answer)
    try:
        canvas.open("cache_and_gpus")
        canvas.enter(3, devices="0, box/0", cfg=2)
        panel = canvas.panel(3)
        expect(panel).to_contain_text(f"cuda:1 ({real_cards['cuda:1']}, 24.0 GB), box/cuda:0")
        expect(panel.locator(".blockstride-rank")).to_have_text(["cuda:0idle", "box/cuda:0failed"])
        assert panel.locator(".blockstride-page").evaluate("e => e.scrollWidth <= e.clientWidth")
    finally:
        canvas.page.unroute("**/blockstride/layout*")


@pytest.mark.slow(unless=["vue"])
def test_so_does_the_panel_of_the_queue(canvas, real_cards):
    idle = [{"device": device, "state": "idle", **card_facts(device)} for device in real_cards]
    working = {"state": "working", "prompt_id": "a", "position": 2, "node": "KSampler"}
    answer = {"cards": [idle[0], idle[1] | working], "held_bytes": 0}
    status = (
        "count => app.api.dispatchCustomEvent('status', { exec_info: { queue_remaining: count } })"
    )
    canvas.page.route("**/blockstride/queue*", lambda route: route.fulfill(json=answer))
    try:
        canvas.open("blockstride_demo")
        panel = canvas.panel(2)
        canvas.js(status, 3)
        expect(panel.locator(".blockstride-card")).to_have_text(
            [
                f"GPU 0 ({real_cards['cuda:0']})idle",
                f"GPU 1 ({real_cards['cuda:1']})prompt 2 in the queue: KSampler",
            ]
        )
        assert panel.locator(".blockstride-page").evaluate("e => e.scrollWidth <= e.clientWidth")
    finally:
        canvas.js(status, 0)
        canvas.page.unroute("**/blockstride/queue*")


@pytest.mark.slow(unless=["classic"])
def test_markup_in_a_name_shows_as_text(canvas):
    nodes = json.loads((ROOT / "workflows" / "api" / "cache_and_gpus.json").read_text())
    nodes["7"]["inputs"] |= {"steps": 3, "seed": seed(), "model": ["11", 0]}
    nodes["11"] = {
        "class_type": "BlockstrideAttentionBackend",
        "inputs": {"backend": HOSTILE, "model": ["12", 0]},
    }
    nodes["12"] = {"class_type": "BlockstrideAutoCache", "inputs": {"model": ["3", 0]}}
    plan = {"format": "blockstride-plan", "version": 1, "model": HOSTILE, "sampler": "euler"}
    nodes["12"]["inputs"]["plan"] = json.dumps(plan | {"sigmas": [1, 0.5, 0], "computed": [0, 1]})
    canvas.open(nodes)
    finish(canvas)
    expect(canvas.panel(12)).to_contain_text(HOSTILE)
    expect(canvas.panel(11)).to_contain_text(re.compile("Not used.*<img src=x"))
    canvas.enter(3, devices="<img/onerror=alert(1)>")
    expect(canvas.panel(3).get_by_role("alert")).to_contain_text("<img/onerror=alert(1)>")
    canvas.js("title => app.graph.getNodeById(7).title = title", HOSTILE)
    canvas.js("app.extensionManager.command.execute('Blockstride.Accelerate')")
    expect(canvas.page.locator("dialog")).to_contain_text(f"before {HOSTILE}")
    assert canvas.js("[window.hacked, document.querySelector('img[src=x]')]") == [None, None]
