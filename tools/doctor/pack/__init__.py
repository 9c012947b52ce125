"""The nodes with which the doctor samples a model without its text encoder. Only the doctor's ComfyUI has them."""

from typing import Any

import torch
from comfy import sd
from comfy.nested_tensor import NestedTensor

_TEXT_TOKENS = 256
_TEXT_LAYERS = "txt_in text_embedding cap_embedder condition_proj context_embedder caption_projection y_embedder"


def _first_width(model: Any, names: str) -> int:
    parts = (
        part
        for name in names.split()
        if isinstance(part := getattr(model, name, None), torch.nn.Module)
    )
    return next(
        filter(
            None, (getattr(layer, "in_features", 0) for part in parts for layer in part.modules())
        ),
        0,
    )


def _text_width(model: Any) -> int:
    if hasattr(
        model, "audio_cross_attention_dim"
    ):  # LTX-2 reads one text for the picture and one for the sound
        joined = model.cross_attention_dim + model.audio_cross_attention_dim
        return int(joined if model.caption_proj_before_connector else 2 * model.caption_channels)
    if hasattr(model, "txtlayers"):  # Krea 2 reads several of the encoder's layers
        return int(model.txtlayers * model.txtdim)
    if hasattr(model, "llm_adapter"):  # Anima takes the text as its adapter would give it
        return int(model.blocks[0].cross_attn.k_proj.in_features)
    if width := _first_width(model, _TEXT_LAYERS):
        return width
    raise ValueError(
        "The doctor can't tell what text this kind of model takes. Time it in its own workflow."
    )


def _latent(patcher: Any, width: int, height: int, length: int) -> Any:
    kind, host = patcher.get_model_object("latent_format"), type(patcher.model).__name__
    if host == "MiniMaxH3":
        from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV

        return EmptyMiniMaxH3LatentAV.execute(width=width, height=height, length=length)[0]
    frames = [(length - 1) // kind.temporal_downscale_ratio + 1] * (kind.latent_dimensions == 3)
    branches = (max(side // kind.spacial_downscale_ratio, 2) for side in (height, width))
    picture = torch.zeros(1, kind.latent_channels, *frames, *branches)
    return {
        "samples": NestedTensor([picture, torch.zeros(1, 8, length, 16)])
        if host == "LTXAV"
        else picture
    }


def scene(patcher: Any, width: int, height: int, length: int) -> tuple[Any, Any, Any]:
    """Two random prompts and an empty latent."""
    model, noise, host = (
        patcher.model.diffusion_model,
        torch.Generator().manual_seed(0),
        type(patcher.model).__name__,
    )
    video = host.startswith(("WAN", "LTX", "MiniMax", "HunyuanVideo"))
    usual = (832, 480, 33) if video else (1024, 1024, 1)
    pooled = torch.randn(1, _first_width(model, "vector_in y_embedder") or 768, generator=noise)
    extras = {"attention_mask": torch.ones(1, _TEXT_TOKENS).long()} if host == "LTXV" else {}
    texts = torch.randn(2, 1, _TEXT_TOKENS, _text_width(model), generator=noise)
    positive, negative = ([[text, {"pooled_output": pooled, **extras}]] for text in texts)
    return (
        positive,
        negative,
        _latent(patcher, *((width, height, length if video else 1) if width else usual)),
    )


class DoctorScene:
    RETURN_TYPES, FUNCTION = ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT"), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        sizes = "width", "height", "length"
        return {"required": {"path": ("STRING", {})}, "optional": dict.fromkeys(sizes, ("INT", {}))}

    def run(self, path: str, width: int = 0, height: int = 0, length: int = 1) -> tuple[Any, ...]:
        patcher = sd.load_diffusion_model(path)
        return patcher, *scene(patcher, width, height, length)


class DoctorFresh:
    """Has the sampler run again, though nothing has changed."""

    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT", {}), "nonce": ("STRING", {})}}

    def run(self, latent: Any, nonce: str) -> tuple[Any]:
        return (latent,)


class DoctorResult:
    """Gives the relative error against the latest plain result."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True
    kept = torch.zeros(0)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"latent": ("LATENT", {}), "plain": ("BOOLEAN", {})}}

    def run(self, latent: Any, plain: bool) -> dict[str, Any]:
        picture = (
            latent["samples"].unbind()[0] if latent["samples"].is_nested else latent["samples"]
        )
        kept = DoctorResult.kept = picture.float() if plain else DoctorResult.kept
        error = ((picture - kept).norm() / kept.norm()).nan_to_num(1.0)
        return {"ui": {"error": [float(error)], "shape": ["x".join(map(str, picture.shape[1:]))]}}


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (DoctorScene, DoctorFresh, DoctorResult)}
