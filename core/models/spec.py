"""A family of models, described as data."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import SpecMismatch
from ..base.shards import TokenShard, cut

Select = Callable[[Any, TokenShard], Any]
"""Cuts a per-token argument down to a rank's rows."""
Watch = Callable[[Mapping[str, Tensor], Mapping[str, Any]], list[Tensor]]
"""Picks picture and sound from a block's tokens by kind, given its arguments, where the two share a stream."""
Locate = Callable[[Any, Mapping[str, Any], int, int], int]
"""Finds where the picture starts, given the model, a block's arguments, and the sequence's and picture's tokens."""
ROLES = "main", "side", "prelude"
EXCHANGES = "heads", "prefix", "keys", "frames"


@cache
def _parameters(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]


def parameters_of(block: nn.Module, method: str = "forward") -> list[inspect.Parameter]:
    return _parameters(getattr(type(block), method))


@dataclass(frozen=True)
class Part:
    """An attention or an MLP, whose inner width tensor parallelism cuts. Layers that a block lacks are passed over."""

    module: str
    """Its path in the block. The other names are within it."""
    opens: Sequence[str]
    """The linear layers into the inner width. One that is some times wider holds so many equal segments."""
    closes: Sequence[str]
    """Those out of it."""
    heads: Sequence[str] = ()
    """The attributes that count heads."""
    sizes: Sequence[str] = ()
    """Other attributes that follow the inner width."""
    norms: Sequence[str] = ()
    """RMS norms across all heads."""
    fused: Mapping[str, Callable[[Any], Sequence[int]]] = field(default_factory=dict)
    """For a layer with other segments than that, their widths, given the module."""
    per_head: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """Cuts a keyword argument of the module, given it and `take(tensor, axis)`."""
    tables: Sequence[str] = ()
    """Embeddings that give a number for each head."""


