"""The one node that most people need."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..core.comm.devices import parse_devices
from ..core.comm.parallel_config import ParallelConfig
from ..hosts.comfy.report import Reporter
from .common import MAIN_MENU, model_node_schema


class Accelerate(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        widgets = [
            io.Combo.Input(
                "quality",
                options=["exact", "close", "fast"],
                default="close",
                optional=True,
                tooltip="exact keeps the picture. close skips steps while a difference is hard to "
                "see. fast skips more, so details may differ.",
            ),
            io.String.Input(
                "devices",
                default="auto",
                optional=True,
                advanced=True,
                tooltip=(
                    "Leave it at auto to use every GPU that helps, or list the GPUs to use, as "
                    "in 0,1."
                ),
            ),
            io.Boolean.Input(
                "work_ahead",
                default=True,
                optional=True,
                advanced=True,
                tooltip="While prompts wait in the queue, the other GPUs start on them, and their "
                "texts are encoded together. Files and their order stay the same.",
            ),
        ]
        description = (
            "Makes sampling faster. It chooses how when the sampler starts, and says what it "
            "chose and why."
        )
        aliases = (
            "speed",
            "speed up",
            "faster",
            "gpu",
            "multi gpu",
            "multi-gpu",
            "cache",
            "teacache",
            "easycache",
            "vram",
        )
        # The search finds a node by its aliases, but ranks it by its name alone.
        return model_node_schema(
            "Accelerate", "Accelerate (speed up)", description, widgets, aliases, MAIN_MENU
        )

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        quality: str = "close",
        devices: str = "auto",
        work_ahead: bool = True,
    ) -> io.NodeOutput:
        from ..core.policy.presets import Preset
        from ..hosts.comfy.sampling.requests import with_preset

        preset = Preset(quality, ParallelConfig(parse_devices(devices)), work_ahead)
        reporter = Reporter("Accelerate", cls.hidden.unique_id, live=True)
        return io.NodeOutput(with_preset(model, preset, reporter))
