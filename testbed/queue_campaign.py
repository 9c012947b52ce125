"""Runs seeded queues on two CPU devices, with faults planted in the worker and users who meddle.

It fails unless every prompt that stays in the queue saves the plain queue's picture, in order.
"""

import itertools
import json
import random
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from ..demo.server import Server, Workflow
from ..dev import ROOT
from . import queues

_PHASES = "step", "decode", "load"
_KINDS = "raise", "memory", "kill", "hang", "stop"
_MEDDLING = "delete", "front", "unload", "cancel", "nothing"
_PROMPTS_IN_A_QUEUE = 8
_FREEZE_SECONDS = 4


class WrongQueue(AssertionError):
    """A queue did not give what the plain one does."""


def _workflow(seed: int, devices: str | None) -> Workflow:
    rng = random.Random(seed)
    finish = queues.detail if seed % 4 == 0 else queues.unchanged
    steps = rng.choice([4, 8])
    batch = rng.choice([1, 2])
    return queues.picture_prompt(seed, devices, steps=steps, batch=batch, on_picture=finish).nodes


class _QueueCampaign:
    """One server's share of the campaign. Two lost workers end its working ahead for a while."""

    def __init__(self, server: Server, orders: Path, rng: random.Random) -> None:
        self._server = server
        self._orders = orders
        self._rng = rng
        self._plain: dict[int, bytes] = {}
        self.ran_ahead = 0
        self.pictures = 0

    def run_queue(self, meddling: str) -> None:
        seeds = self._rng.sample(range(3 * _PROMPTS_IN_A_QUEUE), _PROMPTS_IN_A_QUEUE)
        seed_of = {self._server.submit(_workflow(seed, "cpu,cpu")): seed for seed in seeds[1:]}
        time.sleep(self._rng.uniform(0, 1))
        victim = self._rng.choice(list(seed_of))
        if meddling == "delete":
            self._server.get("/queue", {"delete": [victim]})
        elif meddling == "cancel":
            self._server.get("/interrupt", {"prompt_id": victim})
        elif meddling == "unload":
            self._server.get("/free", {"unload_models": True})
        elif meddling == "front":
            request = {"prompt": _workflow(seeds[0], "cpu,cpu"), "front": True}
            seed_of[json.loads(self._server.get("/prompt", request))["prompt_id"]] = seeds[0]

        queues.wait_until(lambda: not any(json.loads(self._server.get("/queue")).values()), 120)
        history = json.loads(self._server.get("/history"))
        self._server.get("/history", {"clear": True})
        if meddling in ("delete", "cancel") and not _has_succeeded(history.get(victim)):
            del seed_of[victim]
        self._check(history, seed_of)

    def _check(self, history: dict[str, Any], seed_of: dict[str, int]) -> None:
        files = []
        for prompt_id in sorted(seed_of, key=lambda name: list(history).index(name)):
            if not _has_succeeded(history[prompt_id]):
                raise WrongQueue(f"A prompt ended with {history[prompt_id]['status']}.")
            finished = queues.Finished(self._server, history[prompt_id])
            if finished.pixels() != self._plain_pixels(seed_of[prompt_id]):
                raise WrongQueue(f"A picture differs: {finished.queue_report}")
            files += finished.files
            self.ran_ahead += finished.ran_ahead
            self.pictures += 1
        self._server.get("/history", {"clear": True})
        if files != sorted(files):
            raise WrongQueue(f"The files are out of order: {files}")
        if queues.queue_state(self._server)["held_bytes"]:
            raise WrongQueue("Results were left behind.")

    def _plain_pixels(self, seed: int) -> bytes:
        if seed not in self._plain:
            (finished,) = queues.run_queue(self._server, [_workflow(seed, None)])
            self._plain[seed] = finished.pixels()
        return self._plain[seed]

    def run_until_struck(self, phase: str, kind: str, meddling: Iterator[str]) -> None:
        """Run queues until the worker has met this fault."""
        (self._orders / phase).write_text(kind)
        for _ in range(20):
            self.run_queue(next(meddling))
            with suppress(FileNotFoundError):
                (self._orders / "struck").unlink()
                return
        raise WrongQueue(f"No worker reached the phase {phase}.")


def _has_succeeded(entry: dict[str, Any] | None) -> bool:
    return bool(entry and entry["status"]["completed"])


def run(folder: Path, faults: int, seed: int) -> dict[str, float]:
    """Run queues until so many faults have struck, and return the campaign's figures."""
    rng = random.Random(seed)
    planned = list(itertools.islice(zip(itertools.cycle(_PHASES), itertools.cycle(_KINDS)), faults))
    meddling = itertools.cycle(_MEDDLING)
    figures = {"queue pictures": 0.0, "of which ran ahead": 0.0, "queue faults": float(faults)}
    while planned:
        base = folder / f"queue {len(planned)}"
        (base / "orders").mkdir(parents=True)
        env = {
            "PYTHONPATH": str(ROOT / "testbed" / "faults"),
            "RIG_FAULTS": str(base / "orders"),
            "BLOCKSTRIDE_FREEZE_SECONDS": str(_FREEZE_SECONDS),
            "OMP_NUM_THREADS": "1",
        }
        packs = {"blockstride": ROOT, "testbed": ROOT / "testbed" / "pack"}
        with Server(base, ["--cpu", "--use-pytorch-cross-attention"], packs, env) as server:
            campaign = _QueueCampaign(server, base / "orders", rng)
            lost_workers = 0
            while planned and lost_workers < 2:
                phase, kind = planned.pop(0)
                campaign.run_until_struck(phase, kind, meddling)
                if kind not in ("raise", "memory"):
                    lost_workers += 1
            workers = psutil.Process(server.process.pid).children(recursive=True)
            if sum(worker.status() != psutil.STATUS_ZOMBIE for worker in workers) > 1:
                raise WrongQueue("There are more workers than devices.")
        figures["queue pictures"] += campaign.pictures
        figures["of which ran ahead"] += campaign.ran_ahead
    return figures
