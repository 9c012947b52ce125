"""A record for each family of diffusers' models, and the blocks of transformers' text encoders."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...core.base.errors import SpecMismatch
from ...core.base.shards import TokenShard
from ...core.models.spec import ModelSpec, Part, Select, Stage, along, position

Arguments = Mapping[str, Any]
_TEXT_FIRST, _IMAGE_FIRST, _VIDEO = ("txt", "img"), ("img", "txt"), ("video",)
_JOINED = ("joint",)
_STREAMS = {"hidden_states": ("img",), "encoder_hidden_states": ("txt",)}
_IMAGE_THEN_TEXT = tuple(_STREAMS)
_TEXT_THEN_IMAGE = _IMAGE_THEN_TEXT[::-1]
_INPUTS = (
    "to_q",
    "to_k",
    "to_v",
    "to_qkv",
    "to_kv",
    "add_q_proj",
    "add_k_proj",
    "add_v_proj",
    "to_added_qkv",
)
_ATTN = {"attn": "heads"}
_ATTN1 = {"attn1": "heads"}


def _each(*selects: Select) -> Select:
    """For a tuple of tensors. One select serves them all."""
    return lambda parts, rows: tuple(
        selects[at % len(selects)](part, rows) for at, part in enumerate(parts)
    )


def _at_the_start(model: Any, args: Arguments, total: int, size: int) -> int:
    return 0


def _attention(module: str, **more: Any) -> Part:
    return Part(module, (*_INPUTS, "to_added_kv"), ("to_out.0", "to_add_out"), ("heads",), **more)


def _mlps(*modules: str, opens: str = "net.0.proj", closes: str = "net.2") -> list[Part]:
    return [Part(module, (opens,), (closes,)) for module in modules]


def _beside(block: Any) -> list[int]:
    return [block.proj_out.in_features - block.proj_mlp.out_features, block.proj_mlp.out_features]


_JOINT = [_attention("attn"), *_mlps("ff", "ff_context")]
_SIDE_BY_SIDE = [
    Part(
        "",
        (*(f"attn.{name}" for name in _INPUTS), "proj_mlp"),
        ("proj_out",),
        ("attn.heads",),
        fused={"proj_out": _beside},
    )
]
_ROPE, _FLUX_SHARED = {"image_rotary_emb": _each(along(0))}, ("temb", "joint_attention_kwargs")
_FLUX_DOUBLE = Stage(
    "transformer_blocks", _STREAMS, _TEXT_THEN_IMAGE, _ROPE, _FLUX_SHARED, _ATTN, parts=_JOINT
)
_FLUX = ModelSpec(
    "Flux.1",
    _TEXT_FIRST,
    [_FLUX_DOUBLE, replace(_FLUX_DOUBLE, blocks="single_transformer_blocks", parts=_SIDE_BY_SIDE)],
)


def _flux2_modulation(value: Tensor, rows: TokenShard) -> Tensor:
    if value.ndim > 2 and value.shape[1] > 1:
        raise SpecMismatch("it keeps the keys of its references from step to step")
    return value


_FLUX2_FUSED = {
    "to_qkv_mlp_proj": lambda attention: [attention.inner_dim] * 3 + [attention.mlp_hidden_dim] * 2,
    "to_out": lambda attention: [attention.inner_dim, attention.mlp_hidden_dim],
}
_FLUX2 = ModelSpec(
    "Flux.2",
    _TEXT_FIRST,
    [
        replace(
            _FLUX_DOUBLE,
            per_token=_ROPE | {"temb_mod_img": _flux2_modulation},
            shared=("temb_mod_txt", "joint_attention_kwargs"),
            parts=[
                _attention("attn"),
                *_mlps("ff", "ff_context", opens="linear_in", closes="linear_out"),
            ],
        ),
        Stage(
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
        ),
    ],
)
_QWEN_TOKENS = {
    "image_rotary_emb": _each(along(0, "img"), along(0, "txt")),
    "encoder_hidden_states_mask": along(1, "txt"),
    "modulate_index": along(1, "img"),
}
_QWEN_PARTS = [_attention("attn", sizes=("inner_dim",)), *_mlps("img_mlp", "txt_mlp")]
_QWEN = ModelSpec(
    "Qwen-Image", _TEXT_FIRST, [replace(_FLUX_DOUBLE, per_token=_QWEN_TOKENS, parts=_QWEN_PARTS)]
)


def _z_image(blocks: str, kind: str, role: str) -> Stage:
    per_token = {"freqs_cis": along(1), "noise_mask": along(1)}
    shared = "attn_mask", "adaln_input", "adaln_noisy", "adaln_clean"
    parts = _attention("attention"), Part("feed_forward", ("w1", "w3"), ("w2",))
    return Stage(
        blocks, {"x": (kind,)}, "x", per_token, shared, {"attention": "heads"}, role, parts
    )


def _z_picture(model: Any, args: Arguments, total: int, size: int) -> int:
    """With references, it is not first."""
    return 0 if args.get("noise_mask") is None else -1


_Z_STAGES = _z_image("noise_refiner", "img", "prelude"), _z_image("layers", "joint", "main")
_Z_IMAGE = ModelSpec("Z-Image", ("img", "joint"), _Z_STAGES, picture=_z_picture)


def _crossing(
    blocks: str, kind: str, per_token: Any, shared: tuple[str, ...], mlp: str = "ff", **more: Any
) -> Stage:
    """Blocks with a self-attention, a cross-attention and an MLP."""
    parts = [_attention("attn1", **more), _attention("attn2", **more), *_mlps(mlp)]
    shared = "encoder_hidden_states", *shared
    return Stage(
        blocks, {"hidden_states": (kind,)}, "hidden_states", per_token, shared, _ATTN1, parts=parts
    )


def _wan_modulation(value: Tensor, rows: TokenShard) -> Any:
    return along(1)(value, rows) if value.ndim == 4 else value


_WAN_TOKENS = {"rotary_emb": _each(along(1)), "temb": _wan_modulation}
_WAN = ModelSpec(
    "Wan",
    _VIDEO,
    [
        _crossing(
            "blocks", "video", _WAN_TOKENS, (), "ffn", norms=("norm_q", "norm_k", "norm_added_k")
        )
    ],
)
_LTX_STAGE = _crossing(
    "transformer_blocks",
    "video",
    {"image_rotary_emb": _each(along(1)), "temb": along(1)},
    ("encoder_attention_mask",),
    norms=("norm_q", "norm_k"),
    per_head={"image_rotary_emb": lambda parts, take: tuple(take(part, 2) for part in parts)},
)
_BASIC = (
    "attention_mask",
    "encoder_attention_mask",
    "timestep",
    "cross_attention_kwargs",
    "class_labels",
)
_BASIC_STAGE = _crossing("transformer_blocks", "img", {}, (*_BASIC, "added_cond_kwargs"))
_LATTE_TIME = replace(
    _BASIC_STAGE, blocks="temporal_transformer_blocks", streams={"hidden_states": ("time",)}
)
_HUNYUAN_TOKENS = {"freqs_cis": _each(along(0, "img")), "image_rotary_emb": _each(along(0, "img"))}
_HUNYUAN_DOUBLE = replace(
    _FLUX_DOUBLE,
    returns=_IMAGE_THEN_TEXT,
    per_token=_HUNYUAN_TOKENS | {"num_tokens": position("img")},
    shared=("temb", "attention_mask", "token_replace_emb"),
)
_HUNYUAN = (
    _HUNYUAN_DOUBLE,
    replace(_HUNYUAN_DOUBLE, blocks="single_transformer_blocks", parts=_SIDE_BY_SIDE),
)
_SD3_STAGE = replace(
    _FLUX_DOUBLE,
    per_token={},
    attention=_ATTN | {"attn2": "heads"},
    parts=[*_JOINT, _attention("attn2")],
)
_SD3 = ModelSpec("SD3", _IMAGE_FIRST, [_SD3_STAGE], "img", _at_the_start)
_COGVIDEO = Stage(
    "transformer_blocks",
    _STREAMS,
    _IMAGE_THEN_TEXT,
    {"image_rotary_emb": _each(along(0, "img"))},
    ("temb", "attention_kwargs"),
    _ATTN1,
    parts=[_attention("attn1"), *_mlps("ff")],
)


_MINIMAX = Stage(
    "transformer_blocks",
    {"hidden_states": _JOINED},
    "hidden_states",
    {"adaln_indices": along(0), "rotary_emb": _each(along(0))},
    ("temb", "attention_mask"),
    _ATTN,
    parts=[_attention("attn"), *_mlps("ff")],
)
_KREA = replace(
    _MINIMAX,
    per_token=_ROPE,
    parts=[
        Part(
            "attn",
            ("to_q", "to_k", "to_v", "to_gate"),
            ("to_out.0",),
            ("num_heads", "num_kv_heads"),
        ),
        Part("ff", ("gate", "up"), ("down",)),
    ],
)
_FLUX3_PARTS = [_attention("attn"), *_mlps("ff", opens="linear_in", closes="linear_out")]
_FLUX3_FIRST = Stage(
    "mode_blocks.image",
    {"hidden_states": ("img",)},
    "hidden_states",
    {"temb_mod": along(1, "img"), "image_rotary_emb": _each(along(0, "img"))},
    attention=_ATTN,
    role="prelude",
    parts=_FLUX3_PARTS,
)
_FLUX3 = replace(
    _FLUX_DOUBLE,
    blocks="single_transformer_blocks",
    per_token=_ROPE | {"temb_mod": along(1, "img"), "temb_mod_context": along(1, "txt")},
    parts=_FLUX3_PARTS,
)


def _ltx2_rope(parts: Any, rows: TokenShard) -> Any:
    """A split one is `[batch, heads, tokens, dim]`."""
    return tuple(along(-2)(part, rows) for part in parts)


def _ltx2_heads(parts: Any, take: Callable[[Tensor, int], Tensor]) -> Any:
    return tuple(take(part, 1 if part.ndim == 4 else 2) for part in parts)


_LTX2_ATTENTION = Part(
    "",
    (*_INPUTS, "to_gate_logits"),
    ("to_out.0",),
    ("heads",),
    norms=("norm_q", "norm_k"),
    per_head=dict.fromkeys(("query_rotary_emb", "key_rotary_emb"), _ltx2_heads),
)
_LTX2_ATTENTIONS = "attn1 attn2 audio_attn1 audio_attn2 audio_to_video_attn video_to_audio_attn"
_LTX2_SHARED = """encoder_hidden_states audio_encoder_hidden_states temb_audio temb_ca_audio_scale_shift
temb_ca_audio_gate audio_rotary_emb ca_audio_rotary_emb"""
_LTX2 = Stage(
    "transformer_blocks",
    {
        "hidden_states": _VIDEO,
        "audio_hidden_states": ("audio",),
    },  # audio is short, so every rank has all of it
    ("hidden_states", "audio_hidden_states"),
    dict.fromkeys(("temb", "temb_ca_scale_shift", "temb_ca_gate"), along(1))
    | dict.fromkeys(("video_rotary_emb", "ca_video_rotary_emb"), _ltx2_rope),
    _LTX2_SHARED.split(),
    _ATTN1 | {"video_to_audio_attn": "keys"},
    parts=[
        *(replace(_LTX2_ATTENTION, module=name) for name in _LTX2_ATTENTIONS.split()),
        *_mlps("ff", "audio_ff"),
    ],
)


def fills_its_store(args: Arguments) -> bool:
    return args.get("kv_cache_mode") == "extract"


_QWEN21 = replace(
    _MINIMAX,
    per_token={"rotary_emb": along(0), "target_token_mask": along(0)},
    shared=("modulation",),
    attention={"attn": "prefix"},
    parts=[Part("img_mlp", ("proj", "gate_layer"), ("out",))],  # the stored prefix has all heads
    is_aside=fills_its_store,
)
# Its attention turns and packs whole frames, so the proof gives its tokens another split. This serves the rest.
_ANIMATE2 = Stage(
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
    parts=[
        _attention("cross_attn", norms=("norm_q", "norm_k", "norm_added_k")),
        *_mlps("ffn", opens="0", closes="2"),
    ],
    is_aside=fills_its_store,
)


def _at_the_end(model: Any, args: Arguments, total: int, size: int) -> int:
    return total - size


def _by_places(places: Tensor, size: int) -> tuple[int, ...]:
    """Of the last so many tokens, unless those are no grid. It waits for the device."""
    grid = tuple(len(axis.unique()) for axis in places[-size:].T)
    return grid if math.prod(grid) == size else ()


def _packed(config: Any, args: Arguments) -> tuple[int, ...]:
    return _by_places(args["position_ids"], args["hidden_states"].shape[1])


def _by_ids(config: Any, args: Arguments) -> tuple[int, ...]:
    """References have another first coordinate. It waits for the device."""
    ids = args["img_ids"].reshape(-1, *args["img_ids"].shape[-2:])[0]
    return tuple(len(axis.unique()) for axis in ids[ids[:, 0] == ids[0, 0]].T[1:3])


def _patched(shape: Any, *patch: Any) -> tuple[int, ...]:
    return tuple(math.ceil(length / (step or 1)) for length, step in zip(shape, patch, strict=True))


def _flat(config: Any, args: Arguments) -> tuple[int, ...]:
    return _patched(args["hidden_states"].shape[-2:], config.patch_size, config.patch_size)


def _video(frames: int) -> Callable[[Any, Arguments], tuple[int, ...]]:
    return lambda config, args: (
        *_patched([args["hidden_states"].shape[frames]], config.patch_size_t),
        *_flat(config, args),
    )


def _ltx(config: Any, args: Arguments) -> tuple[int, ...]:
    sizes = [args.get(name) for name in ("num_frames", "height", "width")]
    return _patched(sizes, 1, 1, 1) if all(sizes) else (args["hidden_states"].shape[1],)


# By class, each with the picture's tokens along its axes, given the model's config and a call's arguments.
RECORDS: dict[str, tuple[ModelSpec, Callable[[Any, Arguments], tuple[int, ...]]]] = {
    "FluxTransformer2DModel": (_FLUX, _by_ids),
    "Flux2Transformer2DModel": (_FLUX2, _by_ids),
    "QwenImageTransformer2DModel": (_QWEN, lambda config, args: _qwen_grid(args["img_shapes"])),
    "ZImageTransformer2DModel": (
        _Z_IMAGE,
        lambda config, args: _patched(first_tensor(args).shape[-3:], 1, 2, 2),
    ),
    "WanTransformer3DModel": (
        _WAN,
        lambda config, args: _patched(args["hidden_states"].shape[2:], *config.patch_size),
    ),
    "LTXVideoTransformer3DModel": (ModelSpec("LTX-Video", _VIDEO, [_LTX_STAGE]), _ltx),
    "HunyuanVideoTransformer3DModel": (
        ModelSpec("HunyuanVideo", _IMAGE_FIRST, _HUNYUAN, "img", _at_the_start),
        _video(2),
    ),
    "SD3Transformer2DModel": (_SD3, _flat),
    "MiniMaxH3Transformer3DModel": (
        ModelSpec("MiniMax H3", _JOINED, [_MINIMAX], picture=_at_the_end),
        _packed,
    ),
    "MiniMaxH3ImageTransformer2DModel": (
        ModelSpec("MiniMax H3 Image", _JOINED, [_MINIMAX], picture=_at_the_end),
        _packed,
    ),
    "Krea2Transformer2DModel": (
        ModelSpec("Krea 2", _JOINED, [_KREA], picture=_at_the_end),
        _packed,
    ),
    "Flux3Transformer2DModel": (ModelSpec("FLUX 3", _TEXT_FIRST, [_FLUX3_FIRST, _FLUX3]), _by_ids),
    "LTX2VideoTransformer3DModel": (ModelSpec("LTX-2", _VIDEO, [_LTX2], ("video", "audio")), _ltx),
    "QwenImage21Transformer2DModel": (
        ModelSpec("Qwen-Image 2.1", _JOINED, [_QWEN21], picture=_at_the_end),
        lambda config, args: tuple(args["img_shapes"][0][-1]),
    ),
    "WanAnimate2Transformer3DModel": (
        ModelSpec("Wan Animate 2", _VIDEO, [_ANIMATE2]),
        lambda config, args: (),
    ),
    "PixArtTransformer2DModel": (ModelSpec("PixArt", ("img",), [_BASIC_STAGE]), _flat),
    "CogVideoXTransformer3DModel": (ModelSpec("CogVideoX", _TEXT_FIRST, [_COGVIDEO]), _video(1)),
    "LatteTransformer3DModel": (
        ModelSpec(
            "Latte", ("time", "img"), [_BASIC_STAGE, _LATTE_TIME], ("img", "time"), alternating=True
        ),
        _flat,
    ),
}
CONTROLNETS = {
    "FluxControlNetModel": _FLUX,
    "QwenImageControlNetModel": _QWEN,
    "SD3ControlNetModel": _SD3,
}


def _qwen_grid(shapes: Any) -> tuple[int, ...]:
    return tuple(shapes) if isinstance(shapes[0], int) else _qwen_grid(shapes[0])


def first_tensor(value: Any) -> Any:
    """A call's latent, or None."""
    if isinstance(value, Mapping | list | tuple):
        found = map(first_tensor, value.values() if isinstance(value, Mapping) else value)
        return next((tensor for tensor in found if tensor is not None), None)
    return value if isinstance(value, Tensor) else None


