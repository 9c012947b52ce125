"""The nodes that put the rest of a workflow on ranks: its VAE, text encoder and ControlNets."""

from typing import Any

from comfy.controlnet import ControlBase
from comfy.sd import CLIP, VAE
from comfy_api.latest import io

from ..core.comm.parallel_config import ParallelConfig
from ..hosts.comfy.report import Reporter
from ..hosts.comfy.stages.vae.settings import MODES, Settings
from .common import ADVANCED_MENU, EVERY_GPU, MAIN_MENU, config_input


def _vae_inputs() -> list[io.Input]:
    def size(name: str, minimum: int, step: int, tooltip: str) -> io.Input:
        limits = {"default": getattr(Settings, name), "min": minimum, "max": 4096, "step": step}
        return io.Int.Input(name, **limits, optional=True, advanced=True, tooltip=tooltip)

    return [
        io.Vae.Input("vae", tooltip="From any loader. It is not changed."),
        io.Combo.Input(
            "mode",
            options=list(MODES),
            default="auto",
            optional=True,
            tooltip=(
                "exact gives the untiled result and tiled the stock tiled one. auto is exact "
                "where that fits."
            ),
        ),
        config_input(),
        size("tile_size", 64, 32, "The side of a tile, in pixels."),
        size(
            "overlap",
            0,
            32,
            "The pixels that neighbouring tiles share, at most a quarter of a tile.",
        ),
        size("temporal_size", 8, 4, "The frames in a tile of a video."),
        size("temporal_overlap", 4, 4, "The frames that tiles share."),
    ]


class ParallelVAEDecode(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideVAEDecode",
            display_name="Parallel VAE Decode",
            category=ADVANCED_MENU,
            description=(
                "Replaces VAE Decode and VAE Decode (Tiled). Several GPUs decode, with no seams."
            ),
            inputs=[io.Latent.Input("samples", tooltip="The latent to decode."), *_vae_inputs()],
            outputs=[io.Image.Output(tooltip="The pictures, or the frames of a video.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls, samples: Any, vae: VAE, config: ParallelConfig = EVERY_GPU, **inputs: Any
    ) -> io.NodeOutput:
        from ..hosts.comfy.stages.vae import parallel_vae

        latent = samples["samples"]
        if latent.is_nested:  # the sound's latent comes second
            latent = latent.unbind()[0]
        reporter = Reporter("Parallel VAE Decode", cls.hidden.unique_id)
        settings = Settings(config, reporter, **inputs)
        images = parallel_vae.decode(vae, latent, settings)
        is_video = images.ndim == 5  # [batch, frames, height, width, colours]
        return io.NodeOutput(images.flatten(0, 1) if is_video else images)


class ParallelVAE(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideVAE",
            display_name="Parallel VAE",
            category=MAIN_MENU,
            search_aliases=["multi gpu"],
            description="A VAE that encodes and decodes on several GPUs, whichever node uses it.",
            inputs=_vae_inputs(),
            outputs=[io.Vae.Output(tooltip="Link it to any node that takes a VAE.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, vae: VAE, config: ParallelConfig = EVERY_GPU, **inputs: Any) -> io.NodeOutput:
        from ..hosts.comfy.stages.vae import parallel_vae

        reporter = Reporter("Parallel VAE", cls.hidden.unique_id)
        settings = Settings(config, reporter, **inputs)
        return io.NodeOutput(parallel_vae.on_ranks(vae, settings))


class ParallelTextEncoder(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideTextEncoder",
            display_name="Parallel Text Encoder",
            category=ADVANCED_MENU,
            description=(
                "Spreads a large text encoder's weights and work over several GPUs, whichever "
                "node uses it."
            ),
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder, with any LoRAs."),
                config_input(),
                io.Float.Input(
                    "smallest_gb",
                    default=2.0,
                    min=0.0,
                    max=1000.0,
                    step=0.1,
                    optional=True,
                    advanced=True,
                    tooltip=(
                        "An encoder whose blocks take less than this stays in ComfyUI's own "
                        "process."
                    ),
                ),
            ],
            outputs=[io.Clip.Output(tooltip="Link it to the nodes that encode your prompts.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(
        cls, clip: CLIP, config: ParallelConfig = EVERY_GPU, smallest_gb: float = 2.0
    ) -> io.NodeOutput:
        from ..hosts.comfy.stages import text_encoder

        reporter = Reporter("Parallel Text Encoder", cls.hidden.unique_id)
        settings = text_encoder.Settings(config, smallest_gb, reporter)
        return io.NodeOutput(text_encoder.on_ranks(clip, settings))


class ParallelControlNet(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideControlNet",
            display_name="Parallel ControlNet",
            category=ADVANCED_MENU,
            description="Runs a ControlNet on the same GPUs as the model.",
            inputs=[
                io.ControlNet.Input(
                    "control_net", tooltip="From the loader, before it is applied."
                ),
                config_input(
                    "Gives the devices if the model runs on one GPU. Without one, every GPU "
                    "is used."
                ),
            ],
            outputs=[io.ControlNet.Output(tooltip="Link it to Apply ControlNet.")],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, control_net: ControlBase, config: ParallelConfig = EVERY_GPU) -> io.NodeOutput:
        from ..hosts.comfy.stages import controlnet

        reporter = Reporter("Parallel ControlNet", cls.hidden.unique_id)
        return io.NodeOutput(controlnet.on_ranks(control_net, config, reporter))
