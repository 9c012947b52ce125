"""An attention backend: another of the host's own kernels attends, wherever it is installed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ..attention.trial import KernelTrial
from ..base.model_call import ModelCall
from ..base.notices import Report
from ..comm.layout import Layout
from ..runtime.adapter import ForwardPass
from ..runtime.engine import Engine, OptimizationRunner
from ..runtime.optimization import Optimization, Requirements
from ..runtime.workload import Workload

_TOLERANCE = 0.1  # an int8 kernel that works is off by a few hundredths


class Choice(Protocol):
    """One of a host's kernels."""

    @property
    def name(self) -> str: ...

    @property
    def on_blocks(self) -> bool:
        """Whether the host reaches attention through the model's record."""

    def runs_on(self, device: torch.device) -> bool:
        """Asked in the process that computes, which may be on another machine."""

    def lacking(self) -> str:
        """The notice for where it does not."""

    def in_a_ring(self) -> str:
        """What happens instead, if it gives no log-sum-exp."""


class Backend(Optimization):
    name = "backend"

    def __init__(self, settings: Choice, workload: Workload) -> None:
        self._choice, self.on_blocks, self.make_runner = (
            settings,
            settings.on_blocks,
            partial(_Chosen, settings),
        )
        self.requirements = Requirements(backend=settings)

    def summary(self, layout: Layout, all_stats: Sequence[bool]) -> Report:
        name, instead = self._choice.name, self._choice.in_a_ring() * (layout.ring > 1)
        if not all(all_stats):
            return Report(self.unused, [self._choice.lacking()], {})
        notice = f"{name} gives no log-sum-exp for ring to merge by, so {instead}."
        return Report(f"attended with {name}", [notice] * bool(instead), {"backend": name})


class _Chosen(OptimizationRunner):
    def __init__(self, choice: Choice, engine: Engine) -> None:
        self._choice, self.stats = choice, choice.runs_on(engine.rank.device)

    def around(self, order: None, one: ForwardPass, proceed: Callable[[ForwardPass], Any]) -> Any:
        return proceed(replace(one, backend=self._choice) if self.stats else one)


class _Findings(NamedTuple):
    served: int = 0
    failure: str = ""


class BackendOnTrial(Optimization):
    """Accelerate's choice of a backend. It attends only where a `KernelTrial` lets it."""

    name = Backend.name
    requirements = Requirements(times_kernels=True)

    def __init__(self, settings: Choice, workload: Workload) -> None:
        self._choice = settings
        self.make_runner = partial(_OnTrial, settings)

    def call_args(self, call: ModelCall) -> bool:
        """Return whether the call is a rehearsal, which also lets ranks prove their split on exact numbers."""
        return call.evaluation == 1

    def summary(self, layout: Layout, all_stats: Sequence[_Findings]) -> Report:
        name = self._choice.name
        failures = dict.fromkeys(stats.failure for stats in all_stats if stats.failure)
        notices = [
            f"The usual attention took the place of {name}, because {failure}."
            for failure in failures
        ]
        if not any(stats.served for stats in all_stats):
            return Report(self.unused, notices, {})
        return Report(f"attended with {name}", notices, {"backend": name})


class _OnTrial(OptimizationRunner):
    def __init__(self, choice: Choice, engine: Engine) -> None:
        self._choice = choice
        self._trial = KernelTrial(_TOLERANCE, engine.kernel_speeds)
        self._is_installed = choice.runs_on(engine.rank.device)
        self.stats = _Findings()

    def around(self, order: bool, one: ForwardPass, proceed: Callable[[ForwardPass], Any]) -> Any:
        if not self._is_installed:
            return proceed(one)
        self._trial.is_rehearsal = order
        output = proceed(replace(one, backend=self._choice, trial=self._trial))
        self.stats = _Findings(self._trial.served, self._trial.failure)
        return output
