"""Sends jobs to ranks, and collects their results."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch

from ..base.errors import RankError
from .job_encoder import JobEncoder
from .jobs import Job, Poll, release_buffers
from .pickling import KnownObjects, pack
from .rank import Paused, abandon, resume
from .replies import ReplyQueue, TimeLimit
from .wire import Outbox, message_without_tensors, unpack
from .worker import Worker

_WRITER_HEAD_START_SECONDS = 0.001
_DEALT_JOBS_PER_WORKER = 3  # counting those that run, and results that wait for their turn


class Dispatcher:
    """Runs jobs on its `workers`. Starting and ending them is left to `Pool`."""

    def __init__(self, outbox: Outbox, stop_ranks: Callable[[], None]) -> None:
        """`stop_ranks` is called when a failure leaves the ranks unusable."""
        self.workers: list[Worker] = []
        self._freeze_seconds = 0
        self._outbox = outbox
        self._encoder = JobEncoder(outbox)
        self._replies = ReplyQueue(stop_ranks)

    def call(
        self,
        jobs: Mapping[Worker, Job],
        poll: Poll,
        device: torch.device | None = None,
        seconds: float | None = None,
        refused: tuple[type, ...] = (),
        known: KnownObjects | None = None,
        lend: bool = False,
        meanwhile: Callable[[], None] | None = None,
        again: bool = False,
    ) -> list[Any]:
        """Run the jobs at the same time, and return their results in the same order.

        Args:
            poll: If it raises, the ranks finish these jobs unobserved, and the next call waits for
                that first.
            device: Where the results' tensors from a card arrive. By default that is the CPU.
            seconds: A time limit, after which the ranks are stopped.
            refused: Types that the jobs must not hold; see `pack`.
            known: Objects that the ranks have their own of; see `pack`.
            lend: Whether the ranks keep the jobs' tensors in the shared memory, so that weights
                take their space only once.
            meanwhile: Is called once, while the ranks work.
            again: Whether like jobs will follow. Large tensors that they repeat are then sent only
                once, until `rest`.
        """
        self._wait_until_idle(jobs, poll)
        encoded_jobs = self._encoder.encode(jobs, poll, refused, known, lend, use_cache=again)
        for worker, job in encoded_jobs.items():
            self._replies.busy.add(worker)
            worker.send(
                job.message,
                wants_reply=True,
                is_lent=lend,
                cache_instructions=job.cache_instructions,
            )
        if meanwhile:
            # The threads that write the jobs need the interpreter first.
            time.sleep(_WRITER_HEAD_START_SECONDS)
            meanwhile()

        time_limit = None if seconds is None else TimeLimit(seconds, time.monotonic())
        results = {}
        for _ in jobs:
            reply = self._replies.wait_for_next(poll, self._freeze_seconds, time_limit, len(jobs))
            results[reply.worker] = reply.result
        device = device or torch.device("cpu")
        return [unpack(results[worker], device, inbox=worker.inbox) for worker in jobs]

    def call_with_pauses(
        self,
        jobs: Mapping[Worker, Job],
        poll: Poll,
        device: torch.device,
        answer: Callable[[list[Any]], Sequence[Any]] | None = None,
        take: Callable[[list[Any]], None] = lambda values: None,
    ) -> list[Any]:
        """Like `call`, for jobs that all call `Rank.pause` at the same points.

        Both callbacks get the values of a pause. `answer` returns what the pause returns on each
        rank, and `take` runs once the ranks are at work again. A cancel ends the jobs at a pause.
        """
        try:
            results = self.call(jobs, poll, device)
            while isinstance(results[0], Paused):
                values = [paused.value for paused in results]
                answers = answer(values) if answer else [None] * len(jobs)
                resume_jobs = {
                    worker: (resume, worker_answer)
                    for worker, worker_answer in zip(jobs, answers, strict=True)
                }
                results = self.call(resume_jobs, poll, device, meanwhile=partial(take, values))
                del answers, resume_jobs  # they may hold large tensors
        except BaseException:
            self.tell(jobs, abandon)
            raise
        return results

    def deal(
        self, workers: Sequence[Worker], jobs: Iterable[Job], poll: Poll, device: torch.device
    ) -> Iterator[Any]:
        """Give each job to the next idle worker, and yield the results in order, like `imap`.

        Jobs are taken only as needed, so that few results wait in memory.
        """
        self._wait_until_idle(workers, poll)
        numbered_jobs = enumerate(jobs)
        running: dict[Worker, int] = {}
        finished: dict[int, Any] = {}
        max_outstanding = _DEALT_JOBS_PER_WORKER * len(workers)

        def feed_idle_workers() -> None:
            for worker in workers:
                if worker in running or len(running) + len(finished) >= max_outstanding:
                    continue
                numbered_job = next(numbered_jobs, None)
                if numbered_job is None:
                    return
                number, job = numbered_job
                (message,) = worker.outbox.post([pack(job)])
                running[worker] = number
                self._replies.busy.add(worker)
                worker.send(message, wants_reply=True)

        for due in count():
            feed_idle_workers()
            # Also read the replies that have come already, so that their workers get new jobs.
            while running and (due not in finished or not self._replies.events.empty()):
                reply = self._replies.wait_for_next(poll, self._freeze_seconds)
                number = running.pop(reply.worker)
                finished[number] = unpack(reply.result, device, inbox=reply.worker.inbox)
                feed_idle_workers()
            if due not in finished:
                return
            yield finished.pop(due)

    def tell(self, workers: Iterable[Worker], *job: Any) -> None:
        """Queue a job that holds no tensors on each worker, and don't wait for it."""
        for worker in workers:
            worker.send(message_without_tensors(pack(job)), wants_reply=False)

    def states(self) -> list[tuple[str, str]]:
        """Return each rank's device and what it is doing."""
        workers = list(self.workers)
        return [(worker.device, worker.state(worker in self._replies.busy)) for worker in workers]

    def rest(self) -> None:
        """Give back the shared memory and the cached tensors. The ranks stay."""
        self.tell(self.workers, release_buffers)
        self._encoder.clear_caches()
        for worker in self.workers:
            worker.inbox.release()
            if worker not in self._replies.busy:
                worker.outbox.release()
        if not self._replies.busy:
            self._outbox.release()

    def _wait_until_idle(self, workers: Iterable[Worker], poll: Poll) -> None:
        """Check that these workers are still in the pool, and discard all outstanding replies."""
        if not set(workers) <= set(self.workers):
            raise RankError("Blockstride's ranks were stopped. Run the workflow again.")
        while self._replies.busy:
            self._replies.wait_for_next(poll, self._freeze_seconds)
