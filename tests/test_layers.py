"""The import rules of docs/architecture.md."""

import ast
import sys
from importlib.util import resolve_name

import pytest

from blockstride.dev import ROOT

TORCH = "torch numpy psutil cloudpickle PIL"
COMFYUI = "comfy comfy_aimdo comfy_api comfy_execution comfy_extras execution folder_paths nodes server utils aiohttp"
RECORDS = ".hosts.comfy.models .testbed.miniatures"
# What each layer may import, besides itself and the standard library.
MAY_IMPORT = {
    "tools/editor": "",
    "core": TORCH,
    "hosts/diffusers": f".core {TORCH} diffusers",
    "hosts/comfy": f".core .tools.editor {TORCH} {COMFYUI}",
    "nodes": ".core .hosts.comfy .demo.vocabulary comfy comfy_api folder_paths server",
    "tools/doctor": f".core .demo.server .hosts.comfy.install {RECORDS} {TORCH} comfy comfy_extras",
}
EXCEPTIONS = {"hosts/comfy/stages/pipelines.py": ".hosts.diffusers"}  # inside a function, so ComfyUI needs no diffusers


def imports(path):
    package = ".".join(["blockstride", *path.relative_to(ROOT).parts[:-1]])
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package).removeprefix("blockstride")
            yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_what_lies_below_it(layer):
    usual, wrong = [f".{layer.replace('/', '.')}", *MAY_IMPORT[layer].split(), *sys.stdlib_module_names], []
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    for path in files:
        allowed = tuple(f"{one}." for one in (*usual, *EXCEPTIONS.get(path.relative_to(ROOT).as_posix(), "").split()))
        wrong += [f"{path.name}: {name}" for name in imports(path) if not f"{name}.".startswith(allowed)]
    assert wrong == []


def test_the_pack_never_imports_itself_by_name_since_its_folder_may_have_any():
    files = (path for layer in (*MAY_IMPORT, "demo") for path in (ROOT / layer).rglob("*.py"))
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text("utf-8"))))
    lines = (ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom))
    assert [line for line in lines if line.split()[1].startswith("blockstride")] == []


def test_no_host_chooses_a_layout():
    trees = {path.name: ast.parse(path.read_text("utf-8")) for path in (ROOT / "hosts").rglob("*.py")}
    calls = [(name, node) for name, tree in trees.items() for node in ast.walk(tree) if isinstance(node, ast.Call)]
    assert len(calls) > 1000
    assert [name for name, call in calls if ast.unparse(call.func).endswith(("Layout", "with_degrees"))] == []
