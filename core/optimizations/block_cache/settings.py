"""The block caches' settings, and the values that they take for one model and run."""

import math
import re
from dataclasses import dataclass, fields

from ...base.extrapolation import POINTS

KINDS = "residual", "hidden"
CHOICES = {
    "forecast": tuple(POINTS),
    "probe": KINDS,
    "cache": KINDS,
    "text_cache": KINDS,
    "mask_mode": ("dynamic", "static"),
    "store": ("device", "ram"),
}
MAX_TEXT = 100_000
_LEAST = {"warmup_steps": -1, "subsample": 1}
_SEPARATORS = r"[\s,;\[\]()\ufeff]+"


def _parts(name: str, text: str) -> list[str]:
    if len(text) > MAX_TEXT:
        raise ValueError(f"{name} has {len(text):,} characters, and may have {MAX_TEXT:,}.")
    return [
        part
        for part in re.split(_SEPARATORS, re.sub(r" ?[-\u2013] ?", "-", " ".join(text.split())))
        if part
    ]


@dataclass(frozen=True)
class BlockSettings:
    """What DBCache and DBPrune share."""

    threshold: float = 0.12
    first_blocks: int = 0
    """0 chooses by the model's depth."""
    last_blocks: int = 0
    warmup_steps: int = -1
    """-1 chooses by the run's steps."""
    forecast: str = "linear"
    cache: str = "residual"
    text_cache: str = "residual"
    start_percent: float = 0.0
    end_percent: float = 1.0
    important_tokens: float = 0.0
    subsample: int = 1
    store: str = "device"

    def __post_init__(self) -> None:
        for name, value in ((field.name, getattr(self, field.name)) for field in fields(self)):
            if name in CHOICES and value not in CHOICES[name]:
                raise ValueError(f"{name} is {value!r}. Choose {' or '.join(CHOICES[name])}.")
            if isinstance(value, int | float) and not _LEAST.get(name, 0) <= value < math.inf:
                raise ValueError(
                    f"{name} is {value}. Set it to a number from {_LEAST.get(name, 0)} up."
                )
        if not self.start_percent < self.end_percent <= 1:
            span = (
                f"start_percent is {self.start_percent:g} and end_percent is {self.end_percent:g}"
            )
            raise ValueError(
                f"{span}. The start must come before the end, and the end be 1 at most."
            )

    @property
    def can_skip(self) -> bool:
        return self.threshold > 0

    def middle(self, depth: int) -> range:
        """The blocks that may be skipped."""
        first = self.first_blocks or max(1, round(depth / 24))
        if first + self.last_blocks > depth:
            raise ValueError(
                f"first_blocks ({first}) plus last_blocks ({self.last_blocks}) is more than the model's {depth} "
                f"blocks. Lower them until they add up to less than {depth}."
            )
        return range(first, depth - self.last_blocks)

    def prunable(self, depth: int) -> list[int]:
        """Those of them that the user has not asked to keep."""
        return list(self.middle(depth))

    def warmup(self, steps: int) -> int:
        """The first steps settle the composition, and a forecast needs two of them."""
        return self.warmup_steps if self.warmup_steps >= 0 else max(2, round(steps / 6))

    def is_residual(self, kind: str) -> bool:
        """Whether what blocks add to this kind of token is stored, or else their output."""
        return (self.text_cache if kind == "txt" else self.cache) == "residual"


@dataclass(frozen=True)
class DBCacheSettings(BlockSettings):
    probe: str = "residual"
    max_skips: int = 0
    """0 is no cap, here and in the next two."""
    max_skips_in_a_row: int = 0
    max_total_change: float = 0.0
    step_mask: str = ""
    mask_mode: str = "dynamic"

    def __post_init__(self) -> None:
        super().__post_init__()
        if wrong := re.search("[^01]", self.mask):
            raise ValueError(
                f"step_mask has {wrong[0]!r}. Give 1 for a step to compute and 0 for one to skip: 1101."
            )

    @property
    def mask(self) -> str:
        return "".join(_parts("step_mask", self.step_mask))

    @property
    def can_skip(self) -> bool:
        return super().can_skip or (self.mask_mode == "static" and "0" in self.mask)

    def warmup(self, steps: int) -> int:
        """A mask says for itself how a run starts."""
        return 0 if self.mask and self.warmup_steps < 0 else super().warmup(steps)


@dataclass(frozen=True)
class DBPruneSettings(BlockSettings):
    threshold: float = 0.05
    keep_blocks: str = ""
    relax: bool = False
    memory_gb: float = 4.0
    """For all conditionings together, at the whole sequence's length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kept()

    def _kept(self) -> list[range]:
        spans = []
        for part in _parts("keep_blocks", self.keep_blocks):
            found = re.fullmatch("([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
            if not found or int(found[1]) > int(found[2] or found[1]):
                raise ValueError(
                    f"keep_blocks has {part[:40]!r}. Give block numbers and rising ranges: 3, 10-12."
                )
            spans.append(range(int(found[1]), int(found[2] or found[1]) + 1))
        return spans

    def middle(self, depth: int) -> range:
        if (highest := max((span[-1] for span in self._kept()), default=0)) >= max(depth, 1):
            raise ValueError(
                f"keep_blocks has {highest}, and this model's blocks are 0 to {depth - 1}."
            )
        return super().middle(depth)

    def prunable(self, depth: int) -> list[int]:
        kept = self._kept()
        return [index for index in self.middle(depth) if not any(index in span for span in kept)]
