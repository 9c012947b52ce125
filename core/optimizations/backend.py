"""An attention backend: another of the host's own kernels attends, wherever it is installed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from ..attention.trial import KernelTrial
from ..comm.layout import Layout
from ..base.model_call import ModelCall
from ..runtime.engine import Engine, OnRank
from ..runtime.adapter import Pass
from ..runtime.optimization import Offer, Summary, Technique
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


class Backend(Technique):
    name = "backend"

    def __init__(self, settings: Choice, workload: Workload) -> None:
        self._choice, self.on_blocks, self.on_rank = settings, settings.on_blocks, partial(_Chosen, settings)
        self.offer = Offer(backend=settings)

    def summary(self, layout: Layout, accounts: Sequence[bool]) -> Summary:
        name, instead = self._choice.name, self._choice.in_a_ring() * (layout.ring > 1)
        if not all(accounts):
            return self.unused, [self._choice.lacking()], {}
        notice = f"{name} gives no log-sum-exp for ring to merge by, so {instead}."
        return f"attended with {name}", [notice] * bool(instead), {"backend": name}


class _Chosen(OnRank):
    def __init__(self, choice: Choice, engine: Engine) -> None:
        self._choice, self.account = choice, choice.runs_on(engine.rank.device)

    def around(self, order: None, one: Pass, proceed: Callable[[Pass], Any]) -> Any:
        return proceed(replace(one, backend=self._choice) if self.account else one)


class _Findings(NamedTuple):
    served: int = 0
    failure: str = ""


class BackendOnTrial(Technique):
    """Accelerate's choice of a backend. It attends only where a `KernelTrial` lets it."""

    name = Backend.name
    offer = Offer(times_kernels=True)

    def __init__(self, settings: Choice, workload: Workload) -> None:
        self._choice = settings
        self.on_rank = partial(_OnTrial, settings)

    def order(self, call: ModelCall) -> bool:
        """Return whether the call is a rehearsal, which also lets ranks prove their split on exact numbers."""
        return call.turn == 1

    def summary(self, layout: Layout, accounts: Sequence[_Findings]) -> Summary:
        name = self._choice.name
        failures = dict.fromkeys(account.failure for account in accounts if account.failure)
        notices = [f"The usual attention took the place of {name}, because {failure}." for failure in failures]
        if not any(account.served for account in accounts):
            return self.unused, notices, {}
        return f"attended with {name}", notices, {"backend": name}


class _OnTrial(OnRank):
    def __init__(self, choice: Choice, engine: Engine) -> None:
        self._choice = choice
        self._trial = KernelTrial(_TOLERANCE, engine.kernel_speeds)
        self._is_installed = choice.runs_on(engine.rank.device)
        self.account = _Findings()

    def around(self, order: bool, one: Pass, proceed: Callable[[Pass], Any]) -> Any:
        if not self._is_installed:
            return proceed(one)
        self._trial.is_rehearsal = order
        output = proceed(replace(one, backend=self._choice, trial=self._trial))
        self.account = _Findings(self._trial.served, self._trial.failure)
        return output
