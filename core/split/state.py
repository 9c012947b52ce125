"""What a rank's splitter is told for a call, what it reports, and what it keeps between calls."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from ..patches import foreign
from ..patches.tracking import ContainerWatch
from .agreement import Checksum
from .candidates import Candidates
from .gather_kv import RowPlan


class SplitOptions(NamedTuple):
    """What the host tells the ranks about splitting one model call."""

    strategies: Mapping[str, str]
    """What is proved so far, for each block and for the whole model."""
    records: bool
    """Whether blocks may be split by the model's spec."""
    least_work: float
    """The least work that is worth a gather, in weights for each column of an output."""
    noise: float
    """The relative difference that rounding may cause in one block."""
    splits: bool = True
    """False where the host splits the tokens itself."""
    probes_batch: bool = False
    """Whether the call is a share of a batch that may not bear being cut."""


@dataclass
class SplitFindings:
    """What one rank found in one model call."""

    strategies: dict[str, str] = field(default_factory=dict)
    """The strategies that were proved in this call."""
    counts: Counter[str] = field(default_factory=Counter)
    """The blocks that ran by each strategy. Also those that were `proved`, and those in which a
    strategy without a spec `shared` any work."""
    asides: Counter[str] = field(default_factory=Counter)
    """The auxiliary block calls that ran by each strategy."""
    saw_nan: bool = False
    """Whether NaN reached a block or the output."""
    probes_between_blocks: bool = False
    """Whether other ranks' tokens were NaN between the blocks, to show any use of them."""
    batch_failed: bool = False
    """Whether the model raised an error on a share of its batch."""


@dataclass
class SplitterState:
    """What a rank keeps for splitting during one run."""

    paths: Mapping[nn.Module, str]
    """The path of every module in the model."""
    blocks: Sequence[nn.Module]
    """The modules that count as blocks where there is no spec."""
    candidates: Candidates = field(default_factory=Candidates)
    row_plans: dict[Hashable, RowPlan] = field(default_factory=dict)
    """Gather-KV's plan for each block and size. An empty one means that it failed there."""
    calls: int = 0
    """How many model calls have run any block of the chain."""
    first: Checksum | None = None
    """The checksum of the first block's inputs in the latest call, to be compared at its end."""
    _class_patches: dict[nn.Module, list[Any]] = field(default_factory=dict)

    @cached_property
    def _code_watcher(self) -> ContainerWatch:
        classes = foreign.classes_of(self.paths)
        namespaces = (*classes, *foreign.files_of(classes))
        return ContainerWatch([vars(namespace).values() for namespace in namespaces])

    def class_patches(self, model: nn.Module, block: nn.Module) -> list[Any]:
        """Return the foreign code that others have put into a block's classes and their files.

        They may do so for a single call of the block, so any change is looked for each time.
        """
        if self._code_watcher.has_changed():
            self._class_patches.clear()
        if block not in self._class_patches:
            self._class_patches[block] = foreign.class_patches(model, block.modules())
        return self._class_patches[block]
