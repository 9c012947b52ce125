"""Names model files so that another machine finds them, and checks that they are the same."""

import hashlib
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths

from ....core.base.errors import CannotSend
from ....core.base.torch_private import tree_leaves, tree_map_only

Recipe = tuple[Any, ...]
"""A patcher's `cached_patcher_init`: a loader and its arguments.

If the loader returns several models, the index of this one follows.
"""

_READ_BYTES = 1 << 24
_digests: dict[tuple[str, int, int], str] = {}
"""The digest of each file that was read, by its path, size and time of modification."""


@dataclass(frozen=True)
class ModelFile:
    """A file as any machine knows it."""

    folder: str
    """The kind of ComfyUI's model folder, such as `vae`."""
    name: str
    digest: str


def to_portable(recipe: Recipe, poll: Callable[[], None]) -> Any:
    """Return a recipe with a `ModelFile` in place of each path.

    Raises `CannotSend` for a file outside the model folders.
    """

    def replace_path(text: str) -> str | ModelFile:
        if not _is_file_path(text):
            return text
        path = Path(text)
        for folder, (bases, _) in folder_paths.folder_names_and_paths.items():
            for base in bases:
                if path.is_relative_to(base):
                    name = path.relative_to(base).as_posix()
                    return ModelFile(folder, name, _file_digest(text, poll))
        raise CannotSend(f"{text} is in no model folder")

    return tree_map_only(str, replace_path, recipe)


def to_local(recipe: Recipe) -> Any:
    """Return a recipe with this machine's path in place of each `ModelFile`."""
    return tree_map_only(ModelFile, _find_file, recipe)


def file_stamps(recipe: Recipe | None) -> list[Hashable]:
    """Return what changes when one of a recipe's files does. Ranks share those files' pages."""
    stamps: list[Hashable] = []
    for leaf in tree_leaves(recipe):
        if isinstance(leaf, str) and _is_file_path(leaf):
            stat = os.stat(leaf)
            stamps.append((stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


def _is_file_path(text: str) -> bool:
    return os.path.isabs(text) and os.path.isfile(text)


def _find_file(file: ModelFile) -> str:
    advice = "Copy it there from ComfyUI's machine"
    path = folder_paths.get_full_path(file.folder, file.name)
    if not path:
        raise FileNotFoundError(f"its machine has no {file.name} among its {file.folder}. {advice}")
    if _file_digest(path) != file.digest:
        raise ValueError(
            f"{path} on its machine is not the same file as ComfyUI's {file.name}. {advice}"
        )
    return str(path)


def _file_digest(path: str, poll: Callable[[], None] = lambda: None) -> str:
    """Return the digest of a whole file. `poll` may raise to stop the reading."""
    stat = os.stat(path)
    key = (path, stat.st_size, stat.st_mtime_ns)
    if key not in _digests:
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while chunk := file.read(_READ_BYTES):
                digest.update(chunk)
                poll()
        _digests[key] = digest.hexdigest()
    return _digests[key]
