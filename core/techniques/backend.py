"""An attention backend: another of the host's own kernels attends, wherever it is installed."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch

from ..parallel.layout import Layout
from ..run.engine import Engine, OnRank, Pass
from ..run.technique import Offer, Summary, Technique
from ..run.workload import Workload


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
