"""The nodes that speed up upscale models."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..core.comm.parallel_config import ParallelConfig
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.stages.upscale.settings import FULL, PRECISIONS, Settings
from .common import ADVANCED_MENU, EVERY_GPU, MAIN_MENU, config_input


def _model_input() -> io.Input:
    return io.UpscaleModel.Input("upscale_model", tooltip="From Load Upscale Model.")


def _precision_input() -> io.Input:
    return io.Combo.Input(
        "precision",
        options=list(PRECISIONS),
        default=FULL,
        optional=True,
        tooltip="full gives the stock node's picture. half is faster on most cards, and is taken "
        "only if the model supports it and a first tile looks the same.",
    )


class ParallelUpscale(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideUpscale",
            display_name="Parallel Upscale",
            category=MAIN_MENU,
            search_aliases=["upscaler", "esrgan", "multi gpu"],
            description="Replaces Upscale Image (using Model). All GPUs share the work.",
            inputs=[
                _model_input(),
                io.Image.Input("image", tooltip="The pictures, or the frames of a video."),
                config_input(),
                _precision_input(),
            ],
            outputs=[io.Image.Output(tooltip="The same, enlarged by the model's own factor.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls,
        upscale_model: Any,
        image: Tensor,
        config: ParallelConfig = EVERY_GPU,
        precision: str = FULL,
    ) -> io.NodeOutput:
        from ..hosts.comfy.stages.upscale.whole_images import upscale

        settings = Settings(config, precision, Reporter("Parallel Upscale", cls.hidden.unique_id))
        return io.NodeOutput(upscale(upscale_model, image, settings))


class ParallelUpscaleModel(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideUpscaleModel",
            display_name="Parallel Upscale Model",
            category=ADVANCED_MENU,
            description="An upscale model that works on several GPUs for the nodes that you have, "
            "such as Ultimate SD Upscale.",
            inputs=[_model_input(), config_input(), _precision_input()],
            outputs=[io.UpscaleModel.Output(tooltip="Link it to any node that takes one.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls, upscale_model: Any, config: ParallelConfig = EVERY_GPU, precision: str = FULL
    ) -> io.NodeOutput:
        from ..hosts.comfy.stages.upscale.parallel_model import with_lookahead

        reporter = Reporter("Parallel Upscale Model", cls.hidden.unique_id)
        return io.NodeOutput(with_lookahead(upscale_model, Settings(config, precision, reporter)))
