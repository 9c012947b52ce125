"""What Accelerate chose for a run, in one line, and what that gained."""

import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ..base.notices import Report
from ..comm.layout import SINGLE_DEVICE
from ..optimizations.backend import Backend
from ..optimizations.chunks import Chunks
from ..optimizations.fast_attention.adaptive import SparseAttention
from ..optimizations.step_cache.auto_cache import AutoCache
from ..policy.presets import CLOSE, EXACT, TOLERANCES, sparse_pays
from ..runtime.optimization import PARALLEL, SPLIT_CALLS

if TYPE_CHECKING:
    from .run import Run

_SUBJECTS = {
    PARALLEL: "the other GPUs",
    SPLIT_CALLS: "splitting one picture over GPUs",
    SparseAttention.name: "sparse attention",
    Backend.name: "SageAttention",
    Chunks.name: "working in chunks",
}


class Stopwatch:
    """Of one run. A turn's time is that of its model calls."""

    def __init__(self, now: float) -> None:
        self.began, self.last_call, self.ranks_start = now, now, 0.0
        self.restart()

    def restart(self) -> None:
        """A first attempt then counts as loading."""
        self.first_call, self._turns, self._steps = (
            0.0,
            defaultdict[int, float](float),
            dict[int, int](),
        )

    def note(self, evaluation: int, step: int, start: float, end: float) -> None:
        self.first_call, self.last_call, self._steps[evaluation] = (
            self.first_call or start,
            end,
            step,
        )
        self._turns[evaluation] += end - start

    def figures(
        self, cache: float, ranks: float, sparse: SparseAttention | None
    ) -> dict[str, float]:
        """The first turn also loads weights and proves the split, so the others say how long one takes."""
        if not self._turns:
            return {}
        (_, first), *rest = self._turns.items()
        dense = [
            seconds
            for evaluation, seconds in rest
            if not (sparse and sparse.is_sparse(self._steps[evaluation]))
        ]
        if dense or not (rest and sparse):
            usual = statistics.mean(dense or [first])
        else:
            usual = min(first, statistics.mean(seconds for _, seconds in rest) * sparse.step_gain)
        warming = max(first - usual, 0)
        sampling, in_model = (
            self.last_call - self.first_call - warming,
            sum(self._turns.values()) - warming,
        )
        return {
            "sampling_seconds": sampling,
            "plain_seconds": sampling
            - in_model
            + (usual * len(self._turns) if sparse else in_model) * cache * ranks,
            "loading_seconds": max(self.first_call - self.began - self.ranks_start, 0) + warming,
            "ranks_start_seconds": self.ranks_start,
        }


def _gain_of_ranks(run: "Run", figures: dict[str, Any]) -> float:
    """What they computed together, unless the planner expected less, as it does of ranks that share a device."""
    if not figures.get("devices"):
        return 1
    computing = figures["compute_seconds"]
    return float(
        min(
            sum(computing) / max(computing[0] + figures["wait_seconds"][0], 1e-9),
            run.placement.gain,
        )
    )


def summary(run: "Run") -> Report:
    """Return Accelerate's report: what it did, why it did no more, and the times."""
    assert run.preset
    left_out = run.chosen.why.keys() | run.gave_way.keys()
    names = [
        *(optimization_config.kind.name for optimization_config in run.chosen.optimization_configs),
        PARALLEL,
    ]
    parts = {name: run.summary(name) for name in names if name not in left_out}
    figures_of = {name: figures for name, (_, _, figures) in parts.items()}
    cache = figures_of.get(AutoCache.name, {})
    ranks = figures_of.get(PARALLEL, {})
    saved_attention = figures_of.get(SparseAttention.name, {}).get("saved")
    notices = [
        notice for _, own_notices, _ in parts.values() for notice in own_notices
    ] + run.failure_notices

    did = []
    if cache.get("speedup", 1) > 1:
        did.append(
            f"skipped {cache['calls'] - cache['computed_calls']} of {cache['calls']} model calls"
        )
    if saved_attention:
        did.append(f"left out {saved_attention:.0%} of the attention")
    if figures_of.get(Backend.name):
        did.append(parts[Backend.name][0])
    why = [_why_so_many_steps(run, cache)]
    if run.preset.quality == CLOSE and not did and sparse_pays(run.host.workload):
        why.append("fast would speed up its attention")
    if ranks.get("devices"):
        did.append(f"used {', '.join(ranks['devices'])} together ({run.placement.layout.title})")
    elif ranks.get("reason"):
        why.append("a second GPU would not have been faster")
    elif any(getattr(notice, "code", "") == SINGLE_DEVICE for notice in notices):
        why.append("there is no second GPU to use")
    why += gave_way(run)

    sparse = run.optimizations.get(SparseAttention.name)
    timed = sparse if saved_attention and isinstance(sparse, SparseAttention) else None
    figures = cache | run.stopwatch.figures(
        cache.get("speedup", 1), _gain_of_ranks(run, ranks), timed
    )
    figures.pop("advice", None)
    figures["quality"] = run.preset.quality
    figures["devices"] = ranks.get("devices", [])
    figures["left_to_others"] = run.left_to_others | run.gave_way
    figures["parts"] = {name: {"summary": line, **own} for name, (line, _, own) in parts.items()}
    line = f"{', and '.join(did) or 'ran as usual'}: {', and '.join(why)}"
    return Report(
        line,
        [notice for notice in notices if getattr(notice, "code", "") != SINGLE_DEVICE],
        figures,
    )


def _why_so_many_steps(run: "Run", cache: dict[str, Any]) -> str:
    assert run.preset
    quality = run.preset.quality
    if quality == EXACT:
        return "exact skips nothing"
    if estimate := cache.get("estimated_psnr"):
        aim = f"{quality} aims at {TOLERANCES[quality]:.0f} dB or more"
        return f"Compare should show about {estimate:.0f} dB against a plain run ({aim})"
    if theirs := run.gave_way.get(AutoCache.name):
        why = f"{theirs} decides that"
    elif cache.get("adds_noise"):
        why = f"the sampler adds more noise in each step than {quality} could forecast"
    elif any(error is not None for error in cache.get("errors", ())):
        why = f"the model changes more from step to step than {quality} could forecast"
    else:
        why = run.chosen.why.get(AutoCache.name, "the cache could not be used")
    return f"no steps were skipped, since {why}"


def gave_way(run: "Run") -> list[str]:
    """Return a clause for each thing of the user's that an optional subject gave way to."""
    left_out: dict[str, list[str]] = {}
    for subject, theirs in run.gave_way.items():
        if subject in _SUBJECTS:
            left_out.setdefault(theirs, []).append(_SUBJECTS[subject])
    return [
        f"it did without {' and '.join(ours)} to keep {theirs} as it is"
        for theirs, ours in left_out.items()
    ]
