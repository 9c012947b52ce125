"""What other nodes have done to a model, and what that leaves us free to do."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrappersMP
from comfy.utils import set_attr
from torch import Tensor, nn

from ....core.base.model_call import Constraints
from ....core.patches import foreign
from ....core.patches.state import SCALARS
from . import kernels, own_caches
from .backends import OVERRIDE, Choice

Options = Mapping[str, Any]
"""ComfyUI's `transformer_options`."""
BYPASS = "bypass_lora"

_OUTSIDE_BLOCKS = {"post_input", "noise_refiner", "double_block"}
_GUESTS = {
    "DiffSynthCnetPatch",
    "ZImageControlPatch",
    "WanUni3CCnetPatch",
    "UsoStyleProjectorPatch",
}
_ROW_BY_ROW = {"NAGuidance.execute.<locals>.nag_attention_output_patch"}
_SAMPLE_BY_SAMPLE = {f"SkipLayerGuidanceDiT{kind}.execute.<locals>.skip" for kind in ("", "Simple")}
_PATCHES = "patches", "patches_replace"
_PLAIN = {
    "sigmas",
    "sample_sigmas",
    "uuids",
    "cond_or_uncond",
    "prefetch_dynamic_vbars",
    "context_window",
}
_PLAIN |= set(own_caches.OPTIONS)
_FOR_THE_HOST = {"wrappers", "callbacks", "easycache"}  # used around the model, never inside it
_AROUND_A_CALL = WrappersMP.CALC_COND_BATCH, WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL


def in_blocks(options: Options) -> list[Any]:
    """Return the patches that the model hands to its blocks. Those under `dit` run around a block, not in it."""
    added = (
        patches
        for kind, patches in options.get("patches", {}).items()
        if kind not in _OUTSIDE_BLOCKS
    )
    replacing = (
        patches.values()
        for kind, patches in options.get("patches_replace", {}).items()
        if kind != "dit"
    )
    return [patch for patches in (*added, *replacing) for patch in patches]


def overrides(options: Options) -> list[Any]:
    """Another pack's attention override, if there is one."""
    override = options.get(OVERRIDE)
    while isinstance(override, Choice) or kernels.is_sparse(override):
        override = override.theirs if isinstance(override, Choice) else kernels.behind(override)
    return list(filter(None, [override]))


def state_in(options: Options) -> list[Any]:
    """All that patches have put there. ComfyUI copies the dicts and lists around it for each call."""

    def leaves(value: Any) -> Iterator[Any]:
        if isinstance(value, dict):
            yield from (leaf for one in value.values() for leaf in leaves(one))
        else:
            yield from (
                one
                for one in (value if isinstance(value, list | tuple) else [value])
                if not isinstance(one, SCALARS)
            )

    found = leaves({key: value for key, value in options.items() if key not in _PLAIN})
    return [one for one in found if not isinstance(one, Choice) or one.theirs]


def constraints(
    model: nn.Module, options: Options, name: Callable[[Any], str], code: Sequence[Any] = ()
) -> Constraints:
    """`code` is what has been put on the model's modules."""
    inside, every = in_blocks(options), [*code, *_patches(options), *overrides(options)]
    unknown = [
        one
        for one in every
        if not (foreign.is_trusted(one) or foreign.name_of(one) in _SAMPLE_BY_SAMPLE)
    ]
    stores = own_caches.in_options(options)  # the first sample of the first call fills them for all
    by_side = [one for one in unknown if type(one).__name__ not in _GUESTS] + stores
    by_batch = [one for one in unknown if foreign.name_of(one) not in _ROW_BY_ROW] + stores
    patch, branches, batch, first = (
        name(some[0]) if some else ""
        for some in (every or state_in(for_ranks(options)), by_side, by_batch, inside)
    )
    batch = batch and f"{batch} may look across samples"
    batch = (
        "This model's batch is the frames of one video"
        if getattr(model, "use_temporal_resblocks", False)
        else batch
    )
    between = options.get("patches", {}).get("double_block") or any(
        options.get("patches_replace", {}).values()
    )
    may_mix = any(foreign.name_of(one) not in _ROW_BY_ROW for one in inside)
    tokens = may_mix or any(map(foreign.is_undeclared, overrides(options)))
    return Constraints(patch, branches, first, tokens, bool(between), batch)


def around_calls(patcher: ModelPatcher, model_options: Mapping[str, Any]) -> list[Any]:
    """Others' wrappers that see each model call on the host."""
    every = patcher.wrappers, model_options["transformer_options"].get("wrappers", {})
    keyed = (
        pair
        for wrappers in every
        for kind in _AROUND_A_CALL
        for pair in wrappers.get(kind, {}).items()
    )
    found = [
        model_options.get("model_function_wrapper"),
        *(one for key, some in keyed if not str(key).endswith("compile") for one in some),
    ]
    return [one for one in found if one and not (foreign.is_ours(one) or foreign.is_trusted(one))]


def on_modules(patcher: ModelPatcher) -> list[Any]:
    """Return the code that this clone runs in its transformer."""
    with without_object_patches(patcher):
        found = foreign.within(network(patcher)[0])
    found += [
        patch
        for name, patch in patcher.object_patches.items()
        if is_inside(patcher, name) and callable(patch)
    ]
    for name, injections in patcher.injections.items():
        found += [injection.inject for injection in injections if name != BYPASS]
    return [code for code in found if foreign.is_foreign(code) and not foreign.is_trusted(code)]


@contextmanager
def without_object_patches(patcher: ModelPatcher) -> Iterator[None]:
    """Show the transformer as it was loaded. The last clone to be sampled has left its object patches on it.

    They go back afterwards, so that ComfyUI has nothing to load again.
    """
    with ExitStack() as stack:
        for name, original in reversed(patcher.object_patches_backup.items()):
            if is_inside(patcher, name):
                with suppress(AttributeError):  # it lies within a patch that is off already
                    left = set_attr(patcher.model, name, original)
                    stack.callback(set_attr, patcher.model, name, left)
        yield


def for_the_patcher(patcher: ModelPatcher) -> dict[str, Any]:
    """The object patches that a rank's own patcher applies, since they bear on how it loads. The rest are mirrored."""
    inside = {name: one for name, one in patcher.object_patches.items() if is_inside(patcher, name)}
    replaced = tuple(f"{name}." for name, one in inside.items() if isinstance(one, nn.Module))
    return {
        name: one
        for name, one in inside.items()
        if isinstance(one, (*SCALARS, nn.Module, Tensor)) or name.startswith(replaced)
    }


def branches_in(options: Options) -> int:
    """How many conditionings a call's batch holds, one after another."""
    return len(options.get("cond_or_uncond", [0]))


def signature(options: Options) -> Hashable:
    """Tells a perturbed pass, as SkipLayerGuidance makes, from the ordinary one."""
    replaced = frozenset(
        place for places in options.get("patches_replace", {}).values() for place in places
    )
    return replaced, tuple(
        (kind, *map(foreign.name_of, patches))
        for kind, patches in options.get("patches", {}).items()
    )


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
    """The patches that move to the ranks for a whole run, with the models that they hold, and the model's stores."""
    found = {id(patch): patch for patch in _patches(options) if type(patch).__name__ in _GUESTS}
    return [*found.values(), *own_caches.in_options(options)]


def _patches(options: Options) -> Iterator[Any]:
    for patches in (patches for key in _PATCHES for patches in options.get(key, {}).values()):
        yield from patches.values() if isinstance(patches, dict) else patches
