"""Encodes the waiting prompts' texts while the text encoder is loaded, so that models swap less.

This runs in ComfyUI's own thread, just before a sampler would push the encoder off the card.
"""

import copy
import logging
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import execution
from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import is_link

import nodes

from ....core.policy import queue as policy
from . import values
from .board import Board, Prospect, Turn
from .evaluation import Evaluation, NodeResult
from .graph import Graph, Kind, Node, may_hold_a_model
from .host_cache import HostCache, new_version
from .jobs import Job
from .rules import Cached, Claim, Plan, claims_about_the_past


class _MustWait(Exception):
    """A node that the texts depend on can't run before its turn."""


class _Encoded(NamedTuple):
    result: NodeResult
    version: int


def is_text_encoding(node: Node) -> bool:
    return "CONDITIONING" in node.output_types and any(link.type == "CLIP" for link in node.links)


async def encode_ahead(
    board: Board, turn: Turn, sampler: Node, encoding_seconds: Mapping[str, float]
) -> int:
    """Encode the texts of as many waiting prompts as pays, and return how many those were.

    `encoding_seconds` has the time of each of this prompt's encodings, the encoder's loading
    included.
    """
    host = turn.cache
    graph = turn.prompt.graph
    encoders = {
        link.source
        for node_id in encoding_seconds
        for link in graph.nodes[node_id].links
        if link.type == "CLIP"
    }
    encoder_bytes = _loaded_bytes(_patchers(host, encoders))
    models = _patchers(host, {link.source for link in sampler.links} - encoders)
    model_bytes = sum(model.model_size() for model in models)
    if not encoder_bytes or _fit_together(encoder_bytes + model_bytes):
        return 0

    with board.changed:
        prospects = board.prospects()
    loaded = {graph.signatures[node_id] for node_id in encoders}
    encoded: dict[int, _Encoded] = {}
    start = time.monotonic()
    done = 0
    for prospect in prospects:
        spent = time.monotonic() - start
        # Whatever more this prompt's own texts took was for loading the encoder.
        loading_seconds = sum(encoding_seconds.values()) - spent / max(done, 1)
        swap_seconds = policy.swap_seconds(loading_seconds, encoder_bytes, model_bytes)
        if not policy.may_encode_more(spent, done, swap_seconds):
            break
        job = await _encode_prompt(board, host, prospect, loaded, encoded)
        if model_management.processing_interrupted():
            break
        if job:
            done += 1
            with board.changed:
                board.encodings[prospect.prompt.id] = job
                board.note_change()
                if board.room_for_results() < job.size:
                    break
    return done


async def _encode_prompt(
    board: Board,
    host: HostCache,
    prospect: Prospect,
    loaded_encoders: set[int],
    encoded: dict[int, _Encoded],
) -> Job | None:
    prompt = prospect.prompt
    graph = prompt.graph
    if not prompt.settings or prompt.id in board.jobs or prompt.id in board.encodings:
        return None
    wanted = [
        node.id
        for node in graph
        if node.id in graph.certain
        and is_text_encoding(node)
        and graph.signatures[node.id] not in prospect.cache
        and all(
            graph.signatures[link.source] in loaded_encoders
            for link in node.links
            if link.type == "CLIP"
        )
    ]
    evaluator = _TextEvaluator(host, prospect, encoded)
    for node_id in wanted:
        try:
            await evaluator.evaluate(node_id)
        except _MustWait:
            continue
        except model_management.InterruptProcessingException:
            model_management.interrupt_current_processing()  # it was meant for the running prompt
            return None
        except Exception:  # it will be met again at that prompt's turn
            logging.debug("Blockstride could not encode a text ahead.", exc_info=True)
            return None
    if not evaluator.results.keys() & wanted:
        return None

    with board.changed:
        knowledge = board.findings.knowledge()
    # The running prompt's own nodes will have had the encoder by then, as in the plain queue.
    expected = {knowledge.claim_about_edits(node.key) for node in host.prompt.graph}
    used = graph.lineage(evaluator.results)
    for node_id in used:
        expected |= claims_about_the_past(graph, node_id, knowledge)
    return evaluator.job(frozenset(expected))


