"""Describes a family of models as data: its lists of blocks, and what their arguments are.

The fields of these classes are public, since users write them in `blockstride_family`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..base.errors import SpecMismatch
from .per_token import ShardArgument, along

PickWatchedTokens = Callable[[Mapping[str, Tensor], Mapping[str, Any]], list[Tensor]]
"""Picks picture and sound where they share a stream, given a block's tokens by kind and its
arguments."""
LocatePicture = Callable[[Any, Mapping[str, Any], int, int], int]
"""Finds where the picture starts, given the model, a block's arguments, and the numbers of tokens
in the sequence and in the picture."""
ROLES = "main", "side", "prelude"
EXCHANGES = "heads", "prefix", "keys", "frames"
_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


@cache
def _parameters_after_self(method: Callable[..., Any]) -> list[inspect.Parameter]:
    return list(inspect.signature(method).parameters.values())[1:]


def parameters_of(block: nn.Module, method: str = "forward") -> list[inspect.Parameter]:
    """Return the parameters of a method of the block's class, without `self`."""
    return _parameters_after_self(getattr(type(block), method))


def _argument_of(name: str) -> str:
    """Return the argument that a name refers to, which is `x` for `x.0`."""
    return name.partition(".")[0]


@dataclass(frozen=True)
class Part:
    """An attention or an MLP, whose inner width tensor parallelism cuts.

    Layers that a block lacks are passed over.
    """

    module: str
    """Its path in the block. The other names are relative to it."""
    opens: Sequence[str]
    """The linear layers into the inner width. One that is n times as wide has n equal segments."""
    closes: Sequence[str]
    """The linear layers out of the inner width."""
    heads: Sequence[str] = ()
    """The attributes that count heads."""
    sizes: Sequence[str] = ()
    """Other attributes that follow the inner width."""
    norms: Sequence[str] = ()
    """The RMS norms across all heads."""
    fused: Mapping[str, Callable[[Any], Sequence[int]]] = field(default_factory=dict)
    """For each layer with unequal segments, a function from the module to their widths."""
    per_head: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """For each keyword argument of the module that has heads, a function that cuts it. It is given
    the argument and `take(tensor, axis)`."""
    tables: Sequence[str] = ()
    """The embeddings that give a number for each head."""


@dataclass(frozen=True)
class Stage:
    """One list of like blocks.

    Among the names of arguments, `x.0` is the first item of `x`, and `0` the first of `*args`.
    """

    blocks: str
    """The path of the list in the model."""
    streams: Mapping[str, Sequence[str]]
    """Each argument that a block carries forward, with the kinds of token in it, in order."""
    returns: str | Sequence[str]
    """What a block returns: one tensor or a tuple. An output that is no stream has the tokens of
    the first stream."""
    per_token: Mapping[str, ShardArgument] = field(default_factory=dict)
    """Each other argument that follows the tokens, with the function that shards it."""
    shared: Sequence[str] = ()
    """The other arguments. Listing them lets a new one, which might be per token, be noticed."""
    attention: Mapping[str, str] = field(default_factory=lambda: {"": "heads"})
    """The submodules whose attention spans the sharded tokens, and what ranks exchange for each.

    The path "" is the block itself. The exchanges are:
    - `heads` for self-attention;
    - `prefix` for self-attention behind keys that every rank has;
    - `keys` where only the keys and values are sharded;
    - `frames` where each frame's queries see the stream's keys, and perhaps one further frame.
    """
    role: str = "main"
    """One of `ROLES`. `side` blocks run between the main ones and add to their stream. A `prelude`
    runs before them, and is not cached."""
    parts: Sequence[Part] = ()
    """What tensor parallelism can cut in a block."""
    method: str = "forward"
    """The method by which the model calls a block, and a block the submodules under `attention`."""
    asides: Sequence[str] = ()
    """A block's methods for auxiliary calls. Such a call is outside the streams' chain, is never
    skipped, and needs no spec."""
    is_aside: Callable[[Mapping[str, Any]], bool] | None = None
    """Tells from its arguments that a call of `method` is auxiliary, and stores its keys for later
    calls."""
    frame: str = ""
    """The argument that counts a frame's tokens, if each frame is to be split by itself."""
    grid: bool = False
    """Whether the streams are `[batch, time, height, width, channels]`. A token shard is then one
    line of such a grid."""
    scratch: Sequence[str] = ()
    """The listed arguments that are only memory to write in, and may arrive with any contents."""

    def __post_init__(self) -> None:
        if self.role not in ROLES or not set(self.attention.values()) <= set(EXCHANGES):
            raise ValueError(
                f"the role of {self.blocks} must be one of {ROLES}, "
                f"and its attention one of {EXCHANGES}"
            )
        has_bare_kind = any(isinstance(kinds, str) for kinds in self.streams.values())
        if has_bare_kind or not set(self.streams) <= set(self.outputs):
            raise ValueError(
                f"each stream of {self.blocks} needs a list of kinds, and must be among its returns"
            )

    @property
    def outputs(self) -> Sequence[str]:
        """The names in `returns`, as a sequence even if there is only one."""
        return (self.returns,) if isinstance(self.returns, str) else self.returns

    @property
    def kinds(self) -> set[str]:
        """The kinds of token in all streams."""
        return {kind for kinds in self.streams.values() for kind in kinds}

    def of(self, model: nn.Module) -> list[nn.Module]:
        """Return this stage's blocks in a model."""
        return list(model.get_submodule(self.blocks).children())

    def unlisted_arguments(self, block: nn.Module) -> dict[str, Any]:
        """Return the block's arguments that this stage does not list, with their defaults."""
        listed = {_argument_of(name) for name in (*self.streams, *self.per_token, *self.shared)}
        listed.add("transformer_options")
        return {
            parameter.name: parameter.default
            for parameter in parameters_of(block, self.method)
            if parameter.kind not in _VARIADIC and parameter.name not in listed
        }

    def check(self, block: nn.Module) -> None:
        """Raise `SpecMismatch` for changed arguments, and `AttributeError` for a missing member."""
        block_name = type(block).__name__
        new_required = [
            name
            for name, default in self.unlisted_arguments(block).items()
            if default is inspect.Parameter.empty
        ]
        if new_required:
            raise SpecMismatch(f"{block_name} has the new argument {min(new_required)}")

        parameters = parameters_of(block, self.method)
        takes_anything = any(parameter.kind in _VARIADIC for parameter in parameters)
        stream_arguments = {_argument_of(name) for name in self.streams}
        missing = stream_arguments - {parameter.name for parameter in parameters}
        if missing and not takes_anything:
            raise SpecMismatch(f"{block_name} no longer has the argument {min(missing)}")

        for name in (*self.attention, *self.asides):
            attrgetter(name or "forward")(block)  # it must exist, but may be None in some blocks


