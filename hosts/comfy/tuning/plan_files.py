"""Reads and writes plan files, in one folder and nowhere else."""

import json
import re
from itertools import count
from pathlib import Path

import folder_paths

from ....core.base.plan_format import MAX_CHARACTERS, parse_plan_json
from ....core.optimizations.fast_attention.plan import AttentionPlan
from ....core.optimizations.step_cache.plan import CachePlan

_NAME = re.compile(r"\w[\w .,()+-]{0,99}")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)
_MAX_BYTES = (
    4 * MAX_CHARACTERS + 8
)  # in UTF-32 with its byte order mark, and one character too many


def folder() -> Path:
    return Path(folder_paths.get_user_directory(), "blockstride", "plans").resolve()


def names() -> list[str]:
    """Return the file names of the saved plans.

    A link that leads out of the folder is not among them.
    """
    files = [
        path for path in folder().glob("*") if path.suffix.lower() == ".json" and path.is_file()
    ]
    return sorted(path.name for path in files if path.resolve().parent == folder())


def checked(name: str) -> str:
    """Return the name without its ending, or raise `ValueError` if no plan may be
    saved under it.
    """
    stem = _stem(name)
    if not _NAME.fullmatch(stem) or _WINDOWS_DEVICE.fullmatch(stem):
        raise ValueError(
            f"{name[:120]!r} can't name a plan. Use up to 100 letters, digits, spaces and . "
            ", ( ) + - _ with no folder."
        )
    return stem


def load(name: str) -> CachePlan | AttentionPlan:
    """Read a saved plan. The name may lack its ending, or be in another case."""
    file_name = _find(name)
    with (folder() / file_name).open("rb") as file:
        data = file.read(_MAX_BYTES)
    try:
        text = data.decode(json.detect_encoding(data), "replace")
        _, fields = parse_plan_json(text)
        return AttentionPlan.from_json(text) if "attention" in fields else CachePlan.from_json(text)
    except ValueError as error:
        raise ValueError(f"{file_name}: {error}") from None


def save(name: str, plan: CachePlan | AttentionPlan) -> str:
    """Write a plan, and return its file's name.

    Another plan of that name stays, and this one gets a number.
    """
    folder().mkdir(parents=True, exist_ok=True)
    stem = checked(name)
    data = plan.to_json().encode()
    path = folder() / f"{stem}.json"
    numbers = count(2)
    while not (_create(path, data) or _holds(path, data)):
        path = folder() / f"{stem} ({next(numbers)}).json"
    return path.name


def text_of(typed: str) -> str:
    """Return the plan that a `plan` input means.

    It holds the plan itself, or the name of a saved one.
    """
    return load(typed).to_json() if _NAME.fullmatch(_stem(typed)) else typed


def _stem(name: str) -> str:
    return re.sub(r"\.json$", "", name.strip(" \t\r\n\ufeff"), flags=re.IGNORECASE)


def _find(name: str) -> str:
    """Return the file name that matches best: one in the same case, or else the first in any."""
    stem = _stem(name)
    in_any_case = [saved for saved in names() if _stem(saved).casefold() == stem.casefold()]
    if not in_any_case:
        raise ValueError(
            f"There is no plan {name[:120]!r} in user/blockstride/plans. Copy it there, or "
            "tune again."
        )
    in_same_case = [saved for saved in in_any_case if _stem(saved) == stem]
    return (in_same_case or in_any_case)[0]


def _create(path: Path, data: bytes) -> bool:
    """Write a new file, and return False if there is one already."""
    try:
        with path.open("xb") as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def _holds(path: Path, data: bytes) -> bool:
    return path.name in names() and path.stat().st_size == len(data) and path.read_bytes() == data
