"""What other nodes have done to a model, and what that leaves us free to do."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from inspect import isroutine
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ...core.workers.wire import CannotSend, pack

Options = Mapping[str, Any]
"""ComfyUI's `transformer_options`."""

_OUTSIDE_BLOCKS = {"post_input", "double_block"}
_ROW_BY_ROW = {"NAGuidance.execute.<locals>.nag_attention_output_patch"}
_FOR_THE_HOST = {"wrappers", "callbacks", "easycache"}  # used around the model, never inside it
_FORWARDS = frozenset({"forward", "_forward", "forward_orig", "apply_model", "_apply_model", "decode"})
_WEIGHT_CALLBACKS = (CallbacksMP.ON_LOAD, CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_INJECT_MODEL)


def _name(patch: Any) -> str:
    return str(getattr(patch, "__qualname__", type(patch).__qualname__))


def in_blocks(options: Options) -> list[str]:
    """The names of the patches that run inside blocks."""
    kinds = options.get("patches", {})
    return [_name(patch) for kind, patches in kinds.items() if kind not in _OUTSIDE_BLOCKS for patch in patches]


def need_all_tokens(options: Options) -> list[str]:
    """Those of them that may look across tokens."""
    return [name.partition(".")[0] for name in in_blocks(options) if name not in _ROW_BY_ROW]


def between_blocks(options: Options) -> bool:
    return bool(options.get("patches", {}).get("double_block") or any(options.get("patches_replace", {}).values()))


def signature(options: Options) -> Hashable:
    """Tells a perturbed pass, as SkipLayerGuidance makes, from the ordinary one."""
    replaced = frozenset(place for places in options.get("patches_replace", {}).values() for place in places)
    return replaced, tuple((kind, *map(_name, patches)) for kind, patches in options.get("patches", {}).items())


def for_ranks(options: Options) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _FOR_THE_HOST}


def check_options(options: Options) -> None:
    """Raises `CannotSend`, naming the patch, if one can't be pickled or drags a model along."""
    for name, value in _entries(for_ranks(options)):
        try:
            pack(value, (ModelPatcher,))
        except CannotSend as error:
            raise CannotSend(f"the patch {name} can't be sent to ranks ({error})") from error


def _entries(options: Options) -> Iterator[tuple[str, Any]]:
    for key, value in options.items():
        if key in ("patches", "patches_replace"):
            for patches in value.values():
                for patch in patches.values() if isinstance(patches, dict) else patches:
                    yield _name(patch).partition(".")[0], patch
        else:
            yield key, value


def check_patcher(patcher: ModelPatcher) -> None:
    """Raises `CannotSend` if a rank that loads the file and applies `patcher.patches` would get another model."""
    replaced = [n for n, value in patcher.object_patches.items() if n.startswith("diffusion_model") or isroutine(value)]
    obstacles = {
        "its loader left no way to load it again": patcher.cached_patcher_init is None,
        "it has a bypass LoRA or another injection": any(patcher.injections.values()),
        "it has a hook LoRA": patcher.hook_patches,
        "a node wraps its weights": patcher.weight_wrapper_patches,
        f"a node replaces its {next(iter(replaced), '')}": replaced,
        "a node changes it as it loads": any(map(patcher.get_all_callbacks, _WEIGHT_CALLBACKS)),
        "it is compiled": "torch_compile_kwargs" in patcher.model_options,
        "ComfyUI's own MultiGPU node splits it": patcher.get_additional_models_with_key("multigpu"),
    }
    for reason, present in obstacles.items():
        if present:
            raise CannotSend(reason)


def check_modules(modules: Iterable[nn.Module]) -> None:
    """Raises `CannotSend` if another pack has hooked or replaced a forward, which only this process would know."""
    classes = set()
    for module in modules:
        kind, own = type(module), vars(module)
        classes.add(kind)
        # Undoing an object patch leaves the class's own method on the instance.
        swapped = (getattr(own[n], "__func__", None) is not getattr(kind, n, 0) for n in own.keys() & _FORWARDS)
        if module._forward_hooks or module._forward_pre_hooks or any(swapped):
            raise CannotSend(f"another pack has changed the forward of its {kind.__name__}")
    for kind in classes:
        for method in (getattr(kind, name) for name in _FORWARDS if hasattr(kind, name)):
            if not str(getattr(method, "__module__", "")).startswith(("comfy.", "torch.")):
                raise CannotSend(f"another pack has changed the class {kind.__name__}")
