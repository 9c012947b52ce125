"""Turns a plan into an order for each model call, within the memory cap. It holds no tensors.

One process decides for all ranks, from whole sizes, so the layout has no say in the result.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...attention.window import box_of
from ...base.model_call import NEGATIVE, POSITIVE, ModelCall
from .plan import BOTH, FULL, REUSE, SHARE, WINDOW, AttentionPlan, Rows

STORES, METHODS = ("auto", "device", "ram"), ("windows", "adaptive")


@dataclass(frozen=True)
class FastSettings:
    plan: AttentionPlan | None = None
    memory_gb: float = 8.0
    store: str = "auto"
    watcher: Any = None
    """A `CachedAttention` that serves in place of the usual one, in this process."""

    def __post_init__(self) -> None:
        if not 0 <= self.memory_gb < math.inf:
            raise ValueError(f"memory_gb is {self.memory_gb}. Set it to a number from 0 up.")
        if self.store not in STORES:
            raise ValueError(f"store is {self.store!r}. Choose {' or '.join(STORES)}.")

    def in_ram(self, size: float, memory: float) -> bool:
        """For so many bytes, on a device with so much memory."""
        return self.store == "ram" or (self.store == "auto" and size > memory / 5)


class Task(NamedTuple):
    """Of one block in one step."""

    choice: str
    since: int
    """What the choice needs must be from this step or later. It is older if a cache skipped the block then."""
    keeps_output: bool
    keeps_residual: bool
    pays_under: float = 1
    """The share of the full work under which the block's windows make up for their residuals."""

    def without_window(self) -> "Task":
        return self._replace(
            choice={WINDOW: FULL, BOTH: SHARE}.get(self.choice, self.choice), keeps_residual=False
        )


@dataclass(frozen=True)
class Order:
    """One model call."""

    call: ModelCall
    leader: int | None
    """For a negative, the key of the positive that it may share with."""
    window: float
    in_ram: bool
    tasks: Mapping[int, Task]
    """By block. The others attend in full."""


def _tasks(choices: Sequence[str], lends: bool) -> list[Task]:
    """Of one block. With `lends`, a negative follows."""
    found, computed, refreshed = [], 0, 0
    plain = "".join(choices).replace(SHARE, FULL).replace(BOTH, WINDOW)
    for step, (choice, own) in enumerate(zip(choices, plain, strict=True)):
        computed, refreshed = computed if own == REUSE else step, step if own == FULL else refreshed
        output = REUSE in plain[step : step + 2] or (lends and choice in (SHARE, BOTH))
        residual = WINDOW in plain[step + 1 :].partition(FULL)[0]
        found.append(Task(choice, computed if own == REUSE else refreshed, output, residual))
    windows, refreshes = (
        plain.count(WINDOW),
        sum(own == FULL and one.keeps_residual for own, one in zip(plain, found, strict=True)),
    )
    return (
        [one._replace(pays_under=windows / (windows + refreshes)) for one in found]
        if refreshes
        else found
    )


class Orders:
    def __init__(self, rows: Rows, window: float, room: float, company: int, guided: bool) -> None:
        """`room` is in bytes, for `company` conditionings. `guided` says that they are a positive and a negative."""
        self._window, self._room, self._company = window, room, company
        blocks = {block: "".join(choices) for block, choices in enumerate(zip(*rows, strict=True))}
        if not guided:
            blocks = {
                block: own.replace(SHARE, FULL).replace(BOTH, WINDOW)
                for block, own in blocks.items()
            }
        self._blocks = {block: own for block, own in blocks.items() if set(own) != {FULL}}
        self._tasks = {block: _tasks(own, guided) for block, own in self._blocks.items()}
        self._leaders: dict[tuple[int, int], int] = {}
        self._admitted: dict[int, tuple[list[int], int]] = {}
        self.notices: dict[str, None] = {}

    def __bool__(self) -> bool:
        """Whether any attention is not full."""
        return bool(self._blocks)

    def constraints(self, size: int, windows: int) -> int:
        """The bytes for all conditionings, if the picture's part of one attention's result has `size`."""
        each = max(size * self._company, 1)
        return each * min(int(self._room // each), windows * sum(map(self._tensors, self._blocks)))

    def issue(self, call: ModelCall, size: int, in_ram: bool) -> Order:
        self._admitted = {key: old for key, old in self._admitted.items() if key in call.live}
        if call.key not in self._admitted:
            self._admitted[call.key] = self._admit(call.grid, size, len(call.branches))
        if call.branches == POSITIVE:
            self._leaders.setdefault((call.evaluation, call.place), call.key)
        leader = (
            self._leaders.get((call.evaluation, call.place)) if call.branches == NEGATIVE else None
        )
        tasks = {block: self._tasks[block][call.step] for block in self._admitted[call.key][0]}
        return Order(call, leader, self._window, in_ram or call.spills, tasks)

    def _tensors(self, block: int) -> int:
        return sum(
            bool(set(self._blocks[block]) & some) for some in ({WINDOW, BOTH}, {REUSE, SHARE, BOTH})
        )

    def _admit(self, grid: tuple[int, ...], size: int, conditionings: int) -> tuple[list[int], int]:
        """The blocks that save the most for their bytes come first."""
        left = self._room - sum(held for _, held in self._admitted.values())
        room, held, blocks = min(left, self._room * conditionings / self._company), 0, []
        wanted = list(self._blocks)
        if 2 * math.prod(box_of(grid, self._window)) > math.prod(grid) and all(
            set(own) <= {FULL, WINDOW} for own in self._blocks.values()
        ):
            self.notices["The picture has too few tokens for a window to save work."], wanted = (
                None,
                [],
            )
        for block in sorted(
            wanted,
            key=lambda block: -len(self._blocks[block].replace(FULL, "")) / self._tensors(block),
        ):
            if held + size * self._tensors(block) <= room:
                held += size * self._tensors(block)
                blocks.append(block)
        if len(blocks) < len(wanted):
            more = size * self._company / conditionings * sum(map(self._tensors, wanted)) / 2**30
            notice = f"memory_gb had room for only some blocks, and the rest attended in full. All need {more:.3g} GB."
            self.notices[notice] = None
        return blocks, held
