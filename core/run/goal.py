"""Accelerate: chooses among the techniques once a run is known, and says what it chose and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..attention.sparse import SparseSettings
from ..parallel.layout import ParallelConfig
from ..plans import Unsuited
from ..techniques.auto_cache import CORRECTED, AutoCache, AutoCacheSettings
from ..techniques.backend import BackendOnTrial
from ..techniques.sparse_attention import SparseAttention, fewest_tokens
from .technique import Wish
from .workload import Workload

ACCELERATE = "accelerate"
QUALITIES = EXACT, CLOSE, FAST = "exact", "close", "fast"
_STEADY = {*CORRECTED, "heun", "dpm_2", "lms", "ipndm_v", "euler_cfg_pp", "res_multistep_cfg_pp", "dpmpp_2m_cfg_pp"}
_WORTH = 1.15


@dataclass(frozen=True)
class Goal:
    quality: str = CLOSE
    config: ParallelConfig = field(default_factory=ParallelConfig)

    def __post_init__(self) -> None:
        if self.quality not in QUALITIES:
            raise ValueError(f"quality is {self.quality[:40]!r}. Choose {', '.join(QUALITIES[:2])} or {FAST}.")

    @property
    def for_ranks(self) -> ParallelConfig:
        return replace(self.config, same_rounding=self.quality == EXACT, optional=True)


@dataclass
class Chosen:
    wishes: list[Wish] = field(default_factory=list)
    why: dict[str, str] = field(default_factory=dict)
    """For each subject that it left alone."""


def cache_speedup(quality: str, workload: Workload) -> tuple[float, str]:
    """And what limits it. Each kind of run has the fewest steps that must be computed, and the most to ask for.

    Those for `close` keep about 35 dB in the quality benchmark.
    """
    sampler, steps = workload.setup.sampler, workload.setup.steps
    limits: tuple[tuple[float, float], ...]
    if sampler == "dpm_adaptive":
        return 1, "dpm_adaptive picks its own steps"
    if sampler not in _STEADY:
        is_mild = workload.moves_calls and ("ancestral" in sampler or ("sde" in sampler and workload.flow))
        why = f"{sampler} adds noise" if "ancestral" in sampler or "sde" in sampler else f"{sampler} may add noise"
        limits, why = ((15, 1.5 if is_mild else 1), (8, 3)), f"{why}, and euler or dpmpp_2m would not"
    elif sampler == "euler" and workload.at_once == 1:
        limits, why = ((6, 2.5), (4, 3)), f"{steps} steps are too few"
    else:
        limits, why = ((11, 2.5), (6.5, 3)), f"{steps} steps are too few for this sampler and cfg"
    fewest, most = limits[quality == FAST]
    return min(steps / fewest, most), why


def choose(goal: Goal, workload: Workload, taken: Mapping[str, str], faster_kernel: Any) -> Chosen:
    """`taken` names, for each subject, the other node that decides on it."""
    chosen = Chosen(why={name: f"{node} decides that" for name, node in taken.items()})
    if goal.quality != EXACT and AutoCache.name not in taken:
        speedup, why = cache_speedup(goal.quality, workload)
        if speedup >= _WORTH:
            chosen.wishes.append(Wish(AutoCache, AutoCacheSettings(speedup)))
        else:
            chosen.why[AutoCache.name] = why
    if goal.quality == FAST and SparseAttention.name not in taken and sparse_pays(workload):
        chosen.wishes.append(Wish(SparseAttention, SparseSettings(on_trial=True)))
    if goal.quality == FAST and BackendOnTrial.name not in taken and faster_kernel:
        chosen.wishes.append(Wish(BackendOnTrial, faster_kernel))
    return chosen


def sparse_pays(workload: Workload) -> bool:
    """Return whether attention is enough of the work to be made sparse. For few tokens, no block is looked at."""
    if max(workload.tokens()) < fewest_tokens(workload):
        return False
    try:
        return bool(workload.blocks) and SparseAttention(SparseSettings(), workload).offer.gain >= _WORTH
    except Unsuited:
        return False
