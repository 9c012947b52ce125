"""Where a run's model computes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..comm.layout import Layout
from ..parallel.weight_shares import Share


@dataclass(frozen=True)
class Placement:
    layout: Layout
    notices: Sequence[str] = ()
    reason: str = ""
    """The planner's, if it chose."""
    dtype: torch.dtype | None = None
    """To compute in, where it is not the model's."""
    shares: Sequence[Share | None] = ()
    """For each rank. None is the whole model."""
    activation_share: float = 1
    reserve: float = 0
    """The bytes that a rank keeps for PipeFusion's keys and values."""
    warmup_steps: int = 0
    records: bool = True
    least_work: float = 0
    """For the replicated split."""
    would_differ: Callable[[str], bool] = lambda split: False
    """Whether the planner would choose otherwise, if most blocks had this split."""
    gain: float = math.inf
    """What it expects, if it chose."""
