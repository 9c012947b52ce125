"""What the executor's thread and the workers' threads share: the queue's front, and the jobs."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import psutil

from ....core.policy.queue import WINDOW, room_for_results
from .durations import Durations
from .findings import Findings
from .host_cache import HostCache
from .jobs import Job
from .prompts import QueuedPrompt, QueueReader
from .rules import Cached, Obstacle, Plan, plan_ahead


@dataclass
class Turn:
    """The prompt that ComfyUI is running, or ran last."""

    prompt: QueuedPrompt
    cache: HostCache
    start: float = field(default_factory=time.monotonic)
    has_ended: bool = False
    has_sampled: bool = False
    """Whether an accelerated sampler has run in ComfyUI's own process."""
    waited_seconds: float = 0

    @property
    def seconds(self) -> float:
        """How long ComfyUI has worked on it, apart from waiting for a worker."""
        return time.monotonic() - self.start - self.waited_seconds


class Prospect(NamedTuple):
    """A waiting prompt, and what of it may run ahead."""

    prompt: QueuedPrompt
    cache: Mapping[int, Cached]
    """What ComfyUI will still have at its turn, by signature."""
    plan: Plan | None
    """It is None if no sampler may."""


class Board:
    """Every use of it needs the lock `changed`, which also wakes idle workers."""

    def __init__(self, queue: Any) -> None:
        self.changed = threading.Condition(threading.RLock())
        self.reader = QueueReader(queue)
        self.findings = Findings()
        self.turn: Turn | None = None
        self.jobs: dict[str, Job] = {}
        """What workers compute or have computed, by the prompt's id."""
        self.encodings: dict[str, Job] = {}
        """The texts that ComfyUI's own process has encoded ahead, by the prompt's id."""
        self.trials: list[Job] = []
        self.obstacles: dict[str, Obstacle | None] = {}
        """For each prompt that was seen waiting, what held it back, if anything did."""
        self.host_durations = Durations()
        self.remainders = Durations()
        """What is left for ComfyUI to do when a worker has done its part."""
        self._prospects: list[Prospect] | None = None

    def note_change(self) -> None:
        """Have plans made again, since the cache or the findings have changed."""
        self._prospects = None
        self.changed.notify_all()

    def prospects(self) -> list[Prospect]:
        """Return the front of the queue, and drop the work for prompts that are gone."""
        waiting = self.reader.front(2 * WINDOW)[:WINDOW]
        self._drop_work_for_gone_prompts()
        if not self.turn or not self.turn.cache.is_readable:
            return []
        known = self._prospects
        if known is None or [prospect.prompt for prospect in known] != waiting:
            known = self._prospects = self._plan(self.turn.cache, waiting)
        return known

    def held_bytes(self) -> int:
        return sum(job.size for job in (*self.jobs.values(), *self.encodings.values()))

    def room_for_results(self) -> float:
        return room_for_results(psutil.virtual_memory().available, self.held_bytes())

    def host_seconds(self, prompt: QueuedPrompt) -> float:
        """Return what ComfyUI's own process should spend on a prompt at its turn."""
        job = self.jobs.get(prompt.id)
        if job and not job.failure:
            return self.remainders.measured(prompt) or 0
        return self.host_durations.expected(prompt)

    def host_busy_seconds(self) -> float:
        """Return when ComfyUI should be done with the running prompt."""
        turn = self.turn
        if not turn or turn.has_ended:
            return 0
        job = self.jobs.get(turn.prompt.id)
        waiting_seconds = job.seconds_left if job else 0
        return waiting_seconds + max(self.host_seconds(turn.prompt) - turn.seconds, 0)

    def drop(self, job: Job) -> None:
        """Cancel a job, and let go of its results."""
        job.is_dropped = True
        job.evaluation = None
        for jobs in (self.jobs, self.encodings):
            if jobs.get(job.prompt.id) is job:
                del jobs[job.prompt.id]
        self.note_change()

    def _drop_work_for_gone_prompts(self) -> None:
        for job in (*self.jobs.values(), *self.encodings.values()):
            if not self.reader.is_live(job.prompt):
                self.drop(job)
        for prompt_id in self.obstacles.keys() - self.reader.live_ids:
            del self.obstacles[prompt_id]

    def _plan(self, host: HostCache, waiting: list[QueuedPrompt]) -> list[Prospect]:
        always_running = host.always_running()
        self.findings.note_always_running(host.prompt.graph.nodes[name] for name in always_running)
        knowledge = self.findings.knowledge()
        surviving = host.contents()
        prospects = []
        for prompt in waiting:
            # ComfyUI drops what a prompt does not use.
            signatures = surviving.keys() & prompt.graph.signatures.values()
            surviving = {signature: surviving[signature] for signature in signatures}
            encoding = self.encodings.get(prompt.id)
            cache = {**encoding.versions, **surviving} if encoding else surviving
            plan = plan_ahead(prompt.graph, cache, knowledge) if prompt.settings else None
            if plan and prompt.id not in self.jobs:
                self.obstacles[prompt.id] = plan.obstacle
            is_worthwhile = plan and plan.wanted and not self.findings.why_given_up(prompt.shape)
            prospects.append(Prospect(prompt, cache, plan if is_worthwhile else None))
        return prospects
