"""DBCache and DBPrune as optimizations: blocks whose work has barely changed are skipped.

The host's ledger issues a ticket for each call, and the runner beside the model does the skipping.
Ranks that share a call vote, so that all of them skip the same blocks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...base.errors import NotApplicable
from ...base.extrapolation import POINTS_KEPT
from ...base.model_call import ModelCall
from ...base.notices import Notice, Report
from ...comm.layout import Layout
from ...comm.mesh import Members
from ...models.block_hooks import BlockHook
from ...runtime.adapter import ForwardPass
from ...runtime.call_part import CallPart
from ...runtime.optimization import Optimization, Requirements
from ...runtime.runner import OptimizationRunner, Proceed, RunnerContext
from ...runtime.workload import Workload
from .inspected import InspectedCache, new_cache
from .ledger import Ledger
from .measure import SUMS_SHAPE, relative_change
from .settings import BlockSettings, DBPruneSettings
from .ticket import Outcome, Ticket

_GIB = 2**30


class _CacheArgs(NamedTuple):
    """What the runner is told about one call. In one process, nobody votes."""

    ticket: Ticket
    voters: Members = ()
    """The ranks that exchange their sums. A call whose leader has finished needs none."""
    deciders: Members = ()
    """The voters whose sums decide for this call."""


class _CacheStats(NamedTuple):
    outcome: Outcome | None
    """What was measured and skipped in the latest call."""
    depth: int
    has_text_stream: bool


class BlockCache(Optimization):
    """The host's half of DBCache or DBPrune, whichever the settings are for."""

    name = "cache"
    unused = "skipped nothing"
    on_blocks = True

    def __init__(self, settings: BlockSettings, workload: Workload) -> None:
        if workload.is_unet:
            text = (
                f"{workload.why_no_spec}, which has no chain of like blocks to skip. "
                "Apply Auto Cache works on it."
            )
            raise NotApplicable(Notice("block_cache_on_unet", text))
        has_spec = bool(workload.spec)
        depth = len(workload.blocks)
        self._settings = settings
        self._why_no_spec = "" if has_spec else workload.why_no_spec
        # Ranks that look for the blocks themselves may not agree on how many votes DBPrune takes.
        may_follow_leader = has_spec or not isinstance(settings, DBPruneSettings)
        self._ledger = Ledger(settings, workload.setup.sigmas, workload.sigma_at, may_follow_leader)
        self._skippable_blocks = len(settings.prunable(depth)) if has_spec else max(depth - 1, 1)
        self._tickets: dict[int, Ticket] = {}
        """The tickets of the calls in progress, by the calls' keys."""

        self.requirements = Requirements(
            gain=self._most_gain(depth, max(workload.setup.steps, 1)),
            memory=_footprint(settings, workload),
            separate_branches=settings.can_skip,
            votes=True,
        )
        is_patched = bool(workload.constraints.branches or workload.constraints.patch)
        self.make_runner = partial(_BlockCacheRunner, settings, is_patched)

    def _most_gain(self, depth: int, steps: int) -> float:
        """Return the speed-up if every block were skipped that may be, after the warm-up."""
        if not self._settings.can_skip:
            return 1.0
        share_of_blocks = self._skippable_blocks / max(depth, 2)
        share_of_steps = max(1 - max(self._settings.warmup(steps), 1) / steps, 0)
        return 1 / (1 - share_of_blocks * share_of_steps)

    @staticmethod
    def check(settings: BlockSettings, depth: int) -> None:
        settings.middle(depth)

    def call_args(self, call: ModelCall) -> _CacheArgs:
        ticket = self._ledger.issue(call)
        self._tickets = {call.key: ticket}
        return _CacheArgs(ticket)

    def call_args_by_part(
        self, calls: Sequence[tuple[ModelCall, Sequence[CallPart]]]
    ) -> list[list[Any]]:
        self._tickets = {call.key: self._ledger.issue(call) for call, _ in calls}
        parts_by_key = {call.key: parts for call, parts in calls}
        return [self._args_for_parts(key, parts_by_key) for key in parts_by_key]

    def _args_for_parts(
        self, key: int, parts_by_key: Mapping[int, Sequence[CallPart]]
    ) -> list[_CacheArgs]:
        """Return the arguments for each part of one of the calls that run side by side."""
        ticket = self._tickets[key]
        parts = parts_by_key[key]
        has_running_leader = any(
            other.leader and not other.leader.outcome for other in self._tickets.values()
        )
        if has_running_leader:  # its followers need its sums, so all calls vote together
            voting_parts = [part for call_parts in parts_by_key.values() for part in call_parts]
        elif ticket.leader:
            voting_parts = []
        else:
            voting_parts = list(parts)
        voters = tuple(member for part in voting_parts for member in part.model_group.members)

        leader = ticket.leader or ticket
        leaders_parts = parts_by_key.get(leader.call.key, parts)
        deciders = tuple(member for part in leaders_parts for member in part.model_group.last_stage)
        return [
            _CacheArgs(
                replace(ticket, expected_calls=ticket.expected_calls / part.share), voters, deciders
            )
            for part in parts
        ]

    def done(self, call: ModelCall, stats: _CacheStats) -> None:
        self._tickets[call.key].outcome = stats.outcome

    def summary(self, layout: Layout, all_stats: Sequence[_CacheStats]) -> Report:
        line, notices, figures = self._ledger.summary()
        if not self._skippable_blocks:
            text = "first_blocks, last_blocks or keep_blocks leave no block to skip. Lower one."
            notices = [Notice("no_block_to_skip", text)]
        if self._why_no_spec:
            text = f"{self._why_no_spec}, so the cache looked for its blocks itself."
            notices.insert(0, Notice("cache_without_spec", text))
        has_text_stream = any(stats.has_text_stream for stats in all_stats)
        if self._settings.text_cache != self._settings.cache and not has_text_stream:
            text = (
                "This model's blocks carry no text stream of its own, so text_cache does nothing."
            )
            notices.append(Notice("no_text_stream", text))
        figures = figures | {
            "planned_bytes": round(self.requirements.memory),
            "depth": max((stats.depth for stats in all_stats), default=0),
        }
        return Report(line, notices, figures)


