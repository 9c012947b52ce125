"""Tells other packs' and the user's code from the host's and its libraries'."""

import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, cast

import torch
from torch import nn

from ..models.block_hooks import beneath

PACKAGE = __name__.removesuffix(".core.patches.foreign")
HOOKS = "_forward_pre_hooks", "_forward_hooks"
TRUSTED = "blockstride_kernel"
_KERNELS = ".attention_override_sage", ".attention_override_flash"  # KJNodes'
_HOSTS = {"torch", "comfy", "diffusers", "transformers", "peft", "accelerate", "einops", "numpy"}
_HOSTS |= {
    "server",
    "execution",
    "nodes",
    "folder_paths",
    "latent_preview",
    "app",
    "comfy_execution",
}


def code_of(value: Any) -> Any:
    """The function or the class that a call of it runs."""
    while isinstance(value, partial | MethodType | staticmethod | classmethod):
        value = value.func if isinstance(value, partial) else value.__func__
    return value if isinstance(value, FunctionType | type) else type(value)


def home(value: Any) -> str:
    """The module that its code was written in, which `functools.wraps` hides."""
    code = code_of(value)
    while (
        isinstance(code, FunctionType)
        and "__wrapped__" in vars(code)
        and _is_stock(_own_home(code))
    ):
        code = code_of(vars(code)["__wrapped__"])
    return _own_home(code)


def _own_home(code: Any) -> str:
    return str(
        code.__globals__.get("__name__", "") if isinstance(code, FunctionType) else code.__module__
    )


def _is_stock(module: str) -> bool:
    top = module.partition(".")[0]
    return top in _HOSTS or top in sys.stdlib_module_names or module.startswith(f"{PACKAGE}.")


def is_foreign(value: Any) -> bool:
    return not _is_stock(home(value))


def is_local(value: Any) -> bool:
    """Whether it is foreign and no installed library's, so that its globals are a patch's state."""
    return _is_local(_own_home(code_of(value)))


def is_local_file(value: Any) -> bool:
    """Return whether it is a Python module whose variables are a patch's state."""
    return type(value) is ModuleType and _is_local(value.__name__)


