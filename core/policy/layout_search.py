"""Searches all exact layouts for the fastest by the cost model, and explains the choice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..comm.hardware import Machine
from ..comm.layout import AXES, COMMUNICATION_HEAVY, Layout
from .cost_model import ROUND_TRIP_SECONDS, Cost, Work, overflow_bytes, step_cost

GIB = 2**30
_SPEEDUP_WORTH_A_DEVICE = 1.03
"""Layouts within this factor of the fastest count as equal, and the smallest of them is taken."""


class LayoutChoice(NamedTuple):
    """The best layout, and a sentence for the user that says why it is."""

    layout: Layout
    reason: str


def best_layout(work: Work, machine: Machine, single_cost: Cost | None = None) -> LayoutChoice:
    """Return the best layout for this work on this machine.

    `single_cost` is the cost on one device, if that would compute in a better dtype than the one
    that `machine` was measured in.
    """
    layouts = _allowed_layouts(work, machine)
    single = layouts[0]
    overflows = {layout: overflow_bytes(work, machine, layout) for layout in layouts}
    costs = {layout: step_cost(work, machine, layout) for layout in layouts}
    if single_cost:
        costs[single] = single_cost

    if not work.offloads:
        least_overflow = min(overflows.values())
        layouts = [layout for layout in layouts if overflows[layout] <= least_overflow]
    ranked = sorted(layouts, key=lambda layout: costs[layout])
    chosen = _smallest_of_the_fastest(ranked, costs)
    larger = next((layout for layout in ranked if layout.size() > chosen.size()), None)

    if chosen is single:
        if larger is None:
            return _keep_to(single, "nothing can be split")
        return _keep_to(single, _why_split_loses(costs[single], larger, costs[larger], machine))

    saved_seconds = costs[single].total_seconds - costs[chosen].total_seconds
    if single in ranked and saved_seconds < work.least_saving:
        return _keep_to(
            single,
            f"{chosen.title} would save {saved_seconds:.2g} s a step, "
            "which does not pay for starting the other GPUs",
        )

    def speedup(layout: Layout) -> str:
        return f"{costs[single].total_seconds / costs[layout].total_seconds:.2f}x"

    if single in ranked:
        reason = f"The planner expects {speedup(chosen)} from {chosen.title}"
        if overflows[single] and not overflows[chosen]:
            reason += ", with no offloading"
        other_splits = (layout for layout in ranked if layout not in (chosen, single))
        rival = larger or next(other_splits, None)
        if rival:
            reason += f", against {speedup(rival)} for {rival.title}"
    else:
        missing_gib = overflows[single] / GIB
        reason = f"The planner chose {chosen.title}, since one device lacks {missing_gib:.1f} GB"
    return LayoutChoice(replace(chosen, speeds=machine.speeds(chosen.size())), f"{reason}.")


def _allowed_layouts(work: Work, machine: Machine) -> list[Layout]:
    """Return the layouts that the work and the machine allow. The first is that of one device."""
    all_devices = Layout(tuple(card.device for card in machine.cards))
    layouts = (
        all_devices.with_degrees(**degrees)
        for degrees in _degree_combinations(work.limits, len(all_devices.devices))
    )
    return [layout for layout in layouts if not layout.crosses_machines(*COMMUNICATION_HEAVY)]


def _degree_combinations(
    limits: Mapping[str, int], max_ranks: int, axes: Sequence[str] = AXES
) -> Iterator[dict[str, int]]:
    """Yield every choice of degrees for these axes that keeps to the limits and to `max_ranks`."""
    if not axes:
        yield {}
        return
    axis, *inner_axes = axes
    for degree in range(1, min(limits[axis], max_ranks) + 1):
        for inner_degrees in _degree_combinations(limits, max_ranks // degree, inner_axes):
            yield {axis: degree, **inner_degrees}


def _smallest_of_the_fastest(ranked: Sequence[Layout], costs: Mapping[Layout, Cost]) -> Layout:
    """Return the layout with the fewest ranks among those that are about as fast as the first.

    In a tie Ulysses goes before Ring, because it keeps the model's own attention kernel.
    """
    limit_seconds = _SPEEDUP_WORTH_A_DEVICE * costs[ranked[0]].total_seconds
    fastest = [layout for layout in ranked if costs[layout].total_seconds <= limit_seconds]
    return min(fastest, key=lambda layout: (layout.size(), layout.ring))


def _keep_to(single: Layout, cause: str) -> LayoutChoice:
    return LayoutChoice(single, f"The planner kept to one device, since {cause}.")


def _why_split_loses(single_cost: Cost, split: Layout, split_cost: Cost, machine: Machine) -> str:
    """Return a clause that says why the best split does not beat one device."""
    comparison = (
        f"a step should take {single_cost.total_seconds:.3g} s there, "
        f"and {split_cost.total_seconds:.3g} s with the best split, {split.title}"
    )
    if split_cost.total_seconds <= split_cost.launch_seconds + ROUND_TRIP_SECONDS:
        return (
            f"{comparison}. "
            "The work is so small that starting its kernels takes longer than running them"
        )
    if not split_cost.exchange_seconds:
        return comparison
    bandwidth = min(link.bandwidth for link in machine.links[: split.size() - 1])
    return (
        f"{comparison}. Of that, {split_cost.exchange_seconds:.3g} s would be exchanges, "
        f"at {bandwidth / 1e9:.2g} GB/s"
    )
