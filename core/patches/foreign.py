"""Tells other packs' and the user's code from the host's, and finds it in a model.

*Stock* code is the host's, its libraries', Python's or ours. All other code is *foreign*. Foreign
code is *local* unless it is an installed library's, and then its globals count as a patch's state.
"""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ..base import torch_private
from ..base.quantization import is_paged
from ..models.block_hooks import unwrap

PACKAGE = __name__.removesuffix(".core.patches.foreign")
HOOK_DICTS = torch_private.FORWARD_PRE_HOOKS, torch_private.FORWARD_HOOKS
"""The keys of `vars(module)` under which its hooks are kept."""
TRUSTED = "blockstride_kernel"
"""The attribute by which an author declares code to be what `is_trusted` describes."""

_KJNODES_KERNELS = ".attention_override_sage", ".attention_override_flash"
_LIBRARIES = {
    "torch",
    "diffusers",
    "transformers",
    "kernels",
    "peft",
    "accelerate",
    "einops",
    "numpy",
}
_COMFYUI_PACKAGES = {
    "app",
    "comfy",
    "comfy_execution",
    "execution",
    "folder_paths",
    "latent_preview",
    "nodes",
    "server",
}
_STOCK_PACKAGES = _LIBRARIES | _COMFYUI_PACKAGES | sys.stdlib_module_names
_MODEL_PACKAGES = "comfy.ldm.", "diffusers.models."


# Whose code it is


def code_of(value: Any) -> Any:
    """Return the function that a call of `value` runs, or else its class. A class gives itself."""
    while isinstance(value, partial | MethodType | staticmethod | classmethod):
        value = value.func if isinstance(value, partial) else value.__func__
    return value if isinstance(value, FunctionType | type) else type(value)


def name_of(value: object) -> str:
    """Return the qualified name of the function or the class behind `value`."""
    return str(code_of(value).__qualname__)


def defining_module(value: object) -> str:
    """Return the name of the module that its code was written in, past any stock decorators."""
    code = code_of(value)
    while (
        isinstance(code, FunctionType)
        and "__wrapped__" in vars(code)
        and _is_stock_module(_module_of(code))
    ):
        code = code_of(vars(code)["__wrapped__"])
    return _module_of(code)


def _module_of(code: FunctionType | type) -> str:
    """Return the name of its module. `functools.wraps` falsifies a function's `__module__`."""
    if isinstance(code, FunctionType):
        return str(code.__globals__.get("__name__", ""))
    return str(code.__module__)


def _package_of(value: object) -> str:
    return defining_module(value).partition(".")[0]


def _is_stock_module(name: str) -> bool:
    return name.partition(".")[0] in _STOCK_PACKAGES or name.startswith(f"{PACKAGE}.")


def _is_local_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return not (_is_stock_module(name) or "site-packages" in path or "dist-packages" in path)


def is_foreign(value: object) -> bool:
    """Return whether its code is another pack's or the user's."""
    return not _is_stock_module(defining_module(value))


def is_foreign_frame(frame: FrameType) -> bool:
    """Return whether foreign code runs in this frame."""
    return not _is_stock_module(frame.f_globals.get("__name__", ""))


def is_local(value: object) -> bool:
    """Return whether its code is foreign and no installed library's."""
    return _is_local_module(_module_of(code_of(value)))


def is_local_file(value: object) -> bool:
    """Return whether it is a Python module whose variables are a patch's state."""
    return type(value) is ModuleType and _is_local_module(value.__name__)


def is_ours(hook: object) -> bool:
    """Return whether a hook is ours, or one that a library adds for its own bookkeeping."""
    return defining_module(hook).startswith((f"{PACKAGE}.", "transformers.", "accelerate."))


def is_trusted(value: object) -> bool:
    """Return whether it is known or declared to treat each sample, head and query by itself.

    An attention kernel does that.
    """
    is_declared = getattr(value, TRUSTED, False) or getattr(code_of(value), TRUSTED, False)
    return bool(is_declared) or name_of(value).endswith(_KJNODES_KERNELS)


