"""Makes the call of a denoiser or a ControlNet, in this process or on a rank."""

from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from ...core.attention.sdpa import KernelFactory
from ...core.base.torch_private import CALL_IMPL, tree_leaves, tree_map_only
from ...core.comm.cards import move_tensors
from ...core.comm.layout import SEQUENCE
from ...core.comm.mesh import ModelGroup
from ...core.models.block_hooks import BlockHook
from ...core.models.layers import is_nonstandard_layer
from ...core.patches import foreign
from ...core.runtime.adapter import Adapter, ForwardPass, PreparedCall
from ...core.split.replicated import Attend
from ...core.workers.rank import Rank
from .arguments import Arguments
from .attention import ProcessorRouter, processors, trial_mode, use_native_attention, using_backend
from .cp_plan import ContextParallelPlan, PlanSharding
from .offloading import holding_weights_on_device
from .tensor_slicing import is_peft_layer


def cast_tensors(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    """Return nested containers with every tensor of the `old` dtype converted to the `new`."""

    def convert(tensor: Tensor) -> Tensor:
        return tensor.to(new) if tensor.dtype == old else tensor

    return tree_map_only(Tensor, convert, value)


class LocalAdapter(Adapter):
    """Calls the user's own module, whose hooks put the arguments on its device.

    A payload is the call's arguments, by name.
    """

    def __init__(self, model: nn.Module, cp_plan: ContextParallelPlan | None = None) -> None:
        self.model = model
        self._cp_plan = cp_plan

    def work(self, payload: Arguments, model_group: ModelGroup) -> PreparedCall:
        # The instance's attribute is the session's wrapper, which would lead back here.
        call_with_hooks = getattr(nn.Module, CALL_IMPL).__get__(self.model)
        return PreparedCall(call_with_hooks, (), payload, self._prepare_pass)

    def is_opaque(self, layer: nn.Module) -> bool:
        """Keep LoRA layers out of graphs too, where their strength would become a constant."""
        return is_nonstandard_layer(layer) or is_peft_layer(layer)

    def fetched(self, module: nn.Module) -> AbstractContextManager[Any]:
        return holding_weights_on_device(module)

    def patches_in(self, args: Mapping[Any, Any]) -> list[Any]:
        leaves = tree_leaves(dict(args))
        return [leaf for leaf in leaves if callable(leaf) and foreign.is_foreign(leaf)]

    def attending(
        self, stack: ExitStack, attend: Attend, block: nn.Module, args: Any, lean: bool
    ) -> KernelFactory:
        return use_native_attention(stack, block)

    def _prepare_pass(self, stack: ExitStack, forward_pass: ForwardPass) -> list[BlockHook]:
        """Set up attention and the plan for one forward pass, and return its block hooks."""
        sets_backend = bool(forward_pass.backend) and not forward_pass.trial
        if forward_pass.trial:
            stack.enter_context(trial_mode(forward_pass.backend, forward_pass.trial))
        if sets_backend:
            for processor in processors(self.model):
                stack.enter_context(using_backend(processor, forward_pass.backend.kernel))

        if self._cp_plan and forward_pass.mesh.size(*SEQUENCE) > 1:
            plan_sharding = PlanSharding(forward_pass.mesh)
            stack.enter_context(plan_sharding.applied(self.model, self._cp_plan))

        if not (forward_pass.spec and forward_pass.spec.tokens):
            return []
        if not (forward_pass.sharding or forward_pass.attention or sets_backend):
            return []
        return [
            ProcessorRouter(forward_pass.sharding, forward_pass.attention, forward_pass.compiler)
        ]


class RankAdapter(LocalAdapter):
    """Calls the copy of a model that a rank keeps under `key`.

    `dtypes` are the model's dtype and the one to compute in, or None if those are the same.
    """

    def __init__(
        self,
        key: Hashable,
        cp_plan: ContextParallelPlan | None,
        dtypes: tuple[torch.dtype, torch.dtype] | None,
        rank: Rank,
    ) -> None:
        rank_model = rank.kept[key]
        super().__init__(rank_model.model, cp_plan)
        self.share = rank_model.share
        self.exchanges = rank_model.exchanges
        self.modules = rank_model.modules
        self._device = rank.device
        self._dtypes = dtypes

    def work(self, payload: Arguments, model_group: ModelGroup) -> PreparedCall:
        if self._dtypes:
            payload = cast_tensors(payload, *self._dtypes)
        return super().work(move_tensors(payload, self._device), model_group)
