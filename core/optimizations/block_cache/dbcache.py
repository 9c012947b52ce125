"""DBCache as a layer on the seam.

The first blocks run, and what they did to the picture's tokens is the probe. If it is close to the probe of the last
computed call, the middle blocks do nothing, and the last of them returns the middle's input plus a forecast residual.

The residual spans the whole middle, with whatever is added between its blocks (ControlNet, VACE, adapters). On a
skipped call those additions are overwritten, so they count once, cost no copy for each block, and side blocks need no
stored output.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...base.extrapolation import Forecast, residual, stored
from ...models.block_hooks import BlockCall, BlockHook, Outputs, RunBlock
from ...models.spec import ModelSpec
from .ledger import Outcome, Ticket
from .measure import Vote, relative, sums
from .settings import DBCacheSettings

T = TypeVar("T")


@dataclass
class _Track:
    """What one key remembers."""

    forecast: Forecast
    totals: dict[str, int] = field(default_factory=dict)
    probe: list[Tensor] = field(default_factory=list)

    def fits(self, call: BlockCall) -> bool:
        return all(
            self.totals.setdefault(kind, count) == count for kind, count in call.totals.items()
        )


class DBCache:
    """The stored tensors of one sampling run."""

    def __init__(self, settings: DBCacheSettings, spec: ModelSpec, model: nn.Module) -> None:
        self.settings, self.spec, blocks = settings, spec, spec.blocks(model)
        self.middle = settings.middle(len(blocks))
        self.ends = {index for index in spec.breaks(model) if index in self.middle} | set(
            self.middle[-1:]
        )
        """Where the kinds of token change, one residual ends and the next begins."""
        self._middle_blocks = {blocks[index][1] for index in self.middle}
        self._tracks: dict[tuple[int, int, int], _Track] = {}
        self._pass: _Pass | None = None

    def skips(self, block: nn.Module) -> bool:
        """Known before the block is reached, so that a host need not fetch its weights."""
        return bool(self._pass and self._pass.skipping and block in self._middle_blocks)

    def reads(self, call: BlockCall) -> bool:
        """Whether it looks at what this block gives."""
        return (
            call.stage.role == "side"
            or call.index in self.ends
            or call.index == self.middle.start - 1
        )

    def new_track(self, ticket: Ticket) -> _Track:
        return _Track(Forecast(self.settings.forecast, ticket.in_ram))

    def evaluate(
        self, ticket: Ticket, model: Callable[[list[BlockHook]], T], vote: Vote = relative
    ) -> T:
        """Calls `model` with the layers to put on its seam, votes exactly once, and fills in `ticket.outcome`."""
        self._tracks = {key: old for key, old in self._tracks.items() if ticket.keeps(key)}
        track = (
            self._tracks.pop(ticket.key) if ticket.key in self._tracks else self.new_track(ticket)
        )
        layer = self._pass = _Pass(self, ticket, track, vote)
        try:
            result = model([layer])
        finally:
            self._pass = None
        ticket.outcome = outcome = layer.outcome
        if not layer.decided:
            vote(None)
        if not layer.ends and layer.orderly:
            if not layer.skipping:
                layer.track.forecast.add(ticket.call.sigma, layer.residuals)
            self._tracks[ticket.key] = layer.track
            outcome.held = sum(
                x.nbytes
                for kept in self._tracks.values()
                for x in (*kept.probe, *kept.forecast.tensors)
            )
        elif layer.skipping:  # a patch left out or repeated a block, so the stand-in did not land
            outcome.blocks_run, outcome.blocks_skipped = (
                outcome.blocks_run + outcome.blocks_skipped,
                0,
            )
            outcome.skipped.clear()
            return model([])
        return result


class _Pass:
    """The layer for one model call."""

    def __init__(self, cache: DBCache, ticket: Ticket, track: _Track, vote: Vote) -> None:
        self._cache, self._ticket, self.track, self._vote = cache, ticket, track, vote
        self._settings, self.outcome, self.ends = cache.settings, Outcome(), set(cache.ends)
        self.skipping = self.decided = False
        self.orderly = True
        self.residuals: dict[str, Tensor] = {}
        self._held: dict[
            str, Any
        ] = {}  # in the middle: its input if needed or, when skipping, its output
        self._latest = -1
        self._entry: list[Tensor] = []
        self._branches: dict[str, Tensor] = {}
        self._side_calls: Counter[nn.Module] = Counter()

    def __call__(self, call: BlockCall, run: RunBlock) -> Outputs:
        if call.stage.role != "main":
            return self._side(call, run) if call.stage.role == "side" else run(call)
        middle = self._cache.middle
        self.orderly &= call.index > self._latest
        measures_work = self._settings.probe == "residual" and not self._ticket.leader
        if self._latest < 0 and call.index < middle.start and measures_work:
            self._entry = [
                part.clone() for part in self._probed(call, call.args)
            ]  # blocks may work in place
        self._latest = call.index
        if call.index in middle:
            return self._in_middle(call, run)
        outputs = self._count(call, run, skip=False)
        if call.index == middle.start - 1 and not self.decided:
            self._decide(call, outputs)
        return outputs

    def _in_middle(self, call: BlockCall, run: RunBlock) -> Outputs:
        if not self.decided:  # a patch left the block before out
            self._decide(call, call.args)
        self.orderly &= self.track.fits(call)
        stretch = len(self.ends)  # a kind may come back in a later stretch of the middle
        if self.orderly and not self._held:
            for kind, start in call.split(call.args).items():
                adds = self._settings.is_residual(kind)
                if self.skipping:
                    self._held[kind] = self.track.forecast.advance(
                        f"{kind} {stretch}", start, self._ticket.call.sigma, adds
                    )
                else:
                    self._held[kind] = start.clone() if adds else None
        self.orderly &= self._held.keys() == call.totals.keys()
        outputs = self._count(call, run, self.skipping)
        if call.index in self.ends and self.orderly:
            if self.skipping:
                outputs = {**outputs, **call.join(self._held)}
            else:
                for kind, end in call.split(outputs).items():
                    self.residuals[f"{kind} {stretch}"] = residual(self._held[kind], end)
            self._held = {}
            self.ends.remove(call.index)
        return outputs

    def _count(self, call: BlockCall, run: RunBlock, skip: bool) -> Outputs:
        self.outcome.blocks_skipped += skip
        self.outcome.blocks_run += not skip
        if skip and call.stage.role == "main":
            self.outcome.skipped.append(call.index)
        return call.unchanged() if skip else run(call)

    def _probed(self, call: BlockCall, streams: Mapping[str, Any]) -> list[Tensor]:
        parts = self._cache.spec.probed(call.split(streams), call.args)
        return [part[..., :: self._settings.subsample] for part in parts]

    def _decide(self, call: BlockCall, streams: Mapping[str, Any]) -> None:
        if not self.track.fits(call):
            self.track = self._cache.new_track(self._ticket)
        ticket, track, settings = self._ticket, self.track, self._settings
        entry, self._entry, self.decided = self._entry, [], True
        probe = [] if ticket.leader else self._probed(call, streams)
        if settings.probe == "residual":
            alike = [part.shape for part in probe] == [part.shape for part in entry]
            probe = (
                [torch.sub(now, start, out=start) for now, start in zip(probe, entry, strict=True)]
                if alike
                else []
            )
        first = self._cache.middle.start
        change = ticket.going_by(
            first, self._vote(sums(probe, track.probe, settings.important_tokens))
        )
        self.outcome.changes[first] = change
        self.skipping = bool(ticket.threshold and track.forecast) and change < ticket.threshold
        if not self.skipping:
            track.forecast.make_room(ticket.call.sigma)
            own = probe if settings.probe == "residual" else [part.clone() for part in probe]
            track.probe = [stored(part, ticket.in_ram) for part in own]

    def _side(self, call: BlockCall, run: RunBlock) -> Outputs:
        """A side stream needs a residual of its own only if some of its blocks run after the middle."""
        (stream,) = call.stage.streams
        self._side_calls[call.block] += 1  # VACE makes one pass for each of its contexts
        name, value = f"{call.stage.blocks} {self._side_calls[call.block]}", call.args[stream]
        if self._held:
            if name not in self._branches:
                self._branches[name] = value if self.skipping else value.clone()
            return self._count(call, run, self.skipping)
        if name in self._branches:
            start = self._branches.pop(name)
            if self.skipping:
                call = call.with_args(
                    **{stream: self.track.forecast.advance(name, start, self._ticket.call.sigma)}
                )
            else:
                self.residuals[name] = residual(start, value)
        return self._count(call, run, skip=False)
