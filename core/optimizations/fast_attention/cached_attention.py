"""DiTFastAttn: a window plus the residual of the last full step, the last step's result, or the positive's result.

Only the picture's queries are spared. Text, sound and references always attend in full.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...attention.window import Attend, Picture, window_for
from ...base.extrapolation import stored
from ...base.shards import Span, before
from ...models.spec import ModelSpec
from ...parallel.attention_routing import Asked
from .plan import BOTH, CHOICES, FULL, REUSE, SHARE, WINDOW
from .scheduling import Order

_NO_WINDOW = (
    "A window sees all of the text and the references. In some blocks it would have cost more than it saves, "
    "so those attended in full."
)


def picture_in(
    spec: ModelSpec, model: nn.Module, asked: Asked, grid: tuple[int, ...]
) -> Picture | None:
    """None if the keys have no room for it."""
    assert asked.call
    counts, size = [asked.call.totals.get(kind, 0) for kind in spec.tokens], math.prod(grid)
    total = sum(counts)
    start = (
        spec.picture(model, asked.call.args, total, size) if spec.picture else total - counts[-1]
    )
    start, total = start + asked.prefix * (start >= 0), total + asked.prefix + asked.suffix
    return Picture(grid, start, total) if grid and 0 <= start <= total - size else None


class Question(NamedTuple):
    """One block's self-attention, for some heads. k and v are the whole sequence's, in its order."""

    block: int
    picture: Picture
    rows: Sequence[Span]
    """Those that q has."""
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    attend: Attend

    @property
    def own(self) -> slice:
        """The picture's rows in q."""
        return slice(before(self.picture.start, self.rows), before(self.picture.stop, self.rows))

    @property
    def span(self) -> Span:
        """The same, among the picture's tokens."""
        start = next(
            (max(a - self.picture.start, 0) for a, b in self.rows if b > self.picture.start), 0
        )
        return start, start + self.own.stop - self.own.start

    def full(self) -> Tensor:
        return self.attend(self.q, self.k, self.v, self.mask)

    def windowed(self, share: float) -> tuple[Tensor, int]:
        """Also says how many pairs of a query and a key that took."""
        window = window_for(self.picture, share, self.span, self.q.device)
        return window(self.q[:, self.own], self.k, self.v, self.mask, self.attend), window.pairs

    def window_share(self, share: float) -> float:
        """Of the whole picture's full attention."""
        size = self.picture.stop - self.picture.start
        return window_for(self.picture, share, (0, size), self.q.device).pairs / (
            size * self.picture.total
        )

    def around(self, picture: Tensor) -> Tensor:
        """A new tensor, with the other queries' results in their places."""
        others = torch.cat([self.q[:, : self.own.start], self.q[:, self.own.stop :]], 1)
        others = self.attend(others, self.k, self.v, self.mask) if others.shape[1] else others
        return torch.cat([others[:, : self.own.start], picture, others[:, self.own.start :]], 1)


class _Stored(NamedTuple):
    value: Tensor
    step: int
    evaluation: int


@dataclass
class _Kept:
    output: _Stored | None = None
    residual: _Stored | None = None


@dataclass
class _Track:
    bands: int
    blocks: dict[Hashable, _Kept] = field(default_factory=dict)


class CachedAttention:
    """One process's stored tensors, for one sampling run."""

    def __init__(self) -> None:
        self._tracks: dict[Hashable, _Track] = {}
        self.work: Counter[str] = Counter()
        """In pairs of a query and a key: `full` attention's, those `saved`, and those that each choice stood in for."""
        self.notices: dict[str, None] = {}

    @property
    def held(self) -> int:
        every = (kept for track in self._tracks.values() for kept in track.blocks.values())
        tensors = {
            id(one.value): one.value
            for kept in every
            for one in (kept.output, kept.residual)
            if one
        }
        return sum(tensor.nbytes for tensor in tensors.values())

    def begin(self, order: Order, bands: int) -> None:
        self._tracks = {key: old for key, old in self._tracks.items() if key in order.call.live}
        old = self._tracks.get(order.call.key)
        self._tracks[order.call.key] = _Track(
            bands, old.blocks if old and old.bands == bands else {}
        )

    def __call__(self, order: Order, asked: Question) -> Tensor:
        task, own, (batch, _, heads, _) = order.tasks[asked.block], asked.own, asked.q.shape
        if own.start == own.stop:
            return asked.full()
        if task.pays_under < 1 and asked.window_share(order.window) >= task.pays_under:
            task, self.notices[_NO_WINDOW] = task.without_window(), None
        slot, pairs = (asked.block, asked.span), (own.stop - own.start) * asked.picture.total
        kept, theirs = self._tracks[order.call.key].blocks.setdefault(slot, _Kept()), _Kept()
        if task.choice in (SHARE, BOTH) and order.leader in self._tracks:
            theirs = self._tracks[order.leader].blocks.get(slot, theirs)

        def here(one: _Stored) -> Tensor:
            return one.value.to(asked.q.device, non_blocking=True)

        def keep(value: Tensor) -> _Stored:
            return _Stored(stored(value, order.in_ram), order.call.step, order.call.evaluation)

        if task.choice == REUSE and kept.output and kept.output.step >= task.since:
            done, spent, result = REUSE, 0, asked.around(here(kept.output))
        elif theirs.output and theirs.output.evaluation == order.call.evaluation:
            done, spent, result = SHARE, 0, asked.around(here(theirs.output))
            kept.output = theirs.output
            if theirs.residual and theirs.residual.evaluation == order.call.evaluation:
                kept.residual = theirs.residual
        elif task.choice in (WINDOW, BOTH) and kept.residual and kept.residual.step >= task.since:
            done, (picture, spent) = WINDOW, asked.windowed(order.window)
            result = asked.around(picture.add_(here(kept.residual)))
            kept.output = keep(picture) if task.keeps_output else None
        else:
            kept.output = kept.residual = None
            done, spent, result = FULL, pairs, asked.full()
            if task.keeps_residual:
                picture, more = asked.windowed(order.window)
                kept.residual, spent = (
                    keep(torch.sub(result[:, own], picture, out=picture)),
                    spent + more,
                )
            if task.keeps_output:  # a patch may change the result in place
                kept.output = keep(result[:, own].clone(memory_format=torch.contiguous_format))
        self.work["saved"] += (pairs - spent) * batch * heads
        self.work[CHOICES[done]] += pairs * batch * heads * (done != FULL)
        return result
