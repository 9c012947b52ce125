"""The share of a model call that one group of ranks makes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..base.shards import Span
from ..comm.mesh import ModelGroup
from ..workers.worker import Worker


class CallPart(NamedTuple):
    """The samples of a model call that go to one model group."""

    workers: Sequence[Worker]
    model_group: ModelGroup
    payload: Any
    span: Span
    """The start and stop of its samples in the batch."""
    share: float = 1
    """Its fraction of the batch."""
