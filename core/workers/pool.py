"""The host's side of the ranks: it starts them, sends them jobs, and ends them all when one fails."""

import atexit
import logging
import queue
import shutil
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any

import torch

from ..base.errors import (
    CannotSend,
    ExchangeError,
    NoCollectives,
    RankError,
    RanksDisagreed,
    SpecMismatchOnRanks,
)
from ..comm import cards, shared_memory
from ..comm.devices import GLOO, NCCL, NO_P2P, TRANSPORTS, machine_of
from ..comm.mesh import Members
from ..comm.rendezvous import transport
from . import settings
from .rank import Paused, Rank, abandon, resume
from .remote_ranks import Lobby
from .repeats import Repeats
from .wire import PACKAGE, Known, Outbox, pack, unpack
from .worker import Log, Worker, members

Job = tuple[Any, ...]
"""A function and its arguments. The rank passes itself first."""
Groups = Sequence[Sequence[Worker]]
Poll = Callable[[], None]
"""Called while waiting. It raises to cancel."""
_POLL_SECONDS = 0.05
_AGREE_SECONDS = 2
_JOIN_SECONDS = 60
_RETEST_SECONDS = 600
_NO_P2P = {"NCCL_P2P_DISABLE": "1"}


class Pool:
    """Grows on demand. One thread at a time may use it, but any may `tell` or ask for `states`."""

    def __init__(
        self,
        set_up: Callable[[], tuple[str, Any]],
        make_room: Callable[[list[str]], None] = lambda devices: None,
    ) -> None:
        """`set_up` gives a module and its settings. A new rank first calls its `set_up(device, settings)`.

        `make_room` is told the devices of ranks that are about to start, or to form a group.
        """
        self._set_up, self.make_room = set_up, make_room
        self._repeats: defaultdict[tuple[Worker, ...], Repeats] = defaultdict(Repeats)
        self.workers: list[Worker] = []
        self._folders: list[str] = []
        self._outbox = Outbox(self._folders)
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._busy: set[Worker] = set()
        self._lent, self._log, self._freeze_seconds = False, Log(), 0
        self._first = ""  # of the transports
        self.lobby: Lobby | None = None
        self._store: Any = None
        self._no_collectives: dict[frozenset[str], tuple[str, float]] = {}
        self._failures: dict[frozenset[str], tuple[str, float]] = {}
        atexit.register(self.close)

    def start(self, devices: Sequence[str], poll: Poll | None = None) -> list[Worker]:
        """One worker for each entry. Those that are missing start in the background.

        With `poll` it waits for the jobs of a cancelled run, so that a failure of those is not this run's.
        """
        try:
            self._ready([], poll) if poll else None
        except (RankError, CannotSend) as error:
            logging.warning("After a cancel: %s", error)
        wanted = Counter(devices) | Counter(worker.device for worker in self.workers)
        local = sum(ranks for device, ranks in wanted.items() if not machine_of(device))
        if local > settings.max_ranks() or any(worker.failed for worker in self.workers):
            self.close()
        self.make_room(
            new := [
                *(Counter(devices) - Counter(worker.device for worker in self.workers)).elements()
            ]
        )
        self._open()
        for device in new:
            self.workers.append(Worker(*self._launch(device)))
        spare = list(self.workers)
        return [spare.pop([worker.device for worker in spare].index(device)) for device in devices]

    def _open(self) -> None:
        if not self._folders:
            self._freeze_seconds, self._store = (
                settings.freeze_seconds(),
                self.lobby and self.lobby.store(),
            )
            self._first = self._first or settings.first_transport()
            self._folders += shared_memory.private_folders()

    def _launch(self, device: str) -> tuple[Any, ...]:
        """The arguments of the next worker."""
        seats = list(self.lobby.seats) if self.lobby else []
        seat = next((seat for seat in reversed(seats) if seat.device == device and seat.free), None)
        if machine_of(device) and not seat:
            raise RankError(f"Blockstride has lost the link to {device}. Run the workflow again.")
        start = {
            "number": len(self.workers),
            "device": device,
            "folders": self._folders,
            "set_up": self._set_up(),
        }
        network = self.lobby and (
            self.lobby.address.host,
            self._store.port,
            self.lobby.address.host,
        )
        start |= {"package": PACKAGE, "network": network, "freeze_seconds": self._freeze_seconds}
        start |= {"first_transport": self._first, "environment": self._environment(device)}
        return start, seat, self._events, self._log

    def _environment(self, device: str) -> dict[str, str]:
        """Return the variables for a new rank. It sees the others' cards only if NCCL needs that."""
        if self._first == NO_P2P:
            return _NO_P2P
        if self._first == NCCL and torch.distributed.is_nccl_available():
            return {}
        return cards.showing_only(device)

    def transport(self, devices: Sequence[str]) -> str:
        return transport(devices, self._first or NCCL)

    def join(
        self, workers: Sequence[Worker], groups: Groups, poll: Poll, pipelines: Groups = ()
    ) -> None:
        """Waits for the workers to be up, shares the host's CPU threads among them, and forms and tests the groups.

        `pipelines` are those of them whose ranks will also send to single peers. If the test fails, the workers start
        anew with the next transport, and the one that passes stays.
        """
        devices, groups = (
            [worker.device for worker in workers],
            [group for group in groups if len(group) > 1],
        )
        threads, before = (
            max(1, torch.get_num_threads() // max(sum(not w.seat for w in workers), 1)),
            self._first,
        )
        while True:
            self.call(
                {worker: (_set_threads, None if worker.seat else threads) for worker in workers},
                poll,
            )
            if not groups:
                return
            if why := self.why_no_collectives(devices):
                raise NoCollectives(why)
            if not (why := self._form(workers, groups, pipelines, poll)):
                return
            failed = min(
                TRANSPORTS.index(self.transport([worker.device for worker in one]))
                for one in groups
            )
            if TRANSPORTS[failed] == GLOO:
                why = (
                    f"the ranks on {', '.join(devices)} failed the test of exchanging data ({why})"
                )
                self._no_collectives[frozenset(devices)] = why, time.monotonic() + _RETEST_SECONDS
                if self._first != before:
                    self.close()
                self._first = before
                raise NoCollectives(why)
            logging.warning(
                "Blockstride: %s failed its test (%s). Trying %s.",
                TRANSPORTS[failed],
                why,
                TRANSPORTS[failed + 1],
            )
            self.close()
            self._first = TRANSPORTS[failed + 1]
            self._open()
            for worker in workers:
                worker.launch(*self._launch(worker.device))
                self.workers.append(worker)

    def _form(
        self, workers: Sequence[Worker], groups: Groups, pipelines: Groups, poll: Poll
    ) -> str:
        """Returns what went wrong."""
        jobs = {
            worker: (form, *(own_groups(worker, some) for some in (groups, pipelines)))
            for worker in workers
        }
        self.make_room(
            [worker.device for worker, job in jobs.items() if str(job[1:]) not in worker.notes]
        )
        for worker, job in jobs.items():
            worker.notes[str(job[1:])] = "formed"
        try:
            return next(
                filter(
                    None,
                    self.call(jobs, poll, seconds=min(_JOIN_SECONDS, 2 * self._freeze_seconds)),
                ),
                "",
            )
        except RankError as error:
            if error.kind != "TimeoutError":
                raise
            return "it did not finish"

    def states(self) -> list[tuple[str, str]]:
        """Each rank's device and what it is doing. Any thread may ask."""
        return [
            (worker.device, worker.state(worker in self._busy)) for worker in list(self.workers)
        ]

    def why_no_collectives(self, devices: Sequence[str]) -> str:
        """Empty unless some of these have lately failed that test."""
        return _recent(self._no_collectives, devices)

    def note_failure(self, devices: Sequence[str], why: str) -> None:
        """Remember for a while that ranks on these devices failed at what one process could do."""
        self._failures[frozenset(devices)] = why, time.monotonic() + _RETEST_SECONDS

    def recent_failure(self, devices: Sequence[str]) -> str:
        """Return why ranks on some of these devices have lately failed, or nothing."""
        return _recent(self._failures, devices)

    def call(
        self,
        jobs: Mapping[Worker, Job],
        poll: Poll,
        device: torch.device | None = None,
        seconds: float | None = None,
        refused: tuple[type, ...] = (),
        known: Known | None = None,
        lend: bool = False,
        meanwhile: Callable[[], None] | None = None,
        again: bool = False,
    ) -> list[Any]:
        """Runs the jobs at once and returns their results, with tensors from a card on `device`.

        If `poll` raises, the ranks finish these jobs unobserved, and the next call waits for that first.
        With `lend`, the ranks keep the jobs' tensors where they are, so that weights take their room once.
        `meanwhile` is called once, while they work. Jobs that come `again` leave out what is unchanged, until `rest`.
        """
        self._ready(jobs, poll)
        parcels = {
            key: pack(job, refused, known)
            for key, job in {id(job): job for job in jobs.values()}.items()
        }
        recalls = {}
        for key in parcels if again else ():
            model_group = tuple(worker for worker, job in jobs.items() if id(job) == key)
            parcels[key], recalls[key] = self._repeats[model_group].thinned(
                jobs[model_group[0]][0], parcels[key]
            )
        if lend or self._lent:
            self._outbox.release()
        self._lent = lend
        here = {id(job): parcels[id(job)] for worker, job in jobs.items() if not worker.seat}
        away = {id(job): parcels[id(job)] for worker, job in jobs.items() if worker.seat}
        posting = poll if lend else None  # weights take a while
        shared_letters = dict(
            zip(here, self._outbox.post(list(here.values()), posting), strict=True)
        )
        whole_letters = {key: Outbox([]).post([parcel], posting)[0] for key, parcel in away.items()}
        for worker, job in jobs.items():
            self._busy.add(worker)
            worker.send(
                True,
                lend,
                (whole_letters if worker.seat else shared_letters)[id(job)],
                recalls.get(id(job)),
            )
        if meanwhile:
            time.sleep(0.001)  # the threads that write the jobs need the interpreter first
            meanwhile()
        start = time.monotonic()
        replies = dict(self._next(poll, seconds, start, len(jobs)) for _ in jobs)
        return [
            unpack(replies[worker], device or torch.device("cpu"), inbox=worker.inbox)
            for worker in jobs
        ]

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
                    {w: (resume, one) for w, one in answers},
                    poll,
                    device,
                    meanwhile=partial(take, values),
                )
        except BaseException:
            self.tell(jobs, abandon)
            raise
        return replies

    def deal(
        self, workers: Sequence[Worker], jobs: Iterable[Job], poll: Poll, device: torch.device
    ) -> Iterator[Any]:
        """Gives each job to the next idle worker, and yields the results in order, with few of them waiting."""
        self._ready(workers, poll)
        waiting = enumerate(jobs)
        running: dict[Worker, int] = {}
        done: dict[int, Any] = {}
        for turn in count():
            while True:
                for worker in (worker for worker in workers if worker not in running):
                    if len(running) + len(done) < 3 * len(workers) and (
                        numbered := next(waiting, None)
                    ):
                        running[worker], (letter,) = (
                            numbered[0],
                            worker.outbox.post([pack(numbered[1])]),
                        )
                        self._busy.add(worker)
                        worker.send(True, False, letter)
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
            worker.send(False, False, (pack(job).data, "", 0, []))

    def rest(self) -> None:
        """Gives back the shared memory."""
        self.tell(self.workers, _release_outbox)
        self._repeats.clear()
        for worker in self.workers:
            worker.inbox.release()
            if worker not in self._busy:
                worker.outbox.release()
        if not self._busy:
            self._outbox.release()

    def close(self) -> None:
        workers, self.workers = self.workers, []
        self._repeats.clear()
        for worker in workers:
            worker.process.kill()
        deadline = time.monotonic() + 2
        for worker in workers:
            worker.process.wait(deadline - time.monotonic())
            worker.outbox.release()
        self._outbox.release()
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)
        self._events, self._busy, self._log, self._store = queue.SimpleQueue(), set(), Log(), None

    def _ready(self, workers: Iterable[Worker], poll: Poll) -> None:
        if not set(workers) <= set(self.workers):
            raise RankError("Blockstride's ranks were stopped. Run the workflow again.")
        while self._busy:
            self._next(poll)

    def _next(
        self, poll: Poll, seconds: float | None = None, start: float = 0, asked: int = 0
    ) -> tuple[Worker, Any]:
        """The next reply, which is due so many seconds after `start`. So many ranks were `asked` together."""
        while True:
            try:
                worker, status, *rest = self._events.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if seconds is not None and time.monotonic() - start > seconds:
                    late = min(self._busy, key=lambda worker: worker.number)
                    raise self._failure(
                        late, "TimeoutError", f"it gave no answer in {seconds:g} s", ""
                    ) from None
                if frozen := Worker.frozen(self._busy, self._freeze_seconds):
                    worker, cause = frozen
                    kind = "TimeoutError" if seconds and "waited" in cause else ""
                    raise self._failure(
                        worker, kind, f"{cause} (BLOCKSTRIDE_FREEZE_SECONDS)", ""
                    ) from None
                poll()
                continue
            if status == "failed":
                raise self._failure(worker, *rest)
            if status == "misfit":
                raise self._misfit(worker, rest[0], rest[1], len(self._busy) == asked)
            self._busy.remove(worker)
            return worker, rest[0]

    def _misfit(
        self, worker: Worker, cause: str, of_record: bool, is_first_reply: bool
    ) -> Exception:
        """The ranks stay if all have met it. Otherwise some wait for an exchange that will never come."""
        self._busy.remove(worker)
        with suppress(queue.Empty):
            while is_first_reply and self._busy:
                other, status, *_ = self._events.get(timeout=_AGREE_SECONDS)
                if status != "misfit":
                    break
                self._busy.remove(other)
        if self._busy or not is_first_reply:
            self.close()
        return (SpecMismatchOnRanks if of_record else RanksDisagreed)(cause)

    def _failure(self, worker: Worker, kind: str, cause: str, trace: str) -> Exception:
        with suppress(queue.Empty):
            while (
                kind == "ExchangeError"
            ):  # the rank that broke the exchange may be a moment later to say so
                other, status, *rest = self._events.get(timeout=1)
                if status == "failed" and other is not worker:
                    worker, (kind, cause, trace) = other, rest
        self.close()
        if kind in ("CannotSend", "RanksDisagreed"):
            return (CannotSend if kind == "CannotSend" else RanksDisagreed)(cause)
        if trace:
            logging.error("Blockstride %s: %s", worker, trace)
        cause = f"{kind}: {cause}" if kind else cause
        what = f"{worker} failed: {cause.rstrip('.')}"
        return RankError(f"Blockstride {what}. The next run starts fresh ranks.", kind, what)


def _recent(failures: Mapping[frozenset[str], tuple[str, float]], devices: Sequence[str]) -> str:
    for failed, (why, until) in failures.items():
        if failed <= set(devices) and time.monotonic() < until:
            return why
    return ""


def _set_threads(rank: Rank, threads: int | None) -> None:
    if threads and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def own_groups(worker: Worker, groups: Groups) -> list[Members]:
    return [members(group) for group in groups if worker in group and len(group) > 1]


def form(rank: Rank, groups: list[Members], pipelines: list[Members]) -> str:
    """Returns what went wrong."""
    try:
        for group in groups:
            rank.group(group)
        for group in pipelines:
            rank.group(group).connect_pairs()
    except ExchangeError as error:
        return str(error).strip().partition("\n")[0][:200] or "no reason was given"
    return ""


def _release_outbox(rank: Rank) -> None:
    rank.recalled.clear()
    rank.inbox.release()
    rank.outbox.release()
