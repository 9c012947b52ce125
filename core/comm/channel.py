"""Moves tensors between two ranks of one machine, through shared memory.

Each direction has a ring buffer of slots that is made and pinned once. A tensor goes in pieces, so
the receiver reads one while the sender writes the next. A socket on loopback carries one byte for
each filled slot and one back for each freed slot. So a rank that waits takes no core, and one that
dies is noticed at once.
"""

import json
import mmap
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import cards, shared_memory
from .rendezvous import LOOPBACK, Store

Wait = Callable[[], None]
"""Blocks until a transfer that was started has finished."""

# The shared memory of one rank in one group, for all its peers together.
_GPU_BUDGET_BYTES = 64 << 20
_CPU_BUDGET_BYTES = 32 << 20

_SLOT_COUNT = 8
_PAGE_BYTES = 1 << 16
_GREETING_SECONDS = 5
_SIGNAL = b"."


class _Endpoint:
    """One end of one direction. On a card it copies on a side stream, beside the kernels."""

    def __init__(self, connection: socket.socket, ring: Tensor, device: torch.device) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection = connection
        self._slots = deque(ring.chunk(_SLOT_COUNT))
        self._slot_bytes = len(self._slots[0])
        self._device = device
        self._on_card = device.type != "cpu"
        if self._on_card:
            self._device_module = torch.get_device_module(device)
            self._copy_stream = self._device_module.Stream(device)

    def _record_event(self) -> torch.Event | None:
        """Mark the kernels launched so far, which may still write a tensor or use its memory."""
        if not self._on_card:
            return None
        event: torch.Event = self._device_module.current_stream(self._device).record_event()
        return event

    def _copying_after(self, event: torch.Event | None) -> AbstractContextManager[object]:
        """Return a context in which copies run on the side stream, once the event has happened."""
        if not self._on_card:
            return nullcontext()
        self._copy_stream.wait_event(event)
        context: AbstractContextManager[object] = self._device_module.stream(self._copy_stream)
        return context

    def _pieces_with_slots(self, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield each piece of a flat byte tensor, with the slot through which it travels."""
        for piece in data.split(self._slot_bytes):
            yield piece, self._slots[0][: len(piece)]
            self._slots.rotate(-1)

    def _receive_signals(self, max_count: int) -> int:
        """Wait for at least one signal from the other end, and return how many have come."""
        count = len(self._connection.recv(max_count))
        if not count:
            raise ConnectionError("the other rank has gone")
        return count


class Sender(_Endpoint):
    """The writing end.

    A thread sends what does not fit at once, so that ranks never wait for each other in a circle.
    """

    def __init__(self, connection: socket.socket, ring: Tensor, device: torch.device) -> None:
        super().__init__(connection, ring, device)
        self._free_slots = _SLOT_COUNT
        # A new thread starts on the first card, and would take VRAM there for a context.
        self._thread = ThreadPoolExecutor(
            1, "blockstride-send", initializer=cards.make_current, initargs=(device,)
        )
        self._last_send: Future[None] | None = None

    def start(self, data: Tensor) -> Wait:
        """Start to send a flat byte tensor."""
        if not self._on_card and self._is_thread_idle() and self._has_free_bytes(len(data)):
            self._send(data, None)
            return lambda: None
        self._last_send = self._thread.submit(self._send, data, self._record_event())
        return self._last_send.result

    def _is_thread_idle(self) -> bool:
        return self._last_send is None or self._last_send.done()

    def _has_free_bytes(self, size: int) -> bool:
        """Return whether so many bytes fit into the free slots now. This never blocks."""
        if size > self._free_slots * self._slot_bytes:
            self._connection.setblocking(False)
            with suppress(BlockingIOError):
                self._free_slots += self._receive_signals(_SLOT_COUNT)
            self._connection.setblocking(True)
        return size <= self._free_slots * self._slot_bytes

    def _send(self, data: Tensor, ready: torch.Event | None) -> None:
        with torch.inference_mode(), self._copying_after(ready):
            for piece, slot in self._pieces_with_slots(data):
                if not self._free_slots:
                    self._free_slots = self._receive_signals(_SLOT_COUNT)
                self._free_slots -= 1
                slot.copy_(piece)
                self._connection.sendall(_SIGNAL)


class Receiver(_Endpoint):
    """The reading end.

    It copies only when it is waited for. By then a card has its next kernel, so the two overlap.
    """

    def __init__(self, connection: socket.socket, ring: Tensor, device: torch.device) -> None:
        super().__init__(connection, ring, device)
        self._pending: deque[tuple[Tensor, torch.Event | None]] = deque()
        self._received_count = 0

    def start(self, destination: Tensor) -> Wait:
        """Queue a flat byte tensor to be filled. Waiting for it fills all earlier ones too."""
        self._pending.append((destination, self._record_event()))
        return partial(self._receive_until, self._received_count + len(self._pending))

    def _receive_until(self, count: int) -> None:
        while self._received_count < count:
            destination, ready = self._pending.popleft()
            self._received_count += 1
            with self._copying_after(ready):
                for piece, slot in self._pieces_with_slots(destination):
                    self._receive_signals(1)
                    piece.copy_(slot)
                    # The sender may have ended, with all of its pieces sent.
                    with suppress(ConnectionError):
                        self._connection.sendall(_SIGNAL)


class _Invitation(NamedTuple):
    """What a rank publishes in the store, so that its peers can connect and read from it."""

    port: int
    secret: str
    memory_name: str
    ring_bytes: int


class Channels:
    """A sender to and a receiver from each other rank of a group.

    All ranks must construct theirs at the same time. Each makes one block of shared memory, which
    holds a ring for each of its peers, in the order of their ranks.
    """

    def __init__(
        self, store: Store, rank: int, size: int, device: torch.device, folders: Sequence[str]
    ) -> None:
        self.senders: dict[int, Sender] = {}
        self.receivers: dict[int, Receiver] = {}
        self.pinned = 0
        """The bytes of RAM that the rings keep pinned."""
        self._device = device

        peers = [peer for peer in range(size) if peer != rank]
        ring_count = max(len(peers), 1)
        ring_bytes = _ring_bytes(device, ring_count)
        memory_name, memory = shared_memory.create(folders, ring_bytes * ring_count)
        secret = secrets.token_hex(16)
        try:
            with socket.create_server((LOOPBACK, 0), backlog=2 * size) as listener:
                _, port = listener.getsockname()
                invitation = _Invitation(port, secret, memory_name, ring_bytes)
                store.set(f"ring {rank}", json.dumps(invitation))
                for peer in peers:
                    self.receivers[peer] = self._connect_to(peer, store, rank, size)
                while len(self.senders) < len(peers):
                    connection, peer = _accept_peer(listener, secret)
                    ring = self._map_ring(memory, peers.index(peer), ring_bytes)
                    self.senders[peer] = Sender(connection, ring, device)
        finally:
            shared_memory.remove(memory_name)

    def _connect_to(self, peer: int, store: Store, rank: int, size: int) -> Receiver:
        """Wait for a peer's invitation, and return the receiver of what that peer sends here."""
        invitation = _Invitation(*json.loads(store.get(f"ring {peer}")))
        memory = shared_memory.attach(invitation.memory_name, invitation.ring_bytes * (size - 1))
        ring_index = rank - 1 if rank > peer else rank  # the peer has no ring for itself
        ring = self._map_ring(memory, ring_index, invitation.ring_bytes)
        connection = socket.create_connection((LOOPBACK, invitation.port))
        connection.sendall(invitation.secret.encode() + bytes([rank]))
        return Receiver(connection, ring, self._device)

    def _map_ring(self, memory: mmap.mmap, index: int, size: int) -> Tensor:
        """Return one ring of a block as a byte tensor, pinned if it can be."""
        ring = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=index * size)
        if cards.pin(ring, self._device):
            self.pinned += size
        return ring


def _ring_bytes(device: torch.device, ring_count: int) -> int:
    """Return a ring's share of the budget, with whole pages in each slot."""
    budget = _CPU_BUDGET_BYTES if device.type == "cpu" else _GPU_BUDGET_BYTES
    pages_per_slot = max(budget // ring_count // _SLOT_COUNT // _PAGE_BYTES, 1)
    return pages_per_slot * _PAGE_BYTES * _SLOT_COUNT


def _accept_peer(listener: socket.socket, secret: str) -> tuple[socket.socket, int]:
    """Return the connection and the rank of the next caller who knows the secret."""
    while True:
        connection, _ = listener.accept()
        with suppress(OSError), connection.makefile("rb", 0) as file:
            connection.settimeout(_GREETING_SECONDS)
            greeting = file.read(len(secret) + 1) or b""  # the secret, then one byte of rank
            connection.settimeout(None)
            if secrets.compare_digest(greeting[:-1], secret.encode()):
                return connection, greeting[-1]
        connection.close()
