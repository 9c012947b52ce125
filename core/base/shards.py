"""Which rows of a sequence each rank holds."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import torch
from torch import Tensor

Span = tuple[int, int]
Parts = int | tuple[float, ...]
"""So many equal parts, or a weight for each."""
_MOST_WAVES = 4
_QUERIES_A_WAVE = (
    1 << 16
)  # over its samples and heads. With fewer, a kernel leaves much of a large card idle.


def _weights(parts: Parts) -> tuple[float, ...]:
    return (1.0,) * parts if isinstance(parts, int) else parts


@lru_cache(1024)
def shares(count: int, parts: Parts) -> tuple[int, ...]:
    """Whole shares of `count` such that the last to finish is early. None is empty unless `count` is too small."""
    weights = _weights(parts)
    if count <= len(weights):
        return tuple(int(part < count) for part in range(len(weights)))
    each = (count - len(weights)) / sum(weights)
    found = [max(1, int(each * weight)) for weight in weights]
    for _ in range(count - sum(found)):
        found[min(range(len(found)), key=lambda part: (found[part] + 1) / weights[part])] += 1
    return tuple(found)


def spans(count: int, parts: Parts) -> list[Span]:
    return list(pairwise(accumulate(shares(count, parts), initial=0)))


def cut(tensor: Tensor, axis: int, pieces: Iterable[Span]) -> Tensor:
    """A view, if there is one piece."""
    views = [tensor.narrow(axis, start, stop - start) for start, stop in pieces]
    return views[0] if len(views) == 1 else torch.cat(views, axis)


def paste(whole: Tensor, own: Tensor, axis: int, pieces: Sequence[Span]) -> None:
    """The reverse of `cut`."""
    for (start, stop), piece in zip(
        pieces, own.split([stop - start for start, stop in pieces], axis), strict=True
    ):
        whole.narrow(axis, start, stop - start).copy_(piece)


def before(place: int, pieces: Iterable[Span]) -> int:
    """How much of the pieces comes before `place`."""
    return sum(min(max(place, start), stop) - start for start, stop in pieces)


class TokenShard:
    """Each kind of token is split by itself, so a rank keeps its rows when text and picture merge into one stream.

    Blocks fail on an empty stream. So where a kind has fewer tokens than there are ranks, the spare ranks hold a copy
    of its last token, which `arrange` drops.
    """

    def __init__(self, totals: Mapping[str, int], ranks: Parts, rank: int, frame: int = 0) -> None:
        """With a `frame` of so many tokens, each frame is split by itself too."""
        self.totals, self.ranks, self.rank, self.frame = totals, ranks, rank, frame
        self.total = 0
        self.held: list[list[Span]] = [[] for _ in _weights(ranks)]
        self.lengths = dict.fromkeys(totals, 0)
        pieces = [
            (kind, frame or n)
            for kind, n in totals.items()
            for _ in range(n // frame if frame else 1)
        ]
        for kind, count in pieces:
            for holder, (start, stop) in enumerate(spans(count, ranks) if count else []):
                start = min(start, stop - 1)
                self.held[holder].append((self.total + start, self.total + stop))
                if holder == rank:
                    self.lengths[kind] += stop - start
            self.total += count
        self.mine = self.held[rank]
        self.counts = [sum(stop - start for start, stop in held) for held in self.held]
        self.has_copies = sum(self.counts) > self.total
        self.in_order = len(self.mine) == 1 and not self.has_copies

    def only(self, *kinds: str) -> "TokenShard":
        return TokenShard(
            {kind: self.totals[kind] for kind in kinds}, self.ranks, self.rank, self.frame
        )

    def of_frames(self, count: int) -> "TokenShard":
        return TokenShard({"frames": count * self.frame}, self.ranks, self.rank, self.frame)

    def take(self, whole: Tensor, axis: int) -> Tensor:
        return cut(whole, axis, self.mine)

    def put(self, whole: Tensor, own: Tensor, axis: int) -> None:
        paste(whole, own, axis, self.mine)

    def position(self, row: int) -> int:
        """How many of this rank's rows come before `row`."""
        return before(row, self.mine)

    def arrange(self, dealt: Tensor, axis: int) -> Tensor:
        """From every rank's rows, one rank after another, to the sequence's own order."""
        if self.in_order:
            return dealt
        places: dict[int, Span] = {}
        offset = 0
        for start, stop in (span for held in self.held for span in held):
            places.setdefault(start, (offset, offset + stop - start))
            offset += stop - start
        return cut(dealt, axis, [places[start] for start in sorted(places)])

    def deal(self, whole: Tensor, axis: int) -> Tensor:
        """The reverse of `arrange`."""
        return (
            whole
            if self.in_order
            else cut(whole, axis, [span for held in self.held for span in held])
        )


def waves_for(rows: int, heads: int) -> int:
    """Ulysses' groups of heads, for a rank that attends with so many heads, to so many tokens of all samples."""
    return max(min(_MOST_WAVES, heads, rows * heads // _QUERIES_A_WAVE), 1)
