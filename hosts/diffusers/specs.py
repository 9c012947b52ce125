"""The spec of each of diffusers' models, and the parts of transformers' text encoder blocks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...core.base.errors import SpecMismatch
from ...core.base.shards import TokenShard
from ...core.models.per_token import ShardArgument, along, position
from ...core.models.spec import ModelSpec, Part, Stage
from . import grids
from .arguments import Arguments, fills_kv_cache

_TakeHeads = Callable[[Tensor, int], Tensor]
"""Cuts a tensor down to a rank's heads, along the given axis."""

# The kinds of token, in the order that self-attention sees them.
_TEXT_FIRST = ("txt", "img")
_IMAGE_FIRST = ("img", "txt")
_VIDEO = ("video",)
_JOINED = ("joint",)

# The streams of a double block, and the orders in which it may return them.
_STREAMS = {"hidden_states": ("img",), "encoder_hidden_states": ("txt",)}
_IMAGE_THEN_TEXT = ("hidden_states", "encoder_hidden_states")
_TEXT_THEN_IMAGE = ("encoder_hidden_states", "hidden_states")

_QKV_LAYERS = (
    *("to_q", "to_k", "to_v", "to_qkv", "to_kv"),
    *("add_q_proj", "add_k_proj", "add_v_proj", "to_added_qkv"),
)
_ATTN = {"attn": "heads"}
_ATTN1 = {"attn1": "heads"}


def _each(*selects: ShardArgument) -> ShardArgument:
    """Return a select for a tuple of tensors, from one select for each, or one for all."""

    def select_each(tensors: Sequence[Tensor], token_shard: TokenShard) -> tuple[Any, ...]:
        return tuple(
            selects[index % len(selects)](tensor, token_shard)
            for index, tensor in enumerate(tensors)
        )

    return select_each


def _picture_first(model: nn.Module, args: Arguments, tokens: int, picture_tokens: int) -> int:
    """Return the start of a picture that opens the sequence."""
    return 0


def _picture_last(model: nn.Module, args: Arguments, tokens: int, picture_tokens: int) -> int:
    """Return the start of a picture that ends the sequence."""
    return tokens - picture_tokens


def _attention(module: str, **fields: Any) -> Part:
    """Return the part for an attention module with diffusers' usual layer names."""
    inputs = (*_QKV_LAYERS, "to_added_kv")
    return Part(module, inputs, ("to_out.0", "to_add_out"), ("heads",), **fields)


def _mlps(*modules: str, first: str = "net.0.proj", last: str = "net.2") -> list[Part]:
    """Return a part for each of these MLPs, given the names of their two linear layers."""
    return [Part(module, (first,), (last,)) for module in modules]


def _cross_attending_stage(
    blocks: str,
    kind: str,
    per_token: Mapping[str, ShardArgument],
    shared: tuple[str, ...],
    mlp: str = "ff",
    **attention_fields: Any,
) -> Stage:
    """Return a stage of blocks with a self-attention, a cross-attention to the text and an MLP."""
    streams = {"hidden_states": (kind,)}
    shared = ("encoder_hidden_states", *shared)
    parts = [
        _attention("attn1", **attention_fields),
        _attention("attn2", **attention_fields),
        *_mlps(mlp),
    ]
    return Stage(blocks, streams, "hidden_states", per_token, shared, _ATTN1, parts=parts)


# Flux.1


def _single_block_output_widths(block: Any) -> list[int]:
    """Return the widths of the attention's and the MLP's outputs, which `proj_out` takes joined."""
    mlp_width = block.proj_mlp.out_features
    return [block.proj_out.in_features - mlp_width, mlp_width]


_DOUBLE_PARTS = [_attention("attn"), *_mlps("ff", "ff_context")]
_SINGLE_PARTS = [
    Part(
        "",
        (*(f"attn.{name}" for name in _QKV_LAYERS), "proj_mlp"),
        ("proj_out",),
        ("attn.heads",),
        fused={"proj_out": _single_block_output_widths},
    )
]
_ROPE = {"image_rotary_emb": _each(along(0))}
_FLUX_SHARED = ("temb", "joint_attention_kwargs")
_FLUX_DOUBLE = Stage(
    "transformer_blocks",
    _STREAMS,
    _TEXT_THEN_IMAGE,
    _ROPE,
    _FLUX_SHARED,
    _ATTN,
    parts=_DOUBLE_PARTS,
)
_FLUX_SINGLE = replace(_FLUX_DOUBLE, blocks="single_transformer_blocks", parts=_SINGLE_PARTS)
_FLUX = ModelSpec("Flux.1", _TEXT_FIRST, [_FLUX_DOUBLE, _FLUX_SINGLE])


