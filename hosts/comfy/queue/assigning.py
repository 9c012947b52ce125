"""Chooses a worker's next job, and writes the request for it."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import psutil

from ....core.base.torch_switches import switches
from ....core.policy import queue as policy
from .board import Board, Prospect
from .durations import Durations
from .evaluation import Request
from .graph import NodeKey
from .jobs import Job
from .prompts import QueuedPrompt
from .rules import Claim, plan_ahead
from .values import Outputs

_FORWARDED_EXTRA_DATA = ("client_id", "extra_pnginfo", "preview_method")


@dataclass
class WorkerProfile:
    """What is known of one worker."""

    group: Sequence[str]
    is_like_host: bool
    """Whether its cards are of the same kind as ComfyUI's own."""
    verified: frozenset[Claim] = frozenset()
    tried_nodes: frozenset[NodeKey] = frozenset()
    """Those that have really run in a trial which passed. A switch may have left others out."""
    doubted_nodes: dict[NodeKey, QueuedPrompt] = field(default_factory=dict)
    """Those that no trial has run, each with a prompt in the queue that needs it."""
    durations: Durations = field(default_factory=Durations)
    model_files: frozenset[str] = frozenset()
    """Those of its last prompt, which it still holds."""
    given_versions: frozenset[int] = frozenset()
    """Those of the outputs that its last request gave it."""
    result_bytes: int = 0
    """The size of its last results."""

    def suits(self, prompt: QueuedPrompt) -> bool:
        """Return whether a prompt's Accelerate nodes allow this worker."""
        settings = prompt.settings
        if settings is None or (settings.is_exact and not self.is_like_host):
            return False
        if settings.devices is None:  # `auto` means GPUs
            return "cpu" not in self.group
        listed = Counter(device.replace("xpu", "cuda") for device in self.group)
        return listed < Counter(settings.devices)

    def note_passed_trial(self, claims: frozenset[Claim], nodes_run: frozenset[NodeKey]) -> None:
        """Believe a trial's claims. One about a node that it left out holds until that runs."""
        self.tried_nodes |= nodes_run
        for node in nodes_run:
            self.doubted_nodes.pop(node, None)
        self.verified |= {claim for claim in claims if claim.node not in self.doubted_nodes}

    def doubt(self, nodes: frozenset[NodeKey], needed_by: QueuedPrompt) -> None:
        """Believe nothing of these nodes until a trial has run them, or that prompt has gone."""
        self.doubted_nodes |= dict.fromkeys(nodes, needed_by)
        self.verified = frozenset(claim for claim in self.verified if claim.node not in nodes)

    def lift_doubts(self, is_live: Callable[[QueuedPrompt], bool]) -> None:
        """Let a trial leave out the nodes whose prompt has gone, since none may ever run them."""
        doubted = self.doubted_nodes.items()
        self.doubted_nodes = {node: prompt for node, prompt in doubted if is_live(prompt)}

    def bytes_to_load(self, prompt: QueuedPrompt) -> int:
        return sum(
            size for path, size in prompt.model_files.items() if path not in self.model_files
        )


def next_job(board: Board, worker: WorkerProfile) -> Job | None:
    """Return the job that an idle worker should do now, after putting it on the board."""
    prospects = board.prospects()
    worker.lift_doubts(board.reader.is_live)
    if board.held_bytes() and board.room_for_results() < worker.result_bytes:
        return None
    open_prospects = [prospect for prospect in prospects if _is_open(board, worker, prospect)]
    trial = _trial(board, worker, open_prospects)
    if trial:
        board.trials.append(trial)
        return trial

    takeable = {
        prospect.prompt.id
        for prospect in open_prospects
        if prospect.plan and prospect.plan.claims <= worker.verified
    }
    waiting = []
    for prompt, _, _ in prospects:
        other_job = board.jobs.get(prompt.id)
        waiting.append(
            policy.Waiting(
                host_seconds=board.host_seconds(prompt),
                worker_seconds=_seconds(board, worker, prompt) if prompt.id in takeable else None,
                holds_models=not worker.bytes_to_load(prompt),
                ready_in=other_job.seconds_left if other_job else 0,
            )
        )
    index = policy.pick_prompt(board.host_busy_seconds(), waiting)
    if index is None:
        return None
    prompt, _, plan = prospects[index]
    assert plan
    job = Job(prompt, plan, worker.verified, worker.group[0], _seconds(board, worker, prompt))
    board.jobs[prompt.id] = job
    return job


