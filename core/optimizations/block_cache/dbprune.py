"""DBPrune decides for each block by itself whether to skip it.

A block's input is compared with its input when it last ran. If the two are close, the block adds a
forecast of its own residual. Whatever is added between blocks (ControlNet, VACE, adapters)
therefore stays live.
"""

import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor, nn

from ...base.extrapolation import POINTS_KEPT, Forecast, residual, to_storage
from ...base.notices import Notice
from ...models.block_hooks import TOKEN_AXIS, BlockCall, BlockHook, BlockOutputs, RunBlock
from ...models.spec import ModelSpec
from .measure import Vote, change_sums, relative_change
from .settings import DBPruneSettings
from .ticket import Outcome, StoreKey, Ticket

ModelOutput = TypeVar("ModelOutput")

# With `relax`, the threshold becomes a multiple of the mean of a call's first changes, provided
# that this raises it, and by less than a limit.
_RELAX_NUM_CHANGES = 5
_RELAX_FACTOR = 1.25
_RELAX_LIMIT = 2.0

_ROUNDING_SLACK = 1.000001
"""Shares of the memory limit may add up to slightly more than the limit."""
_MAX_SIZE_RATIO = 2
"""A call is taken to need at most so many times the memory of another."""


@dataclass
class _BlockStore:
    """What DBPrune remembers of one block, for calls that continue each other."""

    forecast: Forecast
    token_counts: dict[str, int]
    reserved_bytes: float
    """What it may grow to on all ranks together, so that they keep the same blocks as one process
    would."""
    probe: list[Tensor] = field(default_factory=list)
    """The block's input when it last ran."""

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.probe, *self.forecast.tensors))


_StoresByBlock = dict[int, _BlockStore]


class DBPrune:
    """Holds the stored tensors of one sampling run, and evaluates model calls with them."""

    def __init__(self, settings: DBPruneSettings, spec: ModelSpec, model: nn.Module) -> None:
        self.settings = settings
        self.spec = spec
        self.middle = settings.prunable(len(spec.blocks(model)))
        """The indices of the blocks that may be skipped."""
        self._stores: dict[StoreKey, _StoresByBlock] = {}
        """The least recently used come first."""

    def skips(self, block: nn.Module) -> bool:
        """Return False, because a skip is never known before the block is reached."""
        return False

    def reads(self, call: BlockCall) -> bool:
        """Return whether the cache looks at this block's outputs."""
        return self.settings.can_skip

    def evaluate(
        self,
        ticket: Ticket,
        model: Callable[[list[BlockHook]], ModelOutput],
        vote: Vote = relative_change,
    ) -> ModelOutput:
        """Call `model` with the hooks to put on its blocks, and fill in `ticket.outcome`.

        Where the ticket allows skips, this votes once for every block that may be skipped.
        Otherwise it never votes.
        """
        earlier_stores = self._stores.pop(ticket.store_key, {})
        free_bytes = self._evict_for(ticket)
        hook = _DBPruneHook(self, ticket, earlier_stores, free_bytes, vote)
        output = model([hook])
        hook.abstain_before(math.inf)

        self._stores[ticket.store_key] = hook.stores
        for stores in self._stores.values():
            hook.outcome.held_bytes += sum(store.nbytes for store in stores.values())
        ticket.outcome = hook.outcome
        return output

    def _evict_for(self, ticket: Ticket) -> float:
        """Drop other calls' stores that are dead or in the way, and return the bytes left."""
        limit = self.settings.memory_gb * 2**30
        fair_share = limit / ticket.expected_calls
        kept_bytes = 0.0
        for key in reversed(list(self._stores)):
            reserved = sum(store.reserved_bytes for store in self._stores[key].values())
            needed = min(fair_share, _MAX_SIZE_RATIO * reserved)
            if ticket.is_live(key) and kept_bytes + reserved + needed <= limit * _ROUNDING_SLACK:
                kept_bytes += reserved
            else:
                del self._stores[key]
        return min(fair_share, limit * _ROUNDING_SLACK - kept_bytes)


