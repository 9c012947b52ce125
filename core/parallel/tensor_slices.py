"""Plans tensor parallelism: which slice of each layer a rank keeps.

In a part of a block that its spec names, the opening layers keep some heads or hidden units (they
are column-parallel), and the closing layers' results are added up over the ranks (row-parallel).
Any other linear layer, such as a modulation, keeps some of its outputs, which are then gathered.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from torch import Tensor, nn

from ..base.quantization import quantization_params
from ..base.shards import Span, shares, spans
from ..models.layers import is_linear
from ..models.spec import Part, Stage

OUTPUT_AXIS = 0
INPUT_AXIS = 1
"""The axes of a linear layer's weight."""
Collective = Literal["", "add", "gather", "norm"]
"""What follows a cut layer: nothing, an all-reduce, an all-gather, or an RMS norm's correction."""
_ALIGNMENTS = (64, 16, 1)
"""Fast kernels want widths that are multiples of these, best first."""


@dataclass(frozen=True)
class LayerCut:
    """The slice that a rank keeps of one layer's weight."""

    axis: int
    """`OUTPUT_AXIS` or `INPUT_AXIS`."""
    pieces: tuple[Span, ...]
    """The spans that are kept on that axis. A fused layer has one for each of its segments."""
    width: int
    """The length of that axis before the cut."""
    then: Collective = ""
    counts: tuple[int, ...] = ()
    """For `gather`, how many outputs each rank has."""


class HeadSlice(NamedTuple):
    """A rank's heads in a module that takes arguments for each head."""

    span: Span
    units: int
    """How many heads, or groups of heads that stay together, the whole module has."""
    per_head: Mapping[str, Callable[..., Any]]
    """The spec's `Part.per_head`."""


@dataclass(frozen=True)
class TensorSlices:
    """All that one rank keeps of the cut modules, by their path in the model."""

    cuts: dict[str, LayerCut] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """The new values of attributes that count heads or widths."""
    whole_sizes: dict[str, int] = field(default_factory=dict)
    """The values of the same attributes before the cut."""
    heads: dict[str, HeadSlice] = field(default_factory=dict)
    tables: dict[str, Span] = field(default_factory=dict)
    """The columns to keep of an embedding's output."""


class _PartLayer(NamedTuple):
    """A layer of a part, with the way in which it is to be cut."""

    name: str
    axis: int
    segments: list[int]
    """The widths that are fused on that axis, such as those of q, k and v."""
    then: Collective


def convrot_group(weight: Tensor) -> int:
    """Return how many inputs ConvRot mixes in one group, or 1 for a weight without ConvRot.

    Such a group must stay on one rank.
    """
    params = quantization_params(weight)
    if params and getattr(params, "convrot", False):
        group_size: int = params.convrot_groupsize
        return group_size
    return 1


