"""A miniature of each ComfyUI model family, and the scenes that it is tested in.

A miniature is the real architecture at a tiny size, with random weights. A scene is a use of it
with more inputs, such as a reference image or a mask. To add a family, write its config and add
an entry to `WITH_RECORD`. This module is only data, so it needs no ComfyUI.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

Shape = tuple[int, ...]


def noise(*shape: int) -> dict[str, Any]:
    """Describe a conditioning value that is a tensor of seeded noise."""
    return {"noise": shape}


def values(*rows: Any) -> dict[str, Any]:
    """Describe a conditioning value that is a tensor with these rows."""
    return {"values": rows}


@dataclass(frozen=True)
class Miniature:
    """Describes how to build and sample a tiny model of one family."""

    host: str
    """The name of its class in `comfy.supported_models`."""
    config: dict[str, Any]
    """The `unet_config` that ComfyUI builds it from."""
    layer: str
    """The path of a linear layer, after the first block, that sees the image's tokens."""
    latent: Sequence[Shape]
    """The latent's shape. Two shapes make a latent of video and audio."""
    full_size: dict[str, Any] = field(default_factory=dict)
    """The entries in which the real model's config differs."""
    scenes: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each scene's conditioning values. The keys `mask` and `guide` shape the latent instead."""
    text: int = 16
    """The width of the text embeddings."""
    stock: bool = True
    """Whether UNETLoader can load it. Some families are detected only at their full width."""
    always: dict[str, Any] = field(default_factory=dict)
    """The conditioning values that every run needs."""
    cfg: float = 2.0
    """The CFG scale in its scenes.

    HunyuanVideo takes masks and references only for one conditioning at a time, so it needs 1.
    """


# Latent shapes: [batch, channels, height, width], or with frames before the height.
_STILL = [(1, 16, 10, 14)]
_CLIP = [(1, 16, 3, 6, 10)]
_FRAME = [(1, 16, 1, 10, 14)]
_PACKED = [(1, 128, 5, 7)]

# Conditioning values that several families' scenes share. A prompt has seven tokens.
_PACKED_REFERENCE = {"reference_latents": [noise(1, 128, 3, 3)]}
_PADDED = {"attention_mask": values([1, 1, 1, 1, 1, 0, 0])}
_UNPADDED = {"attention_mask": values([1] * 7)}
_STILL_REFERENCE = {"reference_latents": [noise(1, 16, 6, 6)]}
_FRAME_REFERENCE = {"reference_latents": [noise(1, 16, 1, 6, 6)]}
_REFERENCE_AT_TIME_ZERO = {"reference_latents_method": "index_timestep_zero"}


# Flux, and the families that are built from its blocks.
_FLUX = {
    "image_model": "flux",
    "hidden_size": 384,
    "num_heads": 3,
    "depth": 2,
    "depth_single_blocks": 2,
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "context_in_dim": 16,
    "patch_size": 2,
    "mlp_ratio": 4.0,
    "axes_dim": [16, 56, 56],
    "theta": 10000,
    "qkv_bias": True,
}
_FLUX_1 = _FLUX | {"guidance_embed": True, "txt_ids_dims": []}
_FLUX_2 = _FLUX_1 | {
    "image_model": "flux2",
    "in_channels": 128,
    "out_channels": 128,
    "patch_size": 1,
    "mlp_ratio": 3.0,
    "axes_dim": [32] * 4,
    "global_modulation": True,
    "mlp_silu_act": True,
    "qkv_bias": False,
    "ops_bias": False,
    "vec_in_dim": None,
    "guidance_embed": False,
}
_FLUX_SIZE = {
    "hidden_size": 3072,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
    "context_in_dim": 4096,
}
_CHROMA = _FLUX | {
    "image_model": "chroma",
    "in_channels": 64,
    "out_channels": 64,
    "txt_ids_dims": [],
    "in_dim": 64,
    "out_dim": 384,
    "hidden_dim": 64,
    "n_layers": 1,
}
_HUNYUAN = _FLUX | {
    "image_model": "hunyuan_video",
    "patch_size": [1, 2, 2],
    "guidance_embed": True,
    "byt5": False,
    "meanflow": False,
    "meanflow_sum": False,
    "use_cond_type_embedding": False,
    "vision_in_dim": None,
}
_HUNYUAN_15 = _HUNYUAN | {
    "in_channels": 65,
    "out_channels": 32,
    "patch_size": [1, 1, 1],
    "vec_in_dim": None,
    "depth": 3,
    "depth_single_blocks": 0,
    "byt5": True,
    "use_cond_type_embedding": True,
    "vision_in_dim": 1152,
    "guidance_embed": False,
}


