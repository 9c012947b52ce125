"""Turns the jobs of one call into the messages that go to the ranks."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from .jobs import Job, Poll
from .pickling import KnownObjects, PackedObject, pack
from .tensor_cache import CacheInstructions, HostTensorCache
from .wire import Outbox, WireMessage
from .worker import Worker


class EncodedJob(NamedTuple):
    """A job as it is sent."""

    message: WireMessage
    cache_instructions: CacheInstructions | None


class JobEncoder:
    """Packs each distinct job once, however many ranks get it, and posts its tensors."""

    def __init__(self, outbox: Outbox) -> None:
        """`outbox` is the shared memory that all local ranks read."""
        self._outbox = outbox
        self._is_outbox_lent = False
        self._tensor_caches: defaultdict[tuple[Worker, ...], HostTensorCache] = defaultdict(
            HostTensorCache
        )
        """A cache for each set of workers that get one and the same job."""

    def encode(
        self,
        jobs: Mapping[Worker, Job],
        poll: Poll,
        refused: tuple[type, ...],
        known: KnownObjects | None,
        lend: bool,
        use_cache: bool,
    ) -> dict[Worker, EncodedJob]:
        """Return what to send to each worker. No rank may still be reading the previous jobs.

        `Pool.call` describes the options.
        """
        # These dictionaries are keyed by the jobs' ids.
        distinct_jobs = {id(job): job for job in jobs.values()}
        packed = {key: pack(job, refused, known) for key, job in distinct_jobs.items()}
        instructions: dict[int, CacheInstructions] = {}
        if use_cache:
            for key, (function, *_) in distinct_jobs.items():
                receivers = tuple(worker for worker, job in jobs.items() if id(job) == key)
                cache = self._tensor_caches[receivers]
                packed[key], instructions[key] = cache.leave_out_cached(function, packed[key])

        # Ranks keep a lent block, so it must hold nothing else and never be written again.
        if lend or self._is_outbox_lent:
            self._outbox.release()
        self._is_outbox_lent = lend

        messages = self._post(jobs, packed, poll if lend else None)  # only weights take a while
        return {
            worker: EncodedJob(messages[worker], instructions.get(id(job)))
            for worker, job in jobs.items()
        }

    def clear_caches(self) -> None:
        """Forget which tensors the ranks have."""
        self._tensor_caches.clear()

    def _post(
        self, jobs: Mapping[Worker, Job], packed: Mapping[int, PackedObject], poll: Poll | None
    ) -> dict[Worker, WireMessage]:
        """Return each worker's message. A remote worker's holds the tensors itself."""
        local: dict[int, PackedObject] = {}
        remote: dict[int, PackedObject] = {}
        for worker, job in jobs.items():
            destination = remote if worker.remote_device else local
            destination[id(job)] = packed[id(job)]

        posted = self._outbox.post(list(local.values()), poll)
        local_messages = dict(zip(local, posted, strict=True))
        remote_messages = {key: Outbox([]).post([job], poll)[0] for key, job in remote.items()}
        return {
            worker: remote_messages[id(job)] if worker.remote_device else local_messages[id(job)]
            for worker, job in jobs.items()
        }
