"""The cache nodes."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from comfy_api.latest import io

from ..core.base.plan_format import is_blank
from ..core.optimizations.block_cache.settings import (
    CHOICES,
    BlockSettings,
    DBCacheSettings,
    DBPruneSettings,
)
from ..core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ..core.optimizations.step_cache.plan import Plan
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning import plan_files

MENU, ADVANCED = "Blockstride", "Blockstride/advanced"
MODEL_TIP = "Link it to the sampler or guider."
_FACE = {"threshold", "first_blocks", "last_blocks"}
_WIDGETS: dict[str, tuple[tuple[float, float] | None, str]] = {  # range and tooltip
    "threshold": (
        (0, 10),
        "The relative change below which blocks are skipped. Higher is faster; 0 skips nothing.",
    ),
    "first_blocks": (
        (0, 1000),
        "Blocks at the start that always run. 0 chooses by the model's depth.",
    ),
    "last_blocks": ((0, 1000), "Blocks at the end that always run."),
    "warmup_steps": (
        (-1, 10000),
        "Steps at the start that always run. -1 chooses by the run's number of steps.",
    ),
    "forecast": (
        None,
        "How stored values are carried forward. They keep 2, 1, 3 and 8 computed steps.",
    ),
    "cache": (
        None,
        "What is stored for picture and sound: what the skipped blocks add, or their whole output.",
    ),
    "text_cache": (
        None,
        "The same for the text, in models whose blocks carry it in a stream of its own.",
    ),
    "start_percent": ((0, 1), "Nothing is skipped before this share of the model's schedule."),
    "end_percent": ((0, 1), "Nothing is skipped after this share of the model's schedule."),
    "important_tokens": (
        (0, 10),
        "Above 0, only tokens whose own change is over this are measured, if there are any.",
    ),
    "subsample": ((1, 1024), "Measures every so many channels."),
    "store": (
        None,
        "Where stored values wait. ram saves VRAM, at the cost of copying them in each call.",
    ),
    "probe": (None, "What is measured: what the first blocks add, or their whole output."),
    "max_skips": ((0, 10000), "The most steps to skip in a run. 0 is no cap."),
    "max_skips_in_a_row": ((0, 10000), "The most steps to skip in a row. 0 is no cap."),
    "max_total_change": (
        (0, 1000),
        "Skipping ends once the skipped steps' changes add up to this. 0 is no cap.",
    ),
    "step_mask": (
        None,
        "A digit for each step, as in 1110 1010. 1 always computes, and 0 may skip.",
    ),
    "mask_mode": (
        None,
        "Whether a 0 in the mask asks the threshold (dynamic) or skips outright (static).",
    ),
    "keep_blocks": (None, "Blocks that are never pruned, counted from 0, as in 3, 10-12."),
    "relax": (
        None,
        "Lets the threshold rise, to under twice its value, in steps whose first blocks are near it.",
    ),
    "memory_gb": (
        (0, 4096),
        "The most that is stored. Blocks for which there is no room always run.",
    ),
}
# Workflows store widget values by position, so these only ever grow at the end.
_SHARED = "threshold first_blocks last_blocks warmup_steps forecast cache text_cache start_percent end_percent"
_DBCACHE = f"{_SHARED} important_tokens subsample store probe max_skips max_skips_in_a_row max_total_change"
_DBCACHE += " step_mask mask_mode"
_DBPRUNE = f"{_SHARED} important_tokens subsample store keep_blocks relax memory_gb"


def _widget(name: str, default: Any) -> Any:
    span, tooltip = _WIDGETS[name]
    common = {
        "default": default,
        "tooltip": tooltip,
        "optional": True,
        "advanced": name not in _FACE,
    }
    if name in CHOICES:
        return io.Combo.Input(name, options=list(CHOICES[name]), **common)
    if span is None:
        return (io.Boolean if isinstance(default, bool) else io.String).Input(name, **common)
    if isinstance(default, int):
        return io.Int.Input(name, min=span[0], max=span[1], **common)
    return io.Float.Input(name, min=span[0], max=span[1], step=0.01, round=0.001, **common)


def _widgets(names: str, defaults: BlockSettings) -> list[Any]:
    return [_widget(name, asdict(defaults)[name]) for name in names.split()]


def speedup_input() -> Any:
    return io.Float.Input(
        "speedup", default=AutoCacheSettings().speedup, min=1.0, max=20.0, step=0.1, round=0.01, optional=True,
        tooltip="How many times faster to sample. Start with 2, or with 1.5 under 16 steps. 1 skips nothing.",
    )  # fmt: skip


def plan_fingerprint(plan: Any) -> str:
    """A saved plan may change under its name."""
    try:
        return plan_files.text_of(plan) if isinstance(plan, str) else ""
    except (ValueError, OSError):  # the node itself reports that
        return ""


def patch_schema(
    name: str,
    title: str,
    description: str,
    widgets: list[Any],
    aliases: Sequence[str] = (),
    menu: str = ADVANCED,
) -> io.Schema:
    return io.Schema(
        node_id=f"Blockstride{name}",
        display_name=title,
        category=menu,
        search_aliases=list(aliases),
        description=description,
        inputs=[
            io.Model.Input(
                "model", tooltip="From any model loader. It may come before or after LoRAs."
            ),
            *widgets,
        ],
        outputs=[io.Model.Output(tooltip=MODEL_TIP)],
        hidden=[io.Hidden.unique_id],
        not_idempotent=True,
    )


class ApplyAutoCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "Optional: link or paste a plan from Tune Cache, or type a saved plan's name. speedup is then unused."
        plan = io.String.Input("plan", default="", optional=True, tooltip=tooltip)
        description = "Gives the speed-up that you set, on any model, by forecasting whole steps."
        return patch_schema(
            "AutoCache",
            "Apply Auto Cache",
            description,
            [speedup_input(), plan],
            ["teacache", "skip steps"],
        )

    @classmethod
    def fingerprint_inputs(cls, plan: Any = "", **given: Any) -> str:
        return plan_fingerprint(plan)

    @classmethod
    def execute(cls, model: Any, plan: str = "", **given: Any) -> io.NodeOutput:
        from ..hosts.comfy.sampling.requests import with_optimization

        settings = AutoCacheSettings(
            plan=None if is_blank(plan) else Plan.from_json(plan_files.text_of(plan)), **given
        )
        reporter = Reporter("Auto Cache", cls.hidden.unique_id, panel=True)
        return io.NodeOutput(with_optimization(model, AutoCache, settings, reporter))


class ApplyDBCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = (
            "Skips the middle blocks in steps where the first blocks' work has barely changed."
        )
        return patch_schema(
            "DBCache",
            "Apply DBCache",
            description,
            _widgets(_DBCACHE, DBCacheSettings()),
            ["teacache", "first block cache"],
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        from ..core.optimizations.block_cache.optimization import BlockCache
        from ..hosts.comfy.sampling.requests import with_optimization

        reporter = Reporter("DBCache", cls.hidden.unique_id, panel=True)
        return io.NodeOutput(
            with_optimization(model, BlockCache, DBCacheSettings(**settings), reporter)
        )


class ApplyDBPrune(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = "Skips each block whose input has barely changed since it last ran."
        return patch_schema(
            "DBPrune", "Apply DBPrune", description, _widgets(_DBPRUNE, DBPruneSettings())
        )

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        from ..core.optimizations.block_cache.optimization import BlockCache
        from ..hosts.comfy.sampling.requests import with_optimization

        reporter = Reporter("DBPrune", cls.hidden.unique_id, panel=True)
        return io.NodeOutput(
            with_optimization(model, BlockCache, DBPruneSettings(**settings), reporter)
        )
