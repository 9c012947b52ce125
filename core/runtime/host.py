"""What a host tells a run: how its model is found, sent and called. It decides nothing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..base.errors import RanksDisagreed
from ..base.model_call import CallLabel, Constraints
from ..base.notices import THIS_PROCESS, Notice
from ..base.shards import Span
from ..comm import cards
from ..comm.hardware import Machine, Rates
from ..comm.layout import Layout
from ..comm.parallel_config import ParallelConfig
from ..parallel import batch
from ..patches import foreign
from ..workers import survey
from ..workers.jobs import Job, Poll
from ..workers.state_sync import StateSync
from ..workers.survey import Sample
from ..workers.worker import Worker
from .adapter import Adapter
from .placement import Placement
from .workload import Workload

_run_numbers = count()
_measure_machine = cache(survey.measure_machine)
_measured_rates: dict[Hashable, tuple[Rates, ...]] = {}


class HostCall(NamedTuple):
    """One model call, as a host hands it to the run. Only ranks need most of the fields."""

    payload: Any
    """The call in the host's own terms, which only the host and its `Adapter` read."""
    label: CallLabel | None
    """What the optimizations may know of the call. None keeps them all out of it."""
    constraints: Constraints = Constraints()
    samples: int = 1
    cfg_group: tuple[int, int] = (0, 1)
    """Its index among the calls that run side by side under `cfg`, and their number.

    Whatever is stored for the call stays with that CFG group's ranks.
    """
    arguments: Mapping[Any, Any] = {}
    """The model's arguments by name. Arguments of another kind need a proof of their own."""
    patches: Sequence[Any] = ()
    """The objects in the arguments that belong to a patch, or that the call may change."""
    store: Hashable = None
    """Names the attention keys that the call leaves on its ranks, or reads there."""
    filling: "HostCall | None" = None
    """The call that filled the store which this one reads. Ranks that missed it make it first."""


class Host(ABC):
    """The program that owns the model, as one run sees it."""

    pool: Any = None
    """The `Pool` of ranks, or under torchrun the `Peers`. A run without ranks needs neither."""
    poll: Poll
    """Is called while waiting for ranks, and raises if the user has cancelled."""
    memory = staticmethod(cards.memory)
    available_memory = staticmethod(cards.free_memory)
    """Returns the bytes of a card that are free, or that the host would free for a rank."""
    has_dtype = staticmethod(cards.has_dtype)
    own_process = THIS_PROCESS
    """What notices call this process."""
    restarts = False
    """Whether the host samples again from the start when the run gives something up.

    Otherwise the run repeats only the call that failed.
    """
    dtypes: Sequence[torch.dtype] = ()
    """The dtypes that the model may compute in besides its own and fp32, the best first."""
    casts_weights = False
    """Whether ranks that compute in another dtype also keep the weights in it."""
    offloads = True
    """Whether ranks can run a model that does not fit on their card."""
    weight_bytes: Sequence[int] = ()
    """The size of the weights on each rank, once they have been sent."""
    state_sync: StateSync | None = None
    """Keeps the ranks' copies of the latest model that was sent equal to the host's."""
    _blamed = ""
    """The names of the patches in the latest call that had any."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.key: Hashable = ("run", next(_run_numbers))
        """The key under which ranks keep their state for this run."""

    # For any run

    @abstractmethod
    def local_adapter(self) -> Adapter:
        """Get the model ready in this process, and return its adapter."""

    def faster_kernel(self) -> Any:
        """Return an attention backend that is installed and faster than the one in use, or None."""
        return None

    def in_the_way(self, subject: str) -> str:
        """Return what the user has set up that an optimization, or ranks, would disturb.

        It is asked only about what nobody asked for by name, and only once that is worth using.
        """
        return ""

    def proofs_file(self) -> Path | None:
        """Return the file for proofs and kernel timings, or None to keep them in memory."""
        return None

    # For the planner

    @abstractmethod
    def fit(self, config: ParallelConfig) -> tuple[Layout, list[Notice]]:
        """Return the layout that the host's devices allow, and notices of what it gave up."""

    def measured(self, devices: Sequence[str], dtype: torch.dtype) -> Machine:
        """Return the measurements of these devices and their links. Taking them starts ranks."""
        return _measure_machine(self.pool, self.poll, tuple(devices), dtype, cards.memory)

    def sample(self, backend: Any) -> Sample:
        """Return what the planner is to time, given the user's choice of an attention backend."""
        return self.workload.sample()

    def rates(
        self, devices: Sequence[str], dtype: torch.dtype, sample: Sample
    ) -> tuple[Rates, ...]:
        """Return how fast each device computes the sample. It is measured once in a process."""
        key = (self.pool, tuple(devices), dtype, sample.name)
        if key not in _measured_rates:
            _measured_rates[key] = survey.measure_rates(
                self.pool, self.poll, devices, dtype, sample
            )
        return _measured_rates[key]

    @abstractmethod
    def why_not_tensor(self) -> str:
        """Return why the weights can't be sliced faithfully, or nothing if they can."""

    def rounds_each_slice(self) -> bool:
        """Return whether sliced weights round differently, though no worse, than whole ones."""
        return False

    # For a run on ranks

    @abstractmethod
    def send(
        self, workers: Sequence[Worker], placement: Placement, begin: Callable[..., None]
    ) -> None:
        """Get the model ready on these ranks, and have each run the job `begin`.

        The job's argument is a function that makes the `Adapter` for a rank.
        """

    def has_other_weights(self) -> bool:
        """Return whether the weights have changed since `send`, which is then called again."""
        return False

    def end(self) -> None:  # noqa: B027
        """Undo what `send` has set up in this process."""

    def constraints(self, call: HostCall) -> Constraints:
        """Return a call's constraints, with those that follow from code on the model's modules."""
        constraints = call.constraints
        state_sync = self.state_sync
        if not state_sync or not (state_sync.code or constraints.patch):
            return constraints
        patch = constraints.patch or self.name(state_sync.code[0])
        names = [patch, *map(self.name, state_sync.code)]
        self._blamed = ", ".join(dict.fromkeys(names))
        return constraints._replace(
            patch=patch,
            between_blocks=constraints.between_blocks or state_sync.between_blocks,
            tokens=constraints.tokens or bool(state_sync.code),
        )

    def name(self, patch: Any) -> str:
        """Return the name by which the user knows a patch."""
        return foreign.name_of(patch)

    def blame(self, error: Exception) -> str:
        """Return why the ranks can't have the model, in words that follow "because"."""
        if isinstance(error, RanksDisagreed) and self._blamed:
            return f"of {self._blamed}: {error}"
        return str(error)

    @abstractmethod
    def cut(self, call: HostCall, span: Span) -> Any:
        """Return the payload for a span of the call's samples."""

    @abstractmethod
    def joined(self, call: HostCall, outputs: Sequence[Any]) -> Any:
        """Return the whole call's output on the host's device, given those of its parts."""

    def samples_of(self, call: HostCall, output: Any, span: Span) -> Any:
        """Return a span of the samples in a whole call's output."""
        return batch.take_batch_share(output, call.samples, 1, span)

    def call(self, jobs: Mapping[Worker, Job], calls: Sequence[HostCall]) -> Sequence[Any]:
        """Run the jobs that make or prepare these calls, and return the result of each job."""
        known = self.state_sync.known if self.state_sync else None
        return list(self.pool.call(jobs, self.poll, self.workload.device, known=known, again=True))
