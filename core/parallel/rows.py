"""Which rows of a sequence each rank holds."""

from collections.abc import Mapping
from itertools import accumulate, pairwise

import torch
from torch import Tensor

Span = tuple[int, int]


def shares(count: int, parts: int) -> list[int]:
    """`count` in `parts` whole shares that differ by one at most, the larger first."""
    return [count // parts + (part < count % parts) for part in range(parts)]


def spans(count: int, parts: int) -> list[Span]:
    return list(pairwise(accumulate(shares(count, parts), initial=0)))


def _cut(tensor: Tensor, axis: int, pieces: list[Span]) -> Tensor:
    views = [tensor.narrow(axis, start, stop - start) for start, stop in pieces]
    return views[0] if len(views) == 1 else torch.cat(views, axis)


class Rows:
    """Each kind of token is split by itself, so a rank keeps its rows when text and picture merge into one stream.

    Blocks fail on an empty stream. So where a kind has fewer tokens than there are ranks, the spare ranks hold a copy
    of its last token, which `arrange` drops.
    """

    def __init__(self, totals: Mapping[str, int], ranks: int, rank: int) -> None:
        self.totals, self.ranks, self.rank = totals, ranks, rank
        self.total = 0
        self.held: list[list[Span]] = [[] for _ in range(ranks)]
        self.lengths = dict.fromkeys(totals, 0)
        for kind, count in totals.items():
            for holder, (start, stop) in enumerate(spans(count, ranks) if count else []):
                start = min(start, stop - 1)
                self.held[holder].append((self.total + start, self.total + stop))
                if holder == rank:
                    self.lengths[kind] = stop - start
            self.total += count
        self.mine = self.held[rank]
        self.counts = [sum(stop - start for start, stop in held) for held in self.held]
        self.has_copies = sum(self.counts) > self.total
        self.in_order = len(self.mine) == 1 and not self.has_copies

    def only(self, *kinds: str) -> "Rows":
        return Rows({kind: self.totals[kind] for kind in kinds}, self.ranks, self.rank)

    def take(self, whole: Tensor, axis: int) -> Tensor:
        """This rank's rows: a view, if they lie together."""
        return _cut(whole, axis, self.mine)

    def put(self, whole: Tensor, own: Tensor, axis: int) -> None:
        pieces = own.split([stop - start for start, stop in self.mine], axis)
        for (start, stop), piece in zip(self.mine, pieces, strict=True):
            whole.narrow(axis, start, stop - start).copy_(piece)

    def position(self, row: int) -> int:
        """How many of this rank's rows come before `row`."""
        return sum(min(max(row, start), stop) - start for start, stop in self.mine)

    def arrange(self, dealt: Tensor, axis: int) -> Tensor:
        """From every rank's rows, one rank after another, to the sequence's own order."""
        if self.in_order:
            return dealt
        places: dict[int, Span] = {}
        offset = 0
        for start, stop in (span for held in self.held for span in held):
            places.setdefault(start, (offset, offset + stop - start))
            offset += stop - start
        return _cut(dealt, axis, [places[start] for start in sorted(places)])

    def deal(self, whole: Tensor, axis: int) -> Tensor:
        """The reverse of `arrange`."""
        return whole if self.in_order else _cut(whole, axis, [span for held in self.held for span in held])
