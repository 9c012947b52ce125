"""Checks that a model is as its loader and its LoRAs made it.

Only then does a VAE, a text encoder or a ControlNet go to ranks.
"""

from inspect import isroutine

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ....core.base.errors import CannotSend
from ....core.patches import foreign
from ....core.patches.contents import SCALARS
from .patches import BYPASS, is_in_network

_WEIGHT_CALLBACKS = (CallbacksMP.ON_LOAD, CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_INJECT_MODEL)


def check_patcher(patcher: ModelPatcher) -> None:
    """Raise `CannotSend` for a change that ranks could not be trusted to repeat."""
    for name, injections in patcher.injections.items():
        if injections and name != BYPASS:
            raise CannotSend(f"it has the injection {name}")
    for name, patch in patcher.object_patches.items():
        if isroutine(patch) or (is_in_network(patcher, name) and not isinstance(patch, SCALARS)):
            raise CannotSend(f"a node replaces its {name}")
    if any(patcher.get_all_callbacks(kind) for kind in _WEIGHT_CALLBACKS):
        raise CannotSend("a node changes it as it loads")


def check_modules(model: nn.Module) -> None:
    """Raise `CannotSend` if another pack has hooked or replaced a method in this process."""
    global_hooks = foreign.on_every_module()
    if global_hooks:
        raise CannotSend(f"{foreign.name_of(global_hooks[0])} hooks every module of this process")
    for module in model.modules():
        if any(foreign.patches_on(module)):
            raise CannotSend(f"another pack has changed the forward of its {type(module).__name__}")
    for module_class in foreign.classes_of(model.modules()):
        if foreign.patched_methods(module_class):
            raise CannotSend(f"another pack has changed the class {module_class.__name__}")
