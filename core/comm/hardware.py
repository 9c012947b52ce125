"""A machine's devices and links, as they have been measured."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

USABLE = 0.9
"""The share of a device's memory that a model and its work may have."""


_ALIKE = 0.85


@dataclass(frozen=True)
class Card:
    """One entry of `devices`."""

    device: str
    memory: float
    alone: float
    """Operations a second, with the device to itself."""
    together: float
    """The same while all entries work, which is less where they share a device."""
    upload: float
    """Bytes a second from RAM, for weights that don't fit."""


@dataclass(frozen=True)
class Link:
    bandwidth: float
    """Bytes a second, each way at once."""
    latency: float


class Rates(NamedTuple):
    """How fast a model's own kernels are on a card, in times a plain product's operations a second."""

    linear: float = 1
    attention: float = 1
    ring: float = 1
    """With the merging. It is 0 where the kernel gives no log-sum-exp, so that a ring must first gather all keys."""


@dataclass(frozen=True)
class Machine:
    cards: tuple[Card, ...]
    links: tuple[Link, ...]
    """From each card to the next."""
    rates: tuple[Rates, ...] = ()
    """For each card."""

    def slowest_rates(self, count: int) -> Rates:
        return Rates(*map(min, zip(*self.rates[:count], strict=True)))

    def flops(self, count: int) -> list[float]:
        """Of the first cards, while the others rest. Entries for one device count as equal."""
        sharers, total = Counter(card.device for card in self.cards[:count]), Counter[str]()
        for card in self.cards:
            total[card.device] += card.together  # type: ignore[assignment]
        return [
            min(card.alone, total[card.device] / sharers[card.device])
            for card in self.cards[:count]
        ]

    def with_speeds(self, speeds: Sequence[float]) -> "Machine":
        """The user's, if there are any, in place of the measured ones."""
        best = max(self.flops(len(self.cards)))
        given = (
            replace(card, alone=best * own, together=best)
            for card, own in zip(self.cards, speeds, strict=True)
        )
        return replace(self, cards=tuple(given)) if speeds else self

    def speeds(self, count: int) -> tuple[float, ...]:
        """Relative, and in coarse steps, so that the noise of measuring does not make like cards unequal."""
        flops = self.flops(count)
        return tuple(
            1.0 if own > _ALIKE * max(flops) else max(round(20 * own / max(flops)), 1) / 20
            for own in flops
        )
