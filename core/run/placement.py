"""Chooses every layout: that of a run, before anything loads, and those of text encoders and ControlNets."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..blocks.family import Family
from ..parallel import cards
from ..parallel.devices import MAX_RANKS
from ..parallel.layout import TEAM, Layout, ParallelConfig, Unfit
from ..parallel.planner import Work, least_work, plan, seconds
from ..parallel.weight_shares import Share, shared_out, size_of
from ..split.verdicts import LEAN, NO_RECORD, RECORD, USUAL
from ..workers.pool import NoCollectives
from .host import Host
from .proofs import Proofs
from .technique import Offer

RECORDS_OFF = "records is off"
_MANY_CONVOLUTIONS = 0.25


@dataclass(frozen=True)
class Placement:
    layout: Layout
    notices: Sequence[str] = ()
    reason: str = ""
    """The planner's, if it chose."""
    dtype: torch.dtype | None = None
    """To compute in, where it is not the model's."""
    shares: Sequence[Share | None] = ()
    """For each rank. None is the whole model."""
    activation_share: float = 1
    reserve: float = 0
    """The bytes that a rank keeps for PipeFusion's keys and values."""
    warmup_steps: int = 0
    records: bool = True
    least_work: float = 0
    """For the replicated split."""
    would_differ: Callable[[str], bool] = lambda split: False
    """Whether the planner would choose otherwise, if most blocks had this split."""
    gain: float = math.inf
    """What it expects, if it chose."""


def check(layout: Layout, model: nn.Module, family: Family | None, no_record: str, why: Callable[[], str]) -> None:
    """Raises `Unfit`, naming a layout that works. `why` says what stands against slicing the weights."""
    if layout.size("pipeline", "tensor") == 1:
        return
    if family is None:
        advice = "Set cfg or data in its place, or every degree to 1 for the planner to choose."
        raise Unfit(f"{layout.title} needs to know the model's blocks. {no_record}. {advice}")
    if layout.pipeline > (depth := len(family.blocks(model))):
        advice = f"Set pipeline to {depth} or less, and use ulysses for the other ranks."
        raise Unfit(f"pipeline is {layout.pipeline}, but the model has {depth} blocks. {advice}")
    if layout.tensor > 1 and (cause := _why_not_tensor(family, why)):
        stages = min(layout.size("pipeline", "tensor"), depth)
        advice = f"Set tensor to 1 and pipeline to {stages}, which also splits the weights."
        raise Unfit(f"tensor {layout.tensor} can't slice this model, because {cause}. {advice}")


def _why_not_tensor(family: Family, why: Callable[[], str]) -> str:
    return why() if all(stage.parts for stage in family.stages) else "its record names no parts to slice"


def for_encoder(given: Layout, depth: int, sliceable: bool) -> Layout:
    """Its tokens are few, so only its weights are worth splitting."""
    layout, count = Layout(given.devices, given.speeds), len(given.devices)
    return layout.with_degrees(tensor=count) if sliceable else layout.with_degrees(pipeline=min(count, depth))


def for_controlnet(devices: Sequence[str], speeds: Sequence[float] = (), beside: Layout | None = None) -> Layout:
    """Every rank has all of its weights. It follows the model `beside` it, unless that one's weights are split."""
    if beside and beside.size("pipeline", "tensor") == 1:
        return beside
    return Layout(tuple(devices), tuple(speeds), ulysses=len(devices))


def place(config: ParallelConfig, host: Host, offers: Sequence[Offer], proofs: Proofs) -> Placement:
    try:
        return _place(config, host, offers, proofs)
    except NoCollectives:  # found while measuring the links, and now known to the pool
        return _place(config, host, offers, proofs)


