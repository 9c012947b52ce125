"""Where a run's model computes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ..base.notices import Notice
from ..comm.layout import Layout
from ..parallel.weight_shares import WeightShare

ONE_PROCESS = Layout(("cpu",))
"""The layout of a run without ranks. The model stays on whichever device the host has it."""


@dataclass(frozen=True)
class Placement:
    """A layout of ranks, and what was decided with it. A layout of size 1 is the host's process."""

    layout: Layout
    notices: Sequence[Notice] = ()
    reason: str = ""
    """Why the planner chose this layout, if it was asked."""
    dtype: torch.dtype | None = None
    """The dtype to compute in, if that is not the model's own."""
    shares: Sequence[WeightShare | None] = ()
    """Each rank's part of the weights. None is the whole model."""
    activation_share: float = 1
    """The fraction of a call's activations that one rank holds."""
    reserve: float = 0
    """The bytes that a rank keeps for PipeFusion's keys and values."""
    warmup_steps: int = 0
    """How many steps run exactly before PipeFusion uses bands."""
    records: bool = True
    """Whether blocks may be split by the model's spec."""
    least_work: float = 0
    """The least work of a layer that the replicated strategy shares among ranks."""
    would_differ: Callable[[str], bool] = lambda strategy: False
    """Tells whether the planner would choose otherwise, if most blocks had this strategy."""
    gain: float = math.inf
    """The speed-up that the planner expects, if it was asked."""
