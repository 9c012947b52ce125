"""A miniature pipeline of each of diffusers' families, with seeded random weights and the arguments to call it with."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import load_file
from torch import nn

from ..demo import vocabulary

TEXT, WIDTH = 7, 16
_HEADS: dict[str, Any] = {"num_attention_heads": 3, "attention_head_dim": 16}


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def randomised(model: Any) -> Any:
    """No gate is zero, so every block changes its input."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        new = torch.randn(weight.shape, generator=generator)
        small = name.endswith(("bias", "table"))
        flat = weight.ndim < 2 or name.endswith("gamma")
        weight.data = (
            0.2 * new if small else 1 + 0.1 * new if flat else new * weight[0].numel() ** -0.5
        )
    return model.eval()


def _texts(batch: int, masks: str = "", pooled: bool = False) -> dict[str, Any]:
    """The last two tokens of the last sample are padding."""
    found: dict[str, Any] = {}
    for side, sign in (("", 1), ("negative_", -1)):
        found[f"{side}prompt_embeds"] = sign * noise(batch, TEXT, WIDTH)
        if masks:
            found[f"{side}{masks}"] = torch.ones(batch, TEXT, dtype=torch.long)
            found[f"{side}{masks}"][-1, -2:] = 0
        if pooled:
            found[f"{side}pooled_prompt_embeds"] = sign * noise(batch, WIDTH)
    return found


@dataclass(frozen=True)
class Miniature:
    pipeline: str
    model: str
    config: dict[str, Any]
    texts: Callable[[int], dict[str, Any]]
    call: dict[str, Any] = field(default_factory=dict)
    scheduler: str = "FlowMatchEulerDiscreteScheduler"

    def build(self, pipeline: str = "", **parts: Any) -> Any:
        kind = getattr(diffusers, pipeline or self.pipeline)
        torch.manual_seed(0)
        transformer: nn.Module = randomised(getattr(diffusers, self.model)(**self.config))
        needed = (
            name
            for name, one in inspect.signature(kind).parameters.items()
            if one.default is one.empty
        )
        given = {
            "transformer": transformer,
            "scheduler": getattr(diffusers, self.scheduler)(),
            **parts,
        }
        pipe = kind(**dict.fromkeys(needed) | given)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def arguments(self, batch: int = 1) -> dict[str, Any]:
        usual: dict[str, Any] = {
            "num_inference_steps": 4,
            "height": 96,
            "width": 112,
            "output_type": "latent",
            "return_dict": False,
        }
        usual |= {"generator": torch.Generator().manual_seed(1)}
        return usual | self.texts(batch) | self.call

    def run(self, pipe: Any, batch: int = 1, **more: Any) -> torch.Tensor:
        return torch.as_tensor(pipe(**self.arguments(batch) | more)[0])


_TWO_KINDS = _HEADS | {"num_layers": 2, "num_single_layers": 2}
_FLUX = _TWO_KINDS | {"in_channels": 16, "joint_attention_dim": WIDTH}
_MASK = "prompt_attention_mask"
_BASIC = _HEADS | {
    "in_channels": 4,
    "out_channels": 8,
    "cross_attention_dim": 48,
    "caption_channels": WIDTH,
}
_BASIC |= {
    "sample_size": 12,
    "patch_size": 2,
    "norm_type": "ada_norm_single",
    "attention_bias": True,
}
_OLD = {"negative_prompt": None, "guidance_scale": 2.0, "clean_caption": False}
_WAN = _HEADS | {"text_dim": WIDTH, "ffn_dim": 96, "num_layers": 4}