def _place(config: ParallelConfig, host: Host, offers: Sequence[Offer], proofs: Proofs) -> Placement:
    (layout, notices), load, reason = host.fit(config), host.workload, ""
    if len(layout.devices) < 2:
        return Placement(layout, notices)
    family, known, planning = load.family if config.records else None, proofs[None], layout.size() == 1
    if NO_RECORD in known and layout.size("pipeline", "tensor") > 1:
        layout = replace(_folded(layout, "pipeline", "tensor"), bands=1)
        notices.append("pipeline and tensor need a record, so ulysses took their ranks.")
    check(layout, load.model, family, load.no_record if config.records else RECORDS_OFF, host.why_not_tensor)
    dtype, together = _common_dtype(host, layout.devices), any(offer.sides_together for offer in offers)
    split = known.get(USUAL) or (RECORD if family or load.has_cp_plan else LEAN)
    slices = planning and not (config.same_rounding and host.rounds_each_slice())
    work, machine = _work(host, family, split, dtype, offers, slices), None

    if why := host.pool.why_no_collectives(layout.devices):
        cfg = min(len(layout.devices), work.limits["cfg"])
        data = min(len(layout.devices) // cfg, work.limits["data"])
        layout = Layout(layout.devices, layout.speeds).with_degrees(cfg=cfg, data=data)
        notices.append(f"Only conditionings and the batch can be shared, because {why}.")
    elif planning:
        machine = host.measured(layout.devices, dtype).with_speeds(layout.speeds)
        sample = host.sample(next((offer.backend for offer in offers if offer.backend), None))
        machine = replace(machine, rates=host.rates(layout.devices, dtype, sample))
        chosen, reason = plan(work, machine)
        layout = replace(chosen, speeds=layout.speeds[: chosen.size()] or chosen.speeds)
    else:
        layout = _adjusted(layout, host, together, not (family or load.has_cp_plan) and config.records, notices)
        if not layout.speeds and len(set(layout.devices)) > 1 and layout.size() > layout.cfg:
            machine = host.measured(layout.devices, dtype)
            layout = replace(layout, speeds=machine.speeds(layout.size()))
    if layout.size() == 1:
        return Placement(layout, notices, reason)
    if layout.bands > 1 and family and family.alternating:
        layout = replace(layout, bands=1)
        notices.append("The model rearranges its tokens between blocks, so it ran exactly, without bands.")
    if layout.bands > 1 and family and family.has_asides:
        layout = replace(layout, bands=1)
        notices.append("The model keeps keys beside its tokens' own, so it ran exactly, without bands.")
    if (dtype := _common_dtype(host, layout.devices)) != load.dtype:
        notices.append(f"The ranks compute in {str(dtype).removeprefix('torch.')}, which all their devices have.")

    def would_differ(found: str) -> bool:
        anew = (
            reason and machine and found != split and plan(_work(host, family, found, dtype, offers, slices), machine)
        )
        return bool(anew and anew[0].degrees != layout.degrees)

    alone = Layout(layout.devices[:1])
    gain = seconds(work, machine, alone) / seconds(work, machine, layout) if reason and machine else math.inf
    (shares, reserve), own_dtype = _shares(host, layout, work), None if dtype == load.dtype else dtype
    return Placement(
        layout, notices, reason, own_dtype, shares, work.activation_share(layout), reserve, config.warmup_steps,
        config.records, least_work(work, machine) if machine else 0, would_differ, gain,
    )  # fmt: skip


def _folded(layout: Layout, *axes: str) -> Layout:
    return layout.with_degrees(**dict.fromkeys(axes, 1), ulysses=layout.size(*axes, "ulysses"))


def _shares_sides(host: Host) -> bool:
    """Whether `cfg` cuts one call's batch."""
    return host.workload.batches_sides and not host.workload.guided


def _adjusted(layout: Layout, host: Host, together: bool, unknown: bool, notices: list[str]) -> Layout:
    """The user's degrees, where a patch or the model leaves some of them no use."""
    load, needs = host.workload, host.workload.needs
    if needs.sides and layout.cfg > 1:
        notices.append(f"{needs.sides} must see each call whole and in its turn, so ulysses took cfg's ranks.")
        layout = _folded(layout, "cfg")
    if needs.batch and layout.size(*(axes := ("data", "cfg")[: 1 + _shares_sides(host)])) > 1:
        notices.append(f"{needs.batch}, so ulysses took the ranks of {' and '.join(axes)}.")
        layout = _folded(layout, *axes)
    if together and layout.cfg > 1:
        notices.append("The attention plan lets the negative use the positive's results, so ulysses took cfg's ranks.")
        return _folded(layout, "cfg")
    sides = load.at_once * (load.batch // layout.data if _shares_sides(host) else 1)
    free = not (needs.sides or together or (needs.batch and _shares_sides(host)))
    if unknown and free and load.convolutions > _MANY_CONVOLUTIONS and layout.cfg == 1 < min(sides, layout.ulysses):
        notices.append("No split reaches a UNet's convolutions, so cfg took two of ulysses' ranks.")
        return layout.with_degrees(cfg=2, ulysses=layout.ulysses // 2)
    return layout


def _common_dtype(host: Host, devices: Sequence[str]) -> torch.dtype:
    """The model's own, unless that suits its own card and not all of these. Otherwise the user has asked for it."""
    load = host.workload
    if not host.has_dtype(load.device, load.dtype):
        return load.dtype
    choices = (dtype for dtype in (load.dtype, *host.dtypes) if all(host.has_dtype(one, dtype) for one in devices))
    return next(choices, torch.float32)


def _work(
    host: Host, family: Family | None, split: str, dtype: torch.dtype, offers: Sequence[Offer], slices: bool
) -> Work:
    load, together = host.workload, any(offer.sides_together for offer in offers)
    needs, depth, (heads, of_heads) = load.needs, len(load.blocks), load.attention
    parts = [stage.parts for stage, _ in family.blocks(load.model)] if family else []
    sliceable = slices and family and split == RECORD and not _why_not_tensor(family, host.why_not_tensor)
    limits = {
        "cfg": 1 if needs.sides or together else load.at_once,
        "data": 1 if needs.batch else load.batch,
        "pipeline": depth if family else 1,
        "ring": MAX_RANKS if split == RECORD else 1,
        "ulysses": 1 if not depth else MAX_RANKS if split == LEAN else heads,
        "tensor": heads if sliceable and any(part.heads for part in parts[0]) else 1,
    }
    in_blocks = sum(map(size_of, load.blocks))
    growth = dtype.itemsize / load.dtype.itemsize if host.casts_weights else 1
    return Work(
        max(load.tokens()), load.width, heads, depth, load.products, sum(map(len, parts)) / max(len(parts), 1),
        dtype.itemsize, growth * in_blocks, growth * (load.weights() - in_blocks), load.activations(), load.batch,
        load.at_once, limits, split, load.convolutions if split != RECORD else 0, of_heads,
        any(offer.compiles for offer in offers), host.offloads,
    )  # fmt: skip


def _shares(host: Host, layout: Layout, work: Work) -> tuple[list[Share | None], float]:
    """Each rank's part of the weights, and what it keeps for PipeFusion. Raises `Unfit` if that has no room."""
    load, holders, size = host.workload, layout.size("pipeline", "tensor"), layout.size(*TEAM)
    if load.family is None or holders == 1:
        return [None] * layout.size(), 0
    samples, calls = -(-work.batch // layout.data), -(-work.conditionings // layout.cfg) * load.windows
    reserve = 2 * work.tokens * work.width * work.itemsize * samples * calls * work.depth / holders * (layout.bands > 1)
    activations = work.activations * work.activation_share(layout) * samples
    rooms = [room - activations for room in cards.rooms(layout.devices, host.memory)]
    if reserve and reserve > min(rooms):
        raise Unfit(
            f"bands keeps {reserve / 2**30:.1f} GB of keys and values on each rank, and "
            f"{layout.devices[rooms.index(min(rooms))]} has room for {max(min(rooms), 0) / 2**30:.1f} GB. "
            "Set bands to 1, or use ulysses in place of pipeline."
        )
    shares: list[Share | None] = []
    growth = (work.in_blocks + work.outside_blocks) / load.weights()
    for start in range(0, layout.size(), size):
        left = [(room - reserve) / growth for room in rooms[start : start + size]]
        shares += shared_out(load.model, load.weights(), load.family, layout.along(start, *TEAM), left)
    return shares, reserve
