"""Carries out DiTFastAttn's choices, and stores what they need from earlier attention.

In place of full attention, a block takes a window plus the residual of its last full step, its own
last output, or the positive branch's output. Only the picture's queries are spared. Text, sound
and references always attend in full.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ...base.extrapolation import to_storage
from ...base.notices import Notice
from ...base.shards import Span
from .inputs import AttentionInputs
from .plan import BOTH, CHOICE_NAMES, FULL, REUSE, SHARE, WINDOW
from .scheduling import BlockTask, CallSchedule

_WINDOW_DOES_NOT_PAY = Notice(
    "window_does_not_pay",
    "A window sees all of the text and the references. "
    "In some blocks it would have cost more than it saves, so those attended in full.",
)


class _StoredTensor(NamedTuple):
    """A tensor `[batch, the picture's queries, heads, dim]`, and when it was computed."""

    tensor: Tensor
    step: int
    evaluation: int

    @staticmethod
    def of(tensor: Tensor, schedule: CallSchedule) -> "_StoredTensor":
        call = schedule.call
        return _StoredTensor(to_storage(tensor, schedule.in_ram), call.step, call.evaluation)

    def load(self, device: torch.device) -> Tensor:
        return self.tensor.to(device, non_blocking=True)


@dataclass
class _BlockStore:
    """What is remembered of one block's attention."""

    output: _StoredTensor | None = None
    residual: _StoredTensor | None = None
    """What the window missed of the last full attention."""


@dataclass
class _CallStore:
    """What is remembered for model calls that continue each other."""

    num_bands: int
    blocks: dict[tuple[int, Span], _BlockStore] = field(default_factory=dict)
    """The keys are a block's index and the picture's span that its queries cover."""


class _Result(NamedTuple):
    """What a block has done in one attention."""

    output: Tensor
    choice: str
    pairs: int
    """The pairs of a query and a key that the picture took, for one sample and head."""


class CachedAttention:
    """Holds one process's stored tensors for one sampling run, and attends with them."""

    def __init__(self) -> None:
        self._stores: dict[int, _CallStore] = {}
        self.work: Counter[str] = Counter()
        """Counts pairs of a query and a key. `full` is what full attention would have taken, and
        `saved` what was spared. `window`, `reuse` and `share` are what each stood in for."""
        self.notices: dict[Notice, None] = {}
        """The keys are an ordered set."""

    @property
    def held(self) -> int:
        """The bytes that are stored. A tensor that two branches share counts once."""
        bytes_by_id = {}
        for call_store in self._stores.values():
            for block_store in call_store.blocks.values():
                for entry in (block_store.output, block_store.residual):
                    if entry:
                        bytes_by_id[id(entry.tensor)] = entry.tensor.nbytes
        return sum(bytes_by_id.values())

    def begin(self, schedule: CallSchedule, num_bands: int) -> None:
        """Prepare for a pass through the model, and drop what is of no more use."""
        call = schedule.call
        self._stores = {key: store for key, store in self._stores.items() if key in call.live}
        if call.key not in self._stores or self._stores[call.key].num_bands != num_bands:
            self._stores[call.key] = _CallStore(num_bands)

    def __call__(self, schedule: CallSchedule, inputs: AttentionInputs) -> Tensor:
        """Return one block's attention, `[batch, queries, heads, dim]`, as its task says."""
        task = schedule.tasks[inputs.block]
        num_queries = inputs.num_picture_queries
        if not num_queries:
            return inputs.full()
        if task.max_window_cost < 1 and inputs.window_cost(schedule.window) >= task.max_window_cost:
            task = task.without_window()
            self.notices[_WINDOW_DOES_NOT_PAY] = None

        result = self._carry_out(task, schedule, inputs)

        batch, _, heads, _ = inputs.q.shape
        full_pairs = num_queries * inputs.picture.total
        self.work["saved"] += (full_pairs - result.pairs) * batch * heads
        if result.choice != FULL:
            self.work[CHOICE_NAMES[result.choice]] += full_pairs * batch * heads
        return result.output

    def _carry_out(
        self, task: BlockTask, schedule: CallSchedule, inputs: AttentionInputs
    ) -> _Result:
        """Do what the task asks if what that needs is stored, and otherwise attend in full."""
        slot = (inputs.block, inputs.picture_span)
        store = self._stores[schedule.call.key].blocks.setdefault(slot, _BlockStore())
        device = inputs.q.device

        if task.choice == REUSE and store.output and store.output.step >= task.oldest_usable_step:
            return _Result(inputs.with_other_queries(store.output.load(device)), REUSE, pairs=0)

        if task.choice in (SHARE, BOTH):
            positive = self._fresh_from_positive(schedule, slot)
            if positive.output:
                output = inputs.with_other_queries(positive.output.load(device))
                store.output = positive.output
                store.residual = positive.residual or store.residual
                return _Result(output, SHARE, pairs=0)

        wants_window = task.choice in (WINDOW, BOTH)
        if wants_window and store.residual and store.residual.step >= task.oldest_usable_step:
            windowed = inputs.windowed(schedule.window)
            picture_output = windowed.output.add_(store.residual.load(device))
            output = inputs.with_other_queries(picture_output)
            store.output = _StoredTensor.of(picture_output, schedule) if task.keeps_output else None
            return _Result(output, WINDOW, windowed.pairs)

        return _attend_in_full(task, schedule, inputs, store)

    def _fresh_from_positive(self, schedule: CallSchedule, slot: tuple[int, Span]) -> _BlockStore:
        """Return what the positive branch has stored for a block in this very evaluation."""
        fresh = _BlockStore()
        if schedule.positive_key not in self._stores:
            return fresh
        positive = self._stores[schedule.positive_key].blocks.get(slot, fresh)
        if positive.output and positive.output.evaluation == schedule.call.evaluation:
            fresh.output = positive.output
        if positive.residual and positive.residual.evaluation == schedule.call.evaluation:
            fresh.residual = positive.residual
        return fresh


def _attend_in_full(
    task: BlockTask, schedule: CallSchedule, inputs: AttentionInputs, store: _BlockStore
) -> _Result:
    """Attend in full, and refill the block's store with what later steps will need."""
    # The old tensors are freed before new ones are made.
    store.output = None
    store.residual = None
    output = inputs.full()
    picture_output = output[:, inputs.picture_rows]
    pairs = inputs.num_picture_queries * inputs.picture.total

    if task.keeps_residual:
        windowed = inputs.windowed(schedule.window)
        residual = torch.sub(picture_output, windowed.output, out=windowed.output)
        store.residual = _StoredTensor.of(residual, schedule)
        pairs += windowed.pairs
    if task.keeps_output:
        # It is copied, because a patch may change the output in place.
        copy = picture_output.clone(memory_format=torch.contiguous_format)
        store.output = _StoredTensor.of(copy, schedule)
    return _Result(output, FULL, pairs)
