"""How the ranks of a group find each other, and which transport carries their data."""

import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from .devices import GLOO, NCCL, NO_P2P, SHARED, machine_of, without_machine

c10d: Any = dist
"""`torch.distributed`, for the classes that its type stubs leave out."""

LOOPBACK = "127.0.0.1"
TIMEOUT = timedelta(hours=1)
"""How long ranks wait for each other. It is long, since the host notices a lost rank itself."""

_POLL_SECONDS = 0.005
_ANY_NUMBER_OF_USERS = -1


def transport(devices: Sequence[str], first: str = NCCL) -> str:
    """Return the best transport for these devices. Those before `first` are ruled out."""
    all_cuda = all(without_machine(device).startswith("cuda") for device in devices)
    all_distinct = len(set(devices)) == len(devices)
    if first in (NCCL, NO_P2P) and all_cuda and all_distinct and dist.is_nccl_available():
        return first
    machines = {machine_of(device) for device in devices}
    if first != GLOO and len(machines) == 1:
        return SHARED
    return GLOO


class Store(Protocol):
    """The part of `torch.distributed.Store` that is used here."""

    def set(self, key: str, value: str) -> None:
        """Publish a value."""

    def get(self, key: str) -> bytes:
        """Wait until some rank has published this key, and return its value."""


class FolderStore(dist.Store):  # type: ignore[name-defined, misc]
    """A store with one file for each key.

    torch's `FileStore` opens its file in Windows' ANSI code page, which not every user's name fits.
    """

    def __init__(self, folder: str, prefix: str) -> None:
        super().__init__()
        self._folder = folder
        self._prefix = prefix

    def _file(self, key: str) -> Path:
        digest = hashlib.sha256(f"{self._prefix}/{key}".encode()).hexdigest()
        return Path(self._folder, digest[:32])

    def set(self, key: str, value: str | bytes) -> None:
        file = self._file(key)
        draft = file.with_suffix(".draft")  # a reader must never see half a value
        draft.write_bytes(value.encode() if isinstance(value, str) else value)
        draft.replace(file)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._file(key).exists() for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta = TIMEOUT) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError("another rank did not come")
            time.sleep(_POLL_SECONDS)


class Network(NamedTuple):
    """The addresses that a rank needs for a group that spans machines."""

    store_host: str
    store_port: int
    local_address: str
    """Where the other machines reach this rank."""


@dataclass(frozen=True)
class Rendezvous:
    """All that a rank knows about where to meet the others."""

    folders: Sequence[str] = ()
    """The pool's private folders, for ranks on the host's machine, which talk over loopback."""
    network: Network | None = None
    """The addresses for groups with ranks on other machines."""
    store: Store | None = None
    """torchrun's store, if it started the ranks. Then only `network.local_address` is used."""
    first_transport: str = NCCL

    def store_for(self, devices: Sequence[str], name: str) -> Store:
        """Return a store that belongs to the group of this name alone."""
        if self.store is not None:
            shared_store = self.store
        elif self.network and _has_remote(devices):
            host, port = self.network.store_host, self.network.store_port
            shared_store = c10d.TCPStore(host, port, timeout=TIMEOUT)
        elif transport(devices, self.first_transport) in (NCCL, NO_P2P):
            # NCCL's threads use the store, and must need no Python.
            path = os.path.join(self.folders[-1], "store")
            shared_store = c10d.FileStore(path, _ANY_NUMBER_OF_USERS)
        else:
            return FolderStore(self.folders[-1], name)
        group_store: Store = c10d.PrefixStore(name, shared_store)
        return group_store

    def local_address(self, devices: Sequence[str]) -> str:
        """Return the address at which the ranks on these devices reach this one."""
        if self.network and _has_remote(devices):
            return self.network.local_address
        return LOOPBACK

    @property
    def shared_folders(self) -> Sequence[str]:
        """The folders in which to make shared memory, best first."""
        return self.folders or ("/dev/shm", tempfile.gettempdir())


def _has_remote(devices: Sequence[str]) -> bool:
    return any(machine_of(device) for device in devices)
