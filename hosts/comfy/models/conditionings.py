"""A sampler's conditionings: how many run in a step, and evaluating each by itself."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from comfy.samplers import get_area_and_mult
from torch import Tensor


def has_negative(guider: Any, sampler: str) -> bool:
    """Return whether the negative will run. At a cfg of 1 it does only if a hook or the sampler reads it.

    A CFG++ sampler says so only once it has started, so it is known by its name. A miss costs speed, and no more.
    """
    is_cfg_pp = "cfg_pp" in sampler or sampler.endswith("_pp")
    is_read = is_cfg_pp or bool(guider.model_options.get("disable_cfg1_optimization"))
    return getattr(guider, "cfg", None) != 1 or is_read


def live(guider: Any, sampler: str) -> list[Any]:
    """Return the conditionings that will run."""
    groups = dict(guider.conds)
    if set(groups) == {"positive", "negative"} and not has_negative(guider, sampler):
        del groups["negative"]
    return [cond for group in groups.values() for cond in group or ()]


def controls(cond: Any) -> Iterator[Any]:
    """Its chain of ControlNets."""
    control = cond.get("control")
    while control is not None:
        yield control
        control = getattr(control, "previous_controlnet", None)


def at_once(conds: Sequence[Any]) -> int:
    """In most steps, since some have a start and an end."""
    spans = [(cond.get("start_percent", 0), cond.get("end_percent", 1)) for cond in conds]
    return max(
        1,
        statistics.median_low(sum(a <= (at + 0.5) / 20 <= b for a, b in spans) for at in range(20)),
    )


def apart(
    ours: Any, may: Callable[[Any], bool], run: Callable[[Sequence[Any]], list[Any]], executor: Any, model: Any,
    conds: Any, *rest: Any,
) -> Any:  # fmt: skip
    """The CALC_COND_BATCH wrapper: evaluates each conditioning by itself.

    ComfyUI batches them or not by free memory and prompt length, which must decide neither what the cache skips nor
    whether ranks work. `may` tells from the options that no patch would notice.
    """
    x, sigma, options = rest
    pieces = [
        (side, piece)
        for side, group in enumerate(conds)
        if group
        for piece in _pieces(group, x, sigma)
    ]
    if model is not ours or len(pieces) < 2 or not may(options):
        return executor(model, conds, *rest)
    alone = [
        [group if other == side else None for other in range(len(conds))]
        for side, (group, _) in pieces
    ]
    results = run([partial(executor, model, one, *rest) for one in alone])
    branches: list[list[Any]] = [[] for _ in conds]
    for (side, (_, weight)), result in zip(pieces, results, strict=True):
        branches[side].append((result[side], weight))
    return [_blended(found) if found else torch.zeros_like(x) for found in branches]


def _pieces(group: list[Any], x: Tensor, sigma: Tensor) -> list[tuple[list[Any], Tensor | None]]:
    """The regions of one side that are in effect, with their weights. A default region depends on the others."""
    if len(group) == 1 or any("default" in cond for cond in group):
        return [(group, None)]
    found: list[tuple[list[Any], Tensor | None]] = []
    for cond in group:
        if region := get_area_and_mult(cond, x, sigma):
            view = weight = torch.zeros_like(x)
            axes = len(region.area or ()) // 2
            for axis in range(axes):
                view = view.narrow(2 + axis, region.area[axes + axis], region.area[axis])
            view += region.mult
            found.append(([cond], weight))
    return found


def _blended(results: list[Any]) -> Any:
    if len(results) == 1:
        return results[0][0]
    total: Any = sum(weight for _, weight in results)
    return sum(result * weight for result, weight in results) / torch.where(total == 0, 1, total)
