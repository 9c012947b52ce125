"""Blocks of memory that the host and its ranks can both map, by name.

A block's name is a file's path, except on Windows, where it is the tag of an anonymous mapping.
"""

import mmap
import os
import sys
import tempfile
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial


def private_folders() -> list[str]:
    """Make folders that only this user can read: one in RAM, if possible, then one on disk."""
    prefix = f"blockstride-{os.getpid()}-"
    folders = []
    with suppress(OSError):
        folders.append(tempfile.mkdtemp(prefix=prefix, dir="/dev/shm"))
    folders.append(tempfile.mkdtemp(prefix=prefix))
    return folders


def attach(name: str, size: int, private: bool = False) -> mmap.mmap:
    """Map an existing block. A `private` mapping is copy-on-write."""
    access = mmap.ACCESS_COPY if private else mmap.ACCESS_WRITE
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name, access=access)
    with open(name, "r+b") as file:
        return mmap.mmap(file.fileno(), size, access=access)


def create(folders: Sequence[str], size: int) -> tuple[str, mmap.mmap]:
    """Make a block, and return its name and its mapping.

    It goes into the first folder with enough space: in Docker, /dev/shm holds only 64 MB.
    """
    name = f"blockstride-{uuid.uuid4().hex}"
    if sys.platform == "win32":
        return name, attach(name, size)
    for folder in folders:
        path = os.path.join(folder, name)
        try:
            _create_file(path, size)
            return path, attach(path, size)
        except OSError:
            remove(path)
    raise OSError(
        f"There is no room for {size / 1e6:.0f} MB of shared memory in {' or '.join(folders)}."
    )


def _create_file(path: str, size: int) -> None:
    with open(path, "xb", opener=partial(os.open, mode=0o600)) as file:
        file.truncate(size)
        if sys.platform == "linux":
            # Unless the space is reserved, a full file system shows only as a fatal SIGBUS.
            os.posix_fallocate(file.fileno(), 0, size)


def remove(name: str) -> None:
    """Have a block freed once its last mapping closes. Windows does that unasked."""
    if sys.platform != "win32":
        with suppress(FileNotFoundError):
            os.unlink(name)
