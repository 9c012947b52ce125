"""Runs a pipeline's text encoder on ranks, by tensor parallelism."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ...core.base.errors import CannotSend
from ...core.comm.cards import move_tensors, usable_memory_per_rank
from ...core.comm.layout import Layout
from ...core.comm.mesh import Members
from ...core.models.block_hooks import wrapped
from ...core.models.encoders import encoder_spec
from ...core.models.layers import size_of
from ...core.models.spec import ModelSpec, Part
from ...core.parallel.weight_shares import compute_weight_shares
from ...core.patches.rng import result_without_noise, with_rng
from ...core.policy.layouts import encoder_layout
from ...core.workers.rank import Rank
from ...core.workers.worker import members
from .arguments import Arguments, first_tensor
from .ranks import Ranks
from .specs import TEXT_BLOCKS
from .stages import ParallelStage, Reporter, StageCall, StageOutcome
from .tensor_slicing import why_not_tensor


class ParallelTextEncoder(ParallelStage):
    """A text encoder that each rank runs whole, with a slice of every block."""

    def __init__(
        self, model: nn.Module, ranks: Ranks, report: Reporter, smallest_gb: float
    ) -> None:
        super().__init__(model, ranks, report)
        self._smallest_gb = smallest_gb
        self._is_generating = False

    def install(self, stack: ExitStack) -> None:
        super().install(stack)
        if hasattr(self.model, "generate"):
            stack.enter_context(wrapped(self.model, self._generate, "generate"))

    def _generate(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Generate text in this process."""
        self.resident.take_back()
        self._is_generating = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_generating = False

    def run_on_ranks(self, layout: Layout, call: StageCall) -> StageOutcome:
        if self._is_generating or call.kwargs.get("output_attentions"):
            raise CannotSend("it generates text, or gives each head's attention")
        model = self.model
        spec = self._sliceable_spec()
        layout = encoder_layout(layout, len(spec.blocks(model)), sliceable=True)
        workers = self.start_group(layout.devices)
        weight_shares = compute_weight_shares(
            model, size_of(model), spec, layout, usable_memory_per_rank(layout.devices)
        )
        weight_bytes = self.resident.send(workers, weight_shares)

        job = (_encode, self.resident.key, members(workers), call.args, call.kwargs)
        answers = self.ranks.pool.call(
            dict.fromkeys(workers, (with_rng, {}, *job)), self.ranks.poll
        )
        result = result_without_noise(answers[0])
        self.resident.rest()
        if call.kwargs.get("output_hidden_states") and getattr(result, "hidden_states", ()) is None:
            raise CannotSend("its copies on the ranks gave no hidden states")

        figures = {
            "devices": list(layout.devices),
            "model_bytes": size_of(model),
            "weight_bytes": weight_bytes,
        }
        input_device = first_tensor((call.args, call.kwargs)).device
        return StageOutcome(move_tensors(result, input_device), str(layout), figures)

    def _sliceable_spec(self) -> ModelSpec:
        """Return the encoder's spec, or raise `CannotSend` if its blocks can't be sliced."""
        spec = encoder_spec(self.model, _parts_of, self._smallest_gb)
        blocks = [block for _, block in spec.blocks(self.model)]
        if any(getattr(block, "is_decoder", False) for block in blocks):
            raise CannotSend("it is no T5 encoder, but has a decoder too")
        reason = why_not_tensor(blocks)
        if reason:
            raise CannotSend(reason)
        return spec


def _parts_of(block: nn.Module) -> Sequence[Part] | None:
    return TEXT_BLOCKS.get(type(block).__name__)


def _encode(
    rank: Rank, key: Hashable, group_members: Members, args: Sequence[Any], kwargs: Arguments
) -> Any:
    """Run the encoder on a rank. Only the first rank returns the output."""
    rank_model = rank.kept[key]
    rank_model.exchanges.group = rank.group(group_members)
    args, kwargs = move_tensors((args, kwargs), rank.device)
    output = rank_model.model(*args, **kwargs)
    if isinstance(output, Mapping):
        # The cache that the model kept for generating has only this rank's heads.
        fields = {
            name: value for name, value in output.items() if isinstance(value, Tensor | tuple)
        }
        output = type(output)(**fields)
    return output if rank.member == group_members[0] else None
