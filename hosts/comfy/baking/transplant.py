"""Moves all that nodes have put on a model to its baked twin, but for the folded patches."""

import copy
import uuid
from typing import Any, NamedTuple

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.base.errors import CannotBake
from ....core.patches import foreign
from ....core.patches.retargeting import CannotRetarget, Retargeter
from ....core.patches.views import ModuleAttributes
from ..compat import QUANTIZATION_ATTRIBUTES
from ..ranks.fingerprint import is_bookkeeping
from .folding import Patches
from .recipe import not_read_back

_PATCHER_CONTENTS = (
    *("object_patches", "weight_wrapper_patches", "model_options", "attachments"),
    *("additional_models", "callbacks", "wrappers", "injections", "hook_patches"),
)
"""Where a patcher keeps what nodes have added."""
_CHOSEN_BY_THE_LOADER = {"model_config", "manual_cast_dtype", "current_patcher"}
_PLACE_IT_EARLIER = "Put Bake Model before that node"


def check_transplant(patcher: ModelPatcher) -> None:
    """Raise `CannotBake` if some of it could not be moved. This needs no baked file yet."""
    for other in patcher.get_nested_additional_models():
        if other.clone_base_uuid == patcher.clone_base_uuid:
            reason = f"a node before it has made copies of the model. {_PLACE_IT_EARLIER}"
            raise CannotBake("bake_model_has_copies", reason)
    for module in patcher.model.modules():
        if foreign.is_undeclared(type(module)):
            reason = f"another pack has put its {type(module).__name__} into the model"
            raise CannotBake("bake_foreign_layer", f"{reason}. {_PLACE_IT_EARLIER}")
    _Transplant(patcher, patcher, patcher.patches).run(options=None)


class Moved(NamedTuple):
    patcher: ModelPatcher
    options: Any


def transplant(
    patcher: ModelPatcher, baked: ModelPatcher, left: Patches, options: object = None
) -> Moved:
    """Return a clone of `patcher` on the `baked` model, with the `left` patches.

    A guider's own `options` are moved with it.
    """
    original = patcher.model
    is_same_kind = type(baked.model) is type(original) and (
        baked.model.model_type == original.model_type
    )
    if not is_same_kind or _outline(baked.model) != _outline(original):
        raise not_read_back()
    _share_what_no_file_holds(original, baked.model)
    return _Transplant(patcher, baked, left).run(options)


def _outline(model: nn.Module) -> dict[str, object]:
    """Return the shape of every layer's weight, which is None for a module without one."""
    return {
        path: getattr(getattr(module, "weight", None), "shape", None)
        for path, module in model.named_modules()
    }


def _share_what_no_file_holds(original: Any, baked: Any) -> None:
    """Give the baked model the original's sampling settings, embedders and unsaved buffers."""
    for name, child in original.named_children():
        if name != "diffusion_model":
            setattr(baked, name, copy.deepcopy(child))
    saved_names = original.diffusion_model.state_dict().keys()
    for name, buffer in original.diffusion_model.named_buffers():
        if name not in saved_names:
            path, _, buffer_name = name.rpartition(".")
            setattr(baked.diffusion_model.get_submodule(path), buffer_name, buffer)


class _Transplant:
    """One move. If the source is also the target, it is a rehearsal that changes nothing."""

    def __init__(self, source: ModelPatcher, target: ModelPatcher, patches: Patches) -> None:
        self._source = source
        self._target = target
        self._patches = patches
        self._patches_uuid = uuid.uuid4()
        self._module_pairs = [
            (module, target.model.get_submodule(path))
            for path, module in source.model.named_modules()
        ]
        self._twin_by_id = {id(module): twin for module, twin in self._module_pairs}
        self._unfinished_patchers: list[ModelPatcher] = []
        self._retargeter = Retargeter(self._substitute)

    def run(self, options: object) -> Moved:
        try:
            result: Moved = self._retargeter.retarget(Moved(self._source, options))
            for module, twin in self._module_pairs:
                self._move_attributes(module, twin)
            while self._unfinished_patchers:
                patcher = self._unfinished_patchers.pop()
                for name in _PATCHER_CONTENTS:
                    setattr(patcher, name, self._retargeter.retarget(getattr(patcher, name)))
        except CannotRetarget as error:
            reason = f"a node before it holds on to the unbaked model, in {error}"
            raise CannotBake("bake_model_is_held", f"{reason}. {_PLACE_IT_EARLIER}") from None
        return result

    def _substitute(self, value: object) -> object:
        if isinstance(value, ModelPatcher) and value.model is self._source.model:
            return self._twin_of_patcher(value)
        return self._twin_by_id.get(id(value))

    def _twin_of_patcher(self, patcher: ModelPatcher) -> ModelPatcher:
        """Return a clone on the baked model. A patch may hold an earlier clone than the source."""
        target = self._target
        twin = patcher.clone(model_override=target.get_clone_model_override())
        twin.patches = {name: list(patches) for name, patches in self._patches.items()}
        twin.patches_uuid = self._patches_uuid
        twin.cached_hook_patches = {}
        twin.parent = target
        for name in ("size", "hook_backup", "cached_patcher_init", "clone_base_uuid"):
            setattr(twin, name, getattr(target, name))
        self._unfinished_patchers.append(twin)
        return twin

    def _move_attributes(self, module: nn.Module, twin: nn.Module) -> None:
        """Move a module's settings, hooks and replaced methods."""
        attributes = {
            name: self._retargeter.retarget(value)
            for name, value in ModuleAttributes(module, _follows_from_the_file).read().items()
            if not isinstance(value, torch.dtype | type)
        }
        if twin is not module:
            ModuleAttributes(twin).write(attributes)


def _follows_from_the_file(name: str) -> bool:
    return is_bookkeeping(name) or name in QUANTIZATION_ATTRIBUTES or name in _CHOSEN_BY_THE_LOADER
