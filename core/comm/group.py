"""Collectives among some ranks: by NCCL between distinct CUDA cards, by shared memory within a machine, or by gloo.

Groups stand alone, with no default process group, so any ranks of a pool can form one and the pool can grow.
"""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from itertools import combinations
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from ..base.errors import ExchangeError
from ..base.shards import shares
from .cards import may_pin, own_device
from .channel import Channels, Wait
from .devices import GLOO, SHARED
from .rendezvous import PATIENCE, Meeting, transport

_MOST_STALLS = 4096  # more than one model call has


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise ExchangeError(str(error)) from error


def _gloo_device(address: str) -> Any:
    """Its thread spins while a sender holds their lock, so it must not take the sender's core when it wakes.

    A new thread inherits its maker's policy, and one under SCHED_BATCH preempts nobody.
    """
    create = partial(cast(Any, dist).ProcessGroupGloo.create_device, hostname=address)
    if sys.platform == "linux":
        with suppress(OSError), ThreadPoolExecutor(1) as maker:
            maker.submit(os.sched_setscheduler, 0, os.SCHED_BATCH, os.sched_param(0)).result()
            return maker.submit(create).result()
    return create()


def _after(waits: Sequence[Wait], result: Tensor) -> Tensor:
    for wait in waits:
        wait()
    return result


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)