# Flux.2


def _flux2_modulation(modulation: Tensor, token_shard: TokenShard) -> Tensor:
    """Pass a modulation on whole, and refuse one that differs from token to token."""
    if modulation.ndim > 2 and modulation.shape[1] > 1:
        raise SpecMismatch("it keeps the keys of its references from step to step")
    return modulation


def _flux2_input_widths(attention: Any) -> list[int]:
    """Return the widths of q, k, v and the two halves of the gated MLP, which one layer makes."""
    return [attention.inner_dim] * 3 + [attention.mlp_hidden_dim] * 2


def _flux2_output_widths(attention: Any) -> list[int]:
    """Return the widths of the attention's and the MLP's outputs, which one layer takes."""
    return [attention.inner_dim, attention.mlp_hidden_dim]


_FLUX2_FUSED = {"to_qkv_mlp_proj": _flux2_input_widths, "to_out": _flux2_output_widths}
_FLUX2_DOUBLE = replace(
    _FLUX_DOUBLE,
    per_token=_ROPE | {"temb_mod_img": _flux2_modulation},
    shared=("temb_mod_txt", "joint_attention_kwargs"),
    parts=[_attention("attn"), *_mlps("ff", "ff_context", first="linear_in", last="linear_out")],
)
_FLUX2_SINGLE = Stage(
    "single_transformer_blocks",
    {"hidden_states": _TEXT_FIRST},
    "hidden_states",
    _ROPE,
    (
        "encoder_hidden_states",
        "temb_mod",
        "joint_attention_kwargs",
        "split_hidden_states",
        "text_seq_len",
    ),
    _ATTN,
    parts=[Part("attn", ("to_qkv_mlp_proj",), ("to_out",), ("heads",), fused=_FLUX2_FUSED)],
)
_FLUX2 = ModelSpec("Flux.2", _TEXT_FIRST, [_FLUX2_DOUBLE, _FLUX2_SINGLE])

# FLUX 3

_FLUX3_PARTS = [_attention("attn"), *_mlps("ff", first="linear_in", last="linear_out")]
_FLUX3_PRELUDE = Stage(
    "mode_blocks.image",
    {"hidden_states": ("img",)},
    "hidden_states",
    {"temb_mod": along(1, "img"), "image_rotary_emb": _each(along(0, "img"))},
    attention=_ATTN,
    role="prelude",
    parts=_FLUX3_PARTS,
)
_FLUX3_MAIN = replace(
    _FLUX_DOUBLE,
    blocks="single_transformer_blocks",
    per_token=_ROPE | {"temb_mod": along(1, "img"), "temb_mod_context": along(1, "txt")},
    parts=_FLUX3_PARTS,
)
_FLUX3 = ModelSpec("FLUX 3", _TEXT_FIRST, [_FLUX3_PRELUDE, _FLUX3_MAIN])

# Qwen-Image

_QWEN_STAGE = replace(
    _FLUX_DOUBLE,
    per_token={
        "image_rotary_emb": _each(along(0, "img"), along(0, "txt")),
        "encoder_hidden_states_mask": along(1, "txt"),
        "modulate_index": along(1, "img"),
    },
    parts=[_attention("attn", sizes=("inner_dim",)), *_mlps("img_mlp", "txt_mlp")],
)
_QWEN = ModelSpec("Qwen-Image", _TEXT_FIRST, [_QWEN_STAGE])


# Z-Image


def _z_image_stage(blocks: str, kind: str, role: str) -> Stage:
    per_token = {"freqs_cis": along(1), "noise_mask": along(1)}
    shared = ("attn_mask", "adaln_input", "adaln_noisy", "adaln_clean")
    attention = {"attention": "heads"}
    parts = (_attention("attention"), Part("feed_forward", ("w1", "w3"), ("w2",)))
    return Stage(blocks, {"x": (kind,)}, "x", per_token, shared, attention, role, parts)


