"""An attention plan says what each block does in place of full attention, in each step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...base.errors import NotApplicable
from ...base.notices import Notice
from ...base.plan_format import SamplingSetup, format_plan_json, parse_numbers, parse_plan_json
from ...base.wording import counted

FULL = "F"
SHARE = "S"
"""The positive branch attends in full, and the negative takes its output."""
WINDOW = "W"
"""The block attends in a window, and adds what that missed in the last full step."""
BOTH = "B"
"""The positive branch attends in a window, and the negative takes its output."""
REUSE = "R"
"""The block takes its own last output."""
CHOICE_NAMES = {
    FULL: "full",
    SHARE: "share",
    WINDOW: "window",
    BOTH: "window and share",
    REUSE: "reuse",
}
"""The choices are listed from the most exact to the least."""

DEFAULT_WINDOW = 0.125
Rows = Sequence[str]
"""There is a row for each step, which has a letter for each block."""

_MAX_GRID_AXES = 3

# These are the limits of the built-in policy.
_FULL_SHARE_OF_STEPS = 0.1
_MAX_RESIDUAL_AGE_STEPS = 2
_MAX_RESIDUAL_NOISE_GAP = 0.1
_MAX_FLOW_SIGMA = 1.01
"""A schedule that goes above this is not a flow's, so its sigmas are no shares of noise."""


class FittedRows(NamedTuple):
    """A plan's choices for the steps of another run."""

    rows: Rows
    notices: list[Notice]


class Policy(NamedTuple):
    """The choices and the window that a run uses."""

    rows: Rows
    window: float
    notices: list[Notice]


@dataclass(frozen=True)
class AttentionPlan:
    """The choice for each step and block, and the run that they were made for."""

    setup: SamplingSetup
    grid: Sequence[int]
    """The picture's tokens along each axis, when the plan was made."""
    window: float
    """The share of the picture's tokens that a window holds."""
    rows: Rows

    def __post_init__(self) -> None:
        self.setup.check()
        if not 0 < self.window <= 1:
            raise ValueError(
                f"The plan's window is {self.window:g}. It is a share, above 0 and at most 1."
            )
        if not 0 < len(self.grid) <= _MAX_GRID_AXES or min(self.grid) < 1:
            raise ValueError('The plan\'s "grid" must be one to three numbers above 0.')
        if len(self.rows) != self.setup.steps:
            raise ValueError(
                f"The plan has attention for {counted(len(self.rows), 'step')}, "
                f"and sigmas for {self.setup.steps}."
            )
        for step, row in enumerate(self.rows):
            unknown_letters = set(row) - set(CHOICE_NAMES)
            if unknown_letters:
                raise ValueError(
                    f"Step {step} of the plan has {min(unknown_letters)!r}. "
                    f"Use {', '.join(CHOICE_NAMES)}."
                )
            if len(row) != len(self.rows[0]):
                raise ValueError(
                    f"Step {step} of the plan has {counted(len(row), 'block')}, "
                    f"and step 0 has {len(self.rows[0])}."
                )

    def fitted(self, run: SamplingSetup) -> FittedRows:
        """Return the choices for a run, or raise `NotApplicable` if the plan can't be fitted.

        Each of the run's steps takes the plan's step with the nearest sigma. Where that passes
        over some of the plan's steps, each block takes its most exact choice in them.
        """
        notices = self.setup.check_applies_to(run)
        # `np.interp` needs rising sigmas.
        rising_sigmas = self.setup.sigmas[:-1][::-1]
        positions = np.interp(run.sigmas[:-1], rising_sigmas, range(self.setup.steps)[::-1])
        nearest_steps = positions.round().astype(int).tolist()

        rows = []
        previous = nearest_steps[0]
        for nearest in nearest_steps:
            first_passed = min(previous + 1, nearest)
            rows.append(_most_exact_row(self.rows[first_passed : nearest + 1]))
            previous = nearest
        return FittedRows(rows, notices)

    def to_json(self) -> str:
        fields = {"grid": list(self.grid), "window": self.window, "attention": list(self.rows)}
        return format_plan_json(self.setup, fields)

    @staticmethod
    def from_json(text: str) -> "AttentionPlan":
        """Read a plan, or raise a `ValueError` that says what is wrong with it."""
        setup, fields = parse_plan_json(text)
        if "computed" in fields and "attention" not in fields:
            raise ValueError("This plan is from Tune Cache. Give it to Apply Auto Cache.")
        typed_rows = fields.get("attention")
        if not isinstance(typed_rows, list) or not all(isinstance(row, str) for row in typed_rows):
            raise ValueError('The plan\'s "attention" must be a list with a text for each step.')
        grid = parse_numbers("grid", fields.get("grid"), whole=True)
        (window,) = parse_numbers("window", [fields.get("window")])
        rows = tuple("".join(row.split()).upper() for row in typed_rows)
        return AttentionPlan(setup, grid, window, rows)


