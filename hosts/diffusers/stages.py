"""What a pipeline's text encoders, ControlNets and VAE have in common when they run on ranks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ...core.base.errors import CannotSend
from ...core.base.notices import THIS_PROCESS, Notice, Report
from ...core.base.torch_private import CALL_IMPL
from ...core.comm.layout import Layout
from ...core.models.block_hooks import wrapped
from .ranks import AnyWorker, Ranks
from .send_model import Resident

Reporter = Callable[[Report, float], None]
"""Takes the report of a call, and the seconds that it took."""


class StageCall(NamedTuple):
    """A call that the pipeline has made of one of its parts."""

    original: Callable[..., Any]
    """The method that would have run without Blockstride."""
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run_here(self) -> Any:
        return self.original(*self.args, **self.kwargs)


class StageOutcome(NamedTuple):
    """The result of a call on ranks, and what to report of it."""

    result: Any
    summary: str
    figures: dict[str, Any]


class ParallelStage(ABC):
    """A part of a pipeline whose calls go to the ranks, or stay in this process with a notice."""

    stays_on_device = False
    """Whether the user's own module keeps its device while ranks have copies."""

    def __init__(self, model: Any, ranks: Ranks, report: Reporter) -> None:
        self.model = model
        self.ranks = ranks
        self.resident = Resident(model, ranks, self.stays_on_device)
        self._report = report

    def install(self, stack: ExitStack) -> None:
        """Intercept the model's calls until the stack closes."""
        stack.callback(self.resident.take_back)
        stack.enter_context(wrapped(self.model, self.call, CALL_IMPL))

    def call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Return what `original` would, from the ranks if possible, and report how it went."""
        layout, notices = self.ranks.fit()
        start = time.perf_counter()
        try:
            if len(layout.devices) > 1:
                outcome = self.run_on_ranks(layout, StageCall(original, args, kwargs))
                report = Report(outcome.summary, notices, outcome.figures)
                self._report(report, time.perf_counter() - start)
                return outcome.result
        except CannotSend as error:
            notices.append(
                Notice("stage_cannot_be_sent", f"It ran in {THIS_PROCESS}, because {error}.")
            )
        self.resident.take_back()
        result = original(*args, **kwargs)
        self._report(Report("one process", notices, {"devices": []}), time.perf_counter() - start)
        return result

    def rest(self) -> None:
        """Release what is needed only during a call of the pipeline."""
        self.resident.rest()

    @abstractmethod
    def run_on_ranks(self, layout: Layout, call: StageCall) -> StageOutcome:
        """Make a call on the layout's devices, or raise `CannotSend`."""

    def start_group(self, devices: Sequence[str]) -> list[AnyWorker]:
        """Return a running worker for each device, joined in one communication group."""
        workers: list[AnyWorker] = self.ranks.pool.start(devices, self.ranks.poll)
        self.ranks.pool.join(workers, [workers], self.ranks.poll)
        return workers