def _is_local(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not (_is_stock(module) or "site-packages" in file or "dist-packages" in file)


def is_comfyuis_node(value: Any) -> bool:
    """Return whether its code is that of one of ComfyUI's own nodes, whose files are loaded as a pack's are."""
    return Path(home(value)).parent.name == "comfy_extras" or home(value).startswith(
        "comfy_extras."
    )


def is_undeclared(value: Any) -> bool:
    """Return whether it is another pack's or the user's code, about which its author has promised nothing."""
    return is_foreign(value) and not is_trusted(value) and not is_comfyuis_node(value)


def is_calling(frame: FrameType) -> bool:
    """Whether foreign code runs in it."""
    return not _is_stock(frame.f_globals.get("__name__", ""))


def is_trusted(value: Any) -> bool:
    """Whether it is known or declared to treat each sample, head and query by itself, as an attention kernel does."""
    return bool(
        getattr(value, TRUSTED, False) or getattr(code_of(value), TRUSTED, False)
    ) or name_of(value).endswith(_KERNELS)


def rewrapped(value: Any) -> tuple[Callable[..., Any], tuple[Any]] | None:
    """What a compiler has made of a function belongs to one process. This gives the call that makes it again."""
    if isinstance(value, FunctionType) and (inner := vars(value).get("_torchdynamo_orig_callable")):
        return torch.compiler.disable if vars(value).get(
            "_torchdynamo_disable"
        ) else torch.compile, (inner,)
    if type(value).__module__ == "triton.runtime.jit" and type(value).__name__ == "JITFunction":
        return sys.modules["triton"].jit, (value.fn,)
    return None


def is_importable(code: Any) -> bool:
    """Whether a function or a class travels by its name, so that a rank uses its own."""
    module, found = code.__module__ or "__main__", sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    renamed = is_local(code) and home(code) != module
    return found is code and module != "__main__" and not ({"/", "\\"} & set(module) or renamed)


def name_of(value: Any) -> str:
    return str(code_of(value).__qualname__)


def is_ours(hook: Any) -> bool:
    """Or one that a library adds for its own bookkeeping."""
    return home(hook).startswith((f"{PACKAGE}.", "transformers.", "accelerate."))


def replaced(module: nn.Module, name: str) -> Any:
    """What stands on a module in place of its class's method, if anything does."""
    own = beneath(vars(module).get(name))
    restored = (
        getattr(own, "__func__", None) is getattr(type(module), name, 0) and own.__self__ is module
    )
    return None if restored or own is None or is_ours(own) else own


def is_layer(module: nn.Module) -> bool:
    """Whether it holds weights itself. A host keeps its own notes on these."""
    return (
        "weight" in module._parameters
        or "weight" in vars(module)
        or hasattr(type(module), "comfy_cast_weights")
    )


def is_hosts_layer(value: Any) -> bool:
    """Return whether it is a layer whose weights ComfyUI moves, patches and evicts as it likes."""
    return isinstance(value, nn.Module) and (
        hasattr(type(value), "comfy_cast_weights") or is_paged(value)
    )


def is_paged(value: Any) -> bool:
    """Return whether it is a layer under dynamic VRAM. Reading a tensor that it holds may end the process."""
    return isinstance(value, nn.Module) and "_v" in vars(value)


def on(module: nn.Module, hooks: bool = True) -> Iterator[Any]:
    """The hooks and the replaced methods of one module."""
    own, kind = vars(module), cast(Any, type(module))
    yield from (
        hook for name in HOOKS for hook in own[name].values() if hooks and not is_ours(hook)
    )
    yield from filter(None, (replaced(module, name) for name in own.keys() & _methods(kind)))


@lru_cache(1024)
def _methods(kind: Any) -> frozenset[str]:
    return frozenset(
        name for name in dir(kind) if isinstance(getattr(kind, name, None), FunctionType)
    )


def on_every_module() -> list[Any]:
    """Return the hooks that others have registered with torch itself."""
    registry = nn.modules.module
    return [*registry._global_forward_pre_hooks.values(), *registry._global_forward_hooks.values()]


def in_class(kind: type) -> dict[str, Any]:
    """The methods that others have put into a class."""
    methods = (
        (name, one)
        for name, one in vars(kind).items()
        if isinstance(one, FunctionType | staticmethod)
    )
    if not _is_stock(
        kind.__module__
    ):  # a pack's own class travels as it is, and so does what it has been given
        return {}
    return {name: one for name, one in methods if is_foreign(one)}


def in_file(file: ModuleType) -> dict[str, Any]:
    """The functions that others have put into one of the host's modules."""
    functions = (
        (name, one)
        for name, one in vars(file).items()
        if isinstance(one, FunctionType | MethodType | partial)
    )
    found = {name: one for name, one in functions if _is_stock(file.__name__) and is_local(one)}
    return {
        name: one
        for name, one in found.items()
        if f"from {_pack(one)}" not in _source(file.__file__)
    }


@lru_cache(256)
def _source(path: str) -> str:
    """A file may import from a library that is installed from its own folder, as SageAttention often is."""
    return Path(path).read_text("utf-8")


def classes_of(modules: Iterable[nn.Module]) -> list[type]:
    kinds = {
        type(one): None
        for module in modules
        for one in (module, vars(module).get("processor", module))
    }
    return list(
        {base: None for kind in kinds for base in kind.__mro__ if base not in nn.Module.__mro__}
    )


def mention(classes: Iterable[type], word: str) -> bool:
    """Whether one of their methods has this string, as the key of an option."""
    methods = (
        one for kind in classes for one in vars(kind).values() if isinstance(one, FunctionType)
    )
    return any(word in method.__code__.co_consts for method in methods)


def files_of(classes: Iterable[type]) -> list[ModuleType]:
    """Those of a model's code, with those that it takes its functions from."""

    def models(names: Iterable[str]) -> dict[str, ModuleType]:
        return {
            name: sys.modules[name]
            for name in names
            if name.startswith(("comfy.ldm.", "diffusers.models."))
        }

    own = models(kind.__module__ for kind in classes)
    taken = (
        one
        for file in own.values()
        for one in vars(file).values()
        if isinstance(one, FunctionType | ModuleType)
    )
    names = (one.__name__ if isinstance(one, ModuleType) else _own_home(one) for one in taken)
    return list((own | models(name for name in names if name in sys.modules)).values())


def within(model: nn.Module, modules: Iterable[nn.Module] | None = None) -> list[Any]:
    """All that others have done to a model, or to some of its modules."""
    modules = list(model.modules() if modules is None else modules)
    return [*(one for module in modules for one in on(module)), *in_classes(model, modules)]


def has_changed_class(module: nn.Module, found: Sequence[Any]) -> bool:
    """`found` is what `in_classes` gave."""
    classes = classes_of([module]) if found else ()
    return any(kind in found or in_class(kind) for kind in classes)


def in_classes(model: nn.Module, modules: Iterable[nn.Module]) -> list[Any]:
    """Others' classes among these modules, and what they have done to the host's classes and files."""
    classes = classes_of(modules)
    found = [one for kind in classes for one in in_class(kind).values()]
    found += [
        kind
        for kind in classes
        if is_foreign(kind) and _computes(kind) and _pack(kind) != _pack(type(model))
    ]
    return found + [one for file in files_of(classes) for one in in_file(file).values()]


def _pack(code: Any) -> str:
    return home(code).partition(".")[0]


def _computes(kind: type) -> bool:
    """Return whether it has a forward of its own. The linear layers of a library for quantising are no patch."""
    is_a_librarys_layer = issubclass(kind, nn.Linear) and not is_local(kind)
    return bool(vars(kind).keys() & {"forward", "__call__"}) and not is_a_librarys_layer


def digest(value: Any) -> str:
    """Of a function's or a class's code as it is now."""
    code, parts = code_of(value), []
    for one in vars(code).values() if isinstance(code, type) else [code]:
        with suppress(AttributeError):
            parts.append(_code_digest(code_of(getattr(one, "__wrapped__", one)).__code__))
    return f"{code.__qualname__} {' '.join(parts)}"


@lru_cache(8192)
def _code_digest(code: CodeType) -> str:
    plain = (
        one for one in code.co_consts if not isinstance(one, frozenset)
    )  # its order differs between processes
    constants = [_code_digest(one) if isinstance(one, CodeType) else one for one in plain]
    return hashlib.sha256(code.co_code + repr((constants, code.co_names)).encode()).hexdigest()[:16]