# Wan.
_WAN = {
    "image_model": "wan2.1",
    "dim": 96,
    "num_heads": 3,
    "ffn_dim": 128,
    "num_layers": 6,
    "text_dim": 16,
}
_WAN_SIZE = {"dim": 5120, "num_heads": 40, "ffn_dim": 13824, "num_layers": 40, "text_dim": 4096}
_START = {"concat_latent_image": noise(1, 16, 3, 6, 10)}
_POSE = {"pose_video_latent": noise(1, 16, 2, 6, 10)}
_WAN_REFERENCE = {"reference_latents": [noise(1, 16, 1, 6, 10)]}


def _wan(
    host: str, scenes: dict[str, Any], latent: Sequence[Shape] = _CLIP, **config: Any
) -> Miniature:
    """Return a variant of Wan, whose config differs by the given keywords."""
    return Miniature(
        host=host,
        config=_WAN | config,
        layer="blocks.1.ffn.0",
        latent=latent,
        full_size=_WAN_SIZE,
        scenes=scenes,
    )


# LTX-Video and LTX-2.
_LTX = {
    "image_model": "ltxv",
    "num_layers": 3,
    "num_attention_heads": 3,
    "attention_head_dim": 32,
    "cross_attention_dim": 96,
    "caption_channels": 48,
}
_LTX_2 = _LTX | {
    "image_model": "ltxav",
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 32,
    "audio_cross_attention_dim": 64,
    "connector_num_attention_heads": 2,
    "connector_attention_head_dim": 24,
    "rope_type": "split",
    "cross_attention_adaln": True,
    "apply_gated_attention": True,
}
_LTX_SCENES: dict[str, Any] = {
    "frames": {"mask": "frames"},
    "inpaint": {"mask": "pixels"},
    "guide": {"guide": 0.6},
}
_LTX_LAYER = "transformer_blocks.1.ff.net.2"