def _is_open(board: Board, worker: WorkerProfile, prospect: Prospect) -> bool:
    prompt = prospect.prompt
    if not prospect.plan or prompt.id in board.jobs or not worker.suits(prompt):
        return False
    new_bytes = worker.bytes_to_load(prompt)
    return not new_bytes or policy.has_room_for_models(psutil.virtual_memory().available, new_bytes)


def _seconds(board: Board, worker: WorkerProfile, prompt: QueuedPrompt) -> float:
    seconds = worker.durations.measured(prompt) or board.host_durations.expected(prompt)
    return seconds + policy.loading_seconds(worker.bytes_to_load(prompt))


def _trial(board: Board, worker: WorkerProfile, prospects: Sequence[Prospect]) -> Job | None:
    """Return a repetition of the running prompt, if that would clear a waiting one."""
    turn = board.turn
    if not turn or turn.has_ended or turn.prompt.id in board.jobs or not worker.suits(turn.prompt):
        return None
    for prospect in prospects:
        assert prospect.plan
        untested = prospect.plan.claims - worker.verified
        if not untested:
            continue
        # With the waiting prompt's cache, the trial runs the same nodes as that would.
        knowledge = board.findings.knowledge()
        plan = plan_ahead(turn.prompt.graph, prospect.cache, knowledge)
        if plan.wanted and plan.claims & untested:
            # A node that ran in both processes has made the same edits in both.
            edits = {knowledge.claim_about_edits(claim.node) for claim in plan.claims}
            at_stake = plan.claims | edits
            return Job(turn.prompt, plan, worker.verified, worker.group[0], at_stake=at_stake)
    return None


def request_for(board: Board, worker: WorkerProfile, job: Job) -> Request | None:
    """Return what a worker needs for a job, or None if ComfyUI has just dropped some of that."""
    assert board.turn
    host = board.turn.cache
    prompt = job.prompt
    encoding = board.encodings.get(prompt.id)
    encoded = encoding.evaluation if encoding else None

    given: dict[int, Outputs | None] = {}
    for node_id in job.plan.given:
        version = job.plan.cached[node_id].version
        source = encoded.results.get(node_id) if encoded else None
        source = source or host.entry(node_id)
        if source is None:
            return None
        given[version] = None if version in worker.given_versions else source.outputs
    worker.given_versions = frozenset(given)

    # Asking a node whether it has changed runs its code, which must happen only at its turn.
    nodes = {node_id: dict(node) for node_id, node in prompt.nodes.items()}
    answered = prompt.graph.lineage(job.plan.cached)
    for node_id, node in nodes.items():
        if encoded and node_id in answered and node_id in encoded.nodes:
            nodes[node_id] = encoded.nodes[node_id]
        elif node_id in answered:
            nodes[node_id] = copy.copy(host.node(node_id))
        elif node_id not in job.plan.runs:
            node["is_changed"] = False

    extra_data = prompt.extra_data
    return Request(
        prompt_id=prompt.id,
        nodes=nodes,
        extra_data={key: extra_data[key] for key in _FORWARDED_EXTRA_DATA if key in extra_data},
        graph=prompt.graph,
        plan=job.plan,
        given=given,
        max_bytes=policy.room_for_results(psutil.virtual_memory().available, held_bytes=0),
        torch_switches=switches(),
    )
