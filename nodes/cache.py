"""The cache node."""

from typing import Any

from comfy_api.latest import io

from ..core.cache.settings import FORECASTS, DBCacheSettings
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.sampling import with_cache


class ApplyDBCache(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        default = DBCacheSettings()
        return io.Schema(
            node_id="BlockstrideDBCache",
            display_name="Apply DBCache",
            category="Blockstride",
            description="Skips the middle blocks in steps where the first blocks' work has barely changed.",
            inputs=[
                io.Model.Input("model"),
                io.Float.Input(
                    "threshold", default=default.threshold, min=0.0, max=10.0, step=0.01, round=0.001, optional=True,
                    tooltip="The relative change below which a step is skipped. Higher is faster; 0 skips nothing.",
                ),
                io.Int.Input(
                    "first_blocks", default=default.first_blocks, min=0, max=1000, optional=True,
                    tooltip="Blocks that always run and measure the change. 0 chooses by the model's depth.",
                ),
                io.Int.Input(
                    "last_blocks", default=default.last_blocks, min=0, max=1000, optional=True,
                    tooltip="Blocks at the end that always run.",
                ),
                io.Int.Input(
                    "warmup_steps", default=default.warmup_steps, min=-1, max=10000, optional=True, advanced=True,
                    tooltip="Steps at the start that are never skipped. -1 chooses by the run's number of steps.",
                ),
                io.Combo.Input(
                    "forecast", options=list(FORECASTS), default=default.forecast, optional=True, advanced=True,
                    tooltip="linear extends the trend of the last two computed steps; none repeats the last.",
                ),
            ],
            outputs=[io.Model.Output()],
            hidden=[io.Hidden.unique_id],
        )  # fmt: skip

    @classmethod
    def execute(cls, model: Any, **settings: Any) -> io.NodeOutput:
        return io.NodeOutput(with_cache(model, DBCacheSettings(**settings), Reporter("DBCache", cls.hidden.unique_id)))
