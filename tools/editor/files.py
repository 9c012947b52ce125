"""Reads and writes workflow files: JSON, and the PNG pictures that ComfyUI saves."""

import json
import os
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .graph import NotAWorkflow
from .rules import Changes

MAX_BYTES, MAX_PICTURE_BYTES, MAX_DEPTH = 50_000_000, 500_000_000, 100
_PNG = b"\x89PNG\r\n\x1a\n"
_KEYS = b"workflow", b"prompt"
Edit = Callable[[Any], Changes]


def parsed(text: bytes) -> Any:
    """In UTF-8, 16 or 32, with or without a byte order mark."""
    too_deep = NotAWorkflow(f"it is nested more than {MAX_DEPTH} levels deep")
    if len(text) > MAX_BYTES:
        raise NotAWorkflow(f"it is larger than {MAX_BYTES:,} bytes")
    try:
        layer = [data := json.loads(text)]
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise NotAWorkflow("it is neither a PNG nor text in UTF-8 or UTF-16") from None
    except ValueError as error:
        raise NotAWorkflow(f"it is not valid JSON ({error})") from None
    for _ in range(MAX_DEPTH + 1):
        inside = (
            one.values() if isinstance(one, dict) else one
            for one in layer
            if isinstance(one, dict | list)
        )
        if not (layer := [item for items in inside for item in items]):
            return data
    raise too_deep


def edit_file(source: Path, target: Path, edit: Edit) -> Changes:
    """The target is written whole or not at all, and may be the source."""
    with source.open("rb") as file:
        start = file.read(len(_PNG))
        limit = MAX_PICTURE_BYTES if start == _PNG else MAX_BYTES
        if (
            os.fstat(file.fileno()).st_size > limit
            or len(content := start + file.read(limit)) > limit
        ):
            raise NotAWorkflow(f"it is larger than {limit:,} bytes")
    as_picture = target.suffix.lower() == ".png"
    if as_picture and start != _PNG:
        raise ValueError(
            f"{source} holds no picture to save as {target}. Give the output the ending .json."
        )
    content, changes = (
        _in_picture(content, edit, as_picture) if start == _PNG else _in_text(content, edit)
    )
    if target.exists() and not target.is_file():  # such as /dev/stdout
        target.write_bytes(content)
        return changes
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
    return changes


def _in_text(text: bytes, edit: Edit, only_ascii: bool = False) -> tuple[bytes, Changes]:
    """The result is in UTF-8, and indented as the text was."""
    changes = edit(data := parsed(text))
    opening = re.search(rb"\{\r?\n([ \t]*)", text[:400].replace(b"\0", b""))
    indent = opening[1].decode() if opening else None
    written = json.dumps(data, ensure_ascii=only_ascii, indent=indent) + "\n" * bool(opening)
    return written.encode(
        "utf-8", "backslashreplace"
    ), changes  # half a surrogate pair becomes its JSON escape


def _in_picture(picture: bytes, edit: Edit, as_picture: bool) -> tuple[bytes, Changes]:
    """ComfyUI saves both formats in a picture. Both are changed, and the canvas's is reported and exported."""
    parts, found = [_PNG], {}
    for kind, whole in _chunks(picture):
        key, _, rest = (
            whole[8:-4].partition(b"\0")
            if kind in (b"tEXt", b"zTXt", b"iTXt", b"comf")
            else (b"",) * 3
        )
        if key in _KEYS and key not in found:
            text, changes = found[key] = _in_text(_text(kind, rest), edit, only_ascii=as_picture)
            body = (kind if kind == b"comf" else b"tEXt") + key + b"\0" + text
            if changes.changed:
                whole = (
                    struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
                )
        parts.append(whole)
    if not found:
        raise NotAWorkflow("the picture holds none. Editors and websites strip it")
    text, changes = next(found[key] for key in _KEYS if key in found)
    return b"".join(parts) if as_picture else text, changes


def _chunks(picture: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each one's kind and all its bytes. What follows the last comes with it."""
    at = len(_PNG)
    while (kind := picture[at + 4 : at + 8]) != b"IEND":
        end = at + 12 + int.from_bytes(picture[at : at + 4], "big")
        if end > len(picture) or not kind.isalpha():
            raise NotAWorkflow("the picture is cut off or damaged")
        yield kind, picture[at:end]
        at = end
    yield kind, picture[at:]


def _text(kind: bytes, rest: bytes) -> bytes:
    packed = kind == b"zTXt" or (kind == b"iTXt" and rest[:1] == b"\1")
    text = (
        rest[1:] if kind == b"zTXt" else rest[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else rest
    )
    try:
        text = zlib.decompressobj().decompress(text, MAX_BYTES + 1) if packed else text
    except zlib.error:
        raise NotAWorkflow("the picture is cut off or damaged") from None
    try:
        text.decode()
    except UnicodeDecodeError:  # the standard has Latin-1 here, but many programs write UTF-8
        return text.decode("latin-1").encode()
    return text
