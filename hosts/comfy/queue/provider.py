"""The cache provider through which ComfyUI's executor meets what was computed ahead."""

import logging
import threading
import time
from typing import Any

from comfy import model_management
from comfy_execution.cache_provider import (
    CacheContext,
    CacheProvider,
    CacheValue,
    register_cache_provider,
    unregister_cache_provider,
)

from ....core.policy import queue as policy
from ....core.runtime.host import Host
from .. import compat
from ..ranks import memory_accounting
from ..ranks.idle import IDLE_SECONDS
from ..ranks.pool import POOL
from . import encoding, reports
from .board import Board, Turn
from .collecting import Collection
from .crew import Crew
from .evaluation import Progress
from .host_cache import HostCache
from .jobs import Job
from .monkeypatches import HOST_MONKEYPATCHES
from .weight_edits import WeightEdits

_TICK_SECONDS = 0.2
_LINGER_SECONDS = 2
"""A prompt is announced before it is checked and queued, so an empty queue is watched so long."""
_HISTORY_PROMPTS = 50


class WorkAhead(CacheProvider):  # type: ignore[misc]
    """Follows ComfyUI's executor while prompts wait, or workers are left from that.

    It is not registered otherwise, since ComfyUI hashes every node's inputs for a provider.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self.board = Board(queue)
        self.crew = Crew(self.board, is_paused=lambda: bool(queue.get_flags(reset=False)))
        self._is_watching = False
        self._last_busy = 0.0
        self._totals: reports.QueueTotals | None = None
        self._begin_prompt(collection=None)

    def _begin_prompt(self, collection: Collection | None, has_missed_start: bool = False) -> None:
        self._collection = collection
        self._looked_up: set[str] = set()
        self._has_missed_start = has_missed_start
        self._node_start = 0.0
        self._encoding_seconds: dict[str, float] = {}
        self._texts_encoded_for = 0
        self._weight_edits = WeightEdits()

    # Called by the server

    def wake(self) -> None:
        """Start to watch the queue, since a prompt with Accelerate is about to wait in it."""
        with self.board.changed:
            if time.monotonic() - self._last_busy > IDLE_SECONDS:
                self.crew.waited_seconds = 0
            self._last_busy = time.monotonic()
            if not self._is_watching:
                self._is_watching = True
                register_cache_provider(self)
                threading.Thread(target=self._watch, name="Blockstride queue", daemon=True).start()

    def unload(self, frees_ram: bool) -> None:
        """Have the workers unload their models now. With `frees_ram`, results go as well."""
        with self.board.changed:
            for worker in self.crew.workers:
                worker.unload(frees_ram)
            if frees_ram:
                for job in (*self.board.jobs.values(), *self.board.encodings.values()):
                    self.board.drop(job)

    def describe(self, client_id: str | None) -> dict[str, Any]:
        """Return what each card is doing, and the bytes of the results that wait."""
        with self.board.changed:
            cards = reports.describe_cards(self.board, self.crew, client_id)
            return {"cards": cards, "held_bytes": self.board.held_bytes()}

    # Its own thread

    def _watch(self) -> None:
        try:
            self._learn_from_history()
            while self._tick():
                time.sleep(_TICK_SECONDS)
        except Exception:
            logging.exception("Blockstride has stopped working ahead on the queue.")
            with self.board.changed:
                self.crew.dismiss()
                self._stop_watching()

    def _learn_from_history(self) -> None:
        HOST_MONKEYPATCHES.may_have_changed()
        finished = self.board.reader.finished(_HISTORY_PROMPTS)
        with self.board.changed:
            for prompt in finished:
                self.board.findings.note_prompt(prompt.graph)

    def _tick(self) -> bool:
        """Plan for the queue as it is now, and return whether to go on watching it."""
        with self.board.changed:
            if self.board.turn is None:
                self._join_running_prompt()
            self.crew.replan()
            if any(prospect.plan for prospect in self.board.prospects()):
                self.crew.waited_seconds += _TICK_SECONDS
            if self._queue.get_tasks_remaining():
                self._last_busy = time.monotonic()
            elif not self.crew.workers and time.monotonic() - self._last_busy > _LINGER_SECONDS:
                self._stop_watching()
            return self._is_watching

    def _stop_watching(self) -> None:
        unregister_cache_provider(self)
        POOL.kept_devices = None
        self.board.turn = None
        self._collection = None
        self._is_watching = False

    def _join_running_prompt(self) -> None:
        """Follow a prompt that began before this was registered, once it is at a node."""
        if "unique_id" in compat.executing():
            self._begin_turn(has_missed_start=True)
            if self.board.turn:
                self.board.turn.cache.is_readable = True

    # Called by ComfyUI's executor, which logs any error and goes on

    def on_prompt_start(self, prompt_id: str) -> None:
        with self.board.changed:
            self._begin_turn(has_missed_start=False)
            turn = self.board.turn
            needs_cards = turn is not None and turn.prompt.node_that_chooses_cards
            if needs_cards:
                self.crew.dismiss()
            elif self.crew.workers:
                processes = 1 + len(self.crew.workers)
                memory_accounting.limit_pinned_memory(memory_accounting.PINNED_BUDGET / processes)
        if needs_cards:
            POOL.recall_leases()

    def _begin_turn(self, has_missed_start: bool) -> None:
        board = self.board
        execution = compat.prompt_execution()
        prompt = board.reader.running(execution.prompt_id) if execution else None
        if not execution or not prompt or not self._is_watching:
            board.turn = None
            self._begin_prompt(collection=None)
            return
        earlier = board.turn
        cache = earlier.cache.followed_by(prompt, execution) if earlier else None
        board.turn = Turn(prompt, cache or HostCache(prompt, execution))
        self._totals = self._totals or reports.QueueTotals()
        self._begin_prompt(Collection(board, board.turn, self._progress_of), has_missed_start)
        board.note_change()

    def should_cache(self, context: CacheContext, value: CacheValue | None = None) -> bool:
        """Answer look-ups, and store nothing. This is the only call that a store makes at once."""
        with self.board.changed:
            if self.board.turn is None and self._is_watching:
                self._join_running_prompt()
            turn = self.board.turn
            if turn is None:
                return False
            if value is not None:
                self._note_node_end(turn, context.node_id)
            if value is not None or not turn.cache.is_readable:
                turn.cache.is_readable = True
                self.board.note_change()
        return value is None

    def _note_node_end(self, turn: Turn, node_id: str) -> None:
        turn.cache.note_new_outputs(node_id)
        node = turn.prompt.graph.nodes.get(node_id)
        if node and not node.is_stock:
            HOST_MONKEYPATCHES.may_have_changed()
        if node and encoding.is_text_encoding(node) and self._node_start:
            self._encoding_seconds[node_id] = time.monotonic() - self._node_start

    async def on_lookup(self, context: CacheContext) -> CacheValue | None:
        """ComfyUI asks for each uncached node as the prompt starts, and again before running it."""
        turn = self.board.turn
        collection = self._collection
        node_id = context.node_id
        if turn is None or collection is None:
            return None
        if self._has_missed_start or node_id in self._looked_up:
            await self._before_node(turn, node_id)
            return None

        self._looked_up.add(node_id)
        result = await collection.result_for(node_id)
        if result is None:
            return None
        with self.board.changed:
            turn.cache.note_new_outputs(node_id)
            self.board.note_change()
        return CacheValue(result.outputs, result.ui)

    async def _before_node(self, turn: Turn, node_id: str) -> None:
        graph = turn.prompt.graph
        self._weight_edits.begin_node(graph, node_id, turn.cache.entry)
        if node_id in graph.samplers and self._encoding_seconds and turn.prompt.settings:
            start = time.monotonic()
            seconds, self._encoding_seconds = self._encoding_seconds, {}
            sampler = graph.nodes[node_id]
            self._texts_encoded_for += await encoding.encode_ahead(
                self.board, turn, sampler, seconds
            )
            turn.waited_seconds += time.monotonic() - start
        self._node_start = time.monotonic()

    async def on_store(self, context: CacheContext, value: CacheValue) -> None:
        """Do nothing. ComfyUI never calls this, since `should_cache` declines."""

    def on_prompt_end(self, prompt_id: str) -> None:
        with self.board.changed:
            turn = self.board.turn
            collection = self._collection
            self._collection = None
            if turn is None or collection is None:
                return
            try:
                self._end_turn(turn, collection)
            finally:
                turn.has_ended = True
                for job in (self.board.jobs.get(prompt_id), self.board.encodings.get(prompt_id)):
                    if job:
                        self.board.drop(job)
                if self._queue.get_tasks_remaining() <= 1:
                    self._end_queue(turn)

    def _end_turn(self, turn: Turn, collection: Collection) -> None:
        board = self.board
        executor = turn.cache.execution.executor
        self._hand_outputs_to_trials(turn, executor.success)
        for node_id, result in collection.served.items():
            if result.is_partial:  # a later prompt might link what is missing
                compat.forget_outputs(executor, node_id)
        board.findings.note_prompt(turn.prompt.graph)
        board.findings.note_edits(self._weight_edits.finish())
        board.note_change()

        totals = self._totals
        assert totals
        totals.prompts += 1
        plain_seconds = turn.seconds
        if collection.evaluation:
            board.remainders.note(turn.prompt, turn.seconds)
            # A worker's time may include loading, which ComfyUI would not have needed.
            measured = board.host_durations.measured(turn.prompt)
            plain_seconds += collection.evaluation.seconds
            plain_seconds = min(plain_seconds, measured or plain_seconds)
        elif turn.has_sampled and executor.success:
            board.host_durations.note(turn.prompt, turn.seconds)
        totals.plain_seconds += plain_seconds

        reports.complete_history(turn, collection)
        has_waited = turn.prompt.id in board.obstacles and self.crew.cards_for(turn.prompt.settings)
        why_no_workers = board.findings.why_given_up(turn.prompt.shape) or self.crew.why_given_up()
        outcome = reports.PromptOutcome(
            collection=collection,
            own_device=str(model_management.get_torch_device()),
            obstacle=board.obstacles[turn.prompt.id] if has_waited else None,
            why_no_workers=why_no_workers if has_waited else "",
            texts_encoded_for=self._texts_encoded_for,
        )
        reports.report_queue(turn, outcome, totals)

    def _hand_outputs_to_trials(self, turn: Turn, has_succeeded: bool) -> None:
        for trial in self.board.trials:
            if trial.prompt is not turn.prompt:
                continue
            if has_succeeded:
                entries = {node_id: turn.cache.entry(node_id) for node_id in trial.plan.runs}
                trial.host_outputs = {key: entry.outputs for key, entry in entries.items() if entry}
            else:
                self.board.drop(trial)

    def _end_queue(self, turn: Turn) -> None:
        was_lone = self._totals is not None and self._totals.prompts == 1
        self._totals = None
        self.board.findings.end_queue()
        POOL.kept_devices = None
        if was_lone:  # like any rank that a prompt has not used, the workers give their VRAM back
            self.unload(frees_ram=False)

    def _progress_of(self, job: Job) -> Progress | None:
        return next((worker.progress for worker in self.crew.workers if worker.job is job), None)

    # Called by a sampler with Accelerate

    def before_sampling(self, host: Host) -> None:
        """Choose between splitting this run and leaving the other cards to the waiting prompts."""
        with self.board.changed:
            if self.board.turn is None and self._is_watching:
                self._join_running_prompt()
            turn = self.board.turn
            if turn is None:
                return
            turn.has_sampled = True
            usable = self.crew.cards_for(turn.prompt.settings)
            if usable:
                self.crew.costs = policy.sampling_costs(host, usable)
            self.crew.replan()
