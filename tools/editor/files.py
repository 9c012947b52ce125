"""Reads and writes workflow files: JSON, and the PNG pictures that ComfyUI saves."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from . import png
from .changes import Changes
from .graph import NotAWorkflow

MAX_BYTES = 50_000_000
MAX_PICTURE_BYTES = 500_000_000
MAX_DEPTH = 100
MAX_CONTAINERS = 1_000_000
MAX_VALUES = 5_000_000
_PNG_KEYWORDS = b"workflow", b"prompt"
"""ComfyUI saves the canvas's format and the API's in a picture. The first is preferred."""

Edit = Callable[[Any], Changes]
"""Changes a parsed workflow in place."""


class _Edited(NamedTuple):
    content: bytes
    changes: Changes


def parsed(text: bytes) -> Any:
    """Return the JSON in a text of UTF-8, 16 or 32, with or without a byte order mark."""
    too_deep = NotAWorkflow(f"it is nested more than {MAX_DEPTH} levels deep")
    if len(text) > MAX_BYTES:
        raise NotAWorkflow(f"it is larger than {MAX_BYTES:,} bytes")
    # Counting is quick, while parsing would take thirty times the text's size in memory.
    if text.count(b"[") + text.count(b"{") > MAX_CONTAINERS:
        raise NotAWorkflow(f"it has more than {MAX_CONTAINERS:,} lists and objects")
    if text.count(b",") > MAX_VALUES:
        raise NotAWorkflow(f"it has more than {MAX_VALUES:,} values")
    try:
        data = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise NotAWorkflow("it is neither a PNG nor text in UTF-8 or UTF-16") from None
    except ValueError as error:
        raise NotAWorkflow(f"it is not valid JSON ({error})") from None
    if _is_too_deep(data):
        raise too_deep
    return data


def edit_file(source: Path, target: Path, edit: Edit) -> Changes:
    """Edit the workflow in a file.

    The target is written whole or not at all, and may be the source.
    """
    content = _read(source)
    is_picture = content.startswith(png.SIGNATURE)
    wants_picture = target.suffix.lower() == ".png"
    if wants_picture and not is_picture:
        raise ValueError(
            f"{source} holds no picture to save as {target}. Give the output the ending .json."
        )
    edited = (
        _edit_picture(content, edit, wants_picture) if is_picture else _edit_json(content, edit)
    )
    _write(target, edited.content)
    return edited.changes


def _is_too_deep(data: Any) -> bool:
    values_at_depth = [data]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for value in values_at_depth:
            if isinstance(value, dict):
                children.extend(value.values())
            elif isinstance(value, list):
                children.extend(value)
        if not children:
            return False
        values_at_depth = children
    return True


def _read(source: Path) -> bytes:
    with source.open("rb") as file:
        start = file.read(len(png.SIGNATURE))
        limit = MAX_PICTURE_BYTES if start == png.SIGNATURE else MAX_BYTES
        too_large = NotAWorkflow(f"it is larger than {limit:,} bytes")
        if os.fstat(file.fileno()).st_size > limit:
            raise too_large
        content = start + file.read(limit)
    if len(content) > limit:  # a pipe does not know its size
        raise too_large
    return content


def _write(target: Path, content: bytes) -> None:
    if target.exists() and not target.is_file():  # such as /dev/stdout
        target.write_bytes(content)
        return
    target = target.resolve()
    draft = target.with_name(f".blockstride-{os.getpid()}")
    try:
        draft.write_bytes(content)
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    except OSError as error:
        raise ValueError(f"{target} can't be written: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()


def _edit_json(text: bytes, edit: Edit, only_ascii: bool = False) -> _Edited:
    """Return the edited text in UTF-8, indented as it was."""
    data = parsed(text)
    changes = edit(data)
    beginning = text[:400].replace(b"\0", b"")  # without its zeros, UTF-16 reads as ASCII
    first_indent = re.search(rb"\{\r?\n([ \t]*)", beginning)
    if first_indent:
        written = json.dumps(data, ensure_ascii=only_ascii, indent=first_indent[1].decode()) + "\n"
    else:
        written = json.dumps(data, ensure_ascii=only_ascii)
    # Half a surrogate pair becomes its JSON escape.
    return _Edited(written.encode("utf-8", "backslashreplace"), changes)


def _edit_picture(picture: bytes, edit: Edit, wants_picture: bool) -> _Edited:
    """Edit both of a picture's workflows.

    The preferred one is reported, and is the result as JSON.
    """
    parts = [png.SIGNATURE]
    workflows: dict[bytes, _Edited] = {}
    for chunk in png.chunks(picture):
        if chunk.keyword not in _PNG_KEYWORDS or chunk.keyword in workflows:
            parts.append(chunk.raw)
            continue
        edited = _edit_json(chunk.text(MAX_BYTES + 1), edit, only_ascii=wants_picture)
        workflows[chunk.keyword] = edited
        parts.append(chunk.with_text(edited.content) if edited.changes.changed else chunk.raw)
    if not workflows:
        raise NotAWorkflow("the picture holds none. Editors and websites strip it")
    preferred = workflows[min(workflows, key=_PNG_KEYWORDS.index)]
    return _Edited(b"".join(parts), preferred.changes) if wants_picture else preferred
