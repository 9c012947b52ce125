"""What a host tells a run: how its model is found, sent and called. It decides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ..base.errors import RanksDisagreed
from ..base.model_call import Constraints, Label
from ..base.notices import THIS_PROCESS
from ..base.shards import Span
from ..comm import cards
from ..comm.hardware import Machine, Rates
from ..comm.layout import Layout, ParallelConfig
from ..parallel import batch
from ..patches import foreign
from ..workers import survey
from ..workers.pool import Job, Poll
from ..workers.state_sync import StateSync
from ..workers.survey import Sample
from .adapter import Adapter
from .workload import Workload

if TYPE_CHECKING:
    from .placement import Placement

_keys, _measured = count(), cache(survey.machine)
_rates: dict[Hashable, tuple[Rates, ...]] = {}


class HostCall(NamedTuple):
    payload: Any
    """The call in the host's own terms, which only the host and its `Adapter` read."""
    label: Label | None
    """None keeps every technique out of it."""
    constraints: Constraints = Constraints()
    samples: int = 1
    cfg_group: tuple[int, int] = 0, 1
    """Which of how many calls side by side it is, under `cfg`. Its state stays with that lane's ranks."""
    arguments: Mapping[Any, Any] = {}
    """The model's, by name, for ranks. Those of another kind need a proof of their own."""
    patches: Sequence[Any] = ()
    """What they hold that is a patch's or may be changed by the call."""
    store: Hashable = None
    """Names the keys that it leaves on its ranks for later calls, or reads there."""
    filling: "HostCall | None" = None
    """For one that reads them, the call that left them. It is made again for ranks that have not seen it."""


class Host(ABC):
    pool: Any = None
    poll: Poll
    memory = staticmethod(cards.memory)
    available_memory = staticmethod(cards.free_memory)
    """The bytes of a card that are free, or that the host would free for a rank."""
    has_dtype = staticmethod(cards.has_dtype)
    own_process = THIS_PROCESS
    """What notices call this process."""
    restarts = False
    """Whether it samples again from the start when the run gives something up. Otherwise the run goes on."""
    dtypes: Sequence[torch.dtype] = ()
    """Those that the model may compute in besides its own and fp32, the best first."""
    casts_weights = False
    """Whether the weights are then also kept in that dtype."""
    offloads = True
    """Whether ranks can run a model that does not fit on their card."""
    weight_bytes: Sequence[int] = ()
    """What each rank holds, once it has been sent."""
    _blamed = ""
    state_sync: StateSync | None = None
    """Of what it has sent last."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.key: Hashable = "run", next(_keys)
        """Under which ranks keep their `Engine`."""

    @abstractmethod
    def fit(self, config: ParallelConfig) -> tuple[Layout, list[str]]:
        """`config.fit`, for the devices that this host has."""

    def measured(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        return _measured(self.pool, self.poll, tuple(devices), dtype, cards.memory)

    def faster_kernel(self) -> Any:
        """The choice of an attention backend that is installed, and faster than the one in use."""
        return None

    def in_the_way(self, subject: str) -> str:
        """Return what the user has set up that would not stay as it is beside this technique, or beside ranks.

        It is asked only about what nobody asked for by name, and only once that would be worth using.
        """
        return ""

    def sample(self, backend: Any) -> Sample:
        """What the planner is to time, given the user's choice of an attention backend."""
        return self.workload.sample()

    def rates(
        self, devices: Sequence[str], dtype: torch.dtype, sample: Sample
    ) -> tuple[Rates, ...]:
        if (key := (self.pool, tuple(devices), dtype, sample.name)) not in _rates:
            _rates[key] = survey.rates_on(self.pool, self.poll, devices, dtype, sample)
        return _rates[key]

    def proofs_file(self) -> Path | None:
        return None

    def has_other_weights(self) -> bool:
        """Whether they have changed since `send`, which can then be called again in the middle of a run."""
        return False

    def end(self) -> None:  # noqa: B027
        """Undo what `send` has set up in this process."""

    def constraints(self, call: HostCall) -> Constraints:
        """The call's own, with what follows from the code on the model's modules."""
        constraints, state_sync = call.constraints, self.state_sync
        if not (state_sync and (state_sync.code or constraints.patch)):
            return constraints
        patch = constraints.patch or self.name(state_sync.code[0])
        self._blamed = ", ".join(dict.fromkeys([patch, *map(self.name, state_sync.code)]))
        return constraints._replace(
            patch=patch,
            between_blocks=constraints.between_blocks or state_sync.between_blocks,
            tokens=constraints.tokens or bool(state_sync.code),
        )

    def name(self, patch: Any) -> str:
        """As the user knows it."""
        return foreign.name_of(patch)

    def blame(self, error: Exception) -> str:
        """Why the ranks can't have the model, in the user's words."""
        return (
            f"of {self._blamed}: {error}"
            if isinstance(error, RanksDisagreed) and self._blamed
            else str(error)
        )

    @abstractmethod
    def why_not_tensor(self) -> str:
        """Empty if the weights can be sliced faithfully."""

    def rounds_each_slice(self) -> bool:
        """Whether `tensor` gives another result, if one as near to full precision."""
        return False

    @abstractmethod
    def local_adapter(self) -> Adapter:
        """Has the model ready in this process."""

    @abstractmethod
    def send(
        self, workers: Sequence[Any], placement: "Placement", begin: Callable[..., None]
    ) -> None:
        """Has the model ready on these ranks, and gives each the job `begin`, with what makes its `Adapter`."""

    @abstractmethod
    def cut(self, call: HostCall, span: Span) -> Any:
        """The payload for some of the samples."""

    @abstractmethod
    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        """The whole call's output, on the host's device."""

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        """Those of a whole call's output."""
        return batch.share(output, call.samples, 1, span)

    def call(self, jobs: Mapping[Any, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        """Runs the jobs that make these calls on the ranks, or that prepare them."""
        known = self.state_sync and self.state_sync.known
        return list(self.pool.call(jobs, self.poll, self.workload.device, known=known, again=True))
