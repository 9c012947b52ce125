"""The node that makes each step cheaper."""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..core.policy.baking import AUTO, PRECISIONS
from ..hosts.comfy.report import Reporter
from .common import MAIN_MENU, model_node_schema


class BakeModel(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        precision = io.Combo.Input(
            "precision",
            options=list(PRECISIONS),
            default=AUTO,
            optional=True,
            tooltip="auto takes int8 where that is faster on your card, or makes the model fit. "
            "same only folds the LoRAs in, and keeps the picture.",
        )
        description = (
            "Folds the LoRAs before it into the model, and stores that in int8. It writes a "
            "large file once, and reuses it."
        )
        return model_node_schema(
            "Bake",
            "Bake Model",
            description,
            [precision],
            aliases=("int8", "quantize", "merge lora", "vram"),
            menu=MAIN_MENU,
            model_tooltip="From the last LoRA, or from the loader.",
        )

    @classmethod
    def execute(cls, model: ModelPatcher, precision: str = AUTO) -> io.NodeOutput:
        from ..hosts.comfy.baking.bake import bake

        return io.NodeOutput(bake(model, precision, Reporter("Bake Model", cls.hidden.unique_id)))
