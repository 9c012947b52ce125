"""Tensor parallelism: which slice of each layer a rank keeps, and the exchanges that make up for the rest.

In a part of a block that its record names, the opening layers keep some heads or hidden units, and the closing layers'
results are added up over the ranks. Any other linear layer, such as a modulation, keeps some outputs, which are
gathered.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..base.shards import Span, cut, paste, shares, spans
from ..comm.group import Group
from ..models.layers import is_linear
from ..models.spec import Part, Stage

if TYPE_CHECKING:
    from ..comm.mesh import Mesh

_GRAINS = 64, 16, 1  # fast kernels want widths that are multiples of these


@dataclass(frozen=True)
class Cut:
    axis: int
    """Of the weight: 0 for outputs, and 1 for inputs."""
    pieces: tuple[Span, ...]
    width: int
    """Before the cut."""
    then: str = ""
    """`add`, `gather` or `norm`."""
    counts: tuple[int, ...] = ()
    """For `gather`, each rank's outputs."""


@dataclass(frozen=True)
class Slices:
    """One rank's, by path in the model."""

    cuts: dict[str, Cut] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """The new values of attributes that count heads or widths."""
    whole_sizes: dict[str, int] = field(default_factory=dict)
    heads: dict[str, tuple[Span, int, Mapping[str, Any]]] = field(default_factory=dict)
    """For modules with arguments for each head: the rank's heads, all heads, and the record's `per_head`."""
    tables: dict[str, Span] = field(default_factory=dict)
    """The columns to keep of an embedding's output."""


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


