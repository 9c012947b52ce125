"""The interface between the forecaster and what decides which model calls are computed.

A *stride* goes from one computed call to the next, or to the end of the run.
"""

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
class SamplerCall:
    """One prediction that a sampler asks for."""

    position: float
    """Where it lies in the schedule, in steps: 2.5 is halfway through the third."""
    time: float
    """The flow time, which is the share of noise in the latent."""
    clock: float
    """Where it lies on the `forecast_clock`."""
    repair: Repair
    is_noisy: bool
    """Whether the sampler has been adding fresh noise."""


@dataclass(frozen=True)
class ForecastMiss:
    """How wrong the forecast for a computed call would have been."""

    by_stream: Vector
    """The error for each stream of each picture, as a share of the velocity."""
    trust: float
    """How much of the slope came true, from 0 to 1. It is low where the model jitters."""


class Pacing(Protocol):
    """Decides which of a run's calls are computed, and counts them."""

    calls: int
    computed: int

    def must_compute(self, call: SamplerCall) -> bool:
        """Return whether this call must be computed."""

    def record_skipped(self, call: SamplerCall) -> None:
        """Take note that a call was forecast."""

    def record_computed(self, call: SamplerCall, miss: ForecastMiss | None) -> None:
        """Take note that a call was computed. It has no miss if nothing could have forecast it."""

    def end_segment(self) -> None:
        """Take note that the next call does not continue the earlier ones."""
