"""The part of a model's weights that one rank keeps under pipeline and tensor parallelism."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ..base.shards import Span, count_before, cut
from ..base.torch_private import BUFFERS, PARAMETERS, SUBMODULES
from ..comm.layout import Layout
from ..models.layers import size_of
from ..models.spec import ModelSpec
from .partition import assign_blocks, balance_shares, block_positions
from .tensor_slices import INPUT_AXIS, LayerCut, TensorSlices, slice_block

CutWeight = Callable[[Any, int, Sequence[Span]], Tensor]
"""Returns some spans of a weight, which may be quantised, given the weight and the axis."""


@dataclass(frozen=True)
class WeightShare:
    """Which blocks one rank keeps, and which slices of their layers."""

    owners: Mapping[str, int]
    """The pipeline stage of each block, by path. It is empty without a pipeline."""
    stage: int
    """This rank's pipeline stage."""
    slices: TensorSlices
    first: bool
    """Whether it is the first tensor-parallel rank, which has the biases that are added once."""
    size: float = field(compare=False)
    """The bytes of all weights that the rank keeps."""

    @property
    def foreign(self) -> tuple[str, ...]:
        """The paths of the blocks that belong to other stages."""
        return tuple(path for path, owner in self.owners.items() if owner != self.stage)


def compute_weight_shares(
    model: nn.Module, total: float, spec: ModelSpec, layout: Layout, free_memory: Sequence[float]
) -> list[WeightShare]:
    """Return the share of each rank in a model group with this layout.

    `total` is the bytes of all weights, and `free_memory` the bytes that each rank has room for.
    """
    holders = layout.size("pipeline", "tensor")
    positions = block_positions(spec, model)
    block_sizes = {path: size_of(model.get_submodule(path)) for path in positions}
    block_bytes = sum(block_sizes.values())
    # Every rank keeps all weights outside the blocks.
    memory_for_blocks = [max(memory - (total - block_bytes), 1) for memory in free_memory]

    def fractions_along(axis: str) -> tuple[float, ...]:
        holders_across = holders / layout.size(axis)
        least_memory = layout.least(memory_for_blocks, axis)
        return balance_shares(block_bytes / holders_across, layout.weights(axis), least_memory)

    owners: dict[str, int] = {}
    if layout.pipeline > 1:
        # Blocks take about the same time whatever their size, and with bands the slowest stage sets
        # the pace. So blocks are then counted, provided that any even share of them fits.
        balances_time = layout.bands > 1 and (
            max(block_sizes.values()) * len(block_sizes) / holders < min(memory_for_blocks)
        )
        costs = [0.0] * len(spec.blocks(model))
        for path, position in positions.items():
            costs[position] += 1 if balances_time else block_sizes[path]
        stage_at = assign_blocks(costs, fractions_along("pipeline"))
        owners = {path: stage_at[position] for path, position in positions.items()}
    tensor_fractions = fractions_along("tensor")

    def make_share(stage: int, tensor_rank: int) -> WeightShare:
        foreign = {path for path, owner in owners.items() if owner != stage}
        slices = TensorSlices()
        if layout.tensor > 1:
            slices = _slice_blocks(model, spec, foreign, tensor_fractions, tensor_rank)
        size = total - sum(block_sizes[path] for path in foreign)
        for path, layer_cut in slices.cuts.items():
            kept_fraction = count_before(layer_cut.width, layer_cut.pieces) / layer_cut.width
            size -= size_of(model.get_submodule(path)) * (1 - kept_fraction)
        return WeightShare(owners, stage, slices, first=tensor_rank == 0, size=size)

    coordinates = [
        (layout.index(rank, "pipeline"), layout.index(rank, "tensor"))
        for rank in range(layout.size())
    ]
    share_at = {coordinate: make_share(*coordinate) for coordinate in set(coordinates)}
    return [share_at[coordinate] for coordinate in coordinates]


def _slice_blocks(
    model: nn.Module, spec: ModelSpec, foreign: set[str], fractions: tuple[float, ...], rank: int
) -> TensorSlices:
    """Return one tensor-parallel rank's slices of all blocks but the `foreign` ones."""
    slices = TensorSlices()
    for stage in spec.stages:
        for name, block in model.get_submodule(stage.blocks).named_children():
            path = f"{stage.blocks}.{name}"
            if path not in foreign:
                slice_block(slices, stage, path, block, fractions, rank)
    return slices


def _cut_plain_weight(weight: Tensor, axis: int, pieces: Sequence[Span]) -> Tensor:
    return cut(weight.detach(), axis, pieces).contiguous()


def cut_layer(
    layer: Any, layer_cut: LayerCut, first: bool, cut_weight: CutWeight = _cut_plain_weight
) -> None:
    """Cut a linear layer or a norm down to its slice, in place.

    A weight that the rank has kept from an earlier model is cut already, and stays as it is.
    """

    def cut_parameter(parameter: Tensor, axis: int) -> nn.Parameter:
        return nn.Parameter(cut_weight(parameter, axis, layer_cut.pieces), requires_grad=False)

    if layer.weight.shape[layer_cut.axis] == layer_cut.width:
        layer.weight = cut_parameter(layer.weight, layer_cut.axis)
    if getattr(layer, "bias", None) is not None:
        if layer_cut.axis == INPUT_AXIS:
            if not first:  # the ranks' outputs are added up
                layer.bias = None
        elif len(layer.bias) == layer_cut.width:
            layer.bias = cut_parameter(layer.bias, 0)
    if layer_cut.then == "norm":
        layer.normalized_shape = tuple(layer.weight.shape)
    else:
        layer.out_features, layer.in_features = layer.weight.shape


def keep_only_share(
    model: nn.Module, share: WeightShare, cut_weights: Callable[[Any, LayerCut, bool], None]
) -> None:
    """Reduce a model to one rank's share, for good. `cut_weights` is the host's `cut_layer`."""
    for path in share.foreign:
        _unregister_weights(model.get_submodule(path))
    for path, size in share.slices.sizes.items():
        module_path, _, name = path.rpartition(".")
        setattr(model.get_submodule(module_path), name, size)
    for path, layer_cut in share.slices.cuts.items():
        cut_weights(model.get_submodule(path), layer_cut, share.first)


def _unregister_weights(block: nn.Module) -> None:
    """Turn a block's submodules and weights into plain attributes, so that no walk finds them."""
    attributes = vars(block)
    for registry in (SUBMODULES, PARAMETERS, BUFFERS):
        attributes.update(attributes[registry])
        attributes[registry] = {}