def _units(width: int, ranks: int) -> int:
    return next(
        (width // grain for grain in _GRAINS if width % grain == 0 and width // grain >= ranks), 0
    )


def convrot_group(weight: Any) -> int:
    """ConvRot mixes the inputs within groups of so many, which must stay on one rank. It is 1 without ConvRot."""
    settings = getattr(weight, "_params", None)
    return settings.convrot_groupsize if settings and getattr(settings, "convrot", False) else 1


def _layers(part: Part, module: nn.Module) -> Iterator[tuple[str, int, list[int], str]]:
    """The name, axis, segments and exchange of each that the module has."""
    present: dict[str, Any] = dict(module.named_modules())
    inner = next((present[name].in_features for name in part.closes if name in present), 0)
    for names, axis, then in ((part.opens, 0, ""), (part.closes, 1, "add")):
        for name in (name for name in names if is_linear(present.get(name))):
            width = present[name].in_features if axis else present[name].out_features
            count = max(1, width // inner) if inner else 1
            yield (
                name,
                axis,
                list(part.fused[name](module) if name in part.fused else [width // count] * count),
                then,
            )
    for name in (
        name for name in part.norms if getattr(present.get(name), "weight", None) is not None
    ):
        yield name, 0, [len(present[name].weight)], "norm"


def slice_block(
    slices: Slices, stage: Stage, path: str, block: nn.Module, weights: tuple[float, ...], rank: int
) -> None:
    """A part with fewer heads or ConvRot groups than there are ranks is treated as if the record did not name it."""
    modules: dict[str, Any] = dict(block.named_modules())
    for part in (part for part in stage.parts if part.module in modules):
        module, prefix = modules[part.module], _joined(path, part.module)
        layers, counts = (
            list(_layers(part, module)),
            {name: attrgetter(name)(module) for name in (*part.heads, *part.sizes)},
        )
        common = math.gcd(
            *counts.values(), *(width for _, _, segments, _ in layers for width in segments)
        )
        units = common if part.heads else _units(common, len(weights))
        for name, _, segments, _ in (one for one in layers if one[1] and units):
            if (group := convrot_group(module.get_submodule(name).weight)) > 1:
                units = math.gcd(
                    units, *(1 if width % group else width // group for width in segments)
                )
        if not layers or units < len(weights):
            continue
        start, stop = spans(units, weights)[rank]
        own = {
            name: count for name, count in counts.items() if not name.startswith("config.")
        }  # all blocks share it
        slices.sizes.update(
            {_joined(prefix, name): count // units * (stop - start) for name, count in own.items()}
        )
        slices.whole_sizes.update({_joined(prefix, name): count for name, count in own.items()})
        for name, axis, segments, then in layers:
            starts = zip(accumulate(segments, initial=0), segments, strict=False)
            pieces = tuple(
                (at + width // units * start, at + width // units * stop) for at, width in starts
            )
            slices.cuts[_joined(prefix, name)] = Cut(axis, pieces, sum(segments), then)
        if part.per_head:
            slices.heads[prefix] = (start, stop), units, part.per_head
        for name in (name for name in part.tables if getattr(module, name, None) is not None):
            each = counts[part.heads[0]] // units
            slices.tables[_joined(prefix, name)] = each * start, each * stop
    within = tuple(
        f"{name}." for name, layer in modules.items() if is_linear(layer)
    )  # as a LoRA's factors are
    for name, layer in modules.items():
        if (
            is_linear(layer)
            and not name.startswith(within)
            and (units := _units(layer.out_features, len(weights)))
        ):
            outputs = tuple(layer.out_features // units * count for count in shares(units, weights))
            piece = sum(outputs[:rank]), sum(outputs[: rank + 1])
            slices.cuts.setdefault(
                _joined(path, name), Cut(0, (piece,), layer.out_features, "gather", outputs)
            )


class Exchanges:
    """Hooks on a model that has been cut. `group` is set for each call."""

    group: Group
    mesh: "Mesh | None" = None

    def __init__(self, model: nn.Module, slices: Slices) -> None:
        self.widths = {
            model.get_submodule(path): one.width for path, one in slices.cuts.items() if one.counts
        }
        """Of the layers whose outputs are gathered."""
        self._whole, self._sizes = False, dict[nn.Module, dict[str, tuple[int, int]]]()
        self._layers = {model.get_submodule(path): one for path, one in slices.cuts.items()}
        for layer, one in self._layers.items():
            if one.then:
                layer.register_forward_hook(partial(self._after, one))
        for path, heads in slices.heads.items():
            model.get_submodule(path).register_forward_pre_hook(
                partial(self._own_heads, *heads), with_kwargs=True
            )
        for path, span in slices.tables.items():
            model.get_submodule(path).register_forward_hook(partial(self._own_columns, span))
        for path, own in slices.sizes.items():
            owner, _, name = path.rpartition(".")
            self._sizes.setdefault(model.get_submodule(owner), {})[name] = (
                own,
                slices.whole_sizes[path],
            )

    @contextmanager
    def whole(self, block: nn.Module) -> Iterator[None]:
        """Each layer takes and gives all of its width, so the block's code can't tell that it has been cut."""
        with ExitStack() as stack:
            for layer, one in (
                (layer, self._layers[layer]) for layer in block.modules() if layer in self._layers
            ):
                if not one.then:
                    stack.enter_context(
                        layer.register_forward_hook(partial(self._after, one), prepend=True)
                    )
                elif one.then != "gather":
                    stack.enter_context(layer.register_forward_pre_hook(partial(self._before, one)))
            self._resize(block, whole=True)
            stack.callback(self._resize, block, whole=False)
            yield

    def _resize(self, block: nn.Module, whole: bool) -> None:
        self._whole = whole
        for module in block.modules():
            vars(module).update(
                {name: sizes[whole] for name, sizes in self._sizes.get(module, {}).items()}
            )

    def _before(self, one: Cut, layer: nn.Module, args: Any) -> Any:
        return (cut(args[0], -1, one.pieces).contiguous(), *args[1:])

    def _after(self, one: Cut, layer: nn.Module, args: Any, output: Tensor) -> Tensor:
        if self.mesh and self.mesh.meet and one.then:
            self.mesh.meet((one.then, one.width))
        if one.then == "add":
            return self.group.add(output.contiguous())
        if one.then == "gather":
            return self.group.gather(output, one.counts, -1).contiguous()
        output = self._norm(one, layer, args, output) if one.then else output
        if not self._whole:
            return output
        paste(whole := output.new_zeros(*output.shape[:-1], one.width), output, -1, one.pieces)
        return self.group.add(whole)

    def _norm(self, one: Cut, layer: Any, args: Any, output: Tensor) -> Tensor:
        """An RMS norm has divided by the size of this rank's channels, where that of all was meant."""
        x, own = (
            args[0],
            torch.linalg.vector_norm(args[0], dim=-1, keepdim=True, dtype=torch.float32).square(),
        )
        eps = torch.finfo(x.dtype).eps if layer.eps is None else layer.eps
        used = own / x.shape[-1] + eps
        return output.mul_((used / (self.group.add(own) / one.width + eps)).sqrt())

    def _own_columns(self, span: Span, table: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output if self._whole else output[..., slice(*span)]

    def _own_heads(
        self,
        span: Span,
        units: int,
        per_head: Mapping[str, Any],
        module: nn.Module,
        args: Any,
        kwargs: Any,
    ) -> Any:
        def take(value: Tensor, axis: int) -> Tensor:
            each = value.shape[axis] // units
            return value.narrow(axis, each * span[0], each * (span[1] - span[0])).contiguous()

        asked = () if self._whole else per_head.items()
        return args, kwargs | {
            name: how(kwargs[name], take) for name, how in asked if kwargs.get(name)
        }
