"""Finds what other nodes have done to a model, and what that rules out."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.utils import set_attr
from torch import Tensor, nn

from ....core.base.model_call import Constraints
from ....core.patches import foreign
from ....core.patches.contents import SCALARS
from ..compat import is_sparse_override, override_behind_sparse
from . import kv_stores
from .backends import OVERRIDE, Choice, Override
from .backends import Options as Options

Patch = Any
"""Whatever a node has put on a model. Most are functions or callable objects."""

BYPASS = "bypass_lora"
"""The key of the injection by which ComfyUI's own bypass LoRAs run."""

_KINDS_OUTSIDE_BLOCKS = {"post_input", "noise_refiner", "double_block"}
"""The model runs these kinds of patch itself, before or between its blocks."""
_GUEST_CLASSES = {
    "DiffSynthCnetPatch",
    "ZImageControlPatch",
    "WanUni3CCnetPatch",
    "UsoStyleProjectorPatch",
}
"""ComfyUI's own patches that hold a model. See `guests`."""
_TOKENWISE_PATCHES = {"NAGuidance.execute.<locals>.nag_attention_output_patch"}
"""ComfyUI's own patches that treat each token by itself."""
_SAMPLEWISE_PATCHES = {
    "SkipLayerGuidanceDiT.execute.<locals>.skip",
    "SkipLayerGuidanceDiTSimple.execute.<locals>.skip",
}
"""ComfyUI's own patches that treat each sample by itself."""
_STOCK_OPTIONS = {
    "sigmas",
    "sample_sigmas",
    "uuids",
    "cond_or_uncond",
    "prefetch_dynamic_vbars",
    "context_window",
    *kv_stores.OPTION_KEYS,
}
"""The options that hold no state of a patch."""
_HOST_OPTIONS = {"wrappers", "callbacks", "easycache"}
"""The options that are used around the model, and never inside it."""
_CALL_WRAPPERS = (WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)


class Network(NamedTuple):
    """The part of a patcher's model that ranks run."""

    module: nn.Module
    prefix: str
    """The start of the names by which the patcher knows its weights."""


def network_of(patcher: ModelPatcher) -> Network:
    """Return a diffusion model's transformer, or the whole of any other model."""
    if hasattr(patcher.model, "diffusion_model"):
        return Network(patcher.get_model_object("diffusion_model"), "diffusion_model.")
    return Network(patcher.model, "")


def is_in_network(patcher: ModelPatcher, name: str) -> bool:
    """Return whether the weight or object patch of this name belongs to what ranks run."""
    return name.startswith("diffusion_model") or not hasattr(patcher.model, "diffusion_model")


def _all_patches(options: Options) -> Iterator[Patch]:
    for key in ("patches", "patches_replace"):
        for patches in options.get(key, {}).values():
            yield from patches.values() if isinstance(patches, dict) else patches


def patches_in_blocks(options: Options) -> list[Patch]:
    """Return the patches that the model hands to its blocks."""
    inside: list[Patch] = []
    for kind, patches in options.get("patches", {}).items():
        if kind not in _KINDS_OUTSIDE_BLOCKS:
            inside.extend(patches)
    for kind, replacements in options.get("patches_replace", {}).items():
        if kind != "dit":  # those run around a block, not in it
            inside.extend(replacements.values())
    return inside


def foreign_overrides(options: Options) -> list[Override]:
    """Return another pack's attention override in a list, which is empty if there is none.

    Model Sparse Attention's does not count. It keeps no state, and treats each sample and head by
    itself.
    """
    override: Any = options.get(OVERRIDE)
    while True:
        if isinstance(override, Choice):
            override = override.other_override
        elif is_sparse_override(override):
            override = override_behind_sparse(override)
        else:
            return [override] if override else []


def guests(options: Options) -> list[Any]:
    """Return what moves to the ranks for a whole run: patches that hold a model, and stores."""
    by_id = {id(patch): patch for patch in _all_patches(options) if _is_guest(patch)}
    return [*by_id.values(), *kv_stores.stores_in(options)]


def _is_guest(patch: Patch) -> bool:
    return type(patch).__name__ in _GUEST_CLASSES


def patch_state(options: Options) -> list[Any]:
    """Return all objects that patches have put into the options.

    The dicts and lists around them are left out, since ComfyUI copies those for each call.
    """
    added = {key: value for key, value in options.items() if key not in _STOCK_OPTIONS}
    return [leaf for leaf in _objects_in(added) if not _is_only_our_backend(leaf)]


