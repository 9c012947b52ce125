"""Chooses the one thing that would gain most after a run of Accelerate."""

from collections.abc import Callable
from dataclasses import dataclass

from .presets import CLOSE, EXACT, TOLERANCES

_MIN_STEPS_TO_GAIN = 8
"""With fewer steps, a cache seldom skips enough to be worth advising."""
_BINDING_MARGIN_DB = 10
"""If the estimate is further above the tolerance, something else has limited the skipping."""
_NOTHING_MORE = "There is nothing more to gain here."


def _no_advice() -> str:
    return ""


@dataclass(frozen=True)
class HostAdvice:
    """What only the host can offer. Each function returns a sentence, or "" if it is no help."""

    hidden_cards: Callable[[], str] = _no_advice
    baking: Callable[[], str] = _no_advice
    queueing: Callable[[], str] = _no_advice
    """It is asked only if a GPU was idle because splitting the run would not have paid."""
    second_card: Callable[[], str] = _no_advice


@dataclass(frozen=True, kw_only=True)
class FinishedRun:
    quality: str
    steps: int
    may_skip_steps: Callable[[], bool]
    """Returns whether no other node has a say in that. It may look at every module."""
    adds_noise: bool
    estimated_psnr: float | None
    sparse_would_pay: bool
    has_one_device: bool
    has_idle_devices: bool


def next_step(run: FinishedRun, host: HostAdvice) -> str:
    """Return one sentence. What keeps the picture as it is goes before what changes it more."""
    has_steps_to_skip = run.steps >= _MIN_STEPS_TO_GAIN and run.may_skip_steps()
    if run.quality == EXACT and has_steps_to_skip:
        return (
            "To gain more, try the quality close, which skips steps and nearly keeps the picture."
        )

    hidden_cards = host.hidden_cards if run.has_one_device else _no_advice
    queueing = host.queueing if run.has_idle_devices else _no_advice
    sentence = hidden_cards() or queueing() or host.baking()
    if sentence:
        return sentence

    if run.quality == CLOSE and run.sparse_would_pay:
        return "To gain more, try the quality fast, which also speeds up this run's attention."
    if has_steps_to_skip and run.adds_noise:
        return "To gain more, try a sampler that adds no noise, such as euler or dpmpp_2m."
    if has_steps_to_skip and run.quality == CLOSE and _tolerance_was_the_limit(run):
        return "To gain more, try the quality fast, which lets details differ."
    return (host.second_card() if run.has_one_device else "") or _NOTHING_MORE


def _tolerance_was_the_limit(run: FinishedRun) -> bool:
    if run.estimated_psnr is None:  # nothing was skipped
        return True
    return run.estimated_psnr < TOLERANCES[run.quality] + _BINDING_MARGIN_DB
