"""A prompt's part that is being computed ahead, and the checks before its results are used."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from . import values
from .evaluation import Evaluation
from .findings import Findings
from .graph import Kind
from .host_cache import HostCache
from .prompts import QueuedPrompt
from .rules import Cached, Claim, Plan, claims_about_the_past

_READS_CHANGING_FILES = "reads a file that changes between prompts"


@dataclass(eq=False)
class Job:
    prompt: QueuedPrompt
    plan: Plan
    verified: frozenset[Claim]
    """What trials had shown of the process that computes it."""
    device: str = ""
    expected_seconds: float = 0
    at_stake: frozenset[Claim] = frozenset()
    """For a trial, the claims that hold if it passes."""
    start: float = field(default_factory=time.monotonic)
    evaluation: Evaluation | None = None
    failure: str = ""
    is_dropped: bool = False
    """Whether nobody wants it any more. That cancels it."""
    host_outputs: Mapping[str, values.Outputs] | None = None
    """For a trial, ComfyUI's own outputs, once its prompt has ended."""
    versions: Mapping[int, Cached] = field(default_factory=dict)
    """For texts that were encoded ahead, what they add to the cache, by signature."""

    @property
    def is_trial(self) -> bool:
        """Whether ComfyUI computes the same, only to be compared with it."""
        return bool(self.at_stake)

    @property
    def is_running(self) -> bool:
        return not (self.evaluation or self.failure or self.is_dropped)

    @property
    def seconds_left(self) -> float:
        if not self.is_running:
            return 0
        return max(self.start + self.expected_seconds - time.monotonic(), 0)

    @property
    def size(self) -> int:
        """The bytes of its results."""
        results = self.evaluation.results.values() if self.evaluation else ()
        return values.size_of([result.outputs for result in results])


def why_premises_fail(job: Job, cache: Mapping[int, Cached], findings: Findings) -> str:
    """Return why a job is not what ComfyUI would compute, now that its turn has come, or "".

    This much is known before the job has ended.
    """
    graph = job.prompt.graph
    for node_id, relied_on in job.plan.cached.items():
        if node_id not in graph.repeatable and cache.get(graph.signatures[node_id]) != relied_on:
            return f"{graph.nodes[node_id]} had to run again"
    knowledge = findings.knowledge()
    for node_id in job.plan.runs:
        if not claims_about_the_past(graph, node_id, knowledge) <= job.verified:
            return "another pack's node may have changed its model or sampler meanwhile"
    return ""


def why_inputs_differ(job: Job, host: HostCache, findings: Findings) -> str:
    """Return which input of a finished job has changed by its turn, or "" if none has."""
    assert job.evaluation
    graph = job.prompt.graph
    for node_id, evaluated in job.evaluation.nodes.items():
        if host.node(node_id) != evaluated:
            node = graph.nodes[node_id]
            if not node.is_stock:
                findings.note_always_running([node])
            return f"the input of {node} changed meanwhile"
    for read in job.evaluation.reads:
        if not read.is_unchanged():
            node = graph.nodes[read.node_id]
            if node.kind is Kind.FOREIGN:
                findings.unsafe[node.key] = _READS_CHANGING_FILES
            return f"a file that {node} reads changed meanwhile"
    return ""
