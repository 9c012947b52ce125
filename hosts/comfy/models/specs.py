"""A record for each family of ComfyUI's models. Nothing is imported, since a ComfyUI may lack any of them."""

import copy
import math
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from ....core.base.shards import TokenShard
from ....core.models.spec import ModelSpec, Part, Stage, Watch, along, by_frame, position, ranges

_TEXT_AND_IMAGE, _JOINT, _VIDEO = ("txt", "img"), ("joint",), ("video",)


def _mlps(*modules: str, opens: tuple[str, ...], closes: tuple[str, ...]) -> Part:
    """The MLPs of a block's streams."""
    into, out = (
        [f"{module}.{name}" for module in modules for name in names] for names in (opens, closes)
    )
    return Part("", into, out)


def _flux_inputs(block: Any) -> list[int]:
    return [block.hidden_size] * 3 + [block.mlp_hidden_dim] * (
        block.mlp_hidden_dim_first // block.mlp_hidden_dim
    )


_FLUX_DOUBLE = (
    Part("", ("img_attn.qkv", "txt_attn.qkv"), ("img_attn.proj", "txt_attn.proj"), ("num_heads",)),
    _mlps("img_mlp", "txt_mlp", opens=("0", "gate_proj", "up_proj"), closes=("2", "down_proj")),
)
_FLUX_FUSED = {
    "linear1": _flux_inputs,
    "linear2": lambda block: [block.hidden_size, block.mlp_hidden_dim],
}
_FLUX_SIZES = "hidden_size", "mlp_hidden_dim", "mlp_hidden_dim_first"
_FLUX_SINGLE = (
    Part("", ("linear1",), ("linear2",), ("num_heads",), _FLUX_SIZES, fused=_FLUX_FUSED),
)


def _flux(name: str) -> ModelSpec:
    double = {
        "pe": along(2),
        "modulation_dims_img": ranges("img"),
        "modulation_dims_txt": ranges("txt"),
    }
    single = {"pe": along(2), "modulation_dims": ranges("txt", "img")}
    shared = "vec", "attn_mask"
    stages = (
        Stage(
            "double_blocks",
            {"img": ("img",), "txt": ("txt",)},
            ("img", "txt"),
            double,
            shared,
            parts=_FLUX_DOUBLE,
        ),
        Stage("single_blocks", {"x": _TEXT_AND_IMAGE}, "x", single, shared, parts=_FLUX_SINGLE),
    )
    return ModelSpec(name, _TEXT_AND_IMAGE, stages)


