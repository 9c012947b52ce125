"""Makes a model call for the engine, in ComfyUI's own process or on a rank."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....core.attention.sdpa import KernelFactory, make_torch_kernel
from ....core.attention.trial import KernelTrial
from ....core.comm.group import Group
from ....core.comm.layout import MODEL_PARALLEL, SEQUENCE
from ....core.comm.mesh import ModelGroup
from ....core.models.block_hooks import BlockHook
from ....core.models.block_lists import blocks_of
from ....core.patches import foreign
from ....core.runtime.adapter import Adapter, ForwardPass, PreparedCall
from ....core.split.replicated import Attend
from ....core.workers.rank import Rank
from ..models import kernels, kv_stores, patches
from ..models.attention import OverrideRouter, routed_above_override, routed_below_overrides
from ..models.backends import OVERRIDE
from ..models.compiling import AttentionExits, is_opaque
from ..models.weights import (
    caching_cast_weights,
    self_scaling_layers,
    sharing_input_scales,
    without_comfy_compiler,
    without_prefetching_skipped,
)
from ..ranks import model_jobs
from ..ranks.fingerprint import is_bookkeeping
from ..ranks.model_jobs import Hooks
from ..ranks.model_proxy import Invocation
from ..stages.controlnet_jobs import with_residuals

HOST_STATE_TYPES = ModelPatcher, KernelTrial
"""What a patch may hold that is not its own state. A search for that state stops at these."""

LocalPayload = tuple[Callable[[], Tensor], dict[str, Any]]
"""The rest of ComfyUI's `apply_model`, bound to its arguments, and its `transformer_options`."""
RankPayload = tuple[Invocation, Hooks | None]
"""A call of the transformer, and the hook LoRAs that are active in it."""


class LocalAdapter(Adapter):
    """Runs the model in ComfyUI's own process. Its payloads are `LocalPayload`s."""

    stops = HOST_STATE_TYPES

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model = model
        self._device = device
        self._self_scaling_layers: dict[Group, list[nn.Module]] = {}

    def work(self, payload: Any, model_group: ModelGroup) -> PreparedCall:
        apply_model, options = payload
        return PreparedCall(apply_model, (), {}, partial(self._enter_forward, options))

    def is_opaque(self, layer: nn.Module) -> bool:
        return is_opaque(self._device, layer)

    def fetched(self, module: nn.Module) -> AbstractContextManager[Any]:
        return caching_cast_weights()

    def patches_in(self, args: Mapping[Any, Any]) -> list[Any]:
        """Return the patches that reach a block by its arguments, or by ComfyUI's attention.

        A patch around a block may swap the attention function for the length of its call.
        """
        all_options = _transformer_options_in(args)
        block_patches = []
        for options in all_options:
            block_patches += patches.patches_in_blocks(options)
            block_patches += patches.foreign_overrides(options)
        for options in all_options:
            if kernels.CHUNKED in options and self._reads_chunk_option:
                block_patches.append(options[kernels.CHUNKED])
        attention_functions = attention.optimized_attention, attention.optimized_attention_masked
        block_patches += filter(foreign.is_foreign, attention_functions)
        return block_patches

    def attending(
        self, stack: ExitStack, attend: Attend, block: nn.Module, args: Any, gathers_kv: bool
    ) -> KernelFactory:
        for options in _transformer_options_in(args):
            if gathers_kv or all(map(foreign.is_trusted, patches.foreign_overrides(options))):
                stack.enter_context(routed_above_override(attend, options))
        stack.enter_context(routed_below_overrides(attend))
        return make_torch_kernel

    @cached_property
    def _reads_chunk_option(self) -> bool:
        return foreign.methods_mention(foreign.classes_of(self.model.modules()), kernels.CHUNKED)

    @cached_property
    def _files_with_kernel_preferences(self) -> list[ModuleType]:
        return kernels.files_with_preferred_kernels(self.model)

    def _enter_forward(
        self, options: dict[str, Any], stack: ExitStack, forward: ForwardPass
    ) -> list[BlockHook]:
        """Enter what ComfyUI needs for one forward pass, and return the innermost block hooks."""
        if forward.trial and OVERRIDE not in options:  # a guider may bring one for some calls
            options[OVERRIDE] = replace(forward.backend, trial=forward.trial)
            stack.callback(options.pop, OVERRIDE, None)
        stack.enter_context(kernels.keeping_preferred_kernels(self._files_with_kernel_preferences))
        stack.enter_context(kv_stores.agreeing_on_prefix_cache(self.model, forward.mesh))
        if _alters_blocks(forward):
            stack.enter_context(without_comfy_compiler())
        if forward.mesh.size(*SEQUENCE) > 1:
            stack.enter_context(sharing_input_scales(self._layers_to_scale(forward), forward.mesh))
        if forward.spec and forward.skips:
            stack.enter_context(
                without_prefetching_skipped(self.model, forward.spec, forward.skips)
            )

        through_compiler = AttentionExits(forward.compiler).through if forward.compiler else None
        if forward.sharding or forward.attention:
            return [OverrideRouter(forward.sharding, forward.attention, through_compiler)]
        return []

    def _layers_to_scale(self, forward: ForwardPass) -> list[nn.Module]:
        """Return the layers that take a scale from their input, which token shards must share."""
        group = forward.mesh.group(*SEQUENCE)
        if group not in self._self_scaling_layers:
            blocks = blocks_of(self.model, forward.spec)
            self._self_scaling_layers[group] = self_scaling_layers(blocks, group)
        return self._self_scaling_layers[group]


