"""Works out how much of a model each rank holds, and which blocks each pipeline stage gets."""

from collections.abc import Sequence
from itertools import accumulate

from torch import nn

from ..models.spec import ModelSpec

_SHARE_DIGITS = 6
_MIN_SHARE = 1e-6


def balance_shares(
    total: float, speeds: Sequence[float], free_memory: Sequence[float]
) -> tuple[float, ...]:
    """Return each rank's fraction of `total` bytes. It follows speed, as far as memory allows."""
    if total >= sum(free_memory):
        return tuple(memory / sum(free_memory) for memory in free_memory)
    ranks = range(len(free_memory))
    sizes = [0.0] * len(ranks)
    remaining_bytes = total
    remaining_speed = sum(speeds)
    # What the ranks with the least memory for their speed can't take goes to the others.
    for rank in sorted(ranks, key=lambda rank: free_memory[rank] / speeds[rank]):
        sizes[rank] = min(free_memory[rank], remaining_bytes * speeds[rank] / remaining_speed)
        remaining_bytes -= sizes[rank]
        remaining_speed -= speeds[rank]
    return tuple(max(round(size / total, _SHARE_DIGITS), _MIN_SHARE) for size in sizes)


def assign_blocks(costs: Sequence[float], weights: Sequence[float]) -> list[int]:
    """Return the pipeline stage of each block.

    Each stage gets a run of at least one block, whose cost follows the stage's weight.
    """
    cost_before = list(accumulate(costs, initial=0))
    owners: list[int] = []
    for stage, weight_so_far in enumerate(accumulate(weights)):
        later_stages = len(weights) - 1 - stage
        possible_ends = range(len(owners) + 1, len(costs) - later_stages + 1)
        target = cost_before[-1] * weight_so_far / sum(weights)
        misses = {end: abs(cost_before[end] - target) for end in possible_ends}
        best_end = min(misses, key=misses.__getitem__)
        owners += [stage] * (best_end - len(owners))
    return owners


def block_positions(spec: ModelSpec, model: nn.Module) -> dict[str, int]:
    """Map the path of each main block to its index.

    A side block is mapped to the index of the main block that it follows.
    """
    path_of: dict[nn.Module, str] = {}
    side_lists = []
    for stage in spec.stages:
        children = model.get_submodule(stage.blocks).named_children()
        paths = {block: f"{stage.blocks}.{name}" for name, block in children}
        path_of.update(paths)
        if stage.role == "side":
            side_lists.append(list(paths.values()))

    main_paths = [path_of[block] for _, block in spec.blocks(model)]
    positions = {path: index for index, path in enumerate(main_paths)}
    for side_paths in side_lists:
        for index, path in enumerate(side_paths):
            positions[path] = index * len(main_paths) // len(side_paths)
    return positions
