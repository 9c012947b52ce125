"""Chooses every layout: that of a run, before anything loads, and those of text encoders and ControlNets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from ..blocks.family import Family
from ..parallel import cards
from ..parallel.devices import MAX_RANKS
from ..parallel.layout import SEQUENCE, TEAM, Layout, ParallelConfig, Unfit
from ..parallel.planner import Work, plan
from ..parallel.weight_shares import Share, shared_out, size_of
from ..workers.pool import NoCollectives
from .host import Host
from .technique import Offer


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


def place(config: ParallelConfig, host: Host, offers: Sequence[Offer]) -> Placement:
    try:
        return _place(config, host, offers)
    except NoCollectives:  # found while measuring the links, and now known to the pool
        return _place(config, host, offers)


def _place(config: ParallelConfig, host: Host, offers: Sequence[Offer]) -> Placement:
    (layout, notices), load, reason = host.fit(config), host.workload, ""
    if len(layout.devices) < 2:
        return Placement(layout, notices)
    check(layout, load.model, load.family, load.no_record, host.why_not_tensor)
    dtype, together = _common_dtype(host, layout.devices), any(offer.sides_together for offer in offers)
    work, unknown = _work(host, dtype, together, layout.size() == 1), not (load.family or load.has_cp_plan)
    if together and layout.cfg > 1:
        layout = layout.with_degrees(cfg=1, ulysses=layout.ulysses * layout.cfg)
        notices.append("The attention plan lets the negative use the positive's results, so ulysses took cfg's ranks.")

    if why := host.pool.why_no_collectives(layout.devices):
        cfg = min(len(layout.devices), work.limits["cfg"])
        data = min(len(layout.devices) // cfg, work.limits["data"])
        layout = Layout(layout.devices, layout.speeds).with_degrees(cfg=cfg, data=data)
        notices.append(f"Only conditionings and the batch can be shared, because {why}.")
    elif layout.size() == 1 and max(work.limits.values()) == 1:
        layout, reason = layout.with_degrees(), "The planner kept to one device, since nothing can be split."
    elif layout.size() == 1:
        chosen, reason = plan(work, host.measured(layout.devices, dtype).with_speeds(layout.speeds))
        layout = replace(chosen, speeds=layout.speeds[: chosen.size()] or chosen.speeds)
    elif unknown and layout.size(*SEQUENCE) > 1:
        in_batch = max(load.batch // layout.data, 1) if load.batches_sides else 1
        cfg = min(layout.size() // layout.data, load.at_once * in_batch)
        layout = layout.with_degrees(ring=1, ulysses=1, cfg=cfg)
        notices.append(f"{load.no_record}, so ranks share its conditionings and not its tokens.")
        notices += ["At a cfg of 1 there is only one."] * (cfg == 1)
    elif not layout.speeds and len(set(layout.devices)) > 1 and layout.size() > layout.cfg:
        layout = replace(layout, speeds=host.measured(layout.devices, dtype).speeds(layout.size()))
    if unknown and reason:
        notices.append(f"{load.no_record}, so only its conditionings and its batch can be shared.")
    if layout.size() == 1:
        return Placement(layout, notices, reason)
    if layout.bands > 1 and load.family and load.family.alternating:
        layout = replace(layout, bands=1)
        notices.append("The model rearranges its tokens between blocks, so it ran exactly, without bands.")

    if (dtype := _common_dtype(host, layout.devices)) != load.dtype:
        notices.append(f"The ranks compute in {str(dtype).removeprefix('torch.')}, which all their devices have.")
    shares, reserve = _shares(host, layout, work)
    own_dtype = None if dtype == load.dtype else dtype
    return Placement(layout, notices, reason, own_dtype, shares, work.activation_share(layout), reserve)


def _common_dtype(host: Host, devices: Sequence[str]) -> torch.dtype:
    """The model's own, unless that suits its own card and not all of these. Otherwise the user has asked for it."""
    load = host.workload
    if not host.has_dtype(load.device, load.dtype):
        return load.dtype
    choices = (dtype for dtype in (load.dtype, *host.dtypes) if all(host.has_dtype(one, dtype) for one in devices))
    return next(choices, torch.float32)


def _work(host: Host, dtype: torch.dtype, together: bool, planning: bool) -> Work:
    load = host.workload
    family, needs, depth, (heads, _) = load.family, load.needs, len(load.blocks), load.attention
    parts = [stage.parts for stage, _ in family.blocks(load.model)] if family else []
    sliceable = planning and family and not _why_not_tensor(family, host.why_not_tensor)
    sharers = MAX_RANKS if (family or load.has_cp_plan) and not needs.tokens else 1
    limits = {
        "cfg": 1 if needs.heads or together else load.at_once,
        "data": 1 if needs.batch else load.batch,
        "pipeline": depth if family else 1,
        "ring": sharers,
        "ulysses": min(sharers, heads),
        "tensor": heads if sliceable and any(part.heads for part in parts[0]) else 1,
    }
    in_blocks = sum(map(size_of, load.blocks))
    growth = dtype.itemsize / load.dtype.itemsize if host.casts_weights else 1
    return Work(
        max(load.tokens()), load.width, heads, depth, load.products, sum(map(len, parts)) / max(len(parts), 1),
        dtype.itemsize, growth * in_blocks, growth * (load.weights() - in_blocks), load.activations(), load.batch,
        load.at_once, limits,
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
