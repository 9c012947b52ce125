"""Decides what a run gives up after an error: only what may be to blame.

If the error was the user's own after all, the next attempt meets it again with less to give up,
until there is nothing left and the error reaches the user.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..base.errors import (
    CannotSend,
    NoCollectives,
    RankError,
    ReplanRequired,
    SpecMismatch,
    SpecMismatchOnRanks,
)
from ..base.notices import Notice
from ..comm.layout import MODEL_PARALLEL, Layout
from ..runtime.placement import ONE_PROCESS, Placement

MAX_ATTEMPTS = 100
"""How often a run may be tried in all.

Every new attempt follows from something that was given up or learnt for good: about ten things of
the whole run, and two for each kind of model call. So only a fault of ours can reach this bound.
"""


class Remedy(Enum):
    """What a run changes before its next attempt."""

    REPLAN = auto()
    """Choose the layout again, with what the failed call has shown."""
    DROP_SPEC = auto()
    """Remember that the model's spec is wrong, and choose a layout that needs none."""
    DROP_CP_PLAN = auto()
    """Choose a layout that does without the user's context-parallel plan."""
    DROP_BLOCK_OPTIMIZATIONS = auto()
    """Go on without the optimizations that hook the blocks by the spec."""
    LEAVE_RANKS = auto()
    """Go on in the host's process."""
    DROP_OPTIONAL = auto()
    """Go on without things that nobody asked for by name."""


@dataclass(frozen=True)
class Fallback:
    """A remedy, and the reason for it."""

    remedy: Remedy
    reason: str = ""
    """A clause for the user's notice. A mere replan has none."""
    optimizations: Sequence[str] = ()
    """The names of the optimizations to drop."""
    drops_optional_ranks: bool = False


@dataclass(frozen=True)
class Failure:
    """An error, and the ways to word it."""

    error: Exception
    cause: str
    """The error in one short line."""
    blame: str
    """Why ranks can't have the model, if the error means that, in the host's words."""


@dataclass(frozen=True)
class Attempt:
    """What a run had in use when it failed."""

    layout: Layout
    has_spec: bool = False
    has_cp_plan: bool = False
    block_optimizations: Sequence[str] = ()
    """The names of the optimizations that hook the blocks by the spec."""
    optional_optimizations: Sequence[str] = ()
    """The names of the optimizations that nobody asked for by name."""
    has_optional_ranks: bool = False
    """Whether nobody asked by name for any ranks that the layout has."""
    has_preset: bool = False
    has_peers: bool = False
    """Whether other processes run the same script, as under torchrun, and must all do the same."""


def is_incompatibility(error: Exception) -> bool:
    """Return whether an error says that the model does not suit the plan, and is no crash."""
    return isinstance(error, CannotSend | SpecMismatch)


def choose_fallback(failure: Failure, attempt: Attempt) -> Fallback | None:
    """Return what to give up before another attempt, or None if the error must reach the user."""
    if is_incompatibility(failure.error):
        fallback = _after_incompatibility(failure, attempt)
        if fallback:
            return fallback
    return _after_any_error(failure, attempt)


def _after_incompatibility(failure: Failure, attempt: Attempt) -> Fallback | None:
    """Give up the collectives, the spec, the optimizations that go by the spec, or the ranks."""
    error = failure.error
    splits_calls = attempt.layout.size(*MODEL_PARALLEL) > 1
    is_spec_mismatch = isinstance(error, SpecMismatch | SpecMismatchOnRanks)

    if isinstance(error, ReplanRequired):
        return Fallback(Remedy.REPLAN)
    if isinstance(error, NoCollectives) and splits_calls:
        return Fallback(Remedy.REPLAN)  # the pool now knows, and the layout will need none
    if is_spec_mismatch and splits_calls and attempt.has_spec:
        return Fallback(Remedy.DROP_SPEC, str(error))
    if is_spec_mismatch and splits_calls and attempt.has_cp_plan:
        return Fallback(Remedy.DROP_CP_PLAN, str(error))
    if is_spec_mismatch and attempt.block_optimizations:
        return Fallback(Remedy.DROP_BLOCK_OPTIMIZATIONS, str(error), attempt.block_optimizations)
    if attempt.layout.size() > 1:
        return Fallback(Remedy.LEAVE_RANKS, failure.blame)
    return None


def _after_any_error(failure: Failure, attempt: Attempt) -> Fallback | None:
    """Give up a preset's choices: the ranks if one of them failed, and otherwise everything."""
    if not attempt.has_preset or attempt.has_peers:
        return None
    drops_ranks = attempt.has_optional_ranks and attempt.layout.size() > 1
    optimizations = () if isinstance(failure.error, RankError) else attempt.optional_optimizations
    if not drops_ranks and not optimizations:
        return None
    return Fallback(Remedy.DROP_OPTIONAL, failure.cause, optimizations, drops_ranks)


def without_ranks(notices: Sequence[Notice], own_process: str, code: str, why: str) -> Placement:
    """Return the placement in the host's process, adding a notice that says why."""
    notice = Notice(code, f"The model ran in {own_process}, because {why}.")
    return Placement(ONE_PROCESS, [*notices, notice])
