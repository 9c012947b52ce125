"""DBCache and DBPrune: blocks whose work has barely changed are skipped."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.errors import NotApplicable
from ...base.extrapolation import POINTS
from ...base.model_call import ModelCall
from ...base.notices import Report
from ...comm.layout import Layout
from ...comm.mesh import Members
from ...models.block_hooks import BlockHook
from ...runtime.adapter import ForwardPass
from ...runtime.call_part import CallPart
from ...runtime.engine import Engine, OptimizationRunner
from ...runtime.optimization import Optimization, Requirements
from ...runtime.workload import Workload
from ...workers.rank import Rank
from .inspected import InspectedCache, new_cache
from .ledger import Ledger, Outcome, Ticket
from .measure import SUMS, relative
from .settings import BlockSettings, DBPruneSettings


class _Voting(NamedTuple):
    ticket: Ticket
    voters: Members
    """The ranks that exchange their sums. A call whose leader has finished needs none."""
    deciders: Members
    """Those whose probes decide for this call."""


class _Account(NamedTuple):
    outcome: Outcome | None
    depth: int
    has_text: bool


class BlockCache(Optimization):
    name, unused, on_blocks = "cache", "skipped nothing", True

    def __init__(self, settings: BlockSettings, workload: Workload) -> None:
        if workload.is_unet:
            why = "which has no chain of like blocks to skip. Apply Auto Cache works on it."
            raise NotApplicable(f"{workload.why_no_spec}, {why}")
        spec, depth, steps = workload.spec, len(workload.blocks), max(workload.setup.steps, 1)
        # Ranks that look for the blocks themselves may not agree on how many votes DBPrune takes.
        follow = bool(spec) or not isinstance(settings, DBPruneSettings)
        self._settings, self._no_record = settings, "" if spec else workload.why_no_spec
        self._ledger = Ledger(settings, workload.setup.sigmas, workload.sigma_at, follow)
        self._middle = len(settings.prunable(depth)) if spec else max(depth - 1, 1)
        skipped = (
            settings.can_skip
            * self._middle
            / max(depth, 2)
            * max(1 - max(settings.warmup(steps), 1) / steps, 0)
        )
        self.requirements = Requirements(
            1 / (1 - skipped), _footprint(settings, workload), settings.can_skip, votes=True
        )
        self.make_runner = partial(
            _Stores, settings, bool(workload.constraints.branches or workload.constraints.patch)
        )
        self._tickets: dict[int, Ticket] = {}

    @staticmethod
    def check(settings: BlockSettings, depth: int) -> None:
        settings.middle(depth)

    def call_args_by_part(
        self, calls: Sequence[tuple[ModelCall, Sequence[CallPart]]]
    ) -> list[list[Any]]:
        self._tickets = {call.key: self._ledger.issue(call) for call, _ in calls}
        parts = {call.key: some for call, some in calls}
        crews = {
            key: tuple(member for part in some for member in part.model_group.members)
            for key, some in parts.items()
        }
        side_by_side = any(
            ticket.leader and not ticket.leader.outcome for ticket in self._tickets.values()
        )

        def voting(key: int, share: float) -> _Voting:
            ticket = self._tickets[key]
            voters = (
                sum(crews.values(), ()) if side_by_side else () if ticket.leader else crews[key]
            )
            leading = parts.get((ticket.leader or ticket).call.key, parts[key])
            deciders = tuple(member for part in leading for member in part.model_group.last_stage)
            return _Voting(replace(ticket, company=ticket.company / share), voters, deciders)

        return [[voting(key, part.share) for part in some] for key, some in parts.items()]

    def done(self, call: ModelCall, stats: _Account) -> None:
        self._tickets[call.key].outcome = stats.outcome

    def summary(self, layout: Layout, all_stats: Sequence[_Account]) -> Report:
        (line, notices, figures), settings = self._ledger.summary(), self._settings
        if not self._middle:
            notices = [
                "first_blocks, last_blocks or keep_blocks leave no block to skip. Lower one."
            ]
        if self._no_record:
            notices.insert(0, f"{self._no_record}, so the cache looked for its blocks itself.")
        if settings.text_cache != settings.cache and not any(stats.has_text for stats in all_stats):
            notices.append(
                "This model's blocks carry no text stream of its own, so text_cache does nothing."
            )
        depth = max((stats.depth for stats in all_stats), default=0)
        return Report(
            line,
            notices,
            figures | {"planned_bytes": round(self.requirements.memory), "depth": depth},
        )


def _footprint(settings: BlockSettings, workload: Workload) -> float:
    """In bytes. It includes the copy that a call works on."""
    if not workload.conditionings:
        return 0
    states = [
        workload.batch * tokens * workload.width * workload.dtype.itemsize
        for tokens in workload.tokens()
    ]
    points, largest = POINTS[settings.forecast], max(states)
    if settings.store == "ram":
        return (points + 1) * largest
    forecasts, probes = (
        points * sum(states) * workload.windows,
        largest / settings.subsample * workload.windows,
    )
    if isinstance(settings, DBPruneSettings):
        return (
            min(len(workload.blocks) * (forecasts + probes), settings.memory_gb * 2**30) + largest
        )
    return forecasts * (1 if workload.spec else 2) + probes + largest


class _Stores(OptimizationRunner):
    def __init__(self, settings: BlockSettings, patched: bool, engine: Engine) -> None:
        self._rank, self._model = engine.rank, engine.model
        self._cache = new_cache(settings, engine.spec, engine.model, patched)

    def around(
        self, order: _Voting, one: ForwardPass, proceed: Callable[[ForwardPass], Any]
    ) -> Any:
        """Each band has its own store, and the first decides for all."""
        cache = self._cache

        def forward(layers: list[BlockHook]) -> Any:
            own = replace(
                one, spec=cache.spec, hooks=tuple(layers), reads=cache.reads, skips=cache.skips
            )
            return proceed(
                replace(own, watching=cache.watching) if isinstance(cache, InspectedCache) else own
            )

        ticket = replace(
            order.ticket, band=(one.band, one.bands), company=order.ticket.company * one.bands
        )
        if one.band:
            ticket.leader = replace(ticket, outcome=self.stats.outcome)
            return cache.evaluate(ticket, forward)
        output = cache.evaluate(ticket, forward, partial(_vote, self._rank, order))
        has_text = any("txt" in stage.kinds for stage in cache.spec.stages)
        self.stats = _Account(ticket.outcome, len(cache.spec.blocks(self._model)), has_text)
        return output


def _vote(rank: Rank, voting: _Voting, sums: Tensor | None) -> float:
    """Every rank adds the same numbers in the same order, so all decide alike."""
    if len(voting.voters) <= 1:
        return relative(sums)
    own = torch.zeros(SUMS, device=rank.device) if sums is None else sums
    ballots = rank.group(voting.voters).stack(own).cpu()
    return relative(
        ballots[[at for at, voter in enumerate(voting.voters) if voter in voting.deciders]].sum(0)
    )