def _wan_modulation(value: Tensor, rows: TokenShard) -> Tensor:
    """It is `[batch, frames, 6, width]` when frames have timesteps of their own."""
    return (
        value
        if value.ndim < 4 or value.shape[1] == 1
        else by_frame(value, -(-rows.total // value.shape[1]), rows)[0]
    )


_WAN_TOKENS, _WAN_ATTENTION = {"freqs": along(1), "e": _wan_modulation}, {"self_attn": "heads"}
_WAN_ATTENTIONS = "self_attn", "cross_attn"
_WAN_PARTS = [
    Part(
        name,
        ("q", "k", "v", "k_img", "v_img"),
        ("o",),
        ("num_heads",),
        norms=("norm_q", "norm_k", "norm_k_img"),
    )
    for name in _WAN_ATTENTIONS
] + [Part("ffn", ("0",), ("2",))]
_WAN = Stage(
    "blocks",
    {"x": _VIDEO},
    "x",
    _WAN_TOKENS,
    ("context", "context_img_len"),
    _WAN_ATTENTION,
    parts=_WAN_PARTS,
)
_VACE = Stage(
    "vace_blocks",
    {"c": _VIDEO},
    ("skip", "c"),
    _WAN_TOKENS | {"x": along(1)},
    (),
    _WAN_ATTENTION,
    "side",
    _WAN_PARTS,
)


def _after_the_references(model: Any, args: Mapping[str, Any], total: int, size: int) -> int:
    """SCAIL's grid has the references' frames and the video's. The pose follows."""
    return int(math.prod(args["transformer_options"].get("grid_sizes", [0])) - size)


def _pose_keys(value: Tensor, rows: TokenShard) -> Tensor:
    return rows.of_frames(value.shape[1] // rows.frame).take(value, 1)


def _frame_buffers(buffers: tuple[Tensor, ...], rows: TokenShard) -> tuple[Tensor, ...]:
    return tuple(
        one[:, : rows.of_frames(one.shape[1] // rows.frame).counts[rows.rank]] for one in buffers
    )


_ANIMATE_2 = Stage(
    "blocks",
    {"x": _VIDEO},
    "x",
    {"freqs": along(1), "k_pose": _pose_keys, "v_pose": _pose_keys, "buffers": _frame_buffers}
    | {"hw": lambda value, rows: rows.of_frames(1).counts[rows.rank]},
    ("e", "context", "context_img_len", "f_gen", "ref_strength"),
    {"self_attn": "frames"},
    parts=_WAN_PARTS[1:],  # the pose's keys and the buffers have all heads
    method="forward_gen",
    asides=("forward_pose", "kv_from_input"),
    frame="hw",
)


def _ltx_rope(parts: tuple[Any, ...], rows: TokenShard) -> tuple[Any, ...]:
    """Tensors and a flag. In older ComfyUIs a tensor may be `[batch, heads, tokens, dim]`."""
    return tuple(
        along(2 if p.ndim == 4 else 1)(p, rows) if isinstance(p, Tensor) else p for p in parts
    )


def _ltx_heads(parts: tuple[Any, ...], take: Callable[[Tensor, int], Tensor]) -> tuple[Any, ...]:
    return tuple(take(p, 1 if p.ndim == 4 else 2) if isinstance(p, Tensor) else p for p in parts)


def _ltx_parts(attentions: tuple[str, ...], *mlps: str) -> list[Part]:
    opens, ropes = (
        ("to_q", "to_k", "to_v", "to_gate_logits"),
        dict.fromkeys(("pe", "k_pe"), _ltx_heads),
    )
    one = Part("", opens, ("to_out.0",), ("heads",), norms=("q_norm", "k_norm"), per_head=ropes)
    return [replace(one, module=name) for name in attentions] + [
        Part(name, ("net.0.proj",), ("net.2",)) for name in mlps
    ]


def _ltx_timestep(value: Any, rows: TokenShard) -> Any:
    if isinstance(value, Tensor):
        return along(1)(value, rows)
    if value.num_frames * value.patches_per_frame > 1:  # a CompressedTimestep
        value = copy.copy(value)
        value.data, value.patches_per_frame = by_frame(value.data, value.patches_per_frame, rows)
        value.num_frames = value.data.shape[1]
    return value


def _ltx_guides(mask: Any, rows: TokenShard) -> Any:
    """A guide mask makes LTX attend in slices of the queries. That must happen where the sequence is whole."""
    if isinstance(mask, Tensor):
        return mask
    return partial(sys.modules[type(mask).__module__]._attention_with_guide_mask, guide_mask=mask)


_LTX = Stage(
    "transformer_blocks",
    {"x": _VIDEO},
    "x",
    {"pe": _ltx_rope, "timestep": _ltx_timestep, "self_attention_mask": _ltx_guides},
    ("context", "attention_mask", "prompt_timestep"),
    {"attn1": "heads"},
    parts=_ltx_parts(("attn1", "attn2"), "ff"),
)
_LTX_TIMESTEPS = "timestep", "cross_scale_shift_timestep", "cross_gate_timestep"
_LTX_2 = Stage(
    "transformer_blocks",
    {"x.0": _VIDEO, "x.1": ("audio",)},  # audio is short, so every rank has all of it
    ("x.0", "x.1"),
    {"v_pe": _ltx_rope, "v_cross_pe": _ltx_rope, "self_attention_mask": _ltx_guides}
    | {f"v_{name}": _ltx_timestep for name in _LTX_TIMESTEPS},
    ["attention_mask", "v_context", "v_prompt_timestep"]
    + [f"a_{name}" for name in (*_LTX_TIMESTEPS, "context", "prompt_timestep", "pe", "cross_pe")],
    {"attn1": "heads", "video_to_audio_attn": "keys"},
    parts=_ltx_parts(
        (
            "attn1",
            "attn2",
            "audio_attn1",
            "audio_attn2",
            "audio_to_video_attn",
            "video_to_audio_attn",
        ),
        "ff",
        "audio_ff",
    ),
)


def _lumina_inputs(attention: Any) -> list[int]:
    return [
        attention.head_dim * heads
        for heads in (attention.n_local_heads, *[attention.n_local_kv_heads] * 2)
    ]


_LUMINA_PARTS = (
    Part(
        "attention",
        ("qkv",),
        ("out",),
        ("n_local_heads", "n_local_kv_heads"),
        fused={"qkv": _lumina_inputs},
    ),
    Part("feed_forward", ("w1", "w3"), ("w2",)),
)


def _lumina(blocks: str, kind: str, role: str) -> Stage:
    per_token = {"freqs_cis": along(1), "timestep_zero_index": ranges(kind)}
    return Stage(
        blocks,
        {"x": (kind,)},
        "x",
        per_token,
        ("x_mask", "adaln_input"),
        role=role,
        parts=_LUMINA_PARTS,
    )


def _segments(argument: str, first: int, last: int | None = None) -> Watch:
    """Watches some of the ranges that an argument lists."""
    return lambda tokens, args: [
        tokens["joint"][..., a:b, :] for a, b, *_ in args[argument][first:last]
    ]


def _at_the_end(model: Any, args: Mapping[str, Any], total: int, size: int) -> int:
    """Z-Image pads it."""
    return int(total - size - -size % (getattr(model, "pad_tokens_multiple", None) or 1))


def _after_the_text(model: Any, args: Mapping[str, Any], total: int, size: int) -> int:
    return int(args["transformer_options"].get("img_slice", [total - size])[0])


_MINIMAX = Stage(
    "blocks",
    {"x": _JOINT},
    "x",
    {"rope_freqs": along(1), "mod_segments": ranges("joint")},
    ("t_emb", "attention"),
    parts=(Part("attn", ("qkv_proj",), ("out_proj",), ("heads",)), Part("mlp", ("fc1",), ("fc2",))),
)
_KREA = Stage(
    "blocks",
    {"x": _JOINT},
    "x",
    {"freqs": along(2), "timestep_zero_index": position("joint")},
    ("vec", "mask"),
    parts=(
        Part("attn", ("wq", "wk", "wv", "gate"), ("wo",), ("heads", "kvheads")),
        Part("mlp", ("gate", "up"), ("down",)),
    ),
)
_QWEN_INPUTS = "to_q", "to_k", "to_v", "add_q_proj", "add_k_proj", "add_v_proj"
_QWEN = Stage(
    "transformer_blocks",
    {"hidden_states": ("img",), "encoder_hidden_states": ("txt",)},
    ("encoder_hidden_states", "hidden_states"),
    {
        "image_rotary_emb": along(2),
        "encoder_hidden_states_mask": along(1, "txt"),
        "timestep_zero_index": position("img"),
    },
    ("temb",),
    parts=(
        Part("attn", _QWEN_INPUTS, ("to_out.0", "to_add_out"), ("heads",)),
        _mlps("img_mlp", "txt_mlp", opens=("net.0.proj",), closes=("net.2",)),
    ),
)
_QWEN_21 = Stage(
    "transformer_blocks",
    {"x": _JOINT},
    "x",
    {"pe": along(1), "prefix_len": position("joint")},
    ("mod", "attn_fn"),
    {"": "prefix"},
    parts=[
        Part("img_mlp", ("gate_up", "proj", "gate_layer"), ("out",))
    ],  # the stored prefix has all heads
    is_aside=lambda args: args["prefix_len"] == args["x"].shape[1],
)


def _after_the_prefix(tokens: Mapping[str, Tensor], args: Mapping[str, Any]) -> list[Tensor]:
    return [tokens["joint"][:, args["prefix_len"] :]]


def _flux3(blocks: str, kind: str, role: str) -> Stage:
    def spans(value: Any, rows: TokenShard) -> Any:
        """The first modulates all rows. A kernel is not given another that is empty here."""
        return [
            one for at, one in enumerate(ranges(kind)(value, rows)) if not at or one[0] < one[1]
        ]

    attention = Part("", ("qkv", "q_proj", "k_proj", "v_proj"), ("attn_out",), ("num_heads",))
    parts = attention, Part("", ("mlp_in",), ("mlp_out",))
    return Stage(
        blocks, {"x": (kind,)}, "x", {"pe": along(1), "spans": spans}, role=role, parts=parts
    )


_FLUX_3 = (
    _flux3("content_mode_blocks.image", "img", "prelude"),
    _flux3("single_blocks", "joint", "main"),
)
_ANIMA = Stage(
    "blocks",
    {"x_B_T_H_W_D": ("img",)},
    "x_B_T_H_W_D",
    {"rope_emb_L_1_1_D": along(1)}
    | {
        "extra_per_block_pos_emb": lambda value, rows: rows.take(value.flatten(1, 3), 1)[
            :, None, None
        ]
    },
    ("emb_B_T_D", "crossattn_emb", "adaln_lora_B_T_3D"),
    {"self_attn": "heads"},
    parts=[
        Part(name, ("q_proj", "k_proj", "v_proj"), ("output_proj",), ("n_heads",))
        for name in _WAN_ATTENTIONS
    ]
    + [Part("mlp", ("layer1",), ("layer2",))],
    grid=True,
)
_SD3_PARTS = [
    Part(
        name,
        ("qkv",),
        ("proj",),
        ("num_heads",),
        fused={"qkv": lambda attention: [attention.qkv.in_features] * 3},
    )
    for name in ("context_block.attn", "x_block.attn", "x_block.attn2")
] + [_mlps("context_block.mlp", "x_block.mlp", opens=("fc1",), closes=("fc2",))]
_SD3 = Stage("joint_blocks", {"0": ("txt",), "1": ("img",)}, ("0", "1"), parts=_SD3_PARTS)
_PIXART_MLP = Part(
    "mlp", ("fc1",), ("fc2",)
)  # its attentions take their width from their input, so they stay whole
_PIXART = Stage(
    "blocks",
    {"x": ("img",)},
    "x",
    {},
    ("y", "t", "mask", "HW"),
    {"attn": "heads"},
    parts=[_PIXART_MLP],
)

# By class, under comfy.ldm. A subclass may do anything between its blocks, so it needs a record of its own.
RECORDS = {
    "minimax.model.MiniMaxH3Model": ModelSpec(
        "MiniMax H3", _JOINT, [_MINIMAX], _segments("mod_segments", -2), _at_the_end
    ),
    "minimax.model.MiniMaxH3ImageModel": ModelSpec(
        "MiniMax H3 Image", _JOINT, [_MINIMAX], _segments("mod_segments", -1), _at_the_end
    ),
    "lightricks.av_model.LTXAVModel": ModelSpec("LTX-2", _VIDEO, [_LTX_2], ("video", "audio")),
    "lightricks.model.LTXVModel": ModelSpec("LTX-Video", _VIDEO, [_LTX]),
    "lumina.model.NextDiT": ModelSpec(
        "Z-Image, Lumina 2",
        ("img", "joint"),
        [_lumina("noise_refiner", "img", "prelude"), _lumina("layers", "joint", "main")],
        picture=_at_the_end,
    ),
    "wan.model.WanModel": ModelSpec("Wan 2.1, 2.2", _VIDEO, [_WAN]),
    "wan.model.VaceWanModel": ModelSpec("Wan VACE", _VIDEO, [_WAN, _VACE]),
    "wan.model.CameraWanModel": ModelSpec("Wan Fun Camera", _VIDEO, [_WAN]),
    "wan.model.WanModel_S2V": ModelSpec("Wan S2V", _VIDEO, [_WAN]),
    "wan.model_animate.AnimateWanModel": ModelSpec("Wan Animate", _VIDEO, [_WAN]),
    "wan.model_animate2.WanAnimate2Model": ModelSpec("Wan Animate 2", _VIDEO, [_ANIMATE_2]),
    "wan.model.SCAILWanModel": ModelSpec(
        "SCAIL 1, 2", _VIDEO, [_WAN], picture=_after_the_references
    ),
    "wan.model.SCAIL2WanModel": ModelSpec(
        "SCAIL 1, 2", _VIDEO, [_WAN], picture=_after_the_references
    ),
    "krea2.model.SingleStreamDiT": ModelSpec("Krea 2", _JOINT, [_KREA], picture=_after_the_text),
    "qwen_image.model.QwenImageTransformer2DModel": ModelSpec(
        "Qwen-Image, Edit", _TEXT_AND_IMAGE, [_QWEN]
    ),
    "qwen_image21.model.QwenImage21Transformer2DModel": ModelSpec(
        "Qwen-Image 2.1", _JOINT, [_QWEN_21], _after_the_prefix, _at_the_end
    ),
    "mage_flow.model.MageFlowTransformer2DModel": ModelSpec("Mage-Flow", _TEXT_AND_IMAGE, [_QWEN]),
    "anima.model.Anima": ModelSpec("Anima", ("img",), [_ANIMA]),
    "flux3.model.Flux3": ModelSpec(
        "FLUX 3", ("img", "joint"), _FLUX_3, _segments("spans", 0, 1), lambda *_: 0
    ),
    "flux.model.Flux": _flux("Flux.1, Kontext, Flux.2"),
    "chroma.model.Chroma": _flux("Chroma"),
    "hunyuan_video.model.HunyuanVideo": replace(_flux("HunyuanVideo 1, 1.5"), picture=_at_the_end),
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": ModelSpec(
        "SD3.5", _TEXT_AND_IMAGE, [_SD3]
    ),
    "pixart.pixartms.PixArtMS": ModelSpec("PixArt", ("img",), [_PIXART]),
}

_SD35_CONTROL = Stage("transformer_blocks", {"x": ("img",)}, "x", shared=("c",))
CONTROLNETS = {
    "flux.controlnet.ControlNetFlux": _flux("Flux.1"),
    "qwen_image.controlnet.QwenImageControlNetModel": ModelSpec(
        "Qwen-Image", _TEXT_AND_IMAGE, [_QWEN]
    ),
    "qwen_image.controlnet.QwenImageFunControlNetModel": ModelSpec(
        "Qwen-Image Fun", _TEXT_AND_IMAGE, [replace(_QWEN, blocks="control_blocks")]
    ),
    "comfy.cldm.mmdit.ControlNet": ModelSpec("SD3", _TEXT_AND_IMAGE, [_SD3]),
    "comfy.cldm.dit_embedder.ControlNetEmbedder": ModelSpec("SD3.5", ("img",), [_SD35_CONTROL]),
}

_T5_PARTS = (
    Part(
        "layer.0.SelfAttention",
        ("q", "k", "v"),
        ("o",),
        ("num_heads",),
        tables=("relative_attention_bias",),
    ),
    Part("layer.1.DenseReluDense", ("wi", "wi_0", "wi_1"), ("wo",)),
)
_ONE_QUERY = {
    "q_proj": lambda attention: [attention.q_proj.out_features]
}  # Qwen 3.5 has a gate beside each head
_LLAMA_PARTS = (
    Part(
        "self_attn",
        ("q_proj", "k_proj", "v_proj"),
        ("o_proj",),
        ("num_heads", "num_kv_heads"),
        fused=_ONE_QUERY,
    ),
    Part("mlp", ("gate_proj", "up_proj"), ("down_proj",)),
)
# By the class of a text encoder's blocks.
TEXT_BLOCKS = {
    "comfy.text_encoders.t5.T5Block": _T5_PARTS,
    "comfy.text_encoders.llama.TransformerBlock": _LLAMA_PARTS,  # also Qwen and Mistral
    "comfy.text_encoders.llama.TransformerBlockGemma2": _LLAMA_PARTS,
    "comfy.text_encoders.gemma4.TransformerBlockGemma4": _LLAMA_PARTS,
    "comfy.text_encoders.qwen35.Qwen35TransformerBlock": _LLAMA_PARTS,
}
