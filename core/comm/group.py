"""Collectives among some ranks.

They go by NCCL between distinct CUDA cards, by shared memory within a machine, and otherwise by
gloo. Groups stand alone, with no default process group, so any ranks of a pool can form one and the
pool can grow.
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
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..base.errors import ExchangeError
from ..base.shards import shares
from ..base.torch_private import gloo_options, set_process_group_timeout
from .cards import local_device, may_pin
from .channel import Channels, Wait
from .devices import GLOO, SHARED
from .rendezvous import TIMEOUT, Rendezvous, Store, c10d, transport

_MAX_TIMED_WAITS = 4096  # more than one model call has
_TAG = 0  # transfers between two ranks are matched by their order alone


class Group:
    """One rank's handle on a group. All members must construct theirs at the same time.

    Within a group, a `rank` or a `peer` is an index into its members.
    """

    def __init__(self, rendezvous: Rendezvous, members: Mapping[int, str], number: int) -> None:
        """Connect to the others and test the connection.

        `members` maps each one's number in the pool to its device, and `number` is this rank's.
        """
        numbers = list(members)
        devices = list(members.values())
        self.rank = numbers.index(number)
        self.size = len(devices)
        self.device = local_device(devices[self.rank])
        self.sent = 0
        """The bytes that this rank has sent to others."""
        self._wait_seconds = 0.0
        self._wait_events: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque(
            maxlen=_MAX_TIMED_WAITS
        )
        self._paired = False

        transport_name = transport(devices, rendezvous.first_transport)
        self._nccl = transport_name not in (SHARED, GLOO)
        self._channels: Channels | None = None
        with _as_exchange_error():
            # The backend may use the store at any time, so it must live as long as the group.
            self._store = rendezvous.store_for(devices, str(numbers))
            if transport_name == SHARED:
                self._channels = Channels(
                    self._store, self.rank, self.size, self.device, rendezvous.shared_folders
                )
            elif self._nccl:
                self._backend = _nccl_backend(self._store, self.rank, numbers)
            else:
                address = rendezvous.local_address(devices)
                self._backend = _gloo_backend(self._store, self.rank, self.size, address)
        if not self._passes_its_test():
            raise ExchangeError(f"{transport_name} garbled the data")
        self.sent = 0

    @property
    def pinned(self) -> int:
        """The bytes of RAM that the group keeps pinned."""
        return self._channels.pinned if self._channels else 0

    def reset_wait_time(self) -> None:
        """Start `waited` from zero again."""
        self._wait_seconds = 0.0
        self._wait_events.clear()

    def waited(self) -> float:
        """Return the seconds spent waiting for others. The device must have finished its work."""
        milliseconds = sum(float(start.elapsed_time(end)) for start, end in self._wait_events)
        return self._wait_seconds + milliseconds / 1000

    def connect_pairs(self) -> None:
        """Send once between every two ranks, to prepare a group that will use `send`.

        NCCL gives each pair a communicator at its first transfer, out of free memory. So that is
        done before the weights fill the card, and all ranks take the pairs in one order.
        """
        if self._paired:
            return
        for sender, receiver in combinations(range(self.size), 2):
            if self.rank == sender:
                wait = self.send(torch.full((1,), sender, device=self.device), receiver)
                wait()
            elif self.rank == receiver and self.receive([1], torch.long, sender).item() != sender:
                raise ExchangeError("a pair of ranks garbled the data")
        self._paired = True

    def send(self, tensor: Tensor, peer: int) -> Wait:
        """Start to send a contiguous tensor, which must not change until it has been waited for."""
        if not tensor.numel():
            return lambda: None
        self.sent += tensor.nbytes
        with _as_exchange_error():
            if self._channels:
                wait = self._channels.senders[peer].start(_as_bytes(tensor))
            else:
                outgoing = tensor if self._nccl else tensor.cpu()
                wait = self._backend.send([_as_bytes(outgoing)], peer, _TAG).wait
        return partial(self._timed_wait, wait)

    def receive(self, shape: Sequence[int], dtype: torch.dtype, peer: int) -> Tensor:
        """Return the next tensor that a peer sends."""
        destination = torch.empty(shape, dtype=dtype, device=self.device)
        wait = self._start_receive(destination, peer)
        wait()
        return destination

    def exchange(
        self, sent: Tensor, sizes: Sequence[int], expected: Sequence[int]
    ) -> Callable[[], Tensor]:
        """Start an all-to-all of a flat tensor, and return the function that waits for the result.

        Rank `i` gets the next `sizes[i]` elements and gives `expected[i]`. They travel as bytes, so
        any dtype works.
        """
        received = sent.new_empty(sum(expected))
        if not self._nccl:
            waits = self._start_pairwise(sent.split(list(sizes)), received.split(list(expected)))
            return partial(_wait_for_result, waits, received)

        send_bytes = [count * sent.element_size() for count in sizes]
        receive_bytes = [count * sent.element_size() for count in expected]
        self.sent += sum(send_bytes) - send_bytes[self.rank]
        with _as_exchange_error():
            options = dist.AllToAllOptions()
            work = self._backend.alltoall_base(
                _as_bytes(received), _as_bytes(sent), receive_bytes, send_bytes, options
            )
        return partial(_wait_for_result, [partial(self._timed_wait, work.wait)], received)

    def gather(self, shard: Tensor, counts: Sequence[int], axis: int = 0) -> Tensor:
        """Return all ranks' shards, joined on an axis where rank `i` has `counts[i]` entries."""
        shard = shard.movedim(axis, 0)
        entry_shape = shard.shape[1:]
        if self._nccl:
            # NCCL's all-gather takes only equal counts, so this is an all-to-all of copies.
            copies = shard.expand(self.size, *shard.shape).contiguous().view(-1)
            expected = [count * entry_shape.numel() for count in counts]
            joined = self.exchange(copies, [shard.numel()] * self.size, expected)()
        else:
            joined = shard.new_empty(sum(counts), *entry_shape)
            self._gather_into(joined, shard.contiguous(), counts)
        return joined.view(sum(counts), *entry_shape).movedim(0, axis)

    def add(self, tensor: Tensor) -> Tensor:
        """Add all ranks' contiguous tensors up in place, and return the result (an all-reduce)."""
        if self._nccl:
            self.sent += 2 * tensor.nbytes * (self.size - 1) // self.size
            with _as_exchange_error():
                work = self._backend.allreduce([tensor])
                self._timed_wait(work.wait)
            return tensor

        flat = tensor.view(-1)
        if self.size == 2:
            # Swapping the whole tensors moves the same bytes as below, in one exchange, not two.
            sizes = [0 if peer == self.rank else len(flat) for peer in range(2)]
            flat += self.exchange(flat, sizes, sizes)()
            return tensor

        # A reduce-scatter, then an all-gather.
        shard_sizes = shares(tensor.numel(), self.size)
        local_size = shard_sizes[self.rank]
        summands = self.exchange(flat, shard_sizes, [local_size] * self.size)()
        local_sum = summands.view(self.size, local_size).sum(0)
        del summands  # frees its memory before the second exchange
        self._gather_into(flat, local_sum, shard_sizes)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Return all ranks' tensors, which have one shape, as `[ranks, *shape]`."""
        return self.gather(tensor[None], [1] * self.size)

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of a small tensor, added in one order so that all get the same bits."""
        return self.stack(tensor).sum(0)

    def _start_receive(self, destination: Tensor, peer: int) -> Wait:
        """Start to fill a contiguous tensor with what a peer sends."""
        if not destination.numel():
            return lambda: None
        if self._channels:
            receiver = self._channels.receivers[peer]
            return partial(self._timed_wait, receiver.start(_as_bytes(destination)))

        if self._nccl or destination.is_cpu:
            buffer = destination
        else:  # gloo receives only into RAM
            pin_memory = may_pin(destination.device)
            buffer = torch.empty_like(destination, device="cpu", pin_memory=pin_memory)
        with _as_exchange_error():
            work = self._backend.recv([_as_bytes(buffer)], peer, _TAG)

        def wait() -> None:
            self._timed_wait(work.wait)
            if buffer is not destination:
                # torch keeps the pinned memory until the copy is done.
                destination.copy_(buffer, non_blocking=destination.is_cuda)

        return wait

    def _start_pairwise(
        self, outgoing: Sequence[Tensor], destinations: Sequence[Tensor]
    ) -> list[Wait]:
        """Start to send `outgoing[i]` to each rank `i`, and to fill `destinations[i]` from it.

        The tensor that a rank keeps for itself stays on its device.
        """
        peers = [peer for peer in range(self.size) if peer != self.rank]
        waits = [self._start_receive(destinations[peer], peer) for peer in peers]
        waits += [self.send(outgoing[peer], peer) for peer in peers]
        destinations[self.rank].copy_(outgoing[self.rank])
        return waits

    def _gather_into(self, joined: Tensor, shard: Tensor, counts: Sequence[int]) -> None:
        """Fill `joined` along its first axis with all ranks' contiguous shards, without NCCL."""
        for wait in self._start_pairwise([shard] * self.size, joined.split(list(counts))):
            wait()

    def _timed_wait(self, wait: Callable[[], object]) -> None:
        """Wait for a transfer, and count the time for `waited`."""
        if self._nccl:
            # Only the stream waits, so the time is that between two events on it.
            start_event = self._mark()
            with _as_exchange_error():
                wait()
            self._wait_events.append((start_event, self._mark()))
        else:
            start_time = time.perf_counter()
            with _as_exchange_error():
                wait()
            self._wait_seconds += time.perf_counter() - start_time

    def _mark(self) -> torch.cuda.Event:
        """Record a timing event on the current stream."""
        event = torch.cuda.Event(enable_timing=True)
        torch.cuda.current_stream(self.device).record_event(event)
        return event

    def _passes_its_test(self) -> bool:
        """Try every collective with uneven sizes, and return whether all got the right data."""
        # Rank `i` contributes the number `i`, `i + 1` times.
        ranks = range(self.size)
        counts = [rank + 1 for rank in ranks]
        shard = torch.full((self.rank + 1,), float(self.rank), device=self.device)
        all_shards = [float(rank) for rank in ranks for _ in range(counts[rank])]

        gathered = self.gather(shard, counts)
        exchanged = self.exchange(shard.repeat(self.size), [len(shard)] * self.size, counts)()
        added = self.add(shard[:1].repeat(self.size))

        results = [gathered.tolist(), exchanged.tolist(), added.tolist()]
        is_right = results == [all_shards, all_shards, [sum(ranks)] * self.size]
        return bool(self.stack(torch.tensor(is_right, device=self.device)).all())


