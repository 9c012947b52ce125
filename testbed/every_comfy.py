"""A miniature of each of ComfyUI's other transformers. Rules shrink it, and the table says what they can't know."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..tools.doctor.families import class_of
from . import models
from .miniatures import MINIATURES, Miniature, noise, values
from .shrinking import defaults, shrunk


class _Known(NamedTuple):
    """Beyond the defaults of the model's class."""

    config: Mapping[str, Any] = {}
    latent: tuple[int, ...] = ()
    """After the channels, where it is not as for most."""
    conditioning: Mapping[str, Any] = {}
    text: int = 256
    more: Sequence[tuple[int, ...]] = ()
    """The shapes of a latent in several parts."""


_MASK, _WAN = {"attention_mask": values([1] * 7)}, {"dim": 128, "num_heads": 4}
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
}
_NERF |= {
    "image_model": "chroma_radiance",
    "in_channels": 3,
    "out_channels": 3,
    "nerf_final_head_type": "linear",
}
_NERF |= {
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
    "Stable_Cascade_C": _Known(_CASCADE | {"c_clip_text": 256, "c_clip_text_pooled": 768}),
    "StableAudio3": _Known(
        {
            "cond_token_dim": 768,
            "global_cond_dim": 768,
            "timestep_features_type": "learned",
            "io_channels": 256,
            "embed_dim": 768,
        },
        text=768,
    ),
    "HunyuanDiT": _Known(
        {"hidden_size": 352, "text_len": 7},
        (),
        {
            "conditioning_mt5xl": noise(1, 256, 256),
            "attention_mask_mt5xl": values([1] * 256),
            **_MASK,
        },
    ),
    "GenmoMochi": _Known(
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
        (),
        _MASK,
    ),
    "CosmosT2V": _Known(
        _COSMOS
        | {
            "block_x_format": "THWBD",
            "extra_per_block_abs_pos_emb": True,
            "extra_per_block_abs_pos_emb_type": "learnable",
        },
        text=16,
    ),
    "ZImagePixelSpace": _Known(
        {
            "decoder_in_channels": 12,
            "in_channels": 3,
            "patch_size": 2,
            "z_image_modulation": True,
            "n_kv_heads": 4,
        }
    ),
    "PixelDiTT2I": _Known(_PIXELS, (96, 112)),
    "PiD": _Known(
        _PIXELS | {"lq_hidden_dim": 32},
        (96, 128),
        {"lq_latent": noise(1, 16, 3, 4), "degrade_sigma": values(0.0)},
    ),
    "WAN21_CausalAR_T2V": _Known(_WAN),
    "WAN21_HuMo": _Known(_WAN),
    "WAN21_SCAIL": _Known(_WAN | {"in_dim": 20}),
    "WAN22_WanDancer": _Known(_WAN),
    "Hunyuan3Dv2mini": _Known(),
    "Hunyuan3Dv2_1": _Known(),
    "TripoSplat": _Known(
        {"num_heads": 4, "model_channels": 256, "q_token_length": 48}, more=[(1, 48, 16), (1, 1, 5)]
    ),
    "HiDream": _Known(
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
        (),
        {"conditioning_llama3": noise(1, 1, 7, 256)},
    ),
    "SeedVR2": _Known(
        {"norm_eps": 1e-5, "num_layers": 2, "mlp_type": "swiglu"},
        (),
        {"condition": noise(1, 17, 3, 8, 12)},
    ),
    "ChromaRadiance": _Known(MINIATURES["chroma"].config | _NERF, text=16),
    "ACEStep": _Known(
        {"patch_size": [16, 1], "lyric_hidden_size": 1024},
        (16, 40),
        {"conditioning_lyrics": values([1, 2, 3])},
        768,
    ),
    "ACEStep15": _Known(
        {"encoder_num_heads": 4, "encoder_hidden_size": 512},
        (50,),
        {"conditioning_lyrics": noise(1, 5, 256)},
    ),
    "Boogu": _Known({"multiple_of": 16}, (), _MASK),
    "HiDreamO1": _Known(
        {"text_config_overrides": _DECODER, "vision_config_overrides": _VISION},
        (192, 256),
        {"text_input_ids": values([1, 2, 3, 4, 5])},
    ),
    "JoyImage": _Known(),
    "Ideogram4": _Known(),
    "Lens": _Known(text=1024),
    "CogVideoX_Inpaint": _Known({"use_rotary_positional_embeddings": True, "time_embed_dim": 256}),
}
_SIZES = {1: (48,), 2: (12, 16), 3: (3, 8, 12)}


def miniature(name: str) -> Miniature:
    host, known = models.host(name), OTHERS[name]
    given = host.unet_config | host.unet_extra_config | dict(known.config)
    config = host.unet_config | shrunk(defaults(class_of(host)) | given) | dict(known.config)
    kind = host.latent_format
    latent = 1, kind.latent_channels, *(known.latent or _SIZES[kind.latent_dimensions])
    return Miniature(
        name,
        config,
        "",
        known.more or [latent],
        text=known.text,
        stock=False,
        always=dict(known.conditioning),
    )
