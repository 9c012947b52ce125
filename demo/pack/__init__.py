"""A loader for google/ddpm-cifar10-32.

ComfyUI has the class of that UNet, but no loader that detects it.
"""

import re
from typing import Any

import folder_paths
import torch
from comfy import latent_formats, model_base, model_management, supported_models_base
from comfy.ldm.modules.diffusionmodules.model import Model
from comfy.model_patcher import ModelPatcher
from comfy.utils import load_torch_file

_SIZES = {
    "ch": 128,
    "ch_mult": (1, 2, 2, 2),
    "num_res_blocks": 2,
    "attn_resolutions": (16,),
    "resolution": 32,
}
_NAMES: dict[str, Any] = {  # diffusers' to ComfyUI's
    r"time_embedding\.linear_(\d)": lambda found: f"temb.dense.{int(found[1]) - 1}",
    r"up_blocks\.(\d)": lambda found: f"up.{3 - int(found[1])}",
    r"mid_block\.resnets\.(\d)": lambda found: f"mid.block_{int(found[1]) + 1}",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"samplers\.0": "sample",
    r"\.(q|k|v)(uery|ey|alue)\.": r".\1.",
    "down_blocks": "down",
    "resnets": "block",
    "attentions": "attn",
    "time_emb_proj": "temb_proj",
    "conv_shortcut": "nin_shortcut",
    "group_norm": "norm",
    "proj_attn": "proj_out",
    "conv_norm_out": "norm_out",
}


class UNetModel(Model):  # type: ignore[misc]
    """It takes no prompt."""

    dtype = torch.float32

    def __init__(self, **unused: Any) -> None:
        super().__init__(**_SIZES, in_channels=3, out_ch=3)
        for layer in self.modules():
            if isinstance(
                layer, torch.nn.SiLU
            ):  # in place, it would change the timestep's embedding in every block
                layer.inplace = False

    def forward(self, x: torch.Tensor, timestep: torch.Tensor, **unused: Any) -> Any:
        return super().forward(x, timestep)


class Pixels(latent_formats.LatentFormat):  # type: ignore[misc]
    latent_channels = 3


class DDPM(supported_models_base.BASE):  # type: ignore[misc]
    latent_format = Pixels


def load(path: str, disable_dynamic: bool = False) -> Any:
    model = model_base.BaseModel(DDPM({}), unet_model=UNetModel)
    signal = (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64)).cumprod(0)
    model.model_sampling.set_sigmas((1 / signal - 1).sqrt())
    own, weights = model.diffusion_model.state_dict(), {}
    for name, value in load_torch_file(path).items():
        for pattern, new in _NAMES.items():
            name = re.sub(pattern, new, name)
        weights[name] = value.view(own[name].shape)
    model.diffusion_model.load_state_dict(weights)
    patcher = ModelPatcher(model, model_management.get_torch_device(), torch.device("cpu"))
    patcher.cached_patcher_init = load, (path,)
    return patcher


def pictures(latent: torch.Tensor) -> torch.Tensor:
    return (latent.movedim(1, -1) / 2 + 0.5).clamp(0, 1)


class LoadDDPM:
    """Gives the model, and the empty prompt and latent that a sampler asks for."""

    RETURN_TYPES, FUNCTION = ("MODEL", "CONDITIONING", "LATENT"), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {
                "name": (folder_paths.get_filename_list("diffusion_models"),),
                "batch": ("INT", {}),
            }
        }

    def run(self, name: str, batch: int) -> tuple[Any, ...]:
        model = load(folder_paths.get_full_path_or_raise("diffusion_models", name))
        return model, [[torch.zeros(1, 1, 1), {}]], {"samples": torch.zeros(batch, 3, 32, 32)}


class DDPMPictures:
    """The model's latents are pixels, from -1 to 1."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"samples": ("LATENT",)}}

    def run(self, samples: dict[str, torch.Tensor]) -> tuple[torch.Tensor]:
        return (pictures(samples["samples"]),)


NODE_CLASS_MAPPINGS = {"LoadDDPM": LoadDDPM, "DDPMPictures": DDPMPictures}
