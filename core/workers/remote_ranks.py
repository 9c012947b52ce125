"""Lets other machines' devices join a pool. It is used only if the operator has asked for it.

The other side of each connection is agent.py.
"""

import logging
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ..comm.rendezvous import c10d
from .link import Link, Refused
from .messages import ENDED, FORWARD_REQUEST, KILL_RANK, START_RANK, Deliver, StartMessage
from .settings import Address

_MAX_HANDSHAKES = 64  # at one time
_ANY_PORT = 0


class RemoteDevice:
    """A device of another machine, whose agent runs one rank after another there.

    Once started, it has the methods of a `Process`.
    """

    def __init__(self, device: str, link: Link) -> None:
        self.device = device
        self.facts: dict[str, Any] = {}
        """What the host has learnt about the device."""
        self._link = link
        self._launch_number = 0
        """Counts the ranks, so that late messages from a killed one can be ignored."""
        self._why_lost = ""
        self._deliver: Deliver | None = None

    @property
    def is_free(self) -> bool:
        """Whether no rank is running on the device."""
        return self._deliver is None

    def start(self, start: StartMessage, deliver: Deliver) -> None:
        """Have the agent start a rank, whose messages will go to `deliver`."""
        self._launch_number += 1
        self._deliver = deliver
        self._link.send(START_RANK, self._launch_number, start)
        if self._why_lost:
            deliver((ENDED, self._why_lost))

    def send(self, message: Any) -> None:
        """Queue a message for the rank."""
        self._link.send(FORWARD_REQUEST, self._launch_number, message)

    def kill(self) -> None:
        """Have the agent kill the rank."""
        self._deliver = None
        self._link.send(KILL_RANK, self._launch_number, None)

    def wait(self, seconds: float) -> None:
        """Return at once. The agent waits for a rank's end before it starts the next."""

    def listen(self) -> None:
        """Deliver the ranks' messages until the link is lost, which raises an `OSError`."""
        while True:
            launch_number, message = self._link.receive()
            # Another thread may kill the rank at any time, so `_deliver` is read only once.
            if launch_number == self._launch_number and (deliver := self._deliver):
                deliver(message)

    def mark_lost(self, cause: str) -> None:
        """Report the end of the running rank, and of any that is started later."""
        self._why_lost = cause
        if deliver := self._deliver:
            deliver((ENDED, cause))


class RemoteRankServer:
    """Listens for agents, and keeps the list of the devices that they offer."""

    def __init__(self, address: Address, secret: bytes, versions: Mapping[str, str]) -> None:
        """Start to listen. A machine may join if it has the same secret and `versions`."""
        self.address = address
        self.joined_devices: list[RemoteDevice] = []
        """Other threads change this list, so copy it before iterating."""
        self._secret = secret
        self._versions = versions
        self._handshake_slots = threading.Semaphore(_MAX_HANDSHAKES)
        listener = self._listen_on(address.port)
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()

    def find_free(self, device: str) -> RemoteDevice | None:
        """Return the free device of this name that has joined last, if there is one."""
        for remote_device in reversed(list(self.joined_devices)):
            if remote_device.device == device and remote_device.is_free:
                return remote_device
        return None

    def make_store(self) -> Any:
        """Return a new `TCPStore`, in which one pool's ranks find each other.

        It is given its socket, since left to itself it would listen on every interface.
        """
        listener = self._listen_on(_ANY_PORT)
        port = listener.getsockname()[1]
        return c10d.TCPStore(
            self.address.host,
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def _listen_on(self, port: int) -> socket.socket:
        family = socket.AF_INET6 if ":" in self.address.host else socket.AF_INET
        return socket.create_server((self.address.host, port), family=family)

    def _accept(self, listener: socket.socket) -> None:
        """Give each caller a thread, which releases its slot after the handshake."""
        while True:
            self._handshake_slots.acquire()
            try:
                threading.Thread(target=self._admit, args=listener.accept(), daemon=True).start()
            except OSError:
                self._handshake_slots.release()

    def _admit(self, connection: socket.socket, caller_address: tuple[Any, ...]) -> None:
        """Check a caller's secret and versions, and serve its device until the link is lost."""
        caller = caller_address[0]
        try:
            link = Link(connection, self._secret, listening=True)
        except Refused as error:
            _log_refusal(caller, str(error))
            return
        except OSError:
            _log_refusal(caller, "it did not prove that it has the secret")
            return
        finally:
            self._handshake_slots.release()

        with suppress(OSError):
            device, versions = link.receive()
            refusal = self._describe_differences(versions)
            link.send(refusal)
            if refusal:
                _log_refusal(caller, refusal)
            else:
                self._serve(RemoteDevice(device, link))
        link.close()

    def _describe_differences(self, versions: Mapping[str, str]) -> str:
        """Return how a caller's versions differ from the host's, or "" if they don't."""
        return " and ".join(
            f"its {name} is {versions.get(name)}, and the host's is {host_version}"
            for name, host_version in self._versions.items()
            if versions.get(name) != host_version
        )

    def _serve(self, remote_device: RemoteDevice) -> None:
        self.joined_devices.append(remote_device)
        logging.info("Blockstride: %s has joined.", remote_device.device)
        try:
            remote_device.listen()
        except OSError as error:
            self.joined_devices.remove(remote_device)
            logging.warning("Blockstride: %s has left (%s).", remote_device.device, error)
            remote_device.mark_lost(f"the link to its machine was lost ({error})")


@lru_cache(256)  # so that a caller who keeps trying is logged once
def _log_refusal(caller: str, reason: str) -> None:
    logging.warning("Blockstride refused a connection from %s, because %s.", caller, reason)
