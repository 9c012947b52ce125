"""A ComfyUI of its own, since what a queue has learnt about a node lasts as long as the process."""

import itertools
import json
from contextlib import contextmanager

import psutil
import pytest

from blockstride.demo.server import Server
from blockstride.dev import ROOT
from blockstride.testbed import queues
from blockstride.testbed.queues import picture_prompt, queue_state, wait_until

PACKS = {
    "blockstride": ROOT,
    "testbed": ROOT / "testbed" / "pack",
    "habits": ROOT / "tests" / "queue_pack",
}
FLAGS = ["--cpu", "--use-pytorch-cross-attention", "--preview-method", "latent2rgb"]
SEEDS = itertools.count(1)


class Queue:
    def __init__(self, server, folder):
        self.server = server
        self.gate = folder / "gate"
        self.needs_trial = False
        """Whether another pack's node may have had the model since the last warm-up."""

    def prompts(self, count, pause=0.0, **options):
        """`pause` holds ComfyUI's own process after each picture, as saving a large one would."""
        graphs = [picture_prompt(next(SEEDS), **options) for _ in range(count)]
        for graph in graphs:
            picture = graph.nodes["SaveImage"]["inputs"]["images"]
            graph.add("Gate", image=picture, path=str(self.gate), seconds=pause)
        return [graph.nodes for graph in graphs]

    def run(self, workflows):
        return queues.run_queue(self.server, workflows)

    def plain(self, workflows):
        """Run the same prompts without working ahead, and return their pixels."""
        copies = json.loads(json.dumps(workflows))
        for workflow in copies:
            workflow[queues.ACCELERATE]["inputs"]["work_ahead"] = False
        finished = self.run(copies)
        assert not any(prompt.queue_report for prompt in finished)
        return [prompt.pixels() for prompt in finished]

    @contextmanager
    def held(self, workflows, clients=(None,)):
        """Queue the prompts, and keep ComfyUI at the end of the first. Yields their ids."""
        if self.needs_trial:  # a trial could not end while its prompt is held
            self.warm_up(again=True)
        self.gate.touch()
        try:
            pairs = zip(workflows, itertools.cycle(clients))
            yield [self.server.submit(workflow, client) for workflow, client in pairs]
        finally:
            self.gate.unlink()

    def finish(self, prompt_ids):
        return [queues.finished(self.server, prompt_id, 60) for prompt_id in prompt_ids]

    def wait_for_turn(self, prompt_id):
        """Wait until ComfyUI has taken this prompt from its queue."""
        wait_until(lambda: prompt_id in [item[1] for item in self.running()])

    def running(self):
        return json.loads(self.server.get("/queue"))["queue_running"]

    def workers(self, client=""):
        return queue_state(self.server, client)["cards"][1:]

    def states(self):
        return [worker["state"] for worker in self.workers()]

    def held_bytes(self):
        return queue_state(self.server)["held_bytes"]

    def wait_for_results(self):
        wait_until(lambda: self.held_bytes() and set(self.states()) == {"idle"})

    def processes(self):
        children = psutil.Process(self.server.process.pid).children(recursive=True)
        return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]

    def warm_up(self, again=False):
        """See that a worker runs, and has passed any trial that the usual prompt needs."""
        if again or self.states() != ["idle"] or not self.processes():
            self.needs_trial = False
            for workflow in self.prompts(100, pause=0.2):
                self.server.submit(workflow)
            wait_until(self.held_bytes)
            self.server.get("/queue", {"clear": True})
            wait_until(lambda: not self.running())
            wait_until(lambda: self.states() == ["idle"])


@pytest.fixture(scope="package")
def start_queue(tmp_path_factory):
    @contextmanager
    def start(*flags, env=None):
        base = tmp_path_factory.mktemp("queue")
        env = {"PYTHONPATH": str(ROOT / "tests" / "quick_start"), **(env or {})}
        with Server(base, [*FLAGS, *flags], PACKS, env) as server:
            yield Queue(server, base)

    return start


@pytest.fixture(scope="package")
def shared_queue(start_queue):
    with start_queue() as queue:
        yield queue


@pytest.fixture
def queue(shared_queue, request):
    shared_queue.warm_up()
    yield shared_queue
    shared_queue.needs_trial |= request.path.stem == "test_other_packs"
    shared_queue.server.get("/queue", {"clear": True})
    log = shared_queue.server.log.read_text("utf-8", "replace")
    assert "Cache provider" not in log and "stopped working ahead" not in log, log[-3000:]
