"""Keeps measurements and proofs in a JSON file that several processes may share."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import drafts

_MAX_BYTES = 1 << 24
_unwritten: dict[Path | None, dict[str, Any]] = {}
"""The entries of each file that could not be written. They last as long as the process."""


class JsonStore:
    """A JSON object on disk whose entries can all be made again, so a damaged file
    counts as empty.
    """

    def __init__(
        self, file: Path | None, max_entries: int | None = None, indent: int | None = None
    ) -> None:
        """Without a `file`, entries stay in memory.

        Beyond `max_entries`, the oldest are dropped.
        """
        self._file = file
        self._max_entries = max_entries
        self._indent = indent

    def read(self) -> dict[str, Any]:
        """Return all entries as they are now."""
        return self._read_file() | _unwritten.get(self._file, {})

    def update(self, entries: Mapping[str, Any]) -> None:
        """Add or replace these entries, and keep those that other processes have written."""
        unwritten = _unwritten.setdefault(self._file, {})
        unwritten.update(entries)
        if self._file is None:
            return
        others = [(key, entry) for key, entry in self._read_file().items() if key not in entries]
        oldest_first = [*others, *entries.items()]
        kept = oldest_first[-self._max_entries :] if self._max_entries else oldest_first
        with suppress(OSError):  # the folder may be read-only, or the disk full
            drafts.replace_text(self._file, json.dumps(dict(kept), indent=self._indent))
            for key in entries:
                del unwritten[key]

    def _read_file(self) -> dict[str, Any]:
        if self._file is None:
            return {}
        drafts.remove_abandoned(self._file)
        with suppress(OSError, ValueError, RecursionError), self._file.open("rb") as file:
            entries = json.loads(file.read(_MAX_BYTES))
            if isinstance(entries, dict):
                return entries
        return {}