@dataclass(frozen=True)
class Stage:
    """One list of like blocks. `x.0` names the first item of the argument `x`, and `0` the first of `*args`."""

    blocks: str
    """The path of the list in the model."""
    streams: Mapping[str, Sequence[str]]
    """Each argument that a block carries forward, with the kinds of token in it, in order."""
    returns: str | Sequence[str]
    """What a block returns: one tensor or a tuple. A name that is no stream has the tokens of the first stream."""
    per_token: Mapping[str, Select] = field(default_factory=dict)
    shared: Sequence[str] = ()
    """The other arguments. They are listed so that a new one, which might be per token, is noticed."""
    attention: Mapping[str, str] = field(default_factory=lambda: {"": "heads"})
    """The submodules whose attention spans the split tokens, "" being the block, and what ranks exchange for each:
    `heads` for self-attention, `prefix` for the same behind keys that every rank has, `keys` where only keys and values
    are split, or `frames` where each frame's queries see the stream's keys and perhaps one further frame."""
    role: str = "main"
    """`side` blocks run between the main ones and add to their stream. A `prelude` runs before, and is not cached."""
    parts: Sequence[Part] = ()
    method: str = "forward"
    """By which the model calls a block, and the block the submodules under `attention`."""
    asides: Sequence[str] = ()
    """Its other methods. An *aside* is a call outside the streams' chain: it is never skipped, and needs no record."""
    is_aside: Callable[[Mapping[str, Any]], bool] | None = None
    """Tells, by its arguments, a call of `method` that is an aside, and stores its keys for later ones."""
    frame: str = ""
    """The argument that counts a frame's tokens, if each frame is to be split by itself."""
    grid: bool = False
    """Whether the streams are `[batch, time, height, width, channels]`. A rank's rows are then one line of that."""

    def __post_init__(self) -> None:
        if self.role not in ROLES or not set(self.attention.values()) <= set(EXCHANGES):
            raise ValueError(
                f"the role of {self.blocks} must be one of {ROLES}, and its attention one of {EXCHANGES}"
            )
        if any(isinstance(kinds, str) for kinds in self.streams.values()) or set(
            self.streams
        ) - set(self.outputs):
            raise ValueError(
                f"each stream of {self.blocks} needs a list of kinds, and must be among its returns"
            )

    @property
    def outputs(self) -> Sequence[str]:
        return (self.returns,) if isinstance(self.returns, str) else self.returns

    @property
    def kinds(self) -> set[str]:
        return {kind for kinds in self.streams.values() for kind in kinds}

    def of(self, model: nn.Module) -> list[nn.Module]:
        return list(model.get_submodule(self.blocks).children())

    def unknown(self, block: nn.Module) -> dict[str, Any]:
        """The block's arguments that are not listed here, with their defaults."""
        listed = {name.partition(".")[0] for name in (*self.streams, *self.per_token, *self.shared)}
        named = (
            p
            for p in parameters_of(block, self.method)
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        )
        return {p.name: p.default for p in named if p.name not in {*listed, "transformer_options"}}

    def check(self, block: nn.Module) -> None:
        parameters = parameters_of(block, self.method)
        named = {p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        streams = {name.partition(".")[0] for name in self.streams}
        if new := [
            name
            for name, default in self.unknown(block).items()
            if default is inspect.Parameter.empty
        ]:
            raise SpecMismatch(f"{type(block).__name__} has the new argument {min(new)}")
        if lost := streams - named if len(named) == len(parameters) else None:
            raise SpecMismatch(f"{type(block).__name__} no longer has the argument {min(lost)}")
        for name in (*self.attention, *self.asides):
            attrgetter(name or "forward")(block)  # it may be None in some blocks


@dataclass(frozen=True)
class ModelSpec:
    name: str
    tokens: Sequence[str]
    """The kinds of token that ranks split, in the order that self-attention sees them. Every rank has all of others."""
    stages: Sequence[Stage]
    watched: str | Sequence[str] | Watch = ""
    """The kind that a cache measures, by default the last of `tokens`; or two, for picture and sound."""
    picture: Locate | None = None
    """By default it is at the start of the last of `tokens`."""
    alternating: bool = False
    """Whether the stages take turns block by block, and the model rearranges the tokens between them."""

    @staticmethod
    def from_data(record: Mapping[str, Any]) -> "ModelSpec":
        """From plain dicts and lists, in which a number under `per_token` is an axis."""

        def stage(fields: Mapping[str, Any]) -> Stage:
            selects = {
                name: how if callable(how) else along(how)
                for name, how in fields.get("per_token", {}).items()
            }
            return Stage(
                **{
                    **fields,
                    "per_token": selects,
                    "parts": [Part(**one) for one in fields.get("parts", ())],
                }
            )

        return ModelSpec(**{**record, "stages": [stage(fields) for fields in record["stages"]]})

    @property
    def has_asides(self) -> bool:
        return any(stage.asides or stage.is_aside for stage in self.stages)

    def blocks(self, model: nn.Module) -> list[tuple[Stage, nn.Module]]:
        """The main blocks, in order."""
        lists = [
            [(stage, block) for block in stage.of(model)]
            for stage in self.stages
            if stage.role == "main"
        ]
        return [
            one
            for some in (zip(*lists, strict=True) if self.alternating else lists)
            for one in some
        ]

    def probed(self, tokens: Mapping[str, Tensor], args: Mapping[str, Any]) -> list[Tensor]:
        """The views of a block's tokens that a cache measures, each by itself."""
        if callable(self.watched):
            return self.watched(tokens, args)
        kinds = [self.watched or self.tokens[-1]] if isinstance(self.watched, str) else self.watched
        return [tokens[kind] for kind in kinds if kind in tokens]

    def breaks(self, model: nn.Module) -> set[int]:
        """The blocks after which the kinds of token change."""
        pairs = enumerate(pairwise(stage.kinds for stage, _ in self.blocks(model)))
        return {index for index, (before, after) in pairs if before != after}

    def check(self, model: nn.Module) -> None:
        """Raises `SpecMismatch` if the model's code has moved away from this record."""
        try:
            for stage in self.stages:
                for block in {type(block): block for block in stage.of(model)}.values():
                    stage.check(block)
        except AttributeError as error:
            raise SpecMismatch(str(error)) from error


def along(axis: int, *tokens: str) -> Select:
    """A tensor with one entry for each token on this axis, or one for all. `tokens` narrows it to some kinds."""

    def select(value: Tensor, rows: TokenShard) -> Tensor:
        rows = rows.only(*tokens) if tokens else rows
        if value.shape[axis] not in (1, rows.total):
            raise SpecMismatch(
                f"an argument has {value.shape[axis]} entries for {rows.total} tokens"
            )
        return value if value.shape[axis] == 1 else rows.take(value, axis)

    return select


def position(*tokens: str) -> Select:
    """An index among these kinds of token."""
    return lambda value, rows: rows.only(*tokens).position(value)


def ranges(*tokens: str) -> Select:
    """A list of `(start, stop, ...)` among these kinds of token. A stop of None is the end.

    A further item that is a tensor has an entry for each token of its range.
    """

    def select(value: Any, rows: TokenShard) -> Any:
        rows = rows.only(*tokens)

        def own(item: Any, start: int, stop: int) -> Any:
            if not (isinstance(item, Tensor) and item.shape[:1] == (stop - start,)):
                return item
            return cut(
                item,
                0,
                [[min(max(edge, start), stop) - start for edge in span] for span in rows.mine],  # type: ignore[misc]
            )

        return [
            (
                rows.position(a),
                b and rows.position(b),
                *(own(item, a, b or rows.total) for item in rest),
            )
            for a, b, *rest in value
        ]

    return select


def by_frame(value: Tensor, tokens: int, rows: TokenShard) -> tuple[Tensor, int]:
    """`[batch, frames, ...]` for frames of so many tokens, to the same for the longest runs that tile a rank's rows."""
    ((start, stop),) = rows.mine
    run = math.gcd(start, stop, tokens)
    return value[:, torch.arange(start, stop, run, device=value.device) // tokens], run
