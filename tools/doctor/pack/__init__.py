"""The nodes with which the doctor samples a model without its text encoder.

Only the doctor's ComfyUI has them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from comfy import sd
from comfy.model_patcher import ModelPatcher
from comfy.nested_tensor import NestedTensor

_TEXT_TOKENS = 256
_TEXT_LAYERS = (
    "txt_in",
    "text_embedding",
    "cap_embedder",
    "condition_proj",
    "context_embedder",
    "caption_projection",
    "y_embedder",
)
_POOLED_LAYERS = "vector_in", "y_embedder"
_USUAL_POOLED_WIDTH = 768
_VIDEO_MODELS = "WAN", "LTX", "MiniMax", "HunyuanVideo"


class Scene(NamedTuple):
    positive: list[Any]
    negative: list[Any]
    latent: dict[str, Any]


def scene(patcher: ModelPatcher, width: int, height: int, length: int) -> Scene:
    """Return two random prompts and an empty latent. A width of 0 stands for the usual size."""
    transformer = patcher.model.diffusion_model
    model_name = type(patcher.model).__name__
    is_video = model_name.startswith(_VIDEO_MODELS)
    if not width:
        width, height, length = (832, 480, 33) if is_video else (1024, 1024, 1)
    generator = torch.Generator().manual_seed(0)
    pooled_width = _input_width(transformer, _POOLED_LAYERS) or _USUAL_POOLED_WIDTH
    options = {"pooled_output": torch.randn(1, pooled_width, generator=generator)}
    if model_name == "LTXV":
        options["attention_mask"] = torch.ones(1, _TEXT_TOKENS).long()
    positive, negative = torch.randn(
        2, 1, _TEXT_TOKENS, _text_width(transformer), generator=generator
    )
    latent = _empty_latent(patcher, width, height, length if is_video else 1)
    return Scene([[positive, dict(options)]], [[negative, dict(options)]], latent)


def _input_width(transformer: torch.nn.Module, names: Sequence[str]) -> int:
    """Return the width that the first linear layer under one of these names takes, or 0."""
    for name in names:
        module = getattr(transformer, name, None)
        if not isinstance(module, torch.nn.Module):
            continue
        for layer in module.modules():
            width: int = getattr(layer, "in_features", 0)
            if width:
                return width
    return 0


def _text_width(model: Any) -> int:
    # LTX-2 reads one text for the picture and one for the sound.
    if hasattr(model, "audio_cross_attention_dim"):
        joined = model.cross_attention_dim + model.audio_cross_attention_dim
        return int(joined if model.caption_proj_before_connector else 2 * model.caption_channels)
    if hasattr(model, "txtlayers"):  # Krea 2 reads several of the encoder's layers
        return int(model.txtlayers * model.txtdim)
    if hasattr(model, "llm_adapter"):  # Anima takes the text as its adapter would give it
        return int(model.blocks[0].cross_attn.k_proj.in_features)
    width = _input_width(model, _TEXT_LAYERS)
    if not width:
        raise ValueError(
            "The doctor can't tell what text this kind of model takes. Time it in its own workflow."
        )
    return width


def _empty_latent(patcher: ModelPatcher, width: int, height: int, length: int) -> dict[str, Any]:
    model_name = type(patcher.model).__name__
    if model_name == "MiniMaxH3":
        from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV

        return dict(EmptyMiniMaxH3LatentAV.execute(width=width, height=height, length=length)[0])
    latent_format = patcher.get_model_object("latent_format")
    size = [max(side // latent_format.spacial_downscale_ratio, 2) for side in (height, width)]
    if latent_format.latent_dimensions == 3:
        frames = (length - 1) // latent_format.temporal_downscale_ratio + 1
        size = [frames, *size]
    picture = torch.zeros(1, latent_format.latent_channels, *size)
    if model_name == "LTXAV":
        sound = torch.zeros(1, 8, length, 16)
        return {"samples": NestedTensor([picture, sound])}
    return {"samples": picture}


class DoctorScene:
    """Loads a model, and gives it with a scene to sample."""

    RETURN_TYPES = "MODEL", "CONDITIONING", "CONDITIONING", "LATENT"
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        sizes = "width", "height", "length"
        return {"required": {"path": ("STRING", {})}, "optional": dict.fromkeys(sizes, ("INT", {}))}

    def run(self, path: str, width: int = 0, height: int = 0, length: int = 1) -> tuple[Any, ...]:
        patcher = sd.load_diffusion_model(path)
        return patcher, *scene(patcher, width, height, length)


class DoctorFresh:
    """Has the sampler run again, though nothing has changed."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT", {}), "nonce": ("STRING", {})}}

    def run(self, latent: Any, nonce: str) -> tuple[Any]:
        return (latent,)


class DoctorResult:
    """Gives the relative error against the latest plain result."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True
    plain_picture = torch.zeros(0)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT", {}), "plain": ("BOOLEAN", {})}}

    def run(self, latent: Any, plain: bool) -> dict[str, Any]:
        samples = latent["samples"]
        picture = samples.unbind()[0] if samples.is_nested else samples
        if plain:
            DoctorResult.plain_picture = picture.float()
        expected = DoctorResult.plain_picture
        error = ((picture - expected).norm() / expected.norm()).nan_to_num(1.0)
        shape = "x".join(map(str, picture.shape[1:]))
        return {"ui": {"error": [float(error)], "shape": [shape]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (DoctorScene, DoctorFresh, DoctorResult)}
