"""Makes a block cache for any model, by inspecting one that has no spec."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from ...base.notices import Notice
from ...models.block_hooks import BlockCall, BlockHook
from ...models.inspection import Inspection
from ...models.spec import ModelSpec
from .dbcache import DBCache
from .dbprune import DBPrune
from .measure import Vote, relative_change
from .settings import BlockSettings, DBCacheSettings, DBPruneSettings
from .ticket import Outcome, Ticket

ModelOutput = TypeVar("ModelOutput")

_MEASURE_ONLY_THRESHOLD = 1e-300
"""Unlike 0, this threshold has the changes measured, but it too lets none of them pass."""
_MAX_ROUNDING_ERROR = 0.03
"""This is the relative rounding error of bf16, with a margin."""


class InspectedCache:
    """A block cache that first finds the model's blocks, and then checks that it can skip them.

    The first evaluation finds the blocks. The second validates them before any is skipped, by one
    more call on the same input with the middle skipped. The residual is then the true one, so the
    output must be the same. It is not if the model also takes something from inside the middle.

    A patch sees that extra call too. So on a patched model, validation waits until a block could
    have been skipped.
    """

    def __init__(self, settings: BlockSettings, model: nn.Module, patched: bool = False) -> None:
        self.spec = ModelSpec("", (), ())
        """It has no stages until blocks are found, or after they have failed validation."""
        self.watching: Callable[[], AbstractContextManager[None]] | None = None
        """While this is set, the caller must enter it around the model's forward."""
        self._settings = settings
        self._model = model
        self._is_patched = patched
        self._cache: DBCache | DBPrune | None = None
        self._first_evaluation: int | None = None
        self._is_validated = False
        self._notice: Notice | None = None

    def skips(self, block: nn.Module) -> bool:
        """Return whether this block will be skipped, so that a host need not fetch its weights."""
        return self._cache is not None and self._cache.skips(block)

    def reads(self, call: BlockCall) -> bool:
        """Return whether the cache looks at this block's outputs."""
        return self._cache is not None and self._cache.reads(call)

    def evaluate(
        self,
        ticket: Ticket,
        model: Callable[[list[BlockHook]], ModelOutput],
        vote: Vote = relative_change,
    ) -> ModelOutput:
        """Call `model` with the hooks to put on its blocks, and fill in `ticket.outcome`."""
        if self._cache is not None and ticket.call.evaluation != self._first_evaluation:
            output = self._evaluate_with_cache(self._cache, ticket, model, vote)
        else:
            output = self._inspect(ticket, model) if self._first_evaluation is None else model([])
            vote(None)
            ticket.outcome = Outcome(blocks_run=len(self.spec.blocks(self._model)))
        assert ticket.outcome
        if self._notice:
            ticket.outcome.notice = self._notice
        return output

    def _inspect(
        self, ticket: Ticket, model: Callable[[list[BlockHook]], ModelOutput]
    ) -> ModelOutput:
        """Make the run's first call, and find the blocks by watching it."""
        self._first_evaluation = ticket.call.evaluation
        inspection = Inspection(self._model)
        self.watching = inspection.watching
        output = model([])
        self.watching = None

        spec = inspection.spec()
        if spec:
            self._cache = cache_from_spec(self._settings, spec, self._model)
            self.spec = spec
        else:
            name = type(self._model).__name__
            text = f"No chain of blocks was found in {name}, so nothing can be skipped."
            self._notice = Notice("no_block_chain_found", text)
        return output

    def _evaluate_with_cache(
        self,
        cache: DBCache | DBPrune,
        ticket: Ticket,
        model: Callable[[list[BlockHook]], ModelOutput],
        vote: Vote,
    ) -> ModelOutput:
        if self._is_validated:
            return cache.evaluate(ticket, model, vote)

        threshold = ticket.threshold
        if self._is_patched:
            ticket.threshold = min(threshold, _MEASURE_ONLY_THRESHOLD)
        output = cache.evaluate(ticket, model, vote)
        ticket.threshold = threshold

        assert ticket.outcome
        is_due = not self._is_patched or ticket.outcome.smallest_change < threshold
        if is_due and ticket.outcome.blocks_run and cache.middle:
            self._validate(cache, ticket, model, output)
        return output

    def _validate(
        self,
        cache: DBCache | DBPrune,
        ticket: Ticket,
        model: Callable[[list[BlockHook]], ModelOutput],
        expected: ModelOutput,
    ) -> None:
        """Repeat a call with the middle skipped, and give up the cache if the output differs."""
        # A leader that saw no change forces every skip.
        leader = replace(ticket, outcome=Outcome(changes=dict.fromkeys(cache.middle, 0.0)))
        forced = replace(ticket, threshold=math.inf, leader=leader, outcome=None)
        try:
            is_same = _is_same_output(cache.evaluate(forced, model), expected)
        except Exception:  # The true output is already there, whatever the skip has upset.
            is_same = False

        if ticket.outcome and forced.outcome:
            ticket.outcome.blocks_run += forced.outcome.blocks_run
            self._is_validated = forced.outcome.blocks_skipped > 0
        if not is_same:
            self.spec = replace(self.spec, stages=())
            self._cache = None
            self._notice = Notice(
                "block_skip_changes_output",
                f"Skipping blocks of {self.spec.name} did not give its output back, "
                "so none was skipped.",
            )


def _is_same_output(actual: Any, expected: Any) -> bool:
    """Return whether two tensors, or two sequences of tensors, are equal but for rounding."""
    if isinstance(expected, Tensor):
        return _is_close(actual, expected)
    return all(_is_close(*pair) for pair in zip(actual, expected, strict=True))


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    distance = (actual.float() - expected.float()).norm()
    return bool(distance <= _MAX_ROUNDING_ERROR * expected.float().norm())


def cache_from_spec(
    settings: BlockSettings, spec: ModelSpec, model: nn.Module
) -> DBCache | DBPrune:
    """Return the cache that these settings are for, on the blocks that the spec names."""
    if isinstance(settings, DBPruneSettings):
        return DBPrune(settings, spec, model)
    assert isinstance(settings, DBCacheSettings)
    return DBCache(settings, spec, model)


def new_cache(
    settings: BlockSettings, spec: ModelSpec | None, transformer: nn.Module, patched: bool = False
) -> DBCache | DBPrune | InspectedCache:
    """Return the cache that these settings are for. Without a spec, it finds the blocks itself."""
    if spec:
        return cache_from_spec(settings, spec, transformer)
    return InspectedCache(settings, transformer, patched)
