"""Tells a block cache what each model call of a sampling run is, and keeps the score. It holds no tensors."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...base.model_call import ModelCall
from ...base.schedule import Schedule
from .limits import Limits
from .settings import BlockSettings

_LITTLE = 0.25  # of the blocks: where fewer were skipped, the report says why


@dataclass
class Outcome:
    changes: dict[int, float] = field(default_factory=dict)
    """Each measure that was held against the threshold, by the first block that it could skip. NaN is none."""
    skipped: list[int] = field(default_factory=list)
    """The main blocks that did not run."""
    blocks_run: int = 0
    blocks_skipped: int = 0
    held: int = 0
    """The bytes that the cache stores after this call."""
    notice: str = ""

    @property
    def change(self) -> float:
        return min(filter(math.isfinite, self.changes.values()), default=math.nan)


@dataclass
class Ticket:
    """One model call."""

    call: ModelCall
    threshold: float
    """0 where a limit forbids a skip, and infinite where a mask forces one."""
    company: float
    """How many calls of this size a turn is expected to have."""
    leader: "Ticket | None"
    """The call whose measure decides for this one too, or None if this one measures."""
    in_ram: bool = False
    band: tuple[int, int] = 0, 1
    """Which of how many passes through the model."""
    outcome: Outcome | None = None

    @property
    def key(self) -> tuple[int, int, int]:
        return self.call.key, *self.band

    def keeps(self, key: tuple[int, int, int]) -> bool:
        """Whether what is stored under a ticket's key is still of use."""
        return key[0] in self.call.live and (key[0] != self.call.key or key[2] == self.band[1])

    def going_by(self, block: int, own: float) -> float:
        """The leader's change, if it has finished. One that runs beside this call has cast the vote `own`."""
        return (
            self.leader.outcome.changes.get(block, math.nan)
            if self.leader and self.leader.outcome
            else own
        )


class Ledger:
    """In each turn the first conditioning measures, and the others follow it.

    Guidance amplifies the difference between conditionings, so they should err alike. And with CFG parallel a step is
    only faster if every side skips it.
    """

    def __init__(
        self,
        settings: BlockSettings,
        sigmas: Sequence[float],
        sigma_at: Callable[[float], float] = lambda share: 1 - share,
        follow: bool = True,
    ) -> None:
        self._threshold, self._schedule, self._in_ram = (
            settings.threshold,
            Schedule(sigmas),
            settings.store == "ram",
        )
        self._limits, self._follow = Limits(settings, self._schedule.steps, sigma_at), follow
        self._tickets: list[Ticket] = []
        self._leaders: dict[int, Ticket] = {}
        self._skipped: dict[int, dict[int, float]] = {}
        self._reasons: dict[str, None] = {}

    def issue(self, call: ModelCall) -> Ticket:
        if self._tickets and call.evaluation != self._tickets[-1].call.evaluation:
            for place, last in self._leaders.items():
                if last.outcome and last.outcome.blocks_skipped:
                    self._skipped[place][last.call.step] = last.outcome.change
            self._leaders.clear()
        reason = self._limits.forbid(
            call.step, call.sigma, self._skipped.setdefault(call.place, {})
        )
        threshold = (
            0.0 if reason else math.inf if self._limits.force(call.step) else self._threshold
        )
        ticket = Ticket(call, threshold, call.company, None, self._in_ram or call.spills)
        if (
            leader := self._leaders.get(call.place)
        ) is None or leader.call is call:  # a call may be made again
            self._leaders[call.place] = ticket
        elif self._follow:
            ticket.leader = leader
        self._tickets.append(ticket)
        self._reasons[reason] = None
        return ticket

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        """A line, its notices and its figures."""
        done, steps = (
            [(ticket, ticket.outcome) for ticket in self._tickets if ticket.outcome],
            self._schedule.steps,
        )
        computed = {ticket.call.step for ticket, outcome in done if not outcome.blocks_skipped}
        shortened = sorted(
            {ticket.call.step for ticket, outcome in done if outcome.blocks_skipped} - computed
        )
        skipped = sum(outcome.blocks_skipped for _, outcome in done)
        blocks = skipped + sum(outcome.blocks_run for _, outcome in done)
        notices = sorted({outcome.notice for _, outcome in done} - {""})
        if not (skipped or notices):
            notices.append(self._why_nothing(done))
        measured = {
            ticket.call.step: outcome.change
            for ticket, outcome in reversed(done)
            if math.isfinite(outcome.change)
        }
        by_block = Counter(block for _, outcome in done for block in outcome.skipped)
        figures = {
            "steps": steps,
            "skipped_steps": shortened,
            "blocks": blocks,
            "skipped_blocks": skipped,
        }
        figures |= {"changes": [measured.get(step) for step in range(steps)]}
        figures |= {
            "skips_by_block": [by_block[block] for block in range(max(by_block, default=-1) + 1)]
        }
        first = {ticket.call.step: outcome for ticket, outcome in reversed(done)}
        figures |= {
            "skips_by_step": [
                _runs(first[step].skipped) if step in first else [] for step in range(steps)
            ]
        }
        figures |= {"threshold": self._threshold}
        figures |= {"advice": self._why_little(done)} if 0 < skipped < _LITTLE * blocks else {}
        figures |= {"held_bytes": max((outcome.held for _, outcome in done), default=0)}
        line = f"skipped {skipped} of {blocks} blocks, in {len(shortened)} of {steps} steps"
        return line, self._limits.notices + notices, figures

    def _why_little(self, done: Sequence[tuple[Ticket, Outcome]]) -> str:
        barred = {ticket.call.step for ticket, _ in done if not ticket.threshold}
        changes = (
            change
            for ticket, outcome in done
            if ticket.threshold
            for change in outcome.changes.values()
        )
        if 2 * len(barred) > self._schedule.steps:
            limits = " and ".join(filter(None, self._reasons))
            return f"Little was saved, since {len(barred)} steps were ruled out by {limits}. Loosen that."
        if over := [change for change in changes if self._threshold <= change < math.inf]:
            half = f"Half of the changes over it were under {statistics.median(over):.3f}"
            return f"Little was saved at a threshold of {self._threshold:g}. {half}. Raise it, or use Apply Auto Cache."
        return "Little was saved, since most blocks always run. Lower first_blocks, last_blocks or keep_blocks."

    def _why_nothing(self, done: Sequence[tuple[Ticket, Outcome]]) -> str:
        asked = [
            outcome.change for ticket, outcome in done if ticket.threshold or not self._threshold
        ]
        if "" not in self._reasons:
            return f"Every step was ruled out, by {' and '.join(self._reasons) or 'never calling the model'}."
        if changes := list(filter(math.isfinite, asked)):
            smallest = (
                f"The smallest change was {min(changes):.3f}, and threshold is {self._threshold:g}."
            )
            return f"{smallest} Raise it above that to skip, or use Apply Auto Cache."
        if not self._threshold:
            return "The threshold is 0."
        return "No step had a like call before it to compare with, or a finite change. Try Apply Auto Cache."


def _runs(blocks: Sequence[int]) -> list[list[int]]:
    """The first and last of each unbroken run."""
    found: list[list[int]] = []
    for block in sorted(set(blocks)):
        found.append([found.pop()[0] if found and found[-1][1] == block - 1 else block, block])
    return found
