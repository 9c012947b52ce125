"""Writes Accelerate's report: what its preset did, why it did no more, and what that gained."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.notices import Notice, Report, codes_of
from ..comm.parallel_config import SINGLE_DEVICE
from ..optimizations.backend import Backend
from ..optimizations.chunks import Chunks
from ..optimizations.fast_attention.adaptive import SparseAttention
from ..optimizations.step_cache.auto_cache import AutoCache
from ..policy.presets import CLOSE, EXACT, TOLERANCES, sparse_pays
from ..runtime.optimization import PARALLEL, SPLIT_CALLS
from ..runtime.placement import Placement
from ..runtime.workload import Workload
from .stopwatch import Stopwatch

_TITLES = {
    PARALLEL: "the other GPUs",
    SPLIT_CALLS: "splitting one picture over GPUs",
    SparseAttention.name: "sparse attention",
    Backend.name: "SageAttention",
    Chunks.name: "working in chunks",
}
_LEAST_SECONDS = 1e-9


@dataclass(frozen=True)
class PresetOutcome:
    """What came of a preset in one run. A *subject* is an optimization's name, or the ranks'."""

    quality: str
    workload: Workload
    placement: Placement
    stopwatch: Stopwatch
    reports: Mapping[str, Report]
    """The report on each subject that the preset decided on."""
    why_not_chosen: Mapping[str, str]
    """For each subject that the preset left alone, the reason."""
    left_to_others: Mapping[str, str]
    """For each subject that another node decides on, that node."""
    gave_way: Mapping[str, str]
    """For each subject that was left out for the sake of the user's setup, that part of it."""
    failure_notices: Sequence[Notice]
    sparse_attention: SparseAttention | None
    """The run's sparse attention, which knows which of the steps were sparse."""

    def figures_of(self, subject: str) -> dict[str, Any]:
        """Return the figures of a subject's report, or none if it has no report."""
        return self.reports[subject].figures if subject in self.reports else {}


def summary(outcome: PresetOutcome) -> Report:
    """Return Accelerate's report."""
    notices = [notice for report in outcome.reports.values() for notice in report.notices]
    notices += outcome.failure_notices
    codes = codes_of(notices)

    actions = _work_saved(outcome)
    reasons = [_why_so_many_steps(outcome)]
    if outcome.quality == CLOSE and not actions and sparse_pays(outcome.workload):
        reasons.append("fast would speed up its attention")
    ranks = outcome.figures_of(PARALLEL)
    if ranks.get("devices"):
        devices = ", ".join(ranks["devices"])
        actions.append(f"used {devices} together ({outcome.placement.layout.title})")
    elif ranks.get("reason"):
        reasons.append("a second GPU would not have been faster")
    elif SINGLE_DEVICE in codes:
        reasons.append("there is no second GPU to use")
    reasons += gave_way_clauses(outcome.gave_way)

    line = f"{', and '.join(actions) or 'ran as usual'}: {', and '.join(reasons)}"
    # Having one card is no fault, and the line has said it.
    shown = [notice for notice, code in zip(notices, codes, strict=True) if code != SINGLE_DEVICE]
    return Report(line, shown, _figures(outcome))


def gave_way_clauses(gave_way: Mapping[str, str]) -> list[str]:
    """Return a clause for each part of the user's setup that an optional subject gave way to."""
    titles_by_obstacle: dict[str, list[str]] = {}
    for subject, obstacle in gave_way.items():
        if subject in _TITLES:
            titles_by_obstacle.setdefault(obstacle, []).append(_TITLES[subject])
    return [
        f"it did without {' and '.join(titles)} to keep {obstacle} as it is"
        for obstacle, titles in titles_by_obstacle.items()
    ]


def _work_saved(outcome: PresetOutcome) -> list[str]:
    """Return a clause for each optimization that saved any work."""
    clauses = []
    cache = outcome.figures_of(AutoCache.name)
    if cache.get("speedup", 1) > 1:
        skipped = cache["calls"] - cache["computed_calls"]
        clauses.append(f"skipped {skipped} of {cache['calls']} model calls")
    saved_attention = outcome.figures_of(SparseAttention.name).get("saved")
    if saved_attention:
        clauses.append(f"left out {saved_attention:.0%} of the attention")
    if outcome.figures_of(Backend.name):
        clauses.append(outcome.reports[Backend.name].summary)
    return clauses


def _why_so_many_steps(outcome: PresetOutcome) -> str:
    """Return a clause that explains why the step cache did not skip more."""
    quality = outcome.quality
    if quality == EXACT:
        return "exact skips nothing"
    cache = outcome.figures_of(AutoCache.name)
    estimate = cache.get("estimated_psnr")
    if estimate:
        aim = f"{quality} aims at {TOLERANCES[quality]:.0f} dB or more"
        return f"Compare should show about {estimate:.0f} dB against a plain run ({aim})"

    obstacle = outcome.gave_way.get(AutoCache.name)
    if obstacle:
        why = f"{obstacle} decides that"
    elif cache.get("adds_noise"):
        why = f"the sampler adds more noise in each step than {quality} could forecast"
    elif any(error is not None for error in cache.get("errors", ())):
        why = f"the model changes more from step to step than {quality} could forecast"
    else:
        why = outcome.why_not_chosen.get(AutoCache.name, "the cache could not be used")
    return f"no steps were skipped, since {why}"


def _figures(outcome: PresetOutcome) -> dict[str, Any]:
    """Return the step cache's figures, with the run's times and the report on every subject."""
    cache = outcome.figures_of(AutoCache.name)
    saved_attention = outcome.figures_of(SparseAttention.name).get("saved")
    sparse = outcome.sparse_attention if saved_attention else None
    times = outcome.stopwatch.figures(cache.get("speedup", 1), _gain_of_ranks(outcome), sparse)

    figures = cache | times
    figures.pop("advice", None)
    figures["quality"] = outcome.quality
    figures["devices"] = outcome.figures_of(PARALLEL).get("devices", [])
    figures["left_to_others"] = {**outcome.left_to_others, **outcome.gave_way}
    figures["parts"] = {
        subject: {"summary": report.summary, **report.figures}
        for subject, report in outcome.reports.items()
    }
    return figures


def _gain_of_ranks(outcome: PresetOutcome) -> float:
    """Return the ranks' total compute time over the time that passed.

    It is capped by what the planner expected, which is less for ranks that share a device.
    """
    figures = outcome.figures_of(PARALLEL)
    if not figures.get("devices"):
        return 1
    compute_seconds = figures["compute_seconds"]
    elapsed = max(compute_seconds[0] + figures["wait_seconds"][0], _LEAST_SECONDS)
    return float(min(sum(compute_seconds) / elapsed, outcome.placement.gain))
