"""The cache nodes."""

from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..core.base.plan_format import is_blank
from ..core.optimizations.block_cache.settings import (
    DBCacheSettings,
    DBPruneSettings,
)
from ..core.optimizations.step_cache.auto_cache import AutoCache, AutoCacheSettings
from ..core.optimizations.step_cache.plan import CachePlan
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning import plan_files
from .block_cache_inputs import dbcache_inputs, dbprune_inputs
from .common import model_node_schema, plan_fingerprint, speedup_input


class ApplyAutoCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = (
            "Optional: link or paste a plan from Tune Cache, or type a saved plan's name. "
            "speedup is then unused."
        )
        plan = io.String.Input("plan", default="", optional=True, tooltip=tooltip)
        description = "Gives the speed-up that you set, on any model, by forecasting whole steps."
        return model_node_schema(
            "AutoCache",
            "Apply Auto Cache",
            description,
            [speedup_input(), plan],
            ["teacache", "skip steps"],
        )

    @classmethod
    def fingerprint_inputs(cls, plan: object = "", **inputs: Any) -> str:
        return plan_fingerprint(plan)

    @classmethod
    def execute(cls, model: ModelPatcher, plan: str = "", **inputs: Any) -> io.NodeOutput:
        from ..hosts.comfy.sampling.requests import with_optimization

        parsed_plan = None if is_blank(plan) else CachePlan.from_json(plan_files.text_of(plan))
        settings = AutoCacheSettings(plan=parsed_plan, **inputs)
        reporter = Reporter("Auto Cache", cls.hidden.unique_id, live=True)
        return io.NodeOutput(with_optimization(model, AutoCache, settings, reporter))


class ApplyDBCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = (
            "Skips the middle blocks in steps where the first blocks' work has barely changed."
        )
        return model_node_schema(
            "DBCache",
            "Apply DBCache",
            description,
            dbcache_inputs(),
            ["teacache", "first block cache"],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, **inputs: Any) -> io.NodeOutput:
        from ..core.optimizations.block_cache.optimization import BlockCache
        from ..hosts.comfy.sampling.requests import with_optimization

        reporter = Reporter("DBCache", cls.hidden.unique_id, live=True)
        return io.NodeOutput(
            with_optimization(model, BlockCache, DBCacheSettings(**inputs), reporter)
        )


class ApplyDBPrune(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        description = "Skips each block whose input has barely changed since it last ran."
        return model_node_schema("DBPrune", "Apply DBPrune", description, dbprune_inputs())

    @classmethod
    def execute(cls, model: ModelPatcher, **inputs: Any) -> io.NodeOutput:
        from ..core.optimizations.block_cache.optimization import BlockCache
        from ..hosts.comfy.sampling.requests import with_optimization

        reporter = Reporter("DBPrune", cls.hidden.unique_id, live=True)
        return io.NodeOutput(
            with_optimization(model, BlockCache, DBPruneSettings(**inputs), reporter)
        )
