"""Settles the layout of one sampling run, before anything loads."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from comfy import sampler_helpers
from comfy.model_patcher import ModelPatcher

from ....core.blocks.family import Family
from ....core.parallel.devices import MAX_RANKS
from ....core.parallel.layout import SEQUENCE, TEAM, Layout, ParallelConfig, Unfit, sides_together
from ....core.parallel.planner import Work, plan
from ....core.parallel.weight_shares import Share, check_holders, size_of
from ....core.workers.pool import NoCollectives
from ..models import patches
from ..models.cut_weights import shares_of, why_not_tensor
from ..models.sizes import hidden_state, repeated_blocks
from ..ranks import machine, pool
from . import conditionings

_PRODUCTS = 16  # times the width squared, at most, in a block. The rest of its weights see few tokens or none.


@dataclass(frozen=True)
class Placement:
    layout: Layout
    reason: str = ""
    """The planner's, if it chose."""
    dtype: torch.dtype | None = None
    """To compute in, where it is not the model's."""
    shares: Sequence[Share | None] = field(default_factory=list)
    """For each rank. None is the whole model."""
    reserve: float = 0
    """The bytes that a rank keeps for PipeFusion's keys and values."""
    warmup_steps: int = 0


def check(patcher: ModelPatcher, layout: Layout, family: Family | None, no_record: str = "") -> None:
    """Raises `Unfit`, naming a layout that works."""
    holders, inside = layout.size("pipeline", "tensor"), patches.in_blocks(patcher.model_options["transformer_options"])
    if holders == 1:
        return
    if family is None:
        advice = "Set cfg or data in its place, or every degree to 1 for the planner to choose."
        raise Unfit(f"{layout.title} needs to know the model's blocks. {no_record}. {advice}")
    depth = len(family.blocks(patcher.get_model_object("diffusion_model")))
    patched = f"the patch {inside[0].partition('.')[0]} may need all heads" if inside else ""
    check_holders(layout, depth, lambda: patched or why_not_tensor(patcher, family))


def place(
    config: ParallelConfig, guider: Any, shapes: Sequence[Any], family: Family | None, no_record: str, together: bool
) -> tuple[Placement, list[str]]:
    """With `together`, the negative needs what the positive left on its ranks."""
    try:
        return _place(config, guider, shapes, family, no_record, together)
    except NoCollectives:  # found while measuring the links, and now known to the pool
        return _place(config, guider, shapes, family, no_record, together)


