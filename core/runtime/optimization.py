"""What an optimization is to a run.

The subclasses are in `core/optimizations/`, and need no code in any host.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..base.model_call import ModelCall
from ..base.notices import Report
from ..comm.layout import Layout

if TYPE_CHECKING:  # ComfyUI imports this file at its start, and these would slow that
    from .call_part import CallPart
    from .runner import MakeRunner
    from .workload import Workload

PARALLEL = "parallel"
"""The name of the ranks' report."""
SPLIT_CALLS = "split_calls"
"""The name for sharing one model call among ranks, as opposed to giving each rank whole calls."""
Predict = Callable[[Tensor, float], Tensor]
"""Maps a latent and its sigma to `[predictions, *latent]`. The guided prediction comes first."""


@dataclass(frozen=True)
class Requirements:
    """What an optimization needs of the host and the ranks, and what it may gain."""

    gain: float = 1.0
    """At most how many times less arithmetic the model's blocks will do."""
    memory: float = 0
    """The bytes that it will store on the device, if one process runs the model."""
    separate_branches: bool = False
    """Whether each conditioning should be a call of its own."""
    colocate_branches: bool = False
    """Whether the negative branch needs what the positive one left on its ranks."""
    votes: bool = False
    """Whether all ranks must be able to talk to each other."""
    backend: Any = None
    """The attention backend that it puts in the place of the host's."""
    compiles: bool = False
    times_kernels: bool = False
    """Whether it needs the stored timings of attention kernels."""


class Optimization(ABC):
    """An optimization's half that stays in the host's process, for one sampling run.

    It acts around the sampler's predictions through `predict`, or inside the model through a
    runner.
    """

    name: str
    """The name of its report. Of two optimizations with one name, a run has only the later."""
    unused = "not used"
    """The report's summary if the run goes without it."""
    requirements = Requirements()
    predicts = False
    """Whether it overrides `predict`, which costs the host some work."""
    make_runner: "MakeRunner | None" = None
    """Makes its runner in each process that runs the model. It is pickled for ranks."""
    on_blocks = False
    """Whether it hooks the blocks by the model's spec, and must go if the spec is wrong."""

    @abstractmethod
    def __init__(self, settings: Any, workload: "Workload") -> None:
        """Prepare for a run, or raise `NotApplicable` with the reason to decline it."""

    @staticmethod  # noqa: B027
    def check(settings: Any, depth: int) -> None:
        """Raise `ValueError` if the settings can't suit so many blocks, before anything loads."""

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        """Return whether `predict` will do without the model.

        This is for a host that must know before it has the latent.
        """
        return False

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        """Return the predictions for a latent, by calling `model` or by other means.

        `model` includes the guidance. Where `regime` changes, the predictions may jump.
        """
        return model(x, sigma)

    def call_args(self, call: ModelCall) -> Any:
        """Return what its runner is to do in this call. That must hold no tensors."""
        return None

    def call_args_by_part(
        self, calls: "Sequence[tuple[ModelCall, Sequence[CallPart]]]"
    ) -> list[list[Any]]:
        """Return `call_args` for each part of each of the calls that ranks make side by side.

        Only a run on ranks asks for this.
        """
        return [[self.call_args(call)] * len(parts) for call, parts in calls]

    def done(self, call: ModelCall, stats: Any) -> None:  # noqa: B027
        """Take note of its runner's stats after a call. Of several ranks, the first gives them."""

    @abstractmethod
    def summary(self, layout: Layout, all_stats: Sequence[Any]) -> Report:
        """Return its report, given the latest stats from each process that used its runner."""


class OptimizationConfig(NamedTuple):
    """An optimization and its settings, as a node or a function of the library asks for them."""

    kind: type[Optimization]
    settings: Any
