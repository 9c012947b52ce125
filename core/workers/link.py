"""A connection between two machines that share a secret.

Each side proves that it has the secret before the other reads anything more. After that every frame
carries an authentication code (an HMAC) that only they can make, so nothing is unpickled that a
third party wrote. Nothing is encrypted.
"""

import hmac
import io
import os
import pickle
import queue
import socket
import threading
from contextlib import suppress
from typing import Any, NamedTuple

LOST_SECONDS = 10
"""How long the other machine may be unreachable before the link counts as lost."""

_GREETING = b"blockstride 1\n"
_LISTENER = b"listener"
_CALLER = b"caller"
_HANDSHAKE_SECONDS = 5
_NONCE_BYTES = 32
_HMAC_BYTES = 32
_LENGTH_BYTES = 4
_COUNTER_BYTES = 8
_MAX_FRAME_BYTES = 1 << 20
_TCP_OPTIONS = {
    "TCP_NODELAY": 1,
    "TCP_KEEPIDLE": 1,
    "TCP_KEEPINTVL": 1,
    "TCP_KEEPCNT": LOST_SECONDS,
    "TCP_USER_TIMEOUT": 1000 * LOST_SECONDS,
}
"""A probe goes out each second. Not every system has all of these options."""


class Refused(ConnectionError):
    """The other side can't be joined, and trying again would not help."""


class _SessionKeys(NamedTuple):
    sending: bytes
    receiving: bytes


def _receive_exactly(connection: socket.socket, count: int) -> bytearray:
    data = bytearray(count)
    received = 0
    while received < count:
        chunk_size = connection.recv_into(memoryview(data)[received:])
        if not chunk_size:
            raise ConnectionError("the other side closed the connection")
        received += chunk_size
    return data


def _shake_hands(connection: socket.socket, secret: bytes, listening: bool) -> _SessionKeys:
    """Have both sides prove that they know the secret, and return this connection's keys.

    The listener's proof comes second, so a stranger who calls learns nothing.
    """
    local_nonce = os.urandom(_NONCE_BYTES)
    connection.sendall(_GREETING + local_nonce)
    if _receive_exactly(connection, len(_GREETING)) != _GREETING:
        raise Refused("the other side is not this version of Blockstride")
    remote_nonce = bytes(_receive_exactly(connection, _NONCE_BYTES))

    if listening:
        local_role, remote_role = _LISTENER, _CALLER
        nonces = local_nonce + remote_nonce
    else:
        local_role, remote_role = _CALLER, _LISTENER
        nonces = remote_nonce + local_nonce

    def sign(purpose: bytes) -> bytes:
        return hmac.digest(secret, nonces + purpose, "sha256")

    if not listening:
        connection.sendall(sign(local_role))
    remote_proof = _receive_exactly(connection, _HMAC_BYTES)
    is_proved = hmac.compare_digest(remote_proof, sign(remote_role))
    if listening:
        connection.sendall(sign(local_role) if is_proved else bytes(_HMAC_BYTES))
    if not is_proved:
        raise Refused("BLOCKSTRIDE_SECRET is not the same on both machines")
    return _SessionKeys(sign(local_role + b" sends"), sign(remote_role + b" sends"))


def _set_socket_options(connection: socket.socket) -> None:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _TCP_OPTIONS.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class _AuthenticatedStream(io.RawIOBase):
    """One direction of a connection, as a file.

    A frame is its length, its HMAC and its data. The HMAC also covers the frame's number, so no
    frame can be repeated or left out.
    """

    def __init__(self, connection: socket.socket, key: bytes) -> None:
        self._connection = connection
        self._key = key
        self._frame_count = 0
        self._unread = memoryview(b"")

    def readable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        all_bytes = memoryview(data).cast("B")
        for offset in range(0, len(all_bytes), _MAX_FRAME_BYTES):
            frame = all_bytes[offset : offset + _MAX_FRAME_BYTES]
            length = len(frame).to_bytes(_LENGTH_BYTES, "big")
            self._connection.sendall(b"".join([length, self._sign_next(frame), frame]))
        return len(all_bytes)

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            self._unread = memoryview(self._receive_frame())
        count = min(len(buffer), len(self._unread))
        buffer[:count] = self._unread[:count]
        self._unread = self._unread[count:]
        return count

    def _receive_frame(self) -> bytearray:
        header = _receive_exactly(self._connection, _LENGTH_BYTES + _HMAC_BYTES)
        length = int.from_bytes(header[:_LENGTH_BYTES], "big")
        if length <= _MAX_FRAME_BYTES:
            frame = _receive_exactly(self._connection, length)
            if hmac.compare_digest(header[_LENGTH_BYTES:], self._sign_next(frame)):
                return frame
        raise ConnectionError("a message was changed on its way")

    def _sign_next(self, frame: memoryview | bytearray) -> bytes:
        """Count a frame, and return its HMAC."""
        self._frame_count += 1
        code = hmac.new(self._key, self._frame_count.to_bytes(_COUNTER_BYTES, "big"), "sha256")
        code.update(frame)
        return code.digest()


class Link:
    """Carries pickled tuples over a connected socket, which it takes over.

    A cut cable shows as an `OSError` from `receive` after `LOST_SECONDS`.
    """

    def __init__(self, connection: socket.socket, secret: bytes, listening: bool) -> None:
        self._connection = connection
        self.local_address = str(connection.getsockname()[0])
        """The address at which the other machine reaches this one."""
        deadline = threading.Timer(_HANDSHAKE_SECONDS, self._hang_up)
        try:
            _set_socket_options(connection)
            deadline.start()
            keys = _shake_hands(connection, secret, listening)
        except OSError:
            connection.close()
            raise
        finally:
            deadline.cancel()

        self._reader = io.BufferedReader(_AuthenticatedStream(connection, keys.receiving))
        self._outgoing: queue.SimpleQueue[tuple[Any, ...] | None] = queue.SimpleQueue()
        writer = _AuthenticatedStream(connection, keys.sending)
        threading.Thread(target=self._write_messages, args=(writer,), daemon=True).start()

    def send(self, *message: Any) -> None:
        """Queue a message. This never blocks or fails: `receive` tells of a lost link."""
        self._outgoing.put(message)

    def receive(self) -> tuple[Any, ...]:
        """Wait for the next message and return it."""
        message: tuple[Any, ...] = pickle.load(self._reader)
        return message

    def close(self) -> None:
        """Close the connection once the queued messages have been sent."""
        self._outgoing.put(None)

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write_messages(self, writer: _AuthenticatedStream) -> None:
        with suppress(OSError):
            while (message := self._outgoing.get()) is not None:
                pickle.dump(message, writer, pickle.HIGHEST_PROTOCOL)
                del message  # it may be large, and must not stay while this thread waits
        self._hang_up()
        self._connection.close()
