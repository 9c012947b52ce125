import re

import pytest
from playwright.sync_api import expect

SLOW = {"timeout": 90_000}


@pytest.mark.long(unless=["vue"])
@pytest.mark.slow
def test_the_panel_shows_which_device_has_which_prompt_and_then_what_the_queue_gained(canvas):
    canvas.open("blockstride_demo")
    canvas.enter(2, devices="cpu,cpu", quality="exact")
    canvas.enter(7, steps=100, cfg=1, control_after_generate="randomize")
    panel = canvas.panel(2)
    try:
        canvas.js("app.queuePrompt(0, 20)")
        cards = panel.locator(".blockstride-card")
        expect(cards).to_have_count(2, **SLOW)
        ahead = re.compile(r"CPU.*prompt \d+ in the queue: KSampler")
        expect(cards.last).to_have_text(ahead, **SLOW)
        expect(cards.first).to_contain_text("the current prompt")
        expect(panel).to_contain_text("while the prompt before it ran", **SLOW)
    finally:
        canvas.server.get("/queue", {"clear": True})
    expect(cards).to_have_count(0, **SLOW)
