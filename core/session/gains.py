"""Writes Accelerate's report: what it gained, why not more, and what would gain more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..base.notices import Notice, Report, codes_of
from ..base.wording import capitalized, counted, device_title, duration, listed
from ..comm.parallel_config import SINGLE_DEVICE
from ..optimizations.backend import Backend
from ..optimizations.chunks import Chunks
from ..optimizations.fast_attention.adaptive import SparseAttention
from ..optimizations.step_cache.auto_cache import AutoCache
from ..policy import next_step
from ..policy.presets import CLOSE, EXACT, Preset, sparse_pays, too_few_steps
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
_LEAST_GAIN_TO_MENTION = 1.05


@dataclass(frozen=True)
class PresetOutcome:
    """What came of a preset in one run. A *subject* is an optimization's name, or the ranks'."""

    preset: Preset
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
    """Return Accelerate's report. The figure `reason` is the sentence on why it did no more."""
    figures = _figures(outcome)
    reasons = [_why_so_many_steps(outcome), _why_so_few_devices(outcome)]
    reasons += gave_way_clauses(outcome.gave_way)
    reason = listed([clause for clause in reasons if clause], last_joint=", and ")
    figures["reason"] = f"{capitalized(reason)}."

    notices = [notice for report in outcome.reports.values() for notice in report.notices]
    # Having one card is no fault, and the reason has said it.
    notices = [notice for notice in notices if notice.code != SINGLE_DEVICE]
    return Report(_gain(outcome, figures), [*notices, *outcome.failure_notices], figures)


def advice(
    outcome: PresetOutcome, host: next_step.HostAdvice, in_the_way: Callable[[str], str]
) -> str:
    """Return the sentence on what would gain more."""
    quality = outcome.preset.quality
    cache = outcome.figures_of(AutoCache.name)
    ranks = outcome.figures_of(PARALLEL)

    def is_open(subject: str) -> bool:
        return subject not in outcome.left_to_others and not in_the_way(subject)

    run = next_step.FinishedRun(
        quality=quality,
        steps=outcome.workload.setup.steps,
        may_skip_steps=lambda: bool(cache) or (quality == EXACT and is_open(AutoCache.name)),
        adds_noise=bool(cache.get("adds_noise")),
        estimated_psnr=cache.get("estimated_psnr"),
        sparse_would_pay=(
            quality == CLOSE and sparse_pays(outcome.workload) and is_open(SparseAttention.name)
        ),
        has_one_device=_has_one_device(outcome) and not outcome.preset.config.devices,
        has_idle_devices=not ranks.get("devices")
        and (bool(ranks.get("reason")) or PARALLEL in outcome.gave_way),
    )
    return next_step.next_step(run, host)


def _gain(outcome: PresetOutcome, figures: Mapping[str, Any]) -> str:
    """Return what was done, with the time that it took and the time that it saved."""
    actions = _work_saved(outcome)
    devices = outcome.figures_of(PARALLEL).get("devices")
    if devices:
        names = listed(list(dict.fromkeys(map(device_title, devices))))
        actions.append(f"split the work over {names} ({outcome.placement.layout.title})")
    if "sampling_seconds" not in figures:
        return listed(actions) or "changed nothing"

    seconds = figures["sampling_seconds"]
    if not actions:
        return f"changed nothing, and sampling took {duration(seconds)}"
    gain = f"{listed(actions)}, so sampling took {duration(seconds)}"
    if figures["plain_seconds"] > _LEAST_GAIN_TO_MENTION * seconds:
        gain += f" in place of about {duration(figures['plain_seconds'])}"
    return gain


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
        clauses.append(f"skipped {skipped} of {counted(cache['calls'], 'model call')}")
    saved_attention = outcome.figures_of(SparseAttention.name).get("saved")
    if saved_attention:
        clauses.append(f"left out {saved_attention:.0%} of the attention")
    if outcome.figures_of(Backend.name):
        clauses.append(outcome.reports[Backend.name].summary)
    return clauses


def _why_so_many_steps(outcome: PresetOutcome) -> str:
    """Return a clause that explains why the step cache did not skip more."""
    owner = outcome.left_to_others.get(AutoCache.name) or outcome.gave_way.get(AutoCache.name)
    if owner:
        return f"{owner} decides which steps are skipped"
    too_few = too_few_steps(outcome.workload.setup.steps)
    if too_few:
        return too_few
    quality = outcome.preset.quality
    if quality == EXACT:
        return "the quality exact skips no steps"

    cache = outcome.figures_of(AutoCache.name)
    estimate = cache.get("estimated_psnr")
    if estimate:
        return (
            f"the quality {quality} allows no more skipping "
            f"(Compare should show about {estimate:.0f} dB)"
        )
    if cache.get("adds_noise"):
        return f"the sampler adds too much noise for {quality} to skip a step"
    if any(error is not None for error in cache.get("errors", ())):
        return f"the model changes too much between steps for {quality} to skip one"
    return "no step of this run could be forecast"


def _why_so_few_devices(outcome: PresetOutcome) -> str:
    """Return a clause that explains why one device did the work, unless a notice does."""
    ranks = outcome.figures_of(PARALLEL)
    if ranks.get("devices") or not ranks:
        return ""
    if ranks.get("reason"):
        return "a second GPU would not make this run faster"
    if not _has_one_device(outcome):
        return "" if outcome.reports[PARALLEL].notices else "the other GPUs served the queue"
    return "devices lists one GPU" if outcome.preset.config.devices else "there is no second GPU"


def _has_one_device(outcome: PresetOutcome) -> bool:
    report = outcome.reports.get(PARALLEL)
    return report is not None and SINGLE_DEVICE in codes_of(report.notices)


def _figures(outcome: PresetOutcome) -> dict[str, Any]:
    """Return the step cache's figures, with the run's times and the report on every subject."""
    cache = outcome.figures_of(AutoCache.name)
    saved_attention = outcome.figures_of(SparseAttention.name).get("saved")
    sparse = outcome.sparse_attention if saved_attention else None
    times = outcome.stopwatch.figures(cache.get("speedup", 1), _gain_of_ranks(outcome), sparse)

    figures = cache | times
    figures.pop("advice", None)
    figures["quality"] = outcome.preset.quality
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
