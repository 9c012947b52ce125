"""Divides a sequence among ranks, and says which tokens each rank holds."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain, pairwise

import torch
from torch import Tensor

Span = tuple[int, int]
"""The start and the stop of a range."""
Parts = int | tuple[float, ...]
"""So many equal parts, or a weight for each part."""

_MAX_WAVES = 4
_QUERIES_A_WAVE = 1 << 16
"""The fewest, over all samples and heads. With fewer, a kernel leaves much of a large card idle."""


def _weights(parts: Parts) -> tuple[float, ...]:
    return (1.0,) * parts if isinstance(parts, int) else parts


@lru_cache(1024)
def shares(count: int, parts: Parts) -> tuple[int, ...]:
    """Divide `count` into whole shares, such that the last part to finish does so early.

    A part's weight is its speed. No share is empty unless `count` is less than the number of parts.
    """
    weights = _weights(parts)
    indices = range(len(weights))
    if count <= len(weights):
        return tuple(1 if part < count else 0 for part in indices)

    count_per_weight = (count - len(weights)) / sum(weights)
    sizes = [max(1, int(count_per_weight * weight)) for weight in weights]
    for _ in range(count - sum(sizes)):
        first_to_finish = min(indices, key=lambda part: (sizes[part] + 1) / weights[part])
        sizes[first_to_finish] += 1
    return tuple(sizes)


def spans(count: int, parts: Parts) -> list[Span]:
    """Return the consecutive ranges that `shares` divides `count` into."""
    return list(pairwise(accumulate(shares(count, parts), initial=0)))


def cut(tensor: Tensor, axis: int, pieces: Iterable[Span]) -> Tensor:
    """Return these ranges of an axis, joined. One range gives a view, and several give a copy."""
    views = [tensor.narrow(axis, start, stop - start) for start, stop in pieces]
    return views[0] if len(views) == 1 else torch.cat(views, axis)


def paste(whole: Tensor, joined: Tensor, axis: int, pieces: Sequence[Span]) -> None:
    """Copy `joined` into these ranges of `whole`, which is the reverse of `cut`."""
    chunks = joined.split([stop - start for start, stop in pieces], axis)
    for (start, stop), chunk in zip(pieces, chunks, strict=True):
        whole.narrow(axis, start, stop - start).copy_(chunk)


def count_before(index: int, pieces: Iterable[Span]) -> int:
    """Return how many of the positions in these ranges come before `index`."""
    return sum(min(max(index, start), stop) - start for start, stop in pieces)


def _segments(totals: Mapping[str, int], frame: int) -> Iterator[tuple[str, int]]:
    """Yield the kind and the length of each stretch of tokens that is split by itself."""
    for kind, total in totals.items():
        if frame:
            for _ in range(total // frame):
                yield kind, frame
        elif total:
            yield kind, total


class TokenShard:
    """The tokens of a sequence that one rank holds.

    Each kind of token is split by itself, so a rank keeps its tokens when text and picture merge
    into one stream.

    Blocks fail on an empty stream. So where a kind has fewer tokens than there are ranks, the spare
    ranks hold a copy of its last token, which `arrange` drops.
    """

    def __init__(self, totals: Mapping[str, int], ranks: Parts, rank: int, frame: int = 0) -> None:
        self.totals = totals
        """How many tokens of each kind the whole sequence has, in its order."""
        self.ranks = ranks
        self.rank = rank
        self.frame = frame
        """If it is not 0, each frame of so many tokens is split by itself too."""
        self.total = 0
        """The length of the whole sequence."""
        self.held: list[list[Span]] = [[] for _ in _weights(ranks)]
        """The ranges of the whole sequence that each rank holds."""
        self.lengths = dict.fromkeys(totals, 0)
        """How many tokens of each kind this rank holds."""

        for kind, length in _segments(totals, frame):
            for holder, (start, stop) in enumerate(spans(length, ranks)):
                start = min(start, stop - 1)  # a spare rank gets the last token
                self.held[holder].append((self.total + start, self.total + stop))
                if holder == rank:
                    self.lengths[kind] += stop - start
            self.total += length

        self.local_spans = self.held[rank]
        """The ranges that this rank holds."""
        self.counts = [sum(stop - start for start, stop in ranges) for ranges in self.held]
        """How many tokens each rank holds."""
        self.has_copies = sum(self.counts) > self.total
        self.in_order = len(self.local_spans) == 1 and not self.has_copies
        """Whether the ranks' shards, one after another, are the whole sequence."""

    def only(self, *kinds: str) -> "TokenShard":
        """Return this rank's shard of a sequence that has only these kinds of token."""
        totals = {kind: self.totals[kind] for kind in kinds}
        return TokenShard(totals, self.ranks, self.rank, self.frame)

    def of_frames(self, count: int) -> "TokenShard":
        """Return this rank's shard of a sequence of so many frames."""
        return TokenShard({"frames": count * self.frame}, self.ranks, self.rank, self.frame)

    def take(self, whole: Tensor, axis: int) -> Tensor:
        """Return this rank's tokens of the whole sequence."""
        return cut(whole, axis, self.local_spans)

    def put(self, whole: Tensor, local: Tensor, axis: int) -> None:
        """Copy this rank's tokens to their places in the whole sequence."""
        paste(whole, local, axis, self.local_spans)

    def position(self, index: int) -> int:
        """Return how many of this rank's tokens come before an index into the whole sequence."""
        return count_before(index, self.local_spans)

    def arrange(self, gathered: Tensor, axis: int) -> Tensor:
        """Put all ranks' tokens, given one rank after another, into the sequence's order."""
        if self.in_order:
            return gathered
        source_by_start: dict[int, Span] = {}
        offset = 0
        for start, stop in chain.from_iterable(self.held):
            source_by_start.setdefault(start, (offset, offset + stop - start))
            offset += stop - start
        return cut(gathered, axis, [source_by_start[start] for start in sorted(source_by_start)])

    def deal(self, whole: Tensor, axis: int) -> Tensor:
        """Return all ranks' tokens one rank after another, which is the reverse of `arrange`."""
        if self.in_order:
            return whole
        return cut(whole, axis, chain.from_iterable(self.held))


def ulysses_wave_count(tokens: int, heads: int) -> int:
    """Return in how many groups of heads Ulysses exchanges and attends.

    `heads` are those that one rank attends with, and `tokens` are counted over all samples.
    """
    full_waves = tokens * heads // _QUERIES_A_WAVE
    return max(min(_MAX_WAVES, heads, full_waves), 1)
