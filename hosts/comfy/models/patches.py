"""What other nodes have done to a model, and what that leaves us free to do."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from inspect import isroutine
from itertools import repeat
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ....core.run.call import Needs
from ....core.workers.wire import CannotSend, Known, pack

Options = Mapping[str, Any]
"""ComfyUI's `transformer_options`."""
SCALARS = bool, int, float, str, torch.dtype, type(None)

_OUTSIDE_BLOCKS = {"post_input", "noise_refiner", "double_block"}
_GUESTS = {"DiffSynthCnetPatch", "ZImageControlPatch", "WanUni3CCnetPatch", "UsoStyleProjectorPatch"}
_ROW_BY_ROW = {"NAGuidance.execute.<locals>.nag_attention_output_patch"}
_SAMPLE_BY_SAMPLE = {f"SkipLayerGuidanceDiT{kind}.execute.<locals>.skip" for kind in ("", "Simple")}
_PATCHES = "patches", "patches_replace"
_PLAIN = {"sigmas", "sample_sigmas", "uuids", "cond_or_uncond", "prefetch_dynamic_vbars"}  # ComfyUI's own values
_FOR_THE_HOST = {"wrappers", "callbacks", "easycache"}  # used around the model, never inside it
_FORWARDS = {"forward", "_forward", "forward_orig", "apply_model", "_apply_model"}
_FORWARDS |= {"decode", "encode", "encode_token_weights"}
_WEIGHT_CALLBACKS = (CallbacksMP.ON_LOAD, CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_INJECT_MODEL)


def _name(patch: Any) -> str:
    return str(getattr(patch, "__qualname__", type(patch).__qualname__))


def in_blocks(options: Options) -> list[str]:
    """The names of the patches that run inside blocks."""
    kinds = options.get("patches", {})
    return [_name(patch) for kind, patches in kinds.items() if kind not in _OUTSIDE_BLOCKS for patch in patches]


def needs(model: nn.Module, options: Options) -> Needs:
    inside, batch = in_blocks(options), ""
    across_tokens = [name for name in inside if name not in _ROW_BY_ROW]
    across_samples = [name for name in map(_name, _patches(options)) if name not in _ROW_BY_ROW | _SAMPLE_BY_SAMPLE]
    heads, tokens, samples = (
        next(iter(some), "").partition(".")[0] for some in (inside, across_tokens, across_samples)
    )
    if getattr(model, "use_temporal_resblocks", False):
        batch = "This model's batch is the frames of one video"
    elif samples:
        batch = f"The patch {samples} may look across samples"
    between = options.get("patches", {}).get("double_block") or any(options.get("patches_replace", {}).values())
    return Needs(heads, tokens, batch, bool(between))


def sides_in(options: Options) -> int:
    """How many conditionings a call's batch holds, one after another."""
    return len(options.get("cond_or_uncond", [0]))


def signature(options: Options) -> Hashable:
    """Tells a perturbed pass, as SkipLayerGuidance makes, from the ordinary one."""
    replaced = frozenset(place for places in options.get("patches_replace", {}).values() for place in places)
    return replaced, tuple((kind, *map(_name, patches)) for kind, patches in options.get("patches", {}).items())


def for_ranks(options: Options) -> dict[str, Any]:
    return {key: value for key, value in options.items() if key not in _FOR_THE_HOST}


def network(patcher: ModelPatcher) -> tuple[nn.Module, str]:
    """What ranks run, and the prefix of its weights' names: a diffusion model's transformer, or all of another."""
    if hasattr(patcher.model, "diffusion_model"):
        return patcher.get_model_object("diffusion_model"), "diffusion_model."
    return patcher.model, ""


def is_inside(patcher: ModelPatcher, name: str) -> bool:
    """Whether a weight or an object patch belongs to that."""
    return name.startswith("diffusion_model") or not hasattr(patcher.model, "diffusion_model")


def guests(options: Options) -> list[Any]:
    """The patches that move to the ranks for a whole run, with the models that they hold."""
    found = {id(patch): patch for _, patch in _entries(options) if type(patch).__name__ in _GUESTS}
    return list(found.values())


def check_options(options: Options, known: Known) -> None:
    """Raises `CannotSend`, naming the patch, if one can't be pickled or drags a model along."""
    for name, value in _entries(for_ranks(options)):
        try:
            pack(value, (ModelPatcher,), known)
        except CannotSend as error:
            raise CannotSend(f"the patch {name} can't be sent to ranks ({error})") from error


