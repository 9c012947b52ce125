"""Searches what other nodes' patches hold: their mutable state, and other models."""

from collections.abc import Iterator
from dataclasses import dataclass
from io import IOBase
from itertools import chain
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from comfy.samplers import CFGGuider, Sampler
from comfy.sd import CLIP, VAE
from torch import Tensor, nn

from ....core.patches.reachability import reachable
from ....core.patches.rng import RngState
from ....core.patches.state import Snapshot
from ....core.patches.views import ModuleAttributes, ObjectFields
from ..models import patches
from ..ranks.fingerprint import is_bookkeeping
from .adapters import HOST_STATE_TYPES
from .workload import ComfyWorkload

_SET_BY_COMFYUI = {
    "model_patcher",
    "model_options",
    "original_conds",
    "conds",
    "inner_model",
    "loaded_models",
}
"""A guider's attributes that each attempt at a run sets anew, or leaves alone."""


@dataclass(frozen=True)
class PatchState:
    """The state of the patches and the random generators before a run."""

    snapshot: Snapshot
    iterators: list[Iterator[Any]]
    """State that can be neither compared nor put back."""

    @property
    def objects(self) -> list[Any]:
        """Every object whose state the snapshot holds."""
        return [holder for holder, _ in self.snapshot.held.values()]


def capture_patch_state(
    workload: ComfyWorkload, guider: CFGGuider, sampler: Sampler, with_tensors: bool
) -> PatchState:
    """Return the state that must be put back if a run starts again.

    This looks into no model that a patch holds, and reads small tensors only `with_tensors`.
    """
    patcher = workload.patcher
    constraints = workload.constraints
    model_modules = set(patcher.model.modules())
    roots = [
        RngState(workload.device),
        *guider.model_options.values(),
        *workload.module_patches,
        sampler,
        ObjectFields(guider, _SET_BY_COMFYUI),
    ]
    for functions_by_key in (*patcher.wrappers.values(), *patcher.callbacks.values()):
        roots += chain.from_iterable(functions_by_key.values())
    if constraints.patch or constraints.branches:  # a patch may keep its state on the modules
        roots += [ModuleAttributes(module, is_bookkeeping) for module in model_modules]

    skipped_types: tuple[type, ...] = (*HOST_STATE_TYPES, CFGGuider, VAE, CLIP)
    if not with_tensors:
        skipped_types += (Tensor,)

    def ends_search(value: object) -> bool:
        if isinstance(value, skipped_types):
            return True
        return isinstance(value, nn.Module) and value in model_modules

    opaque_values: list[Any] = []
    snapshot = Snapshot(reachable(roots, ends_search, opaque_values.append))
    iterators = [
        value
        for value in opaque_values
        if isinstance(value, Iterator) and not isinstance(value, IOBase)
    ]
    return PatchState(snapshot, iterators)


def models_held_by_patches(workload: ComfyWorkload) -> dict[ModelPatcher, torch.dtype | None]:
    """Return the other models that patches hold, each with its dtype if it is a VAE.

    Examples are a control model or an adapter, and the VAE that encodes its picture.
    """
    model_modules = set(workload.patcher.model.modules())
    patchers: dict[nn.Module, ModelPatcher] = {}  # by model, so that clones count once
    vae_dtypes: dict[nn.Module, torch.dtype] = {}

    def collect_and_end_search(value: Any) -> bool:
        patcher = value.patcher if isinstance(value, VAE) else value
        if isinstance(patcher, ModelPatcher) and patcher.model not in model_modules:
            patchers[patcher.model] = patcher
            vae_dtype = getattr(value, "vae_dtype", None)
            if vae_dtype:
                vae_dtypes[patcher.model] = vae_dtype
        if isinstance(value, nn.Module) and value in model_modules:
            return True
        return isinstance(value, (*HOST_STATE_TYPES, VAE, CFGGuider, Tensor))

    options = patches.options_for_ranks(workload.patcher.model_options["transformer_options"])
    roots = [*patches.patch_state(options), *workload.module_patches]
    list(reachable(roots, collect_and_end_search))  # run only for what it collects
    return {patcher: vae_dtypes.get(model) for model, patcher in patchers.items()}
