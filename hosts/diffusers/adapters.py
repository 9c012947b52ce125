"""How a call of a denoiser or a ControlNet is made, in this process or on a rank."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...core.attention.sdpa import KernelOf
from ...core.base.torch_private import tree_leaves, tree_map_only
from ...core.comm.cards import moved
from ...core.comm.layout import SEQUENCE
from ...core.comm.mesh import ModelGroup
from ...core.models.block_hooks import BlockHook
from ...core.models.compiled import is_unusual
from ...core.patches import foreign
from ...core.runtime.adapter import Adapter, ForwardPass, PreparedCall
from ...core.split.replicated import Attend
from ...core.workers.rank import Rank
from .attention import Catching, natively, on_trial, processors, set_to
from .cp_plan import Declared, Plan
from .send_model import fetched_once


def cast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return tree_map_only(
        Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, value
    )


class LocalAdapter(Adapter):
    """A payload is the call's arguments, by name. The user's own module has hooks that place them."""

    def __init__(self, model: nn.Module, declared: Plan | None = None) -> None:
        self.model, self._declared = model, declared

    def work(self, payload: Mapping[str, Any], model_group: ModelGroup) -> PreparedCall:
        return PreparedCall(nn.Module._call_impl.__get__(self.model), (), payload, self._inside)

    def is_opaque(self, layer: nn.Module) -> bool:
        """A LoRA's strength would be a constant of the graph."""
        return is_unusual(layer) or hasattr(layer, "base_layer")

    def fetched(self, module: nn.Module) -> AbstractContextManager[Any]:
        return fetched_once(module)

    def patches_in(self, args: Mapping[Any, Any]) -> list[Any]:
        return [one for one in tree_leaves(dict(args)) if callable(one) and foreign.is_foreign(one)]

    def attending(
        self, stack: ExitStack, attend: Attend, block: nn.Module, args: Any, lean: bool
    ) -> KernelOf:
        return natively(stack, block)

    def _inside(self, stack: ExitStack, one: ForwardPass) -> list[BlockHook]:
        if one.trial:
            stack.enter_context(on_trial(one.backend, one.trial))
        is_chosen = one.backend and not one.trial
        for processor in processors(self.model) if is_chosen else ():
            stack.enter_context(set_to(processor, one.backend.kernel))
        if self._declared and one.mesh.size(*SEQUENCE) > 1:
            stack.enter_context(Declared(one.mesh).applied(self.model, self._declared))
        routed = one.spec and one.spec.tokens and (one.sharding or one.attention or is_chosen)
        return [Catching(one.sharding, one.attention, one.compiler)] if routed else []


class RankAdapter(LocalAdapter):
    def __init__(self, key: Hashable, declared: Plan | None, dtypes: Any, rank: Rank) -> None:
        """`dtypes` are the model's and the one to compute in, if they differ."""
        kept, self._device, self._dtypes = rank.kept[key], rank.device, dtypes
        super().__init__(kept.model, declared)
        self.share, self.exchanges, self.modules = kept.share, kept.exchanges, kept.modules

    def work(self, payload: Mapping[str, Any], model_group: ModelGroup) -> PreparedCall:
        return super().work(
            moved(cast(payload, *self._dtypes) if self._dtypes else payload, self._device),
            model_group,
        )
