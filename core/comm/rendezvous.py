"""How the ranks of a group find each other, and what carries their data."""

import hashlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist

from .devices import GLOO, NCCL, NO_P2P, SHARED, machine_of, on_its_machine

PATIENCE = timedelta(hours=1)  # the host notices a lost rank; a slow one must not trip this


def transport(devices: Sequence[str], first: str = NCCL) -> str:
    """The best that suits these devices, where those before the `first` are ruled out."""
    on_cards = all(on_its_machine(device).startswith("cuda") for device in devices)
    if (
        first in (NCCL, NO_P2P)
        and on_cards
        and len(set(devices)) == len(devices)
        and dist.is_nccl_available()
    ):
        return first
    return SHARED if first != GLOO and len(set(map(machine_of, devices))) == 1 else GLOO


class FolderStore(dist.Store):  # type: ignore[name-defined, misc]
    """torch's `FileStore` opens its file in Windows' ANSI code page, which not every user's name fits."""

    def __init__(self, folder: str, prefix: str) -> None:
        super().__init__()
        self._folder, self._prefix = folder, prefix

    def _file(self, key: str) -> Path:
        return Path(self._folder, hashlib.sha256(f"{self._prefix}/{key}".encode()).hexdigest()[:32])

    def set(self, key: str, value: str | bytes) -> None:
        draft = self._file(key).with_suffix(".draft")
        draft.write_bytes(value.encode() if isinstance(value, str) else value)
        draft.replace(self._file(key))

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._file(key).read_bytes()

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._file(key).exists() for key in keys)

    def wait(self, keys: Sequence[str], timeout: timedelta = PATIENCE) -> None:
        deadline = time.monotonic() + timeout.total_seconds()
        while not self.check(keys):
            if time.monotonic() > deadline:
                raise TimeoutError("another rank did not come")
            time.sleep(0.005)


@dataclass(frozen=True)
class Meeting:
    folders: Sequence[str] = ()
    """For those on the host's machine, which then talk over loopback."""
    network: tuple[str, int, str] | None = None
    """For a group with others: the address and port of the host's store, and this rank's own address."""
    store: Any = None
    """For processes that torchrun started: its store. The last of `network` is still their own address."""
    first: str = NCCL

    def store_for(self, devices: Sequence[str], name: str) -> Any:
        c10d, store = cast(Any, dist), self.store
        if store is None and self.network and any(map(machine_of, devices)):
            store = c10d.TCPStore(*self.network[:2], timeout=PATIENCE)
        elif store is None and transport(devices, self.first) in (
            NCCL,
            NO_P2P,
        ):  # its threads must need no Python
            store = c10d.FileStore(os.path.join(self.folders[-1], "store"), -1)
        return (
            FolderStore(self.folders[-1], name) if store is None else c10d.PrefixStore(name, store)
        )

    def address(self, devices: Sequence[str]) -> str:
        return self.network[2] if self.network and any(map(machine_of, devices)) else "127.0.0.1"

    @property
    def shared_folders(self) -> Sequence[str]:
        return self.folders or ("/dev/shm", tempfile.gettempdir())