@contextmanager
def _as_exchange_error() -> Iterator[None]:
    """Turn the errors of backends and sockets into `ExchangeError`."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        raise ExchangeError(str(error)) from error


def _nccl_backend(store: Store, rank: int, numbers: list[int]) -> Any:
    """Return a `ProcessGroupNCCL` of the ranks that have these numbers in the pool."""
    options = c10d.ProcessGroupNCCL.Options()
    set_process_group_timeout(options, TIMEOUT)
    options.global_ranks_in_group = numbers
    options.group_name = str(numbers)
    return c10d.ProcessGroupNCCL(store, rank, len(numbers), options)


def _gloo_backend(store: Store, rank: int, size: int, address: str) -> Any:
    """Return a `ProcessGroupGloo` that listens on this address."""
    options = gloo_options(c10d.ProcessGroupGloo, _gloo_device(address))
    set_process_group_timeout(options, TIMEOUT)
    return c10d.ProcessGroupGloo(store, rank, size, options)


def _gloo_device(address: str) -> Any:
    """Return gloo's network device, with a thread that preempts nobody.

    That thread spins while a sender holds their lock, so it must not take the sender's core when it
    wakes. SCHED_BATCH sees to that, and a new thread inherits the policy of the one that makes it.
    """
    create = partial(c10d.ProcessGroupGloo.create_device, hostname=address)
    if sys.platform == "linux":
        with suppress(OSError), ThreadPoolExecutor(1) as thread:
            thread.submit(os.sched_setscheduler, 0, os.SCHED_BATCH, os.sched_param(0)).result()
            return thread.submit(create).result()
    return create()


def _wait_for_result(waits: Sequence[Wait], result: Tensor) -> Tensor:
    for wait in waits:
        wait()
    return result


def _as_bytes(tensor: Tensor) -> Tensor:
    """Return a flat byte view of a contiguous tensor."""
    return tensor.view(-1).view(torch.uint8)
