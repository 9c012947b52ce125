"""Evaluates parts of prompts in a worker, with ComfyUI's own executor."""

import asyncio
import copy
import logging
import pickle
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import comfy.utils
import execution
from comfy import model_management
from comfy_execution.cache_provider import (
    CacheContext,
    CacheProvider,
    CacheValue,
    register_cache_provider,
)
from PIL import Image
from server import PromptServer

import nodes

from ....core.base.torch_switches import set_switches
from ....core.workers.rank import Rank
from .. import compat
from ..ranks.mapped_loading import loading_into_ram
from ..ranks.pool import POOL
from . import values
from .evaluation import Evaluation, Event, Failure, NodeResult, Progress, Request
from .graph import Graph, Kind, Node, NodeKey
from .memory_fallbacks import noting_memory_fallbacks
from .node_state import HIDES_STATE, KEEPS_STATE, NodeStates
from .packs import Monkeypatch, Pack, find_monkeypatches
from .side_effects import SideEffectGuard
from .weight_edits import WeightEdits
from .worker_setup import WorkerSettings, importing

_CANCEL_POLL_SECONDS = 0.05
_MAX_SPARE_BYTES = 32 << 20
"""Outputs that the prompt does not need are sent along if they are no larger, for later prompts."""
_MORE_THAN_ANY_RAM_GB = 1 << 20
_EDITS_METADATA = "changes the prompt that is saved with the picture"
_EVENTS_OF_THE_TURN = {"status", "progress_state", "executing"}
"""ComfyUI sends these itself when the prompt's turn comes, and all that begin with `execution_`."""


class _GivenOutputs(CacheProvider):  # type: ignore[misc]
    """Hands the executor the outputs that ComfyUI's process has sent."""

    def __init__(self) -> None:
        self.by_node: dict[str, values.Outputs] = {}

    def should_cache(self, context: CacheContext, value: CacheValue | None = None) -> bool:
        return value is None and context.node_id in self.by_node

    async def on_lookup(self, context: CacheContext) -> CacheValue:
        return CacheValue(self.by_node[context.node_id])

    async def on_store(self, context: CacheContext, value: CacheValue) -> None:
        """Do nothing. ComfyUI never calls this, since `should_cache` declines."""