def _is_comfyui_node(value: object) -> bool:
    """Return whether its code is a stock node's. ComfyUI loads those by path, as it does a pack."""
    module = defining_module(value)
    return Path(module).parent.name == "comfy_extras" or module.startswith("comfy_extras.")


def is_undeclared(value: object) -> bool:
    """Return whether it is foreign code about which its author has promised nothing."""
    return is_foreign(value) and not is_trusted(value) and not _is_comfyui_node(value)


# How code gets to a rank, and how it is recognised


def is_importable(code: Any) -> bool:
    """Return whether a function or a class travels by its name, so that a rank uses its own."""
    module = code.__module__ or "__main__"
    resolved: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        resolved = getattr(resolved, name, None)
    if resolved is not code or module == "__main__":
        return False
    is_named_by_path = "/" in module or "\\" in module
    has_borrowed_name = is_local(code) and defining_module(code) != module
    return not (is_named_by_path or has_borrowed_name)


def recompile_recipe(value: Any) -> tuple[Callable[..., Any], tuple[Any]] | None:
    """Return the call that makes a compiled function again, in the form of `__reduce__`.

    What a compiler has made of a function belongs to one process. Anything else gives None.
    """
    if isinstance(value, FunctionType):
        original = vars(value).get(torch_private.DYNAMO_ORIGINAL)
        if original and vars(value).get(torch_private.DYNAMO_DISABLED):
            return torch.compiler.disable, (original,)
        if original:
            return torch.compile, (original,)
    if type(value).__module__ == "triton.runtime.jit" and type(value).__name__ == "JITFunction":
        return sys.modules["triton"].jit, (value.fn,)
    return None


def code_digest(value: object) -> str:
    """Return a text that changes with the code of a function, or of a class's methods."""
    code = code_of(value)
    members = vars(code).values() if isinstance(code, type) else [code]
    digests = []
    for member in members:
        with suppress(AttributeError):  # it is no function
            function = code_of(getattr(member, "__wrapped__", member))
            digests.append(_bytecode_digest(function.__code__))
    return f"{code.__qualname__} {' '.join(digests)}"


@lru_cache(8192)
def _bytecode_digest(code: CodeType) -> str:
    constants = [
        _bytecode_digest(constant) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
        if not isinstance(constant, frozenset)  # its order differs between processes
    ]
    data = code.co_code + repr((constants, code.co_names)).encode()
    return hashlib.sha256(data).hexdigest()[:16]


# Patches on modules


def holds_weights(module: nn.Module) -> bool:
    """Return whether it holds weights itself. A host keeps its own notes on such layers."""
    return (
        "weight" in getattr(module, torch_private.PARAMETERS)
        or "weight" in vars(module)
        or hasattr(type(module), "comfy_cast_weights")
    )


def is_managed_layer(value: object) -> bool:
    """Return whether it is a layer whose weights ComfyUI moves, patches and evicts as it likes."""
    if not isinstance(value, nn.Module):
        return False
    return hasattr(type(value), "comfy_cast_weights") or is_paged(value)


def replaced_method(module: nn.Module, name: str) -> Any:
    """Return what others have set on a module in place of its class's method, or None."""
    method = unwrap(vars(module).get(name))
    if method is None:
        return None
    # A pack that undoes its patch often leaves the class's own method bound on the instance.
    function = getattr(method, "__func__", None)
    is_class_function = function is not None and function is getattr(type(module), name, None)
    if (is_class_function and method.__self__ is module) or is_ours(method):
        return None
    return method


def patches_on(module: nn.Module, hooks: bool = True) -> Iterator[Any]:
    """Yield the hooks, if `hooks`, and the replaced methods that others have put on one module."""
    attributes = vars(module)
    if hooks:
        for hook_dict in HOOK_DICTS:
            for hook in attributes[hook_dict].values():
                if not is_ours(hook):
                    yield hook
    module_class: type = type(module)
    for name in attributes.keys() & _method_names(module_class):
        method = replaced_method(module, name)
        if method:
            yield method


@lru_cache(1024)
def _method_names(cls: type) -> frozenset[str]:
    return frozenset(
        name for name in dir(cls) if isinstance(getattr(cls, name, None), FunctionType)
    )


