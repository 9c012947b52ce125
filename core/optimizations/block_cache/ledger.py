"""Issues a ticket for each model call of a sampling run, and reports on their outcomes."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...base.model_call import ModelCall
from ...base.notices import Notice, Report
from ...base.schedule import Schedule
from ...base.wording import counted
from .limits import SkipLimits
from .settings import BlockSettings
from .ticket import Outcome, Ticket

_LOW_SKIPPED_SHARE = 0.25
"""Where less than this share of the blocks was skipped, the report says why."""


class _FinishedCall(NamedTuple):
    """A ticket that has come back with an outcome."""

    step: int
    threshold: float
    outcome: Outcome


class Ledger:
    """The host's side of a block cache. It holds no tensors.

    In each evaluation the first conditioning is the *leader*: it measures the change, and the
    others follow its decision. Guidance amplifies the difference between conditionings, so they
    should err alike. And with CFG parallelism, a step is only faster if every branch skips it.
    """

    def __init__(
        self,
        settings: BlockSettings,
        sigmas: Sequence[float],
        sigma_at: Callable[[float], float] = lambda share: 1 - share,
        follow: bool = True,
    ) -> None:
        """Without `follow`, every call measures and decides for itself."""
        self._threshold = settings.threshold
        self._in_ram = settings.store == "ram"
        self._follows_leader = follow
        self._schedule = Schedule(sigmas)
        self._limits = SkipLimits(settings, self._schedule.steps, sigma_at)
        self._tickets: list[Ticket] = []
        self._leaders: dict[int, Ticket] = {}
        """The current evaluation's leader for each place, such as a tile or a window."""
        self._skipped_changes: dict[int, dict[int, float]] = {}
        """For each place, the change of each step that was skipped there."""
        self._reasons_to_compute: list[str] = []
        """The limits that have forbidden a skip, in the order in which they first did."""
        self._has_allowed_skip = False

    def issue(self, call: ModelCall) -> Ticket:
        """Return the ticket for a call that is about to be made."""
        if self._tickets and call.evaluation != self._tickets[-1].call.evaluation:
            self._end_evaluation()

        ticket = Ticket(
            call,
            threshold=self._threshold_for(call),
            expected_calls=call.expected_calls,
            leader=None,
            in_ram=self._in_ram or call.spills,
        )
        leader = self._leaders.get(call.place)
        if leader is None or leader.call is call:  # The same call may be made again.
            self._leaders[call.place] = ticket
        elif self._follows_leader:
            ticket.leader = leader
        self._tickets.append(ticket)
        return ticket

    def summary(self) -> Report:
        """Return the report on all calls that have finished."""
        calls = [
            _FinishedCall(ticket.call.step, ticket.threshold, ticket.outcome)
            for ticket in self._tickets
            if ticket.outcome
        ]
        steps = self._schedule.steps
        computed_steps = {call.step for call in calls if not call.outcome.blocks_skipped}
        skipped_steps = sorted({call.step for call in calls} - computed_steps)
        skipped_blocks = sum(call.outcome.blocks_skipped for call in calls)
        blocks = skipped_blocks + sum(call.outcome.blocks_run for call in calls)

        figures: dict[str, Any] = {
            "steps": steps,
            "skipped_steps": skipped_steps,
            "blocks": blocks,
            "skipped_blocks": skipped_blocks,
            "changes": _changes_by_step(calls, steps),
            "skips_by_block": _skips_by_block(calls),
            "skips_by_step": _skips_by_step(calls, steps),
            "threshold": self._threshold,
        }
        if 0 < skipped_blocks < _LOW_SKIPPED_SHARE * blocks:
            figures["advice"] = self._explain_few_skips(calls)
        figures["held_bytes"] = max((call.outcome.held_bytes for call in calls), default=0)

        notices = sorted({call.outcome.notice for call in calls if call.outcome.notice})
        if not skipped_blocks and not notices:
            notices.append(self._explain_no_skips(calls))
        line = (
            f"skipped {skipped_blocks} of {counted(blocks, 'block')}, "
            f"in {len(skipped_steps)} of {counted(steps, 'step')}"
        )
        return Report(line, [*self._limits.notices, *notices], figures)

    def _end_evaluation(self) -> None:
        for place, leader in self._leaders.items():
            if leader.outcome and leader.outcome.blocks_skipped:
                self._skipped_changes[place][leader.call.step] = leader.outcome.smallest_change
        self._leaders.clear()

    def _threshold_for(self, call: ModelCall) -> float:
        """Return a call's threshold, and take note of any limit that forbids it to skip."""
        skipped_changes = self._skipped_changes.setdefault(call.place, {})
        reason = self._limits.reason_to_compute(call.step, call.sigma, skipped_changes)
        if reason:
            if reason not in self._reasons_to_compute:
                self._reasons_to_compute.append(reason)
            return 0.0
        self._has_allowed_skip = True
        return math.inf if self._limits.forces_skip(call.step) else self._threshold

    def _explain_few_skips(self, calls: Sequence[_FinishedCall]) -> str:
        forbidden_steps = {call.step for call in calls if not call.threshold}
        if len(forbidden_steps) > self._schedule.steps / 2:
            return (
                f"Little was saved, since skipping was ruled out "
                f"in {counted(len(forbidden_steps), 'step')} by "
                f"{' and '.join(self._reasons_to_compute)}. Loosen that."
            )

        changes: list[float] = []
        for call in calls:
            if call.threshold:
                changes.extend(call.outcome.changes.values())
        too_large = [change for change in changes if self._threshold <= change < math.inf]
        if too_large:
            return (
                f"Little was saved at a threshold of {self._threshold:g}. "
                f"Half of the changes over it were under {statistics.median(too_large):.3f}. "
                "Raise it, or use Apply Auto Cache."
            )
        return (
            "Little was saved, since most blocks always run. "
            "Lower first_blocks, last_blocks or keep_blocks."
        )

    def _explain_no_skips(self, calls: Sequence[_FinishedCall]) -> Notice:
        if not self._has_allowed_skip:
            reasons = " and ".join(self._reasons_to_compute) or "never calling the model"
            return Notice("every_step_ruled_out", f"Every step was ruled out, by {reasons}.")

        # With a threshold of 0, a ticket does not show whether a limit forbade its skip.
        allowed_calls = [call for call in calls if call.threshold or not self._threshold]
        changes = [call.outcome.smallest_change for call in allowed_calls]
        finite_changes = list(filter(math.isfinite, changes))
        if finite_changes:
            return Notice(
                "threshold_below_every_change",
                f"The smallest change was {min(finite_changes):.3f}, and threshold is "
                f"{self._threshold:g}. Raise it above that to skip, or use Apply Auto Cache.",
            )
        if not self._threshold:
            return Notice("threshold_is_zero", "The threshold is 0.")
        return Notice(
            "no_change_measured",
            "No step had a like call before it to compare with, or a finite change. "
            "Try Apply Auto Cache.",
        )


