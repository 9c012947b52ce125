"""Builds the model that ComfyUI samples with while the real one is on ranks.

It is the real model in all but its transformer, so samplers, guiders, ControlNets and previews
work unchanged.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial, partialmethod
from types import MethodType
from typing import Any

import torch
from comfy import model_management
from comfy.hooks import HookGroup
from comfy.model_base import BaseModel
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, WrappersMP, get_all_wrappers
from torch import nn

from ....core.base.errors import CannotSend
from ....core.base.torch_private import BUFFERS, CALL_IMPL, PARAMETERS, SUBMODULES
from ....core.models.block_hooks import wrapped
from ....core.patches import foreign
from ..compat import INNER_FORWARD
from ..models.patches import is_in_network

_REAL_MODEL_CALLBACKS = (CallbacksMP.ON_PRE_RUN, CallbacksMP.ON_CLEANUP)
"""The guider calls these on the real model itself."""
_LOAD_STATE = (
    "model_loaded_weight_memory",
    "model_lowvram",
    "current_weight_patches_uuid",
    "dynamic_vbars",
)
"""The attributes in which ComfyUI notes how a model is loaded."""


@dataclass(frozen=True)
class Invocation:
    """A call of a method or a layer of the transformer."""

    method: str
    """The name of the method, or the path of the layer."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    """The `transformer_options`, if any, are always among these."""


RemoteCall = Callable[[Invocation], Any]
"""Makes a call on the ranks, and returns its result."""


@cache
def _weightless_subclass(base: Any) -> Any:
    """Return a subclass of a transformer's class whose methods that use weights run on the ranks.

    It has the same name, and forwards all attributes to the real transformer.
    """

    def __init__(self: Any, real: nn.Module, remote: RemoteCall) -> None:
        vars(self).update(vars(nn.Module()), _real=real, _remote=remote)

    def __getattr__(self: Any, name: str) -> Any:
        return getattr(vars(self)["_real"], name)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        setattr(self._real, name, value)

    def __delattr__(self: Any, name: str) -> None:
        delattr(self._real, name)

    def state_dict(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A parent module passes a destination. A Control-LoRA, which is built from the weights,
        # passes none.
        if "destination" not in kwargs:
            raise CannotSend("another node reads its weights")
        return kwargs["destination"]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("transformer_options", {})
        wrappers = get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        is_changed = foreign.is_foreign(base.forward) or any(foreign.patches_on(self._real))
        if wrappers and hasattr(base, INNER_FORWARD) and not is_changed:
            # The stock forward runs the wrappers here, around `inner_forward`.
            return base.forward(self, *args, **kwargs)
        return self._remote(Invocation("forward", args, kwargs))

    def inner_forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._remote(_inner_invocation(base, args, kwargs))

    def preprocess(self: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self._remote(Invocation(method, args, kwargs))

    methods: dict[str, Any] = {
        "__init__": __init__,
        "__getattr__": __getattr__,
        "__setattr__": __setattr__,
        "__delattr__": __delattr__,
        "state_dict": state_dict,
        "forward": forward,
    }
    if hasattr(base, INNER_FORWARD):
        methods[INNER_FORWARD] = inner_forward
    for name in dir(base):
        if name.startswith("preprocess_"):  # these prepare a conditioning
            methods[name] = partialmethod(preprocess, name)
    return type(base.__name__, (base,), methods)


def _inner_invocation(base: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
    """Return a call of the inner forward, with keywords from `transformer_options` on."""
    _, *names = inspect.signature(getattr(base, INNER_FORWARD)).parameters
    takes_options = "transformer_options" in names
    positional = names.index("transformer_options") if takes_options else len(args)
    keywords = dict(zip(names[positional:], args[positional:], strict=False), **kwargs)
    return Invocation(INNER_FORWARD, args[:positional], keywords)


@contextmanager
def layers_on_ranks(real: ModelPatcher, remote: RemoteCall) -> Iterator[None]:
    """Send calls of the real transformer's layers to the ranks.

    The host's layers are off the card, and lack the LoRAs. Qwen-Image's Fun ControlNet borrows the
    embedders in this way, and SD3.5's ControlNets copy their weights.
    """

    def forward(path: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return remote(Invocation(path, args, kwargs))

    def state_dict(path: str, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_read_directly = "destination" not in kwargs
        prefix = f"diffusion_model.{path}."
        if is_read_directly and any(key.startswith(prefix) for key in real.patches):
            raise CannotSend(f"another node reads the patched weights of its {path}")
        return stock(*args, **kwargs)

    transformer = real.get_model_object("diffusion_model")
    with ExitStack() as stack:
        stack.enter_context(wrapped(transformer, partial(forward, "forward"), CALL_IMPL))
        for path, layer in transformer.named_modules():
            has_weights = next(layer.parameters(), None) is not None
            if path and has_weights:
                stack.enter_context(wrapped(layer, partial(forward, path)))
                stack.enter_context(wrapped(layer, partial(state_dict, path), "state_dict"))
        yield


class ModelProxy(ModelPatcher):  # type: ignore[misc]
    """The patcher of a model whose transformer is on ranks."""

    free_on_ranks = 0.0
    """The bytes that the ranks have left for a call's batch."""

    @classmethod
    def of(cls, real: ModelPatcher, remote: RemoteCall) -> "ModelProxy":
        """Return a proxy that has all of the real model's patches outside its transformer."""
        model = _weightless_copy(real, remote)
        proxy = cls(model, real.load_device, real.offload_device)
        proxy.object_patches = {
            name: _rebind(patch, real.model, model)
            for name, patch in real.object_patches.items()
            if not is_in_network(real, name)
        }
        proxy.patches = {
            name: patches for name, patches in real.patches.items() if not is_in_network(real, name)
        }
        proxy.model_options = real.model_options
        proxy.attachments = real.attachments
        proxy.callbacks = {
            kind: callbacks
            for kind, callbacks in real.callbacks.items()
            if kind not in _REAL_MODEL_CALLBACKS
        }
        proxy.additional_models = dict(real.additional_models)
        return proxy

    def get_free_memory(self, device: torch.device) -> float:
        """Return the ranks' free bytes. They decide how many conditionings ComfyUI batches."""
        return self.free_on_ranks

    def model_patches_models(self) -> list[ModelPatcher]:
        """Return only the wrapper's models. Those of the transformer's patches are on ranks."""
        wrapper = self.model_options.get("model_function_wrapper")
        return list(wrapper.models()) if hasattr(wrapper, "models") else []

    def patch_hooks(self, hooks: HookGroup | None) -> None:
        """Only note the hook LoRAs. The ranks apply them, as each call tells them."""
        self.current_hooks = hooks

    def retire(self) -> None:
        """Take the proxy off ComfyUI's list of loaded models, and let go of the run."""
        model_management.unload_model_and_clones(
            self, unload_additional_models=False, all_devices=True
        )
        self.model.current_patcher = None
        vars(self.model.diffusion_model)["_remote"] = None


def _weightless_copy(real: ModelPatcher, remote: RemoteCall) -> BaseModel:
    """Return a shallow copy of a patcher's model, with a transformer that calls the ranks."""
    model = copy.copy(real.model)
    attributes = vars(model)
    for name in (SUBMODULES, PARAMETERS, BUFFERS):
        attributes[name] = dict(attributes[name])
    for name in _LOAD_STATE:
        attributes.pop(name, None)
    transformer = real.get_model_object("diffusion_model")
    model.diffusion_model = _weightless_subclass(transformer.__class__)(transformer, remote)
    return model


def _rebind(patch: Any, real_model: BaseModel, model_copy: BaseModel) -> Any:
    """Return an object patch for the copy. A method of the real model is bound to the copy."""
    if getattr(patch, "__self__", None) is real_model:
        return MethodType(patch.__func__, model_copy)
    return patch
