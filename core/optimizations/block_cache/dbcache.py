"""DBCache skips all of a model's middle blocks at once.

The first blocks run, and what they did to the picture's tokens is the *probe*. If it is close to
the probe of the last computed call, the middle blocks do nothing, and the last of them returns the
middle's input plus a forecast residual.

The residual spans the whole middle, with whatever is added between its blocks (ControlNet, VACE,
adapters). In a skipped call those additions are overwritten. So they count once, they cost no copy
for each block, and side blocks need no stored output.

Where the kinds of token change within the middle, one residual ends and the next begins. The
blocks under one residual are a *segment*.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...base.extrapolation import Forecast, residual, to_storage
from ...models.block_hooks import BlockCall, BlockHook, BlockOutputs, RunBlock
from ...models.spec import ModelSpec
from .measure import Vote, change_sums, have_same_shapes, relative_change
from .settings import DBCacheSettings
from .ticket import Outcome, StoreKey, Ticket

ModelOutput = TypeVar("ModelOutput")


@dataclass
class _Store:
    """What DBCache remembers for calls that continue each other."""

    forecast: Forecast
    token_counts: dict[str, int] = field(default_factory=dict)
    probe: list[Tensor] = field(default_factory=list)
    """That of the last computed call."""

    @staticmethod
    def empty(settings: DBCacheSettings, ticket: Ticket) -> "_Store":
        return _Store(Forecast(settings.forecast, ticket.in_ram))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.probe, *self.forecast.tensors))

    def check_token_counts(self, call: BlockCall) -> bool:
        """Return whether the call has as many tokens as before, and remember any new kinds."""
        return all(
            self.token_counts.setdefault(kind, count) == count
            for kind, count in call.totals.items()
        )


class DBCache:
    """Holds the stored tensors of one sampling run, and evaluates model calls with them."""

    def __init__(self, settings: DBCacheSettings, spec: ModelSpec, model: nn.Module) -> None:
        self.settings = settings
        self.spec = spec
        blocks = [block for _, block in spec.blocks(model)]
        self.middle = settings.middle(len(blocks))
        self.segment_ends = {index for index in spec.breaks(model) if index in self.middle}
        """The last block of each segment."""
        if self.middle:
            self.segment_ends.add(self.middle[-1])
        self._middle_blocks = {blocks[index] for index in self.middle}
        self._stores: dict[StoreKey, _Store] = {}
        self._active_hook: _DBCacheHook | None = None

    def skips(self, block: nn.Module) -> bool:
        """Return whether this block will be skipped, so that a host need not fetch its weights."""
        hook = self._active_hook
        return hook is not None and hook.is_skipping and block in self._middle_blocks

    def reads(self, call: BlockCall) -> bool:
        """Return whether the cache looks at this block's outputs."""
        return (
            call.stage.role == "side"
            or call.index in self.segment_ends
            or call.index == self.middle.start - 1
        )

    def evaluate(
        self,
        ticket: Ticket,
        model: Callable[[list[BlockHook]], ModelOutput],
        vote: Vote = relative_change,
    ) -> ModelOutput:
        """Call `model` with the hooks to put on its blocks, and fill in `ticket.outcome`.

        This votes exactly once.
        """
        self._stores = {key: store for key, store in self._stores.items() if ticket.is_live(key)}
        store = self._stores.pop(ticket.store_key, None) or _Store.empty(self.settings, ticket)
        hook = _DBCacheHook(self, ticket, store, vote)
        self._active_hook = hook
        try:
            output = model([hook])
        finally:
            self._active_hook = None

        outcome = hook.outcome
        ticket.outcome = outcome
        if not hook.has_voted:
            vote(None)

        if hook.is_regular and not hook.pending_segment_ends:
            if not hook.is_skipping:
                hook.store.forecast.add(ticket.call.sigma, hook.residuals)
            self._stores[ticket.store_key] = hook.store
            outcome.held_bytes = sum(store.nbytes for store in self._stores.values())
        elif hook.is_skipping:
            # A patch left out or repeated a block, so the forecast never reached the stream.
            outcome.blocks_run += outcome.blocks_skipped
            outcome.blocks_skipped = 0
            outcome.skipped_indices.clear()
            return model([])
        return output


