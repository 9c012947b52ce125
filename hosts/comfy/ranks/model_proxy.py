"""The model that ComfyUI samples with while the real one is on ranks.

It is the real model in all but its transformer, so samplers, guiders, ControlNets and previews work unchanged.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, partialmethod
from types import MethodType
from typing import Any

from comfy import model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP, get_all_wrappers
from torch import nn

from ....core.base.errors import CannotSend
from ....core.models.block_hooks import wrapped
from ....core.patches import foreign
from ..models.patches import is_inside

_ON_THE_REAL_ONE = CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_CLEANUP  # the guider calls these itself
_LOAD_STATE = (
    "model_loaded_weight_memory",
    "model_lowvram",
    "current_weight_patches_uuid",
    "dynamic_vbars",
)


@dataclass(frozen=True)
class Invocation:
    """A call of a method or a layer of the transformer. Its `transformer_options`, if any, are among the keywords."""

    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Remote = Callable[[Invocation], Any]


@cache
def _weightless(kind: Any) -> Any:
    """A subclass whose methods that use weights run on the ranks."""

    def __init__(self: Any, real: nn.Module, remote: Remote) -> None:
        vars(self).update(vars(nn.Module()), _real=real, _remote=remote)

    def __getattr__(self: Any, name: str) -> Any:
        return getattr(vars(self)["_real"], name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    def __delattr__(self: Any, name: str) -> None:
        delattr(self._real, name)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "destination" not in kwargs:  # a Control-LoRA builds itself from them
            raise CannotSend("another node reads its weights")
        return kwargs["destination"]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        wrappers = get_all_wrappers(
            WrappersMP.DIFFUSION_MODEL, kwargs.get("transformer_options", {})
        )
        changed = foreign.is_foreign(kind.forward) or any(foreign.on(self._real))
        if (
            wrappers and hasattr(kind, "_forward") and not changed
        ):  # the stock forward runs them here
            return kind.forward(self, *args, **kwargs)
        return self._remote(Invocation("forward", args, kwargs))

    def _forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        names = list(inspect.signature(kind._forward).parameters)[1:]
        at = names.index("transformer_options") if "transformer_options" in names else len(args)
        return self._remote(
            Invocation(
                "_forward", args[:at], dict(zip(names[at:], args[at:], strict=False), **kwargs)
            )
        )

    def preprocess(self: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._remote(Invocation(method, args, kwargs))

    methods = __init__, __getattr__, __setattr__, __delattr__, state_dict, forward, _forward
    of_conditionings = {
        name: partialmethod(preprocess, name)
        for name in dir(kind)
        if name.startswith("preprocess_")
    }
    return type(
        kind.__name__,
        (kind,),
        {m.__name__: m for m in methods if hasattr(kind, m.__name__)} | of_conditionings,
    )


@contextmanager
def layers_on_ranks(real: ModelPatcher, remote: Remote) -> Iterator[None]:
    """Sends calls of the real transformer's layers to the ranks, since the host's are off the card and lack LoRAs.

    Qwen-Image's Fun ControlNet borrows the embedders in this way, and SD3.5's ControlNets copy their weights.
    """

    def forward(path: str, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        return remote(Invocation(path, args, kwargs))

    def state_dict(path: str, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "destination" not in kwargs and any(
            key.startswith(f"diffusion_model.{path}.") for key in real.patches
        ):
            raise CannotSend(f"another node reads the patched weights of its {path}")
        return stock(*args, **kwargs)

    with ExitStack() as stack:
        stack.enter_context(
            wrapped(
                real.get_model_object("diffusion_model"), partial(forward, "forward"), "_call_impl"
            )
        )
        for path, layer in real.get_model_object("diffusion_model").named_modules():
            if path and next(layer.parameters(), None) is not None:
                stack.enter_context(wrapped(layer, partial(forward, path)))
                stack.enter_context(wrapped(layer, partial(state_dict, path), "state_dict"))
        yield


class ModelProxy(ModelPatcher):  # type: ignore[misc]
    free_on_ranks = 0.0

    @classmethod
    def of(cls, real: ModelPatcher, remote: Remote) -> "ModelProxy":
        model = copy.copy(real.model)
        for name in ("_modules", "_parameters", "_buffers"):
            vars(model)[name] = dict(vars(model)[name])
        for name in _LOAD_STATE:
            vars(model).pop(name, None)
        transformer = real.get_model_object("diffusion_model")
        model.diffusion_model = _weightless(transformer.__class__)(transformer, remote)

        proxy = cls(model, real.load_device, real.offload_device)
        outside = (
            (name, value)
            for name, value in real.object_patches.items()
            if not is_inside(real, name)
        )
        proxy.object_patches = {
            name: MethodType(one.__func__, model)
            if getattr(one, "__self__", None) is real.model
            else one
            for name, one in outside
        }
        proxy.patches = {
            name: value for name, value in real.patches.items() if not is_inside(real, name)
        }
        proxy.model_options, proxy.attachments = real.model_options, real.attachments
        proxy.callbacks = {
            kind: some for kind, some in real.callbacks.items() if kind not in _ON_THE_REAL_ONE
        }
        proxy.additional_models = dict(real.additional_models)
        return proxy

    def get_free_memory(self, device: Any) -> float:
        """ComfyUI asks this to decide how many conditionings to batch."""
        return self.free_on_ranks

    def model_patches_models(self) -> list[Any]:
        """The models of patches inside the transformer are on the ranks."""
        wrapper = self.model_options.get("model_function_wrapper")
        return list(wrapper.models()) if hasattr(wrapper, "models") else []

    def patch_hooks(self, hooks: Any) -> None:
        """The ranks apply hook LoRAs, as each call tells them."""
        self.current_hooks = hooks

    def retire(self) -> None:
        model_management.unload_model_and_clones(
            self, unload_additional_models=False, all_devices=True
        )
        self.model.current_patcher = None
        vars(self.model.diffusion_model)["_remote"] = None
