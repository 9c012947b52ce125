"""The nodes that put the rest of a workflow on ranks: its VAE, text encoder and ControlNets."""

from typing import Any

from comfy_api.latest import io

from ..core.parallel.layout import ParallelConfig
from ..hosts.comfy.server.report import Reporter
from ..hosts.comfy.stages.vae.settings import MODES, Settings
from .parallel import Config

_EVERY_GPU = ParallelConfig()


def _config(tooltip: str = "Gives the devices. Without one, every GPU is used.") -> Any:
    return Config.Input("config", optional=True, tooltip=tooltip)


def _vae_inputs() -> list[Any]:
    def size(name: str, least: int, step: int, tooltip: str) -> Any:
        limits = {"default": getattr(Settings, name), "min": least, "max": 4096, "step": step}
        return io.Int.Input(name, **limits, optional=True, advanced=True, tooltip=tooltip)

    return [
        io.Vae.Input("vae", tooltip="From any loader. It is not changed."),
        io.Combo.Input(
            "mode", options=list(MODES), default="auto", optional=True,
            tooltip="exact gives the untiled result and tiled the stock tiled one. auto is exact where that fits.",
        ),
        _config(),
        size("tile_size", 64, 32, "The side of a tile, in pixels."),
        size("overlap", 0, 32, "The pixels that neighbouring tiles share, at most a quarter of a tile."),
        size("temporal_size", 8, 4, "The frames in a tile of a video."),
        size("temporal_overlap", 4, 4, "The frames that tiles share."),
    ]  # fmt: skip


class ParallelVAEDecode(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideVAEDecode",
            display_name="Parallel VAE Decode",
            category="Blockstride",
            description="Replaces VAE Decode and VAE Decode (Tiled). Ranks decode bands with no seams, or tiles.",
            inputs=[io.Latent.Input("samples", tooltip="The latent to decode."), *_vae_inputs()],
            outputs=[io.Image.Output()],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, samples: Any, vae: Any, config: ParallelConfig = _EVERY_GPU, **inputs: Any) -> io.NodeOutput:
        from ..hosts.comfy.stages.vae import choice

        latent = samples["samples"].unbind()[0] if samples["samples"].is_nested else samples["samples"]
        settings = Settings(config, Reporter("Parallel VAE Decode", cls.hidden.unique_id), **inputs)
        images = choice.decode(vae, latent, settings)
        return io.NodeOutput(images.flatten(0, 1) if images.ndim == 5 else images)


class ParallelVAE(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideVAE",
            display_name="Parallel VAE",
            category="Blockstride",
            description="A VAE that encodes and decodes on ranks, whichever node uses it.",
            inputs=_vae_inputs(),
            outputs=[io.Vae.Output()],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, vae: Any, config: ParallelConfig = _EVERY_GPU, **inputs: Any) -> io.NodeOutput:
        from ..hosts.comfy.stages.vae import choice

        settings = Settings(config, Reporter("Parallel VAE", cls.hidden.unique_id), **inputs)
        return io.NodeOutput(choice.on_ranks(vae, settings))


class ParallelTextEncoder(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideTextEncoder",
            display_name="Parallel Text Encoder",
            category="Blockstride",
            description="Spreads a large text encoder's weights and work over ranks, whichever node uses it.",
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder, with any LoRAs."),
                _config(),
                io.Float.Input(
                    "smallest_gb", default=2.0, min=0.0, max=1000.0, step=0.1, optional=True, advanced=True,
                    tooltip="An encoder whose blocks take less than this stays in ComfyUI's own process.",
                ),
            ],
            outputs=[io.Clip.Output()],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )  # fmt: skip

    @classmethod
    def execute(cls, clip: Any, config: ParallelConfig = _EVERY_GPU, smallest_gb: float = 2.0) -> io.NodeOutput:
        from ..hosts.comfy.stages import text_encoder

        reporter = Reporter("Parallel Text Encoder", cls.hidden.unique_id)
        return io.NodeOutput(text_encoder.on_ranks(clip, text_encoder.Settings(config, smallest_gb, reporter)))


class ParallelControlNet(io.ComfyNode):  # type: ignore[misc]
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="BlockstrideControlNet",
            display_name="Parallel ControlNet",
            category="Blockstride",
            description="Runs a ControlNet on the model's ranks, which share its tokens and keep its residuals.",
            inputs=[
                io.ControlNet.Input("control_net", tooltip="From the loader, before it is applied."),
                _config("Gives the devices if the model is not on ranks. Without one, every GPU is used."),
            ],
            outputs=[io.ControlNet.Output()],
            hidden=[io.Hidden.unique_id],
            not_idempotent=True,
        )

    @classmethod
    def execute(cls, control_net: Any, config: ParallelConfig = _EVERY_GPU) -> io.NodeOutput:
        from ..hosts.comfy.stages import controlnet

        reporter = Reporter("Parallel ControlNet", cls.hidden.unique_id)
        return io.NodeOutput(controlnet.on_ranks(control_net, config, reporter))
