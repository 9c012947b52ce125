"""A miniature of each of ComfyUI's other transformers.

The rules in shrinking.py make it small, and the table `OTHERS` adds what they can't know.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..tools.doctor.families import class_of
from . import models
from .miniatures import MINIATURES, Miniature, noise, values
from .shrinking import defaults, shrunk


class _Hints(NamedTuple):
    """Holds what a miniature needs beyond the defaults of the model's class."""

    config: Mapping[str, Any] = {}
    latent: tuple[int, ...] = ()
    """The latent's shape after the channels, if it is not the usual one."""
    conditioning: Mapping[str, Any] = {}
    text: int = 256
    latent_parts: Sequence[tuple[int, ...]] = ()
    """The shapes of a latent in several parts."""


_MASK = {"attention_mask": values([1] * 7)}
_WAN = {"dim": 128, "num_heads": 4}
_COSMOS = MINIATURES["cosmos"].config | {"image_model": "cosmos"}
_PIXELS = {
    "num_groups": 4,
    "hidden_size": 256,
    "pixel_num_groups": 4,
    "pixel_attn_hidden_size": 256,
    "pixel_hidden_size": 4,
}
_CASCADE = {"c_cond": 64, "c_hidden": [64, 64], "nhead": [4, 4], "blocks": [[1, 1], [1, 1]]}
_NERF: dict[str, Any] = {
    "nerf_hidden_size": 16,
    "nerf_mlp_ratio": 2,
    "nerf_depth": 1,
    "nerf_max_freqs": 2,
    "image_model": "chroma_radiance",
    "in_channels": 3,
    "out_channels": 3,
    "nerf_final_head_type": "linear",
    "nerf_embedder_dtype": None,
    "use_x0": False,
    "use_sequential_txt_ids": False,
    "nerf_tile_size": 512,
}
_DECODER = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
_VISION = {
    "hidden_size": 32,
    "num_heads": 2,
    "intermediate_size": 32,
    "depth": 1,
    "deepstack_visual_indexes": [],
}
OTHERS = {
    "Stable_Cascade_C": _Hints(_CASCADE | {"c_clip_text": 256, "c_clip_text_pooled": 768}),
    "StableAudio3": _Hints(
        {
            "cond_token_dim": 768,
            "global_cond_dim": 768,
            "timestep_features_type": "learned",
            "io_channels": 256,
            "embed_dim": 768,
        },
        text=768,
    ),
    "HunyuanDiT": _Hints(
        {"hidden_size": 352, "text_len": 7},
        conditioning={
            "conditioning_mt5xl": noise(1, 256, 256),
            "attention_mask_mt5xl": values([1] * 256),
            **_MASK,
        },
    ),
    "GenmoMochi": _Hints(
        {
            "hidden_size_x": 192,
            "mlp_ratio_x": 64,
            "hidden_size_y": 96,
            "in_channels": 12,
            "learn_sigma": False,
            "qk_norm": True,
            "timestep_scale": 1000.0,
            "use_t5": True,
            "posenc_preserve_area": True,
        },
        conditioning=_MASK,
    ),
    "CosmosT2V": _Hints(
        _COSMOS
        | {
            "block_x_format": "THWBD",
            "extra_per_block_abs_pos_emb": True,
            "extra_per_block_abs_pos_emb_type": "learnable",
        },
        text=16,
    ),
    "ZImagePixelSpace": _Hints(
        {
            "decoder_in_channels": 12,
            "in_channels": 3,
            "patch_size": 2,
            "z_image_modulation": True,
            "n_kv_heads": 4,
        }
    ),
    "PixelDiTT2I": _Hints(_PIXELS, latent=(96, 112)),
    "PiD": _Hints(
        _PIXELS | {"lq_hidden_dim": 32},
        latent=(96, 128),
        conditioning={"lq_latent": noise(1, 16, 3, 4), "degrade_sigma": values(0.0)},
    ),
    "WAN21_CausalAR_T2V": _Hints(_WAN),
    "WAN21_HuMo": _Hints(_WAN),
    "WAN21_SCAIL": _Hints(_WAN | {"in_dim": 20}),
    "WAN22_WanDancer": _Hints(_WAN),
    "Hunyuan3Dv2mini": _Hints(),
    "Hunyuan3Dv2_1": _Hints(),
    "TripoSplat": _Hints(
        {"num_heads": 4, "model_channels": 256, "q_token_length": 48},
        latent_parts=[(1, 48, 16), (1, 1, 5)],
    ),
    "HiDream": _Hints(
        {
            "patch_size": 2,
            "in_channels": 16,
            "out_channels": 16,
            "caption_channels": [256, 256],
            "llama_layers": [0] * 4,
            "attention_head_dim": 32,
            "axes_dims_rope": [16, 8, 8],
            "text_emb_dim": 768,
        },
        conditioning={"conditioning_llama3": noise(1, 1, 7, 256)},
    ),
    "SeedVR2": _Hints(
        {"norm_eps": 1e-5, "num_layers": 2, "mlp_type": "swiglu"},
        conditioning={"condition": noise(1, 17, 3, 8, 12)},
    ),
    "ChromaRadiance": _Hints(MINIATURES["chroma"].config | _NERF, text=16),
    "ACEStep": _Hints(
        {"patch_size": [16, 1], "lyric_hidden_size": 1024},
        latent=(16, 40),
        conditioning={"conditioning_lyrics": values([1, 2, 3])},
        text=768,
    ),
    "ACEStep15": _Hints(
        {"encoder_num_heads": 4, "encoder_hidden_size": 512},
        latent=(50,),
        conditioning={"conditioning_lyrics": noise(1, 5, 256)},
    ),
    "Boogu": _Hints({"multiple_of": 16}, conditioning=_MASK),
    "HiDreamO1": _Hints(
        {"text_config_overrides": _DECODER, "vision_config_overrides": _VISION},
        latent=(192, 256),
        conditioning={"text_input_ids": values([1, 2, 3, 4, 5])},
    ),
    "JoyImage": _Hints(),
    "Ideogram4": _Hints(),
    "Lens": _Hints(text=1024),
    "CogVideoX_Inpaint": _Hints({"use_rotary_positional_embeddings": True, "time_embed_dim": 256}),
}
_SIZES = {1: (48,), 2: (12, 16), 3: (3, 8, 12)}


def miniature(name: str) -> Miniature:
    """Return a miniature of the class with this name in `comfy.supported_models`."""
    host = models.host(name)
    hints = OTHERS[name]
    overrides = host.unet_config | host.unet_extra_config | dict(hints.config)
    full_size = defaults(class_of(host)) | overrides
    config = host.unet_config | shrunk(full_size) | dict(hints.config)
    size = hints.latent or _SIZES[host.latent_format.latent_dimensions]
    latent = (1, host.latent_format.latent_channels, *size)
    return Miniature(
        host=name,
        config=config,
        layer="",
        latent=hints.latent_parts or [latent],
        text=hints.text,
        stock=False,
        always=dict(hints.conditioning),
    )
