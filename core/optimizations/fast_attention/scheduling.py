"""Turns a plan into a schedule for each model call, within the memory limit.

Nothing here holds a tensor. One process decides for all ranks, from the sizes of whole sequences,
so the layout has no say in the result.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ...attention.window import window_box_sides
from ...base.model_call import NEGATIVE, POSITIVE, ModelCall
from ...base.notices import Notice
from .plan import BOTH, FULL, REUSE, SHARE, WINDOW, Rows, without_sharing

_PICTURE_TOO_SMALL = Notice(
    "too_few_tokens_for_window", "The picture has too few tokens for a window to save work."
)


class BlockTask(NamedTuple):
    """What one block's attention does in one step."""

    choice: str
    oldest_usable_step: int
    """What the choice needs must have been stored in this step or later. What is there can be
    older if a cache skipped the block in that step."""
    keeps_output: bool
    keeps_residual: bool
    max_window_cost: float = 1
    """The block's windows make up for their residuals only if they cost less than this share of
    full attention."""

    def without_window(self) -> "BlockTask":
        choice = {WINDOW: FULL, BOTH: SHARE}.get(self.choice, self.choice)
        return self._replace(choice=choice, keeps_residual=False)


@dataclass(frozen=True)
class CallSchedule:
    """What the blocks' attention does in one model call."""

    call: ModelCall
    positive_key: int | None
    """For a negative branch, the key of the positive's call, whose outputs it may take."""
    window: float
    in_ram: bool
    tasks: Mapping[int, BlockTask]
    """The keys are blocks' indices. The other blocks attend in full."""


class _Allocation(NamedTuple):
    """The blocks that have got memory, for calls that continue each other."""

    blocks: list[int]
    nbytes: int


def _tasks_by_step(choices: str, is_guided: bool) -> list[BlockTask]:
    """Return one block's tasks, given its choice in each step."""
    positive_choices = without_sharing(choices)
    tasks = []
    last_computed_step = 0
    last_full_step = 0
    num_residuals = 0
    for step, choice in enumerate(choices):
        if choice != REUSE:
            last_computed_step = step
        is_full = positive_choices[step] == FULL
        if is_full:
            last_full_step = step

        is_reused = REUSE in choices[step : step + 2]
        is_shared = is_guided and choice in (SHARE, BOTH)
        until_next_full, _, _ = positive_choices[step + 1 :].partition(FULL)
        keeps_residual = WINDOW in until_next_full
        if is_full and keeps_residual:
            num_residuals += 1
        tasks.append(
            BlockTask(
                choice,
                oldest_usable_step=last_computed_step if choice == REUSE else last_full_step,
                keeps_output=is_reused or is_shared,
                keeps_residual=keeps_residual,
            )
        )

    if not num_residuals:
        return tasks
    # Each residual costs one window more, on top of its step's full attention.
    num_windows = positive_choices.count(WINDOW)
    max_window_cost = num_windows / (num_windows + num_residuals)
    return [task._replace(max_window_cost=max_window_cost) for task in tasks]


def _num_stored_tensors(choices: str) -> int:
    """Return how many tensors a block with these choices stores: a residual, an output, or both."""
    count = 0
    if set(choices) & {WINDOW, BOTH}:
        count += 1
    if set(choices) & {REUSE, SHARE, BOTH}:
        count += 1
    return count


