"""DBPrune as a layer on the seam.

Each block's input is compared with its input when it last ran. If the two are close, the block adds a forecast of its
own residual. Whatever is added between blocks (ControlNet, VACE, adapters) therefore stays live.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from torch import Tensor, nn

from ...base.extrapolation import POINTS, Forecast, residual, stored
from ...models.block_hooks import BlockCall, BlockHook, Outputs, RunBlock
from ...models.spec import ModelSpec
from .ledger import Outcome, Ticket
from .measure import Vote, relative, sums
from .settings import DBPruneSettings

T = TypeVar("T")
_RELAX_AFTER, _RELAX_BY, _RELAX_UP_TO = 5, 1.25, 2.0


@dataclass
class _Block:
    """What one key remembers of one block."""

    forecast: Forecast
    totals: dict[str, int]
    cost: float
    """The bytes that it may come to, counted over all ranks so that they keep the same blocks as one process."""
    probe: list[Tensor] = field(default_factory=list)


class DBPrune:
    """The stored tensors of one sampling run."""

    def __init__(self, settings: DBPruneSettings, spec: ModelSpec, model: nn.Module) -> None:
        self.settings, self.spec = settings, spec
        self.middle = settings.prunable(len(spec.blocks(model)))
        self._tracks: dict[tuple[int, int, int], dict[int, _Block]] = {}

    def skips(self, block: nn.Module) -> bool:
        """Never known before the block is reached."""
        return False

    def reads(self, call: BlockCall) -> bool:
        """Whether it looks at what this block gives."""
        return self.settings.can_skip

    def evaluate(
        self, ticket: Ticket, model: Callable[[list[BlockHook]], T], vote: Vote = relative
    ) -> T:
        """Calls `model` with the layers to put on its seam, and fills in `ticket.outcome`.

        Where the ticket allows skips it votes once for every block that may be pruned, and otherwise never.
        """
        limit = self.settings.memory_gb * 2**30
        blocks = self._tracks.pop(ticket.key, {})
        costs = {
            key: sum(block.cost for block in theirs.values())
            for key, theirs in self._tracks.items()
        }
        others, share = 0.0, limit / ticket.company
        for key, cost in reversed(
            costs.items()
        ):  # this call is taken to need at most twice another's
            if ticket.keeps(key) and others + cost + min(share, 2 * cost) <= limit * 1.000001:
                others += cost
            else:
                del self._tracks[key]
        layer = _Pass(self, ticket, blocks, min(share, limit * 1.000001 - others), vote)
        result = model([layer])
        layer.abstain(math.inf)
        self._tracks[ticket.key], ticket.outcome = layer.blocks, layer.outcome
        every = [block for blocks in self._tracks.values() for block in blocks.values()]
        layer.outcome.held = sum(
            tensor.nbytes for block in every for tensor in (*block.probe, *block.forecast.tensors)
        )
        return result


class _Pass:
    """The layer for one model call."""

    def __init__(
        self, cache: DBPrune, ticket: Ticket, earlier: dict[int, _Block], room: float, vote: Vote
    ) -> None:
        self._settings, self._family, self._ticket, self._vote = (
            cache.settings,
            cache.spec,
            ticket,
            vote,
        )
        self._ahead, self._earlier, self._room = list(cache.middle), earlier, room
        self.blocks: dict[int, _Block] = {}
        self.outcome = Outcome()

    def abstain(self, before: float) -> None:
        """Keeps the ranks' votes in step where a patch has left blocks out."""
        while self._ahead and self._ahead[0] < before:
            self._change(self._ahead.pop(0), None)

    def __call__(self, call: BlockCall, run: RunBlock) -> Outputs:
        self.outcome.blocks_run += call.stage.role != "prelude"
        if call.stage.role != "main" or call.index not in self._ahead:
            return run(call)
        self.abstain(call.index)
        settings, ticket, tokens = self._settings, self._ticket, call.split(call.args)
        probe = [
            part[..., :: settings.subsample] for part in self._family.probed(tokens, call.args)
        ]
        block = self._admit(call, tokens)
        total = (
            sums(probe, block.probe, settings.important_tokens)
            if block and ticket.threshold
            else None
        )
        change = self._change(self._ahead.pop(0), total)
        if block is None:
            return run(call)
        if block.forecast and change < self._threshold():
            self.outcome.skipped.append(call.index)
            self.outcome.blocks_run, self.outcome.blocks_skipped = (
                self.outcome.blocks_run - 1,
                len(self.outcome.skipped),
            )
            advance = block.forecast.advance
            ends = {
                kind: advance(kind, x, ticket.call.sigma, settings.is_residual(kind))
                for kind, x in tokens.items()
            }
            return {**call.unchanged(), **call.join(ends)}

        block.forecast.make_room(ticket.call.sigma)
        block.probe = []  # freed before the new one is made; blocks may work in place, hence the copies
        block.probe = (
            [] if ticket.leader else [stored(part.clone(), ticket.in_ram) for part in probe]
        )
        starts = {kind: x.clone() for kind, x in tokens.items() if settings.is_residual(kind)}
        outputs = run(call)
        block.forecast.add(
            ticket.call.sigma,
            {kind: residual(starts.get(kind), x) for kind, x in call.split(outputs).items()},
        )
        return outputs

    def _admit(self, call: BlockCall, tokens: dict[str, Tensor]) -> _Block | None:
        """The block's store, unless the memory limit leaves it none."""
        settings, block = self._settings, self._earlier.pop(call.index, None)
        if not settings.can_skip:
            return None
        if block is None or block.totals != call.totals:
            size = sum(
                x.nbytes / x.shape[-2] * call.totals[kind]
                for kind, x in tokens.items()
                if x.numel()
            )
            cost = size * (POINTS[settings.forecast] + 1 / settings.subsample)
            block = _Block(
                Forecast(settings.forecast, self._ticket.in_ram), dict(call.totals), cost
            )
        if block.cost > self._room:
            limit = f"memory_gb is {settings.memory_gb:g}, which has no room for some blocks, so those always ran."
            self.outcome.notice = f"{limit} Raise it, and set store to ram if the card is full."
            return None
        self._room -= block.cost
        self.blocks[call.index] = block
        return block

    def _change(self, index: int, total: Tensor | None) -> float:
        own = self._vote(total) if self._ticket.threshold else math.nan
        change = self.outcome.changes[index] = self._ticket.going_by(index, own)
        return change

    def _threshold(self) -> float:
        given = self._ticket.threshold
        first = [change for change in self.outcome.changes.values() if 0 < change < math.inf][
            :_RELAX_AFTER
        ]
        if not self._settings.relax or len(first) < _RELAX_AFTER:
            return given
        relaxed = _RELAX_BY * statistics.fmean(first)
        return relaxed if given < relaxed < _RELAX_UP_TO * given else given
