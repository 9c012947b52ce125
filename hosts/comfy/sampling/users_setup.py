"""Finds the other nodes and the flags that the user has set up, for the rules of precedence."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher

from ....core.patches import foreign
from ....core.policy.precedence import UserAttention, UserSetup
from ..models import backends, compiling, kernels, patches

_OTHER_CACHES = re.compile(
    r"(tea|mag|fb|firstblock|deep|easy|taylor\w*)_?cache|cache_?dit|rel_l1_thresh", re.IGNORECASE
)
"""Matches the names of other packs' caches, in their option keys and their functions."""
_TORCH_ATTENTION_FLAG = "--use-pytorch-cross-attention"


def user_setup_of(
    patcher: ModelPatcher, model_options: Mapping[str, Any], backend_node: str
) -> UserSetup:
    """Return the user's setup for one run. Nothing is looked at until a fact is asked for.

    `backend_node` is the title of our own node that chooses the attention, if the model has one.
    """
    return UserSetup(
        other_cache=partial(_other_cache, patcher, model_options),
        is_compiled=partial(compiling.has_compiled_parts, patcher),
        weight_allocation=partial(_weight_allocation, patcher),
        host_compiler=partial(_comfy_compiler, patcher),
        attention=partial(_user_attention, patcher, model_options, backend_node),
    )


def has_distorch(patcher: ModelPatcher) -> bool:
    """Return whether the MultiGPU pack has been told where to keep this model's weights."""
    return any("distorch" in name for name in vars(patcher.model))


def _other_cache(patcher: ModelPatcher, model_options: Mapping[str, Any]) -> str:
    code = [
        *patches.foreign_call_wrappers(patcher, model_options),
        *patches.foreign_module_code(patcher),
    ]
    names = [*map(str, model_options["transformer_options"]), *map(foreign.name_of, code)]
    return "another pack's cache" if _OTHER_CACHES.search(" ".join(names)) else ""


def _weight_allocation(patcher: ModelPatcher) -> str:
    return "DisTorch's allocation" if has_distorch(patcher) else ""


def _comfy_compiler(patcher: ModelPatcher) -> str:
    transformer = patcher.get_model_object("diffusion_model")
    is_used = compiling.uses_comfy_compiler(transformer, patcher.load_device)
    return "ComfyUI's compiler" if is_used else ""


def _user_attention(
    patcher: ModelPatcher, model_options: Mapping[str, Any], backend_node: str
) -> UserAttention:
    if backend_node:
        return UserAttention(backend_node)
    is_overridden = backends.OVERRIDE in model_options["transformer_options"]
    if is_overridden or foreign.is_foreign(attention.optimized_attention):
        return UserAttention("another node's attention")
    if kernels.files_with_preferred_kernels(patcher.get_model_object("diffusion_model")):
        return UserAttention("the checkpoint's own attention kernel")
    flag = backends.startup_flag()
    return UserAttention(flag, suits_sparse=flag == _TORCH_ATTENTION_FLAG)
