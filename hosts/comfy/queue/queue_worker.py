"""The thread in ComfyUI's process that keeps one leased rank at work on the queue."""

import logging
import pickle
import threading
import time
from collections.abc import Callable
from typing import Any

from comfy import model_management

import nodes

from ....core.base.errors import RankError
from ....core.session import failures
from ....core.workers.lease import Lease
from ..ranks.idle import IDLE_SECONDS
from ..ranks.pool import POOL
from . import assigning, worker_jobs
from .assigning import WorkerProfile
from .board import Board
from .evaluation import Evaluation, Failure, Progress, Request
from .jobs import Job
from .monkeypatches import HOST_MONKEYPATCHES
from .packs import Pack, installed_packs, pack_name_of
from .prompts import QueuedPrompt
from .rules import EDITS_MODEL
from .trials import judge_trial
from .worker_setup import WorkerSettings

_IDLE_POLL_SECONDS = 0.1


class QueueWorker:
    """Takes jobs from the board until it is recalled, fails or has long been idle."""

    def __init__(
        self,
        board: Board,
        lease: Lease,
        profile: WorkerProfile,
        settings: WorkerSettings,
        is_paused: Callable[[], bool],
    ) -> None:
        self._board = board
        self.lease = lease
        self.profile = profile
        self._settings = settings
        self._is_paused = is_paused
        self._packs: list[Pack] = []
        self._needed_pack_names: set[str] = set()
        self._unload_request: bool | None = None
        """If the models must go, whether their RAM must be freed too."""
        self.is_ready = False
        self.job: Job | None = None
        self.failure = ""
        """Why the process was lost, if it was."""
        threading.Thread(target=self._serve, name="Blockstride queue", daemon=True).start()

    @property
    def progress(self) -> Progress | None:
        report = self.lease.worker.progress
        return pickle.loads(report) if report and self.job else None

    def unload(self, frees_ram: bool) -> None:
        """Have the worker give up its job and unload its models. This does not wait."""
        self._unload_request = frees_ram or bool(self._unload_request)
        if self.job and self.job.is_running:
            self._board.drop(self.job)

    def _serve(self) -> None:
        try:
            self._call(worker_jobs.set_up, self._settings)
            self._work()
            # Other packs may have changed ComfyUI, which a rank that splits a model can't know.
            if self.lease.is_recalled and not self._packs:
                self._call(worker_jobs.end)
            else:
                self.lease.kill()
        except Exception as error:
            was_cancelled = self.lease.is_recalled or (self.job and self.job.is_dropped)
            if not was_cancelled:
                self.failure = failures.describe(error)
                logging.warning(
                    "Blockstride: a worker has left the queue (%s).",
                    self.failure,
                    exc_info=not isinstance(error, RankError),
                )
            self.lease.kill()
        finally:
            with self._board.changed:
                if self.job and self.job.is_running:
                    self._fail(self.job, Failure(self.failure or "its card was needed"))
                self._leave_job()
            POOL.take_back(self.lease)

    def _work(self) -> None:
        last_busy = time.monotonic()
        while not self.lease.is_recalled and time.monotonic() - last_busy < IDLE_SECONDS:
            if self._unload_request is not None:
                frees_ram, self._unload_request = self._unload_request, None
                self._call(worker_jobs.unload, frees_ram)
            self._load_missing_packs()
            self.is_ready = True
            request = self._take_job()
            if request:
                self._run(request)
                last_busy = time.monotonic()

    def _load_missing_packs(self) -> None:
        with self._board.changed:
            missing = self._missing_packs()
        if missing:
            self.is_ready = False
            self._packs += missing
            self._call(worker_jobs.load_packs, missing)

    def _missing_packs(self) -> list[Pack]:
        """Return the packs that the waiting prompts use or that have changed ComfyUI's code.

        No other pack is imported, since that alone may start threads or fetch updates.
        """
        names = {monkeypatch.pack for monkeypatch in HOST_MONKEYPATCHES.current()}
        for prompt, _, plan in self._board.prospects():
            if plan:
                self._note_packs_of(prompt)
        names |= self._needed_pack_names
        names -= {pack.name for pack in self._packs}
        return [pack for pack in installed_packs() if pack.name in names]

    def _note_packs_of(self, prompt: QueuedPrompt) -> None:
        classes = (nodes.NODE_CLASS_MAPPINGS[node.class_type] for node in prompt.graph)
        self._needed_pack_names.update(map(pack_name_of, classes))

    def _take_job(self) -> Request | None:
        """Return the request for the next job, or None after a short wait."""
        board = self._board
        with board.changed:
            job = None
            if not self._is_paused() and not self._missing_packs():
                job = assigning.next_job(board, self.profile)
            request = None
            if job:  # it may be a trial of the running prompt, or have been queued just now
                self._note_packs_of(job.prompt)
                if not self._missing_packs():
                    request = assigning.request_for(board, self.profile, job)
            self.job = job
            if request is None:
                if job:
                    board.drop(job)
                    self._leave_job()
                board.changed.wait(_IDLE_POLL_SECONDS)
            return request

    def _run(self, request: Request) -> None:
        job = self.job
        assert job
        board = self._board
        had_models = not self.profile.bytes_to_load(job.prompt)
        outcome = self._call(worker_jobs.evaluate, request, is_cancelled=lambda: job.is_dropped)
        self.lease.rest()
        with board.changed:
            self.profile.model_files = frozenset(job.prompt.model_files)
            if self.lease.is_recalled and isinstance(outcome, Failure):
                board.drop(job)
            if isinstance(outcome, Failure):
                self._fail(job, outcome)
            elif not job.is_dropped:
                self._finish(job, outcome, had_models)
            self._leave_job()

    def _finish(self, job: Job, evaluation: Evaluation, had_models: bool) -> None:
        if evaluation.editors and not job.is_trial:
            self._fail(job, Failure(EDITS_MODEL, evaluation.editors[0]))
            return
        untried = evaluation.foreign_nodes - self.profile.tried_nodes
        if untried and not job.is_trial:  # a switch has chosen another branch than in the trial
            self.profile.doubt(untried, needed_by=job.prompt)
            self._board.drop(job)
            return
        job.evaluation = evaluation
        self.profile.result_bytes = job.size
        if had_models:
            self.profile.durations.note(job.prompt, evaluation.seconds)
        if not job.is_trial:
            return

        while job.host_outputs is None and not (job.is_dropped or self.lease.is_recalled):
            self._board.changed.wait(_IDLE_POLL_SECONDS)
        if job.host_outputs is not None and not job.is_dropped:
            outcome = judge_trial(job, self.profile.is_like_host)
            if outcome.verified:
                self.profile.note_passed_trial(outcome.verified, evaluation.foreign_nodes)
            self._board.findings.refuted |= outcome.refuted
            if not outcome.verified and not outcome.refuted:
                self._board.findings.note_failure(job.prompt.shape, "it could not be compared")

    def _fail(self, job: Job, failure: Failure) -> None:
        findings = self._board.findings
        node = job.prompt.graph.nodes.get(failure.unsafe_node or "")
        job.failure = f"{node} {failure.reason}" if node else failure.reason
        if node:
            findings.unsafe[node.key] = failure.reason
        elif not job.is_dropped:
            findings.note_failure(job.prompt.shape, failure.reason)

    def _leave_job(self) -> None:
        if self.job in self._board.trials:
            self._board.trials.remove(self.job)
        self.job = None
        self._board.note_change()

    def _call(self, *job: Any, is_cancelled: Callable[[], bool] = lambda: False) -> Any:
        return self.lease.call(job, model_management.get_torch_device(), is_cancelled)