def on_every_module() -> list[Any]:
    """Return the hooks that others have registered with torch itself, for all modules."""
    return torch_private.global_forward_hooks()


def patches_within(model: nn.Module, modules: Iterable[nn.Module] | None = None) -> list[Any]:
    """Return all the code that others have put into a model, or into some of its modules."""
    modules = list(model.modules() if modules is None else modules)
    patches = [patch for module in modules for patch in patches_on(module)]
    return patches + class_patches(model, modules)


# Patches in classes and files


def classes_of(modules: Iterable[nn.Module]) -> list[type]:
    """Return the classes of these modules and of their attention processors, with their bases."""
    classes: dict[type, None] = {}
    for module in modules:
        classes[type(module)] = None
        classes[type(vars(module).get("processor", module))] = None
    bases = dict.fromkeys(base for cls in classes for base in cls.__mro__)
    return [base for base in bases if base not in nn.Module.__mro__]


def files_of(classes: Iterable[type]) -> list[ModuleType]:
    """Return the host's model files that define these classes, and those that they import from."""
    files = {
        cls.__module__: sys.modules[cls.__module__]
        for cls in classes
        if cls.__module__.startswith(_MODEL_PACKAGES)
    }
    for file in list(files.values()):
        for value in vars(file).values():
            if not isinstance(value, FunctionType | ModuleType):
                continue
            name = value.__name__ if isinstance(value, ModuleType) else _module_of(value)
            if name in sys.modules and name.startswith(_MODEL_PACKAGES):
                files[name] = sys.modules[name]
    return list(files.values())


def methods_mention(classes: Iterable[type], word: str) -> bool:
    """Return whether a method of these classes holds this string, such as the key of an option."""
    for cls in classes:
        for member in vars(cls).values():
            if isinstance(member, FunctionType) and word in member.__code__.co_consts:
                return True
    return False


def patched_methods(cls: type) -> dict[str, Any]:
    """Return the methods that others have put into a stock class, by name."""
    if not _is_stock_module(cls.__module__):
        return {}  # a pack's own class travels as it is, with all that it has been given
    return {
        name: member
        for name, member in vars(cls).items()
        if isinstance(member, FunctionType | staticmethod) and is_foreign(member)
    }


def patched_functions(file: ModuleType) -> dict[str, Any]:
    """Return the functions that others have put into a stock Python module, by name."""
    if not _is_stock_module(file.__name__):
        return {}
    local_functions = {
        name: value
        for name, value in vars(file).items()
        if isinstance(value, FunctionType | MethodType | partial) and is_local(value)
    }
    # The file may import a library that is installed in its own folder, as SageAttention often is.
    return {
        name: function
        for name, function in local_functions.items()
        if f"from {_package_of(function)}" not in _read_source(file.__file__)
    }


@lru_cache(256)
def _read_source(path: str) -> str:
    return Path(path).read_text("utf-8")


def class_patches(model: nn.Module, modules: Iterable[nn.Module]) -> list[Any]:
    """Return others' classes among these modules, and their code in stock classes and files."""
    classes = classes_of(modules)
    patches: list[Any] = []
    for cls in classes:
        patches += patched_methods(cls).values()
    for cls in classes:
        if is_foreign(cls) and _computes(cls) and _package_of(cls) != _package_of(type(model)):
            patches.append(cls)
    for file in files_of(classes):
        patches += patched_functions(file).values()
    return patches


def _computes(cls: type) -> bool:
    """Return whether a class has a forward of its own, and is no library's quantised linear."""
    is_library_linear = issubclass(cls, nn.Linear) and not is_local(cls)
    has_forward = "forward" in vars(cls) or "__call__" in vars(cls)
    return has_forward and not is_library_linear


def has_changed_class(module: nn.Module, patches: Sequence[Any]) -> bool:
    """Return whether a module's class is foreign or patched. `patches` is from `class_patches`."""
    if not patches:
        return False
    return any(cls in patches or patched_methods(cls) for cls in classes_of([module]))