class AttentionScheduler:
    """Issues each model call's schedule, and shares the memory among the calls and the blocks."""

    def __init__(
        self,
        rows: Rows,
        window: float,
        max_bytes: float,
        num_conditionings: int,
        is_guided: bool,
    ) -> None:
        """`max_bytes` is for all conditionings together.

        `is_guided` says that they are one positive and one negative.
        """
        self._window = window
        self._max_bytes = max_bytes
        self._num_conditionings = num_conditionings

        self._choices: dict[int, str] = {}
        """For each block that does not always attend in full, its choice in each step."""
        self._tasks: dict[int, list[BlockTask]] = {}
        self._num_tensors: dict[int, int] = {}
        for block, column in enumerate(zip(*rows, strict=True)):
            choices = "".join(column)
            if not is_guided:
                choices = without_sharing(choices)
            if set(choices) != {FULL}:
                self._choices[block] = choices
                self._tasks[block] = _tasks_by_step(choices, is_guided)
                self._num_tensors[block] = _num_stored_tensors(choices)

        self._positive_keys: dict[tuple[int, int], int] = {}
        """The key of the first positive call, by evaluation and place."""
        self._allocations: dict[int, _Allocation] = {}
        self.notices: dict[Notice, None] = {}
        """The keys are an ordered set."""

    @property
    def spares_any_attention(self) -> bool:
        return bool(self._choices)

    def expected_bytes(self, tensor_bytes: int, calls_per_conditioning: int) -> int:
        """Return the bytes that all conditionings will store.

        `tensor_bytes` is the size of the picture's part of one attention's output.
        """
        bytes_for_all = max(tensor_bytes * self._num_conditionings, 1)
        wanted_tensors = calls_per_conditioning * sum(self._num_tensors.values())
        return bytes_for_all * min(int(self._max_bytes // bytes_for_all), wanted_tensors)

    def issue(self, call: ModelCall, tensor_bytes: int, in_ram: bool) -> CallSchedule:
        """Return the schedule for a call, each of whose stored tensors has `tensor_bytes`."""
        self._allocations = {
            key: allocation for key, allocation in self._allocations.items() if key in call.live
        }
        if call.key not in self._allocations:
            self._allocations[call.key] = self._allocate(call, tensor_bytes)

        positive_key = None
        if call.branches == POSITIVE:
            self._positive_keys.setdefault((call.evaluation, call.place), call.key)
        elif call.branches == NEGATIVE:
            positive_key = self._positive_keys.get((call.evaluation, call.place))

        blocks = self._allocations[call.key].blocks
        tasks = {block: self._tasks[block][call.step] for block in blocks}
        return CallSchedule(call, positive_key, self._window, in_ram or call.spills, tasks)

    def _allocate(self, call: ModelCall, tensor_bytes: int) -> _Allocation:
        """Give memory to as many blocks as fit, first to those that save most for their bytes."""
        if self._only_has_useless_windows(call.grid):
            self.notices[_PICTURE_TOO_SMALL] = None
            return _Allocation([], 0)

        allocated = sum(allocation.nbytes for allocation in self._allocations.values())
        fair_share = self._max_bytes * len(call.branches) / self._num_conditionings
        limit = min(self._max_bytes - allocated, fair_share)
        blocks = []
        nbytes = 0
        for block in sorted(self._choices, key=self._spared_steps_per_tensor, reverse=True):
            block_bytes = tensor_bytes * self._num_tensors[block]
            if nbytes + block_bytes <= limit:
                nbytes += block_bytes
                blocks.append(block)

        if len(blocks) < len(self._choices):
            bytes_for_all = tensor_bytes * self._num_conditionings / len(call.branches)
            needed_gb = bytes_for_all * sum(self._num_tensors.values()) / 2**30
            text = (
                "memory_gb had room for only some blocks, and the rest attended in full. "
                f"All need {needed_gb:.3g} GB."
            )
            self.notices[Notice("fast_attention_memory_limit", text)] = None
        return _Allocation(blocks, nbytes)

    def _only_has_useless_windows(self, grid: tuple[int, ...]) -> bool:
        """Return whether blocks use only windows, and those hold over half of the picture."""
        window_tokens = math.prod(window_box_sides(grid, self._window))
        if 2 * window_tokens <= math.prod(grid):
            return False
        return all(set(choices) <= {FULL, WINDOW} for choices in self._choices.values())

    def _spared_steps_per_tensor(self, block: int) -> float:
        choices = self._choices[block]
        return (len(choices) - choices.count(FULL)) / self._num_tensors[block]
