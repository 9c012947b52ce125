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
from dataclasses import dataclass, field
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
    totals: dict[str, int] = field(default_factory=dict)
    probe: Tensor | None = None

    def fits(self, call: Call) -> bool:
        return all(self.totals.setdefault(kind, count) == count for kind, count in call.totals.items())


class DBCache:
    """The stored tensors of one sampling run."""

    def __init__(self, settings: DBCacheSettings, family: Family, model: nn.Module) -> None:
        self.settings, self.family, blocks = settings, family, family.blocks(model)
        self.watched = family.watched or family.tokens[-1]
        self.middle = settings.middle(len(blocks))
        self.ends = {index for index in family.breaks(model) if index in self.middle} | set(self.middle[-1:])
        """Where the kinds of token change, one residual ends and the next begins."""
        self._middle_blocks = {blocks[index][1] for index in self.middle}
        self._tracks: dict[Hashable, _Track] = {}
        self._pass: _Pass | None = None

    def skips(self, block: nn.Module) -> bool:
        """Known before the block is reached, so that a host need not fetch its weights."""
        return bool(self._pass and self._pass.skipping and block in self._middle_blocks)

    def new_track(self) -> _Track:
        return _Track(Forecast(self.settings.forecast == "linear"))

    def evaluate(self, ticket: Ticket, model: Callable[[list[Layer]], T], vote: Vote = relative) -> T:
        """Calls `model` with the layers to put on its seam, votes exactly once, and fills in `ticket.outcome`."""
        self._tracks = {key: old for key, old in self._tracks.items() if ticket.turn - old.turn <= _IDLE_TURNS}
        track = self._tracks.pop(ticket.key) if ticket.key in self._tracks else self.new_track()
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
                layer.track.forecast.add(ticket.sigma, layer.residuals)
            layer.track.turn, self._tracks[ticket.key] = ticket.turn, layer.track
        elif layer.skipping:  # a patch left out or repeated a block, so the stand-in did not land
            outcome.blocks_run, outcome.blocks_skipped = outcome.blocks_run + outcome.blocks_skipped, 0
            return model([])
        return result


class _Pass:
    """The layer for one model call."""

    def __init__(self, cache: DBCache, ticket: Ticket, track: _Track, vote: Vote) -> None:
        self._cache, self._ticket, self.track, self._vote = cache, ticket, track, vote
        self.outcome, self.ends = Outcome(), set(cache.ends)
        self.skipping = self.decided = False
        self.orderly = True
        self.residuals: dict[str, Tensor] = {}
        self._held: dict[str, Tensor] = {}  # in the middle: its input or, when skipping, its output
        self._latest = -1
        self._entry: Tensor | None = None
        self._branches: dict[str, Tensor] = {}
        self._side_calls: Counter[nn.Module] = Counter()

    def __call__(self, call: Call, run: Run) -> Outputs:
        if call.stage.role != "main":
            return self._side(call, run) if call.stage.role == "side" else run(call)
        middle = self._cache.middle
        self.orderly &= call.index > self._latest
        if self._latest < 0 and call.index < middle.start and not self._ticket.leader:
            self._entry = call.split(call.args).get(self._cache.watched)
            self._entry = None if self._entry is None else self._entry.clone()  # blocks may work in place
        self._latest = call.index
        if call.index in middle:
            return self._in_middle(call, run)
        outputs = self._count(call, run, skip=False)
        if call.index == middle.start - 1 and not self.decided:
            self._decide(call, call.split(outputs))
        return outputs

    def _in_middle(self, call: Call, run: Run) -> Outputs:
        if not self.decided:  # a patch left the block before out
            self._decide(call, call.split(call.args))
        self.orderly &= self.track.fits(call)
        if self.orderly and not self._held:
            forecast, sigma = self.track.forecast, self._ticket.sigma
            for kind, start in call.split(call.args).items():
                self._held[kind] = forecast.advance(kind, start, sigma) if self.skipping else start.clone()
        self.orderly &= self._held.keys() == call.totals.keys()
        outputs = self._count(call, run, self.skipping)
        if call.index in self.ends and self.orderly:
            if self.skipping:
                outputs = {**outputs, **call.join(self._held)}
            else:
                self.residuals |= {kind: residual(self._held[kind], end) for kind, end in call.split(outputs).items()}
            self._held = {}
            self.ends.remove(call.index)
        return outputs

    def _count(self, call: Call, run: Run, skip: bool) -> Outputs:
        self.outcome.blocks_skipped += skip
        self.outcome.blocks_run += not skip
        return call.unchanged() if skip else run(call)

    def _decide(self, call: Call, tokens: Mapping[str, Tensor]) -> None:
        if not self.track.fits(call):
            self.track = self._cache.new_track()
        ticket, track, now = self._ticket, self.track, tokens.get(self._cache.watched)
        probe, sums, self._entry, self.decided = self._entry, None, None, True
        if probe is not None:
            probe = torch.sub(now, probe, out=probe) if now is not None and probe.shape == now.shape else None
        if probe is not None and track.probe is not None:
            parts = (probe - track.probe).abs_(), track.probe.abs()
            sums = torch.stack([part.sum(dtype=torch.float32) for part in parts])
        change = self._vote(sums)
        if ticket.leader and ticket.leader.outcome:
            change = ticket.leader.outcome.change

        self.outcome.change = change
        self.skipping = ticket.may_skip and bool(track.forecast) and change < self._cache.settings.threshold
        if not self.skipping:
            track.probe = probe
            track.forecast.make_room(ticket.sigma)

    def _side(self, call: Call, run: Run) -> Outputs:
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
                call = call.with_args(**{stream: self.track.forecast.advance(name, start, self._ticket.sigma)})
            else:
                self.residuals[name] = residual(start, value)
        return self._count(call, run, skip=False)