def _place(
    config: ParallelConfig, guider: Any, shapes: Sequence[Any], family: Family | None, no_record: str, together: bool
) -> tuple[Placement, list[str]]:
    patcher, conds = guider.model_patcher, conditionings.live(guider)
    layout, notices = pool.fit(config)
    if len(layout.devices) < 2:
        return Placement(layout), notices
    check(patcher, layout, family, no_record)
    dtype, reason = machine.common_dtype(patcher, layout.devices), ""
    work = _work(patcher, family, shapes, conds, dtype or machine.compute_dtype(patcher), planning=layout.size() == 1)
    if together:
        work = replace(work, limits={**work.limits, "cfg": 1})
    if together and layout.cfg > 1:
        layout = sides_together(layout, notices)

    def measured() -> Any:
        return machine.measured(layout.devices, dtype or machine.compute_dtype(patcher), layout.speeds)

    if why := pool.POOL.why_no_collectives(layout.devices):
        cfg = min(len(layout.devices), work.limits["cfg"])
        data = min(len(layout.devices) // cfg, work.limits["data"])
        layout = Layout(layout.devices, layout.speeds).with_degrees(cfg=cfg, data=data)
        notices.append(f"Only conditionings and the batch can be shared, because {why}.")
    elif layout.size() == 1 and max(work.limits.values()) == 1:
        layout, reason = layout.with_degrees(), "The planner kept to one device, since nothing can be split."
    elif layout.size() == 1:
        chosen, reason = plan(work, measured())
        layout = replace(chosen, speeds=layout.speeds[: chosen.size()] or chosen.speeds)
    elif no_record and layout.size(*SEQUENCE) > 1:
        cfg = min(layout.size() // layout.data, work.conditionings)
        layout = layout.with_degrees(ring=1, ulysses=1, cfg=cfg)
        notices.append(f"{no_record}, so ranks share its conditionings and not its tokens.")
        notices += ["At a cfg of 1 there is only one."] * (cfg == 1)
    elif not layout.speeds and len(set(layout.devices)) > 1 and layout.size() > layout.cfg:
        layout = replace(layout, speeds=measured().speeds(layout.size()))
    if no_record and reason:
        notices.append(f"{no_record}, so only its conditionings and its batch can be shared.")
    if layout.size() == 1:
        return Placement(layout, reason), notices

    if dtype := machine.common_dtype(patcher, layout.devices):
        notices.append(f"The ranks compute in {str(dtype).removeprefix('torch.')}, which all their devices have.")
    shares, reserve = _shares(patcher, family, layout, work)
    return Placement(layout, reason, dtype, shares, reserve, config.warmup_steps), notices


def _shares(patcher: ModelPatcher, family: Family | None, layout: Layout, work: Work) -> tuple[list[Any], float]:
    if family is None or layout.size("pipeline", "tensor") == 1:
        return [None] * layout.size(), 0
    size, shares = layout.size(*TEAM), []
    samples = -(-work.batch // layout.data)
    state = work.tokens * work.width * work.itemsize * samples * -(-work.conditionings // layout.cfg)
    reserve = 2 * state * work.depth / layout.size("pipeline", "tensor") if layout.bands > 1 else 0
    rooms = [room - work.activations * samples for room in machine.rooms(layout.devices)]
    if reserve and reserve > min(rooms):
        device = layout.devices[rooms.index(min(rooms))]
        raise Unfit(
            f"bands keeps {reserve / 2**30:.1f} GB of keys and values on each rank, and {device} has room for "
            f"{max(min(rooms), 0) / 2**30:.1f} GB. Set bands to 1, or use ulysses in place of pipeline."
        )
    for start in range(0, layout.size(), size):
        left = [room - reserve for room in rooms[start : start + size]]
        shares += shares_of(patcher, family, layout.along(start, *TEAM), left)
    return shares, reserve


def _work(
    patcher: ModelPatcher,
    family: Family | None,
    shapes: Sequence[Any],
    conds: Sequence[Any],
    dtype: Any,
    planning: bool,
) -> Work:
    model, options = patcher.get_model_object("diffusion_model"), patcher.model_options["transformer_options"]
    blocks, batch, count = repeated_blocks(model, family), shapes[0][0], conditionings.at_once(conds)
    tokens, width = max(hidden_state(patcher.model, blocks, shapes, cond) for cond in conds or [{}])
    in_blocks, parts = sum(map(size_of, blocks)), [stage.parts for stage, _ in family.blocks(model)] if family else []
    attention = next((part for part in next(iter(parts), ()) if part.heads), None)
    heads = (
        getattr(blocks[0].get_submodule(attention.module), attention.heads[-1]) if attention else max(width // 64, 1)
    )
    inside, sliceable = patches.in_blocks(options), planning and family and not why_not_tensor(patcher, family)
    sharers = MAX_RANKS if family and not patches.need_all_tokens(options) else 1
    limits = {
        "cfg": 1 if inside else count,
        "data": 1 if patches.need_whole_batch(model, options) else batch,
        "pipeline": len(blocks) if family else 1,
        "ring": sharers,
        "ulysses": min(sharers, heads),
        "tensor": heads if sliceable and attention and not inside else 1,
    }
    weights = sum(weight.numel() for block in blocks for weight in block.parameters())
    return Work(
        tokens, width, heads, len(blocks), min(weights, _PRODUCTS * width**2 * len(blocks)),
        sum(map(len, parts)) / max(len(parts), 1), dtype.itemsize, in_blocks, patcher.model_size() - in_blocks,
        sampler_helpers.estimate_memory(patcher, (1, *shapes[0][1:]), {})[1], batch, count, limits,
    )  # fmt: skip