class _DBCacheHook:
    """The block hook for one model call."""

    def __init__(self, cache: DBCache, ticket: Ticket, store: _Store, vote: Vote) -> None:
        self._settings = cache.settings
        self._spec = cache.spec
        self._middle = cache.middle
        self._ticket = ticket
        self._vote = vote

        self.store = store
        self.outcome = Outcome()
        self.residuals: dict[str, Tensor] = {}
        self.pending_segment_ends = set(cache.segment_ends)
        self.has_voted = False
        self.is_skipping = False
        self.is_regular = True
        """Whether the blocks have come in their order, and with the expected tokens."""

        self._last_index = -1
        self._first_block_input: list[Tensor] = []
        self._segment_tokens: dict[str, Any] = {}
        """Within a segment, an entry for each kind of token. When skipping, it is the segment's
        output. Otherwise it is the segment's input, or None if no residual needs that."""
        self._side_inputs: dict[str, Tensor] = {}
        """Each side stream, as it entered the middle."""
        self._side_block_calls: Counter[nn.Module] = Counter()

    def __call__(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        if call.stage.role == "main":
            return self._main_block(call, run)
        if call.stage.role == "side":
            return self._side_block(call, run)
        return run(call)

    def _main_block(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        if call.index <= self._last_index:
            self.is_regular = False
        is_first_block = self._last_index < 0 and call.index < self._middle.start
        if is_first_block and self._settings.probe == "residual" and not self._ticket.leader:
            # These are copies, because blocks may work in place.
            self._first_block_input = [view.clone() for view in self._probe_views(call, call.args)]
        self._last_index = call.index

        if call.index in self._middle:
            return self._middle_block(call, run)
        outputs = self._run_or_skip(call, run, skip=False)
        if call.index == self._middle.start - 1 and not self.has_voted:
            self._decide(call, outputs)
        return outputs

    def _middle_block(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        if not self.has_voted:  # A patch has left out the block before the middle.
            self._decide(call, call.args)
        if not self.store.check_token_counts(call):
            self.is_regular = False
        if self.is_regular and not self._segment_tokens:
            self._begin_segment(call)
        if self._segment_tokens.keys() != call.totals.keys():
            self.is_regular = False

        outputs = self._run_or_skip(call, run, self.is_skipping)
        if self.is_regular and call.index in self.pending_segment_ends:
            return self._end_segment(call, outputs)
        return outputs

    def _begin_segment(self, call: BlockCall) -> None:
        for kind, tokens in call.split(call.args).items():
            is_residual = self._settings.is_residual(kind)
            if self.is_skipping:
                self._segment_tokens[kind] = self.store.forecast.advance(
                    self._residual_name(kind), tokens, self._ticket.call.sigma, is_residual
                )
            else:
                self._segment_tokens[kind] = tokens.clone() if is_residual else None

    def _end_segment(self, call: BlockCall, outputs: BlockOutputs) -> BlockOutputs:
        """Put the forecast in the place of a skipped segment's outputs, or keep the residuals."""
        if self.is_skipping:
            outputs = {**outputs, **call.join(self._segment_tokens)}
        else:
            for kind, tokens in call.split(outputs).items():
                start = self._segment_tokens[kind]
                self.residuals[self._residual_name(kind)] = residual(start, tokens)
        self._segment_tokens = {}
        self.pending_segment_ends.remove(call.index)
        return outputs

    def _residual_name(self, kind: str) -> str:
        """Name the current segment's residual. A kind of token may come back in a later segment."""
        return f"{kind} {len(self.pending_segment_ends)}"

    def _side_block(self, call: BlockCall, run: RunBlock) -> BlockOutputs:
        """Run or skip a block of a side stream.

        Such a stream needs a residual of its own only if some of its blocks run after the middle.
        """
        (stream,) = call.stage.streams
        tokens = call.args[stream]
        self._side_block_calls[call.block] += 1  # VACE makes one pass for each of its contexts.
        name = f"{call.stage.blocks} {self._side_block_calls[call.block]}"

        is_in_middle = bool(self._segment_tokens)
        if is_in_middle:
            if name not in self._side_inputs:
                self._side_inputs[name] = tokens if self.is_skipping else tokens.clone()
            return self._run_or_skip(call, run, self.is_skipping)

        if name in self._side_inputs:
            start = self._side_inputs.pop(name)
            if self.is_skipping:
                forecast = self.store.forecast.advance(name, start, self._ticket.call.sigma)
                call = call.with_args(**{stream: forecast})
            else:
                self.residuals[name] = residual(start, tokens)
        return self._run_or_skip(call, run, skip=False)

    def _run_or_skip(self, call: BlockCall, run: RunBlock, skip: bool) -> BlockOutputs:
        if not skip:
            self.outcome.blocks_run += 1
            return run(call)
        self.outcome.blocks_skipped += 1
        if call.stage.role == "main":
            self.outcome.skipped_indices.append(call.index)
        return call.unchanged()

    def _decide(self, call: BlockCall, streams: Mapping[str, Any]) -> None:
        """Vote on whether to skip the middle, which these streams are about to enter."""
        ticket = self._ticket
        if not self.store.check_token_counts(call):
            self.store = _Store.empty(self._settings, ticket)
        self.has_voted = True

        probe = self._take_probe(call, streams)
        sums = change_sums(probe, self.store.probe, self._settings.important_tokens)
        change = ticket.deciding_change(self._middle.start, self._vote(sums))
        self.outcome.changes[self._middle.start] = change
        may_skip = bool(ticket.threshold) and bool(self.store.forecast)
        self.is_skipping = may_skip and change < ticket.threshold
        if self.is_skipping:
            return

        self.store.forecast.make_room(ticket.call.sigma)
        if self._settings.probe != "residual":
            probe = [view.clone() for view in probe]
        self.store.probe = [to_storage(part, ticket.in_ram) for part in probe]

    def _take_probe(self, call: BlockCall, streams: Mapping[str, Any]) -> list[Tensor]:
        """Return this call's probe, which is empty if it has none, and release the first input.

        A residual probe is written over the copy of that input. Any other consists of views.
        """
        starts = self._first_block_input
        self._first_block_input = []
        if self._ticket.leader:
            return []
        ends = self._probe_views(call, streams)
        if self._settings.probe != "residual":
            return ends
        if not have_same_shapes(ends, starts):
            return []
        return [torch.sub(end, start, out=start) for end, start in zip(ends, starts, strict=True)]

    def _probe_views(self, call: BlockCall, streams: Mapping[str, Any]) -> list[Tensor]:
        """Return views of the tokens that are probed, each `[..., tokens, width / subsample]`."""
        parts = self._spec.watched_tokens(call.split(streams), call.args)
        return [part[..., :: self._settings.subsample] for part in parts]
