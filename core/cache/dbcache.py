"""DBCache as a layer on the seam.

The first blocks run, and what they did to the picture's tokens is the probe. If it is close to the probe of the last
computed call, the middle blocks do nothing, and the last of them returns the middle's input plus a forecast residual.

The residual spans the whole middle, with whatever is added between its blocks (ControlNet, VACE, adapters). On a
skipped call those additions are overwritten, so they count once, cost no copy for each block, and side blocks need no
stored output.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from ..blocks.family import Family
from ..blocks.seam import Call, Layer, Outputs, Run
from .forecast import Forecast, residual
from .ledger import Outcome, Ticket
from .settings import DBCacheSettings

T = TypeVar("T")
Vote = Callable[[Tensor | None], float]
"""Turns this rank's `[difference, size]` of the probe, or nothing, into the relative change that all ranks go by."""
_IDLE_TURNS = 2  # context windows move, and the state of one that has gone must not pile up


def relative(sums: Tensor | None) -> float:
    """The vote of a single process. It waits for the device."""
    difference, size = (0.0, 0.0) if sums is None else sums.tolist()
    return difference / size if 0 < size < math.inf else math.nan


@dataclass
class _Track:
    """What one key remembers."""

    forecast: Forecast
    turn: int = 0
    totals: Mapping[str, int] | None = None
    probe: Tensor | None = None


class DBCache:
    """The stored tensors of one sampling run."""

    def __init__(self, settings: DBCacheSettings, family: Family, model: nn.Module) -> None:
        self.settings, self.picture = settings, family.tokens[-1]
        self.middle = settings.middle(family.depth(model))
        self._tracks: dict[Hashable, _Track] = {}

    def evaluate(self, ticket: Ticket, model: Callable[[list[Layer]], T], vote: Vote = relative) -> T:
        """Calls `model` with the layers to put on its seam, votes exactly once, and fills in `ticket.outcome`."""
        self._tracks = {key: old for key, old in self._tracks.items() if ticket.turn - old.turn <= _IDLE_TURNS}
        track = self._tracks.pop(ticket.key, None) or _Track(Forecast(self.settings.forecast == "linear"))
        layer = _Pass(self, ticket, track, vote)
        result = model([layer])
        ticket.outcome = outcome = layer.outcome
        if layer.held is None:
            vote(None)
        if layer.closed and layer.orderly:
            if not layer.skipping:
                track.forecast.add(ticket.sigma, layer.residuals)
            track.turn, self._tracks[ticket.key] = ticket.turn, track
        elif layer.skipping:  # a patch left out or repeated a block, so the stand-in did not land
            outcome.blocks_run, outcome.blocks_skipped = outcome.blocks_run + outcome.blocks_skipped, 0
            return model([])
        return result


class _Pass:
    """The layer for one model call."""

    def __init__(self, cache: DBCache, ticket: Ticket, track: _Track, vote: Vote) -> None:
        self._cache, self._ticket, self._track, self._vote = cache, ticket, track, vote
        self.outcome = Outcome()
        self.skipping = self.closed = False
        self.orderly = True
        self.held: dict[str, Tensor] | None = None
        """From the decision on: the middle's input or, when skipping, its output."""
        self.residuals: dict[str, Tensor] = {}
        self._latest = -1
        self._entry: Tensor | None = None
        self._branches: dict[str, Tensor] = {}
        self._side_calls: Counter[nn.Module] = Counter()

    def __call__(self, call: Call, run: Run) -> Outputs:
        if call.stage.side:
            return self._side(call, run)
        middle = self._cache.middle
        self.orderly &= call.index > self._latest
        if self._latest < 0 and call.index < middle.start and not self._ticket.leader:
            self._entry = call.split(call.args)[self._cache.picture].clone()  # blocks may work in place
        self._latest = call.index
        if call.index not in middle:
            return self._count(call, run, skip=False)

        if self.held is None:
            self.held = self._decide(call)
        self.orderly &= call.totals == self._track.totals
        outputs = self._count(call, run, self.skipping)
        if call.index == middle[-1] and self.orderly:
            if self.skipping:
                outputs |= call.join(self.held)
            else:
                self.residuals |= {kind: residual(self.held[kind], end) for kind, end in call.split(outputs).items()}
            self.held, self.closed = {}, True
        return outputs

    def _count(self, call: Call, run: Run, skip: bool) -> Outputs:
        self.outcome.blocks_skipped += skip
        self.outcome.blocks_run += not skip
        return call.unchanged() if skip else run(call)

    def _decide(self, call: Call) -> dict[str, Tensor]:
        ticket, track, tokens = self._ticket, self._track, call.split(call.args)
        if call.totals != track.totals:
            track.totals, track.probe = call.totals, None
            track.forecast = Forecast(self._cache.settings.forecast == "linear")
        probe, sums, picture = self._entry, None, tokens[self._cache.picture]
        self._entry = None
        if probe is not None:
            probe = torch.sub(picture, probe, out=probe) if probe.shape == picture.shape else None
        if probe is not None and track.probe is not None:
            parts = (probe - track.probe).abs_(), track.probe.abs()
            sums = torch.stack([part.sum(dtype=torch.float32) for part in parts])
        change = self._vote(sums)
        if ticket.leader and ticket.leader.outcome:
            change = ticket.leader.outcome.change

        self.outcome.change = change
        self.skipping = ticket.may_skip and bool(track.forecast) and change < self._cache.settings.threshold
        if self.skipping:
            return {kind: track.forecast.advance(kind, start, ticket.sigma) for kind, start in tokens.items()}
        track.probe = probe
        track.forecast.make_room(ticket.sigma)
        return {kind: start.clone() for kind, start in tokens.items()}

    def _side(self, call: Call, run: Run) -> Outputs:
        """A side stream needs a residual of its own only if some of its blocks run after the middle."""
        (stream,) = call.stage.streams
        self._side_calls[call.block] += 1  # VACE makes one pass for each of its contexts
        name, value = f"{call.stage.blocks} {self._side_calls[call.block]}", call.args[stream]
        if self.held is not None and not self.closed:
            if name not in self._branches:
                self._branches[name] = value if self.skipping else value.clone()
            return self._count(call, run, self.skipping)
        if name in self._branches:
            start = self._branches.pop(name)
            if self.skipping:
                call = call.with_args(**{stream: self._track.forecast.advance(name, start, self._ticket.sigma)})
            else:
                self.residuals[name] = residual(start, value)
        return self._count(call, run, skip=False)
