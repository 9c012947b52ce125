"""A VAE, a text encoder or a ControlNet goes to ranks only as its loader and its LoRAs made it."""

from inspect import isroutine

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ....core.base.errors import CannotSend
from ....core.patches import foreign
from ....core.patches.state import SCALARS
from .patches import BYPASS, is_inside

_WEIGHT_CALLBACKS = (CallbacksMP.ON_LOAD, CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_INJECT_MODEL)


def check_patcher(patcher: ModelPatcher) -> None:
    """Raises `CannotSend` for a change that ranks could not be trusted to repeat."""
    replaced = [
        name
        for name, value in patcher.object_patches.items()
        if isroutine(value) or (is_inside(patcher, name) and not isinstance(value, SCALARS))
    ]
    injected = [
        name for name, injections in patcher.injections.items() if injections and name != BYPASS
    ]
    obstacles = {
        f"it has the injection {next(iter(injected), '')}": injected,
        f"a node replaces its {next(iter(replaced), '')}": replaced,
        "a node changes it as it loads": any(map(patcher.get_all_callbacks, _WEIGHT_CALLBACKS)),
    }
    for reason, present in obstacles.items():
        if present:
            raise CannotSend(reason)


def check_modules(model: nn.Module) -> None:
    """Raises `CannotSend` if another pack has hooked or replaced a method, which only this process would know."""
    if hooks := foreign.on_every_module():
        raise CannotSend(f"{foreign.name_of(hooks[0])} hooks every module of this process")
    for module in model.modules():
        if any(foreign.on(module)):
            raise CannotSend(f"another pack has changed the forward of its {type(module).__name__}")
    for kind in filter(foreign.in_class, foreign.classes_of(model.modules())):
        raise CannotSend(f"another pack has changed the class {kind.__name__}")
