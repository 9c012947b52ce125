"""The share of a model call that one group of ranks makes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.shards import Span
from ..comm.mesh import ModelGroup


class CallPart(NamedTuple):
    """One team's part of a model call."""

    workers: Sequence[Any]
    model_group: ModelGroup
    payload: Any
    span: Span
    """Its samples."""
    share: float = 1
    """Of the batch."""