def slice_block(
    slices: TensorSlices,
    stage: Stage,
    path: str,
    block: nn.Module,
    weights: tuple[float, ...],
    rank: int,
) -> None:
    """Add to `slices` what this rank keeps of a block. Ranks get shares by `weights`.

    A part with fewer heads or ConvRot groups than there are ranks is treated as if the spec did not
    name it.
    """
    modules: dict[str, Any] = dict(block.named_modules())
    for part in stage.parts:
        if part.module in modules:
            part_path = _join_path(path, part.module)
            _slice_part(slices, part, part_path, modules[part.module], weights, rank)

    # A linear layer within another, such as a LoRA's factor, is cut together with the outer one.
    linears = {name: module for name, module in modules.items() if is_linear(module)}
    inner_prefixes = tuple(f"{name}." for name in linears)
    for name, layer in linears.items():
        units = _aligned_units(layer.out_features, len(weights))
        if name.startswith(inner_prefixes) or not units:
            continue
        counts = tuple(layer.out_features // units * share for share in shares(units, weights))
        start = sum(counts[:rank])
        piece = (start, start + counts[rank])
        cut = LayerCut(OUTPUT_AXIS, (piece,), layer.out_features, "gather", counts)
        slices.cuts.setdefault(_join_path(path, name), cut)


def _slice_part(
    slices: TensorSlices,
    part: Part,
    path: str,
    module: nn.Module,
    weights: tuple[float, ...],
    rank: int,
) -> None:
    """Add to `slices` what this rank keeps of one attention or MLP."""
    layers = _layers_of(part, module)
    sizes = {name: attrgetter(name)(module) for name in (*part.heads, *part.sizes)}
    units = _count_units(part, module, layers, list(sizes.values()), len(weights))
    if not layers or units < len(weights):
        return
    start, stop = spans(units, weights)[rank]

    for name, size in sizes.items():
        if not name.startswith("config."):  # all blocks share the config
            slices.sizes[_join_path(path, name)] = size // units * (stop - start)
            slices.whole_sizes[_join_path(path, name)] = size
    for layer in layers:
        pieces = []
        offset = 0
        for width in layer.segments:
            unit_width = width // units
            pieces.append((offset + unit_width * start, offset + unit_width * stop))
            offset += width
        cut = LayerCut(layer.axis, tuple(pieces), sum(layer.segments), layer.then)
        slices.cuts[_join_path(path, layer.name)] = cut
    if part.per_head:
        slices.heads[path] = HeadSlice((start, stop), units, part.per_head)
    for name in part.tables:
        if getattr(module, name, None) is not None:
            heads_per_unit = sizes[part.heads[0]] // units
            slices.tables[_join_path(path, name)] = (heads_per_unit * start, heads_per_unit * stop)


def _layers_of(part: Part, module: nn.Module) -> list[_PartLayer]:
    """Return those of a part's layers that this module has."""
    present: dict[str, Any] = dict(module.named_modules())
    inner_width = next((present[name].in_features for name in part.closes if name in present), 0)

    def segments_of(name: str, width: int) -> list[int]:
        if name in part.fused:
            return list(part.fused[name](module))
        count = max(1, width // inner_width) if inner_width else 1
        return [width // count] * count

    layers = []
    for name in part.opens:
        if is_linear(present.get(name)):
            segments = segments_of(name, present[name].out_features)
            layers.append(_PartLayer(name, OUTPUT_AXIS, segments, ""))
    for name in part.closes:
        if is_linear(present.get(name)):
            segments = segments_of(name, present[name].in_features)
            layers.append(_PartLayer(name, INPUT_AXIS, segments, "add"))
    for name in part.norms:
        weight = getattr(present.get(name), "weight", None)
        if weight is not None:
            layers.append(_PartLayer(name, OUTPUT_AXIS, [len(weight)], "norm"))
    return layers


def _count_units(
    part: Part, module: nn.Module, layers: Sequence[_PartLayer], sizes: Sequence[int], ranks: int
) -> int:
    """Return into how many equal, indivisible units a part's inner width falls, or 0 if too few."""
    widths = [width for layer in layers for width in layer.segments]
    common_divisor = math.gcd(*sizes, *widths)
    units = common_divisor if part.heads else _aligned_units(common_divisor, ranks)
    if not units:
        return 0
    for layer in layers:
        if layer.axis != INPUT_AXIS:
            continue
        linear: Any = module.get_submodule(layer.name)
        group_size = convrot_group(linear.weight)
        if group_size > 1:
            for width in layer.segments:
                groups = width // group_size if width % group_size == 0 else 1
                units = math.gcd(units, groups)
    return units


def _aligned_units(width: int, ranks: int) -> int:
    """Return how many units `width` has at the best alignment that serves all ranks, or 0."""
    for alignment in _ALIGNMENTS:
        if width % alignment == 0 and width // alignment >= ranks:
            return width // alignment
    return 0


def _join_path(*names: str) -> str:
    return ".".join(name for name in names if name)
