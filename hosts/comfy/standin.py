"""The model that ComfyUI samples with while the real one is on ranks.

It is the real model in all but its transformer, so samplers, guiders, ControlNets and previews work unchanged.
"""

import copy
import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

from comfy import model_management
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

Remote = Callable[[dict[str, Any]], Tensor]
"""Takes the arguments of the transformer's `_forward`, by name."""
_LOAD_STATE = ("model_loaded_weight_memory", "model_lowvram", "current_weight_patches_uuid", "dynamic_vbars")


@cache
def _weightless(kind: Any) -> Any:
    """A subclass that keeps the stock `forward`, so other packs' wrappers run on the host."""
    names = list(inspect.signature(kind._forward).parameters)[1:]

    def __init__(self: Any, real: nn.Module, remote: Remote) -> None:
        nn.Module.__init__(self)
        vars(self).update(_real=real, _remote=remote)

    def __getattr__(self: Any, name: str) -> Any:
        return getattr(vars(self)["_real"], name)

    def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._remote(dict(zip(names, args, strict=False), **kwargs))

    return type(kind.__name__, (kind,), {"__init__": __init__, "__getattr__": __getattr__, "_forward": _forward})


class StandIn(ModelPatcher):  # type: ignore[misc]
    free_on_ranks = 0.0

    @classmethod
    def of(cls, real: ModelPatcher, remote: Remote) -> "StandIn":
        model = copy.copy(real.model)
        for name in ("_modules", "_parameters", "_buffers"):
            vars(model)[name] = dict(vars(model)[name])
        for name in _LOAD_STATE:
            vars(model).pop(name, None)
        transformer = real.get_model_object("diffusion_model")
        model.diffusion_model = _weightless(transformer.__class__)(transformer, remote)

        stand_in = cls(model, real.load_device, real.offload_device)
        stand_in.object_patches = dict(real.object_patches)
        stand_in.model_options, stand_in.attachments = real.model_options, real.attachments
        stand_in.callbacks, stand_in.additional_models = real.callbacks, dict(real.additional_models)
        return stand_in

    def get_free_memory(self, device: Any) -> float:
        """ComfyUI asks this to decide how many conditionings to batch."""
        return self.free_on_ranks

    def retire(self) -> None:
        model_management.unload_model_and_clones(self, unload_additional_models=False, all_devices=True)
        self.model.current_patcher = None
        vars(self.model.diffusion_model)["_remote"] = None
