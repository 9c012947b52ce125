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
        "Raise it by 0.02 at a time for more speed, and lower it if details suffer. 0 skips "
        "nothing.",
        minimum=0,
        maximum=10,
    ),
    "first_blocks": _Widget(
        "Raise it if the picture suffers at any threshold, since more blocks then judge each step. "
        "0 suits most models.",
        minimum=0,
        maximum=1000,
    ),
    "last_blocks": _Widget(
        "Set it to 2 or more if skipped steps leave the picture blurred. Those blocks always run.",
        minimum=0,
        maximum=1000,
    ),
    "warmup_steps": _Widget(
        "Raise it if the composition changes, since the first steps decide that. -1 takes a sixth "
        "of the steps.",
        minimum=-1,
        maximum=10000,
    ),
    "forecast": _Widget(
        "Keep linear. Choose none to save memory or with a sampler that adds noise, and quadratic "
        "or chebyshev only with many steps."
    ),
    "cache": _Widget("Keep residual. Choose hidden only to match settings from cache-dit."),
    "text_cache": _Widget(
        "Keep residual. Choose hidden only to match settings from cache-dit, for the text's tokens."
    ),
    "start_percent": _Widget(
        "Raise it to protect the composition, whatever the number of steps.", minimum=0, maximum=1
    ),
    "end_percent": _Widget(
        "Lower it to about 0.9 if fine detail suffers, so that the last steps always run.",
        minimum=0,
        maximum=1,
    ),
    "important_tokens": _Widget(
        "Set it near threshold if a small moving part of a video suffers. Only tokens that change "
        "by more are then measured.",
        minimum=0,
        maximum=10,
    ),
    "subsample": _Widget(
        "Raise it to 4 or 8 to measure a long video with less time and memory.",
        minimum=1,
        maximum=1024,
    ),
    "store": _Widget("Choose ram if VRAM runs out. That costs a copy in each step."),
    "probe": _Widget(
        "Keep residual. With hidden, the measured changes are smaller, so lower threshold too."
    ),
    "max_skips": _Widget(
        "Set it to limit the loss in any run to so many steps. 0 is no limit.",
        minimum=0,
        maximum=10000,
    ),
    "max_skips_in_a_row": _Widget(
        "Set it to 2 or 3 if a high threshold makes motion jerky. 0 is no limit.",
        minimum=0,
        maximum=10000,
    ),
    "max_total_change": _Widget(
        "Set it to a few times threshold to stop skipping once that much has added up. 0 is no "
        "limit.",
        minimum=0,
        maximum=1000,
    ),
    "step_mask": _Widget(
        "To choose the steps yourself, type a digit for each, as in 1110 1010. 1 always computes."
    ),
    "mask_mode": _Widget(
        "Choose static to skip at every 0 of step_mask, which gives the same speed in every run."
    ),
    "keep_blocks": _Widget(
        "If you know that some blocks must always run, list them from 0, as in 3, 10-12."
    ),
    "relax": _Widget("Switch it on to skip more blocks in calm steps, at some cost in detail."),
    "memory_gb": _Widget(
        "Lower it if VRAM runs out, and raise it if the node says that blocks had no room.",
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
        name, min=widget.minimum, max=widget.maximum, step=0.005, round=0.001, **options
    )
