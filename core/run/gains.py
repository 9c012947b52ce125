"""What Accelerate chose for a run, in one line, and what that gained."""

import statistics
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ..parallel.layout import ALONE
from ..techniques.auto_cache import AutoCache
from ..techniques.backend import Backend
from ..techniques.sparse_attention import SparseAttention
from .goal import CLOSE, EXACT, sparse_pays
from .technique import PARALLEL, Summary

if TYPE_CHECKING:
    from .run import Run


class Stopwatch:
    """Of one run. A turn's time is that of its model calls."""

    def __init__(self, now: float) -> None:
        self.began, self.last_call, self.ranks_start = now, now, 0.0
        self.restart()

    def restart(self) -> None:
        """A first attempt then counts as loading."""
        self.first_call, self._turns, self._steps = 0.0, defaultdict[int, float](float), dict[int, int]()

    def note(self, turn: int, step: int, start: float, end: float) -> None:
        self.first_call, self.last_call, self._steps[turn] = self.first_call or start, end, step
        self._turns[turn] += end - start

    def figures(self, cache: float, ranks: float, sparse: SparseAttention | None) -> dict[str, float]:
        """The first turn also loads weights and proves the split, so the others say how long one takes."""
        if not self._turns:
            return {}
        (_, first), *rest = self._turns.items()
        dense = [seconds for turn, seconds in rest if not (sparse and sparse.is_sparse(self._steps[turn]))]
        if dense or not (rest and sparse):
            usual = statistics.mean(dense or [first])
        else:
            usual = min(first, statistics.mean(seconds for _, seconds in rest) * sparse.step_gain)
        warming = max(first - usual, 0)
        sampling, in_model = self.last_call - self.first_call - warming, sum(self._turns.values()) - warming
        return {
            "sampling_seconds": sampling,
            "plain_seconds": sampling - in_model + (usual * len(self._turns) if sparse else in_model) * cache * ranks,
            "loading_seconds": max(self.first_call - self.began - self.ranks_start, 0) + warming,
            "ranks_start_seconds": self.ranks_start,
        }


def _gain_of_ranks(run: "Run", figures: dict[str, Any]) -> float:
    """What they computed together, unless the planner expected less, as it does of ranks that share a device."""
    if not figures.get("devices"):
        return 1
    computing = figures["compute_seconds"]
    return float(min(sum(computing) / max(computing[0] + figures["wait_seconds"][0], 1e-9), run.placement.gain))


def summary(run: "Run") -> Summary:
    assert run.goal
    quality, names = run.goal.quality, [wish.kind.name for wish in run.chosen.wishes]
    parts = {name: run.summary(name) for name in [*names, PARALLEL] if name not in run.chosen.why}
    cache, ranks = (parts[name][2] if name in parts else {} for name in (AutoCache.name, PARALLEL))
    sparse = run.techniques.get(SparseAttention.name) if SparseAttention.name in parts else None
    did, why = [], []
    if cache.get("speedup", 1) > 1:
        did.append(f"skipped {cache['calls'] - cache['computed_calls']} of {cache['calls']} model calls")
        why.append(f"{quality} allows that much for {cache['steps']} steps of {run.host.workload.setup.sampler}")
    elif quality == EXACT:
        why.append("exact skips nothing")
    else:
        why.append(f"no steps were skipped, since {run.chosen.why.get(AutoCache.name, 'the cache could not be used')}")
    if saved := sparse and parts[SparseAttention.name][2]["saved"]:
        did.append(f"left out {saved:.0%} of the attention")
    elif quality == CLOSE and not did and sparse_pays(run.host.workload):
        why.append("fast would speed up its attention")
    if Backend.name in parts and parts[Backend.name][2]:
        did.append(parts[Backend.name][0])
    notices = [notice for _, some, _ in parts.values() for notice in some]
    if ranks.get("devices"):
        did.append(f"used {', '.join(ranks['devices'])} together ({run.placement.layout.title})")
    elif PARALLEL in parts and not ranks.get("reason"):
        why += ["there is no second GPU to use"] * any(notice in ALONE for notice in notices)
    elif PARALLEL in parts:
        why.append("a second GPU would not have been faster")

    timed = sparse if saved and isinstance(sparse, SparseAttention) else None
    figures = cache | run.stopwatch.figures(cache.get("speedup", 1), _gain_of_ranks(run, ranks), timed)
    figures.pop("advice", None)
    figures |= {"quality": quality, "devices": ranks.get("devices", []), "left_to_others": run.left_to_others}
    figures["parts"] = {name: {"summary": line, **own} for name, (line, _, own) in parts.items()}
    line = f"{', and '.join(did) or 'ran as usual'}: {', and '.join(why)}"
    return line, [notice for notice in notices if notice not in ALONE], figures
