"""A cache plan lists the steps that Auto Cache computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ...base.notices import Notice
from ...base.plan_format import SamplingSetup, format_plan_json, parse_numbers, parse_plan_json
from .spacing import pace_of

_FORMAT_VERSION = 2


class FittedPace(NamedTuple):
    """A plan's pace over the sigmas of another run."""

    pace: list[float]
    """For each sigma of the run, how many of the plan's strides lie above it."""
    notices: list[Notice]


@dataclass(frozen=True)
class CachePlan:
    """The steps to compute, and the run that they were chosen for."""

    setup: SamplingSetup
    computed: Sequence[int]

    def __post_init__(self) -> None:
        self.setup.check()
        starts_at_zero = len(self.computed) > 0 and self.computed[0] == 0
        rises = all(start < end for start, end in pairwise([*self.computed, self.setup.steps]))
        if not (starts_at_zero and rises):
            raise ValueError(
                f"A plan's computed steps must rise from 0 to at most {self.setup.steps - 1}, "
                "its last step."
            )

    @property
    def speedup(self) -> float:
        return self.setup.steps / len(self.computed)

    def pace(self, run: SamplingSetup) -> FittedPace:
        """Return the plan's pace for a run, or raise `NotApplicable` if it can't be fitted."""
        notices = self.setup.check_applies_to(run)
        planned_pace = pace_of(self.computed, self.setup.steps)
        # `np.interp` needs rising sigmas.
        pace = np.interp(run.sigmas, self.setup.sigmas[::-1], planned_pace[::-1])
        return FittedPace(pace.tolist(), notices)

    def to_json(self) -> str:
        return format_plan_json(self.setup, {"computed": list(self.computed)}, _FORMAT_VERSION)

    @staticmethod
    def from_json(text: str) -> "CachePlan":
        """Read a plan of any version, or raise a `ValueError` that says what is wrong with it."""
        setup, fields = parse_plan_json(text)
        if "attention" in fields and "computed" not in fields:
            raise ValueError(
                "This plan is from Calibrate Attention. Give it to Apply Fast Attention."
            )
        return CachePlan(setup, parse_numbers("computed", fields.get("computed"), whole=True))