class _TextEvaluator:
    """Runs stock nodes of one waiting prompt, on the models that ComfyUI has cached."""

    def __init__(self, host: HostCache, prospect: Prospect, encoded: dict[int, _Encoded]) -> None:
        self._host = host
        self._prompt = prospect.prompt
        self._graph: Graph = prospect.prompt.graph
        self._cache = prospect.cache
        self._encoded = encoded
        self._nodes = copy.deepcopy(self._prompt.nodes)
        self._dynamic_prompt = DynamicPrompt(self._nodes)
        self._relied_on: dict[str, Cached] = {}
        self._entries: dict[str, Any] = {}
        self.results: dict[str, NodeResult] = {}

    def get_cache(self, source_id: str, reader_id: str) -> Any:
        """Return a node's outputs. `execution.get_input_data` asks by this name."""
        return self._entries.get(source_id)

    async def evaluate(self, node_id: str) -> None:
        if node_id in self._entries:
            return
        node = self._graph.nodes[node_id]
        signature = self._graph.signatures[node_id]
        if signature in self._cache:
            self._take_from_host(node_id, self._cache[signature])
            return
        if not node.is_stock or node.kind is not Kind.FUNCTION or _works_with_other_models(node):
            raise _MustWait

        is_changed = execution.IsChangedCache(self._prompt.id, self._dynamic_prompt, None)
        await is_changed.get(node_id)
        for link in node.links:
            if not link.is_lazy:
                await self.evaluate(link.source)
        if any(link.is_lazy for link in node.links):
            await self._evaluate_lazy_inputs(node)

        # A node that reads a file may have found another one for an earlier prompt.
        can_share = not any("is_changed" in self._nodes[name] for name in self._lineage(node_id))
        if signature not in self._encoded or not can_share:
            self._encoded[signature] = _Encoded(await self._run(node), new_version())
        self.results[node_id] = self._entries[node_id] = self._encoded[signature].result

    def job(self, verified: frozenset[Claim]) -> Job:
        graph = self._graph
        used = graph.lineage(self.results)
        evaluated = self._entries.keys() | graph.lineage(self._relied_on)
        plan = Plan(tuple(self.results), frozenset(used), self._relied_on, frozenset(), None)
        evaluation = Evaluation(self.results, {name: self._nodes[name] for name in evaluated})
        signatures = [graph.signatures[node_id] for node_id in self.results]
        versions = {key: Cached(self._encoded[key].version, is_data=True) for key in signatures}
        return Job(self._prompt, plan, verified, evaluation=evaluation, versions=versions)

    def _lineage(self, node_id: str) -> set[str]:
        return self._graph.lineage([node_id], ends=self._relied_on) - self._relied_on.keys()

    def _take_from_host(self, node_id: str, cached: Cached) -> None:
        entry = self._host.entry(node_id)
        if entry is None:
            raise _MustWait
        self._entries[node_id] = entry
        self._relied_on[node_id] = cached
        for ancestor in self._graph.lineage([node_id]):
            self._nodes[ancestor] = dict(self._host.node(ancestor))

    async def _evaluate_lazy_inputs(self, node: Node) -> None:
        """Ask a switch which inputs it needs, and evaluate only those."""
        node_class = nodes.NODE_CLASS_MAPPINGS[node.class_type]
        inputs, _, _ = self._inputs(node)
        needed = node_class().check_lazy_status(**{name: slot[0] for name, slot in inputs.items()})
        for name in needed or ():
            value = self._nodes[node.id]["inputs"][name]
            if is_link(value):
                await self.evaluate(value[0])

    def _inputs(self, node: Node) -> Any:
        node_class = nodes.NODE_CLASS_MAPPINGS[node.class_type]
        inputs = self._nodes[node.id]["inputs"]
        return execution.get_input_data(inputs, node_class, node.id, self, self._dynamic_prompt)

    async def _run(self, node: Node) -> NodeResult:
        inputs, _, v3_data = self._inputs(node)
        instance = nodes.NODE_CLASS_MAPPINGS[node.class_type]()
        outputs, ui, expands, is_pending = await execution.get_output_data(
            self._prompt.id, node.id, instance, inputs, v3_data=v3_data
        )
        if ui or expands or is_pending or not values.is_data(outputs):
            raise _MustWait
        return NodeResult(outputs, ui=None)


def _works_with_other_models(node: Node) -> bool:
    """Return whether it loads a model, or would bring one to the card beside the encoder."""
    if any(map(may_hold_a_model, node.output_types)):
        return True
    takes_a_model = any(link.may_hold_a_model for link in node.links)
    return takes_a_model and not is_text_encoding(node)


def _patchers(host: HostCache, node_ids: set[str]) -> list[ModelPatcher]:
    """Return one patcher for each model that these nodes have put out, alone or in a guider."""
    patchers = {}
    for node_id in node_ids:
        entry = host.entry(node_id)
        for slot in entry.outputs if entry else ():
            for value in slot:
                patcher = getattr(value, "model_patcher", getattr(value, "patcher", value))
                if isinstance(patcher, ModelPatcher):
                    patchers[id(patcher.model)] = patcher
    return list(patchers.values())


def _loaded_bytes(patchers: list[ModelPatcher]) -> int:
    """Return the whole size of those models that are on ComfyUI's card, if only in part."""
    card = model_management.get_torch_device()
    return sum(
        patcher.model_size()
        for patcher in patchers
        if patcher.load_device == card and patcher.loaded_size()
    )


def _fit_together(model_bytes: int) -> bool:
    needed = model_bytes + model_management.minimum_inference_memory()
    return bool(needed <= model_management.get_total_memory(model_management.get_torch_device()))
