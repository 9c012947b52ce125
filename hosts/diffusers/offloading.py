"""Reads accelerate's offloading in the user's process, and imitates it on ranks."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...core.base.torch_private import FORWARD_HOOKS, FORWARD_PRE_HOOKS
from ...core.patches.weights import direct_weights
from .compat import ACCELERATE_HOOK, FORWARD_UNDER_ACCELERATE


def accelerate_hooks(module: nn.Module) -> list[Any]:
    """Return accelerate's hooks on this module itself. Several come as one `SequentialHook`."""
    hook = vars(module).get(ACCELERATE_HOOK)
    if not hook:
        return []
    return list(getattr(hook, "hooks", [hook]))


def is_sequentially_offloaded(model: nn.Module) -> bool:
    """Return whether weights come to the device a layer at a time. If not, all must fit there."""
    return any(weight.is_meta for weight in model.parameters())


def real_weight(module: nn.Module, name: str, weight: Tensor) -> Tensor:
    """Return a weight with its data, which under sequential offloading accelerate's hook holds."""
    if not weight.is_meta:
        return weight
    hook = next(hook for hook in accelerate_hooks(module) if hook.weights_map is not None)
    offloaded_weight: Tensor = hook.weights_map[name]
    return offloaded_weight


def offload_sequentially(model: nn.Module, device: torch.device) -> None:
    """Hook a rank's model so that each layer's weights are on the device only while it runs."""
    for module in model.modules():
        weights = list(direct_weights(module))
        if weights:
            module.register_forward_pre_hook(partial(_move_weights, weights, device))
            module.register_forward_hook(partial(_move_weights, weights, torch.device("cpu")))


def _move_weights(
    weights: Sequence[tuple[str, str, Tensor]], device: torch.device, module: nn.Module, *_: Any
) -> None:
    """Put a layer's weights on a device. Those in RAM are kept, so the way back copies nothing."""
    for kind, name, tensor in weights:
        vars(module)[kind][name] = tensor.to(device)


@contextmanager
def holding_weights_on_device(module: nn.Module) -> Iterator[None]:
    """Fetch a sequentially offloaded module's weights once, for any number of calls."""
    with ExitStack() as stack:
        for layer in module.modules():
            _suspend_accelerate_hook(stack, layer)
            _suspend_rank_hooks(stack, layer)
        yield


def _suspend_accelerate_hook(stack: ExitStack, layer: nn.Module) -> None:
    """Have accelerate fetch a layer's weights now, and offload them when the stack closes."""
    attributes = vars(layer)
    hook = attributes.get(ACCELERATE_HOOK)
    if hook and getattr(hook, "offload", False):
        hook.pre_forward(layer)
        stack.callback(hook.post_forward, layer, None)
        stack.callback(attributes.update, forward=attributes["forward"])
        attributes["forward"] = attributes[FORWARD_UNDER_ACCELERATE]


def _suspend_rank_hooks(stack: ExitStack, layer: nn.Module) -> None:
    """Run the hooks of `offload_sequentially` now and when the stack closes, and not in between."""
    attributes = vars(layer)
    for kind in (FORWARD_HOOKS, FORWARD_PRE_HOOKS):
        for hook_id, hook in attributes[kind].items():
            if getattr(hook, "func", None) is not _move_weights:
                continue
            if kind == FORWARD_PRE_HOOKS:
                hook(layer)
            else:
                stack.callback(hook, layer)
            stack.callback(attributes.update, {kind: attributes[kind]})
            attributes[kind] = attributes[kind].copy()
            del attributes[kind][hook_id]
