"""What decides which model calls are computed."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from .spacing import Vector


class Repair(Enum):
    """What the next computed call can do about the error of the skipped ones."""

    NONE = auto()
    CORRECTION = auto()
    """It takes the error out of the latent, as far as an interpolation shows it."""
    CENTRING = auto()
    """It is made at the mean of the skipped latents, and so answers their fresh noise."""


@dataclass(frozen=True)
class Call:
    """One of a sampler's calls."""

    position: float
    """In steps: 2.5 is halfway through the third."""
    time: float
    """The share of noise in the latent."""
    place: float
    """On the clock over which velocities are forecast."""
    repair: Repair
    is_noisy: bool
    """Whether the sampler has been adding fresh noise."""


@dataclass(frozen=True)
class Miss:
    """How wrong the forecast for a computed call would have been."""

    errors: Vector
    """For each stream of each picture, as a share of the velocity."""
    trust: float
    """How much of the slope came true, from 0 to 1. It is low where the model jitters."""


class Pacing(Protocol):
    calls: int
    computed: int

    def is_due(self, call: Call) -> bool:
        """Return whether this call must be computed."""

    def skip(self, call: Call) -> None:
        """Take note that it was forecast."""

    def spend(self, call: Call, miss: Miss | None) -> None:
        """Take note that it was computed."""

    def end_stretch(self) -> None:
        """Take note that the next call does not continue the earlier ones."""
