"""Describes a model call as the host labels it, and as the run numbers it. Neither holds a tensor.

An *evaluation* is one prediction that the sampler asks for. A step has one or more evaluations, and
an evaluation has one or more model calls: for its CFG branches, tiles or context windows.
"""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Size, Tensor

from .schedule import Schedule

# The `branches` of a call that computes only one CFG branch.
POSITIVE = (0,)
NEGATIVE = (1,)

_MAX_IDLE_EVALUATIONS = 2
"""After so many evaluations without a call, what was stored for its key is dropped."""
_ROUNDING_SLACK = 1.001
"""Keeps rounding from making sizes that just fill the planned memory overflow it."""


def is_another_latent(x: Tensor, earlier: Tensor) -> bool:
    """Return whether `x` is another latent than `earlier`, such as another tile.

    A second call at one sigma moves a latent by far less than half of its norm. The comparison
    waits for the device.
    """
    return x.shape != earlier.shape or bool((x - earlier).norm() > 0.5 * x.norm())


class Constraints(NamedTuple):
    """What the user's patches, or the model itself, rule out. An empty text means no constraint."""

    patch: str = ""
    """The name of a patch that runs inside the model."""
    branches: str = ""
    """The name of a patch that must see the host's calls in their order and with their batches."""
    in_blocks: str = ""
    """The name of a patch that the host hands to each block, with its number and the sigma."""
    tokens: bool = False
    """Whether a patch may look across tokens."""
    between_blocks: bool = False
    """Whether something between the blocks may look at any token."""
    batch: str = ""
    """Why the samples of a batch may depend on each other."""


class CallLabel(NamedTuple):
    """What a host knows about a model call."""

    sigma: float
    conditioning: Hashable = None
    view: Hashable = None
    """Tells apart several passes over one conditioning, such as context windows."""
    branches: tuple[int, ...] = POSITIVE
    """The CFG branches in the call's batch."""
    grid: tuple[int, ...] = ()
    """How many tokens the picture has along each of its axes."""
    samples: int = 1
    """The picture has so many times the grid's tokens."""
    size: float = 0
    """The call's size, where 1 is the size that the host planned its memory for."""
    moves: bool = False
    """Whether it is a window, which may take the memory of earlier evaluations' windows."""


@dataclass(frozen=True)
class ModelCall:
    """A model call with its place in the run, which all optimizations share."""

    key: int
    """Calls with the same key continue each other from evaluation to evaluation."""
    place: int
    """The calls of one evaluation at the same place differ only in their conditioning."""
    evaluation: int
    step: int
    sigma: float
    branches: tuple[int, ...]
    grid: tuple[int, ...]
    samples: int
    expected_calls: int
    """How many calls an evaluation is expected to have."""
    live: frozenset[int]
    """The keys whose stored tensors are kept. Every store drops the others."""
    spills: bool
    """Whether what is stored for it goes to RAM, since the device's planned memory is taken."""


class _LiveKey(NamedTuple):
    last_evaluation: int
    size: float
    spills: bool


class CallNumbering:
    """Numbers the model calls of one run, and decides for which of them tensors stay stored."""

    def __init__(
        self, sigmas: Sequence[float], expected_calls: int = 1, room: float = math.inf
    ) -> None:
        """`room` is the sum of the labels' sizes that the host has planned device memory for."""
        self._schedule = Schedule(sigmas)
        self._expected_calls = expected_calls
        self._capacity = room * _ROUNDING_SLACK
        self._ids: dict[Hashable, int] = {}
        self._live: dict[int, _LiveKey] = {}

        self._evaluation = 0
        self._sigma = math.nan
        """The open evaluation's sigma. NaN equals no sigma, so the next call opens a new one."""
        self._call_counts: Counter[Hashable] = Counter()
        """This evaluation's calls, by their conditioning and view."""

        self._prediction_sigma = math.nan
        self._first_latent: Tensor | None = None
        self._tile_counts: Counter[Size] = Counter()
        """This evaluation's predictions, by the shape of their latent."""
        self._previous_tile_counts: Counter[Size] = Counter()

    def end_evaluation(self) -> None:
        """Make the next call open a new evaluation, even at the same sigma."""
        self._sigma = math.nan

    def begin_prediction(self, sigma: float, x: Tensor) -> None:
        """Note that the sampler asks for a prediction of the latent `x`."""
        if self._is_next_tile(sigma, x):
            self._tile_counts[x.shape] += 1
            return
        self._prediction_sigma = sigma
        self._first_latent = x
        self._previous_tile_counts = self._tile_counts
        self._tile_counts = Counter([x.shape])
        self.end_evaluation()

    def _is_next_tile(self, sigma: float, x: Tensor) -> bool:
        """Return whether a prediction belongs to the open evaluation.

        A second one at the same sigma may be a tile, or Heun's next evaluation. The previous
        evaluation tells which, by its number of tiles. If there is none to go by, the latent does.
        """
        if sigma != self._prediction_sigma or self._first_latent is None:
            return False
        expected_tiles = self._previous_tile_counts[x.shape]
        if expected_tiles:
            return self._tile_counts[x.shape] < expected_tiles
        return is_another_latent(x, self._first_latent)

    def number(self, label: CallLabel) -> ModelCall:
        """Number the next call. Like calls in one evaluation, such as tiles, go by their order."""
        if label.sigma != self._sigma:
            self._begin_evaluation(label.sigma)

        self._call_counts[label.conditioning, label.view] += 1
        occurrence = self._call_counts[label.conditioning, label.view]
        place = self._id_of(label.view, occurrence)
        key = self._id_of("key", label.conditioning, place)

        # Removing and adding a key keeps `_live` ordered by last use.
        earlier = self._live.pop(key, None)
        spills = earlier.spills if earlier else not self._make_room(label)
        self._live[key] = _LiveKey(self._evaluation, label.size, spills)

        return ModelCall(
            key=key,
            place=place,
            evaluation=self._evaluation,
            step=self._schedule.step(label.sigma),
            sigma=label.sigma,
            branches=label.branches,
            grid=label.grid,
            samples=label.samples,
            expected_calls=max(self._expected_calls, self._call_counts.total()),
            live=frozenset(self._live),
            spills=spills,
        )

    def _begin_evaluation(self, sigma: float) -> None:
        self._sigma = sigma
        self._evaluation += 1
        self._expected_calls = self._call_counts.total() or self._expected_calls
        self._call_counts.clear()
        self._live = {
            key: entry
            for key, entry in self._live.items()
            if self._evaluation - entry.last_evaluation <= _MAX_IDLE_EVALUATIONS
        }

    def _id_of(self, *identity: Hashable) -> int:
        return self._ids.setdefault(identity, len(self._ids))

    def _make_room(self, label: CallLabel) -> bool:
        """Return whether a new key fits on the device. A moving window evicts older keys to fit."""
        evictable = []
        if label.moves:
            evictable = [
                key for key, entry in self._live.items() if entry.last_evaluation < self._evaluation
            ]
        while label.size + self._size_on_device() > self._capacity:
            if not evictable:
                return False
            del self._live[evictable.pop(0)]
        return True

    def _size_on_device(self) -> float:
        return sum(entry.size for entry in self._live.values() if not entry.spills)