class States:
    """Notices a patch that stores something during a call. On a rank that would be lost with its copy."""

    def __init__(self, options: Options, known: Known) -> None:
        self._entries, self._known = [entry for entry in _entries(options) if entry[0] not in _PLAIN], known
        self._read()  # pickling caches a thing or two on classes
        self._before = self._read()

    def changed(self) -> str | None:
        after = zip(self._entries, self._before, self._read(), strict=True)
        return next((name for (name, _), old, new in after if old[0] != new[0]), None)

    def _read(self) -> list[Any]:
        states: list[Any] = []
        for _, value in self._entries:
            try:
                parcel = pack(value, (ModelPatcher,), self._known)
                states.append(((parcel.data, [tensor.data_ptr() for tensor in parcel.tensors]), parcel))
            except CannotSend:
                states.append(((b"", []), None))
        return states


def _entries(options: Options) -> Iterator[tuple[str, Any]]:
    yield from ((_name(patch).partition(".")[0], patch) for patch in _patches(options))
    yield from ((key, value) for key, value in options.items() if key not in _PATCHES)


def _patches(options: Options) -> Iterator[Any]:
    for patches in (patches for key in _PATCHES for patches in options.get(key, {}).values()):
        yield from patches.values() if isinstance(patches, dict) else patches


def check_patcher(patcher: ModelPatcher) -> None:
    """Raises `CannotSend` for a change to the model that ranks could not be trusted to repeat."""
    replaced = [
        name
        for name, value in patcher.object_patches.items()
        if isroutine(value) or (is_inside(patcher, name) and not isinstance(value, SCALARS))
    ]
    injected = [name for name, injections in patcher.injections.items() if injections and name != "bypass_lora"]
    obstacles = {
        f"it has the injection {next(iter(injected), '')}": injected,
        f"a node replaces its {next(iter(replaced), '')}": replaced,
        "a node changes it as it loads": any(map(patcher.get_all_callbacks, _WEIGHT_CALLBACKS)),
    }
    for reason, present in obstacles.items():
        if present:
            raise CannotSend(reason)


class Ours:
    """A wrapper that Blockstride put on a layer."""

    def __init__(self, wrapper: Callable[..., Any], path: str) -> None:
        self._wrapper, self._path = wrapper, path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._path, *args, **kwargs)


class ModuleWatch:
    """Repeats `check_modules` during each model call, but only if something that it looks at has changed."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = list(modules)
        self._hooks = [hooks for one in self._modules for hooks in (one._forward_hooks, one._forward_pre_hooks)]
        classes = {base for kind in set(map(type, self._modules)) for base in kind.__mro__}
        self._states = [vars(one) for one in self._modules]
        self._classes = [(vars(kind), name) for kind in classes for name in vars(kind).keys() & _FORWARDS]
        self._seen: Any = None

    def check(self) -> None:
        forwards = list(map(dict.get, self._states, repeat("forward"))), [own[name] for own, name in self._classes]
        if self._seen != (seen := (any(self._hooks), sum(map(len, self._states)), forwards)):
            check_modules(self._modules)
            self._seen = seen


def check_modules(modules: Iterable[nn.Module]) -> None:
    """Raises `CannotSend` if another pack has hooked or replaced a forward, which only this process would know."""
    classes = set()
    for module in modules:
        kind, own = type(module), vars(module)
        classes.add(kind)
        # Undoing an object patch leaves the class's own method on the instance.
        theirs = (name for name in own.keys() & _FORWARDS if not isinstance(getattr(own[name], "func", None), Ours))
        swapped = (getattr(own[name], "__func__", None) is not getattr(kind, name, 0) for name in theirs)
        if module._forward_hooks or module._forward_pre_hooks or any(swapped):
            raise CannotSend(f"another pack has changed the forward of its {kind.__name__}")
    for kind in {base for leaf in classes for base in leaf.__mro__}:
        for name in vars(kind).keys() & _FORWARDS:
            home = getattr(vars(kind)[name], "__globals__", {}).get("__name__", "")
            if home.partition(".")[0] not in ("comfy", "torch", kind.__module__.partition(".")[0]):
                raise CannotSend(f"another pack has changed the class {kind.__name__}")
