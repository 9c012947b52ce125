"""Which reports the panels get, from a real server's history."""

import json
import uuid

import pytest

from blockstride.dev import ROOT
from blockstride.testbed import queues


@pytest.fixture
def session(comfy):
    """The demo with a second sampler, as one browser tab would queue it."""

    class Session:
        def __init__(self):
            self.canvas = json.loads((ROOT / "workflows/blockstride_demo.json").read_text())
            self.canvas["id"] = str(uuid.uuid4())
            self.nodes = json.loads((ROOT / "workflows/api/blockstride_demo.json").read_text())
            self.nodes["6"]["inputs"]["batch_size"] = 1
            first = self.nodes["7"]["inputs"]
            first |= {"steps": 2, "seed": uuid.uuid4().int % 2**31}
            second = first | {"steps": 3, "latent_image": ["7", 0]}
            self.nodes["8000"] = {"class_type": "KSampler", "inputs": second}
            self.nodes["9"]["inputs"]["samples"] = ["8000", 0]
            self.canvas["nodes"][0]["widgets_values"].append(self.canvas["id"])

        def submit(self):
            extra = {"extra_pnginfo": {"workflow": self.canvas}}
            answer = comfy.server.get("/prompt", {"prompt": self.nodes, "extra_data": extra})
            return json.loads(answer)["prompt_id"]

        def run(self):
            comfy.server.wait(self.submit())
            return self.shown()

        def answer(self):
            return json.loads(comfy.server.get("/blockstride/reports", self.canvas))

        def shown(self):
            entries = self.answer()["outputs"]["2"]["blockstride"]
            return [(entry["for_node"], entry["reason"][0]) for entry in entries]

    return Session()


def test_a_sampler_that_comfyui_has_cached_keeps_its_report(session):
    assert session.run() == [("7", "2"), ("8000", "3")]
    session.nodes["8000"]["inputs"]["steps"] = 4
    assert session.run() == [("7", "2"), ("8000", "4")]
    session.nodes["10"]["inputs"]["filename_prefix"] = "both cached"
    assert session.run() == [("7", "2"), ("8000", "4")]


def test_a_sampler_that_was_removed_has_none(session):
    session.run()
    del session.nodes["8000"]
    session.nodes["9"]["inputs"]["samples"] = ["7", 0]
    assert session.run() == [("7", "2")]


def test_after_a_cancel_the_last_finished_run_stands_and_is_marked(comfy, session):
    finished = session.run()
    assert not session.answer()["unfinished"]
    session.nodes["8000"]["inputs"] |= {"steps": 5000, "sampler_name": "lcm"}
    prompt_id = session.submit()
    queues.wait_until(lambda: json.loads(comfy.server.get("/queue"))["queue_running"])
    while not json.loads(comfy.server.get(f"/history/{prompt_id}")):
        comfy.server.get("/interrupt", {"prompt_id": prompt_id})
    assert session.shown() == finished and session.answer()["unfinished"]