def _changes_by_step(calls: Sequence[_FinishedCall], steps: int) -> list[float | None]:
    """Return each step's first finite change, or None where it has none."""
    changes: dict[int, float] = {}
    for call in calls:
        change = call.outcome.smallest_change
        if math.isfinite(change):
            changes.setdefault(call.step, change)
    return [changes.get(step) for step in range(steps)]


def _skips_by_block(calls: Sequence[_FinishedCall]) -> list[int]:
    """Return how often each block was skipped, up to the last that ever was."""
    counts: Counter[int] = Counter()
    for call in calls:
        counts.update(call.outcome.skipped_indices)
    return [counts[index] for index in range(max(counts, default=-1) + 1)]


def _skips_by_step(calls: Sequence[_FinishedCall], steps: int) -> list[list[list[int]]]:
    """Return, for each step, the ranges of blocks that its first call skipped."""
    skipped: dict[int, list[int]] = {}
    for call in calls:
        skipped.setdefault(call.step, call.outcome.skipped_indices)
    return [_as_ranges(skipped.get(step, [])) for step in range(steps)]


def _as_ranges(indices: Sequence[int]) -> list[list[int]]:
    """Return `[first, last]` for each unbroken run of the indices."""
    ranges: list[list[int]] = []
    for index in sorted(set(indices)):
        if ranges and ranges[-1][-1] == index - 1:
            ranges[-1][-1] = index
        else:
            ranges.append([index, index])
    return ranges
