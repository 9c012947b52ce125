"""Moves tensors between two ranks of one machine, through shared memory.

Each direction has a ring of slots that is made and pinned once. A tensor goes in pieces, so the receiver copies one in
while the sender copies the next out. A socket on loopback carries one byte for each piece and one back for each freed
slot, so a rank that waits takes no core, and one that dies is noticed at once.
"""

import json
import secrets
import socket
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import cards, shared_memory

_BUDGETS = 64 << 20, 32 << 20  # of a rank in one group, for all its peers: on a card, and on a CPU
_SLOTS = 8
_PAGE = 1 << 16
_GREETING_SECONDS = 5
Wait = Callable[[], None]


class _End:
    """One end of one direction. On a card it copies on a stream of its own, beside the model's kernels."""

    def __init__(self, line: socket.socket, ring: Tensor, device: torch.device) -> None:
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._line, self._slots, self._device = line, deque(ring.chunk(_SLOTS)), device
        self._piece = len(self._slots[0])
        self._torch = None if device.type == "cpu" else torch.get_device_module(device)
        self._stream = self._torch and self._torch.Stream(device)

    def _now(self) -> Any:
        """Marks the kernels launched so far, which may still write a tensor or use its memory."""
        return self._torch and self._torch.current_stream(self._device).record_event()

    def _after(self, event: Any) -> AbstractContextManager[Any]:
        if not (self._torch and self._stream):
            return nullcontext()
        self._stream.wait_event(event)
        return self._torch.stream(self._stream)  # type: ignore[no-any-return]

    def _pieces(self, data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for piece in data.split(self._piece):
            yield piece, self._slots[0][: len(piece)]
            self._slots.rotate(-1)

    def _hear(self, most: int) -> int:
        if not (count := len(self._line.recv(most))):
            raise ConnectionError("the other rank has gone")
        return count


class Sender(_End):
    """A thread sends what does not fit at once, so that ranks never wait for each other in a circle."""

    def __init__(self, line: socket.socket, ring: Tensor, device: torch.device) -> None:
        super().__init__(line, ring, device)
        self._free = _SLOTS
        # A new thread starts on the first card, and would take VRAM there for a context.
        self._thread = ThreadPoolExecutor(
            1, "blockstride-send", initializer=cards.make_current, initargs=(device,)
        )
        self._last: Future[None] | None = None

    def start(self, data: Tensor) -> Wait:
        """`data` is flat bytes."""
        if not self._torch and (not self._last or self._last.done()) and self._has_room(len(data)):
            self._push(data, None)
            return lambda: None
        self._last = self._thread.submit(self._push, data, self._now())
        return self._last.result

    def _has_room(self, size: int) -> bool:
        if size > self._free * self._piece:
            self._line.setblocking(False)
            with suppress(BlockingIOError):
                self._free += self._hear(_SLOTS)
            self._line.setblocking(True)
        return size <= self._free * self._piece

    def _push(self, data: Tensor, ready: Any) -> None:
        with torch.inference_mode(), self._after(ready):
            for piece, slot in self._pieces(data):
                self._free = (self._free or self._hear(_SLOTS)) - 1
                slot.copy_(piece)
                self._line.sendall(b".")


class Receiver(_End):
    """It copies when it is waited for. By then a card has its next kernel, so the two overlap."""

    def __init__(self, line: socket.socket, ring: Tensor, device: torch.device) -> None:
        super().__init__(line, ring, device)
        self._due: deque[tuple[Tensor, Any]] = deque()
        self._done = 0

    def start(self, place: Tensor) -> Wait:
        self._due.append((place, self._now()))
        return partial(self._take, self._done + len(self._due))

    def _take(self, count: int) -> None:
        while self._done < count:
            (place, ready), self._done = self._due.popleft(), self._done + 1
            with self._after(ready):
                for piece, slot in self._pieces(place):
                    self._hear(1)
                    piece.copy_(slot)
                    with suppress(
                        ConnectionError
                    ):  # it may have ended, with all of its pieces sent
                        self._line.sendall(b".")


class Channels:
    """Between one rank and each other of its group. All make theirs at the same time."""

    def __init__(
        self, store: Any, rank: int, size: int, device: torch.device, folders: Sequence[str]
    ) -> None:
        self.senders, self.receivers, self.pinned = dict[int, Sender](), dict[int, Receiver](), 0
        self._device, peers = device, [peer for peer in range(size) if peer != rank]
        ring = (
            max(_BUDGETS[device.type == "cpu"] // max(len(peers), 1) // _SLOTS // _PAGE, 1)
            * _SLOTS
            * _PAGE
        )
        (name, memory), secret = (
            shared_memory.create(folders, ring * max(len(peers), 1)),
            secrets.token_hex(16),
        )
        try:
            with socket.create_server(("127.0.0.1", 0), backlog=2 * size) as door:
                store.set(f"ring {rank}", json.dumps([door.getsockname()[1], secret, name, ring]))
                for peer in peers:
                    self._call(peer, rank, size, *json.loads(store.get(f"ring {peer}")))
                while len(self.senders) < len(peers):
                    line, peer = _greeted(door, secret)
                    self.senders[peer] = Sender(
                        line, self._ring(memory, peers.index(peer), ring), device
                    )
        finally:
            shared_memory.remove(name)

    def _call(
        self, peer: int, rank: int, size: int, port: int, secret: str, name: str, ring: int
    ) -> None:
        slots = self._ring(
            shared_memory.attach(name, ring * (size - 1)), rank - (rank > peer), ring
        )
        line = socket.create_connection(("127.0.0.1", port))
        line.sendall(secret.encode() + bytes([rank]))
        self.receivers[peer] = Receiver(line, slots, self._device)

    def _ring(self, memory: Any, index: int, size: int) -> Tensor:
        ring = torch.frombuffer(memory, dtype=torch.uint8, count=size, offset=index * size)
        self.pinned += size * cards.pin(ring, self._device)
        return ring


def _greeted(door: socket.socket, secret: str) -> tuple[socket.socket, int]:
    """The next caller who has read the secret in the store, and its rank."""
    while True:
        line = door.accept()[0]
        with suppress(OSError), line.makefile("rb", 0) as file:
            line.settimeout(_GREETING_SECONDS)
            greeting = file.read(len(secret) + 1) or b""
            line.settimeout(None)
            if secrets.compare_digest(greeting[:-1], secret.encode()):
                return line, greeting[-1]
        line.close()