def _z_image_picture(model: nn.Module, args: Arguments, tokens: int, picture_tokens: int) -> int:
    """Return the picture's start, or -1 for unknown, since with references it is not first."""
    return 0 if args.get("noise_mask") is None else -1


_Z_IMAGE_STAGES = (
    _z_image_stage("noise_refiner", "img", "prelude"),
    _z_image_stage("layers", "joint", "main"),
)
_Z_IMAGE = ModelSpec("Z-Image", ("img", "joint"), _Z_IMAGE_STAGES, picture=_z_image_picture)


# Wan and Wan Animate 2


def _wan_modulation(modulation: Tensor, token_shard: TokenShard) -> Any:
    """Shard a modulation `[batch, tokens, 6, dim]`, and pass one without tokens on whole."""
    return along(1)(modulation, token_shard) if modulation.ndim == 4 else modulation


_WAN_NORMS = ("norm_q", "norm_k", "norm_added_k")
_WAN_PER_TOKEN = {"rotary_emb": _each(along(1)), "temb": _wan_modulation}
_WAN_STAGE = _cross_attending_stage("blocks", "video", _WAN_PER_TOKEN, (), "ffn", norms=_WAN_NORMS)
_WAN = ModelSpec("Wan", _VIDEO, [_WAN_STAGE])

# Its attention rotates and packs whole frames, so the validator gives its tokens another sharding
# strategy. This spec serves everything else.
_WAN_ANIMATE2_STAGE = Stage(
    "blocks",
    {"hidden_states": _VIDEO},
    "hidden_states",
    shared=(
        "temb",
        "encoder_hidden_states",
        "kv_cache",
        "kv_cache_mode",
        "rotary_emb",
        "grid_sizes",
    ),
    attention={"self_attn": "heads"},
    parts=[_attention("cross_attn", norms=_WAN_NORMS), *_mlps("ffn", first="0", last="2")],
    is_aside=fills_kv_cache,
)
_WAN_ANIMATE2 = ModelSpec("Wan Animate 2", _VIDEO, [_WAN_ANIMATE2_STAGE])


# LTX-Video and LTX-2


def _ltx_rope_heads(rope: Sequence[Tensor], take: _TakeHeads) -> tuple[Tensor, ...]:
    """Cut cosines and sines `[batch, tokens, heads * dim]` down to a rank's heads."""
    return tuple(take(tensor, 2) for tensor in rope)


def _ltx2_rope_heads(rope: Sequence[Tensor], take: _TakeHeads) -> tuple[Tensor, ...]:
    """Cut cosines and sines to a rank's heads. A split rope is `[batch, heads, tokens, dim]`."""
    return tuple(take(tensor, 1 if tensor.ndim == 4 else 2) for tensor in rope)


_LTX_STAGE = _cross_attending_stage(
    "transformer_blocks",
    "video",
    {"image_rotary_emb": _each(along(1)), "temb": along(1)},
    ("encoder_attention_mask",),
    norms=("norm_q", "norm_k"),
    per_head={"image_rotary_emb": _ltx_rope_heads},
)
_LTX = ModelSpec("LTX-Video", _VIDEO, [_LTX_STAGE])

