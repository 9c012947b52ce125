"""A model call as a host describes it, and as the run numbers it. Neither holds a tensor."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .schedule import Schedule

POSITIVE, NEGATIVE = (0,), (1,)
_IDLE_TURNS = 2  # after so many turns without a call, what was stored for it is dropped


def is_another_latent(x: Tensor, earlier: Tensor) -> bool:
    """A second call at one sigma moves a latent by far less than half of its size. It waits for the device."""
    return x.shape != earlier.shape or bool((x - earlier).norm() > 0.5 * x.norm())


class Constraints(NamedTuple):
    """What the user's patches, or the model itself, rule out."""

    patch: str = ""
    """The name of one that runs inside the model."""
    branches: str = ""
    """The name of one that must see the calls as the host makes them: in their order, and with their batches."""
    in_blocks: str = ""
    """The name of one that the host hands to each block, with the block's number and the sigma."""
    tokens: bool = False
    """Whether one may look across tokens."""
    between_blocks: bool = False
    """Whether something between the blocks may look at any token."""
    batch: str = ""
    """Why samples may depend on each other."""


class Label(NamedTuple):
    """What a host knows about a call."""

    sigma: float
    conditioning: Hashable = None
    view: Hashable = None
    """Tells apart passes over one conditioning, such as windows."""
    branches: tuple[int, ...] = POSITIVE
    grid: tuple[int, ...] = ()
    samples: int = 1
    """The picture has so many times the grid's tokens."""
    size: float = 0
    """In calls of the size that the host planned its memory for."""
    moves: bool = False
    """Whether it is a window, which takes the place of the last turn's windows if those have gone."""


@dataclass(frozen=True)
class ModelCall:
    key: int
    """Calls with one key continue each other from turn to turn."""
    place: int
    """The calls of one turn at one place differ only in their conditioning."""
    evaluation: int
    """A turn is one prediction that the sampler asks for. A step has one or more."""
    step: int
    sigma: float
    branches: tuple[int, ...]
    grid: tuple[int, ...]
    samples: int
    company: int
    """How many calls a turn is expected to have."""
    live: frozenset[int]
    """The keys whose stored tensors are kept. Every store drops the others."""
    spills: bool
    """Whether what is stored for it goes to RAM, since the device's planned room is taken."""


class _Stored(NamedTuple):
    evaluation: int
    size: float
    spills: bool


class Numbering:
    def __init__(self, sigmas: Sequence[float], company: int = 1, room: float = math.inf) -> None:
        """`room` is the sum of the labels' sizes that the host has planned for."""
        self._schedule, self._company, self._room = Schedule(sigmas), company, room * 1.001
        self._turn, self._sigma, self._predicted_at = 0, math.nan, math.nan
        self._first: Tensor | None = None
        self._ids: dict[Hashable, int] = {}
        self._seen, self._predictions, self._tiles = (
            Counter[Hashable](),
            Counter[Hashable](),
            Counter[Hashable](),
        )
        self._stored: dict[int, _Stored] = {}

    def end_evaluation(self) -> None:
        self._sigma = math.nan

    def predicting(self, sigma: float, x: Tensor) -> None:
        """The sampler asks for a prediction. Another at the same sigma may be Heun's next turn, or this turn's tile.

        The last turn tells which, by its number of tiles. If there is none to go by, the latent does.
        """
        if sigma == self._predicted_at and self._first is not None:
            tiles, done = self._tiles.get(x.shape), self._predictions[x.shape]
            if done < tiles if tiles else is_another_latent(x, self._first):
                self._predictions[x.shape] += 1
                return
        self._predicted_at, self._first, self._tiles, self._predictions = (
            sigma,
            x,
            self._predictions,
            Counter([x.shape]),
        )
        self.end_evaluation()

    def number(self, label: Label) -> ModelCall:
        """Like calls in one turn, as for tiles, are told apart by their order."""
        if label.sigma != self._sigma:
            self._sigma, self._turn, self._company = (
                label.sigma,
                self._turn + 1,
                self._seen.total() or self._company,
            )
            self._stored = {
                key: old
                for key, old in self._stored.items()
                if self._turn - old.evaluation <= _IDLE_TURNS
            }
            self._seen.clear()
        self._seen[label.conditioning, label.view] += 1
        place = self._id(label.view, self._seen[label.conditioning, label.view])
        key = self._id("key", label.conditioning, place)
        spills = self._stored.pop(key).spills if key in self._stored else not self._make_room(label)
        self._stored[key] = _Stored(self._turn, label.size, spills)
        return ModelCall(
            key, place, self._turn, self._schedule.step(label.sigma), label.sigma, label.branches, label.grid,
            label.samples, max(self._company, self._seen.total()), frozenset(self._stored), spills,
        )  # fmt: skip

    def _id(self, *what: Hashable) -> int:
        return self._ids.setdefault(what, len(self._ids))

    def _make_room(self, label: Label) -> bool:
        earlier = [
            key for key, old in self._stored.items() if label.moves and old.evaluation < self._turn
        ]
        while (
            label.size + sum(old.size for old in self._stored.values() if not old.spills)
            > self._room
        ):
            if not earlier:
                return False
            del self._stored[earlier.pop(0)]
        return True
