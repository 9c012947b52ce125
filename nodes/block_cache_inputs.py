"""The inputs of the two block caches."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from comfy_api.latest import io

from ..core.optimizations.block_cache.settings import (
    CHOICES,
    BlockSettings,
    DBCacheSettings,
    DBPruneSettings,
)


@dataclass(frozen=True)
class _Widget:
    """How a setting is shown. Its type and its default come from the settings' class."""

    tooltip: str
    minimum: int | None = None
    maximum: int | None = None


_WIDGETS = {
    "threshold": _Widget(
        "The relative change below which blocks are skipped. Higher is faster; 0 skips nothing.",
        minimum=0,
        maximum=10,
    ),
    "first_blocks": _Widget(
        "Blocks at the start that always run. 0 chooses by the model's depth.",
        minimum=0,
        maximum=1000,
    ),
    "last_blocks": _Widget("Blocks at the end that always run.", minimum=0, maximum=1000),
    "warmup_steps": _Widget(
        "Steps at the start that always run. -1 chooses by the run's number of steps.",
        minimum=-1,
        maximum=10000,
    ),
    "forecast": _Widget(
        "How stored values are carried forward. They keep 2, 1, 3 and 8 computed steps."
    ),
    "cache": _Widget(
        "What is stored for picture and sound: what the skipped blocks add, or their whole output."
    ),
    "text_cache": _Widget(
        "The same for the text, in models whose blocks carry it in a stream of its own."
    ),
    "start_percent": _Widget(
        "Nothing is skipped before this share of the model's schedule.", minimum=0, maximum=1
    ),
    "end_percent": _Widget(
        "Nothing is skipped after this share of the model's schedule.", minimum=0, maximum=1
    ),
    "important_tokens": _Widget(
        "Above 0, only tokens whose own change is over this are measured, if there are any.",
        minimum=0,
        maximum=10,
    ),
    "subsample": _Widget("Measures every so many channels.", minimum=1, maximum=1024),
    "store": _Widget(
        "Where stored values wait. ram saves VRAM, at the cost of copying them in each call."
    ),
    "probe": _Widget("What is measured: what the first blocks add, or their whole output."),
    "max_skips": _Widget("The most steps to skip in a run. 0 is no cap.", minimum=0, maximum=10000),
    "max_skips_in_a_row": _Widget(
        "The most steps to skip in a row. 0 is no cap.", minimum=0, maximum=10000
    ),
    "max_total_change": _Widget(
        "Skipping ends once the skipped steps' changes add up to this. 0 is no cap.",
        minimum=0,
        maximum=1000,
    ),
    "step_mask": _Widget(
        "A digit for each step, as in 1110 1010. 1 always computes, and 0 may skip."
    ),
    "mask_mode": _Widget(
        "Whether a 0 in the mask asks the threshold (dynamic) or skips outright (static)."
    ),
    "keep_blocks": _Widget("Blocks that are never pruned, counted from 0, as in 3, 10-12."),
    "relax": _Widget(
        "Lets the threshold rise, to under twice its value, in steps whose first blocks are "
        "near it."
    ),
    "memory_gb": _Widget(
        "The most that is stored. Blocks for which there is no room always run.",
        minimum=0,
        maximum=4096,
    ),
}
_ALWAYS_SHOWN = {"threshold", "first_blocks", "last_blocks"}

# Workflows store widget values by position, so a new name goes at the end of a node's own list.
_SHARED = [
    "threshold",
    "first_blocks",
    "last_blocks",
    "warmup_steps",
    "forecast",
    "cache",
    "text_cache",
    "start_percent",
    "end_percent",
    "important_tokens",
    "subsample",
    "store",
]
_DBCACHE = [
    *_SHARED,
    "probe",
    "max_skips",
    "max_skips_in_a_row",
    "max_total_change",
    "step_mask",
    "mask_mode",
]
_DBPRUNE = [*_SHARED, "keep_blocks", "relax", "memory_gb"]


def dbcache_inputs() -> list[io.Input]:
    return _inputs(_DBCACHE, DBCacheSettings())


def dbprune_inputs() -> list[io.Input]:
    return _inputs(_DBPRUNE, DBPruneSettings())


def _inputs(names: Sequence[str], settings: BlockSettings) -> list[io.Input]:
    defaults = asdict(settings)
    return [_input(name, defaults[name]) for name in names]


def _input(name: str, default: object) -> io.Input:
    widget = _WIDGETS[name]
    options = {
        "default": default,
        "tooltip": widget.tooltip,
        "optional": True,
        "advanced": name not in _ALWAYS_SHOWN,
    }
    if name in CHOICES:
        return io.Combo.Input(name, options=list(CHOICES[name]), **options)
    if isinstance(default, bool):
        return io.Boolean.Input(name, **options)
    if isinstance(default, str):
        return io.String.Input(name, **options)
    if isinstance(default, int):
        return io.Int.Input(name, min=widget.minimum, max=widget.maximum, **options)
    return io.Float.Input(
        name, min=widget.minimum, max=widget.maximum, step=0.01, round=0.001, **options
    )
