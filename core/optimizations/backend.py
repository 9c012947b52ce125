"""Attention backends: another of the host's own kernels attends, wherever it is installed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ..attention.trial import KernelTrial
from ..base.model_call import ModelCall
from ..base.notices import Notice, Report
from ..comm.layout import Layout
from ..runtime.adapter import ForwardPass
from ..runtime.optimization import Optimization, Requirements
from ..runtime.runner import OptimizationRunner, Proceed, RunnerContext
from ..runtime.workload import Workload

_TOLERANCE = 0.1  # an int8 kernel that works is off by a few hundredths


class BackendChoice(Protocol):
    """One of a host's attention kernels."""

    @property
    def name(self) -> str: ...

    @property
    def on_blocks(self) -> bool:
        """Whether the host needs the model's spec to reach its attention."""

    def runs_on(self, device: torch.device) -> bool:
        """Return whether it works in the process that computes, perhaps on another machine."""

    def lacking(self) -> str:
        """Return what to tell the user if it does not work there."""

    def ring_fallback(self) -> str:
        """Return what Ring attention does instead, or nothing if the kernel gives a log-sum-exp."""


class Backend(Optimization):
    """A backend that the user has asked for by name."""

    name = "backend"

    def __init__(self, settings: BackendChoice, workload: Workload) -> None:
        self._choice = settings
        self.on_blocks = settings.on_blocks
        self.make_runner = partial(_BackendRunner, settings)
        self.requirements = Requirements(backend=settings)

    def summary(self, layout: Layout, all_stats: Sequence[bool]) -> Report:
        """Return the report. Each process's stats say whether the backend is installed there."""
        choice = self._choice
        if not all(all_stats):
            return Report(self.unused, [Notice("backend_not_installed", choice.lacking())], {})
        notices: list[Notice] = []
        fallback = choice.ring_fallback()
        if layout.ring > 1 and fallback:
            text = f"{choice.name} gives no log-sum-exp for ring to merge by, so {fallback}."
            notices.append(Notice("backend_lacks_log_sum_exp", text))
        return Report(f"attended with {choice.name}", notices, {"backend": choice.name})


class _BackendRunner(OptimizationRunner):
    def __init__(self, choice: BackendChoice, context: RunnerContext) -> None:
        self._choice = choice
        self._is_installed = choice.runs_on(context.device)
        self.stats = self._is_installed

    def around(self, call_args: None, forward_pass: ForwardPass, proceed: Proceed) -> Any:
        if not self._is_installed:
            return proceed(forward_pass)
        return proceed(replace(forward_pass, backend=self._choice))


class _TrialStats(NamedTuple):
    served: int = 0
    """How many attention calls the backend has served."""
    failure: str = ""
    """Why the trial has turned it down, if it has."""


class BackendOnTrial(Optimization):
    """Accelerate's choice of a backend. It attends only where a `KernelTrial` allows it."""

    name = Backend.name
    requirements = Requirements(times_kernels=True)

    def __init__(self, settings: BackendChoice, workload: Workload) -> None:
        self._choice = settings
        self.make_runner = partial(_TrialRunner, settings)

    def call_args(self, call: ModelCall) -> bool:
        """Return whether the call is a rehearsal, whose numbers stay exact.

        That also lets ranks prove their split by it.
        """
        return call.evaluation == 1

    def summary(self, layout: Layout, all_stats: Sequence[_TrialStats]) -> Report:
        name = self._choice.name
        notices: list[Notice] = []
        for failure in dict.fromkeys(stats.failure for stats in all_stats if stats.failure):
            text = f"The usual attention took the place of {name}, because {failure}."
            notices.append(Notice("backend_failed_trial", text))
        if not any(stats.served for stats in all_stats):
            return Report(self.unused, notices, {})
        return Report(f"attended with {name}", notices, {"backend": name})


class _TrialRunner(OptimizationRunner):
    def __init__(self, choice: BackendChoice, context: RunnerContext) -> None:
        self._choice = choice
        self._trial = KernelTrial(_TOLERANCE, context.kernel_speeds)
        self._is_installed = choice.runs_on(context.device)
        self.stats = _TrialStats()

    def around(self, is_rehearsal: bool, forward_pass: ForwardPass, proceed: Proceed) -> Any:
        if not self._is_installed:
            return proceed(forward_pass)
        self._trial.is_rehearsal = is_rehearsal
        output = proceed(replace(forward_pass, backend=self._choice, trial=self._trial))
        self.stats = _TrialStats(self._trial.served, self._trial.failure)
        return output
