"""Accelerate's presets: which optimizations each quality takes for a run, and why not others."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..attention.sparse import SparseSettings
from ..base.errors import NotApplicable
from ..base.wording import counted
from ..comm.parallel_config import ParallelConfig
from ..optimizations.backend import BackendOnTrial
from ..optimizations.fast_attention.adaptive import SparseAttention, min_sparse_tokens
from ..optimizations.step_cache.tolerant_cache import TolerantCache
from ..runtime.optimization import OptimizationConfig
from ..runtime.workload import Workload

ACCELERATE = "accelerate"
"""The name of a preset's request, and of its report."""
EXACT = "exact"
CLOSE = "close"
FAST = "fast"
QUALITIES = EXACT, CLOSE, FAST
TOLERANCES = {CLOSE: 43.0, FAST: 29.0}
"""The PSNR against the plain run, in dB, that each picture is estimated to keep."""
_MIN_CACHE_STEPS = 5
"""With fewer steps, none is left to skip once the forecasts have been tried."""
_MIN_SPARSE_SPEEDUP = 1.15
_MAX_QUOTED_CHARACTERS = 40


@dataclass(frozen=True)
class Preset:
    """What the user gives Accelerate: a quality, and the devices that it may use."""

    quality: str = CLOSE
    config: ParallelConfig = field(default_factory=ParallelConfig)
    works_ahead: bool = False
    """Whether the host may work ahead on its queue. That decides nothing within a run."""

    def __post_init__(self) -> None:
        if self.quality not in QUALITIES:
            quoted = self.quality[:_MAX_QUOTED_CHARACTERS]
            raise ValueError(f"quality is {quoted!r}. Choose {EXACT}, {CLOSE} or {FAST}.")

    @property
    def for_ranks(self) -> ParallelConfig:
        """The config of the optional ranks that this preset allows."""
        return replace(self.config, same_rounding=self.quality == EXACT, optional=True)


@dataclass
class PresetChoice:
    """What a preset has chosen for one run."""

    optimization_configs: list[OptimizationConfig] = field(default_factory=list)
    why: dict[str, str] = field(default_factory=dict)
    """The reason for each subject that it left alone."""


def choose_optimizations(
    preset: Preset, workload: Workload, taken: Mapping[str, str], faster_kernel: object
) -> PresetChoice:
    """Return the optimizations that a preset takes for this workload.

    `taken` names, for each subject that the preset must leave alone, who decides on it instead.
    `faster_kernel` is the host's choice of a faster attention backend, or false if it has none.
    """
    configs = []
    why = {subject: f"{owner} decides that" for subject, owner in taken.items()}

    if preset.quality != EXACT and TolerantCache.name not in taken:
        if workload.setup.steps >= _MIN_CACHE_STEPS:
            configs.append(OptimizationConfig(TolerantCache, TOLERANCES[preset.quality]))
        else:
            why[TolerantCache.name] = too_few_steps(workload.setup.steps)

    if preset.quality == FAST:
        if SparseAttention.name not in taken and sparse_pays(workload):
            configs.append(OptimizationConfig(SparseAttention, SparseSettings(on_trial=True)))
        if BackendOnTrial.name not in taken and faster_kernel:
            configs.append(OptimizationConfig(BackendOnTrial, faster_kernel))
    return PresetChoice(configs, why)


def too_few_steps(steps: int) -> str:
    """Return a clause that says so if no quality could skip any of these steps, or else ""."""
    if steps >= _MIN_CACHE_STEPS:
        return ""
    return f"{counted(steps, 'step')} {'is' if steps == 1 else 'are'} too few to skip any"


def sparse_pays(workload: Workload) -> bool:
    """Return whether attention is enough of the work to be made sparse.

    For few tokens, this looks at no block.
    """
    if max(workload.tokens()) < min_sparse_tokens(workload):
        return False
    try:
        if not workload.blocks:
            return False
        sparse_attention = SparseAttention(SparseSettings(), workload)
        return sparse_attention.requirements.gain >= _MIN_SPARSE_SPEEDUP
    except NotApplicable:
        return False