class Evaluator:
    """A worker's executor, with the models that it keeps between prompts."""

    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._packs: list[Pack] = []
        self._monkeypatches: frozenset[Monkeypatch] = frozenset()
        self._node_states = NodeStates()
        self._weight_edits = WeightEdits()
        self._guard = SideEffectGuard(lambda: self._current_node)
        self._given = _GivenOutputs()
        self._given_by_version: dict[int, values.Outputs] = {}
        self._last_graph = Graph({}, [])
        self._versions: dict[int, int | None] = {}
        """By signature, the version of each node that the last prompt took from other packs."""
        self._current_node = ""
        self._executed: list[str] = []
        self._events: list[Event] = []

        register_cache_provider(self._given)
        PromptServer.instance.send_sync = self._on_event
        comfy.utils.set_progress_bar_global_hook(self._on_progress)
        comfy.utils.set_progress_bar_enabled(False)

    def begin(self, settings: WorkerSettings) -> None:
        # It keeps only the last prompt's outputs, which is all that `_forget_outdated` knows.
        cache_args = {"ram": settings.spare_ram_gb, "ram_inactive": _MORE_THAN_ANY_RAM_GB}
        self._executor = execution.PromptExecutor(
            PromptServer.instance, execution.CacheType.RAM_PRESSURE, cache_args
        )
        POOL.kept_devices = settings.group

    def end(self) -> None:
        """End the ranks over which this worker has split its prompts."""
        POOL.close()

    def load_packs(self, packs: Sequence[Pack]) -> None:
        stock_nodes = set(nodes.NODE_CLASS_MAPPINGS)
        with importing():
            for pack in packs:
                asyncio.run(nodes.load_custom_node(pack.path, stock_nodes))
        self._packs += packs
        self._monkeypatches = find_monkeypatches(self._packs)

    def forget_outputs(self) -> None:
        self._executor.reset()
        self._node_states.release()
        self._last_graph = Graph({}, [])

    def evaluate(self, request: Request) -> Evaluation | Failure:
        start = time.perf_counter()
        self._prepare(request)
        metadata = _metadata_of(request)
        with ExitStack() as stack:
            stack.enter_context(self._watching_for_cancel())
            stack.enter_context(_without_error_logs())
            stack.enter_context(loading_into_ram(dtype_flag=None, casts=None))
            stack.enter_context(self._guard.watching(self._packs))
            fallbacks = stack.enter_context(noting_memory_fallbacks(lambda: self._current_node))
            wanted = list(request.plan.wanted)
            self._executor.execute(request.nodes, request.prompt_id, request.extra_data, wanted)

        # A node that ComfyUI does not run again has made the same edit there.
        editors = [
            node for node in self._weight_edits.finish() if node.id not in request.plan.cached
        ]
        failure = self._find_failure(request, metadata)
        fallback_failure = self._discard_fallbacks(request, fallbacks)
        outcome = failure or fallback_failure or self._collect(request, start, editors)
        self._forget_models_of(editors)
        return outcome

    def _collect(self, request: Request, start: float, editors: list[Node]) -> Evaluation | Failure:
        """Return what ComfyUI's process needs of the prompt that has just run, if it fits."""
        results = self._results(request)
        foreign_nodes = self._foreign_nodes_used(request)
        for node_id, result in results.items():
            if values.size_of(result.outputs) > _MAX_SPARE_BYTES:
                compat.forget_outputs(self._executor, node_id)
        if values.size_of([result.outputs for result in results.values()]) > request.max_bytes:
            return Failure("its results are too large to wait in RAM")
        history = self._executor.history_result
        return Evaluation(
            results=results,
            nodes={node_id: request.nodes[node_id] for node_id in request.graph.lineage(results)},
            seconds=time.perf_counter() - start,
            reads=self._guard.reads,
            ui={
                node_id: {"output": output, "meta": history["meta"][node_id]}
                for node_id, output in history["outputs"].items()
            },
            events=self._events,
            monkeypatches=self._monkeypatches,
            foreign_nodes=foreign_nodes,
            editors=[node.id for node in editors],
        )

    def _prepare(self, request: Request) -> None:
        set_switches(request.torch_switches)
        # The executor looks up every node's class, and a pack that the plan never meets is absent.
        for node_id in request.nodes.keys() - request.graph.nodes.keys():
            if request.nodes[node_id].get("class_type") not in nodes.NODE_CLASS_MAPPINGS:
                del request.nodes[node_id]
        self._forget_outdated(request)
        self._given_by_version = {
            version: self._given_by_version[version] if outputs is None else outputs
            for version, outputs in request.given.items()
        }
        self._given.by_node = {
            node_id: self._given_by_version[request.plan.cached[node_id].version]
            for node_id in request.plan.given
        }
        self._current_node = request.plan.wanted[0]
        self._executed = []
        self._events = []
        # Without a client, the executor would not say which node it is at.
        request.extra_data["client_id"] = request.extra_data.get("client_id") or ""
        item = (0, request.prompt_id, request.nodes, request.extra_data)
        PromptServer.instance.prompt_queue.currently_running = {0: item}

    def _forget_outdated(self, request: Request) -> None:
        """Forget what came from a node that ComfyUI has run again since, or would run again."""
        graph = request.graph
        versions: dict[int, int | None] = {
            graph.signatures[node_id]: None
            for node_id in request.plan.runs
            if graph.nodes[node_id].kind is Kind.FOREIGN
        }
        for node_id, cached in request.plan.cached.items():
            if node_id not in graph.repeatable:
                versions[graph.signatures[node_id]] = cached.version

        outdated = [
            node_id
            for node_id, signature in self._last_graph.signatures.items()
            if signature in versions
            and (
                versions[signature] is None or versions[signature] != self._versions.get(signature)
            )
        ]
        for node_id in self._last_graph.with_descendants(outdated):
            compat.forget_outputs(self._executor, node_id)
        self._versions = versions
        self._last_graph = graph

    def _discard_fallbacks(self, request: Request, node_ids: set[str]) -> Failure | None:
        """Leave to ComfyUI what these nodes made when short of memory, and all that follows it.

        What precedes them is kept, unless a sampler or another pack's node is among the rest.
        """
        graph = request.graph
        discarded = graph.with_descendants(node_ids) & request.plan.runs
        for node_id in discarded:
            compat.forget_outputs(self._executor, node_id)
        has_foreign_node = any(graph.nodes[node_id].kind is Kind.FOREIGN for node_id in discarded)
        if has_foreign_node or discarded.intersection(graph.samplers):
            return Failure("its worker ran out of memory")
        return None

    def _forget_models_of(self, editors: list[Node]) -> None:
        """Have the next prompt load the models afresh whose weights these nodes have written to."""
        graph = self._last_graph
        sources = {link.source for node in editors for link in graph.model_links_behind(node)}
        for node_id in graph.with_descendants(sources):
            compat.forget_outputs(self._executor, node_id)

    def _find_failure(self, request: Request, metadata: object) -> Failure | None:
        violation = self._guard.violation
        if violation:
            return Failure(violation.reason, violation.node_id)
        if not self._executor.success:
            error = dict(self._executor.status_messages).get("execution_error")
            if not error:
                return Failure("it was cancelled")
            cause, _, _ = error["exception_message"].strip().partition("\n")
            return Failure(f"{error['node_type']} failed there: {cause}")

        for node in request.graph:
            if node.kind is not Kind.FOREIGN or node.id not in request.plan.runs:
                continue
            try:
                if self._has_changed(node, node.id in request.plan.cached):
                    return Failure(KEEPS_STATE, node.id)
            except Exception:  # looking at a pack's objects may run its code
                logging.debug("Blockstride can't watch %s.", node, exc_info=True)
                return Failure(HIDES_STATE, node.id)

        foreign_nodes = [
            node.id
            for node in request.graph
            if node.kind is Kind.FOREIGN and node.id in self._executed
        ]
        if foreign_nodes:
            self._monkeypatches = find_monkeypatches(self._packs)
            if _metadata_of(request) != metadata:
                return Failure(_EDITS_METADATA, foreign_nodes[0])
        return None

    def _has_changed(self, node: Node, outputs_last: bool) -> bool:
        caches = self._executor.caches
        instance = caches.objects.get_local(node.id)
        if instance is None:  # a switch did not need it
            return False
        entry = caches.outputs.get_local(node.id) if outputs_last else None
        outputs = [value for slot in entry.outputs for value in slot] if entry else []
        return self._node_states.has_changed(node.key, instance, outputs)

    def _foreign_nodes_used(self, request: Request) -> frozenset[NodeKey]:
        """Return the plan's nodes of other packs, without those that a switch has left out."""
        outputs = self._executor.caches.outputs
        return frozenset(
            node.key
            for node in request.graph
            if node.kind is Kind.FOREIGN
            and node.id in request.plan.runs
            and (node.id in self._executed or outputs.get_local(node.id) is not None)
        )

    def _results(self, request: Request) -> dict[str, NodeResult]:
        """Return the wanted data. Where that is no data, ComfyUI makes it from what precedes it."""
        results = {}
        needed = set(request.plan.wanted)
        for node in reversed(list(request.graph)):
            entry = self._executor.caches.outputs.get_local(node.id)
            is_of_use = node.id in needed or node.id in self._executed
            if node.id not in request.plan.runs or not is_of_use:
                continue
            result = entry and _as_result(entry, request.graph.linked_slots[node.id])
            if not result:
                if node.id in needed:
                    needed.update(link.source for link in node.links)
            elif node.id in needed or values.size_of(result.outputs) <= _MAX_SPARE_BYTES:
                results[node.id] = result
        return results

    @contextmanager
    def _watching_for_cancel(self) -> Iterator[None]:
        is_done = threading.Event()

        def watch() -> None:
            while not is_done.wait(_CANCEL_POLL_SECONDS):
                if self._rank.is_asked_to_stop():
                    model_management.interrupt_current_processing()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            is_done.set()
            watcher.join()
            model_management.interrupt_current_processing(False)

    def _on_event(self, event_type: str | int, data: Any, client_id: str | None = None) -> None:
        """Stand in for the server. Keep what the client should be sent at the prompt's turn."""
        if event_type == "executing":
            self._current_node = data["display_node"]
            self._executed.append(self._current_node)
            cache_entry = self._executor.caches.outputs.get_local
            self._weight_edits.begin_node(self._last_graph, self._current_node, cache_entry)
            self._rank.report_progress(pickle.dumps(Progress(self._current_node)))
        is_of_the_turn = event_type in _EVENTS_OF_THE_TURN or str(event_type).startswith(
            "execution_"
        )
        if not is_of_the_turn and not _is_passing(event_type, data):
            self._events.append(Event(event_type, data))

    def _on_progress(self, value: float, total: float, preview: Any, **where: object) -> None:
        model_management.throw_exception_if_processing_interrupted()
        progress = Progress(self._current_node, value, total, _plain_preview(preview))
        self._rank.report_progress(pickle.dumps(progress))


