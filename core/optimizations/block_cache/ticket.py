"""What a block cache is told about a model call, and what it answers. Neither holds a tensor."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ...base.model_call import ModelCall
from ...base.notices import Notice


class StoreKey(NamedTuple):
    """Names the tensors that a cache stores for passes which continue each other."""

    call_key: int
    band: int
    num_bands: int


@dataclass
class Outcome:
    """What a cache did in one model call."""

    changes: dict[int, float] = field(default_factory=dict)
    """Each change that was compared with the threshold, by the first block that it could skip.
    It is NaN where nothing could be measured."""
    skipped_indices: list[int] = field(default_factory=list)
    """The main blocks that did not run."""
    blocks_run: int = 0
    blocks_skipped: int = 0
    held_bytes: int = 0
    """What the cache stores after this call."""
    notice: Notice | None = None

    @property
    def smallest_change(self) -> float:
        """The smallest finite change, or NaN if there is none."""
        return min(filter(math.isfinite, self.changes.values()), default=math.nan)


@dataclass
class Ticket:
    """Says on what terms a cache may skip blocks in one model call."""

    call: ModelCall
    threshold: float
    """It is 0 where a limit forbids a skip, and infinite where a mask forces one."""
    expected_calls: float
    """How many calls of this size an evaluation is expected to have."""
    leader: "Ticket | None"
    """The call whose changes decide for this one too, or None if this one measures its own."""
    in_ram: bool = False
    band: tuple[int, int] = (0, 1)
    """Which pass through the model this is, and how many passes the call has."""
    outcome: Outcome | None = None

    @property
    def store_key(self) -> StoreKey:
        return StoreKey(self.call.key, *self.band)

    def is_live(self, key: StoreKey) -> bool:
        """Return whether what an earlier call has stored under this key is still of use."""
        if key.call_key not in self.call.live:
            return False
        return key.call_key != self.call.key or key.num_bands == self.store_key.num_bands

    def deciding_change(self, block_index: int, voted_change: float) -> float:
        """Return the change that decides whether this block is skipped.

        That is the leader's, if the leader has finished. A leader that runs beside this call has
        instead decided the vote.
        """
        if self.leader and self.leader.outcome:
            return self.leader.outcome.changes.get(block_index, math.nan)
        return voted_change
