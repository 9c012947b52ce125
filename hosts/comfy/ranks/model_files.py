"""Names model files so that another machine finds them in its own folders, and checks that they are the same."""

import hashlib
import os
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import folder_paths

from ....core.base.errors import CannotSend
from ....core.base.torch_private import tree_leaves, tree_map_only

_digests: dict[tuple[str, int, int], str] = {}


@dataclass(frozen=True)
class ModelFile:
    folder: str
    name: str
    digest: str


def _digest(path: str, poll: Callable[[], None] = lambda: None) -> str:
    stat = os.stat(path)
    if (key := (path, stat.st_size, stat.st_mtime_ns)) not in _digests:
        digest = hashlib.sha256()
        with open(path, "rb") as file:
            while piece := file.read(1 << 24):
                digest.update(piece)
                poll()
        _digests[key] = digest.hexdigest()
    return _digests[key]


def by_name(arguments: Any, poll: Callable[[], None]) -> Any:
    """A loader's arguments, with a `ModelFile` for each path. Raises `CannotSend` for one outside the model folders."""

    def named(text: str) -> Any:
        if not (os.path.isabs(text) and os.path.isfile(text)):
            return text
        for folder, (bases, _) in folder_paths.folder_names_and_paths.items():
            for base in filter(Path(text).is_relative_to, bases):
                return ModelFile(
                    folder, Path(text).relative_to(base).as_posix(), _digest(text, poll)
                )
        raise CannotSend(f"{text} is in no model folder")

    return tree_map_only(str, named, arguments)


def stamps(arguments: Any) -> list[Hashable]:
    """Return something that changes when one of a loader's files does. Ranks share those files' pages."""
    paths = (
        leaf for leaf in tree_leaves(arguments) if isinstance(leaf, str) and os.path.isabs(leaf)
    )
    stats = map(os.stat, filter(os.path.isfile, paths))
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def found_here(arguments: Any) -> Any:
    """The reverse of `by_name`."""

    def path(file: ModelFile) -> str:
        advice = "Copy it there from ComfyUI's machine"
        if not (found := folder_paths.get_full_path(file.folder, file.name)):
            raise FileNotFoundError(
                f"its machine has no {file.name} among its {file.folder}. {advice}"
            )
        if _digest(found) != file.digest:
            raise ValueError(
                f"{found} on its machine is not the same file as ComfyUI's {file.name}. {advice}"
            )
        return str(found)

    return tree_map_only(ModelFile, path, arguments)
