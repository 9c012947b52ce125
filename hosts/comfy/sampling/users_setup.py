"""Finds what the user has set up, and what Blockstride must therefore not do unasked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher

from ....core.optimizations.backend import Backend
from ....core.optimizations.fast_attention.adaptive import SparseAttention
from ....core.optimizations.step_cache.auto_cache import AutoCache
from ....core.patches import foreign
from ....core.runtime.optimization import PARALLEL
from ..models import backends, compiling, kernels, patches

_OTHERS_CACHES = re.compile(
    r"(tea|mag|fb|firstblock|deep|easy|taylor\w*)_?cache|cache_?dit|rel_l1_thresh", re.I
)
_TORCHS_ATTENTION = "--use-pytorch-cross-attention"


def has_distorch(patcher: ModelPatcher) -> bool:
    """Return whether the MultiGPU pack has been told where to keep this model's weights."""
    return any("distorch" in name for name in vars(patcher.model))


@dataclass(frozen=True)
class UsersSetup:
    """The other nodes and the flags that bear on one run. Each question may look at every module."""

    patcher: ModelPatcher
    model_options: Mapping[str, Any]
    backend_node: str
    """The title of our own node that chooses the attention, if the model has one."""
    is_compile_overruled: bool
    """Whether another of our nodes has already turned their torch.compile into Compile Blocks."""
    is_comfy_compiler_overruled: bool

    def in_the_way(self, subject: str) -> str:
        """Return what would not stay as the user set it, beside a technique of this name or beside ranks."""
        if subject == AutoCache.name:  # it stays outside the model
            return self._other_cache()
        if not self.is_compile_overruled and compiling.has_compiled_parts(self.patcher):
            return "torch.compile"
        if subject == PARALLEL:
            return "DisTorch's allocation" if has_distorch(self.patcher) else ""
        if self._has_comfy_compiler():
            return "ComfyUI's compiler"
        if subject in (Backend.name, SparseAttention.name):
            return self._own_attention(subject)
        return ""

    def _other_cache(self) -> str:
        code = [
            *patches.around_calls(self.patcher, self.model_options),
            *patches.on_modules(self.patcher),
        ]
        names = [*map(str, self.model_options["transformer_options"]), *map(foreign.name_of, code)]
        return "another pack's cache" if _OTHERS_CACHES.search(" ".join(names)) else ""

    def _has_comfy_compiler(self) -> bool:
        model = self.patcher.get_model_object("diffusion_model")
        return not self.is_comfy_compiler_overruled and compiling.uses_comfy_compiler(
            model, self.patcher.load_device
        )

    def _own_attention(self, subject: str) -> str:
        if self.backend_node:
            return self.backend_node
        is_overridden = backends.OVERRIDE in self.model_options["transformer_options"]
        if is_overridden or foreign.is_foreign(attention.optimized_attention):
            return "another node's attention"
        if kernels.files_with_preferences(self.patcher.get_model_object("diffusion_model")):
            return "the checkpoint's own attention kernel"
        flag = backends.flag_at_start()
        return (
            "" if (flag, subject) == (_TORCHS_ATTENTION, SparseAttention.name) else flag
        )  # it uses that kernel