class RankAdapter(LocalAdapter):
    """Runs a rank's copy of the model. Its payloads are `RankPayload`s."""

    def __init__(self, key: int, guests: list[Any], rank: Rank) -> None:
        """Adapt the model that the rank keeps under `key`.

        `guests` are the patches that move to the rank for the length of the run.
        """
        self._rank = rank
        self._rank_model = rank.kept[key]
        self.guests = guests
        super().__init__(self._rank_model.modules["diffusion_model"], rank.device)
        self.share = self._rank_model.share
        self.exchanges = self._rank_model.exchanges

        transformer_modules = {}
        for path, module in self._rank_model.modules.items():
            root, _, relative_path = path.partition(".")
            if root == "diffusion_model":
                transformer_modules[relative_path] = module
        self.modules = transformer_modules

        for patch in guests:
            if kv_stores.is_store(patch):
                kv_stores.move(patch, rank.device)
            else:
                patch.to(rank.device)

    def is_own(self, attribute: str) -> bool:
        return is_bookkeeping(attribute)

    def close(self) -> None:
        kv_stores.close(self._rank_model.patcher, self.guests)

    def work(self, payload: RankPayload, model_group: ModelGroup) -> PreparedCall:
        invocation, hooks = payload
        patcher = self._rank_model.patcher
        invocation = with_residuals(self._rank, invocation, model_group)
        model_jobs.ensure_loaded(self._rank_model, hooks)
        kv_stores.open_for(patcher)
        options = invocation.kwargs.get("transformer_options", {})
        options["prefetch_dynamic_vbars"] = patcher.is_dynamic()
        return PreparedCall(
            partial(self._invoke, invocation.method),
            invocation.args,
            invocation.kwargs,
            partial(self._enter_forward, options),
        )

    def _enter_forward(
        self, options: dict[str, Any], stack: ExitStack, forward: ForwardPass
    ) -> list[BlockHook]:
        patcher = self._rank_model.patcher
        stack.enter_context(kv_stores.without_writable_weights(patcher, self.model, options))
        return super()._enter_forward(options, stack, forward)

    def _invoke(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        """Call a method of the model by its dotted path. `forward` also runs the module's hooks."""
        path = "__call__" if method == "forward" else method
        return attrgetter(path)(self.model)(*args, **kwargs)


def guest_on_rank(rank: Rank, key: Hashable, index: int) -> Any:
    """Return the rank's own copy of a patch that has moved there for the run."""
    return rank.kept[key].adapter.guests[index]


def _alters_blocks(forward: ForwardPass) -> bool:
    """Return whether anything in this pass makes the blocks run otherwise than in a stock call."""
    is_hooked = (
        forward.hooks
        or forward.watching
        or forward.attention
        or forward.compiler
        or forward.in_chunks
        or forward.trial
    )
    return bool(is_hooked) or forward.mesh.size(*MODEL_PARALLEL) > 1


def _transformer_options_in(args: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Return those of a block's arguments that are `transformer_options`, by whatever name."""
    return [value for value in args.values() if isinstance(value, dict) and "sigmas" in value]
