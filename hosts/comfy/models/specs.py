"""Lists the spec of each family of ComfyUI's models. `core/models/spec.py` explains the fields.

Classes are named, never imported, since a ComfyUI may lack any of them.
"""

from dataclasses import replace

from ....core.models.per_token import along, position, ranges
from ....core.models.spec import ModelSpec, Part, Stage
from . import spec_functions as functions

_TEXT_AND_IMAGE = ("txt", "img")
_JOINT = ("joint",)
_VIDEO = ("video",)
_SELF_AND_CROSS = ("self_attn", "cross_attn")


def _mlps(*modules: str, opens: tuple[str, ...], closes: tuple[str, ...]) -> Part:
    """Return one part for the MLPs of all of a block's streams, which have the same layers."""
    opening_layers = [f"{module}.{name}" for module in modules for name in opens]
    closing_layers = [f"{module}.{name}" for module in modules for name in closes]
    return Part("", opening_layers, closing_layers)


_FLUX_DOUBLE = (
    Part("", ("img_attn.qkv", "txt_attn.qkv"), ("img_attn.proj", "txt_attn.proj"), ("num_heads",)),
    _mlps("img_mlp", "txt_mlp", opens=("0", "gate_proj", "up_proj"), closes=("2", "down_proj")),
)
_FLUX_FUSED = {
    "linear1": functions.flux_linear1_widths,
    "linear2": functions.flux_linear2_widths,
}
_FLUX_SIZES = "hidden_size", "mlp_hidden_dim", "mlp_hidden_dim_first"
_FLUX_SINGLE = (
    Part("", ("linear1",), ("linear2",), ("num_heads",), _FLUX_SIZES, fused=_FLUX_FUSED),
)


_FLUX_STAGES = (
    Stage(
        "double_blocks",
        {"img": ("img",), "txt": ("txt",)},
        ("img", "txt"),
        {
            "pe": along(2),
            "modulation_dims_img": ranges("img"),
            "modulation_dims_txt": ranges("txt"),
        },
        ("vec", "attn_mask"),
        parts=_FLUX_DOUBLE,
    ),
    Stage(
        "single_blocks",
        {"x": _TEXT_AND_IMAGE},
        "x",
        {"pe": along(2), "modulation_dims": ranges("txt", "img")},
        ("vec", "attn_mask"),
        parts=_FLUX_SINGLE,
    ),
)


def _flux(name: str) -> ModelSpec:
    """Return the spec of a model with Flux's double-stream and single-stream blocks."""
    return ModelSpec(name, _TEXT_AND_IMAGE, _FLUX_STAGES)


