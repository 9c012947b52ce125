"""Counts a sampler's conditionings, and evaluates each by itself."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from comfy.controlnet import ControlBase
from comfy.model_base import BaseModel
from comfy.samplers import CFGGuider, get_area_and_mult
from torch import Tensor

Conditioning = dict[str, Any]
"""One entry of a guider's positive or negative list: a prompt, with its area, span and so on."""
_WeightedPrediction = tuple[Tensor, Any]
"""A region's prediction and its weight."""

_SCHEDULE_POINTS = 20
"""At so many points of the schedule the conditionings are counted."""


def has_negative(guider: CFGGuider, sampler: str) -> bool:
    """Return whether the negative will run. At a cfg of 1, it does only if something reads it.

    A CFG++ sampler says so only once it has started, so it is known by its name. A miss costs
    speed, and no more.
    """
    is_cfg_pp = "cfg_pp" in sampler or sampler.endswith("_pp")
    is_read = is_cfg_pp or bool(guider.model_options.get("disable_cfg1_optimization"))
    return getattr(guider, "cfg", None) != 1 or is_read


def active_conditionings(guider: CFGGuider, sampler: str) -> list[Conditioning]:
    """Return the conditionings that will run."""
    branches = dict(guider.conds)
    if set(branches) == {"positive", "negative"} and not has_negative(guider, sampler):
        del branches["negative"]
    return [cond for branch in branches.values() for cond in branch or ()]


def controlnets_of(cond: Mapping[str, Any]) -> Iterator[ControlBase]:
    """Yield a conditioning's chain of ControlNets, from the last that was applied."""
    control = cond.get("control")
    while control is not None:
        yield control
        control = getattr(control, "previous_controlnet", None)


def count_per_step(conds: Sequence[Conditioning]) -> int:
    """Return how many conditionings run in a typical step. Some have a start and an end."""
    counts = []
    for point in range(_SCHEDULE_POINTS):
        progress = (point + 0.5) / _SCHEDULE_POINTS
        counts.append(sum(_runs_at(cond, progress) for cond in conds))
    return max(1, statistics.median_low(counts))


def _runs_at(cond: Conditioning, progress: float) -> bool:
    return bool(cond.get("start_percent", 0) <= progress <= cond.get("end_percent", 1))


class _Region(NamedTuple):
    """The conditionings of one model call."""

    branch: int
    """The index of their CFG branch."""
    conds: list[Conditioning]
    weight: Tensor | None
    """The region's share of each latent element, or None if it is the whole branch."""


def evaluate_separately(
    own_model: BaseModel,
    may_separate: Callable[[Any], bool],
    run_all: Callable[[Sequence[Any]], list[Any]],
    executor: Callable[..., Any],
    model: BaseModel,
    conds: Sequence[list[Conditioning] | None],
    x: Tensor,
    sigma: Tensor,
    model_options: Mapping[str, Any],
) -> Any:
    """Evaluate each conditioning in a call of its own, and return each CFG branch's prediction.

    From `executor` on, the parameters are those of a CALC_COND_BATCH wrapper. ComfyUI batches
    conditionings or not by free memory and prompt length, which must decide neither what a cache
    skips nor whether ranks work. `may_separate` tells from the options that no patch would notice.
    `run_all` takes the calls and returns their results.
    """
    regions = []
    for branch, branch_conds in enumerate(conds):
        if branch_conds:
            regions += _regions_in_effect(branch, branch_conds, x, sigma)
    if model is not own_model or len(regions) < 2 or not may_separate(model_options):
        return executor(model, conds, x, sigma, model_options)

    calls = []
    for region in regions:
        only_region: list[list[Conditioning] | None] = [None] * len(conds)
        only_region[region.branch] = region.conds
        calls.append(partial(executor, model, only_region, x, sigma, model_options))

    by_branch: list[list[_WeightedPrediction]] = [[] for _ in conds]
    for region, result in zip(regions, run_all(calls), strict=True):
        by_branch[region.branch].append((result[region.branch], region.weight))
    return [_blend(parts) if parts else torch.zeros_like(x) for parts in by_branch]


def _regions_in_effect(
    branch: int, conds: list[Conditioning], x: Tensor, sigma: Tensor
) -> list[_Region]:
    """Return the regions of one CFG branch that are in effect at this sigma."""
    has_default_region = any("default" in cond for cond in conds)  # it depends on the others
    if len(conds) == 1 or has_default_region:
        return [_Region(branch, conds, None)]

    regions = []
    for cond in conds:
        placed = get_area_and_mult(cond, x, sigma)
        if not placed:
            continue
        weight = torch.zeros_like(x)
        # An area lists a size for each axis after batch and channels, and then an offset for each.
        axes = len(placed.area or ()) // 2
        inside = weight
        for axis in range(axes):
            inside = inside.narrow(2 + axis, placed.area[axes + axis], placed.area[axis])
        inside += placed.mult
        regions.append(_Region(branch, [cond], weight))
    return regions


def _blend(parts: list[_WeightedPrediction]) -> Any:
    """Return the weighted mean of the regions' predictions, and zero where no region lies."""
    if len(parts) == 1:
        prediction, _ = parts[0]
        return prediction
    total_weight: Any = sum(weight for _, weight in parts)
    weighted_sum = sum(prediction * weight for prediction, weight in parts)
    return weighted_sum / torch.where(total_weight == 0, 1, total_weight)
