"""Picks what the planner times of one of ComfyUI's models: its largest layer, and its attention."""

import copy
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules import attention
from torch import Tensor, nn

from ....core.attention.kernel import Kernel
from ....core.base.torch_private import FORWARD_HOOKS, FORWARD_PRE_HOOKS
from ....core.patches import foreign
from ....core.workers.survey import Sample
from ..compat import is_dynamic_vram_handle
from .backends import EXACT_KERNELS, OVERRIDE, Choice, Options, Override, resolve_attention


def sample_of(generic: Sample, options: Options, choice: Choice | None) -> Sample:
    """Return the sample with a layer that can be sent, and with the attention that will run.

    Another pack's override is timed only if it is a known kernel.
    """
    other_override = choice.other_override if choice else options.get(OVERRIDE)
    if not (other_override and foreign.is_trusted(other_override)):
        other_override = None
    override = Choice(choice.name, choice.function, other_override) if choice else other_override

    if other_override:
        kernel_name = foreign.name_of(other_override)
    elif choice:
        kernel_name = choice.name
    else:
        kernel_name = attention.optimized_attention.__name__

    return generic._replace(
        layer=_bare_copy(generic.layer) if generic.layer else None,
        kernel=partial(_make_kernel, override),
        kernel_name=kernel_name,
    )


def _bare_copy(layer: nn.Module) -> nn.Module:
    """Return a layer on the same weights, without hooks, patches or what loading left on it."""
    bare = copy.copy(layer)
    attributes = vars(bare)
    for name in list(attributes):
        if is_dynamic_vram_handle(name) or name == "forward":
            del attributes[name]
    attributes[FORWARD_PRE_HOOKS] = {}
    attributes[FORWARD_HOOKS] = {}
    attributes.update(weight_function=[], bias_function=[], comfy_cast_weights=True)
    return bare


def _make_kernel(override: Override | None, device: torch.device) -> Kernel:
    """Return the kernel that attends under this override in the process that is timed."""
    resolved = resolve_attention({OVERRIDE: override}, attention.optimized_attention, device, None)
    function = resolved.combined()

    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Any) -> Any:
        heads = q.shape[2]
        return function(q.flatten(2), k.flatten(2), v.flatten(2), heads, transformer_options={})

    is_exact = getattr(resolved.function, "__name__", "") in EXACT_KERNELS
    return Kernel(attend, is_exact, needs_order=bool(resolved.other_override))
