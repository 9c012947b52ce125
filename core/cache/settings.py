"""DBCache's settings, and the values that they take for one model and run."""

import math
from dataclasses import dataclass

FORECASTS = ("linear", "none")


@dataclass(frozen=True)
class DBCacheSettings:
    threshold: float = 0.12
    first_blocks: int = 0
    """0 chooses by the model's depth."""
    last_blocks: int = 0
    warmup_steps: int = -1
    """-1 chooses by the run's steps."""
    forecast: str = "linear"

    def __post_init__(self) -> None:
        for name, least in (("threshold", 0), ("first_blocks", 0), ("last_blocks", 0), ("warmup_steps", -1)):
            if not least <= getattr(self, name) < math.inf:
                raise ValueError(f"{name} is {getattr(self, name)}. Set it to a number from {least} up.")
        if self.forecast not in FORECASTS:
            raise ValueError(f"forecast is {self.forecast!r}. Choose {' or '.join(FORECASTS)}.")

    def middle(self, depth: int) -> range:
        """The blocks that may be skipped."""
        first = self.first_blocks or max(1, round(depth / 24))
        if first + self.last_blocks > depth:
            raise ValueError(
                f"first_blocks ({first}) plus last_blocks ({self.last_blocks}) is more than the model's {depth} "
                f"blocks. Lower them until they add up to less than {depth}."
            )
        return range(first, depth - self.last_blocks)

    def warmup(self, steps: int) -> int:
        """The first steps settle the composition, and a forecast needs two of them."""
        return self.warmup_steps if self.warmup_steps >= 0 else max(2, round(steps / 6))