# MiniMax H3.
_MINIMAX = {
    "image_model": "minimax_h3",
    "hidden_size": 96,
    "num_layers": 3,
    "num_attention_heads": 3,
    "text_dim": 16,
    "attention_head_dim": 32,
    "ffn_hidden_size": 128,
    "rope_inv_freq_len": 4,
    "time_embed_hidden_size": 64,
    "time_embed_dim": 32,
}
_KEYFRAME = {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": noise(1, 24, 1, 6, 10)}]}
_SOUND = {"minimax_refs": [{"kind": "audio", "ref_audio_t": 3, "audio_latent": noise(1, 32, 2, 3)}]}


# Lumina 2 and Z-Image.
_LUMINA = {
    "image_model": "lumina2",
    "in_channels": 16,
    "dim": 288,
    "n_layers": 3,
    "n_heads": 6,
    "n_kv_heads": 3,
    "cap_feat_dim": 16,
    "qk_norm": True,
    "axes_dims": [16, 16, 16],
    "ffn_dim_multiplier": 1.0,
}
_Z_IMAGE = _LUMINA | {
    "n_kv_heads": 6,
    "z_image_modulation": True,
    "time_scale": 1000.0,
    "pad_tokens_multiple": 4,
}

# The other families that have a ModelSpec.
_QWEN = {
    "image_model": "qwen_image",
    "num_layers": 3,
    "num_attention_heads": 3,
    "attention_head_dim": 32,
    "axes_dims_rope": [8, 12, 12],
    "joint_attention_dim": 16,
}
_KREA = {
    "image_model": "krea2",
    "features": 512,
    "heads": 4,
    "kvheads": 2,
    "layers": 3,
    "txtlayers": 2,
    "txtdim": 80,
}
_SD3: dict[str, Any] = {
    "in_channels": 16,
    "depth": 3,
    "input_size": None,
    "adm_in_channels": 768,
    "qk_norm": "rms",
    "num_patches": 256,
    "pos_embed_max_size": 16,
    "x_block_self_attn_layers": [0, 1],
    "context_embedder_config": {
        "target": "torch.nn.Linear",
        "params": {"in_features": 16, "out_features": 192},
    },
}
_PIXART = {
    "image_model": "pixart_sigma",
    "hidden_size": 96,
    "num_heads": 3,
    "depth": 3,
    "caption_channels": 16,
    "micro_condition": False,
    "pe_interpolation": 1,
}

_COSMOS = {
    "image_model": "cosmos_predict2",
    "max_img_h": 16,
    "max_img_w": 16,
    "max_frames": 4,
    "in_channels": 16,
    "out_channels": 16,
    "patch_spatial": 2,
    "patch_temporal": 1,
    "model_channels": 96,
    "num_blocks": 4,
    "num_heads": 3,
    "crossattn_emb_channels": 16,
    "pos_emb_cls": "rope3d",
    "use_adaln_lora": True,
}
_QWEN_21 = {
    "image_model": "qwen_image21",
    "in_channels": 128,
    "out_channels": 128,
    "num_layers": 3,
    "num_attention_heads": 3,
    "attention_head_dim": 32,
    "axes_dims_rope": [8, 12, 12],
    "context_in_dim": 16,
}
_FLUX_3 = {
    "image_model": "flux3",
    "hidden_size": 384,
    "num_heads": 3,
    "depth": 1,
    "depth_single_blocks": 3,
}


# The families that have a ModelSpec.
WITH_RECORD = {
    "minimax": Miniature(
        host="MiniMaxH3",
        config=_MINIMAX,
        layer="blocks.1.mlp.fc1",
        latent=[(1, 24, 2, 6, 10), (1, 32, 2, 5)],
        full_size={
            "hidden_size": 5376,
            "num_layers": 50,
            "num_attention_heads": 56,
            "attention_head_dim": 128,
        },
        scenes={
            "keyframe": _KEYFRAME
            | {"minimax_frame_count": 5, "minimax_token_tags": values(1, 1, 0, 0, 0, 1, 1)},
            "sound": _SOUND,
        },
    ),
    "ltx2": Miniature(
        host="LTXAV",
        config=_LTX_2,
        layer=_LTX_LAYER,
        latent=[(1, 128, 3, 3, 5), (1, 8, 7, 16)],
        full_size={
            "num_layers": 48,
            "num_attention_heads": 32,
            "attention_head_dim": 128,
            "cross_attention_dim": 4096,
        },
        scenes=_LTX_SCENES,
        text=48,
        always={"unprocessed_ltxav_embeds": True},
    ),
    "ltx": Miniature(
        host="LTXV",
        config=_LTX,
        layer=_LTX_LAYER,
        latent=[(1, 128, 3, 3, 5)],
        full_size={
            "num_layers": 28,
            "num_attention_heads": 32,
            "attention_head_dim": 64,
            "cross_attention_dim": 2048,
        },
        scenes=_LTX_SCENES,
        text=48,
        always=_PADDED,
    ),
    "z_image": Miniature(
        host="ZImage",
        config=_Z_IMAGE,
        layer="layers.1.feed_forward.w1",
        latent=_STILL,
        full_size={
            "dim": 3840,
            "n_layers": 30,
            "n_heads": 30,
            "n_kv_heads": 30,
            "axes_dims": [32, 48, 48],
        },
        scenes={"omni": _STILL_REFERENCE | {"reference_latents_text_embeds": [noise(1, 3, 16)]}},
        stock=False,
    ),
    "lumina": Miniature(
        host="Lumina2",
        config=_LUMINA,
        layer="layers.1.feed_forward.w1",
        latent=_STILL,
        full_size={
            "dim": 2304,
            "n_layers": 26,
            "n_heads": 24,
            "n_kv_heads": 8,
            "axes_dims": [32, 32, 32],
        },
        stock=False,
    ),
    "wan_t2v": _wan(host="WAN21_T2V", scenes={}, model_type="t2v"),
    "wan_i2v": _wan(
        host="WAN21_I2V",
        scenes={"first_and_last": _START | {"clip_vision_output": {"clip_vision": (1, 4, 1280)}}},
        model_type="i2v",
        in_dim=36,
        flf_pos_embed_token_number=4,
    ),
    "wan_fun": _wan(
        host="WAN21_T2V",
        scenes={"reference": {"concat_latent_image": noise(1, 32, 3, 6, 10), **_WAN_REFERENCE}},
        model_type="t2v",
        in_dim=48,
        in_dim_ref_conv=16,
    ),
    "wan_5b": _wan(
        host="WAN22_T2V",
        scenes={"frames": {"mask": "frames"}},
        latent=[(1, 48, 3, 6, 10)],
        model_type="t2v",
        in_dim=48,
        out_dim=48,
    ),
    "wan_vace": _wan(
        host="WAN21_Vace",
        scenes={"control": {"vace_frames": [noise(1, 32, 3, 6, 10)], "vace_strength": [0.7]}},
        model_type="vace",
        vace_layers=2,
        vace_in_dim=96,
    ),
    "wan_camera": _wan(
        host="WAN22_Camera",
        scenes={"path": {"camera_conditions": noise(1, 24, 3, 48, 80)}},
        model_type="camera_2.2",
        in_dim=36,
    ),
    "wan_s2v": _wan(
        host="WAN22_S2V",
        scenes={"speech": {"audio_embed": noise(1, 25, 8, 12), **_WAN_REFERENCE}},
        model_type="s2v",
        audio_dim=8,
        audio_inject_layers=[0, 3, 5],
    ),
    "wan_animate": _wan(
        host="WAN22_Animate",
        scenes={
            "face": {
                "face_video_pixels": noise(1, 3, 1, 512, 512),
                "pose_video_latent": noise(1, 16, 2, 6, 10),
            }
        },
        model_type="animate",
        in_dim=36,
        num_layers=10,
    ),
    "wan_animate2": replace(
        _wan(host="WAN_Animate2", scenes={"pose": _POSE}, model_type="animate2", num_layers=4),
        stock=False,
    ),
    "wan_scail": _wan(
        host="WAN21_SCAIL2",
        scenes={"pose": _WAN_REFERENCE | {"pose_video_latent": noise(1, 16, 3, 4, 6)}},
        model_type="scail2",
        in_dim=20,
        num_layers=4,
    ),
    "krea": Miniature(
        host="Krea2",
        config=_KREA,
        layer="blocks.1.attn.wo",
        latent=_FRAME,
        full_size={"features": 6144, "heads": 48, "kvheads": 12, "layers": 28},
        scenes={"reference": _FRAME_REFERENCE | _REFERENCE_AT_TIME_ZERO},
        text=160,
    ),
    "qwen": Miniature(
        host="QwenImage",
        config=_QWEN,
        layer="transformer_blocks.1.img_mlp.net.2",
        latent=_FRAME,
        full_size={
            "num_layers": 60,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "axes_dims_rope": [16, 56, 56],
        },
        scenes={"edit": _FRAME_REFERENCE | _REFERENCE_AT_TIME_ZERO | _PADDED},
        stock=False,
    ),
    "qwen21": Miniature(
        host="QwenImage21",
        config=_QWEN_21,
        layer="transformer_blocks.1.img_mlp.gate_up",
        latent=_PACKED,
        full_size={
            "num_layers": 32,
            "num_attention_heads": 32,
            "attention_head_dim": 128,
            "axes_dims_rope": [16, 56, 56],
        },
        scenes={"edit": _PACKED_REFERENCE},
        stock=False,
    ),
    "mage": Miniature(
        host="MageFlow",
        config=_QWEN | {"image_model": "mage_flow"},
        layer="transformer_blocks.1.img_mlp.net.2",
        latent=_PACKED,
        full_size={
            "num_layers": 12,
            "num_attention_heads": 24,
            "attention_head_dim": 128,
            "axes_dims_rope": [16, 56, 56],
        },
        scenes={"edit": _PACKED_REFERENCE},
        stock=False,
    ),
    "anima": Miniature(
        host="Anima",
        config=_COSMOS | {"image_model": "anima"},
        layer="blocks.2.mlp.layer1",
        latent=_FRAME,
        full_size={"model_channels": 2048, "num_blocks": 28, "num_heads": 16},
        stock=False,
    ),
    "flux3": Miniature(
        host="Flux3",
        config=_FLUX_3,
        layer="single_blocks.1.mlp_in",
        latent=_PACKED,
        full_size={"hidden_size": 3072, "num_heads": 24, "depth": 5, "depth_single_blocks": 28},
        scenes={"reference": _PACKED_REFERENCE},
        text=20480,
        stock=False,
    ),
    "flux1": Miniature(
        host="Flux",
        config=_FLUX_1,
        layer="double_blocks.1.img_mlp.0",
        latent=_STILL,
        full_size=_FLUX_SIZE,
        scenes={"kontext": _STILL_REFERENCE},
    ),
    "flux2": Miniature(
        host="Flux2",
        config=_FLUX_2,
        layer="double_blocks.1.img_mlp.0",
        latent=_PACKED,
        full_size={"hidden_size": 6144, "num_heads": 48, "depth": 8, "depth_single_blocks": 48},
        scenes={"reference": _PACKED_REFERENCE | _REFERENCE_AT_TIME_ZERO},
    ),
    "chroma": Miniature(
        host="Chroma",
        config=_CHROMA,
        layer="double_blocks.1.img_mlp.0",
        latent=_STILL,
        full_size=_FLUX_SIZE,
        stock=False,
    ),
    "hunyuan": Miniature(
        host="HunyuanVideo",
        config=_HUNYUAN,
        layer="double_blocks.1.img_mlp.0",
        latent=_CLIP,
        full_size=_FLUX_SIZE | {"depth": 20, "depth_single_blocks": 40},
        scenes={
            "first_frame": {"guiding_frame_index": 0} | _PADDED,
            "reference": {"ref_latent": noise(1, 16, 1, 6, 10)},
        },
        cfg=1.0,
    ),
    "hunyuan15": Miniature(
        host="HunyuanVideo15",
        config=_HUNYUAN_15,
        layer="double_blocks.1.img_mlp.0",
        latent=[(1, 32, 3, 3, 5)],
        full_size={"hidden_size": 2048, "num_heads": 16, "depth": 54},
        scenes={
            "image": {
                "conditioning_byt5small": noise(1, 3, 1472),
                "clip_vision_output": {"clip_vision": (1, 4, 1152)},
            }
        },
    ),
    "sd35": Miniature(
        host="SD3",
        config=_SD3,
        layer="joint_blocks.1.x_block.mlp.fc1",
        latent=_STILL,
        full_size={"depth": 38},
    ),
    "pixart": Miniature(
        host="PixArtSigma",
        config=_PIXART,
        layer="blocks.1.mlp.fc1",
        latent=[(1, 4, 70, 6)],
        full_size={"hidden_size": 1152, "num_heads": 16, "depth": 28},
        stock=False,
    ),
}


# The configs of the families that have no ModelSpec.
_AURA = {
    "dim": 96,
    "n_layers": 5,
    "n_double_layers": 2,
    "n_heads": 3,
    "global_conddim": 96,
    "cond_seq_dim": 16,
}
_KANDINSKY = {
    "image_model": "kandinsky5",
    "in_text_dim": 16,
    "time_dim": 32,
    "model_dim": 128,
    "ff_dim": 128,
    "num_visual_blocks": 4,
}
_OMNIGEN = {
    "image_model": "omnigen2",
    "hidden_size": 96,
    "num_layers": 6,
    "num_attention_heads": 4,
    "num_kv_heads": 2,
    "text_feat_dim": 16,
    "axes_dim_rope": (8, 8, 8),
}
_ERNIE = {
    "image_model": "ernie",
    "hidden_size": 128,
    "num_attention_heads": 1,
    "num_layers": 4,
    "text_in_dim": 16,
    "ffn_hidden_size": 128,
}


# The families that have no ModelSpec, whose blocks are found by inspection.
WITHOUT_RECORD = {
    "auraflow": Miniature(
        host="AuraFlow",
        config=_AURA,
        layer="single_layers.1.mlp.c_fc1",
        latent=[(1, 4, 10, 14)],
        stock=False,
    ),
    "cosmos": Miniature(
        host="CosmosT2IPredict2",
        config=_COSMOS,
        layer="blocks.2.mlp.layer1",
        latent=_FRAME,
        stock=False,
    ),
    "kandinsky": Miniature(
        host="Kandinsky5",
        config=_KANDINSKY,
        layer="visual_transformer_blocks.2.feed_forward.in_layer",
        latent=_CLIP,
        stock=False,
    ),
    "omnigen": Miniature(
        host="Omnigen2",
        config=_OMNIGEN,
        layer="layers.2.feed_forward.linear_1",
        latent=_STILL,
        stock=False,
        always=_UNPADDED,
    ),
    "ernie": Miniature(
        host="ErnieImage", config=_ERNIE, layer="layers.2.mlp.up_proj", latent=_PACKED, stock=False
    ),
}
MINIATURES = WITH_RECORD | WITHOUT_RECORD
