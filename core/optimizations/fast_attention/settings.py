"""The settings of Fast Attention's method `windows`, and the choices that its node offers."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .plan import AttentionPlan

if TYPE_CHECKING:  # A node imports this file when ComfyUI starts.
    from .cached_attention import CachedAttention

METHODS = ("windows", "adaptive")
STORES = ("auto", "device", "ram")

_AUTO_STORE_DIVISOR = 5
"""With the store `auto`, tensors go to RAM if they need more than a fifth of the device."""


@dataclass(frozen=True)
class FastAttentionSettings:
    """The plan to follow, and how much may be stored for it where."""

    plan: AttentionPlan | None = None
    """Without a plan, the built-in policy is followed."""
    memory_gb: float = 8.0
    store: str = "auto"
    watcher: "CachedAttention | None" = None
    """It attends in place of the usual instance, so that the caller can read it after the run.
    That works only in the caller's own process."""

    def __post_init__(self) -> None:
        if not 0 <= self.memory_gb < math.inf:
            raise ValueError(f"memory_gb is {self.memory_gb}. Set it to a number from 0 up.")
        if self.store not in STORES:
            raise ValueError(f"store is {self.store!r}. Choose {' or '.join(STORES)}.")

    def stores_in_ram(self, stored_bytes: float, device_bytes: float) -> bool:
        """Return whether tensors of this size go to RAM, on a device with so much memory."""
        if self.store == "auto":
            return stored_bytes > device_bytes / _AUTO_STORE_DIVISOR
        return self.store == "ram"
