"""Fetches what was computed ahead for the prompt whose turn has come."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

import comfy.utils
from comfy import model_management
from comfy_execution.progress import get_progress_state
from server import PromptServer

from ....core.policy.queue import patience_seconds
from .board import Board, Turn
from .evaluation import Evaluation, NodeResult, Progress
from .jobs import Job, why_inputs_differ, why_premises_fail
from .monkeypatches import HOST_MONKEYPATCHES
from .rules import Cached

_POLL_SECONDS = 0.01


class Collection:
    """The results for one prompt. ComfyUI's own thread uses it."""

    def __init__(
        self, board: Board, turn: Turn, progress_of: Callable[[Job], Progress | None]
    ) -> None:
        self._board = board
        self._turn = turn
        self._progress_of = progress_of
        self._job = board.jobs.get(turn.prompt.id)
        self._encoding = board.encodings.get(turn.prompt.id)
        self._task: asyncio.Future[None] | None = None
        self._results: dict[str, NodeResult] = {}
        self._shown: Progress | None = None
        self.served: dict[str, NodeResult] = {}
        self.evaluation: Evaluation | None = None
        """The worker's evaluation, if it was accepted."""
        self.device = ""
        self.has_encoded_texts = False
        self.why_unused = self._job.failure if self._job else ""
        """Why a worker's work on this prompt was of no use."""

    async def result_for(self, node_id: str) -> NodeResult | None:
        """Return a node's result, waiting for the worker that is at it."""
        jobs = [job for job in (self._job, self._encoding) if job]
        if not any(node_id in job.plan.runs for job in jobs):
            return None
        # ComfyUI asks for all nodes at once.
        self._task = self._task or asyncio.ensure_future(self._collect())
        await self._task
        result = self._results.pop(node_id, None)
        if result:
            self.served[node_id] = result
        return result

    async def _collect(self) -> None:
        with self._board.changed:
            cache = self._turn.cache.contents()
            encoding = self._encoding
            if encoding and encoding.evaluation and not self._why_stale(encoding, cache):
                self._results |= encoding.evaluation.results
                self.has_encoded_texts = True
                cache = {**encoding.versions, **cache}

            job = self._job
            if not job or job.failure:
                return
            job.failure = why_premises_fail(job, cache, self._board.findings)

        await self._wait_for(job)
        with self._board.changed:
            if job.evaluation and not job.failure:
                job.failure = self._why_stale(job, cache)
            if job.evaluation and not job.failure:
                self._accept(job, job.evaluation)
            else:
                self.why_unused = job.failure
                self._board.drop(job)

    def _why_stale(self, job: Job, cache: Mapping[int, Cached]) -> str:
        assert job.evaluation
        findings = self._board.findings
        reason = why_premises_fail(job, cache, findings)
        reason = reason or why_inputs_differ(job, self._turn.cache, findings)
        if not reason and job.evaluation.monkeypatches is not None:
            reason = HOST_MONKEYPATCHES.why_unlike(job.evaluation.monkeypatches)
            if reason:
                findings.note_failure(job.prompt.shape, reason)
        return reason

    def _accept(self, job: Job, evaluation: Evaluation) -> None:
        self._results |= evaluation.results
        self.evaluation = evaluation
        self.device = job.device
        self._board.findings.note_success(job.prompt.shape)
        server = PromptServer.instance
        if server.client_id is not None:
            for event in evaluation.events:
                server.send_sync(event.type, event.data, server.client_id)

    async def _wait_for(self, job: Job) -> None:
        """Show the worker's progress as the prompt's own, until the job ends or is cancelled."""
        is_timed = self._board.host_durations.measured(job.prompt) is not None
        last_look = time.monotonic()
        while job.is_running and not model_management.processing_interrupted():
            if is_timed and last_look - job.start > patience_seconds(job.expected_seconds):
                job.failure = "the worker took too long"
                self._board.findings.note_failure(job.prompt.shape, job.failure)
                break
            self._show(self._progress_of(job))
            await asyncio.sleep(_POLL_SECONDS)
            now = time.monotonic()
            self._turn.waited_seconds += now - last_look
            last_look = now
        if self._shown:
            get_progress_state().finish_progress(self._shown.node_id)

    def _show(self, progress: Progress | None) -> None:
        shown = self._shown
        if progress is None or progress.node_id not in self._turn.prompt.nodes:
            return
        if shown and (shown.node_id, shown.value) == (progress.node_id, progress.value):
            return
        self._shown = progress
        prompt_id = self._turn.prompt.id
        node_id = progress.node_id
        server = PromptServer.instance
        if not shown or shown.node_id != node_id:
            if shown:
                get_progress_state().finish_progress(shown.node_id)
            get_progress_state().start_progress(node_id)
            if server.client_id is not None:
                server.last_node_id = node_id
                message = {"node": node_id, "display_node": node_id, "prompt_id": prompt_id}
                server.send_sync("executing", message, server.client_id)
        if progress.value and comfy.utils.PROGRESS_BAR_HOOK:
            with suppress(model_management.InterruptProcessingException):
                comfy.utils.PROGRESS_BAR_HOOK(
                    progress.value, progress.total, progress.preview, prompt_id, node_id
                )
                return
            model_management.interrupt_current_processing()  # the hook has cleared the flag
