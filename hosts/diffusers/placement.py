"""Settles the layout of one run of a denoiser, at its first call."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from torch import nn

from ...core.blocks.compiled import blocks_of
from ...core.blocks.family import Family
from ...core.parallel import survey
from ...core.parallel.cards import memory, rooms
from ...core.parallel.devices import MAX_RANKS
from ...core.parallel.layout import SEQUENCE, TEAM, Layout, Unfit, sides_together
from ...core.parallel.planner import Work, plan
from ...core.parallel.weight_shares import Share, check_holders, shared_out, size_of
from .batch import samples_in
from .calls import Recipe
from .ranks import Ranks
from .records import first_tensor
from .send_model import why_not_tensor

_STATES = 24  # hidden states that a block has at once, generously
_measured = cache(survey.machine)


@dataclass(frozen=True)
class Placement:
    layout: Layout
    reason: str = ""
    shares: Sequence[Share | None] = ()


def check(model: nn.Module, layout: Layout, family: Family | None, no_record: str) -> None:
    if layout.size("pipeline", "tensor") == 1:
        return
    if family is None:
        raise Unfit(f"{layout.title} needs to know the model's blocks. {no_record}. Pass a record as plan.")
    check_holders(layout, len(family.blocks(model)), lambda: _why_not_tensor(model, family))


def _why_not_tensor(model: nn.Module, family: Family) -> str:
    if not all(stage.parts for stage in family.stages):
        return "its record names no parts to slice"
    return why_not_tensor(blocks_of(model, family))


def width_of(model: nn.Module, family: Family | None) -> int:
    """What most of the blocks' layers take in."""
    layers = (module for block in blocks_of(model, family) for module in block.modules())
    widths = Counter[Any](
        layer.in_features for layer in layers if type(layer) is nn.Linear or hasattr(layer, "base_layer")
    )
    return int(max(widths, key=widths.__getitem__, default=1))


def place(
    ranks: Ranks, model: nn.Module, recipe: Recipe, no_record: str, kwargs: Mapping[str, Any],
    grid: Sequence[int] | None, sides: int, together: bool,
) -> tuple[Placement, list[str]]:  # fmt: skip
    """`sides` are the calls of a step. With `together`, the negative needs what the positive left on its ranks."""
    (layout, notices), family, reason = ranks.fit(), recipe.family, ""
    if len(layout.devices) < 2:
        return Placement(layout), notices
    check(model, layout, family, no_record)
    work = _work(model, recipe, kwargs, grid, 1 if together else sides)
    if layout.size() == 1 and max(work.limits.values()) == 1:
        layout, reason = layout.with_degrees(), "The planner kept to one device, since nothing can be split."
    elif layout.size() == 1:
        dtype = first_tensor(kwargs).dtype
        chosen, reason = plan(work, _measured(ranks.pool, ranks.poll, layout.devices, dtype, memory))
        layout = replace(chosen, speeds=layout.speeds[: chosen.size()] or chosen.speeds)
    elif not (family or recipe.declared) and layout.size(*SEQUENCE) > 1:
        layout = layout.with_degrees(ring=1, ulysses=1, cfg=layout.size("cfg", *SEQUENCE))
        notices.append(f"{no_record}, so ranks share its conditionings and batch, and not its tokens. Pass a plan.")
    elif together and layout.cfg > 1:
        layout = sides_together(layout, notices)
    if layout.bands > 1 and recipe.whole:
        layout = replace(layout, bands=1)
        notices.append("The model rearranges its tokens between blocks, so it ran exactly, without bands.")
    shares: list[Share | None] = []
    if family and layout.size("pipeline", "tensor") > 1:
        size, left = layout.size(*TEAM), [room - work.activations * work.batch for room in rooms(layout.devices)]
        for start in range(0, layout.size(), size):
            shares += shared_out(model, size_of(model), family, layout.along(start, *TEAM), left[start : start + size])
    return Placement(layout, reason, shares), notices


def _work(model: nn.Module, recipe: Recipe, kwargs: Mapping[str, Any], grid: Sequence[int] | None, sides: int) -> Work:
    family, latent, batch = recipe.family, first_tensor(kwargs), samples_in(kwargs)
    blocks = [block for _, block in family.blocks(model)] if family else blocks_of(model, None)
    width, text = width_of(model, family), first_tensor(kwargs.get("encoder_hidden_states"))
    tokens = (math.prod(grid) if grid else latent.numel() / batch / 64) + (0 if text is None else text.shape[-2])
    heads = next((int(one.heads) for one in model.modules() if isinstance(getattr(one, "heads", None), int)), 1)  # type: ignore[arg-type]
    sharers, in_blocks = MAX_RANKS if family or recipe.declared else 1, sum(map(size_of, blocks))
    limits = {"cfg": sides, "data": batch, "pipeline": len(blocks) if family else 1, "ring": sharers}
    limits |= {"ulysses": min(sharers, heads), "tensor": heads if family and not _why_not_tensor(model, family) else 1}
    size, products = latent.element_size(), min(in_blocks / latent.element_size(), 16 * width**2 * len(blocks))
    return Work(
        tokens, width, heads, len(blocks), products, 3, size, in_blocks, size_of(model) - in_blocks,
        _STATES * tokens * width * size, batch, sides, limits,
    )  # fmt: skip
