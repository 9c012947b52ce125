"""How a model call is made: in ComfyUI's own process, or on a rank."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property, partial
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
from comfy.ldm.modules import attention
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.attention.sdpa import KernelOf, torchs
from ....core.attention.trial import KernelTrial
from ....core.comm.group import Group
from ....core.comm.layout import MODEL_PARALLEL, SEQUENCE
from ....core.comm.mesh import ModelGroup
from ....core.models.block_hooks import BlockHook
from ....core.models.compiled import blocks_of
from ....core.patches import foreign
from ....core.runtime.adapter import Adapter, ForwardPass, PreparedCall
from ....core.split.replicated import Attend
from ....core.workers.rank import Rank
from ..models import kernels, own_caches, patches
from ..models.attention import Overriding, above_override, beneath_overrides
from ..models.backends import OVERRIDE
from ..models.compiling import Doors, is_opaque
from ..models.weights import fetched_once, scaled_together, self_scaling, unfetched, unrecorded
from ..ranks import model_jobs
from ..ranks.fingerprint import is_bookkeeping
from ..ranks.model_jobs import Hooks
from ..ranks.model_proxy import Invocation
from ..stages.controlnet_jobs import with_residuals

STOPS = ModelPatcher, KernelTrial


class LocalAdapter(Adapter):
    """A payload is the rest of ComfyUI's `apply_model`, with its arguments, and the options among those."""

    stops = STOPS

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self._device = model, device
        self._self_scaling: dict[Group, list[nn.Module]] = {}

    def work(self, payload: Any, model_group: ModelGroup) -> PreparedCall:
        apply_model, options = payload
        return PreparedCall(apply_model, (), {}, partial(self._inside, options))

    def is_opaque(self, layer: nn.Module) -> bool:
        return is_opaque(self._device, layer)

    def fetched(self, module: nn.Module) -> AbstractContextManager[Any]:
        return fetched_once()

    def patches_in(self, args: Mapping[Any, Any]) -> list[Any]:
        """A patch around a block may also swap the attention function for the length of its call."""
        found = [
            one
            for options in _options(args)
            for one in (*patches.in_blocks(options), *patches.overrides(options))
        ]
        found += [
            one[kernels.CHUNKED]
            for one in _options(args)
            if kernels.CHUNKED in one and self._offers_chunks
        ]
        functions = attention.optimized_attention, attention.optimized_attention_masked
        return found + list(filter(foreign.is_foreign, functions))

    @cached_property
    def _offers_chunks(self) -> bool:
        return foreign.mention(foreign.classes_of(self.model.modules()), kernels.CHUNKED)

    @cached_property
    def _preferring(self) -> list[ModuleType]:
        return kernels.files_with_preferences(self.model)

    def attending(
        self, stack: ExitStack, attend: Attend, block: nn.Module, args: Any, lean: bool
    ) -> KernelOf:
        for options in _options(args):
            if lean or all(map(foreign.is_trusted, patches.overrides(options))):
                stack.enter_context(above_override(attend, options))
        stack.enter_context(beneath_overrides(attend))
        return torchs

    def _inside(
        self, options: dict[str, Any], stack: ExitStack, one: ForwardPass
    ) -> list[BlockHook]:
        if one.trial and OVERRIDE not in options:  # a guider may bring an override for some calls
            options[OVERRIDE] = replace(one.backend, trial=one.trial)
            stack.callback(options.pop, OVERRIDE, None)
        stack.enter_context(kernels.preferences_kept(self._preferring))
        stack.enter_context(own_caches.chosen_together(self.model, one.mesh))
        is_hooked = (
            one.hooks or one.watching or one.attention or one.compiler or one.in_chunks or one.trial
        )
        if is_hooked or one.mesh.size(*MODEL_PARALLEL) > 1:
            stack.enter_context(unrecorded())
        if one.mesh.size(*SEQUENCE) > 1:
            if (group := one.mesh.group(*SEQUENCE)) not in self._self_scaling:
                self._self_scaling[group] = self_scaling(blocks_of(self.model, one.spec), group)
            stack.enter_context(scaled_together(self._self_scaling[group], one.mesh))
        if one.spec and one.skips:
            stack.enter_context(unfetched(self.model, one.spec, one.skips))
        through = Doors(one.compiler).through if one.compiler else None
        return (
            [Overriding(one.sharding, one.attention, through)]
            if one.sharding or one.attention
            else []
        )


def _options(args: Mapping[Any, Any]) -> list[dict[str, Any]]:
    return [one for one in args.values() if isinstance(one, dict) and "sigmas" in one]


class RankAdapter(LocalAdapter):
    """A payload is a call of the transformer, with the hook LoRAs that are active."""

    def __init__(self, key: int, guests: list[Any], rank: Rank) -> None:
        self._rank, self._kept, self.guests = rank, rank.kept[key], guests
        super().__init__(self._kept.modules["diffusion_model"], rank.device)
        self.share, self.exchanges = self._kept.share, self._kept.exchanges
        inside = ((path.partition("."), module) for path, module in self._kept.modules.items())
        self.modules = {
            path: module for (top, _, path), module in inside if top == "diffusion_model"
        }
        for patch in guests:
            own_caches.move(patch, rank.device) if own_caches.is_store(patch) else patch.to(
                rank.device
            )

    def is_own(self, attribute: str) -> bool:
        return is_bookkeeping(attribute)

    def close(self) -> None:
        own_caches.close(self._kept.patcher, self.guests)

    def work(
        self, payload: tuple[Invocation, Hooks | None], model_group: ModelGroup
    ) -> PreparedCall:
        call = with_residuals(self._rank, payload[0], model_group)
        model_jobs.ready(self._kept, payload[1])
        own_caches.open_for(self._kept.patcher)
        options = call.kwargs.get("transformer_options", {})
        options["prefetch_dynamic_vbars"] = self._kept.patcher.is_dynamic()
        return PreparedCall(
            partial(self._invoke, call.method),
            call.args,
            call.kwargs,
            partial(self._inside, options),
        )

    def _inside(
        self, options: dict[str, Any], stack: ExitStack, one: ForwardPass
    ) -> list[BlockHook]:
        stack.enter_context(
            own_caches.without_writable_weights(self._kept.patcher, self.model, options)
        )
        return super()._inside(options, stack, one)

    def _invoke(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return attrgetter("__call__" if method == "forward" else method)(self.model)(
            *args, **kwargs
        )


def guest(rank: Rank, key: Hashable, index: int) -> Any:
    """The rank's own copy of a patch that has moved there for the run."""
    return rank.kept[key].adapter.guests[index]
