"""The import rules of docs/architecture.md, checked on the imports in the source."""

import ast
import re
import sys
from functools import cache
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from blockstride.dev import ROOT

CORE = "base models patches storage comm attention parallel split workers runtime optimizations"
CORE += " policy session"
COMFY = "loader compat report install models ranks baking stages queue sampling tuning server"
ORDERS = {"core": CORE.split(), "hosts.comfy": COMFY.split()}
"""Each part of these packages may import only the parts before it."""

TORCH = "torch numpy psutil cloudpickle filelock PIL"
COMFYUI = "comfy comfy_aimdo comfy_api comfy_execution comfy_extras execution folder_paths nodes"
COMFYUI += " server utils aiohttp safetensors spandrel"
MAY_IMPORT = {
    "tools/editor": "",
    "core": TORCH,
    "hosts/diffusers": f".core {TORCH} diffusers",
    "hosts/comfy": f".core .tools.editor {TORCH} {COMFYUI}",
    "nodes": ".core .hosts.comfy .demo.vocabulary torch comfy comfy_api folder_paths server",
    "tools/doctor": f".core .demo .hosts.comfy.install .hosts.comfy.models .testbed.miniatures"
    f" {TORCH} comfy comfy_extras",
}
"""What each folder may import, besides itself and the standard library."""
EXCEPTIONS = {"hosts/comfy/stages/pipelines.py": ".hosts.diffusers"}

MAY_USE_PRIVATE_NAMES = (
    "core/base/torch_private.py",
    "core/base/quantization.py",
    "hosts/comfy/compat.py",
    "hosts/diffusers/compat.py",
)
PUBLIC_DESPITE_THEIR_NAMES = {
    "_replace",
    "_make",
    "_asdict",
    "_fields",
    "_exit",
    "_getframe",
    "_current_frames",
}
ENDINGS_AND_KEYS = {
    "_pp",
    "_directory",
    "_function",
    "_cpu_offload",
    "_per_prompt",
    "_class_name",
    "_flash_3",
    "_meta",
    "_id",
}
"""Strings that only look like private names: endings of public ones, and keys in users' files."""


@cache
def sources():
    files = (path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("*.py"))
    return {path.relative_to(ROOT).as_posix(): ast.parse(path.read_text("utf-8")) for path in files}


def module_of(file):
    return file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def imports(file):
    """Yield each imported name in full, ours with a leading dot.

    Imports only for types count too.
    """
    package = ".".join(["blockstride", *file.split("/")[:-1]])
    for node in ast.walk(sources()[file]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (
                f"{module.removeprefix('blockstride')}.{alias.name}" for alias in node.names
            )


@cache
def import_graph():
    modules = set(map(module_of, sources()))
    graph = {}
    for file in sources():
        names = [name[1:] for name in imports(file) if name.startswith(".")]
        graph[module_of(file)] = {
            name if name in modules else name.rpartition(".")[0] for name in names
        }
    return graph


def test_no_modules_import_each_other_in_a_circle():
    assert len(list(TopologicalSorter(import_graph()).static_order())) > 150


@pytest.mark.parametrize("package", ORDERS)
def test_each_part_of_a_package_imports_only_the_parts_before_it(package):
    def place(module):
        return ORDERS[package].index(module.removeprefix(f"{package}.").partition(".")[0])

    arrows = [
        (module, imported)
        for module, all_imported in import_graph().items()
        for imported in all_imported
        if module.startswith(f"{package}.") and imported.startswith(f"{package}.")
    ]
    assert len(arrows) > 100
    assert [arrow for arrow in arrows if place(arrow[0]) < place(arrow[1])] == []


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_a_folder_imports_only_the_libraries_and_folders_that_it_may(folder):
    files = [file for file in sources() if file.startswith(f"{folder}/")]
    assert files
    wrong = []
    for file in files:
        allowed = [f".{module_of(folder)}", *MAY_IMPORT[folder].split(), *sys.stdlib_module_names]
        prefixes = tuple(f"{name}." for name in (*allowed, *EXCEPTIONS.get(file, "").split()))
        wrong += [
            f"{file}: {name}" for name in imports(file) if not f"{name}.".startswith(prefixes)
        ]
    assert wrong == []


def test_the_pack_never_imports_itself_by_name_since_its_folder_may_have_any():
    demo = [ast.parse(path.read_text("utf-8")) for path in (ROOT / "demo").rglob("*.py")]
    nodes = (node for tree in (*sources().values(), *demo) for node in ast.walk(tree))
    lines = (ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    assert [line for line in lines if line.split()[1].startswith("blockstride")] == []


def test_no_host_chooses_a_layout():
    calls = [
        (file, ast.unparse(node.func))
        for file, tree in sources().items()
        for node in ast.walk(tree)
        if file.startswith("hosts/") and isinstance(node, ast.Call)
    ]
    assert len(calls) > 1000
    assert [
        call
        for call in calls
        if call[1].endswith(("Layout", "with_degrees")) and "Invalid" not in call[1]
    ] == []


def private_names(file):
    """Yield the private names that a file uses, as attributes, imports or strings, but does not
    own.
    """
    nodes = list(ast.walk(sources()[file]))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    own |= {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
    used = [node.attr for node in attributes]
    used += [node.value for node in nodes if isinstance(node, ast.Constant)]
    used += [part for name in imports(file) for part in name.split(".")]
    for name in set(map(str, used)) - own - PUBLIC_DESPITE_THEIR_NAMES - ENDINGS_AND_KEYS:
        if re.fullmatch(r"_[A-Za-z]\w*", name) and not name.startswith("_blockstride"):
            yield name


def test_the_private_parts_of_torch_and_the_hosts_are_named_only_in_their_own_files():
    assert set(private_names(MAY_USE_PRIVATE_NAMES[0])) >= {"_pytree", "_orig_mod"}
    files = sorted(sources().keys() - set(MAY_USE_PRIVATE_NAMES))
    wrong = [f"{file}: {name}" for file in files for name in private_names(file)]
    assert not wrong, "\n".join(wrong)
