"""Chooses every layout: that of a run, before anything loads, and those of text encoders and ControlNets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import nn

from ..base.errors import InvalidLayout, NoCollectives
from ..comm import cards
from ..comm.layout import MODEL_PARALLEL, Layout, ParallelConfig
from ..models.spec import ModelSpec
from ..parallel.weight_shares import Share, shared_out
from ..runtime.host import Host
from ..runtime.optimization import Requirements
from ..runtime.placement import Placement
from ..runtime.proofs import Proofs
from ..split.strategies import NO_SPEC, USUAL
from .cost_model import Work, least_work
from .planner import Planner, common_dtype, has_parts

RECORDS_OFF = "records is off"
_MANY_CONVOLUTIONS = 0.25


def check(
    layout: Layout,
    model: nn.Module,
    spec: ModelSpec | None,
    why_no_spec: str,
    why: Callable[[], str],
) -> None:
    """Raises `InvalidLayout`, naming a layout that works. `why` says what stands against slicing the weights."""
    if layout.size("pipeline", "tensor") == 1:
        return
    if spec is None:
        advice = "Set cfg or data in its place, or every degree to 1 for the planner to choose."
        raise InvalidLayout(
            f"{layout.title} needs to know the model's blocks. {why_no_spec}. {advice}"
        )
    if layout.pipeline > (depth := len(spec.blocks(model))):
        advice = f"Set pipeline to {depth} or less, and use ulysses for the other ranks."
        raise InvalidLayout(
            f"pipeline is {layout.pipeline}, but the model has {depth} blocks. {advice}"
        )
    if layout.tensor > 1 and (cause := _why_not_tensor(spec, why)):
        stages = min(layout.size("pipeline", "tensor"), depth)
        advice = f"Set tensor to 1 and pipeline to {stages}, which also splits the weights."
        raise InvalidLayout(
            f"tensor {layout.tensor} can't slice this model, because {cause}. {advice}"
        )


def _why_not_tensor(spec: ModelSpec, why: Callable[[], str]) -> str:
    return why() if has_parts(spec) else "its record names no parts to slice"


def for_encoder(given: Layout, depth: int, sliceable: bool) -> Layout:
    """Its tokens are few, so only its weights are worth splitting."""
    layout, count = Layout(given.devices, given.speeds), len(given.devices)
    return (
        layout.with_degrees(tensor=count)
        if sliceable
        else layout.with_degrees(pipeline=min(count, depth))
    )


def for_controlnet(
    devices: Sequence[str], speeds: Sequence[float] = (), beside: Layout | None = None
) -> Layout:
    """Every rank has all of its weights. It follows the model `beside` it, unless that one's weights are split."""
    if beside and beside.size("pipeline", "tensor") == 1:
        return beside
    return Layout(tuple(devices), tuple(speeds), ulysses=len(devices))


def place(
    config: ParallelConfig, host: Host, all_requirements: Sequence[Requirements], proofs: Proofs
) -> Placement:
    try:
        return _place(config, host, all_requirements, proofs)
    except NoCollectives:  # found while measuring the links, and now known to the pool
        return _place(config, host, all_requirements, proofs)