_LTX2_ATTENTION = Part(
    "",
    (*_QKV_LAYERS, "to_gate_logits"),
    ("to_out.0",),
    ("heads",),
    norms=("norm_q", "norm_k"),
    per_head=dict.fromkeys(("query_rotary_emb", "key_rotary_emb"), _ltx2_rope_heads),
)
_LTX2_ATTENTIONS = "attn1 attn2 audio_attn1 audio_attn2 audio_to_video_attn video_to_audio_attn"
_LTX2_SHARED = """encoder_hidden_states audio_encoder_hidden_states temb_audio
temb_ca_audio_scale_shift temb_ca_audio_gate audio_rotary_emb ca_audio_rotary_emb"""
_LTX2_STAGE = Stage(
    "transformer_blocks",
    {"hidden_states": _VIDEO, "audio_hidden_states": ("audio",)},
    ("hidden_states", "audio_hidden_states"),
    dict.fromkeys(("temb", "temb_ca_scale_shift", "temb_ca_gate"), along(1))
    | dict.fromkeys(("video_rotary_emb", "ca_video_rotary_emb"), _each(along(-2))),
    _LTX2_SHARED.split(),
    _ATTN1 | {"video_to_audio_attn": "keys"},
    parts=[
        *(replace(_LTX2_ATTENTION, module=name) for name in _LTX2_ATTENTIONS.split()),
        *_mlps("ff", "audio_ff"),
    ],
)
# Only the video is sharded. The audio is short, so every rank has all of it.
_LTX2 = ModelSpec("LTX-2", _VIDEO, [_LTX2_STAGE], ("video", "audio"))

# PixArt and Latte, which are made of diffusers' `BasicTransformerBlock`

_BASIC_SHARED = (
    *("attention_mask", "encoder_attention_mask", "timestep"),
    *("cross_attention_kwargs", "class_labels", "added_cond_kwargs"),
)
_BASIC_STAGE = _cross_attending_stage("transformer_blocks", "img", {}, _BASIC_SHARED)
_PIXART = ModelSpec("PixArt", ("img",), [_BASIC_STAGE])
_LATTE_TEMPORAL = replace(
    _BASIC_STAGE, blocks="temporal_transformer_blocks", streams={"hidden_states": ("time",)}
)
_LATTE = ModelSpec(
    "Latte", ("time", "img"), [_BASIC_STAGE, _LATTE_TEMPORAL], ("img", "time"), alternating=True
)

# HunyuanVideo, SD3 and CogVideoX

_HUNYUAN_DOUBLE = replace(
    _FLUX_DOUBLE,
    returns=_IMAGE_THEN_TEXT,
    per_token={
        "freqs_cis": _each(along(0, "img")),
        "image_rotary_emb": _each(along(0, "img")),
        "num_tokens": position("img"),
    },
    shared=("temb", "attention_mask", "token_replace_emb"),
)
_HUNYUAN_SINGLE = replace(_HUNYUAN_DOUBLE, blocks="single_transformer_blocks", parts=_SINGLE_PARTS)
_HUNYUAN = ModelSpec(
    "HunyuanVideo", _IMAGE_FIRST, (_HUNYUAN_DOUBLE, _HUNYUAN_SINGLE), "img", _picture_first
)

_SD3_STAGE = replace(
    _FLUX_DOUBLE,
    per_token={},
    attention=_ATTN | {"attn2": "heads"},
    parts=[*_DOUBLE_PARTS, _attention("attn2")],
)
_SD3 = ModelSpec("SD3", _IMAGE_FIRST, [_SD3_STAGE], "img", _picture_first)

_COGVIDEOX_STAGE = Stage(
    "transformer_blocks",
    _STREAMS,
    _IMAGE_THEN_TEXT,
    {"image_rotary_emb": _each(along(0, "img"))},
    ("temb", "attention_kwargs"),
    _ATTN1,
    parts=[_attention("attn1"), *_mlps("ff")],
)
_COGVIDEOX = ModelSpec("CogVideoX", _TEXT_FIRST, [_COGVIDEOX_STAGE])

# MiniMax H3, Krea 2 and Qwen-Image 2.1, which have one stream that ends in the picture

_MINIMAX_STAGE = Stage(
    "transformer_blocks",
    {"hidden_states": _JOINED},
    "hidden_states",
    {"adaln_indices": along(0), "rotary_emb": _each(along(0))},
    ("temb", "attention_mask"),
    _ATTN,
    parts=[_attention("attn"), *_mlps("ff")],
)
_MINIMAX = ModelSpec("MiniMax H3", _JOINED, [_MINIMAX_STAGE], picture=_picture_last)
_MINIMAX_IMAGE = ModelSpec("MiniMax H3 Image", _JOINED, [_MINIMAX_STAGE], picture=_picture_last)