def _objects_in(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        for item in value.values():
            yield from _objects_in(item)
        return
    items = value if isinstance(value, list | tuple) else [value]
    for item in items:
        if not isinstance(item, SCALARS):
            yield item


def _is_only_our_backend(value: object) -> bool:
    return isinstance(value, Choice) and not value.other_override


def options_for_ranks(options: Options) -> dict[str, Any]:
    """Return the options without those that only the host uses."""
    return {key: value for key, value in options.items() if key not in _HOST_OPTIONS}


def count_branches(options: Options) -> int:
    """Return how many conditionings a call's batch holds, one after another."""
    return len(options.get("cond_or_uncond", [0]))


def signature(options: Options) -> Hashable:
    """Return what tells a perturbed pass, as SkipLayerGuidance makes, from the ordinary one."""
    replaced_places: set[Hashable] = set()
    for replacements in options.get("patches_replace", {}).values():
        replaced_places.update(replacements)
    added = tuple(
        (kind, *map(foreign.name_of, patches))
        for kind, patches in options.get("patches", {}).items()
    )
    return frozenset(replaced_places), added


def constraints(
    model: nn.Module,
    options: Options,
    author_of: Callable[[Patch], str],
    module_code: Sequence[Patch] = (),
) -> Constraints:
    """Return what the model, the patches in its options and the code on its modules rule out."""

    def first_author(patches: Sequence[Patch]) -> str:
        return author_of(patches[0]) if patches else ""

    block_patches = patches_in_blocks(options)
    overrides = foreign_overrides(options)
    all_patches = [*module_code, *_all_patches(options), *overrides]
    unknown = [patch for patch in all_patches if not _is_samplewise(patch)]
    stores = kv_stores.stores_in(options)  # the first sample of the first call fills them for all
    need_stock_calls = [patch for patch in unknown if not _is_guest(patch)] + stores
    may_mix_samples = [patch for patch in unknown if not _is_tokenwise(patch)] + stores

    patch_author = first_author(all_patches or patch_state(options_for_ranks(options)))
    branches_author = first_author(need_stock_calls)
    batch_author = first_author(may_mix_samples)
    block_author = first_author(block_patches)

    if getattr(model, "use_temporal_resblocks", False):
        why_samples_mix = "This model's batch is the frames of one video"
    elif batch_author:
        why_samples_mix = f"{batch_author} may look across samples"
    else:
        why_samples_mix = ""

    are_tokenwise = all(_is_tokenwise(patch) for patch in block_patches)
    may_mix_tokens = not are_tokenwise or any(map(foreign.is_undeclared, overrides))
    return Constraints(
        patch_author,
        branches_author,
        block_author,
        may_mix_tokens,
        _runs_between_blocks(options),
        why_samples_mix,
    )


def _is_samplewise(patch: Patch) -> bool:
    return foreign.is_trusted(patch) or foreign.name_of(patch) in _SAMPLEWISE_PATCHES


def _is_tokenwise(patch: Patch) -> bool:
    return foreign.name_of(patch) in _TOKENWISE_PATCHES


def _runs_between_blocks(options: Options) -> bool:
    if options.get("patches", {}).get("double_block"):
        return True
    return any(options.get("patches_replace", {}).values())


def foreign_call_wrappers(patcher: ModelPatcher, model_options: Mapping[str, Any]) -> list[Patch]:
    """Return other nodes' wrappers that see each model call on the host."""
    wrappers = [model_options.get("model_function_wrapper")]
    for by_kind in (patcher.wrappers, model_options["transformer_options"].get("wrappers", {})):
        for kind in _CALL_WRAPPERS:
            for key, keyed_wrappers in by_kind.get(kind, {}).items():
                if not str(key).endswith("compile"):
                    wrappers.extend(keyed_wrappers)
    return [
        wrapper
        for wrapper in wrappers
        if wrapper and not foreign.is_ours(wrapper) and not foreign.is_trusted(wrapper)
    ]


def foreign_module_code(patcher: ModelPatcher) -> list[Patch]:
    """Return other packs' code that this clone runs on the modules of its transformer."""
    with without_object_patches(patcher):
        candidates = foreign.patches_within(network_of(patcher).module)
    for name, patch in patcher.object_patches.items():
        if is_in_network(patcher, name) and callable(patch):
            candidates.append(patch)
    for name, injections in patcher.injections.items():
        if name != BYPASS:
            candidates += [injection.inject for injection in injections]
    return [
        code for code in candidates if foreign.is_foreign(code) and not foreign.is_trusted(code)
    ]


@contextmanager
def without_object_patches(patcher: ModelPatcher) -> Iterator[None]:
    """Show the transformer as it was loaded.

    The last clone to be sampled has left its object patches on it. They go back afterwards, so
    that ComfyUI has nothing to load again.
    """
    with ExitStack() as stack:
        for name, original in reversed(patcher.object_patches_backup.items()):
            if is_in_network(patcher, name):
                with suppress(AttributeError):  # it lies within a patch that is off already
                    patch = set_attr(patcher.model, name, original)
                    stack.callback(set_attr, patcher.model, name, patch)
        yield


def load_time_object_patches(patcher: ModelPatcher) -> dict[str, Patch]:
    """Return the object patches that bear on how the model loads.

    A rank's own patcher applies these. The others reach it by state sync.
    """
    in_network = {
        name: patch
        for name, patch in patcher.object_patches.items()
        if is_in_network(patcher, name)
    }
    replaced_modules = tuple(
        f"{name}." for name, patch in in_network.items() if isinstance(patch, nn.Module)
    )
    return {
        name: patch
        for name, patch in in_network.items()
        if isinstance(patch, (*SCALARS, nn.Module, Tensor)) or name.startswith(replaced_modules)
    }
