"""Makes ComfyUI's loaders keep a model in RAM, on the pages of its file, which all ranks share."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from typing import Any

import torch
from comfy import model_management
from comfy.cli_args import args as comfy_args
from torch import Tensor, nn

from ....core.base.torch_private import BUFFERS, LOAD_FROM_STATE_DICT, PARAMETERS
from ....core.models.block_hooks import wrapped

DeferredCasts = dict[nn.Module, dict[str, torch.dtype]]
"""The dtype that each weight must still be cast to, by module and name."""

_DEVICE_CHOOSERS = ("unet_inital_load_device", "unet_offload_device", "text_encoder_initial_device")
"""The functions of `model_management` that tell a loader where to put a new model."""
_ASSIGN = "assign_to_params_buffers"
"""The key by which `load_state_dict(assign=True)` tells a module to take tensors, not copy them."""


@contextmanager
def loading_into_ram(dtype_flag: str | None, casts: DeferredCasts | None) -> Iterator[None]:
    """Have a loader that runs inside build its model in RAM, under this flag of ComfyUI's.

    With `casts`, no weight changes its dtype, and the changes that are due are noted there. A rank
    then needs to cast only its share. A rank has one thread, so globals may change for so long.
    """
    stock_load = getattr(nn.Module, LOAD_FROM_STATE_DICT)
    with ExitStack() as stack:
        stack.callback(vars(comfy_args).update, dict(vars(comfy_args)))
        stack.callback(setattr, nn.Module, LOAD_FROM_STATE_DICT, stock_load)
        if dtype_flag:
            setattr(comfy_args, dtype_flag, True)
        setattr(nn.Module, LOAD_FROM_STATE_DICT, partialmethod(_load_mapped, stock_load, casts))
        for name in _DEVICE_CHOOSERS:
            stack.enter_context(wrapped(model_management, _choose_cpu, name))
        yield


def _choose_cpu(*args: Any, **kwargs: Any) -> torch.device:
    return torch.device("cpu")


def _load_mapped(
    module: nn.Module,
    stock_load: Callable[..., Any],
    casts: DeferredCasts | None,
    state_dict: Mapping[str, Tensor],
    prefix: str,
    metadata: Mapping[str, Any],
    *args: Any,
) -> Any:
    """Load one module's weights, without a copy if no dtype changes or `casts` defers the change.

    Without dynamic VRAM, a layer would copy its weights from the file.
    """
    parameters = {
        name: parameter
        for name, parameter in getattr(module, PARAMETERS).items()
        if parameter is not None
    }
    are_plain = all(
        _can_replace(parameter, state_dict.get(prefix + name))
        for name, parameter in parameters.items()
    )
    if parameters and are_plain and not getattr(module, BUFFERS) and not metadata.get(_ASSIGN):
        due_casts = {
            name: parameter.dtype
            for name, parameter in parameters.items()
            if parameter.dtype != state_dict[prefix + name].dtype
        }
        if due_casts and casts is not None:
            casts[module] = due_casts
        metadata = {**metadata, _ASSIGN: casts is not None or not due_casts}
    return stock_load(module, state_dict, prefix, metadata, *args)


def _can_replace(parameter: Tensor, stored: Tensor | None) -> bool:
    return type(stored) is Tensor and stored.device == parameter.device