_KREA_ATTENTION = Part(
    "attn", ("to_q", "to_k", "to_v", "to_gate"), ("to_out.0",), ("num_heads", "num_kv_heads")
)
_KREA_STAGE = replace(
    _MINIMAX_STAGE, per_token=_ROPE, parts=[_KREA_ATTENTION, Part("ff", ("gate", "up"), ("down",))]
)
_KREA = ModelSpec("Krea 2", _JOINED, [_KREA_STAGE], picture=_picture_last)

_QWEN21_STAGE = replace(
    _MINIMAX_STAGE,
    per_token={"rotary_emb": along(0), "target_token_mask": along(0)},
    shared=("modulation",),
    attention={"attn": "prefix"},
    # The attention is not sliced, since the stored prefix has all heads.
    parts=[Part("img_mlp", ("proj", "gate_layer"), ("out",))],
    is_aside=fills_kv_cache,
)
_QWEN21 = ModelSpec("Qwen-Image 2.1", _JOINED, [_QWEN21_STAGE], picture=_picture_last)


class KnownTransformer(NamedTuple):
    """What Blockstride knows about one of diffusers' transformer classes."""

    spec: ModelSpec
    find_grid: grids.GridFinder


TRANSFORMERS = {
    "FluxTransformer2DModel": KnownTransformer(_FLUX, grids.from_image_ids),
    "Flux2Transformer2DModel": KnownTransformer(_FLUX2, grids.from_image_ids),
    "QwenImageTransformer2DModel": KnownTransformer(_QWEN, grids.qwen_image),
    "ZImageTransformer2DModel": KnownTransformer(_Z_IMAGE, grids.z_image),
    "WanTransformer3DModel": KnownTransformer(_WAN, grids.wan),
    "LTXVideoTransformer3DModel": KnownTransformer(_LTX, grids.ltx),
    "HunyuanVideoTransformer3DModel": KnownTransformer(_HUNYUAN, grids.hunyuan_video),
    "SD3Transformer2DModel": KnownTransformer(_SD3, grids.image),
    "MiniMaxH3Transformer3DModel": KnownTransformer(_MINIMAX, grids.from_position_ids),
    "MiniMaxH3ImageTransformer2DModel": KnownTransformer(_MINIMAX_IMAGE, grids.from_position_ids),
    "Krea2Transformer2DModel": KnownTransformer(_KREA, grids.from_position_ids),
    "Flux3Transformer2DModel": KnownTransformer(_FLUX3, grids.from_image_ids),
    "LTX2VideoTransformer3DModel": KnownTransformer(_LTX2, grids.ltx),
    "QwenImage21Transformer2DModel": KnownTransformer(_QWEN21, grids.qwen_image_21),
    "WanAnimate2Transformer3DModel": KnownTransformer(_WAN_ANIMATE2, grids.unknown),
    "PixArtTransformer2DModel": KnownTransformer(_PIXART, grids.image),
    "CogVideoXTransformer3DModel": KnownTransformer(_COGVIDEOX, grids.cogvideox),
    "LatteTransformer3DModel": KnownTransformer(_LATTE, grids.image),
}
CONTROLNETS = {
    "FluxControlNetModel": _FLUX,
    "QwenImageControlNetModel": _QWEN,
    "SD3ControlNetModel": _SD3,
}

# Text encoders

_T5_PARTS = (
    Part(
        "layer.0.SelfAttention",
        ("q", "k", "v"),
        ("o",),
        ("n_heads",),
        tables=("relative_attention_bias",),
    ),
    Part("layer.1.DenseReluDense", ("wi", "wi_0", "wi_1"), ("wo",)),
)
_LLAMA_PARTS = (
    Part("self_attn", ("q_proj", "k_proj", "v_proj"), ("o_proj",), ("config.num_key_value_heads",)),
    Part("mlp", ("gate_proj", "up_proj"), ("down_proj",)),
)
_LIKE_LLAMA = "Llama", "Mistral", "Qwen2", "Qwen2_5_VL", "Qwen3", "Qwen3VLText", "Gemma2", "Gemma3"
TEXT_BLOCKS = {
    "T5Block": _T5_PARTS,
    "UMT5Block": _T5_PARTS,
    **{f"{name}DecoderLayer": _LLAMA_PARTS for name in _LIKE_LLAMA},
}
"""The parts of a text encoder's block, by its class name."""
