"""An attention plan: what each block does in place of full attention, in each step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...base.errors import NotApplicable
from ...base.plan_format import Setup, numbers, read, written

FULL, SHARE, WINDOW, BOTH, REUSE = "FSWBR"
CHOICES = {FULL: "full", SHARE: "share", WINDOW: "window", BOTH: "window and share", REUSE: "reuse"}
"""From the most exact to the least. To share, the negative takes the positive's result."""
USUAL_WINDOW = 0.125
Rows = Sequence[str]
"""For each step, a letter for each block."""
_EXACT_START, _OLDEST, _WIDEST_GAP = 0.1, 2, 0.1


@dataclass(frozen=True)
class AttentionPlan:
    setup: Setup
    grid: Sequence[int]
    """The picture's tokens along each axis, when the plan was made."""
    window: float
    """The share of them that a window holds."""
    rows: Rows

    def __post_init__(self) -> None:
        self.setup.check()
        if not 0 < self.window <= 1:
            raise ValueError(
                f"The plan's window is {self.window:g}. It is a share, above 0 and at most 1."
            )
        if not 0 < len(self.grid) <= 3 or min(self.grid) < 1:
            raise ValueError('The plan\'s "grid" must be one to three numbers above 0.')
        if len(self.rows) != self.setup.steps:
            raise ValueError(
                f"The plan has attention for {len(self.rows)} steps, and sigmas for {self.setup.steps}."
            )
        for step, row in enumerate(self.rows):
            if strange := set(row) - set(CHOICES):
                raise ValueError(
                    f"Step {step} of the plan has {min(strange)!r}. Use {', '.join(CHOICES)}."
                )
            if len(row) != len(self.rows[0]):
                raise ValueError(
                    f"Step {step} of the plan has {len(row)} blocks, and step 0 has {len(self.rows[0])}."
                )

    def fitted(self, run: Setup) -> tuple[Rows, list[str]]:
        """A step of `run` takes the plan's nearest. Where it passes over some, it takes the most exact of them."""
        own, notices, order = self.setup, self.setup.suits(run), list(CHOICES)
        nearest = (
            np.interp(run.sigmas[:-1], own.sigmas[-2::-1], range(own.steps)[::-1])
            .round()
            .astype(int)
            .tolist()
        )
        spans = zip([nearest[0], *nearest], nearest, strict=False)
        passed = (self.rows[min(last + 1, now) : now + 1] for last, now in spans)
        return [
            "".join(min(block, key=order.index) for block in zip(*some, strict=True))
            for some in passed
        ], notices

    def to_json(self) -> str:
        return written(
            self.setup,
            {"grid": list(self.grid), "window": self.window, "attention": list(self.rows)},
        )

    @staticmethod
    def from_json(text: str) -> "AttentionPlan":
        setup, fields = read(text)
        if "computed" in fields and "attention" not in fields:
            raise ValueError("This plan is from Tune Cache. Give it to Apply Auto Cache.")
        if not isinstance(rows := fields.get("attention"), list) or not all(
            isinstance(row, str) for row in rows
        ):
            raise ValueError('The plan\'s "attention" must be a list with a text for each step.')
        grid, (window,) = (
            numbers("grid", fields.get("grid"), whole=True),
            numbers("window", [fields.get("window")]),
        )
        return AttentionPlan(
            setup, grid, window, tuple("".join(row.split()).upper() for row in rows)
        )


def built_in(sigmas: Sequence[float], depth: int) -> Rows:
    """Windows alone, on a residual from a nearby step and noise level.

    The first steps settle the composition and the last the detail, and the outer blocks are left exact.
    """
    noise = [sigma / (1 + sigma) for sigma in sigmas] if max(sigmas, default=0) > 1.01 else sigmas
    steps, rows, last = len(sigmas) - 1, [FULL * depth], 0
    for step in range(1, steps):
        near = step - last <= _OLDEST and abs(noise[last] - noise[step]) <= _WIDEST_GAP
        if near and step > round(steps * _EXACT_START) and sigmas[step + 1] > 0:
            rows.append(
                "".join(WINDOW if 0 < block < depth - 1 else FULL for block in range(depth))
            )
        else:
            rows.append(FULL * depth)
            last = step
    return rows


def policy(
    plan: AttentionPlan | None, run: Setup, depth: int, grid: Sequence[int]
) -> tuple[Rows, float, list[str]]:
    """The choices and the window for a run, and notices."""
    try:
        if plan is None:
            return built_in(run.sigmas, depth), USUAL_WINDOW, []
        rows, notices = plan.fitted(run)
        if len(rows[0]) != depth:
            raise NotApplicable(
                f"it has choices for {len(rows[0])} blocks, and this model has {depth}"
            )
    except NotApplicable as reason:
        notice = f"The built-in policy ran in place of the plan, because {reason}."
        return built_in(run.sigmas, depth), USUAL_WINDOW, [notice]
    if tuple(plan.grid) != tuple(grid):
        sizes = (" x ".join(map(str, one)) for one in (plan.grid, grid))
        notices.append("The plan is for {} tokens, and its window was scaled to {}.".format(*sizes))
    return rows, plan.window, notices


def shares(rows: Rows) -> bool:
    return any(SHARE in row or BOTH in row for row in rows)
