"""The embedded model's prompt. It is marked for developers, which keeps it out of the node menu."""

from comfy_api.latest import io

from ..demo import vocabulary
from .common import ADVANCED_MENU


class DemoPrompt(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        words = "; ".join(f"{slot}: {', '.join(words)}" for slot, words in vocabulary.SLOTS.items())
        return io.Schema(
            node_id="BlockstrideDemoPrompt",
            display_name="Demo Prompt",
            category=ADVANCED_MENU,
            description=(
                "Conditioning for Blockstride's embedded miniature, and for no other model."
            ),
            is_dev_only=True,
            inputs=[
                io.String.Input("text", multiline=True, tooltip=f"It knows these words. {words}.")
            ],
            outputs=[io.Conditioning.Output(tooltip="For the sampler of the demo.")],
        )

    @classmethod
    def execute(cls, text: str) -> io.NodeOutput:
        embedding = vocabulary.embed(text)[None]
        conditioning = [[embedding, {}]]
        return io.NodeOutput(conditioning)