def _most_exact_row(rows: Rows) -> str:
    """Return each block's most exact choice among these rows."""
    by_exactness = list(CHOICE_NAMES)
    return "".join(min(choices, key=by_exactness.index) for choices in zip(*rows, strict=True))


def built_in_policy(sigmas: Sequence[float], depth: int) -> Rows:
    """Return choices that use only windows, with a residual from a nearby step and noise level.

    The first steps, which settle the composition, attend in full. So do the last step, which
    settles the detail, and the first and last block.
    """
    noise_shares = sigmas
    if max(sigmas, default=0) > _MAX_FLOW_SIGMA:
        noise_shares = [sigma / (1 + sigma) for sigma in sigmas]
    steps = len(sigmas) - 1
    full_row = FULL * depth
    window_row = "".join(WINDOW if 0 < block < depth - 1 else FULL for block in range(depth))

    rows = [full_row]
    last_full_step = 0
    for step in range(1, steps):
        is_recent = step - last_full_step <= _MAX_RESIDUAL_AGE_STEPS
        noise_gap = abs(noise_shares[last_full_step] - noise_shares[step])
        is_inner_step = step > round(steps * _FULL_SHARE_OF_STEPS) and sigmas[step + 1] > 0
        if is_inner_step and is_recent and noise_gap <= _MAX_RESIDUAL_NOISE_GAP:
            rows.append(window_row)
        else:
            rows.append(full_row)
            last_full_step = step
    return rows


def choose_policy(
    plan: AttentionPlan | None, run: SamplingSetup, depth: int, grid: Sequence[int]
) -> Policy:
    """Return the plan as it fits this run, or the built-in policy if there is none that does."""
    notices: list[Notice] = []
    if plan is not None:
        try:
            return _policy_from_plan(plan, run, depth, grid)
        except NotApplicable as reason:
            text = f"The built-in policy ran in place of the plan, because {reason}."
            notices.append(Notice("attention_plan_not_applicable", text))
    return Policy(built_in_policy(run.sigmas, depth), DEFAULT_WINDOW, notices)


def _policy_from_plan(
    plan: AttentionPlan, run: SamplingSetup, depth: int, grid: Sequence[int]
) -> Policy:
    rows, notices = plan.fitted(run)
    planned_depth = len(rows[0])
    if planned_depth != depth:
        raise NotApplicable(
            f"it has choices for {counted(planned_depth, 'block')}, and this model has {depth}"
        )
    if tuple(plan.grid) != tuple(grid):
        text = (
            f"The plan is for {_format_grid(plan.grid)} tokens, "
            f"and its window was scaled to {_format_grid(grid)}."
        )
        notices.append(Notice("attention_plan_for_other_size", text))
    return Policy(rows, plan.window, notices)


def _format_grid(grid: Sequence[int]) -> str:
    return " x ".join(map(str, grid))


def uses_sharing(rows: Rows) -> bool:
    """Return whether the negative branch ever takes the positive's output."""
    return any(SHARE in row or BOTH in row for row in rows)


def without_sharing(choices: str) -> str:
    """Return the choices as the positive branch sees them, which has nobody to take from."""
    return choices.replace(SHARE, FULL).replace(BOTH, WINDOW)