class StagedBlock(NamedTuple):
    """A block, and the stage that describes it."""

    stage: Stage
    block: nn.Module


@dataclass(frozen=True)
class ModelSpec:
    """All that the engine knows about a family of models."""

    name: str
    tokens: Sequence[str]
    """The kinds of token that ranks shard, in the order that self-attention sees them. Every rank
    has all tokens of any other kind."""
    stages: Sequence[Stage]
    watched: str | Sequence[str] | PickWatchedTokens = ""
    """The kind of token that a cache measures, by default the last of `tokens`. For picture and
    sound it is two kinds, or a function that picks them."""
    picture: LocatePicture | None = None
    """Finds the picture's tokens. By default they are at the start of the last of `tokens`."""
    alternating: bool = False
    """Whether the stages take turns block by block, with the tokens rearranged between them."""

    @staticmethod
    def from_data(data: Mapping[str, Any]) -> "ModelSpec":
        """Build a spec from plain dicts and lists. A number under `per_token` is an axis."""
        stages = [_stage_from_data(fields) for fields in data["stages"]]
        return ModelSpec(**{**data, "stages": stages})

    @property
    def has_auxiliary_calls(self) -> bool:
        return any(stage.asides or stage.is_aside for stage in self.stages)

    def blocks(self, model: nn.Module) -> list[StagedBlock]:
        """Return the main blocks, in the order that they run."""
        by_stage = []
        for stage in self.stages:
            if stage.role == "main":
                by_stage.append([StagedBlock(stage, block) for block in stage.of(model)])
        if self.alternating:
            return list(chain.from_iterable(zip(*by_stage, strict=True)))
        return list(chain.from_iterable(by_stage))

    def watched_tokens(self, tokens: Mapping[str, Tensor], args: Mapping[str, Any]) -> list[Tensor]:
        """Return the views of a block's tokens that a cache measures, each by itself."""
        if callable(self.watched):
            return self.watched(tokens, args)
        kinds = self.watched
        if isinstance(kinds, str):
            kinds = [kinds or self.tokens[-1]]
        return [tokens[kind] for kind in kinds if kind in tokens]

    def breaks(self, model: nn.Module) -> set[int]:
        """Return the indices of the main blocks after which the kinds of token change."""
        kinds = [stage.kinds for stage, _ in self.blocks(model)]
        return {index for index, (before, after) in enumerate(pairwise(kinds)) if before != after}

    def check(self, model: nn.Module) -> None:
        """Raise `SpecMismatch` if the model's code has moved away from this spec."""
        try:
            for stage in self.stages:
                block_by_class = {type(block): block for block in stage.of(model)}
                for block in block_by_class.values():
                    stage.check(block)
        except AttributeError as error:
            raise SpecMismatch(str(error)) from error


def _stage_from_data(fields: Mapping[str, Any]) -> Stage:
    per_token = {
        name: rule if callable(rule) else along(rule)
        for name, rule in fields.get("per_token", {}).items()
    }
    parts = [Part(**part) for part in fields.get("parts", ())]
    return Stage(**{**fields, "per_token": per_token, "parts": parts})
