"""Tells the cache what each model call of a sampling run is, and keeps the score. It holds no tensors."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from .settings import DBCacheSettings


@dataclass
class Outcome:
    change: float = math.nan
    """The measure that was held against the threshold, or NaN if there was none."""
    blocks_run: int = 0
    blocks_skipped: int = 0
    notice: str = ""


@dataclass
class Ticket:
    """One model call."""

    key: Hashable
    """Calls with one key continue each other from step to step."""
    turn: int
    step: int
    sigma: float
    may_skip: bool
    leader: "Ticket | None"
    """The call whose measure decides for this one too, or None if this one measures."""
    outcome: Outcome | None = None


class Ledger:
    """In each turn the first conditioning measures, and the others follow it.

    Guidance amplifies the difference between conditionings, so they should err alike. And with CFG parallel a step is
    only faster if every side skips it.
    """

    def __init__(self, settings: DBCacheSettings, sigmas: Sequence[float]) -> None:
        self._settings, self._sigmas = settings, sigmas[:-1] or sigmas
        self._warmup = settings.warmup(len(self._sigmas))
        self._tickets: list[Ticket] = []
        self._turn = 0
        self._seen: Counter[Hashable] = Counter()
        self._leaders: dict[Hashable, Ticket] = {}

    def next_turn(self) -> None:
        """The sampler asks for a new prediction."""
        self._turn += 1
        self._seen.clear()
        self._leaders.clear()

    def issue(self, conditioning: Hashable, view: Hashable, sigma: float) -> Ticket:
        """`view` tells apart passes over one conditioning, such as windows. Like passes, as of tiles, are counted."""
        if self._leaders and sigma != self._tickets[-1].sigma:
            self.next_turn()
        self._seen[conditioning, view] += 1
        place = view, self._seen[conditioning, view]
        step = min(range(len(self._sigmas)), key=lambda index: abs(self._sigmas[index] - sigma))
        ticket = Ticket((conditioning, place), self._turn, step, sigma, step >= self._warmup, self._leaders.get(place))
        self._leaders.setdefault(place, ticket)
        self._tickets.append(ticket)
        return ticket

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        """A line, its notices and its figures."""
        done = [(ticket, ticket.outcome) for ticket in self._tickets if ticket.outcome]
        computed = {ticket.step for ticket, outcome in done if not outcome.blocks_skipped}
        steps = sorted({ticket.step for ticket, outcome in done if outcome.blocks_skipped} - computed)
        skipped = sum(outcome.blocks_skipped for _, outcome in done)
        blocks = skipped + sum(outcome.blocks_run for _, outcome in done)
        changes = [outcome.change for ticket, outcome in done if ticket.may_skip and math.isfinite(outcome.change)]
        notices = sorted({outcome.notice for _, outcome in done} - {""})
        if not (skipped or notices) and changes:
            notices.append(
                f"The smallest change was {min(changes):.3f}, and threshold is {self._settings.threshold:g}. "
                "Raise it above that to skip."
            )
        elif not (skipped or notices):
            notices.append(f"No step after the warm-up of {self._warmup} had an earlier one to compare with.")
        line = f"skipped {len(steps)} of {len(self._sigmas)} steps and {skipped} of {blocks} blocks"
        figures = {"steps": len(self._sigmas), "skipped_steps": steps, "blocks": blocks, "skipped_blocks": skipped}
        measured = {ticket.step: outcome.change for ticket, outcome in reversed(done) if math.isfinite(outcome.change)}
        return line, notices, figures | {"changes": [measured.get(step) for step in range(len(self._sigmas))]}