class Group:
    def __init__(self, meeting: Meeting, members: Mapping[int, str], number: int) -> None:
        """`members` gives each one's number in the pool and its device."""
        numbers, devices = list(members), list(members.values())
        rank, c10d = numbers.index(number), cast(Any, dist)
        self.rank, self.size, self.device = rank, len(devices), own_device(devices[rank])
        self.sent = 0
        """The bytes that this rank has sent to others."""
        self._seconds, self._paired = 0.0, False
        self._stalls: deque[tuple[Any, Any]] = deque(maxlen=_MOST_STALLS)
        way = transport(devices, meeting.first)
        self._nccl, self._channels = way not in (SHARED, GLOO), None
        with _talking():
            self._store = store = meeting.store_for(devices, str(numbers))
            if way == SHARED:
                self._channels = Channels(
                    store, rank, self.size, self.device, meeting.shared_folders
                )
            else:
                kind = c10d.ProcessGroupNCCL if self._nccl else c10d.ProcessGroupGloo
                options = kind.Options() if self._nccl else kind._Options()
                options._timeout = PATIENCE
                if self._nccl:
                    options.global_ranks_in_group, options.group_name = numbers, str(numbers)
                else:
                    options._devices = [_gloo_device(meeting.address(devices))]
                self._backend = kind(store, rank, self.size, options)
        if not self._passes_its_test():
            raise ExchangeError(f"{way} garbled the data")
        self.sent = 0

    @property
    def pinned(self) -> int:
        """The bytes of RAM that it keeps pinned."""
        return self._channels.pinned if self._channels else 0

    def _wait(self, wait: Callable[[], Any]) -> None:
        """Under NCCL only the stream waits, so there the time is between two events on it."""
        start = self._mark() if self._nccl else time.perf_counter()
        with _talking():
            wait()
        if self._nccl:
            self._stalls.append((start, self._mark()))
        else:
            self._seconds += time.perf_counter() - start

    def _mark(self) -> Any:
        return torch.cuda.current_stream(self.device).record_event(
            torch.cuda.Event(enable_timing=True)
        )

    def forget_waits(self) -> None:
        self._seconds = 0.0
        self._stalls.clear()

    def waited(self) -> float:
        """The seconds spent waiting for others since `forget_waits`. Ask once the device has finished its work."""
        return (
            self._seconds
            + sum(float(start.elapsed_time(end)) for start, end in self._stalls) / 1000
        )

    def _passes_its_test(self) -> bool:
        """Uses every collective, with uneven sizes, and gives the same verdict on all ranks."""
        rank, size, peers = self.rank, self.size, range(self.size)
        own = torch.full((rank + 1,), float(rank), device=self.device)
        everyone = [float(peer) for peer in peers for _ in range(peer + 1)]
        gathered = self.gather(own, [peer + 1 for peer in peers])
        traded = self.exchange(own.repeat(size), [rank + 1] * size, [peer + 1 for peer in peers])()
        found = [one.tolist() for one in (gathered, traded, self.add(own[:1].repeat(size)))]
        right = found == [everyone, everyone, [sum(peers)] * size]
        return bool(self.stack(torch.tensor(right, device=self.device)).all())

    def connect_pairs(self) -> None:
        """For a group that will `send`. NCCL gives each pair a communicator when it first does, out of free memory.

        So that is done before the weights fill the card, and all ranks take the pairs in one order.
        """
        for low, high in () if self._paired else combinations(range(self.size), 2):
            if self.rank == low:
                self.send(torch.full((1,), low, device=self.device), high)()
            elif self.rank == high and self.receive([1], torch.long, low).item() != low:
                raise ExchangeError("a pair of ranks garbled the data")
        self._paired = True

    def exchange(
        self, sent: Tensor, sizes: Sequence[int], expected: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Starts an all-to-all of a flat tensor, and returns the function that waits for the result.

        Rank `i` gets the next `sizes[i]` elements and gives `expected[i]`. They travel as bytes, so any dtype works.
        """
        received = sent.new_empty(sum(expected))
        if self._nccl:
            sizes, expected = (
                [count * sent.element_size() for count in counts] for counts in (sizes, expected)
            )
            self.sent += sum(sizes) - sizes[self.rank]
            with _talking():
                options = dist.AllToAllOptions()
                work = self._backend.alltoall_base(
                    _bytes(received), _bytes(sent), expected, sizes, options
                )
            return partial(_after, [partial(self._wait, work.wait)], received)
        return partial(
            _after,
            self._by_pairs(sent.split(list(sizes)), received.split(list(expected))),
            received,
        )

    def send(self, parcel: Tensor, peer: int) -> Wait:
        """Starts to send a contiguous tensor, which must not change until it has been waited for."""
        if not parcel.numel():
            return lambda: None
        self.sent += parcel.nbytes
        with _talking():
            if self._channels:
                return partial(self._wait, self._channels.senders[peer].start(_bytes(parcel)))
            parcel = parcel if self._nccl else parcel.cpu()
            return partial(self._wait, self._backend.send([_bytes(parcel)], peer, 0).wait)

    def receive(self, shape: Sequence[int], dtype: torch.dtype, peer: int) -> Tensor:
        place = torch.empty(shape, dtype=dtype, device=self.device)
        return _after([self._expect(place, peer)], place)

    def _expect(self, place: Tensor, peer: int) -> Wait:
        if not place.numel():
            return lambda: None
        if self._channels:
            return partial(self._wait, self._channels.receivers[peer].start(_bytes(place)))
        direct = self._nccl or place.is_cpu
        landed = (
            place
            if direct
            else torch.empty_like(place, device="cpu", pin_memory=may_pin(place.device))
        )
        with _talking():
            work = self._backend.recv([_bytes(landed)], peer, 0)

        def wait() -> None:
            self._wait(work.wait)
            if landed is not place:
                place.copy_(
                    landed, non_blocking=place.is_cuda
                )  # torch keeps pinned memory until that is done

        return wait

    def _by_pairs(self, parcels: Sequence[Tensor], places: Sequence[Tensor]) -> list[Wait]:
        """The parcel that a rank keeps for itself stays on its device."""
        peers = [peer for peer in range(self.size) if peer != self.rank]
        waits = [self._expect(places[peer], peer) for peer in peers]
        waits += [self.send(parcels[peer], peer) for peer in peers]
        places[self.rank].copy_(parcels[self.rank])
        return waits

    def gather(self, own: Tensor, counts: Sequence[int], axis: int = 0) -> Tensor:
        """Every rank's tensor, joined on an axis where rank `i` has `counts[i]` entries."""
        own = own.movedim(axis, 0)
        row = own.shape[1:]
        if self._nccl:  # its own gather takes only equal counts
            copies = own.expand(self.size, *own.shape).contiguous().view(-1)
            joined = self.exchange(
                copies, [own.numel()] * self.size, [count * row.numel() for count in counts]
            )()
        else:
            joined = own.new_empty(sum(counts), *row)
            _after(
                self._by_pairs([own.contiguous()] * self.size, joined.split(list(counts))), joined
            )
        return joined.view(sum(counts), *row).movedim(0, axis)

    def add(self, own: Tensor) -> Tensor:
        """Adds every rank's contiguous tensor up, in place."""
        if self._nccl:
            self.sent += 2 * own.nbytes * (self.size - 1) // self.size
            with _talking():
                return _after([partial(self._wait, self._backend.allreduce([own]).wait)], own)
        flat, sizes = own.view(-1), shares(own.numel(), self.size)
        if self.size == 2:  # the same bytes in one exchange, not two
            theirs = [len(flat) * (peer != self.rank) for peer in range(2)]
            flat += self.exchange(flat, theirs, theirs)()
        else:
            mine = (
                self.exchange(flat, sizes, [sizes[self.rank]] * self.size)()
                .view(self.size, sizes[self.rank])
                .sum(0)
            )
            _after(self._by_pairs([mine] * self.size, flat.split(list(sizes))), own)
        return own

    def stack(self, own: Tensor) -> Tensor:
        """Every rank's tensor of one shape, along a new first axis."""
        return self.gather(own[None], [1] * self.size)

    def sum(self, own: Tensor) -> Tensor:
        """The sum of a small tensor, added in one order so that every rank gets the same bits."""
        return self.stack(own).sum(0)
