"""Replaces a stored file in one step, so that no reader sees half of it."""

import glob
import os
from contextlib import suppress
from pathlib import Path

import psutil


def replace_text(file: Path, text: str) -> None:
    """Write `text` to a draft beside `file`, and then put the draft in its place."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.{os.getpid()}.draft")
    try:
        draft.write_text(text, "utf-8")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def remove_abandoned(file: Path) -> None:
    """Delete the drafts of `file` whose writers were killed before they had finished."""
    for draft in file.parent.glob(f"{glob.escape(file.name)}.*.draft"):
        writer_pid = draft.suffixes[-2].removeprefix(".")
        if writer_pid.isdecimal() and not psutil.pid_exists(int(writer_pid)):
            with suppress(OSError):  # the folder may be read-only
                draft.unlink()