def _own(model: nn.Module) -> str:
    """A subclass may do anything between its blocks, so it needs a record of its own."""
    return type(model).__name__ if type(model).__module__.startswith("diffusers.") else ""


def spec_of(model: nn.Module, given: ModelSpec | None = None) -> tuple[ModelSpec | None, str]:
    """The record, or why there is none."""
    spec = given or (
        RECORDS[_own(model)][0] if _own(model) in RECORDS else CONTROLNETS.get(_own(model))
    )
    try:
        if spec:
            spec.check(model)
            return spec, ""
    except SpecMismatch as error:
        return None, f"{type(model).__name__} does not fit its record ({error})"
    return None, f"Blockstride has no record of {type(model).__name__}"


def grid_of(model: Any, args: Arguments) -> tuple[int, ...] | None:
    return RECORDS[_own(model)][1](model.config, args) if _own(model) in RECORDS else None


_T5 = (
    Part(
        "layer.0.SelfAttention",
        ("q", "k", "v"),
        ("o",),
        ("n_heads",),
        tables=("relative_attention_bias",),
    ),
    Part("layer.1.DenseReluDense", ("wi", "wi_0", "wi_1"), ("wo",)),
)
_LLAMA = (
    Part("self_attn", ("q_proj", "k_proj", "v_proj"), ("o_proj",), ("config.num_key_value_heads",)),
    Part("mlp", ("gate_proj", "up_proj"), ("down_proj",)),
)
_DECODERS = "Llama", "Mistral", "Qwen2", "Qwen2_5_VL", "Qwen3", "Qwen3VLText", "Gemma2", "Gemma3"
TEXT_BLOCKS = {"T5Block": _T5, "UMT5Block": _T5} | {
    f"{name}DecoderLayer": _LLAMA for name in _DECODERS
}
