"""Plan files. They are read and written in one folder, and nowhere else."""

import json
import re
from itertools import count
from pathlib import Path

import folder_paths

from ....core.base.plan_format import MAX_CHARACTERS, read
from ....core.optimizations.fast_attention.plan import AttentionPlan
from ....core.optimizations.step_cache.plan import Plan

_NAME = re.compile(r"\w[\w .,()+-]{0,99}")
_DEVICES = re.compile(
    r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE
)  # on Windows these are no files


def folder() -> Path:
    return Path(folder_paths.get_user_directory(), "blockstride", "plans").resolve()


def names() -> list[str]:
    """A link that leads out of the folder is not among them."""
    files = [
        path for path in folder().glob("*") if path.suffix.lower() == ".json" and path.is_file()
    ]
    return sorted(path.name for path in files if path.resolve().parent == folder())


def _stem(name: str) -> str:
    return re.sub(r"\.json$", "", name.strip(" \t\r\n\ufeff"), flags=re.IGNORECASE)


def checked(name: str) -> str:
    """A name to save under, without its ending."""
    if not _NAME.fullmatch(_stem(name)) or _DEVICES.fullmatch(_stem(name)):
        raise ValueError(
            f"{name[:120]!r} can't name a plan. Use up to 100 letters, digits, spaces and . , ( ) + - _ with no folder."
        )
    return _stem(name)


def load(name: str) -> Plan | AttentionPlan:
    alike = [other for other in names() if _stem(other).casefold() == _stem(name).casefold()]
    if not alike:
        raise ValueError(
            f"There is no plan {name[:120]!r} in user/blockstride/plans. Copy it there, or tune again."
        )
    name = min(alike, key=lambda other: _stem(other) != _stem(name))
    with (folder() / name).open("rb") as file:
        data = file.read(4 * MAX_CHARACTERS + 8)
    try:
        text = data.decode(json.detect_encoding(data), "replace")
        return (
            AttentionPlan.from_json(text) if "attention" in read(text)[1] else Plan.from_json(text)
        )
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None


def save(name: str, plan: Plan | AttentionPlan) -> str:
    """Returns the file's name. Another plan of that name stays, and this one gets a number."""
    folder().mkdir(parents=True, exist_ok=True)
    data, copies = plan.to_json().encode(), count(1)
    while True:
        path = (
            folder()
            / f"{checked(name)}{f' ({number})' if (number := next(copies)) > 1 else ''}.json"
        )
        try:
            with path.open("xb") as file:
                file.write(data)
            return path.name
        except FileExistsError:
            if (
                path.name in names()
                and path.stat().st_size == len(data)
                and path.read_bytes() == data
            ):
                return path.name


def text_of(typed: str) -> str:
    """What a `plan` input holds is the plan itself, or the name of a saved one."""
    return load(typed).to_json() if _NAME.fullmatch(_stem(typed)) else typed
