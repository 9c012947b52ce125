"""The host's side of the ranks: it starts, groups and lends them, and ends all if one fails."""

import atexit
import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch

from ..base.errors import CannotSend, NoCollectives, RankError
from ..base.torch_private import COMPILER_FOLDERS
from ..comm import cards, shared_memory
from ..comm.devices import GLOO, NCCL, NO_P2P, TRANSPORTS, machine_of
from ..comm.rendezvous import transport
from . import recent_failures, settings
from .dispatcher import Dispatcher
from .jobs import Groups, Job, Poll, form_groups, groups_containing, set_threads
from .lease import Lease
from .messages import PACKAGE, StartMessage
from .remote_ranks import RemoteDevice, RemoteRankServer
from .replies import TIMED_OUT
from .wire import Outbox
from .worker import RankLog, Worker

_JOIN_SECONDS = 60
_EXIT_SECONDS = 2


class Pool(Dispatcher):
    """Worker processes that run jobs. It grows on demand.

    One thread at a time may use it, but any may `tell`, ask for `states` or take a `lease`.
    """

    def __init__(
        self,
        set_up: Callable[[], tuple[str, Any]],
        make_room: Callable[[list[str]], None] = lambda devices: None,
    ) -> None:
        """Start no process yet.

        `set_up` returns a module's name and its settings. A new rank first calls that module's
        `set_up(device, settings)`. `make_room` is told the devices of ranks that are about to start
        or to form a group, so that the host can free memory there.
        """
        # `_open` fills the list of folders. The outboxes share it, so it changes only in place.
        self._folders: list[str] = []
        super().__init__(Outbox(self._folders), stop_ranks=self.close)

        self._set_up = set_up
        self.make_room = make_room
        self.remote_server: RemoteRankServer | None = None
        """Where other machines' devices join, if the host allows that."""
        self.leases: list[Lease] = []
        """The ranks that are lent out. They are not among the `workers` meanwhile."""
        self.kept_devices: Sequence[str] | None = None
        """If other devices are meant for leases, those that stay with the pool's own user."""
        self._started_devices: Counter[str] = Counter()
        """What `start` has been asked for since `end_use`."""
        self._membership_lock = threading.RLock()
        self._numbers = count()

        # `_open` sets these.
        self._first_transport = ""
        self._network_store: Any = None

        self._log = RankLog()
        self._collective_failures: recent_failures.Failures = {}
        self._failures: recent_failures.Failures = {}
        atexit.register(self._close_at_exit)

    # Starting and stopping

    def start(self, devices: Sequence[str], poll: Poll | None = None) -> list[Worker]:
        """Return one worker for each entry. Those that are missing start in the background.

        With `poll`, it first waits for a cancelled run's jobs, so that their failure is not this
        run's. Asking for more than the `kept_devices` recalls all leases.
        """
        if poll:
            try:
                self._wait_until_idle([], poll)
            except (RankError, CannotSend) as error:
                logging.warning("After a cancel: %s", error)

        with self._membership_lock:
            self._started_devices |= Counter(devices)
        if self._uses_lendable_devices():
            self.recall_leases()
        with self._membership_lock:
            return self._assign_workers(devices)

    def _assign_workers(self, devices: Sequence[str]) -> list[Worker]:
        all_ranks = Counter(devices) | self._running_ranks()
        local_count = sum(ranks for device, ranks in all_ranks.items() if not machine_of(device))
        if local_count > settings.max_ranks() or any(worker.failed for worker in self.workers):
            self.close()

        missing = list((Counter(devices) - self._running_ranks()).elements())
        self.make_room(missing)
        self._open()
        for device in missing:
            self.workers.append(self._launch(Worker(device)))

        unassigned = list(self.workers)
        assigned = []
        for device in devices:
            worker = next(worker for worker in unassigned if worker.device == device)
            unassigned.remove(worker)
            assigned.append(worker)
        return assigned

    def close(self) -> None:
        """Kill all ranks that are not lent out, and remove their files. It can start again."""
        with self._membership_lock:
            self._kill_workers()
            if not self.leases:
                self._remove_shared_parts()

    def _close_at_exit(self) -> None:
        leases, self.leases = self.leases, []
        for lease in leases:
            lease.kill()
        self.close()

    def _kill_workers(self) -> None:
        workers, self.workers = self.workers, []
        self._encoder.clear_caches()
        for worker in workers:
            worker.process.kill()
        deadline = time.monotonic() + _EXIT_SECONDS
        for worker in workers:
            worker.process.wait(deadline - time.monotonic())
            worker.outbox.release()
        self._outbox.release()
        self._replies.reset()

    def _remove_shared_parts(self) -> None:
        while self._folders:
            shutil.rmtree(self._folders.pop(), ignore_errors=True)
        self._numbers = count()
        self._log = RankLog()
        self._network_store = None

    def _running_ranks(self) -> Counter[str]:
        return Counter(worker.device for worker in self.workers)

    def _open(self) -> None:
        """Read the settings and make what all ranks share, unless that exists."""
        if self._folders:
            return
        self._freeze_seconds = settings.freeze_seconds()
        self._network_store = self.remote_server.make_store() if self.remote_server else None
        self._first_transport = self._first_transport or settings.first_transport()
        self._folders.extend(shared_memory.private_folders())

    def _launch(self, worker: Worker) -> Worker:
        """Give a worker a new process as the next rank, and return it."""
        remote_device = self._find_remote_device(worker.device)
        start = self._start_message(worker.device)
        worker.launch(start, remote_device, self._replies.events, self._log)
        return worker

    def _find_remote_device(self, device: str) -> RemoteDevice | None:
        """Return a free remote device of this name, or None if the name is a local device's."""
        remote_device = self.remote_server.find_free(device) if self.remote_server else None
        if machine_of(device) and not remote_device:
            raise RankError(f"Blockstride has lost the link to {device}. Run the workflow again.")
        return remote_device

    def _start_message(self, device: str) -> StartMessage:
        network = None
        if self.remote_server:
            address = self.remote_server.address.host
            network = (address, self._network_store.port, address)
        return {
            "number": next(self._numbers),
            "device": device,
            "folders": self._folders,
            "set_up": self._set_up(),
            "package": PACKAGE,
            "network": network,
            "freeze_seconds": self._freeze_seconds,
            "compiler_folders": COMPILER_FOLDERS,
            "first_transport": self._first_transport,
            "environment": _rank_environment(device, self._first_transport),
        }

    # Lending ranks out

    def lease(self, device: str) -> Lease | None:
        """Lend out the rank on a device, starting it if need be. Return None if that must wait."""
        with self._membership_lock:
            if self.kept_devices is None or self._uses_lendable_devices():
                return None
            if self._replies.busy and not self._started_devices:  # a cancelled run's jobs
                self.close()
            on_device = [worker for worker in self.workers if worker.device == device]
            spare = on_device[self.kept_devices.count(device) :]
            if spare and not spare[-1].failed:
                worker = spare[-1]
                self.workers = [other for other in self.workers if other is not worker]
                worker.notes.clear()
                worker.usage = {}
            elif len(self.workers) + len(self.leases) < settings.max_ranks():
                self._open()
                worker = self._launch(Worker(device))
            else:
                return None
            lease = Lease(worker, self._freeze_seconds)
            self.leases = [*self.leases, lease]
            return lease

    def take_back(self, lease: Lease) -> None:
        """End a lease. Unless its rank was killed, that joins the `workers`."""
        worker = lease.worker
        with self._membership_lock:
            self.leases = [other for other in self.leases if other is not lease]
            if worker.failed:
                worker.process.wait(_EXIT_SECONDS)
                worker.outbox.release()
            else:
                worker.events = self._replies.events
                self.workers = [*self.workers, worker]
            if not self.workers and not self.leases:
                self._remove_shared_parts()
        lease.has_ended.set()

    def recall_leases(self) -> None:
        """Cancel the work of all leases, and wait until they have been taken back."""
        leases = self.leases
        for lease in leases:
            lease.is_recalled = True
        for lease in leases:
            lease.has_ended.wait()

    def end_use(self) -> None:
        """Note that the ranks which `start` has returned so far may be lent out."""
        with self._membership_lock:
            self._started_devices = Counter()

    def ranks_see_all_cards(self) -> bool:
        """Return whether a rank can reach the other cards, and so start ranks of its own there."""
        first_transport = self._first_transport or settings.first_transport()
        return cards.SOLE_CARD not in _rank_environment("cuda:0", first_transport)

    def _uses_lendable_devices(self) -> bool:
        return not self._started_devices <= Counter(self.kept_devices or ())

    # Forming groups

    def transport(self, devices: Sequence[str]) -> str:
        """Return the transport that a group on these devices uses."""
        return transport(devices, self._first_transport or NCCL)

    def join(
        self, workers: Sequence[Worker], groups: Groups, poll: Poll, pipelines: Groups = ()
    ) -> None:
        """Wait for the workers to be up, share the CPU threads, and form and test the groups.

        `pipelines` are those groups whose ranks will also send to single peers. If the test fails,
        the workers start anew with the next transport, and the one that passes stays. If none does,
        this raises `NoCollectives`.
        """
        devices = [worker.device for worker in workers]
        groups = [group for group in groups if len(group) > 1]
        thread_jobs = _thread_sharing_jobs(workers)
        initial_transport = self._first_transport
        while True:
            self.call(thread_jobs, poll)
            if not groups:
                return
            if reason := self.why_no_collectives(devices):
                raise NoCollectives(reason)
            problem = self._try_to_form(workers, groups, pipelines, poll)
            if not problem:
                return
            failed_transport = self._best_transport_among(groups)
            if failed_transport == GLOO:  # the last resort
                break
            self._restart_after(failed_transport, problem, workers)

        reason = f"the ranks on {', '.join(devices)} failed the test of exchanging data ({problem})"
        recent_failures.remember(self._collective_failures, devices, reason)
        if self._first_transport != initial_transport:
            self.close()
        self._first_transport = initial_transport
        raise NoCollectives(reason)

    def why_no_collectives(self, devices: Sequence[str]) -> str:
        """Return why some of these devices have lately failed the test in `join`, or ""."""
        return recent_failures.reason_for(self._collective_failures, devices)

    def note_failure(self, devices: Sequence[str], why: str) -> None:
        """Remember for a while that ranks on these devices failed at what one process could do."""
        recent_failures.remember(self._failures, devices, why)

    def recent_failure(self, devices: Sequence[str]) -> str:
        """Return what `note_failure` has lately been told about some of these devices, or ""."""
        return recent_failures.reason_for(self._failures, devices)

    def _try_to_form(
        self, workers: Sequence[Worker], groups: Groups, pipelines: Groups, poll: Poll
    ) -> str:
        """Have the workers form their groups. Return what went wrong, or "" if nothing did."""
        memberships = {
            worker: (groups_containing(worker, groups), groups_containing(worker, pipelines))
            for worker in workers
        }
        # Only groups that a process has not formed before take memory on its card.
        note_keys = {worker: str(membership) for worker, membership in memberships.items()}
        self.make_room(
            [worker.device for worker, key in note_keys.items() if key not in worker.notes]
        )
        for worker, key in note_keys.items():
            worker.notes[key] = "formed"

        jobs = {worker: (form_groups, *membership) for worker, membership in memberships.items()}
        try:
            problems = self.call(jobs, poll, seconds=min(_JOIN_SECONDS, 2 * self._freeze_seconds))
        except RankError as error:
            if error.kind != TIMED_OUT:
                raise
            return "it did not finish"
        return next((problem for problem in problems if problem), "")

    def _best_transport_among(self, groups: Groups) -> str:
        transports = []
        for group in groups:
            transports.append(self.transport([worker.device for worker in group]))
        return min(transports, key=TRANSPORTS.index)

    def _restart_after(
        self, failed_transport: str, problem: str, workers: Sequence[Worker]
    ) -> None:
        """Stop all ranks, and start these workers again with the next transport."""
        next_transport = TRANSPORTS[TRANSPORTS.index(failed_transport) + 1]
        logging.warning(
            "Blockstride: %s failed its test (%s). Trying %s.",
            failed_transport,
            problem,
            next_transport,
        )
        self.close()
        self._first_transport = next_transport
        self._open()
        for worker in workers:
            self.workers.append(self._launch(worker))


def _rank_environment(device: str, first_transport: str) -> dict[str, str]:
    """Return the variables for a new rank. It sees the others' cards only if NCCL needs that."""
    if first_transport == NO_P2P:
        return {"NCCL_P2P_DISABLE": "1"}
    if first_transport == NCCL and torch.distributed.is_nccl_available():
        return {}
    return cards.single_card_environment(device)


def _thread_sharing_jobs(workers: Sequence[Worker]) -> dict[Worker, Job]:
    """Return jobs that share the host's CPU threads among the local workers."""
    local_workers = [worker for worker in workers if not worker.remote_device]
    threads = max(1, torch.get_num_threads() // max(len(local_workers), 1))
    return {worker: (set_threads, None if worker.remote_device else threads) for worker in workers}
