"""A cache plan: the steps that Auto Cache computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ...base.plan_format import Setup, numbers, read, written
from .spacing import pace_of


@dataclass(frozen=True)
class Plan:
    setup: Setup
    computed: Sequence[int]

    def __post_init__(self) -> None:
        self.setup.check()
        last = self.setup.steps - 1
        if [*self.computed[:1]] != [0] or any(
            a >= b for a, b in pairwise([*self.computed, last + 1])
        ):
            raise ValueError(
                f"A plan's computed steps must rise from 0 to at most {last}, its last step."
            )

    @property
    def speedup(self) -> float:
        return self.setup.steps / len(self.computed)

    def pace(self, run: Setup) -> tuple[list[float], list[str]]:
        """For each sigma of `run`, how many of the plan's strides lie above it; and notices."""
        own, notices = self.setup, self.setup.suits(run)
        return np.interp(
            run.sigmas, own.sigmas[::-1], pace_of(self.computed, own.steps)[::-1]
        ).tolist(), notices

    def to_json(self) -> str:
        """Version 1, which every release reads, must compute the last step."""
        version = 1 if self.computed[-1] == self.setup.steps - 1 else 2
        return written(self.setup, {"computed": list(self.computed)}, version)

    @staticmethod
    def from_json(text: str) -> "Plan":
        setup, fields = read(text)
        if "attention" in fields and "computed" not in fields:
            raise ValueError(
                "This plan is from Calibrate Attention. Give it to Apply Fast Attention."
            )
        return Plan(setup, numbers("computed", fields.get("computed"), whole=True))
