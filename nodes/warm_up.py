"""The node that a warm-up puts into its workflow.

It is marked for developers, which keeps it out of the node menu.
"""

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..hosts.comfy.server import warm_up_prompts
from .common import ADVANCED_MENU


class WarmUpSteps(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=warm_up_prompts.STEPS_NODE,
            display_name="Warm-up Steps",
            category=ADVANCED_MENU,
            description="Cuts every sampling run of this model down to a few steps.",
            is_dev_only=True,
            inputs=[
                io.Model.Input("model", tooltip="The model on its way to a sampler."),
                io.Int.Input(
                    "steps",
                    default=warm_up_prompts.DEFAULT_STEPS,
                    min=1,
                    max=warm_up_prompts.MAX_STEPS,
                    tooltip="The most steps that run.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="For the sampler.")],
        )

    @classmethod
    def execute(cls, model: ModelPatcher, steps: int) -> io.NodeOutput:
        return io.NodeOutput(warm_up_prompts.with_fewer_steps(model, steps))
