"""A miniature pipeline of each of diffusers' families, and the arguments to call it with.

The weights are seeded noise. To add a family, add an entry to `MINIATURES`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import load_file
from torch import nn

from ..demo import vocabulary

TEXT = 7
"""The number of tokens in a prompt."""
WIDTH = 16
"""The width of the text embeddings."""
_HEADS: dict[str, Any] = {"num_attention_heads": 3, "attention_head_dim": 16}


def noise(*shape: int) -> torch.Tensor:
    """Return noise that is always the same for one shape."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def randomised(model: Any) -> Any:
    """Give the model seeded weights. No gate is zero, so every block changes its input."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        draw = torch.randn(weight.shape, generator=generator)
        if name.endswith(("bias", "table")):
            weight.data = 0.2 * draw
        elif weight.ndim < 2 or name.endswith("gamma"):  # a norm's scale
            weight.data = 1 + 0.1 * draw
        else:
            fan_in = weight[0].numel()
            weight.data = draw * fan_in**-0.5
    return model.eval()


def _texts(batch: int, mask_name: str = "", pooled: bool = False) -> dict[str, Any]:
    """Return a pipeline's arguments for the positive and the negative prompt.

    If the pipeline takes a mask, the last two tokens of the last sample are padding.
    """
    arguments: dict[str, Any] = {}
    for prefix, sign in (("", 1), ("negative_", -1)):
        arguments[f"{prefix}prompt_embeds"] = sign * noise(batch, TEXT, WIDTH)
        if mask_name:
            mask = torch.ones(batch, TEXT, dtype=torch.long)
            mask[-1, -2:] = 0
            arguments[f"{prefix}{mask_name}"] = mask
        if pooled:
            arguments[f"{prefix}pooled_prompt_embeds"] = sign * noise(batch, WIDTH)
    return arguments


@dataclass(frozen=True)
class Miniature:
    """Describes how to build and call a tiny pipeline of one family."""

    pipeline: str
    """The name of the pipeline's class in diffusers."""
    model: str
    """The name of the transformer's class."""
    config: dict[str, Any]
    """The arguments of the transformer's constructor."""
    texts: Callable[[int], dict[str, Any]]
    """Returns the prompt embeddings for a batch size, as arguments of the call."""
    call: dict[str, Any] = field(default_factory=dict)
    """The other arguments of the call that are special to this family."""
    scheduler: str = "FlowMatchEulerDiscreteScheduler"

    def build(self, pipeline: str = "", **components: Any) -> Any:
        """Build the pipeline, or the named one, with None for each component it is not given."""
        pipeline_class = getattr(diffusers, pipeline or self.pipeline)
        torch.manual_seed(0)
        transformer: nn.Module = randomised(getattr(diffusers, self.model)(**self.config))
        scheduler = getattr(diffusers, self.scheduler)()
        required = {
            name: None
            for name, parameter in inspect.signature(pipeline_class).parameters.items()
            if parameter.default is parameter.empty
        }
        defaults = {"transformer": transformer, "scheduler": scheduler}
        pipe = pipeline_class(**(required | defaults | components))
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def arguments(self, batch: int = 1) -> dict[str, Any]:
        """Return the arguments of a short, seeded call that gives latents."""
        defaults: dict[str, Any] = {
            "num_inference_steps": 4,
            "height": 96,
            "width": 112,
            "output_type": "latent",
            "return_dict": False,
            "generator": torch.Generator().manual_seed(1),
        }
        return defaults | self.texts(batch) | self.call

    def run(self, pipe: Any, batch: int = 1, **overrides: Any) -> torch.Tensor:
        """Call the pipeline and return its first output."""
        outputs = pipe(**(self.arguments(batch) | overrides))
        return torch.as_tensor(outputs[0])


_DOUBLE_AND_SINGLE = _HEADS | {"num_layers": 2, "num_single_layers": 2}
_FLUX = _DOUBLE_AND_SINGLE | {"in_channels": 16, "joint_attention_dim": WIDTH}
_MASK = "prompt_attention_mask"
_PIXART = _HEADS | {
    "in_channels": 4,
    "out_channels": 8,
    "cross_attention_dim": 48,
    "caption_channels": WIDTH,
    "sample_size": 12,
    "patch_size": 2,
    "norm_type": "ada_norm_single",
    "attention_bias": True,
}
_PIXART_CALL = {"negative_prompt": None, "guidance_scale": 2.0, "clean_caption": False}
_WAN = _HEADS | {"text_dim": WIDTH, "ffn_dim": 96, "num_layers": 4}

