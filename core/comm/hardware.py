"""A machine's devices and links, as they have been measured.

The field names of `Card`, `Link` and `Rates` are keys in users' devices.json.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

USABLE_MEMORY_SHARE = 0.9
"""The share of a device's memory that a model and its work may have."""

_EQUAL_SPEED_SHARE = 0.85  # a card this near to the fastest counts as equally fast
_SPEED_STEPS = 20


@dataclass(frozen=True)
class Card:
    """The measurements of one entry of `devices`. Several entries may name one device."""

    device: str
    memory: float
    """The device's total bytes."""
    alone: float
    """Operations a second, with the device to itself."""
    together: float
    """Operations a second while all entries work, which is less where they share a device."""
    upload: float
    """Bytes a second from RAM, for weights that don't fit."""


@dataclass(frozen=True)
class Link:
    """The measurements of the connection between two ranks."""

    bandwidth: float
    """Bytes a second, each way at once."""
    latency: float
    """The seconds that a tiny exchange takes."""


class Rates(NamedTuple):
    """The operations a second of a model's own kernels on a card, relative to a plain matmul's."""

    linear: float = 1
    attention: float = 1
    ring: float = 1
    """Ring attention with its merging.

    It is 0 where the kernel gives no log-sum-exp, so that a ring must first gather all keys.
    """


@dataclass(frozen=True)
class Machine:
    """The devices that a run may use, in order. A layout of `count` ranks takes the first ones."""

    cards: tuple[Card, ...]
    links: tuple[Link, ...]
    """The link from each card to the next."""
    rates: tuple[Rates, ...] = ()
    """The rates of each card."""

    def slowest_rates(self, count: int) -> Rates:
        """Return the lowest rate of each kernel among the first `count` cards."""
        rates_by_kernel = zip(*self.rates[:count], strict=True)
        return Rates(*(min(rates) for rates in rates_by_kernel))

    def flops(self, count: int) -> list[float]:
        """Return the operations a second of the first `count` cards, while the others rest.

        Entries for one device get equal shares of it.
        """
        device_flops: defaultdict[str, float] = defaultdict(float)
        for card in self.cards:
            device_flops[card.device] += card.together
        working = self.cards[:count]
        ranks_on = Counter(card.device for card in working)
        return [
            min(card.alone, device_flops[card.device] / ranks_on[card.device]) for card in working
        ]

    def with_speeds(self, speeds: Sequence[float]) -> "Machine":
        """Return the machine with the user's relative speeds, if any, in place of measured ones."""
        if not speeds:
            return self
        fastest = max(self.flops(len(self.cards)))
        cards = tuple(
            replace(card, alone=fastest * speed, together=fastest)
            for card, speed in zip(self.cards, speeds, strict=True)
        )
        return replace(self, cards=cards)

    def speeds(self, count: int) -> tuple[float, ...]:
        """Return the speeds of the first `count` cards, relative to the fastest of them."""
        all_flops = self.flops(count)
        return tuple(_coarse_speed(flops, max(all_flops)) for flops in all_flops)


def _coarse_speed(flops: float, fastest: float) -> float:
    """Return a relative speed in coarse steps, so that noise does not make like cards unequal."""
    if flops > _EQUAL_SPEED_SHARE * fastest:
        return 1.0
    return max(round(_SPEED_STEPS * flops / fastest), 1) / _SPEED_STEPS
