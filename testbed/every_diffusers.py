"""A miniature of every transformer in diffusers, and the arguments to call it with.

Rules make most of both. `_CONFIGS` and `_CALLS` hold the exceptions, by the class's short name.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from diffusers.models.embeddings import get_2d_rotary_pos_embed_lumina
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache
from torch import Tensor

from .pipelines import MINIATURES, noise, randomised
from .shrinking import defaults, fitted, shrunk

NAMES = sorted(
    name
    for name in dir(diffusers)
    if re.search("Transformer|DiT", name)
    and not re.search("Pipeline|Output|Flax|Block|ControlNet|Vae|Proteina", name)
)
TEXT = 7
FRAMES = 3
HEIGHT = 8
WIDTH = 12
TOKENS = HEIGHT * WIDTH
Width = Callable[[str], int]
"""Returns the width of the named input, which `fitted` finds by trial."""

_CLIP = FRAMES, HEIGHT, WIDTH
_STILLS = {"patch_size": 2, "in_channels": 4}
_PATCHES = TOKENS // 4
_GRID = {"num_frames": 2, "height": 6, "width": 8}
_COG = {"use_rotary_positional_embeddings": True}
_CONFIGS: dict[str, dict[str, Any]] = {
    "AuraFlow": {"attention_head_dim": 32, "caption_projection_dim": 128},
    "CogVideoX": _COG,
    "ConsisID": _COG,
    "Cosmos3Omni": {"vocab_size": 32},
    "DreamLite": {"in_channels": 32, "cross_attention_dim": 16},
    "EasyAnimate": _STILLS | {"out_channels": 4},
    "HiDreamImage": _STILLS
    | {
        "caption_channels": [32, 32],
        "llama_layers": [0] * 4,
        "attention_head_dim": 32,
        "axes_dims_rope": (16, 8, 8),
    },
    "HunyuanVideoFramepack": {"has_clean_x_embedder": True, "has_image_proj": True},
    "HunyuanDiT": _STILLS
    | {
        "attention_head_dim": 32,
        "hidden_size": 128,
        "num_layers": 4,
        "use_style_cond_and_image_meta_size": False,
        "activation_fn": "gelu-approximate",
    },
    "KandinskyS2V": {"enable_framepack": False},
    "Latte": MINIATURES["latte"].config,
    "LTX2Video": {"audio_cross_attention_dim": 256},
    "LuminaNextDiT": {
        "num_kv_heads": 2,
        "hidden_size": 288,
        "cross_attention_dim": 64,
        "ffn_dim_multiplier": 1.0,
    },
    "OmniGen": {
        "rope_scaling": {"long_factor": [1.0] * 48, "short_factor": [1.0] * 48},
        "vocab_size": 32,
        "pad_token_id": 0,
    },
    "PixArt": {"sample_size": 12, "caption_channels": 16},
    "Prior": {"num_embeddings": TEXT},
    "SanaWMLTX2Refiner": {"audio_cross_attention_dim": 256},
    "": {"in_channels": 32, "cross_attention_dim": 16},
    "Temporal": {"in_channels": 32, "cross_attention_dim": None},
    "WanAnimate": {"inject_face_latents_blocks": 1, "motion_encoder_size": 16},
    "WanAnimate2": {"use_img_emb": False, "text_len": 8},
    "WanVACE": {"vace_layers": [0, 1]},
}


def _position_ids(count: int, axes: int) -> Tensor:
    return torch.arange(count * axes).view(count, axes).float() % 5


def _packed(image: int, sound: int = 0) -> dict[str, Any]:
    """Return the indices for MiniMax, whose text, image and sound are one sequence."""
    total = TEXT + image + sound
    text, picture, audio = torch.arange(total).split([TEXT, image, sound])
    arguments = {
        "timestep_indices": torch.zeros(total).long(),
        "token_tags": (torch.arange(total) < TEXT).long(),
    }
    arguments |= {"position_ids": _position_ids(total, 3), "text_indices": text}
    return arguments | (
        {"video_indices": picture, "audio_indices": audio} if sound else {"image_indices": picture}
    )


def _ropes(*lengths: int) -> list[Tensor]:
    return list(map(torch.arange, lengths))


def _kandinsky(width: Width) -> dict[str, Any]:
    return {"visual_rope_pos": _ropes(FRAMES, HEIGHT // 2, WIDTH // 2)}


_BOTH_TIMES = {
    "timestep": torch.full((1, FRAMES), 500.0),
    "r_timestep": torch.full((1, FRAMES), 300.0),
}
_CALLS: dict[str, Callable[[Width], dict[str, Any]]] = {
    "AceStep": lambda width: {
        "hidden_states": noise(1, TOKENS, 64),
        "context_latents": noise(1, TOKENS, 128),
    },
    "AnyFlow": lambda width: _BOTH_TIMES,
    "AnyFlowFAR": lambda width: _BOTH_TIMES | {"chunk_partition": [1, 2]},
    "BriaFibo": lambda width: {"text_encoder_layers": [noise(1, TEXT, width("layer"))] * 4},
    "BriaFibo2": lambda width: {"encoder_hidden_states": noise(1, 6, TEXT, width("text"))},
    "Cosmos": lambda width: {"padding_mask": torch.zeros(1, 1, HEIGHT, WIDTH), "fps": 16},
    "Cosmos3Omni": lambda width: (
        {
            "input_ids": torch.arange(TEXT),
            "text_indexes": torch.arange(TEXT),
            "und_len": TEXT,
            "position_ids": _position_ids(TEXT + _PATCHES, 3).T,
            "sequence_length": TEXT + _PATCHES,
            "vision_tokens": [noise(1, 48, 1, HEIGHT, WIDTH)],
            "vision_token_shapes": [(1, 4, 6)],
            "vision_timesteps": torch.full((_PATCHES,), 500.0),
            "vision_noisy_frame_indexes": [torch.arange(1)],
        }
        | dict.fromkeys(
            ["vision_sequence_indexes", "vision_mse_loss_indexes"], TEXT + torch.arange(_PATCHES)
        )
    ),
    "KandinskyS2V": lambda width: (
        _kandinsky(width)
        | {
            "hidden_states": noise(1, *_CLIP, 16),
            "reference_hidden_states": noise(1, 1, HEIGHT, WIDTH, 16),
            "reference_rope_pos": _ropes(1, 4, 6),
            "memory_hidden_states": [noise(1, 1, HEIGHT, WIDTH, 16)] * 3,
            "memory_rope_pos": [_ropes(1, 4, 6)] * 3,
            "text_rope_pos": torch.arange(TEXT),
            "audio_rope_pos": torch.arange(9),
            "audio_hidden_states": noise(1, 9, width("audio")),
        }
    ),
    "WanAnimate2": lambda width: {
        "hidden_states": [noise(16, *_CLIP)],
        "condition_latents": [noise(20, *_CLIP)],
        "encoder_hidden_states": [noise(TEXT, 256)],
        "kv_cache": WanAnimate2KVCache(2),
        "kv_cache_mode": "extract",
        "seq_len": FRAMES * _PATCHES,
        "offset_grid_sizes": torch.tensor([[FRAMES, 4, 6]]),
    },
    "DiT": lambda width: {"class_labels": torch.tensor([3]), "hidden_states": noise(1, 4, 16, 16)},
    "ErnieImage": lambda width: {"text_lens": torch.tensor([TEXT])},
    "GlmImage": lambda width: {
        "prior_token_id": torch.arange(_PATCHES)[None],
        "prior_token_drop": torch.zeros(1, _PATCHES).bool(),
    },
    "HiDreamImage": lambda width: {
        "timesteps": torch.tensor([500]),
        "encoder_hidden_states_t5": noise(1, TEXT, 32),
        "encoder_hidden_states_llama3": noise(1, 1, TEXT, 32),
        "pooled_embeds": noise(1, width("pooled")),
        "hidden_states": noise(1, 4, 12, 12),
        "img_ids": None,
    },
    "HunyuanDiT": lambda width: {
        "encoder_hidden_states": noise(1, 77, 256),
        "text_embedding_mask": torch.ones(1, 77),
        "encoder_hidden_states_t5": noise(1, 256, 256),
        "text_embedding_mask_t5": torch.ones(1, 256),
    },
    "HunyuanVideo15": lambda width: {
        "encoder_hidden_states_2": noise(1, 3, width("byt5")),
        "encoder_attention_mask_2": torch.ones(1, 3),
        "image_embeds": noise(1, 4, width("image")),
    },
    "HunyuanVideoFramepack": lambda width: {
        "indices_latents": torch.arange(FRAMES),
        "image_embeds": noise(1, 4, width("image")),
        "latents_clean": noise(1, 16, 1, HEIGHT, WIDTH),
        "indices_latents_clean": torch.arange(1),
        "latents_history_2x": noise(1, 16, 2, HEIGHT, WIDTH),
        "indices_latents_history_2x": torch.arange(2),
        "latents_history_4x": noise(1, 16, 4, HEIGHT, WIDTH),
        "indices_latents_history_4x": torch.arange(4),
    },
    "Ideogram4": lambda width: {
        "encoder_hidden_states": noise(1, TOKENS, width("text")),
        "position_ids": _position_ids(TOKENS, 3)[None].long(),
        "segment_ids": torch.ones(1, TOKENS).long(),
        "indicator": 2 + (torch.arange(TOKENS) < TEXT)[None].long(),
    },
    "JoyImageEditPlus": lambda width: {
        "hidden_states": noise(1, _PATCHES, 16, 1, 2, 2),
        "shape_list": [[(1, 4, 6)]],
    },
    "Kandinsky5": lambda width: (
        _kandinsky(width)
        | {"text_rope_pos": torch.arange(TEXT), "hidden_states": noise(1, *_CLIP, 4)}
    ),
    "Kandinsky6": lambda width: (
        _kandinsky(width)
        | {"hidden_states": noise(1, *_CLIP, 33), "audio_hidden_states": noise(1, 9, 20)}
    ),
    "Kandinsky6SR": lambda width: {"hidden_states": noise(1, 1, 8, 16, 129)},
    "Krea2": lambda width: {
        "encoder_hidden_states": noise(1, TEXT, 2, 256),
        "position_ids": _position_ids(TEXT + TOKENS, 3),
    },
    "LTXVideo": lambda width: _GRID,
    "LTX2Video": lambda width: _GRID | {"audio_num_frames": TEXT},
    "Latte": lambda width: {"encoder_attention_mask": None},
    "LuminaNextDiT": lambda width: {
        "image_rotary_emb": get_2d_rotary_pos_embed_lumina(72, 16, 16),
        "cross_attention_kwargs": {},
    },
    "MiniMaxH3": lambda width: _packed(TOKENS, TEXT) | {"hidden_states": noise(1, TOKENS, 96)},
    "MiniMaxH3Image": lambda width: (
        _packed(TOKENS) | {"hidden_states": noise(1, TOKENS, 96), "pdd_step_index": 0}
    ),
    "MiniMaxMusic3": lambda width: {"encoder_hidden_states": noise(1, TOKENS, 256)},
    "NucleusMoEImage": lambda width: {"img_shapes": [(1, HEIGHT, WIDTH)]},
    "OmniGen": lambda width: {
        "input_ids": torch.arange(TEXT)[None],
        "input_img_latents": [],
        "input_image_sizes": {},
        "attention_mask": torch.ones(1, 32, 32),
        "position_ids": torch.arange(32)[None],
    },
    "Prior": lambda width: {"hidden_states": noise(1, 768), "proj_embedding": noise(1, 768)},
    "QwenImage": lambda width: {"img_shapes": [(1, HEIGHT, WIDTH)]},
    "QwenImage21": lambda width: {
        "img_shapes": [[(1, HEIGHT, WIDTH)]],
        "img_mask": torch.arange(TEXT + _PATCHES)[None] >= TEXT,
    },
    "SanaWM": lambda width: {
        "timestep": torch.full((1, 1, FRAMES), 500.0),
        "camera_conditions": noise(1, FRAMES, 20),
    },
    "SanaWMLTX2Refiner": lambda width: {
        "video_rotary_emb": (noise(1, TOKENS, 512).cos(), noise(1, TOKENS, 512).sin())
    },
    "StableAudio": lambda width: {"global_hidden_states": noise(1, 1, 256)},
    "StableAudio3": lambda width: {"global_hidden_states": noise(1, width("global"))},
    "Temporal": lambda width: {
        "hidden_states": noise(8, 32, 3, 4),
        "num_frames": 8,
        "encoder_hidden_states": None,
    },
    "WanAnimate": lambda width: {
        "pose_hidden_states": noise(1, 16, FRAMES - 1, HEIGHT, WIDTH),
        "face_pixel_values": noise(1, 3, 5, 16, 16),
        "encoder_hidden_states_image": noise(1, 257, width("image")),
    },
    "WanVACE": lambda width: {"control_hidden_states": noise(1, 96, *_CLIP)},
    "ZImage": lambda width: {
        "x": [noise(16, 1, 16, 16)],
        "t": torch.tensor([0.5]),
        "cap_feats": [noise(TEXT, 256)],
    },
}
_LATENTS: tuple[Callable[[int], tuple[int, ...]], ...] = (
    lambda channels: (1, TOKENS, channels),
    lambda channels: (1, channels, HEIGHT, WIDTH),
    lambda channels: (1, channels, FRAMES, HEIGHT, WIDTH),
    lambda channels: (1, FRAMES, channels, HEIGHT, WIDTH),
    lambda channels: (1, FRAMES, HEIGHT, WIDTH, channels),
    lambda channels: (1, channels, TOKENS),
)
_ALWAYS = (
    "encoder_hidden_states",
    "timestep",
    "pooled_projections",
    "img_ids",
    "txt_ids",
    "encoder_attention_mask",
)


def _argument(name: str, width: Width, config: Any) -> Any:
    """Guess a value for a parameter of `forward` from its name."""
    axes = len(config.get("axes_dims_rope") or range(3))
    if "timestep" in name:
        return torch.tensor([0.5])
    if name.endswith("mask"):
        return torch.ones(1, TEXT, dtype=torch.bool)
    if name.endswith("_ids"):
        return _position_ids(TEXT if name == "txt_ids" else TOKENS, axes)
    if name.endswith(("_size", "_coords")):
        return torch.ones(1, 2)
    return noise(1, width(name)) if "pooled" in name else noise(1, TEXT, width(name))


def miniature(name: str) -> tuple[Any, dict[str, Any]]:
    """Return a miniature of the named class, and arguments that its `forward` accepts."""
    model_class = getattr(diffusers, name)
    short_name = re.sub(r"(Transformer|DiT(?=Model))?(\dD)?(Model)?$|^Transformer", "", name)
    short_name = short_name.removesuffix("Model")
    overrides = _CONFIGS.get(short_name, {})
    config = shrunk(defaults(model_class) | overrides) | overrides
    model = randomised(model_class(**config))

    _, latent_parameter, *parameters = inspect.signature(model_class.forward).parameters.values()
    needed = []
    for parameter in parameters:
        has_default = parameter.default is not parameter.empty
        is_required = not has_default and parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        if is_required or parameter.name in _ALWAYS:
            needed.append(parameter.name)
    if model.config.get("guidance_embeds"):
        needed.append("guidance")

    errors = []
    for latent_shape in _LATENTS:

        def call(width: Width, latent_shape: Any = latent_shape) -> dict[str, Any]:
            special = _CALLS[short_name](width) if short_name in _CALLS else {}
            channels = model.config.get("in_channels") or width("latent")
            arguments: dict[str, Any] = {latent_parameter.name: noise(*latent_shape(channels))}
            for key in needed:
                if key not in special:
                    treated_as = key.replace("guidance", "timestep")
                    arguments[key] = _argument(treated_as, width, model.config)
            arguments |= special
            with torch.no_grad():
                model(**arguments)
            return arguments

        try:
            return model, fitted(call)
        except Exception as error:
            errors.append(error)
    raise ValueError(f"No call of {name} works: {errors}")
