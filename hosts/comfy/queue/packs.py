"""Knows the other packs that are installed, and what they have changed in ComfyUI."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from inspect import getattr_static
from types import FunctionType
from typing import Any, NamedTuple

import folder_paths
from comfy.k_diffusion import sampling

import nodes

from ....core.patches import foreign
from ....core.patches.state import names_in

_COMPUTING_MODULES = ("comfy.", "comfy_extras.", "nodes.", "node_helpers.", "torch.nn.")
"""With a dot added, the names of the modules whose code decides a node's results."""


class Pack(NamedTuple):
    name: str
    path: str
    """Its folder, or its only file."""


class Monkeypatch(NamedTuple):
    """A pack's code in one of ComfyUI's modules, classes or tables."""

    place: str
    code: str
    pack: str


def installed_packs() -> list[Pack]:
    """Return the other packs, in the order in which ComfyUI has loaded them."""
    pack_folders = set(map(os.path.abspath, folder_paths.get_folder_paths("custom_nodes")))
    accelerate = nodes.NODE_CLASS_MAPPINGS["BlockstrideAccelerate"]
    packs = []
    for name, folder in nodes.LOADED_MODULE_DIRS.items():
        if os.path.dirname(folder) in pack_folders:
            packs.append(Pack(name, folder))
        elif folder in pack_folders:
            packs.append(Pack(os.path.basename(name), f"{name}.py"))
    return [pack for pack in packs if pack.name != pack_name_of(accelerate)]


def pack_name_of(node_class: type) -> str:
    """Return the name of the pack that has registered a node, or "" if ComfyUI has."""
    parent, _, name = getattr(node_class, "RELATIVE_PYTHON_MODULE", "").partition(".")
    return name if parent == "custom_nodes" else ""


def pack_of_sampler(name: object) -> str:
    """Return the name of the pack that has added a sampler to ComfyUI's list, or ""."""
    function = getattr(sampling, f"sample_{name}", None)
    if function is None or not foreign.is_foreign(function):
        return ""
    return PackFiles(installed_packs()).pack_of(_file_of(foreign.code_of(function)))


class PackFiles:
    """Tells which pack a source file belongs to."""

    def __init__(self, packs: Iterable[Pack]) -> None:
        self._names = {
            os.path.join(path, ""): pack.name
            for pack in packs
            for path in (pack.path, os.path.realpath(pack.path))
        }
        self._prefixes = tuple(self._names)

    def pack_of(self, file: str) -> str:
        """Return the pack's name, or "" if the file is no pack's."""
        path = file + os.sep
        if not path.startswith(self._prefixes):
            return ""
        return next(name for prefix, name in self._names.items() if path.startswith(prefix))


def find_monkeypatches(packs: Iterable[Pack]) -> frozenset[Monkeypatch]:
    """Return where these packs have put their code into ComfyUI. This takes some milliseconds."""
    files = PackFiles(packs)
    monkeypatches = set()
    for place, value in _members_of_comfyui():
        code = foreign.code_of(value.fget if isinstance(value, property) else value)
        for pack, layer in _layers_of(code, files).items():
            monkeypatches.add(Monkeypatch(place, layer.__qualname__, pack))
    return frozenset(monkeypatches)


def _layers_of(code: FunctionType | type, files: PackFiles) -> dict[str, FunctionType | type]:
    """Return each pack's outermost code in a monkeypatch. It may wrap another pack's."""
    layers: dict[str, FunctionType | type] = {}
    seen = set()
    pending = [code]
    for layer in pending:  # the list grows as further functions are found
        pack = files.pack_of(_file_of(layer))
        if not pack or layer in seen:
            continue
        seen.add(layer)
        layers.setdefault(pack, layer)
        if isinstance(layer, FunctionType):
            pending += _functions_kept_by(layer)
    return layers


def _functions_kept_by(function: FunctionType) -> list[FunctionType]:
    """Return those in its variables, and in the objects there. That is where originals are kept."""
    names = names_in(function.__code__)
    kept = [*(function.__defaults__ or ()), *vars(function).values()]
    kept += [function.__globals__[name] for name in names if name in function.__globals__]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the cell is empty
            kept.append(cell.cell_contents)
    for holder in list(kept):
        if foreign.is_local_file(holder) or foreign.is_local(holder):
            kept += [getattr_static(holder, name, None) for name in names]
    return [code for code in map(foreign.code_of, kept) if isinstance(code, FunctionType)]


def _members_of_comfyui() -> Iterator[tuple[str, Any]]:
    """Yield each global of ComfyUI's modules, and each member of their classes and tables."""
    for module_name, module in list(sys.modules.items()):
        if not f"{module_name}.".startswith(_COMPUTING_MODULES):
            continue
        for name, value in list(getattr(module, "__dict__", {}).items()):
            place = f"{module_name}.{name}"
            yield place, value
            if isinstance(value, type) and value.__module__ == module_name:
                members = list(vars(value).items())
            elif type(value) is dict and name.isupper() and name != "NODE_CLASS_MAPPINGS":
                members = list(value.items())
            else:
                continue
            for key, member in members:
                # A table's entry may be a record with a function in it, as a scheduler's is.
                for part in member if isinstance(member, tuple) else (member,):
                    yield f"{place}.{key}", part


def _file_of(code: FunctionType | type) -> str:
    if isinstance(code, FunctionType):
        return code.__code__.co_filename
    return getattr(sys.modules.get(code.__module__), "__file__", None) or ""
