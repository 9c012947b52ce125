"""The part of a model that one rank keeps under `pipeline` and `tensor`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..base.shards import Span, before, cut
from ..comm.layout import Layout
from ..models.layers import size_of
from ..models.spec import ModelSpec
from .pipeline import balanced, divided, places
from .tensor import Cut, Slices, slice_block


@dataclass(frozen=True)
class Share:
    owners: Mapping[str, int]
    """The pipeline stage of each block, by path."""
    stage: int
    slices: Slices
    first: bool
    """Whether it has the biases that are added only once."""
    size: float = field(compare=False)
    """In bytes."""

    @property
    def foreign(self) -> tuple[str, ...]:
        return tuple(path for path, owner in self.owners.items() if owner != self.stage)


def shared_out(
    model: nn.Module, total: float, spec: ModelSpec, model_group: Layout, rooms: Sequence[float]
) -> list[Share]:
    """For each rank of a team, given the bytes of all weights and those that each rank has room for."""
    holders, indices = model_group.size("pipeline", "tensor"), places(spec, model)
    sizes = {path: size_of(model.get_submodule(path)) for path in indices}
    rooms = [max(room - (total - sum(sizes.values())), 1) for room in rooms]

    def weights(axis: str) -> tuple[float, ...]:
        across = holders / model_group.size(axis)
        return balanced(
            sum(sizes.values()) / across, model_group.weights(axis), model_group.least(rooms, axis)
        )

    owners: dict[str, int] = {}
    if model_group.pipeline > 1:
        costs = [0.0] * len(spec.blocks(model))
        # Blocks take about the same time whatever their size, and with bands the slowest stage sets the pace.
        by_time = model_group.bands > 1 and max(sizes.values()) * len(sizes) / holders < min(rooms)
        for path, index in indices.items():
            costs[index] += 1 if by_time else sizes[path]
        stages = divided(costs, weights("pipeline"))
        owners = {path: stages[index] for path, index in indices.items()}

    def share(stage_index: int, index: int) -> Share:
        slices, size = (
            Slices(),
            total - sum(sizes[path] for path, owner in owners.items() if owner != stage_index),
        )
        for stage in spec.stages if model_group.tensor > 1 else ():
            for path, block in model.get_submodule(stage.blocks).named_children():
                if owners.get(path := f"{stage.blocks}.{path}", stage_index) == stage_index:
                    slice_block(slices, stage, path, block, across_heads, index)
        for path, one in slices.cuts.items():
            size -= size_of(model.get_submodule(path)) * (
                1 - before(one.width, one.pieces) / one.width
            )
        return Share(owners, stage_index, slices, index == 0, size)

    across_heads = weights("tensor")
    keys = [
        (model_group.index(place, "pipeline"), model_group.index(place, "tensor"))
        for place in range(model_group.size())
    ]
    found = {key: share(*key) for key in set(keys)}
    return [found[key] for key in keys]


def _plain_cut(weight: Any, axis: int, pieces: Sequence[Span]) -> Any:
    return cut(weight.detach(), axis, pieces).contiguous()


def cut_layer(
    layer: Any, one: Cut, first: bool, cut_weight: Callable[..., Any] = _plain_cut
) -> None:
    """A weight that a rank has kept from an earlier model is cut already."""
    if layer.weight.shape[one.axis] == one.width:
        layer.weight = nn.Parameter(
            cut_weight(layer.weight, one.axis, one.pieces), requires_grad=False
        )
    if getattr(layer, "bias", None) is not None and (
        not first if one.axis else len(layer.bias) == one.width
    ):
        layer.bias = (
            None
            if one.axis
            else nn.Parameter(cut_weight(layer.bias, 0, one.pieces), requires_grad=False)
        )
    if one.then == "norm":
        layer.normalized_shape = tuple(layer.weight.shape)
    else:
        layer.out_features, layer.in_features = layer.weight.shape


def keep_only(
    model: nn.Module, share: Share, cut_weights: Callable[[Any, Cut, bool], None]
) -> None:
    """For good. Another stage's block keeps its attributes, but nothing finds weights in it."""
    for path in share.foreign:
        state = vars(model.get_submodule(path))
        for name in ("_modules", "_parameters", "_buffers"):
            state |= state[name]
            state[name] = {}
    for path, size in share.slices.sizes.items():
        owner, _, name = path.rpartition(".")
        setattr(model.get_submodule(owner), name, size)
    for path, one in share.slices.cuts.items():
        cut_weights(model.get_submodule(path), one, share.first)
