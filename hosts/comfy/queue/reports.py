"""Tells the user what working ahead did for a prompt, and makes its history the usual one."""

import logging
import time
from dataclasses import dataclass, field
from typing import Any

from comfy import model_management
from comfy_execution.progress import get_progress_state

from ....core.base.wording import counted, device_title, duration
from ....core.comm import cards
from ..report import REPORTS_KEY
from .board import Board, Turn
from .collecting import Collection
from .crew import Crew
from .evaluation import Progress
from .graph import ACCELERATE_NODE
from .prompts import QueuedPrompt
from .rules import Obstacle

_LEAST_GAIN_TO_MENTION = 1.05


@dataclass
class QueueTotals:
    """The prompts that have run since the queue was last empty."""

    start: float = field(default_factory=time.monotonic)
    prompts: int = 0
    plain_seconds: float = 0
    """An estimate of their time if ComfyUI's process had computed all of them."""


@dataclass(frozen=True)
class PromptOutcome:
    collection: Collection
    own_device: str
    obstacle: Obstacle | None
    why_no_workers: str
    texts_encoded_for: int
    """For how many waiting prompts this one has encoded the texts."""


def complete_history(turn: Turn, collection: Collection) -> None:
    """Add what the nodes that ran in a worker have reported, and stop calling them cached."""
    executor = turn.cache.execution.executor
    for event, data in executor.status_messages:
        if event == "execution_cached":
            # The list itself may still be on its way to the client.
            data["nodes"] = [name for name in data["nodes"] if name not in collection.served]
    history = executor.history_result
    for node_id, ui in (collection.evaluation.ui if collection.evaluation else {}).items():
        own_output = history["outputs"].get(node_id, {})
        output = ui["output"] | own_output
        if REPORTS_KEY in ui["output"] and own_output is not ui["output"]:
            output[REPORTS_KEY] = [*ui["output"][REPORTS_KEY], *own_output.get(REPORTS_KEY, ())]
        history["outputs"][node_id] = output
        history["meta"][node_id] = ui["meta"]


def report_queue(turn: Turn, outcome: PromptOutcome, totals: QueueTotals) -> None:
    """Add the key `queue` to the entries of the prompt's Accelerate nodes, if there is news."""
    seconds = time.monotonic() - totals.start
    sentences = _what_happened(outcome)
    if totals.plain_seconds > _LEAST_GAIN_TO_MENTION * seconds:
        sentences.append(
            f"The queue has done {counted(totals.prompts, 'prompt')} in {duration(seconds)}, "
            f"against about {duration(totals.plain_seconds)} one after another."
        )
    if not sentences:
        return

    collection = outcome.collection
    figures: dict[str, Any] = {
        "summary": " ".join(sentences),
        "device": collection.device or outcome.own_device,
        "ran_ahead": bool(collection.evaluation),
        "waited_seconds": turn.waited_seconds,
        "held_back_by": outcome.obstacle.node.id if outcome.obstacle else None,
        "texts_encoded_ahead": collection.has_encoded_texts,
        "prompts": totals.prompts,
        "seconds": seconds,
        "plain_seconds": totals.plain_seconds,
    }
    logging.info("Blockstride Accelerate: %s", " ".join(figures["summary"].split()))
    outputs = turn.cache.execution.executor.history_result["outputs"]
    for node in turn.prompt.graph:
        if node.class_type == ACCELERATE_NODE:
            for entry in outputs.get(node.id, {}).get(REPORTS_KEY, ()):
                entry["queue"] = figures


def card_facts(device: str) -> dict[str, str]:
    """Return the `name` of a GPU. A CPU has none."""
    return {} if device == "cpu" else {"name": cards.properties(device).name}


def describe_cards(board: Board, crew: Crew, client_id: str | None) -> list[dict[str, Any]]:
    """Return what each card is doing for the queue. Only the client's own prompts are named."""
    turn = board.turn
    if not crew.workers or not turn:
        return []
    waiting = [prospect.prompt for prospect in board.prospects()]

    def row(device: str, prompt: QueuedPrompt | None, progress: Progress | None) -> dict[str, Any]:
        facts: dict[str, Any] = {"device": device, "state": "working" if prompt else "idle"}
        facts |= card_facts(device)
        if prompt is None or prompt.client_id not in (None, client_id):
            return facts
        facts["prompt_id"] = prompt.id
        facts["position"] = waiting.index(prompt) + 1 if prompt in waiting else 0
        node = prompt.graph.nodes.get(progress.node_id) if progress else None
        if progress and node:
            facts |= {"node": node.title, "progress": progress.value / (progress.total or 1)}
        return facts

    is_computing = not turn.has_ended and turn.prompt.id not in board.jobs
    own_device = str(model_management.get_torch_device())
    rows = [row(own_device, turn.prompt if is_computing else None, _own_progress())]
    for worker in crew.workers:
        job = worker.job
        rows.append(row(worker.profile.group[0], job.prompt if job else None, worker.progress))
        if not worker.is_ready:
            rows[-1]["state"] = "starting"
        elif job and job.is_trial:
            rows[-1]["state"] = "checking"
    return rows


def _own_progress() -> Progress | None:
    for node_id, node in list(get_progress_state().nodes.items()):
        if node["state"].value == "running":
            return Progress(node_id, node["value"], node["max"])
    return None


def _what_happened(outcome: PromptOutcome) -> list[str]:
    collection = outcome.collection
    sentences = []
    if collection.evaluation:
        place = device_title(collection.device)
        sentences.append(f"This was made on {place} while the prompt before it ran.")
    elif collection.why_unused:
        sentences.append(f"This was begun ahead and made again, because {collection.why_unused}.")
    elif outcome.why_no_workers:
        sentences.append(f"This could not run ahead, because {outcome.why_no_workers}.")
    if outcome.obstacle:
        node, reason = outcome.obstacle
        what = "The rest" if collection.evaluation else "This"
        sentences.append(f"{what} had to wait for its turn, because {node} {reason}.")
    if collection.has_encoded_texts:
        sentences.append("Its texts were encoded ahead, which saved loading the models again.")
    if outcome.texts_encoded_for:
        prompts = counted(outcome.texts_encoded_for, "waiting prompt")
        sentences.append(f"While the text encoder was loaded, it also served {prompts}.")
    return sentences
