"""What a technique is to a run. Its subclasses are in `core/optimizations/`, and need no code in any host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ..base.model_call import ModelCall
from ..base.notices import Report
from ..comm.layout import Layout

if TYPE_CHECKING:
    from .call_part import CallPart
    from .engine import Engine, OptimizationRunner
    from .workload import Workload

PARALLEL = "parallel"
"""The name of the ranks' report."""
SPLIT_CALLS = "split_calls"
"""The subject of sharing one model call among ranks, as opposed to giving each rank whole calls."""
Predict = Callable[[Tensor, float], Tensor]
"""From a latent and its sigma to `[predictions, *latent]`, of which the guided one comes first."""


@dataclass(frozen=True)
class Requirements:
    gain: float = 1.0
    """At most how many times less arithmetic the model's blocks will do."""
    memory: float = 0
    """The bytes that it will store on the device, if one process runs the model."""
    separate_branches: bool = False
    """Whether each conditioning should be a call of its own."""
    colocate_branches: bool = False
    """Whether the negative needs what the positive left on its ranks."""
    votes: bool = False
    """Whether all ranks must be able to talk to each other."""
    backend: Any = None
    """The attention kernel that it puts in the host's place."""
    compiles: bool = False
    times_kernels: bool = False
    """Whether it needs the stored timings of attention kernels."""


class Optimization(ABC):
    """The side that stays with the host, for one sampling run. To decline, its constructor raises `NotApplicable`."""

    name: str
    """Of its report. Of two techniques with one name, a run has only the later."""
    unused = "not used"
    requirements = Requirements()
    predicts = False
    """Whether it has a `predict`, which costs the host some work."""
    make_runner: "Callable[[Engine], OptimizationRunner] | None" = None
    """Makes its side in each process that runs the model. It is pickled."""
    on_blocks = False
    """Whether it hooks the blocks by the model's record, and must go if that is wrong."""

    @abstractmethod
    def __init__(self, settings: Any, workload: "Workload") -> None: ...

    @staticmethod  # noqa: B027
    def check(settings: Any, depth: int) -> None:
        """Raises `ValueError` for settings that can't suit a model of so many blocks, before anything loads."""

    def will_forecast(self, sigma: float, regime: Hashable) -> bool:
        """Whether `predict` will not call the model, for a host that must know before it has the latent."""
        return False

    def predict(self, x: Tensor, sigma: float, regime: Hashable, model: Predict) -> Tensor:
        """Around guidance. A change of `regime` makes the prediction jump."""
        return model(x, sigma)

    def call_args(self, call: ModelCall) -> Any:
        """What its side on the ranks is to do in this call. It holds no tensors."""
        return None

    def call_args_by_part(
        self, calls: "Sequence[tuple[ModelCall, Sequence[CallPart]]]"
    ) -> list[list[Any]]:
        """The same for each part of each of the calls that run side by side."""
        return [[self.call_args(call)] * len(parts) for call, parts in calls]

    def done(self, call: ModelCall, stats: Any) -> None:  # noqa: B027
        """Gets the account of the first rank that worked on a call."""

    @abstractmethod
    def summary(self, layout: Layout, all_stats: Sequence[Any]) -> Report:
        """From each rank's latest account."""


class OptimizationConfig(NamedTuple):
    """What a node or a function of the library asks for."""

    kind: type[Optimization]
    settings: Any