MINIATURES = {
    "flux1": Miniature(
        pipeline="FluxPipeline",
        model="FluxTransformer2DModel",
        config=_FLUX | {"pooled_projection_dim": WIDTH, "axes_dims_rope": (4, 6, 6)},
        texts=lambda batch: _texts(batch, pooled=True),
        call={"true_cfg_scale": 2.0},
    ),
    "flux2": Miniature(
        pipeline="Flux2Pipeline",
        model="Flux2Transformer2DModel",
        config=_FLUX | {"axes_dims_rope": (4, 4, 4, 4)},
        texts=lambda batch: {"prompt_embeds": noise(batch, TEXT, WIDTH)},
    ),
    "qwen": Miniature(
        pipeline="QwenImagePipeline",
        model="QwenImageTransformer2DModel",
        config=_HEADS
        | {
            "in_channels": 16,
            "out_channels": 4,
            "num_layers": 3,
            "joint_attention_dim": WIDTH,
            "axes_dims_rope": (4, 6, 6),
        },
        texts=lambda batch: _texts(batch, "prompt_embeds_mask"),
        call={"true_cfg_scale": 2.0},
    ),
    "z_image": Miniature(
        pipeline="ZImagePipeline",
        model="ZImageTransformer2DModel",
        config={
            "dim": 48,
            "n_layers": 3,
            "n_refiner_layers": 1,
            "n_heads": 3,
            "n_kv_heads": 3,
            "cap_feat_dim": WIDTH,
            "axes_dims": [4, 6, 6],
            "axes_lens": [128, 32, 32],
        },
        texts=lambda batch: {name: list(value) for name, value in _texts(batch).items()},
        call={"guidance_scale": 2.0},
    ),
    "wan": Miniature(
        pipeline="WanPipeline",
        model="WanTransformer3DModel",
        config=_WAN,
        texts=_texts,
        call={"num_frames": 9, "guidance_scale": 2.0},
    ),
    "ltx": Miniature(
        pipeline="LTXPipeline",
        model="LTXVideoTransformer3DModel",
        config=_HEADS
        | {
            "in_channels": 8,
            "out_channels": 8,
            "cross_attention_dim": 48,
            "num_layers": 3,
            "caption_channels": WIDTH,
        },
        texts=lambda batch: _texts(batch, _MASK),
        call={"num_frames": 17, "height": 160, "width": 192, "guidance_scale": 2.0},
    ),
    "hunyuan": Miniature(
        pipeline="HunyuanVideoPipeline",
        model="HunyuanVideoTransformer3DModel",
        config=_DOUBLE_AND_SINGLE
        | {
            "num_refiner_layers": 1,
            "text_embed_dim": WIDTH,
            "pooled_projection_dim": WIDTH,
            "rope_axes_dim": (4, 6, 6),
        },
        texts=lambda batch: _texts(batch, _MASK, pooled=True),
        call={"num_frames": 5, "true_cfg_scale": 2.0},
    ),
    "sd3": Miniature(
        pipeline="StableDiffusion3Pipeline",
        model="SD3Transformer2DModel",
        config=_HEADS
        | {
            "num_layers": 3,
            "joint_attention_dim": WIDTH,
            "caption_projection_dim": 48,
            "qk_norm": "rms_norm",
            "pooled_projection_dim": WIDTH,
            "pos_embed_max_size": 16,
            "dual_attention_layers": (0, 1),
        },
        texts=lambda batch: _texts(batch, pooled=True),
        call={"guidance_scale": 2.0},
    ),
    "pixart": Miniature(
        pipeline="PixArtSigmaPipeline",
        model="PixArtTransformer2DModel",
        config=_PIXART | {"num_layers": 3},
        texts=lambda batch: _texts(batch, _MASK),
        call=_PIXART_CALL | {"use_resolution_binning": False},
        scheduler="DPMSolverMultistepScheduler",
    ),
    "cogvideox": Miniature(
        pipeline="CogVideoXPipeline",
        model="CogVideoXTransformer3DModel",
        config=_HEADS
        | {
            "num_layers": 3,
            "text_embed_dim": WIDTH,
            "time_embed_dim": 16,
            "max_text_seq_length": TEXT,
            "use_rotary_positional_embeddings": True,
        },
        texts=_texts,
        call={"num_frames": 5, "guidance_scale": 2.0},
        scheduler="CogVideoXDDIMScheduler",
    ),
    "latte": Miniature(
        pipeline="LattePipeline",
        model="LatteTransformer3DModel",
        config=_PIXART | {"num_layers": 2, "video_length": 3},
        texts=_texts,
        call=_PIXART_CALL | {"video_length": 3, "height": 96, "width": 96, "mask_feature": False},
        scheduler="DDIMScheduler",
    ),
}