class _DBPruneHook:
    """The block hook for one model call."""

    def __init__(
        self,
        cache: DBPrune,
        ticket: Ticket,
        earlier_stores: _StoresByBlock,
        free_bytes: float,
        vote: Vote,
    ) -> None:
        self._settings = cache.settings
        self._spec = cache.spec
        self._ticket = ticket
        self._vote = vote
        self._earlier_stores = earlier_stores
        self._free_bytes = free_bytes
        self._undecided_blocks = list(cache.middle)
        self.stores: _StoresByBlock = {}
        self.outcome = Outcome()

    def __call__(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        if call.stage.role == "prelude":
            return run(call)
        if call.stage.role != "main" or call.index not in self._undecided_blocks:
            return self._run(call, run)
        self.abstain_before(call.index)

        settings = self._settings
        tokens = call.split(call.args)
        probe = [
            part[..., :: settings.subsample]
            for part in self._spec.watched_tokens(tokens, call.args)
        ]
        store = self._reserve_store(call, tokens)
        sums = None
        if store and self._ticket.threshold:
            sums = change_sums(probe, store.probe, settings.important_tokens)
        change = self._vote_on_next_block(sums)

        if store is None:
            return self._run(call, run)
        if store.forecast and change < self._threshold():
            return self._skip(call, tokens, store)
        return self._run_and_store(call, run, tokens, probe, store)

    def abstain_before(self, block_index: float) -> None:
        """Cast empty votes for earlier blocks that a patch has left out, to keep ranks in step."""
        while self._undecided_blocks and self._undecided_blocks[0] < block_index:
            self._vote_on_next_block(None)

    def _vote_on_next_block(self, sums: Tensor | None) -> float:
        """Return the change that decides on the first undecided block."""
        index = self._undecided_blocks.pop(0)
        voted_change = self._vote(sums) if self._ticket.threshold else math.nan
        change = self._ticket.deciding_change(index, voted_change)
        self.outcome.changes[index] = change
        return change

    def _run(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        self.outcome.blocks_run += 1
        return run(call)

    def _skip(
        self, call: BlockCall, tokens: Mapping[str, Tensor], store: _BlockStore
    ) -> BlockOutputs:
        self.outcome.blocks_skipped += 1
        self.outcome.skipped_indices.append(call.index)
        sigma = self._ticket.call.sigma
        forecasts = {
            kind: store.forecast.advance(kind, start, sigma, self._settings.is_residual(kind))
            for kind, start in tokens.items()
        }
        return {**call.unchanged(), **call.join(forecasts)}

    def _run_and_store(
        self,
        call: BlockCall,
        run: RunBlock,
        tokens: Mapping[str, Tensor],
        probe: list[Tensor],
        store: _BlockStore,
    ) -> BlockOutputs:
        ticket = self._ticket
        # What will be replaced is freed first. Inputs are copied, since blocks may work in place.
        store.forecast.make_room(ticket.call.sigma)
        store.probe = []
        if not ticket.leader:
            store.probe = [to_storage(view.clone(), ticket.in_ram) for view in probe]
        starts = {
            kind: start.clone()
            for kind, start in tokens.items()
            if self._settings.is_residual(kind)
        }

        outputs = self._run(call, run)
        ends = call.split(outputs)
        residuals = {kind: residual(starts.get(kind), end) for kind, end in ends.items()}
        store.forecast.add(ticket.call.sigma, residuals)
        return outputs

    def _reserve_store(self, call: BlockCall, tokens: Mapping[str, Tensor]) -> _BlockStore | None:
        """Return the block's store, or None if it needs none or the memory limit leaves it none."""
        store = self._earlier_stores.pop(call.index, None)
        if not self._settings.can_skip:
            return None
        if store is None or store.token_counts != call.totals:
            store = self._new_store(call, tokens)
        if store.reserved_bytes > self._free_bytes:
            self.outcome.notice = Notice(
                "dbprune_memory_limit",
                f"memory_gb is {self._settings.memory_gb:g}, which has no room for some blocks, "
                "so those always ran. Raise it, and set store to ram if the card is full.",
            )
            return None
        self._free_bytes -= store.reserved_bytes
        self.stores[call.index] = store
        return store

    def _new_store(self, call: BlockCall, tokens: Mapping[str, Tensor]) -> _BlockStore:
        settings = self._settings
        sequence_bytes = sum(
            shard.nbytes / shard.shape[TOKEN_AXIS] * call.totals[kind]
            for kind, shard in tokens.items()
            if shard.numel()
        )
        # It holds the forecast's residuals and one subsampled probe.
        reserved_bytes = sequence_bytes * (POINTS_KEPT[settings.forecast] + 1 / settings.subsample)
        forecast = Forecast(settings.forecast, self._ticket.in_ram)
        return _BlockStore(forecast, dict(call.totals), reserved_bytes)

    def _threshold(self) -> float:
        """Return the ticket's threshold, or the relaxed one if that applies."""
        threshold = self._ticket.threshold
        if not self._settings.relax:
            return threshold
        changes = [change for change in self.outcome.changes.values() if 0 < change < math.inf]
        if len(changes) < _RELAX_NUM_CHANGES:
            return threshold
        relaxed = _RELAX_FACTOR * statistics.fmean(changes[:_RELAX_NUM_CHANGES])
        return relaxed if threshold < relaxed < _RELAX_LIMIT * threshold else threshold