def _plain_preview(preview: Any) -> Any:
    """Return a preview as a plain picture, or None. A pack's own class may not survive pickling."""
    if preview is None or type(preview[1]) is Image.Image:
        return preview
    image_format, image, max_size = preview
    with suppress(Exception):
        still = image.copy()
        if type(still) is Image.Image:
            return image_format, still, max_size
    return None


def _is_passing(event_type: str | int, data: Any) -> bool:
    """Return whether a message is outdated by the prompt's turn, as a preview is."""
    if event_type == "blockstride":
        return "steps_done" in data["entry"]
    if event_type == "executed":
        return data["output"] is None
    return not values.is_data(bytes(data) if isinstance(data, bytearray) else data)


def _as_result(entry: Any, linked_slots: set[int]) -> NodeResult | None:
    """Return a cache entry as it can be sent, or None if an output that is read is no data."""
    other_slots = {slot for slot, value in enumerate(entry.outputs) if not values.is_data(value)}
    if other_slots & linked_slots:
        return None
    outputs = [[None] if slot in other_slots else value for slot, value in enumerate(entry.outputs)]
    return NodeResult(outputs, entry.ui, is_partial=bool(other_slots))


def _metadata_of(request: Request) -> object:
    """Return a copy of what output nodes write into their files. Any node may change that."""
    if not request.plan.claims:
        return None
    inputs = {node_id: node["inputs"] for node_id, node in request.nodes.items()}
    return copy.deepcopy((inputs, request.extra_data.get("extra_pnginfo")))


@contextmanager
def _without_error_logs() -> Iterator[None]:
    """Keep a node's error out of the log. It will be there if ComfyUI's process meets it too."""

    def is_no_error(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    logging.root.addFilter(is_no_error)
    try:
        yield
    finally:
        logging.root.removeFilter(is_no_error)
