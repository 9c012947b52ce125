"""Decides whether a model gains from int8, and from having its LoRAs baked in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

AUTO = "auto"
INT8 = "int8"
SAME = "same"
PRECISIONS = AUTO, INT8, SAME
MAX_LAYER_ERROR = 0.02
"""The most that int8 may change a layer's typical weight. Rounding to fp8 changes it by 0.027."""
_MIN_SPEEDUP = 1.1
_MIN_SPEEDUP_TO_ADVISE = 1.25
"""A step is more than its matrix products, so a layer must gain more than a user would notice."""


@dataclass(frozen=True)
class Candidate:
    """A model that might be baked, on the card that runs it."""

    model_bytes: float
    int8_bytes: float
    """Its size with all suitable layers in int8."""
    usable_bytes: float
    """The card's memory for weights. It is not the free memory, so the choice never wavers."""
    has_loras: bool
    why_no_int8: str
    """A clause, or "" if some layers could be stored in int8."""
    int8_speedup: Callable[[], float | None]
    """Times a layer, or recalls its time. It returns None if int8 can't run there."""

    @property
    def streams(self) -> bool:
        return self.model_bytes > self.usable_bytes

    @property
    def fits_only_in_int8(self) -> bool:
        return self.streams and self.int8_bytes <= self.usable_bytes


class Choice(NamedTuple):
    precision: str
    reason: str
    """A sentence, or "" if the user's own choice was taken."""


def choose_precision(precision: str, candidate: Candidate) -> Choice:
    """Return `int8` or `same`."""
    if precision == SAME:
        return Choice(SAME, "")
    if candidate.why_no_int8:
        return Choice(SAME, f"It is not in int8, because {candidate.why_no_int8}.")
    speedup = candidate.int8_speedup()
    if speedup is None:
        return Choice(SAME, "It is not in int8, because that does not run on this device.")
    if precision == INT8:
        return Choice(INT8, "")

    speed = f"{speedup:.2f} times as fast on this device"
    if speedup >= _MIN_SPEEDUP:
        return Choice(INT8, f"A layer in int8 is {speed}.")
    if candidate.fits_only_in_int8:
        return Choice(INT8, "In int8, the model fits in this device's memory.")
    memory = "would still not fit" if candidate.streams else "fits as it is"
    return Choice(
        SAME, f"It is not in int8, because a layer would be {speed}, and the model {memory}."
    )


def advice(candidate: Candidate) -> str:
    """Return a sentence that says what Bake Model would gain, or "" if it would gain little."""
    speedup = None if candidate.why_no_int8 else candidate.int8_speedup()
    if speedup and speedup >= _MIN_SPEEDUP_TO_ADVISE:
        return f"To gain more, add Bake Model: in int8, its layers run {speedup:.1f} times as fast."
    if speedup and candidate.fits_only_in_int8:
        return "To gain more, add Bake Model: in int8, the model would fit in the card's memory."
    if candidate.streams and candidate.has_loras:
        return "To gain more, add Bake Model, so that the LoRAs are not applied in every step."
    return ""