_WAN_TOKENS = {"freqs": along(1), "e": functions.shard_wan_modulation}
_WAN_ATTENTION = {"self_attn": "heads"}
_WAN_PARTS = [
    Part(
        name,
        ("q", "k", "v", "k_img", "v_img"),
        ("o",),
        ("num_heads",),
        norms=("norm_q", "norm_k", "norm_k_img"),
    )
    for name in _SELF_AND_CROSS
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


_ANIMATE_2 = Stage(
    "blocks",
    {"x": _VIDEO},
    "x",
    {
        "freqs": along(1),
        "k_pose": functions.shard_pose_keys,
        "v_pose": functions.shard_pose_keys,
        "buffers": functions.shard_frame_buffers,
        "hw": functions.shard_frame_size,
    },
    ("e", "context", "context_img_len", "f_gen", "ref_strength"),
    {"self_attn": "frames"},
    parts=_WAN_PARTS[1:],  # the pose's keys and the buffers have all heads
    method="forward_gen",
    asides=("forward_pose", "kv_from_input"),
    frame="hw",
    scratch=("buffers",),
)


_LTX_ATTENTION = Part(
    "",
    ("to_q", "to_k", "to_v", "to_gate_logits"),
    ("to_out.0",),
    ("heads",),
    norms=("q_norm", "k_norm"),
    per_head={"pe": functions.take_ltx_rope_heads, "k_pe": functions.take_ltx_rope_heads},
)


def _ltx_parts(attentions: tuple[str, ...], *mlps: str) -> list[Part]:
    """Return the parts for the attentions and MLPs of these names in an LTX block."""
    attention_parts = [replace(_LTX_ATTENTION, module=name) for name in attentions]
    mlp_parts = [Part(name, ("net.0.proj",), ("net.2",)) for name in mlps]
    return attention_parts + mlp_parts


_LTX = Stage(
    "transformer_blocks",
    {"x": _VIDEO},
    "x",
    {
        "pe": functions.shard_ltx_rope,
        "timestep": functions.shard_ltx_timestep,
        "self_attention_mask": functions.defer_ltx_guide_mask,
    },
    ("context", "attention_mask", "prompt_timestep"),
    {"attn1": "heads"},
    parts=_ltx_parts(("attn1", "attn2"), "ff"),
)
_LTX_TIMESTEPS = "timestep", "cross_scale_shift_timestep", "cross_gate_timestep"
_LTX_2 = Stage(
    "transformer_blocks",
    {"x.0": _VIDEO, "x.1": ("audio",)},  # audio is short, so every rank has all of it
    ("x.0", "x.1"),
    {
        "v_pe": functions.shard_ltx_rope,
        "v_cross_pe": functions.shard_ltx_rope,
        "self_attention_mask": functions.defer_ltx_guide_mask,
    }
    | {f"v_{name}": functions.shard_ltx_timestep for name in _LTX_TIMESTEPS},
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


_LUMINA_PARTS = (
    Part(
        "attention",
        ("qkv",),
        ("out",),
        ("n_local_heads", "n_local_kv_heads"),
        fused={"qkv": functions.lumina_qkv_widths},
    ),
    Part("feed_forward", ("w1", "w3"), ("w2",)),
)


def _lumina(blocks: str, kind: str, role: str) -> Stage:
    """Return the stage for one of Lumina's lists of blocks, which carry this kind of token."""
    per_token = {"freqs_cis": along(1), "timestep_zero_index": ranges(kind)}
    shared = ("x_mask", "adaln_input")
    return Stage(blocks, {"x": (kind,)}, "x", per_token, shared, role=role, parts=_LUMINA_PARTS)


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
    # The attention stays whole, since the stored prefix has all heads.
    parts=[Part("img_mlp", ("gate_up", "proj", "gate_layer"), ("out",))],
    is_aside=functions.is_prefix_call,
)


def _flux3(blocks: str, kind: str, role: str) -> Stage:
    """Return the stage for one of FLUX 3's lists of blocks, which carry this kind of token."""
    per_token = {"pe": along(1), "spans": functions.flux3_span_sharder(kind)}
    attention = Part("", ("qkv", "q_proj", "k_proj", "v_proj"), ("attn_out",), ("num_heads",))
    mlp = Part("", ("mlp_in",), ("mlp_out",))
    return Stage(blocks, {"x": (kind,)}, "x", per_token, role=role, parts=(attention, mlp))


_FLUX_3 = (
    _flux3("content_mode_blocks.image", "img", "prelude"),
    _flux3("single_blocks", "joint", "main"),
)

_ANIMA = Stage(
    "blocks",
    {"x_B_T_H_W_D": ("img",)},
    "x_B_T_H_W_D",
    {"rope_emb_L_1_1_D": along(1), "extra_per_block_pos_emb": functions.shard_anima_positions},
    ("emb_B_T_D", "crossattn_emb", "adaln_lora_B_T_3D"),
    {"self_attn": "heads"},
    parts=[
        Part(name, ("q_proj", "k_proj", "v_proj"), ("output_proj",), ("n_heads",))
        for name in _SELF_AND_CROSS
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
        fused={"qkv": functions.sd3_qkv_widths},
    )
    for name in ("context_block.attn", "x_block.attn", "x_block.attn2")
] + [_mlps("context_block.mlp", "x_block.mlp", opens=("fc1",), closes=("fc2",))]
_SD3 = Stage("joint_blocks", {"0": ("txt",), "1": ("img",)}, ("0", "1"), parts=_SD3_PARTS)

_PIXART = Stage(
    "blocks",
    {"x": ("img",)},
    "x",
    {},
    ("y", "t", "mask", "HW"),
    {"attn": "heads"},
    # The attentions stay whole, since they take their width from their input.
    parts=[Part("mlp", ("fc1",), ("fc2",))],
)

# The diffusion models, by their class under `comfy.ldm`. A subclass may do anything between its
# blocks, so it needs a spec of its own.
MODEL_SPECS = {
    "minimax.model.MiniMaxH3Model": ModelSpec(
        "MiniMax H3",
        _JOINT,
        [_MINIMAX],
        functions.segment_watcher("mod_segments", -2),
        functions.picture_at_end,
    ),
    "minimax.model.MiniMaxH3ImageModel": ModelSpec(
        "MiniMax H3 Image",
        _JOINT,
        [_MINIMAX],
        functions.segment_watcher("mod_segments", -1),
        functions.picture_at_end,
    ),
    "lightricks.av_model.LTXAVModel": ModelSpec("LTX-2", _VIDEO, [_LTX_2], ("video", "audio")),
    "lightricks.model.LTXVModel": ModelSpec("LTX-Video", _VIDEO, [_LTX]),
    "lumina.model.NextDiT": ModelSpec(
        "Z-Image, Lumina 2",
        ("img", "joint"),
        [_lumina("noise_refiner", "img", "prelude"), _lumina("layers", "joint", "main")],
        picture=functions.picture_at_end,
    ),
    "wan.model.WanModel": ModelSpec("Wan 2.1, 2.2", _VIDEO, [_WAN]),
    "wan.model.VaceWanModel": ModelSpec("Wan VACE", _VIDEO, [_WAN, _VACE]),
    "wan.model.CameraWanModel": ModelSpec("Wan Fun Camera", _VIDEO, [_WAN]),
    "wan.model.WanModel_S2V": ModelSpec("Wan S2V", _VIDEO, [_WAN]),
    "wan.model_animate.AnimateWanModel": ModelSpec("Wan Animate", _VIDEO, [_WAN]),
    "wan.model_animate2.WanAnimate2Model": ModelSpec("Wan Animate 2", _VIDEO, [_ANIMATE_2]),
    "wan.model.SCAILWanModel": ModelSpec(
        "SCAIL 1, 2", _VIDEO, [_WAN], picture=functions.picture_after_references
    ),
    "wan.model.SCAIL2WanModel": ModelSpec(
        "SCAIL 1, 2", _VIDEO, [_WAN], picture=functions.picture_after_references
    ),
    "krea2.model.SingleStreamDiT": ModelSpec(
        "Krea 2", _JOINT, [_KREA], picture=functions.picture_after_text
    ),
    "qwen_image.model.QwenImageTransformer2DModel": ModelSpec(
        "Qwen-Image, Edit", _TEXT_AND_IMAGE, [_QWEN]
    ),
    "qwen_image21.model.QwenImage21Transformer2DModel": ModelSpec(
        "Qwen-Image 2.1", _JOINT, [_QWEN_21], functions.watch_after_prefix, functions.picture_at_end
    ),
    "mage_flow.model.MageFlowTransformer2DModel": ModelSpec("Mage-Flow", _TEXT_AND_IMAGE, [_QWEN]),
    "anima.model.Anima": ModelSpec("Anima", ("img",), [_ANIMA]),
    "flux3.model.Flux3": ModelSpec(
        "FLUX 3",
        ("img", "joint"),
        _FLUX_3,
        functions.segment_watcher("spans", 0, 1),
        functions.picture_at_start,
    ),
    "flux.model.Flux": _flux("Flux.1, Kontext, Flux.2"),
    "chroma.model.Chroma": _flux("Chroma"),
    "hunyuan_video.model.HunyuanVideo": replace(
        _flux("HunyuanVideo 1, 1.5"), picture=functions.picture_at_end
    ),
    "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper": ModelSpec(
        "SD3.5", _TEXT_AND_IMAGE, [_SD3]
    ),
    "pixart.pixartms.PixArtMS": ModelSpec("PixArt", ("img",), [_PIXART]),
}

_SD35_CONTROL = Stage("transformer_blocks", {"x": ("img",)}, "x", shared=("c",))
# The ControlNets, by their class.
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
_LLAMA_PARTS = (
    Part(
        "self_attn",
        ("q_proj", "k_proj", "v_proj"),
        ("o_proj",),
        ("num_heads", "num_kv_heads"),
        fused={"q_proj": functions.llama_query_widths},
    ),
    Part("mlp", ("gate_proj", "up_proj"), ("down_proj",)),
)
# The parts of a text encoder's blocks, by the class of the block.
TEXT_BLOCKS = {
    "comfy.text_encoders.t5.T5Block": _T5_PARTS,
    "comfy.text_encoders.llama.TransformerBlock": _LLAMA_PARTS,  # also Qwen and Mistral
    "comfy.text_encoders.llama.TransformerBlockGemma2": _LLAMA_PARTS,
    "comfy.text_encoders.gemma4.TransformerBlockGemma4": _LLAMA_PARTS,
    "comfy.text_encoders.qwen35.Qwen35TransformerBlock": _LLAMA_PARTS,
}
