"""ComfyUI's private parts are still as hosts/comfy/compat.py expects."""

import ast
import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from comfy import model_management, ops
from comfy.ldm.flux.model import Flux
from comfy.ldm.lightricks import model as ltx
from comfy.ldm.modules import attention
from comfy.ldm.wan.model import WanModel

from blockstride.hosts.comfy import compat

COMFYUI = Path(model_management.__file__).parents[1]
CPU = torch.device("cpu")


def parse(file):
    """Read a file's code without importing it."""
    return ast.parse(Path(file).read_text("utf-8"))


def test_compat_imports_nothing_of_comfyui_at_its_top():
    statements = parse(compat.__file__).body
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = [ast.unparse(node).split()[1] for node in imports]
    comfyuis = ("comfy", "execution", "server", "nodes", "folder_paths")
    assert modules
    assert [module for module in modules if module.startswith(comfyuis)] == []


def test_the_executor_has_the_graph_and_the_caches_among_its_variables():
    from comfy_execution.caching import BasicCache

    statements = parse(COMFYUI / "execution.py").body
    (execute,) = (node for node in statements if getattr(node, "name", None) == "execute")
    assert {"dynprompt", "caches"} <= {argument.arg for argument in execute.args.args}
    assert "caches.outputs" in ast.unparse(execute)
    assert "CacheEntry(ui=" in ast.unparse(execute) and "outputs=output_data" in ast.unparse(
        execute
    )
    assert hasattr(BasicCache, "get_local")


def test_the_running_prompt_is_found_only_below_the_executor():
    namespace = {"__name__": "execution"}
    exec("def execute(dynprompt, caches, node): return node()", namespace)
    entries = {"1": SimpleNamespace(outputs=[["model"], ["clip", "vae"]])}
    caches = SimpleNamespace(outputs=SimpleNamespace(get_local=entries.get))

    prompt = namespace["execute"]("graph", caches, compat.running_prompt)
    assert prompt.graph == "graph"
    assert prompt.outputs_of("1") == ["model", "clip", "vae"]
    assert prompt.outputs_of("2") == []
    assert compat.running_prompt() is None


@pytest.mark.parametrize("name", ["pytorch", "basic", "split", "sub_quad", "sage", "flash"])
def test_the_function_inside_an_attention_wrapper_is_replaced_below_the_override(name):
    wrapper = getattr(attention, f"attention_{name}")
    inner = wrapper.__wrapped__
    x = torch.ones(1, 2, 8)
    hands_back = {"optimized_attention_override": lambda function, *args, **kwargs: function}

    def replace(function):
        return lambda *args, **kwargs: function

    with compat.replacing_inner_attention(replace):
        assert wrapper(x, x, x, 2) is inner
        handed_to_override = wrapper(x, x, x, 2, transformer_options=hands_back)
        assert handed_to_override() is inner
    assert wrapper(x, x, x, 2, transformer_options=hands_back) is inner


def test_a_sparse_override_is_known_by_its_file_and_gives_the_override_behind_it():
    def make_override(file):
        namespace = {}
        exec(compile("def make(previous): return lambda: previous", file, "exec"), namespace)
        return namespace["make"]("behind")

    sparse = make_override("comfy_extras/nodes_sparse_attention.py")
    assert compat.is_sparse_override(sparse)
    assert compat.override_behind_sparse(sparse) == "behind"
    assert not compat.is_sparse_override(make_override("another_pack.py"))
    assert not compat.is_sparse_override(None)


@pytest.mark.long
def test_model_sparse_attention_keeps_the_override_behind_it_in_its_closure():
    file = COMFYUI / "comfy_extras" / "nodes_sparse_attention.py"
    if not file.is_file():
        pytest.skip("This ComfyUI has no Model Sparse Attention.")
    pending = [compile(file.read_text("utf-8"), file, "exec")]
    free_variables = set()
    while pending:
        code = pending.pop()
        free_variables.update(code.co_freevars)
        pending += filter(inspect.iscode, code.co_consts)
    assert "previous" in free_variables


def test_ltx_attends_under_a_guide_mask_with_the_arguments_that_it_is_given():
    mask = ltx.GuideAttentionMask.__new__(ltx.GuideAttentionMask)
    signature = inspect.signature(compat.guide_mask_attention(mask))
    signature.bind("q", "k", "v", 2, guide_mask=mask, attn_precision=None, transformer_options={})


@pytest.mark.parametrize(("limit", "free"), [(100, 100), (-5, 0)])
def test_a_cap_on_free_memory_reaches_comfyuis_own_callers(monkeypatch, limit, free):
    from comfy.model_patcher import ModelPatcher

    stock = model_management.get_free_memory
    monkeypatch.setattr(model_management, "get_free_memory", stock)  # to have it restored
    compat.cap_free_memory(lambda device: limit)

    capped = model_management.get_free_memory
    assert list(inspect.signature(capped).parameters) == list(inspect.signature(stock).parameters)
    assert capped(CPU) == free
    assert capped(CPU, torch_free_too=True)[0] == free
    assert ModelPatcher(torch.nn.Module(), CPU, CPU).get_free_memory(CPU) == free
    assert "get_free_memory" in model_management.free_memory.__code__.co_names


def test_without_a_limit_free_memory_is_comfyuis_own_figure(monkeypatch):
    monkeypatch.setattr(model_management, "get_free_memory", lambda device, both: (7, 3))
    compat.cap_free_memory(lambda device: None)
    assert model_management.get_free_memory(CPU, True) == (7, 3)


def test_every_private_attribute_that_dynamic_vram_sets_on_a_layer_is_a_handle():
    files = ("model_patcher.py", "ops.py", "pinned_memory.py", "model_prefetch.py")
    source = "".join((COMFYUI / "comfy" / file).read_text("utf-8") for file in files)
    names = set(re.findall(r"\b(?:m|s|module)\.(_[a-z]\w*) = ", source))
    names = {name for name in names if not name.startswith(compat.FULL_PRECISION_MATMUL)}
    assert {"_v", "_prefetch"} <= names
    assert [name for name in names if not compat.is_dynamic_vram_handle(name)] == []
    assert not compat.is_dynamic_vram_handle("weight")


@pytest.mark.parametrize("model_class", [Flux, WanModel])
def test_a_transformers_forward_runs_its_wrappers_around_the_inner_forward(model_class):
    assert {compat.INNER_FORWARD, "WrapperExecutor"} <= set(model_class.forward.__code__.co_names)
    inner_forward = getattr(model_class, compat.INNER_FORWARD)
    assert "transformer_options" in inspect.signature(inner_forward).parameters


@pytest.mark.parametrize("full_precision", [False, True])
def test_a_quantised_layer_says_whether_it_multiplies_in_full_precision(full_precision):
    layer = ops.mixed_precision_ops({}, full_precision_mm=full_precision).Linear(4, 6)
    assert getattr(layer, compat.FULL_PRECISION_MATMUL) is full_precision


def test_a_cut_layer_is_told_its_shape_in_the_attribute_that_comfyui_reads():
    layer = ops.mixed_precision_ops({}).Linear(4, 6)
    shape_attributes = [name for name, value in vars(layer).items() if value == (6, 4)]
    assert shape_attributes
    compat.set_unquantized_shape(layer, (3, 4))
    assert {vars(layer)[name] for name in shape_attributes} == {(3, 4)}
