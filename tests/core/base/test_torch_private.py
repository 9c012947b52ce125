"""Each test fails if torch changes one of the private parts that Blockstride relies on."""

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from blockstride.core.base import torch_private


def double(x):
    return 2 * x


def test_trees_are_flattened_mapped_and_rebuilt():
    tree = {"a": [1, "text"], "b": (2,)}
    leaves, structure = torch_private.tree_flatten(tree)
    assert leaves == torch_private.tree_leaves(tree) == [1, "text", 2]
    assert torch_private.tree_unflatten(leaves, structure) == tree
    assert torch_private.tree_map(str, tree) == {"a": ["1", "text"], "b": ("2",)}
    assert torch_private.tree_map_only(int, double, tree) == {"a": [2, "text"], "b": (4,)}


def test_a_module_keeps_its_members_in_dicts_that_can_be_written():
    norm = nn.BatchNorm1d(2)
    assert vars(norm)[torch_private.PARAMETERS]["weight"] is norm.weight
    assert vars(norm)[torch_private.BUFFERS]["running_mean"] is norm.running_mean
    parent = nn.Module()
    vars(parent)[torch_private.SUBMODULES]["norm"] = norm
    assert parent.norm is norm


def test_a_modules_hooks_are_found_with_whether_they_take_keywords():
    module = nn.Identity()
    registers = {
        torch_private.FORWARD_PRE_HOOKS: module.register_forward_pre_hook,
        torch_private.FORWARD_HOOKS: module.register_forward_hook,
    }
    for hook_dict, register in registers.items():
        plain = register(print)
        with_kwargs = register(repr, with_kwargs=True)
        assert vars(module)[hook_dict] == {plain.id: print, with_kwargs.id: repr}
        assert vars(module)[torch_private.HOOKS_WITH_KWARGS[hook_dict]] == {with_kwargs.id: True}


def test_hooks_on_every_module_are_found():
    registry = nn.modules.module
    with (
        registry.register_module_forward_pre_hook(print),
        registry.register_module_forward_hook(repr),
    ):
        assert torch_private.global_forward_hooks() == [print, repr]


def test_calling_a_module_runs_its_call_impl_or_else_the_compiled_one():
    module = nn.Identity()
    vars(module)[torch_private.CALL_IMPL] = lambda: "plain"
    assert module() == "plain"
    vars(module)[torch_private.COMPILED_CALL_IMPL] = lambda: "compiled"
    assert module() == "compiled"


def test_a_subclass_shares_the_tensors_memory():
    class Marked(torch.Tensor):
        pass

    tensor = torch.ones(2)
    marked = torch_private.make_subclass(Marked, tensor)
    assert type(marked) is Marked
    assert marked.data_ptr() == tensor.data_ptr()


def test_operators_have_the_known_types():
    assert isinstance(torch.ops.aten.add, torch_private.OPERATOR_TYPES)
    assert isinstance(torch.ops.aten.add.Tensor, torch_private.OPERATOR_TYPES)


def test_a_function_mode_can_be_put_between_the_default_device_and_an_open_mode():
    calls = []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls.append(self)
            return func(*args, **(kwargs or {}))

    inserted = Noting()
    with torch.device("cpu"), Noting() as opened:
        modes = torch_private.function_modes()
        assert torch_private.is_default_device_mode(modes[0])
        assert modes[-1] is opened
        torch_private.set_function_modes([*modes[:-1], inserted, opened])
        try:
            torch.ones(1)
        finally:
            torch_private.set_function_modes(modes)
    assert calls == [opened, inserted]


def test_compiled_functions_and_modules_lead_to_their_originals():
    compiled = vars(torch.compile(double, backend="eager"))
    assert compiled[torch_private.DYNAMO_ORIGINAL] is double
    assert not compiled.get(torch_private.DYNAMO_DISABLED)

    disabled = vars(torch.compiler.disable(double))
    assert disabled[torch_private.DYNAMO_ORIGINAL] is double
    assert disabled[torch_private.DYNAMO_DISABLED]

    module = nn.Identity()
    wrapper = torch.compile(module, backend="eager")
    assert vars(wrapper)[torch_private.SUBMODULES][torch_private.COMPILED_ORIGINAL] is module
    assert torch_private.is_dynamo_loaded()


def test_a_lazily_disabled_function_is_not_traced():
    @torch_private.disable_dynamo_lazily
    def is_traced():
        return torch.compiler.is_compiling()

    def both():
        return torch.compiler.is_compiling(), is_traced()

    assert torch.compile(both, backend="eager")() == (True, False)


def test_backends_and_their_settings_are_found():
    graph = torch.fx.symbolic_trace(double)
    x = torch.ones(1)
    assert torch_private.lookup_compile_backend("eager")(graph, [x])(x) == 2
    assert torch_private.inductor_mode_options("max-autotune-no-cudagraphs")["max_autotune"]
    assert all(issubclass(error, Exception) for error in torch_private.dynamo_control_exceptions())
    with torch_private.patch_dynamo_config(cache_size_limit=77, suppress_errors=True):
        assert torch._dynamo.config.cache_size_limit == 77
