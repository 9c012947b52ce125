"""Accelerate: chooses among the techniques once a run is known, and says what it chose and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..attention.sparse import SparseSettings
from ..base.errors import NotApplicable
from ..comm.layout import ParallelConfig
from ..optimizations.backend import BackendOnTrial
from ..optimizations.fast_attention.adaptive import SparseAttention, fewest_tokens
from ..optimizations.step_cache.tolerant_cache import TolerantCache
from ..runtime.optimization import OptimizationConfig
from ..runtime.workload import Workload

ACCELERATE = "accelerate"
QUALITIES = EXACT, CLOSE, FAST = "exact", "close", "fast"
TOLERANCES = {CLOSE: 43.0, FAST: 29.0}
"""The PSNR against the plain run, in dB, that each picture is estimated to keep."""
_FEWEST_STEPS = 5  # with fewer, no step is left to skip once the forecasts have been tried
_WORTH = 1.15


@dataclass(frozen=True)
class Preset:
    quality: str = CLOSE
    config: ParallelConfig = field(default_factory=ParallelConfig)

    def __post_init__(self) -> None:
        if self.quality not in QUALITIES:
            raise ValueError(
                f"quality is {self.quality[:40]!r}. Choose {', '.join(QUALITIES[:2])} or {FAST}."
            )

    @property
    def for_ranks(self) -> ParallelConfig:
        return replace(self.config, same_rounding=self.quality == EXACT, optional=True)


@dataclass
class Chosen:
    optimization_configs: list[OptimizationConfig] = field(default_factory=list)
    why: dict[str, str] = field(default_factory=dict)
    """For each subject that it left alone."""


def choose(
    preset: Preset, workload: Workload, taken: Mapping[str, str], faster_kernel: Any
) -> Chosen:
    """`taken` names, for each subject, the other node that decides on it."""
    chosen = Chosen(why={name: f"{node} decides that" for name, node in taken.items()})
    if preset.quality != EXACT and TolerantCache.name not in taken:
        if workload.setup.steps >= _FEWEST_STEPS:
            chosen.optimization_configs.append(
                OptimizationConfig(TolerantCache, TOLERANCES[preset.quality])
            )
        else:
            chosen.why[TolerantCache.name] = f"{_FEWEST_STEPS} steps or more are needed for that"
    if preset.quality == FAST and SparseAttention.name not in taken and sparse_pays(workload):
        chosen.optimization_configs.append(
            OptimizationConfig(SparseAttention, SparseSettings(on_trial=True))
        )
    if preset.quality == FAST and BackendOnTrial.name not in taken and faster_kernel:
        chosen.optimization_configs.append(OptimizationConfig(BackendOnTrial, faster_kernel))
    return chosen


def sparse_pays(workload: Workload) -> bool:
    """Return whether attention is enough of the work to be made sparse. For few tokens, no block is looked at."""
    if max(workload.tokens()) < fewest_tokens(workload):
        return False
    try:
        return (
            bool(workload.blocks)
            and SparseAttention(SparseSettings(), workload).requirements.gain >= _WORTH
        )
    except NotApplicable:
        return False
