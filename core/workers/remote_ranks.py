"""Where other machines' devices join a pool. It exists only if the operator has asked for it."""

import logging
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch.distributed as dist

from .link import Link, Refused
from .process import Deliver
from .settings import Address

_CALLERS = 64  # that may be proving themselves at once


class Seat:
    """A device of another machine. Its agent runs one rank after another there, as a `Process` would here."""

    def __init__(self, device: str, link: Link) -> None:
        self.device, self._link = device, link
        self.facts: dict[str, Any] = {}
        """What the host has learnt about the device."""
        self._run, self._lost = 0, ""
        self._deliver: Deliver | None = None

    @property
    def free(self) -> bool:
        return self._deliver is None

    def start(self, start: dict[str, Any], deliver: Deliver) -> "Seat":
        self._run += 1
        self._deliver = deliver
        self._link.send("start", self._run, start)
        if self._lost:
            deliver(("ended", self._lost))
        return self

    def send(self, message: Any) -> None:
        self._link.send("job", self._run, message)

    def kill(self) -> None:
        self._deliver = None
        self._link.send("kill", self._run, None)

    def wait(self, seconds: float) -> None:
        """The agent does, before it starts the next."""

    def listen(self) -> None:
        """Until the link is lost."""
        while True:
            run, message = self._link.receive()
            if run == self._run and (deliver := self._deliver):
                deliver(message)

    def lose(self, cause: str) -> None:
        self._lost = cause
        if deliver := self._deliver:
            deliver(("ended", cause))


class Lobby:
    def __init__(self, address: Address, secret: bytes, versions: Mapping[str, str]) -> None:
        """A machine may join if it has the same `versions`."""
        self.address, self._secret, self._versions = address, secret, versions
        self.seats: list[Seat] = []
        self._callers = threading.Semaphore(_CALLERS)
        threading.Thread(
            target=self._accept, args=(self._bound(address.port),), daemon=True
        ).start()

    def _bound(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.address.host else socket.AF_INET
        return socket.create_server((self.address.host, port), family=family)

    def store(self) -> Any:
        """Where one pool's ranks find each other. Left to itself, torch would listen on every interface."""
        listener, kind = self._bound(0), vars(dist)["TCPStore"]
        port = listener.getsockname()[1]
        return kind(
            self.address.host,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _accept(self, listener: socket.socket) -> None:
        while self._callers.acquire():
            try:
                threading.Thread(target=self._greet, args=listener.accept(), daemon=True).start()
            except OSError:
                self._callers.release()

    def _greet(self, connection: socket.socket, peer: Any) -> None:
        try:
            link = Link(connection, self._secret, listening=True)
        except OSError as error:
            _refuse(
                peer[0],
                str(error)
                if isinstance(error, Refused)
                else "it did not prove that it has the secret",
            )
            return
        finally:
            self._callers.release()
        with suppress(OSError):
            device, versions = link.receive()
            other = [name for name, ours in self._versions.items() if versions.get(name) != ours]
            why = " and ".join(
                f"its {n} is {versions.get(n)}, and the host's is {self._versions[n]}"
                for n in other
            )
            link.send(why)
            _refuse(peer[0], why) if why else self._serve(Seat(device, link))
        link.close()

    def _serve(self, seat: Seat) -> None:
        self.seats.append(seat)
        logging.info("Blockstride: %s has joined.", seat.device)
        try:
            seat.listen()
        except OSError as error:
            self.seats.remove(seat)
            logging.warning("Blockstride: %s has left (%s).", seat.device, error)
            seat.lose(f"the link to its machine was lost ({error})")


@lru_cache(256)  # so that it is said once
def _refuse(peer: str, why: str) -> None:
    logging.warning("Blockstride refused a connection from %s, because %s.", peer, why)
