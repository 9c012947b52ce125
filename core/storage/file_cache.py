"""A folder of large files that can be made again, within a limit of bytes.

Beside each file stands its *record*, with its checksum. The record's time is that of its last use.
Several processes may share the folder. Only files that are named as ours are ever touched.
"""

import errno
import json
import os
import re
import shutil
import zlib
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock

from ..base.errors import CannotBake
from ..base.wording import size

KEY_LENGTH = 32
"""The hexadecimal digits in a key."""
_OUR_NAME = re.compile(rf"blockstride-([0-9a-f]{{{KEY_LENGTH}}})\.(safetensors|json|draft)")
_SPARE_DISK_BYTES = 1 << 30
"""This much stays free, so that ComfyUI can still save its pictures."""
_READ_BYTES = 1 << 24
_MAX_RECORD_BYTES = 1 << 16
_LOCK_POLL_SECONDS = 0.1

Facts = dict[str, Any]
"""What the writer of a file wants to be told when it is used again."""


class CachedFile(NamedTuple):
    path: Path
    facts: Facts
    is_new: bool


class FileCache:
    def __init__(self, folder: Path, limit_bytes: int, poll: Callable[[], None]) -> None:
        """`poll` is called during all long work, and may raise to stop it."""
        self._folder = folder
        self._limit_bytes = limit_bytes
        self._poll = poll

    def get(
        self,
        key: str,
        expected_bytes: int,
        write: Callable[[BinaryIO], Facts],
        in_use: Container[Path] = (),
    ) -> CachedFile:
        """Return the file of this key. If it is missing or damaged, `write` makes it first.

        The files `in_use` are not dropped to make room.
        """
        cached = self._find(key)
        if cached:
            return cached
        with self._locked():
            # Another process may have made it while this one waited.
            return self._find(key) or self._make(key, expected_bytes, write, in_use)

    def discard(self, key: str) -> None:
        """Delete a file and its record."""
        self._file(key).unlink(missing_ok=True)
        self._record(key).unlink(missing_ok=True)

    def _file(self, key: str) -> Path:
        return self._folder / f"blockstride-{key}.safetensors"

    def _record(self, key: str) -> Path:
        return self._file(key).with_suffix(".json")

    def _find(self, key: str) -> CachedFile | None:
        try:
            with self._record(key).open("rb") as file:
                record = json.loads(file.read(_MAX_RECORD_BYTES))
            facts = dict(record["facts"])
            if record["checksum"] != self._checksum(self._file(key), facts):
                return None
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            return None
        with suppress(OSError):  # the folder may be read-only
            self._record(key).touch()
        return CachedFile(self._file(key), facts, is_new=False)

    def _make(
        self,
        key: str,
        expected_bytes: int,
        write: Callable[[BinaryIO], Facts],
        in_use: Container[Path],
    ) -> CachedFile:
        self.discard(key)
        self._remove_leftovers()
        self._make_room(expected_bytes, in_use)
        if shutil.disk_usage(self._folder).free < expected_bytes + _SPARE_DISK_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        draft = self._file(key).with_suffix(".draft")
        try:
            with draft.open("wb") as file:
                facts = write(file)
            self._make_room(draft.stat().st_size, in_use)
            record = {"checksum": self._checksum(draft, facts), "facts": facts}
            self._record(key).write_text(json.dumps(record), "utf-8")
            draft.replace(self._file(key))
        finally:
            draft.unlink(missing_ok=True)
        return CachedFile(self._file(key), facts, is_new=True)

    def _our_files(self, suffix: str) -> dict[str, Path]:
        """Return the files of ours that have this suffix, by their keys."""
        matches = {path: _OUR_NAME.fullmatch(path.name) for path in self._folder.glob(f"*{suffix}")}
        return {match[1]: path for path, match in matches.items() if match}

    def _remove_leftovers(self) -> None:
        """Delete what killed writers have left, and the records of files that a user deleted."""
        for draft in self._our_files(".draft").values():
            draft.unlink()
        for key, record in self._our_files(".json").items():
            if not self._file(key).exists():
                record.unlink()

    def _make_room(self, needed_bytes: int, in_use: Container[Path]) -> None:
        """Drop the least recently used files until a new one fits, or raise `CannotBake`."""
        files = self._our_files(".safetensors")
        sizes = {key: path.stat().st_size for key, path in files.items()}
        unused = [key for key, path in files.items() if path not in in_use]
        excess = sum(sizes.values()) + needed_bytes - self._limit_bytes
        if excess <= sum(sizes[key] for key in unused):
            for key in sorted(unused, key=self._last_use):
                if excess > 0:
                    with suppress(PermissionError):  # Windows keeps a file that is mapped
                        self.discard(key)
                        excess -= sizes[key]
        if excess > 0:
            raise CannotBake(
                "bake_folder_full",
                f"its {size(needed_bytes)}, with any baked models that are in use, exceed the "
                f"folder's limit of {size(self._limit_bytes)}, which BLOCKSTRIDE_BAKE_GB sets",
            )

    def _last_use(self, key: str) -> int:
        record = self._record(key)
        return record.stat().st_mtime_ns if record.exists() else 0

    def _checksum(self, path: Path, facts: Facts) -> int:
        checksum = zlib.crc32(json.dumps(facts).encode())
        with path.open("rb") as file:
            while chunk := file.read(_READ_BYTES):
                checksum = zlib.crc32(chunk, checksum)
                self._poll()
        return checksum

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(str(self._folder / "blockstride.lock"))
        while not lock.is_locked:
            self._poll()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=_LOCK_POLL_SECONDS)
        try:
            yield
        finally:
            lock.release()
