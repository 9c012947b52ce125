"""The block caches' settings, and the values that they take for one model and run."""

import math
import re
from dataclasses import dataclass, fields

from ...base.extrapolation import POINTS_KEPT
from ...base.wording import counted

_RESIDUAL_OR_HIDDEN = ("residual", "hidden")
CHOICES = {
    "forecast": tuple(POINTS_KEPT),
    "probe": _RESIDUAL_OR_HIDDEN,
    "cache": _RESIDUAL_OR_HIDDEN,
    "text_cache": _RESIDUAL_OR_HIDDEN,
    "mask_mode": ("dynamic", "static"),
    "store": ("device", "ram"),
}
"""The allowed values of each setting that is a choice."""
_MINIMUMS = {"warmup_steps": -1, "subsample": 1}
"""The numeric settings whose minimum is not 0."""

_MAX_TEXT_LENGTH = 100_000
_SEPARATORS = r"[\s,;\[\]()\ufeff]+"
_DASH = r" ?[-\u2013] ?"
_BLOCK_RANGE = "(?P<first>[0-9]{1,6})(?:-(?P<last>[0-9]{1,6}))?"

# The defaults grow with the model's depth and with the run's steps.
_DEPTH_PER_FIRST_BLOCK = 24
_STEPS_PER_WARMUP_STEP = 6
_MIN_WARMUP_STEPS = 2


def _split_list(name: str, text: str) -> list[str]:
    """Return the items of a list as a user has typed it, with each range as `first-last`."""
    if len(text) > _MAX_TEXT_LENGTH:
        raise ValueError(f"{name} has {len(text):,} characters, and may have {_MAX_TEXT_LENGTH:,}.")
    single_spaced = " ".join(text.split())
    items = re.split(_SEPARATORS, re.sub(_DASH, "-", single_spaced))
    return [item for item in items if item]


def _parse_block_range(item: str) -> range:
    """Return the blocks that one item of `keep_blocks` names, such as `3` or `10-12`."""
    match = re.fullmatch(_BLOCK_RANGE, item)
    if match:
        first = int(match["first"])
        last = int(match["last"] or match["first"])
        if first <= last:
            return range(first, last + 1)
    raise ValueError(
        f"keep_blocks has {item[:40]!r}. Give block numbers and rising ranges: 3, 10-12."
    )


def _check_setting(name: str, value: object) -> None:
    if name in CHOICES and value not in CHOICES[name]:
        raise ValueError(f"{name} is {value!r}. Choose {' or '.join(CHOICES[name])}.")
    minimum = _MINIMUMS.get(name, 0)
    if isinstance(value, int | float) and not minimum <= value < math.inf:
        raise ValueError(f"{name} is {value}. Set it to a number from {minimum} up.")


@dataclass(frozen=True)
class BlockSettings:
    """The settings that DBCache and DBPrune share. Fields are named as the nodes' inputs are."""

    threshold: float = 0.12
    first_blocks: int = 0
    """With 0, it is chosen by the model's depth."""
    last_blocks: int = 0
    warmup_steps: int = -1
    """With -1, it is chosen by the run's steps."""
    forecast: str = "linear"
    cache: str = "residual"
    text_cache: str = "residual"
    start_percent: float = 0.0
    end_percent: float = 1.0
    important_tokens: float = 0.0
    subsample: int = 1
    store: str = "device"

    def __post_init__(self) -> None:
        for field in fields(self):
            _check_setting(field.name, getattr(self, field.name))
        if not self.start_percent < self.end_percent <= 1:
            raise ValueError(
                f"start_percent is {self.start_percent:g} and end_percent is {self.end_percent:g}. "
                "The start must come before the end, and the end be 1 at most."
            )

    @property
    def can_skip(self) -> bool:
        return self.threshold > 0

    def middle(self, depth: int) -> range:
        """Return the blocks between the first and the last ones, which always run.

        This raises a `ValueError` if the settings don't suit a model of so many blocks.
        """
        first_blocks = self.first_blocks or max(1, round(depth / _DEPTH_PER_FIRST_BLOCK))
        if first_blocks + self.last_blocks > depth:
            raise ValueError(
                f"first_blocks ({first_blocks}) plus last_blocks ({self.last_blocks}) is more than "
                f"the model's {counted(depth, 'block')}. "
                f"Lower them until they add up to less than {depth}."
            )
        return range(first_blocks, depth - self.last_blocks)

    def prunable(self, depth: int) -> list[int]:
        """Return the middle blocks that the user has not asked to keep."""
        return list(self.middle(depth))

    def warmup(self, steps: int) -> int:
        """Return how many steps are computed before any is skipped.

        The first steps settle the composition, and a forecast needs two of them.
        """
        if self.warmup_steps >= 0:
            return self.warmup_steps
        return max(_MIN_WARMUP_STEPS, round(steps / _STEPS_PER_WARMUP_STEP))

    def is_residual(self, kind: str) -> bool:
        """Return whether what blocks add to this kind of token is stored, and not their output."""
        stored_value = self.text_cache if kind == "txt" else self.cache
        return stored_value == "residual"


@dataclass(frozen=True)
class DBCacheSettings(BlockSettings):
    """The settings of DBCache. Each cap, whose name starts with `max_`, is off at 0."""

    probe: str = "residual"
    max_skips: int = 0
    max_skips_in_a_row: int = 0
    max_total_change: float = 0.0
    step_mask: str = ""
    mask_mode: str = "dynamic"

    def __post_init__(self) -> None:
        super().__post_init__()
        for character in self.mask:
            if character not in "01":
                raise ValueError(
                    f"step_mask has {character!r}. "
                    "Give 1 for a step to compute and 0 for one to skip: 1101."
                )

    @property
    def mask(self) -> str:
        """The step mask without its separators, so that it has one digit for each step."""
        return "".join(_split_list("step_mask", self.step_mask))

    @property
    def can_skip(self) -> bool:
        return super().can_skip or (self.mask_mode == "static" and "0" in self.mask)

    def warmup(self, steps: int) -> int:
        if self.mask and self.warmup_steps < 0:
            return 0  # A mask says for itself how a run starts.
        return super().warmup(steps)


@dataclass(frozen=True)
class DBPruneSettings(BlockSettings):
    """The settings of DBPrune."""

    threshold: float = 0.05
    keep_blocks: str = ""
    relax: bool = False
    memory_gb: float = 4.0
    """The limit for all conditionings together, counted at the whole sequence's length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._kept_ranges()  # This raises if the text can't be parsed.

    def middle(self, depth: int) -> range:
        highest_kept = max((blocks[-1] for blocks in self._kept_ranges()), default=0)
        if highest_kept >= max(depth, 1):
            raise ValueError(
                f"keep_blocks has {highest_kept}, and this model's blocks are 0 to {depth - 1}."
            )
        return super().middle(depth)

    def prunable(self, depth: int) -> list[int]:
        kept_ranges = self._kept_ranges()

        def is_kept(index: int) -> bool:
            return any(index in blocks for blocks in kept_ranges)

        return [index for index in self.middle(depth) if not is_kept(index)]

    def _kept_ranges(self) -> list[range]:
        return [_parse_block_range(item) for item in _split_list("keep_blocks", self.keep_blocks)]
