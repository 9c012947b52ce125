import json
import re

import pytest
from playwright.sync_api import expect

from blockstride.testbed.queues import wait_until

SLOW = {"timeout": 90_000}


def workflow_that_ran_ahead(server):
    for entry in json.loads(server.get("/history")).values():
        reports = entry["outputs"].get("2", {}).get("blockstride", [])
        if any(report.get("queue", {}).get("ran_ahead") for report in reports):
            return entry["prompt"][3]["extra_pnginfo"]["workflow"]
    return None


@pytest.mark.long
def test_the_panel_shows_which_device_has_which_prompt_and_then_what_the_queue_gained(canvas):
    canvas.open("blockstride_demo")
    canvas.enter(2, devices="cpu,cpu", quality="exact")
    canvas.enter(7, steps=40, cfg=1, control_after_generate="randomize")
    cards = canvas.panel(2).locator(".blockstride-card")
    try:
        canvas.js("app.queuePrompt(0, 40)")
        expect(cards).to_have_count(2, **SLOW)
        ahead = re.compile(r"CPU.*prompt \d+ in the queue: KSampler")
        expect(cards.last).to_have_text(ahead, **SLOW)
        expect(cards.first).to_contain_text("the current prompt")
        workflow = wait_until(lambda: workflow_that_ran_ahead(canvas.server), 300, pause=1)
    finally:
        canvas.server.get("/queue", {"clear": True})
    expect(cards).to_have_count(0, **SLOW)

    canvas.open(workflow)
    expect(canvas.panel(2)).to_contain_text("while the prompt before it ran")
