"""A connection between two machines that share a secret.

Each side proves that it has the secret before the other reads anything more. After that every frame carries a code that
only they can make, so nothing is unpickled that a third party wrote. Nothing is encrypted.
"""

import hmac
import io
import os
import pickle
import queue
import socket
import threading
from contextlib import suppress
from typing import Any

LOST_SECONDS = 10
_GREETING, _CODE_BYTES, _FRAME_BYTES, _HANDSHAKE_SECONDS = b"blockstride 1\n", 32, 1 << 20, 5


class Refused(ConnectionError):
    """Trying again would not help."""


def _exactly(connection: socket.socket, count: int) -> bytearray:
    data, have = bytearray(count), 0
    while have < count:
        if not (more := connection.recv_into(memoryview(data)[have:])):
            raise ConnectionError("the other side closed the connection")
        have += more
    return data


def _keys(connection: socket.socket, secret: bytes, listening: bool) -> tuple[bytes, bytes]:
    """For sending and for receiving. The listener's proof comes second, so a stranger who calls learns nothing."""
    mine = os.urandom(_CODE_BYTES)
    connection.sendall(_GREETING + mine)
    if _exactly(connection, len(_GREETING)) != _GREETING:
        raise Refused("the other side is not this version of Blockstride")
    theirs = bytes(_exactly(connection, _CODE_BYTES))
    roles = (b"listener", b"caller") if listening else (b"caller", b"listener")

    def code(purpose: bytes) -> bytes:
        return hmac.digest(
            secret, (mine + theirs if listening else theirs + mine) + purpose, "sha256"
        )

    if not listening:
        connection.sendall(code(roles[0]))
    proved = hmac.compare_digest(_exactly(connection, _CODE_BYTES), code(roles[1]))
    if listening:
        connection.sendall(code(roles[0]) if proved else bytes(_CODE_BYTES))
    if not proved:
        raise Refused("BLOCKSTRIDE_SECRET is not the same on both machines")
    return code(roles[0] + b" sends"), code(roles[1] + b" sends")


class _Frames(io.RawIOBase):
    """One direction of a connection. Frames are numbered, so none can be repeated or left out."""

    def __init__(self, connection: socket.socket, key: bytes) -> None:
        self._connection, self._key, self._number, self._unread = (
            connection,
            key,
            0,
            memoryview(b""),
        )

    def _code(self, data: Any) -> bytes:
        self._number += 1
        code = hmac.new(self._key, self._number.to_bytes(8, "big"), "sha256")
        code.update(data)
        return code.digest()

    def readable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        whole = memoryview(data).cast("B")
        for frame in (whole[at : at + _FRAME_BYTES] for at in range(0, len(whole), _FRAME_BYTES)):
            self._connection.sendall(
                b"".join([len(frame).to_bytes(4, "big"), self._code(frame), frame])
            )
        return len(whole)

    def readinto(self, place: Any) -> int:
        if not self._unread:
            head = _exactly(self._connection, 4 + _CODE_BYTES)
            size = int.from_bytes(head[:4], "big")
            frame = _exactly(self._connection, size) if size <= _FRAME_BYTES else None
            if frame is None or not hmac.compare_digest(head[4:], self._code(frame)):
                raise ConnectionError("a message was changed on its way")
            self._unread = memoryview(frame)
        count = min(len(place), len(self._unread))
        place[:count], self._unread = self._unread[:count], self._unread[count:]
        return count


class Link:
    """Takes a connected socket over. A cut cable shows as an `OSError` after `LOST_SECONDS`."""

    def __init__(self, connection: socket.socket, secret: bytes, listening: bool) -> None:
        self._connection, self.own_address = connection, str(connection.getsockname()[0])
        deadline = threading.Timer(_HANDSHAKE_SECONDS, self._hang_up)
        try:
            connection.settimeout(None)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            options = {"NODELAY": 1, "KEEPIDLE": 1, "KEEPINTVL": 1, "KEEPCNT": LOST_SECONDS}
            for name, value in (options | {"USER_TIMEOUT": 1000 * LOST_SECONDS}).items():
                if hasattr(socket, f"TCP_{name}"):
                    connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, f"TCP_{name}"), value)
            deadline.start()
            sending, receiving = _keys(connection, secret, listening)
        except OSError:
            connection.close()
            raise
        finally:
            deadline.cancel()
        self._reader = io.BufferedReader(_Frames(connection, receiving))
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(
            target=self._write, args=(_Frames(connection, sending),), daemon=True
        ).start()

    def send(self, *message: Any) -> None:
        """Never blocks or fails: `receive` tells of a lost link."""
        self._messages.put(message)

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        """After what has been sent."""
        self._messages.put(None)

    def _hang_up(self) -> None:
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def _write(self, frames: _Frames) -> None:
        with suppress(OSError):
            while (message := self._messages.get()) is not None:
                pickle.dump(message, frames, pickle.HIGHEST_PROTOCOL)
                del message
        self._hang_up()
        self._connection.close()