_NARROW_VAE = {"block_out_channels": (8, 8, 8, 8), "layers_per_block": 1, "norm_num_groups": 4}
_IMAGE_VAE = _NARROW_VAE | {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
}
VAES: dict[str, dict[str, Any]] = {
    "AutoencoderKL": _IMAGE_VAE | {"latent_channels": 4, "shift_factor": 0.1},
    "AutoencoderKLFlux2": _IMAGE_VAE | {"latent_channels": 4},
    "AutoencoderKLWan": {"base_dim": 4, "num_res_blocks": 1},
    "AutoencoderKLQwenImage": {"base_dim": 4, "num_res_blocks": 1},
    "AutoencoderKLLTXVideo": {
        "latent_channels": 8,
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "decoder_block_out_channels": (8,) * 4,
        "decoder_layers_per_block": (1,) * 5,
        "patch_size": 1,
    },
    "AutoencoderKLHunyuanVideo": _NARROW_VAE,
    "AutoencoderKLCogVideoX": _NARROW_VAE | {"sample_height": 64, "sample_width": 64},
}


def vae(name: str) -> Any:
    """Return a miniature of the VAE class with this name."""
    return randomised(getattr(diffusers, name)(**VAES[name]))


# These replacements are applied in order.
_COMFY_TO_DIFFUSERS = {
    "self_attn.": "attn1.",
    "cross_attn.": "attn2.",
    ".q.": ".to_q.",
    ".k.": ".to_k.",
    ".v.": ".to_v.",
    ".o.": ".to_out.0.",
    "norm3.": "norm2.",
    "ffn.0.": "ffn.net.0.proj.",
    "ffn.2.": "ffn.net.2.",
    "head.head.": "proj_out.",
    "head.modulation": "scale_shift_table",
    "modulation": "scale_shift_table",
    "time_projection.1.": "condition_embedder.time_proj.",
    "time_embedding.0.": "condition_embedder.time_embedder.linear_1.",
    "time_embedding.2.": "condition_embedder.time_embedder.linear_2.",
    "text_embedding.0.": "condition_embedder.text_embedder.linear_1.",
    "text_embedding.2.": "condition_embedder.text_embedder.linear_2.",
}


def _diffusers_name(name: str) -> str:
    """Translate the name of a Wan's weight from ComfyUI's to diffusers'."""
    for old, new in _COMFY_TO_DIFFUSERS.items():
        name = name.replace(old, new)
    return name


def demo() -> Any:
    """Return the demo's model as a WanPipeline, which takes `vocabulary.embed`'s embeddings."""
    path = next(Path(__file__).parents[1].glob("demo/models/diffusion_models/*.safetensors"))
    weights = {_diffusers_name(name): weight for name, weight in load_file(path).items()}
    config = {
        "num_attention_heads": 4,
        "attention_head_dim": 32,
        "ffn_dim": 384,
        "num_layers": 12,
        "text_dim": vocabulary.WIDTH,
    }
    miniature = Miniature(
        pipeline="WanPipeline", model="WanTransformer3DModel", config=config, texts=_texts
    )
    pipe = miniature.build(scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=8.0))
    pipe.transformer.load_state_dict(weights)
    return pipe
