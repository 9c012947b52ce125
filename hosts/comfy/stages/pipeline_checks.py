"""Refuses a pipeline's folder if loading it would run its code, or read files outside it."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

INDEX_FILE = "model_index.json"

_MAX_JSON_MB = 16
_MAX_JSON_BYTES = _MAX_JSON_MB * 2**20
_MAX_ECHOED_CHARACTERS = 80
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_REFUSAL = "Blockstride runs no code that comes with a model"


def check_folder(folder: Path, diffusers: ModuleType) -> None:
    """Raise unless only diffusers' and transformers' classes load, from files inside the folder."""
    index = _read_json(folder / INDEX_FILE)
    class_name = index.get("_class_name")
    if not (isinstance(class_name, str) and hasattr(diffusers, class_name)):
        shown = str(class_name)[:_MAX_ECHOED_CHARACTERS]
        raise ValueError(
            f"diffusers {diffusers.__version__} has no pipeline {shown!r}. {_REFUSAL}."
        )

    for name, entry in index.items():
        if name.startswith("_") or not _is_component(entry):
            continue
        library, _ = entry
        if _needs_own_code(folder, name, library, diffusers):
            shown = name[:_MAX_ECHOED_CHARACTERS]
            raise ValueError(f"The pipeline's {shown!r} needs code of its own. {_REFUSAL}.")
        for shard_index in (folder / name).glob("*.index*.json"):
            _check_shard_index(shard_index)


def _is_component(entry: Any) -> bool:
    """Return whether an entry of the index is `[library, class name]`, and not a plain setting."""
    return isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)


def _needs_own_code(folder: Path, name: str, library: str, diffusers: ModuleType) -> bool:
    is_known = library in ("diffusers", "transformers") or hasattr(diffusers.pipelines, library)
    if not (is_known and _IDENTIFIER.fullmatch(name) and _IDENTIFIER.fullmatch(library)):
        return True
    return any((folder / name).glob("*.py"))


def _check_shard_index(path: Path) -> None:
    """Raise if an index of sharded weights names anything but plain file names."""
    for file in _read_json(path).get("weight_map", {}).values():
        if os.path.basename(str(file)) != file:
            raise ValueError(f"{path.name} names weights outside its folder.")


def _read_json(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        data = file.read(_MAX_JSON_BYTES + 1)
    if len(data) <= _MAX_JSON_BYTES:
        with suppress(ValueError, RecursionError):
            contents = json.loads(data)
            if isinstance(contents, dict):
                return contents
    raise ValueError(
        f"{path.name} must be one JSON object of at most {_MAX_JSON_MB} MB. Download it again."
    )
