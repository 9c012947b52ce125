"""The nodes that load and run a diffusers pipeline."""

import time
from typing import Any

from comfy_api.latest import io

from ..core.base.notices import Notice
from ..core.comm.parallel_config import ParallelConfig
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.stages import pipelines
from .common import ADVANCED_MENU, MAX_SEED, Config

Pipeline = io.Custom("BLOCKSTRIDE_PIPELINE")


class LoadPipeline(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideLoadPipeline",
            display_name="Load Diffusers Pipeline",
            category=ADVANCED_MENU,
            description=(
                "Loads a pipeline from its folder under models/diffusers. It needs the diffusers "
                "package."
            ),
            inputs=[
                io.Combo.Input(
                    "name",
                    options=sorted(pipelines.folders()),
                    tooltip="A folder with model_index.json.",
                ),
                io.Combo.Input(
                    "dtype",
                    options=list(pipelines.DTYPES),
                    default="auto",
                    optional=True,
                    tooltip="auto is bfloat16 on cards that have it.",
                ),
                io.Combo.Input(
                    "offload",
                    options=list(pipelines.OFFLOADS),
                    default="model",
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "What comes to the card at a time: a whole model, or with sequential one "
                        "layer."
                    ),
                ),
            ],
            outputs=[
                Pipeline.Output(display_name="pipeline", tooltip="For Run Diffusers Pipeline.")
            ],
        )

    @classmethod
    def validate_inputs(cls, name: object) -> bool | str:
        """Replace ComfyUI's check against the list, which would refuse another case
        or a backslash.
        """
        try:
            return name is None or bool(pipelines.folder_of(str(name)))
        except ValueError as error:
            return str(error)

    @classmethod
    def execute(cls, name: object, dtype: str = "auto", offload: str = "model") -> io.NodeOutput:
        return io.NodeOutput(pipelines.load(str(name), dtype, offload))


def _size(name: str, maximum: int) -> io.Input:
    return io.Int.Input(
        name, default=0, min=0, max=maximum, optional=True, tooltip="0 leaves it to the pipeline."
    )


class RunPipeline(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideRunPipeline",
            display_name="Run Diffusers Pipeline",
            category=ADVANCED_MENU,
            description=(
                "Makes pictures or a video with a diffusers pipeline, with a cache and on "
                "several GPUs."
            ),
            inputs=[
                Pipeline.Input("pipeline", tooltip="From Load Diffusers Pipeline."),
                io.String.Input("prompt", multiline=True, tooltip="What to show."),
                Config.Input(
                    "config",
                    optional=True,
                    tooltip="From Parallel Config. Without it, one GPU works.",
                ),
                io.String.Input(
                    "negative", default="", multiline=True, optional=True, tooltip="What to avoid."
                ),
                io.Int.Input(
                    "seed",
                    default=0,
                    min=0,
                    max=MAX_SEED,
                    optional=True,
                    control_after_generate=True,
                    tooltip="Chooses the noise.",
                ),
                io.Int.Input(
                    "steps",
                    default=20,
                    min=1,
                    max=10000,
                    optional=True,
                    tooltip="Steps of denoising.",
                ),
                io.Float.Input(
                    "guidance",
                    default=0.0,
                    min=0.0,
                    max=100.0,
                    step=0.05,
                    round=0.01,
                    optional=True,
                    tooltip=(
                        "0 leaves it to the pipeline. With a negative it is the real CFG scale."
                    ),
                ),
                _size("width", 16384),
                _size("height", 16384),
                _size("frames", 10000),
                io.Int.Input(
                    "batch_size",
                    default=1,
                    min=1,
                    max=4096,
                    optional=True,
                    advanced=True,
                    tooltip="How many to make at once.",
                ),
                io.Float.Input(
                    "speedup",
                    default=1.0,
                    min=1.0,
                    max=20.0,
                    step=0.05,
                    round=0.01,
                    optional=True,
                    tooltip="Above 1, Auto Cache makes so many times fewer model calls.",
                ),
                io.Float.Input(
                    "threshold",
                    default=0.0,
                    min=0.0,
                    max=10.0,
                    step=0.005,
                    round=0.001,
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "Above 0, DBCache skips blocks whose change is less. Leave speedup at 1 "
                        "for it."
                    ),
                ),
            ],
            outputs=[io.Image.Output(tooltip="The pictures, or the frames of a video.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        pipeline: Any,
        config: ParallelConfig | None = None,
        speedup: float = 1.0,
        threshold: float = 0.0,
        **picture: Any,
    ) -> io.NodeOutput:
        cache_settings = {}
        if speedup > 1:
            cache_settings["speedup"] = speedup
        if threshold:
            cache_settings["threshold"] = threshold
        start = time.perf_counter()
        images, parts, notices = pipelines.run(
            pipeline, pipelines.PipelineInputs(**picture), cache_settings, config
        )
        summaries = []
        for name, part in parts.items():
            summaries.append(f"{name}: {part['summary']}")
            for code, text in zip(part["notice_codes"], part["notices"], strict=True):
                notices.append(Notice(code, f"{name}: {text}"))
        summary = "; ".join(summaries) or "plain run"
        reporter = Reporter("Run Diffusers Pipeline", cls.hidden.unique_id)
        entry = reporter.say(summary, notices, {"parts": parts}, time.perf_counter() - start)
        return io.NodeOutput(images, ui={"blockstride": [entry]})
