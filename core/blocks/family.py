"""A family of models, described as data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..parallel.rows import Rows

Select = Callable[[Any, Rows], Any]
"""Cuts a per-token argument down to a rank's rows."""


@dataclass(frozen=True)
class Stage:
    """One list of like blocks."""

    blocks: str
    """The model's attribute that holds the list."""
    streams: Mapping[str, tuple[str, ...]]
    """Each argument that a block carries forward, with the kinds of token in it, in order."""
    returns: tuple[str, ...]
    """What a block returns, in order. A name that is no stream has the tokens of the first stream."""
    per_token: Mapping[str, Select] = field(default_factory=dict)
    attention: str | None = None
    """The block's self-attention submodule. None means that all its attention is self-attention."""
    side: bool = False
    """A branch whose blocks run between the main ones and add to their stream."""


@dataclass(frozen=True)
class Family:
    name: str
    tokens: tuple[str, ...]
    """The kinds of token, in the order that self-attention sees them. The last kind is the picture."""
    stages: tuple[Stage, ...]
    head: str
    """The submodule that turns the picture's tokens into output, row by row."""

    def depth(self, model: nn.Module) -> int:
        return sum(len(getattr(model, stage.blocks)) for stage in self.stages if not stage.side)


def along(axis: int) -> Select:
    """A tensor with one entry for each token on this axis."""
    return lambda value, rows: rows.take(value, axis)


def ranges(*tokens: str) -> Select:
    """A list of `(start, stop, ...)` positions among these kinds of token."""

    def select(value: Any, rows: Rows) -> Any:
        position = rows.only(*tokens).position
        return [(position(start), position(stop), *rest) for start, stop, *rest in value]

    return select