def _place(
    config: ParallelConfig, host: Host, all_requirements: Sequence[Requirements], proofs: Proofs
) -> Placement:
    load = host.workload
    layout, notices = host.fit(config)
    if len(layout.devices) < 2:
        return Placement(layout, notices)
    planner = Planner(host, config, all_requirements)
    spec = planner.spec
    is_planning = layout.size() == 1
    if is_planning:
        layout, left_out = planner.usable(layout)
        notices += left_out
        if len(layout.devices) < 2:
            return Placement(layout, notices)
    known = proofs[None]
    if NO_SPEC in known and layout.size("pipeline", "tensor") > 1:
        layout = replace(_folded(layout, "pipeline", "tensor"), bands=1)
        notices.append("pipeline and tensor need a record, so ulysses took their ranks.")
    check(
        layout,
        load.model,
        spec,
        load.why_no_spec if config.records else RECORDS_OFF,
        host.why_not_tensor,
    )
    split = known.get(USUAL) or planner.expected_split

    chosen = machine = None
    if why := host.pool.why_no_collectives(layout.devices):
        limits = planner.work(split, load.dtype).limits
        cfg = min(len(layout.devices), limits["cfg"])
        data = min(len(layout.devices) // cfg, limits["data"])
        layout = Layout(layout.devices, layout.speeds).with_degrees(cfg=cfg, data=data)
        notices.append(f"Only conditionings and the batch can be shared, because {why}.")
    elif is_planning:
        if chosen := planner.choose(layout, split):
            layout, machine = chosen.layout, chosen.machine
    else:
        together = any(requirements.colocate_branches for requirements in all_requirements)
        layout = _adjusted(
            layout, host, together, not (spec or load.has_cp_plan) and config.records, notices
        )
        if not layout.speeds and len(set(layout.devices)) > 1 and layout.size() > layout.cfg:
            machine = host.measured(layout.devices, common_dtype(host, layout.devices))
            layout = replace(layout, speeds=machine.speeds(layout.size()))

    dtype = common_dtype(host, layout.devices)
    if config.same_rounding and dtype != load.dtype:
        reason = f"The planner kept to one device, since the others lack {_dtype_name(load.dtype)}."
        return Placement(Layout(layout.devices[:1]), notices, reason)
    reason = chosen.reason if chosen else ""
    if layout.size() == 1:
        return Placement(layout, notices, reason)
    if layout.bands > 1 and spec and spec.alternating:
        layout = replace(layout, bands=1)
        notices.append(
            "The model rearranges its tokens between blocks, so it ran exactly, without bands."
        )
    if layout.bands > 1 and spec and spec.has_asides:
        layout = replace(layout, bands=1)
        notices.append(
            "The model keeps keys beside its tokens' own, so it ran exactly, without bands."
        )
    if dtype != load.dtype:
        notices.append(f"The ranks compute in {_dtype_name(dtype)}, which all their devices have.")

    work = planner.work(split, dtype)
    shares, reserve = _shares(host, layout, work)
    return Placement(
        layout,
        notices,
        reason,
        dtype=None if dtype == load.dtype else dtype,
        shares=shares,
        activation_share=work.activation_share(layout),
        reserve=reserve,
        warmup_steps=config.warmup_steps,
        records=config.records,
        least_work=least_work(work, machine) if machine else 0,
        would_differ=lambda found: (
            chosen is not None and found != split and planner.would_differ(chosen, found)
        ),
        gain=chosen.gain if chosen else math.inf,
    )


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _folded(layout: Layout, *axes: str) -> Layout:
    return layout.with_degrees(**dict.fromkeys(axes, 1), ulysses=layout.size(*axes, "ulysses"))


def _shares_sides(host: Host) -> bool:
    """Whether `cfg` cuts one call's batch."""
    return host.workload.batches_branches and not host.workload.guided


def _adjusted(
    layout: Layout, host: Host, together: bool, unknown: bool, notices: list[str]
) -> Layout:
    """The user's degrees, where a patch or the model leaves some of them no use."""
    load, constraints = host.workload, host.workload.constraints
    if constraints.branches and layout.cfg > 1:
        notices.append(
            f"{constraints.branches} must see each call whole and in its turn, so ulysses took cfg's ranks."
        )
        layout = _folded(layout, "cfg")
    if constraints.batch and layout.size(*(axes := ("data", "cfg")[: 1 + _shares_sides(host)])) > 1:
        notices.append(f"{constraints.batch}, so ulysses took the ranks of {' and '.join(axes)}.")
        layout = _folded(layout, *axes)
    if together and layout.cfg > 1:
        notices.append(
            "The attention plan lets the negative use the positive's results, so ulysses took cfg's ranks."
        )
        return _folded(layout, "cfg")
    branches = load.at_once * (load.batch // layout.data if _shares_sides(host) else 1)
    free = not (constraints.branches or together or (constraints.batch and _shares_sides(host)))
    if (
        unknown
        and free
        and load.convolutions > _MANY_CONVOLUTIONS
        and layout.cfg == 1 < min(branches, layout.ulysses)
    ):
        notices.append("No split reaches a UNet's convolutions, so cfg took two of ulysses' ranks.")
        return layout.with_degrees(cfg=2, ulysses=layout.ulysses // 2)
    return layout


def _shares(host: Host, layout: Layout, work: Work) -> tuple[list[Share | None], float]:
    """Each rank's part of the weights, and what it keeps for PipeFusion. Raises `InvalidLayout` if that has no room."""
    load, holders, size = (
        host.workload,
        layout.size("pipeline", "tensor"),
        layout.size(*MODEL_PARALLEL),
    )
    if load.spec is None or holders == 1:
        return [None] * layout.size(), 0
    samples, calls = (
        -(-work.batch // layout.data),
        -(-work.conditionings // layout.cfg) * load.windows,
    )
    reserve = (
        2
        * work.tokens
        * work.width
        * work.itemsize
        * samples
        * calls
        * work.depth
        / holders
        * (layout.bands > 1)
    )
    activations = work.activations * work.activation_share(layout) * samples
    rooms = [room - activations for room in cards.rooms(layout.devices, host.memory)]
    if reserve and reserve > min(rooms):
        raise InvalidLayout(
            f"bands keeps {reserve / 2**30:.1f} GB of keys and values on each rank, and "
            f"{layout.devices[rooms.index(min(rooms))]} has room for {max(min(rooms), 0) / 2**30:.1f} GB. "
            "Set bands to 1, or use ulysses in place of pipeline."
        )
    shares: list[Share | None] = []
    growth = (work.in_blocks + work.outside_blocks) / load.weights()
    for start in range(0, layout.size(), size):
        left = [(room - reserve) / growth for room in rooms[start : start + size]]
        shares += shared_out(
            load.model, load.weights(), load.spec, layout.along(start, *MODEL_PARALLEL), left
        )
    return shares, reserve
