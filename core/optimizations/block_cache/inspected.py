"""A block cache for a model that has no record."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor, nn

from ...models.block_hooks import BlockCall, BlockHook
from ...models.inspection import Inspection
from ...models.spec import ModelSpec
from .dbcache import DBCache
from .dbprune import DBPrune
from .ledger import Outcome, Ticket
from .measure import Vote, relative
from .settings import BlockSettings, DBCacheSettings, DBPruneSettings

T = TypeVar("T")
_ONLY_MEASURE = 1e-300
_ROUNDING = 0.03  # of bf16, with room


def block_cache(settings: BlockSettings, spec: ModelSpec, model: nn.Module) -> DBCache | DBPrune:
    if isinstance(settings, DBPruneSettings):
        return DBPrune(settings, spec, model)
    assert isinstance(settings, DBCacheSettings)
    return DBCache(settings, spec, model)


class InspectedCache:
    """The first turn finds the blocks. The second proves that they can be skipped, before any is.

    The proof is one more call on the same input, with the middle skipped. Its residual is then the true one, so the
    output must be the same. It is not if the model also takes something from inside the middle. A patch sees that call
    too, so on a `patched` model the proof waits until a block could have been skipped.
    """

    def __init__(self, settings: BlockSettings, model: nn.Module, patched: bool = False) -> None:
        self.spec, self._patched = ModelSpec("", (), ()), patched
        self.watching: Callable[[], AbstractContextManager[None]] | None = None
        self._settings, self._model = settings, model
        self._cache: DBCache | DBPrune | None = None
        self._first_turn: int | None = None
        self._proved = False
        self._notice = ""

    def skips(self, block: nn.Module) -> bool:
        return bool(self._cache and self._cache.skips(block))

    def reads(self, call: BlockCall) -> bool:
        return bool(self._cache and self._cache.reads(call))

    def evaluate(
        self, ticket: Ticket, model: Callable[[list[BlockHook]], T], vote: Vote = relative
    ) -> T:
        if self._cache and ticket.call.evaluation != self._first_turn:
            threshold, waits = ticket.threshold, self._patched and not self._proved
            ticket.threshold = min(threshold, _ONLY_MEASURE) if waits else threshold
            result, ticket.threshold = self._cache.evaluate(ticket, model, vote), threshold
            is_due = ticket.outcome and (ticket.outcome.change < threshold or not waits)
            if (
                is_due
                and not self._proved
                and ticket.outcome
                and ticket.outcome.blocks_run
                and self._cache.middle
            ):
                self._prove(self._cache, ticket, model, result)
        else:
            result = model([]) if self._first_turn is not None else self._inspect(ticket, model)
            vote(None)
            ticket.outcome = Outcome(blocks_run=len(self.spec.blocks(self._model)))
        assert ticket.outcome
        ticket.outcome.notice = self._notice or ticket.outcome.notice
        return result

    def _inspect(self, ticket: Ticket, model: Callable[[list[BlockHook]], T]) -> T:
        self._first_turn, inspection = ticket.call.evaluation, Inspection(self._model)
        self.watching = inspection.watching
        result, self.watching = model([]), None
        if spec := inspection.spec():
            self.spec, self._cache = spec, block_cache(self._settings, spec, self._model)
        else:
            self._notice = f"No chain of blocks was found in {type(self._model).__name__}, so nothing can be skipped."
        return result

    def _prove(
        self,
        cache: DBCache | DBPrune,
        ticket: Ticket,
        model: Callable[[list[BlockHook]], Any],
        result: Any,
    ) -> None:
        unchanged = Outcome(dict.fromkeys(cache.middle, 0.0))
        forced = replace(ticket, threshold=math.inf, leader=replace(ticket, outcome=unchanged))
        try:
            again = cache.evaluate(forced, model)
            pairs = (
                [(again, result)] if isinstance(result, Tensor) else zip(again, result, strict=True)
            )
            same = all(
                (a.float() - b.float()).norm() <= _ROUNDING * b.float().norm() for a, b in pairs
            )
        except Exception:  # the true result is already there, whatever a skip has upset
            same = False
        if ticket.outcome and forced.outcome and forced.outcome is not ticket.outcome:
            ticket.outcome.blocks_run += forced.outcome.blocks_run
            self._proved = bool(forced.outcome.blocks_skipped)
        if not same:
            self.spec, self._cache = replace(self.spec, stages=()), None
            self._notice = f"Skipping blocks of {self.spec.name} did not give its output back, so none was skipped."


Cache = DBCache | DBPrune | InspectedCache


def new_cache(
    settings: BlockSettings, spec: ModelSpec | None, transformer: nn.Module, patched: bool = False
) -> Cache:
    return (
        block_cache(settings, spec, transformer)
        if spec
        else InspectedCache(settings, transformer, patched)
    )
