"""The host's side of the ranks: it starts them, sends them jobs, and ends them all when one fails."""

import atexit
import logging
import pickle
import queue
import shutil
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from . import shared
from .rank import Members, Paused, Rank, abandon, resume
from .wire import PACKAGE, CannotSend, Inbox, Known, Outbox, pack, unpack

Job = tuple[Any, ...]
"""A function and its arguments. The rank passes itself first."""
Poll = Callable[[], None]
"""Called while waiting. It raises to cancel."""
_POLL_SECONDS = 0.05
_JOIN_SECONDS = 120


class RankError(RuntimeError):
    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        """The name of the exception's class on the rank, if there was one."""


class Worker:
    """A rank's process. Threads serve its pipes, so that the host never blocks on one."""

    def __init__(self, start: dict[str, Any], events: "queue.SimpleQueue[Any]") -> None:
        self.number: int = start["number"]
        self.device: str = start["device"]
        self.inbox, self.outbox = Inbox(), Outbox(start["folders"])
        self.notes: dict[Any, Any] = {}
        """What the host knows about this process."""
        self.process = subprocess.Popen(
            [sys.executable, str(Path(__file__).with_name("launcher.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the host; a rank follows when its pipe closes
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        self.letters: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.letters.put(start)
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(events,), daemon=True).start()

    def _write(self) -> None:
        assert self.process.stdin
        with suppress(OSError), self.process.stdin as pipe:
            while (message := self.letters.get()) is not None:
                pickle.dump(message, pipe)
                pipe.flush()

    def _read(self, events: "queue.SimpleQueue[Any]") -> None:
        assert self.process.stdout
        with suppress(OSError, EOFError, pickle.UnpicklingError), self.process.stdout as pipe:
            while True:
                events.put((self, *pickle.load(pipe)))
        code = self.process.wait()
        cause = f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"
        events.put((self, "failed", "", f"its process {cause}", ""))


def members(workers: Iterable[Worker]) -> Members:
    return tuple((worker.number, worker.device) for worker in workers)


class Pool:
    """Grows as devices are asked for. One thread at a time may use it, except that any may `tell`."""

    def __init__(self, set_up: Callable[[], tuple[str, Any]]) -> None:
        """`set_up` gives a module and its settings. A new rank first calls its `set_up(device, settings)`."""
        self._set_up = set_up
        self.workers: list[Worker] = []
        self._folders: list[str] = []
        self._outbox = Outbox(self._folders)
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy: set[Worker] = set()
        self._lent = False
        atexit.register(self.close)

    def start(self, devices: Sequence[str]) -> list[Worker]:
        """One worker for each entry. Those that are missing start in the background."""
        if any(worker.process.poll() is not None for worker in self.workers):
            self.close()
        if not self._folders:
            self._folders += shared.private_folders()
        for device in (Counter(devices) - Counter(worker.device for worker in self.workers)).elements():
            start = {"number": len(self.workers), "device": device, "folders": self._folders, "set_up": self._set_up()}
            start |= {"path": list(sys.path), "package": PACKAGE, "root": str(Path(__file__).parents[2])}
            self.workers.append(Worker(start, self._events))
        spare = list(self.workers)
        return [spare.pop([worker.device for worker in spare].index(device)) for device in devices]

    def join(self, workers: Sequence[Worker], groups: Sequence[Sequence[Worker]], poll: Poll) -> None:
        """Waits for the workers to be up, shares the host's CPU threads among them, and forms and tests the groups."""
        threads = max(1, torch.get_num_threads() // len(workers))
        self.call(dict.fromkeys(workers, (_set_threads, threads)), poll)
        jobs = {w: (_form, [members(group) for group in groups if w in group and len(group) > 1]) for w in workers}
        self.call(jobs, poll, seconds=_JOIN_SECONDS)

    def call(
        self,
        jobs: Mapping[Worker, Job],
        poll: Poll,
        device: torch.device | None = None,
        seconds: float | None = None,
        refused: tuple[type, ...] = (),
        known: Known | None = None,
        lend: bool = False,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Runs the jobs at once and returns their results, with tensors from a card on `device`.

        If `poll` raises, the ranks finish these jobs unobserved, and the next call waits for that first.
        With `lend`, the ranks keep the jobs' tensors where they are, so that weights take their room once.
        `meanwhile` is called once, while they work.
        """
        self._ready(jobs, poll)
        distinct = {id(job): job for job in jobs.values()}
        parcels = [pack(job, refused, known) for job in distinct.values()]
        if lend or self._lent:
            self._outbox.release()
        self._lent = lend
        letters = dict(zip(distinct, self._outbox.post(parcels), strict=True))
        for worker, job in jobs.items():
            self._busy.add(worker)
            worker.letters.put((True, lend, letters[id(job)]))
        meanwhile()
        start = time.monotonic()
        replies = dict(self._next(poll, seconds, start) for _ in jobs)
        return [unpack(replies[worker], device or torch.device("cpu"), inbox=worker.inbox) for worker in jobs]

    def converse(
        self,
        jobs: Mapping[Worker, Job],
        poll: Poll,
        device: torch.device,
        answer: Callable[[list[Any]], Sequence[Any]] | None = None,
        take: Callable[[list[Any]], None] = lambda values: None,
    ) -> list[Any]:
        """`call`, for jobs that all `pause` at the same points, which is also where a cancel ends them.

        Given their values, `answer` says what each pause returns, and `take` runs once they are at work again.
        """
        try:
            replies = self.call(jobs, poll, device)
            while isinstance(replies[0], Paused):
                values = [reply.value for reply in replies]
                answers = zip(jobs, answer(values) if answer else [None] * len(jobs), strict=True)
                replies = self.call(
                    {w: (resume, one) for w, one in answers}, poll, device, meanwhile=partial(take, values)
                )
        except BaseException:
            self.tell(jobs, abandon)
            raise
        return replies

    def deal(self, workers: Sequence[Worker], jobs: Iterable[Job], poll: Poll, device: torch.device) -> Iterator[Any]:
        """Gives each job to the next idle worker, and yields the results in order, with few of them waiting."""
        self._ready(workers, poll)
        waiting = enumerate(jobs)
        running: dict[Worker, int] = {}
        done: dict[int, Any] = {}
        for turn in count():
            while True:
                for worker in (worker for worker in workers if worker not in running):
                    if len(running) + len(done) < 3 * len(workers) and (numbered := next(waiting, None)):
                        running[worker], (letter,) = numbered[0], worker.outbox.post([pack(numbered[1])])
                        self._busy.add(worker)
                        worker.letters.put((True, False, letter))
                if not running or (turn in done and self._events.empty()):
                    break
                worker, letter = self._next(poll)
                done[running.pop(worker)] = unpack(letter, device, inbox=worker.inbox)
            if turn not in done:
                return
            yield done.pop(turn)

    def tell(self, workers: Iterable[Worker], *job: Any) -> None:
        """Queues a job that has no tensors, and does not wait for it."""
        for worker in workers:
            worker.letters.put((False, False, (pack(job).data, "", 0, [])))

    def rest(self) -> None:
        """Gives back the shared memory."""
        self.tell(self.workers, _release_outbox)
        for worker in self.workers:
            worker.inbox.release()
            if worker not in self._busy:
                worker.outbox.release()
        if not self._busy:
            self._outbox.release()

    def close(self) -> None:
        workers, self.workers = self.workers, []
        for worker in workers:
            worker.process.kill()  # nothing gentler frees a rank from a collective
            worker.letters.put(None)
        for worker in workers:
            worker.process.wait()
            worker.outbox.release()
        self._outbox.release()
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)
        self._events, self._busy = queue.SimpleQueue(), set()

    def _ready(self, workers: Iterable[Worker], poll: Poll) -> None:
        if not set(workers) <= set(self.workers):
            raise RankError("Blockstride's ranks were stopped. Run the workflow again.")
        while self._busy:
            self._next(poll)

    def _next(self, poll: Poll, seconds: float | None = None, start: float = 0) -> tuple[Worker, Any]:
        """The next reply, which is due so many seconds after `start`."""
        while True:
            try:
                worker, status, *rest = self._events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if seconds is not None and time.monotonic() - start > seconds:
                    late = min(self._busy, key=lambda worker: worker.number)
                    raise self._failure(late, "", f"it gave no answer in {seconds:g} s", "") from None
                poll()
                continue
            if status == "failed":
                raise self._failure(worker, *rest)
            self._busy.remove(worker)
            return worker, rest[0]

    def _failure(self, worker: Worker, kind: str, cause: str, trace: str) -> Exception:
        with suppress(queue.Empty):
            while kind == "ExchangeError":  # the rank that broke the exchange may be a moment later to say so
                other, status, *rest = self._events.get(timeout=1)
                if status == "failed" and other is not worker:
                    worker, (kind, cause, trace) = other, rest
        self.close()
        if kind in ("CannotSend", "Misfit"):
            return CannotSend(cause)
        if trace:
            logging.error("Blockstride rank %d: %s", worker.number, trace)
        cause = f"{kind}: {cause}" if kind else cause
        message = f"Blockstride rank {worker.number} on {worker.device} failed: {cause.rstrip('.')}."
        return RankError(f"{message} The next run starts fresh ranks.", kind)


def _set_threads(rank: Rank, threads: int) -> None:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def _form(rank: Rank, groups: list[Members]) -> None:
    for group in groups:
        rank.group(group)


def _release_outbox(rank: Rank) -> None:
    rank.inbox.release()
    rank.outbox.release()