def _footprint(settings: BlockSettings, workload: Workload) -> float:
    """Return the bytes that the cache holds on the device, with the copy that a call works on."""
    if not workload.conditionings:
        return 0
    state_bytes = [
        workload.batch * tokens * workload.width * workload.dtype.itemsize
        for tokens in workload.tokens()
    ]
    largest_state = max(state_bytes)
    points = POINTS_KEPT[settings.forecast]
    if settings.store == "ram":
        return (points + 1) * largest_state

    forecast_bytes = points * sum(state_bytes) * workload.windows
    probe_bytes = largest_state / settings.subsample * workload.windows
    if isinstance(settings, DBPruneSettings):
        for_all_blocks = len(workload.blocks) * (forecast_bytes + probe_bytes)
        return min(for_all_blocks, settings.memory_gb * _GIB) + largest_state
    if not workload.spec:
        forecast_bytes *= 2
    return forecast_bytes + probe_bytes + largest_state


class _BlockCacheRunner(OptimizationRunner):
    """Holds the stored tensors, and adds the hooks that skip blocks to each pass."""

    def __init__(self, settings: BlockSettings, is_patched: bool, context: RunnerContext) -> None:
        self._context = context
        self._cache = new_cache(settings, context.spec, context.model, is_patched)

    def around(self, call_args: _CacheArgs, forward_pass: ForwardPass, proceed: Proceed) -> Any:
        """Make a pass through the cache. Each of PipeFusion's bands has its own store."""
        cache = self._cache

        def forward(hooks: list[BlockHook]) -> Any:
            hooked_pass = replace(
                forward_pass,
                spec=cache.spec,
                hooks=(*forward_pass.hooks, *hooks),
                reads=cache.reads,
                skips=cache.skips,
            )
            if isinstance(cache, InspectedCache):
                hooked_pass = replace(hooked_pass, watching=cache.watching)
            return proceed(hooked_pass)

        ticket = replace(
            call_args.ticket,
            band=(forward_pass.band, forward_pass.bands),
            expected_calls=call_args.ticket.expected_calls * forward_pass.bands,
        )
        if forward_pass.band > 0:  # the first band has decided for all
            ticket.leader = replace(ticket, outcome=self.stats.outcome)
            return cache.evaluate(ticket, forward)

        output = cache.evaluate(ticket, forward, partial(_vote, self._context, call_args))
        self.stats = _CacheStats(
            outcome=ticket.outcome,
            depth=len(cache.spec.blocks(self._context.model)),
            has_text_stream=any("txt" in stage.kinds for stage in cache.spec.stages),
        )
        return output


def _vote(context: RunnerContext, call_args: _CacheArgs, sums: Tensor | None) -> float:
    """Return the relative change of a probe, given this process's `[SUMS_SHAPE]` for it, if any.

    Every rank adds the same numbers in the same order, so all decide alike.
    """
    voters = call_args.voters
    if len(voters) <= 1:
        return relative_change(sums)
    if sums is None:
        sums = torch.zeros(SUMS_SHAPE, device=context.device)
    ballots = context.rank.group(voters).stack(sums).cpu()  # [voters, SUMS]
    deciding = [index for index, voter in enumerate(voters) if voter in call_args.deciders]
    return relative_change(ballots[deciding].sum(0))