MINIATURES = {
    "flux1": Miniature(
        "FluxPipeline", "FluxTransformer2DModel", _FLUX | {"pooled_projection_dim": WIDTH, "axes_dims_rope": (4, 6, 6)},
        lambda batch: _texts(batch, pooled=True), {"true_cfg_scale": 2.0},
    ),
    "flux2": Miniature(
        "Flux2Pipeline", "Flux2Transformer2DModel", _FLUX | {"axes_dims_rope": (4, 4, 4, 4)},
        lambda batch: {"prompt_embeds": noise(batch, TEXT, WIDTH)},
    ),
    "qwen": Miniature(
        "QwenImagePipeline", "QwenImageTransformer2DModel",
        _HEADS | {"in_channels": 16, "out_channels": 4, "num_layers": 3, "joint_attention_dim": WIDTH}
        | {"axes_dims_rope": (4, 6, 6)},
        lambda batch: _texts(batch, "prompt_embeds_mask"), {"true_cfg_scale": 2.0},
    ),
    "z_image": Miniature(
        "ZImagePipeline", "ZImageTransformer2DModel",
        {"dim": 48, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3, "cap_feat_dim": WIDTH}
        | {"axes_dims": [4, 6, 6], "axes_lens": [128, 32, 32]},
        lambda batch: {name: list(value) for name, value in _texts(batch).items()}, {"guidance_scale": 2.0},
    ),
    "wan": Miniature("WanPipeline", "WanTransformer3DModel", _WAN, _texts, {"num_frames": 9, "guidance_scale": 2.0}),
    "ltx": Miniature(
        "LTXPipeline", "LTXVideoTransformer3DModel",
        _HEADS | {"in_channels": 8, "out_channels": 8, "cross_attention_dim": 48, "num_layers": 3}
        | {"caption_channels": WIDTH},
        lambda batch: _texts(batch, _MASK), {"num_frames": 17, "height": 160, "width": 192, "guidance_scale": 2.0},
    ),
    "hunyuan": Miniature(
        "HunyuanVideoPipeline", "HunyuanVideoTransformer3DModel",
        _TWO_KINDS | {"num_refiner_layers": 1, "text_embed_dim": WIDTH, "pooled_projection_dim": WIDTH}
        | {"rope_axes_dim": (4, 6, 6)},
        lambda batch: _texts(batch, _MASK, pooled=True), {"num_frames": 5, "true_cfg_scale": 2.0},
    ),
    "sd3": Miniature(
        "StableDiffusion3Pipeline", "SD3Transformer2DModel",
        _HEADS | {"num_layers": 3, "joint_attention_dim": WIDTH, "caption_projection_dim": 48, "qk_norm": "rms_norm"}
        | {"pooled_projection_dim": WIDTH, "pos_embed_max_size": 16, "dual_attention_layers": (0, 1)},
        lambda batch: _texts(batch, pooled=True), {"guidance_scale": 2.0},
    ),
    "pixart": Miniature(
        "PixArtSigmaPipeline", "PixArtTransformer2DModel", _BASIC | {"num_layers": 3},
        lambda batch: _texts(batch, _MASK), _OLD | {"use_resolution_binning": False}, "DPMSolverMultistepScheduler",
    ),
    "cogvideox": Miniature(
        "CogVideoXPipeline", "CogVideoXTransformer3DModel",
        _HEADS | {"num_layers": 3, "text_embed_dim": WIDTH, "time_embed_dim": 16, "max_text_seq_length": TEXT}
        | {"use_rotary_positional_embeddings": True},
        _texts, {"num_frames": 5, "guidance_scale": 2.0}, "CogVideoXDDIMScheduler",
    ),
    "latte": Miniature(
        "LattePipeline", "LatteTransformer3DModel", _BASIC | {"num_layers": 2, "video_length": 3}, _texts,
        _OLD | {"video_length": 3, "height": 96, "width": 96, "mask_feature": False}, "DDIMScheduler",
    ),
}  # fmt: skip

_NARROW = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 4}
_PICTURES = _NARROW | {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
}
VAES: dict[str, dict[str, Any]] = {
    "AutoencoderKL": _PICTURES | {"latent_channels": 4, "shift_factor": 0.1},
    "AutoencoderKLFlux2": _PICTURES | {"latent_channels": 4},
    "AutoencoderKLWan": {"base_dim": 4, "num_res_blocks": 1},
    "AutoencoderKLQwenImage": {"base_dim": 4, "num_res_blocks": 1},
    "AutoencoderKLLTXVideo": {
        "latent_channels": 8,
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
    }
    | {
        "decoder_block_out_channels": (8,) * 4,
        "decoder_layers_per_block": (1,) * 5,
        "patch_size": 1,
    },
    "AutoencoderKLHunyuanVideo": _NARROW,
    "AutoencoderKLCogVideoX": _NARROW | {"sample_height": 64, "sample_width": 64},
}


def vae(name: str) -> Any:
    return randomised(getattr(diffusers, name)(**VAES[name]))


_RENAMED = {
    "self_attn.": "attn1.", "cross_attn.": "attn2.", ".q.": ".to_q.", ".k.": ".to_k.", ".v.": ".to_v.",
    ".o.": ".to_out.0.", "norm3.": "norm2.", "ffn.0.": "ffn.net.0.proj.", "ffn.2.": "ffn.net.2.",
    "head.head.": "proj_out.", "head.modulation": "scale_shift_table", "modulation": "scale_shift_table",
    "time_projection.1.": "condition_embedder.time_proj.",
    "time_embedding.0.": "condition_embedder.time_embedder.linear_1.",
    "time_embedding.2.": "condition_embedder.time_embedder.linear_2.",
    "text_embedding.0.": "condition_embedder.text_embedder.linear_1.",
    "text_embedding.2.": "condition_embedder.text_embedder.linear_2.",
}  # fmt: skip


def demo() -> Any:
    """The embedded model as a WanPipeline, which gives latents for `vocabulary.embed`'s embeddings."""
    weights = load_file(
        next(Path(__file__).parents[1].glob("demo/models/diffusion_models/*.safetensors"))
    )
    config = {"num_attention_heads": 4, "attention_head_dim": 32, "ffn_dim": 384, "num_layers": 12}
    pipe = Miniature(
        "WanPipeline", "WanTransformer3DModel", config | {"text_dim": vocabulary.WIDTH}, _texts
    ).build(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=8.0))
    renamed = {
        reduce(lambda name, pair: name.replace(*pair), _RENAMED.items(), name): one
        for name, one in weights.items()
    }
    pipe.transformer.load_state_dict(renamed)
    return pipe
