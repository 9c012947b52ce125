"""The node that shows what an acceleration cost."""

from typing import Any

from comfy_api.latest import io

from ..hosts.comfy.report import Reporter
from ..hosts.comfy.tuning.comparing import compare, frames_of


class Compare(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideCompare",
            display_name="Compare",
            category="Blockstride",
            description=(
                "Shows a plain and an accelerated result under a wipe, with their difference, "
                "PSNR and SSIM."
            ),
            is_output_node=True,
            inputs=[
                io.MultiType.Input(
                    "plain", [io.Image, io.Video], tooltip="The result without acceleration."
                ),
                io.MultiType.Input(
                    "accelerated", [io.Image, io.Video], tooltip="The same seed and size, with it."
                ),
                io.Float.Input(
                    "gain",
                    default=8.0,
                    min=1.0,
                    max=255.0,
                    step=1.0,
                    optional=True,
                    tooltip="How many times brighter the difference map is than the difference.",
                ),
            ],
            outputs=[
                io.Image.Output(display_name="difference", tooltip="Bright where the two differ."),
                io.Float.Output(
                    display_name="psnr", tooltip="In dB. Above 40, a difference is hard to see."
                ),
                io.Float.Output(display_name="ssim", tooltip="1 is identical."),
            ],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, plain: Any, accelerated: Any, gain: float = 8.0) -> io.NodeOutput:
        comparison = compare(frames_of(plain), frames_of(accelerated), gain)
        psnr = comparison.figures["psnr"]
        ssim = comparison.figures["ssim"]
        summary = (
            f"PSNR {psnr:.1f} dB, SSIM {ssim:.4f}" if comparison.difference.any() else "identical"
        )
        reporter = Reporter("Compare", cls.hidden.unique_id)
        entry = reporter.say(summary, [], comparison.figures)
        return io.NodeOutput(comparison.difference, psnr, ssim, ui={"blockstride": [entry]})
