"""What a host tells a run: how its model is found, sent and called. It decides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..parallel import cards, survey
from ..parallel.layout import Layout, ParallelConfig
from ..parallel.planner import Machine
from ..parallel.rows import Span
from ..workers.pool import Job, Poll
from .call import Label, Needs
from .engine import Adapter
from .workload import Workload

if TYPE_CHECKING:
    from .placement import Placement

_keys, _measured = count(), cache(survey.machine)


class HostCall(NamedTuple):
    payload: Any
    """The call in the host's own terms, which only the host and its `Adapter` read."""
    label: Label | None
    """None keeps every technique out of it."""
    needs: Needs = Needs()
    samples: int = 1
    lane: tuple[int, int] = 0, 1
    """Which of how many calls side by side it is, under `cfg`. Its state stays with that lane's ranks."""


class Host(ABC):
    pool: Any
    poll: Poll
    memory = staticmethod(cards.memory)
    has_dtype = staticmethod(cards.has_dtype)
    restarts = False
    """Whether it samples again from the start when the run gives something up. Otherwise the run goes on."""
    dtypes: Sequence[torch.dtype] = ()
    """Those that the model may compute in besides its own and fp32, the best first."""
    casts_weights = False
    """Whether the weights are then also kept in that dtype."""
    weight_bytes: Sequence[int] = ()
    """What each rank holds, once it has been sent."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.key: Hashable = "run", next(_keys)
        """Under which ranks keep their `Engine`."""

    @abstractmethod
    def fit(self, config: ParallelConfig) -> tuple[Layout, list[str]]:
        """`config.fit`, for the devices that this host has."""

    def measured(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        return _measured(self.pool, self.poll, tuple(devices), dtype, cards.memory)

    @abstractmethod
    def why_not_tensor(self) -> str:
        """Empty if the weights can be sliced faithfully."""

    @abstractmethod
    def at_home(self) -> Adapter:
        """Has the model ready in this process."""

    @abstractmethod
    def send(self, workers: Sequence[Any], placement: "Placement", begin: Callable[..., None]) -> None:
        """Has the model ready on these ranks, and gives each the job `begin`, with what makes its `Adapter`."""

    @abstractmethod
    def cut(self, call: HostCall, span: Span) -> Any:
        """The payload for some of the samples."""

    @abstractmethod
    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        """The whole call's output, on the host's device."""

    def call(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        """Runs the jobs that make these calls on the ranks."""
        return list(self.pool.call(jobs, self.poll, self.workload.device))
