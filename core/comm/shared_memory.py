"""Blocks of memory that the host and its ranks can both map, by name."""

import mmap
import os
import sys
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial


def private_folders() -> list[str]:
    """New folders that only this user can read: one in RAM, where there is such a place, then one on disk."""
    folders, prefix = [], f"blockstride-{os.getpid()}-"
    with suppress(OSError):
        folders.append(tempfile.mkdtemp(prefix=prefix, dir="/dev/shm"))
    return [*folders, tempfile.mkdtemp(prefix=prefix)]


def attach(name: str, size: int, private: bool = False) -> mmap.mmap:
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name, access=access)
    with open(name, "r+b") as file:
        return mmap.mmap(file.fileno(), size, access=access)


def create(folders: Sequence[str], size: int) -> tuple[str, mmap.mmap]:
    """Uses the first folder with room: in Docker, /dev/shm holds 64 MB."""
    name = f"blockstride-{uuid.uuid4().hex}"
    if sys.platform == "win32":
        return name, attach(name, size)
    for folder in folders:
        path = os.path.join(folder, name)
        try:
            with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
                file.truncate(size)
                if (
                    sys.platform == "linux"
                ):  # unreserved, a full file system shows only as a fatal SIGBUS
                    os.posix_fallocate(file.fileno(), 0, size)
            return path, attach(path, size)
        except OSError:
            remove(path)
    raise OSError(
        f"There is no room for {size / 1e6:.0f} MB of shared memory in {' or '.join(folders)}."
    )


def remove(name: str) -> None:
    """Frees the block once its last mapping closes. Windows does that unasked."""
    if sys.platform != "win32":
        with suppress(FileNotFoundError):
            os.unlink(name)
