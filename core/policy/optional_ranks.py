"""Decides whether ranks that nobody asked for by name are worth starting, before any starts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..comm.parallel_config import ParallelConfig
from ..runtime.host import Host
from ..runtime.optimization import PARALLEL, SPLIT_CALLS, Requirements
from ..runtime.placement import ONE_PROCESS, Placement
from .fallback import without_ranks
from .planner import Planner


@dataclass(frozen=True)
class RanksDecision:
    """Whether to go on and plan a layout of optional ranks."""

    config: ParallelConfig | None
    """The config to plan with, or None to do without ranks."""
    placement: Placement
    """The placement in one process, which holds until a layout is planned. It has the reasons."""
    gave_way: Mapping[str, str] = field(default_factory=dict)
    """For the ranks or for the splitting of calls, what of the user's setup ruled that out."""


def weigh_optional_ranks(
    host: Host, config: ParallelConfig, all_requirements: Sequence[Requirements]
) -> RanksDecision:
    """Return the decision. This only asks the host questions: it measures and starts nothing."""
    layout, notices = host.fit(config)
    devices = layout.devices
    one_process = Placement(ONE_PROCESS, notices)
    if len(devices) < 2:
        return RanksDecision(None, one_process)

    obstacle = host.in_the_way(PARALLEL)
    if obstacle:
        return RanksDecision(None, one_process, {PARALLEL: obstacle})

    reason = Planner(host, config, all_requirements).why_ranks_cannot_pay(devices)
    if reason:
        return RanksDecision(None, replace(one_process, reason=reason))

    cause = host.pool.recent_failure(devices)
    if cause:
        why = f"the other GPUs failed a few minutes ago ({cause})"
        placement = without_ranks(notices, host.own_process, "ranks_failed_recently", why)
        return RanksDecision(None, placement)

    obstacle = host.in_the_way(SPLIT_CALLS)
    config = replace(config, whole_calls=bool(obstacle))
    if not obstacle:
        return RanksDecision(config, one_process)
    # Each rank can still take whole calls, if that alone pays.
    gave_way = {SPLIT_CALLS: obstacle}
    if Planner(host, config, all_requirements).why_ranks_cannot_pay(devices):
        return RanksDecision(None, one_process, gave_way)
    return RanksDecision(config, one_process, gave_way)
