"""Writes model files with seeded random weights, which ComfyUI's stock loaders accept."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from comfy.cli_args import args
from safetensors.torch import save_file

args.cpu = args.use_pytorch_cross_attention = True  # before ComfyUI looks for a card

from comfy import supported_models  # noqa: E402
from comfy.ldm.flux.controlnet import ControlNetFlux  # noqa: E402
from comfy.ldm.flux.model import Flux  # noqa: E402
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder  # noqa: E402
from comfy.ldm.wan.model import VaceWanModel, WanModel, sinusoidal_embedding_1d  # noqa: E402
from comfy.ldm.wan.vae import WanVAE  # noqa: E402
from comfy.ops import disable_weight_init  # noqa: E402
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor  # noqa: E402
from comfy.utils import load_torch_file  # noqa: E402

from .miniatures import WITH_RECORD, Miniature  # noqa: E402

Weights = dict[str, torch.Tensor]
DEMO = (
    Path(__file__).parents[1]
    / "demo/models/diffusion_models/blockstride_demo_transformer.safetensors"
)
_BUILD = {"operations": disable_weight_init, "dtype": torch.float32}


def randomised(model: Any, prefix: str = "") -> Weights:
    """No gate is zero, so every block changes its input."""
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, old in model.state_dict().items():
        new = torch.randn(old.shape, generator=generator)
        if not old.is_floating_point() or name.endswith("kernel"):
            new = old.clone()
        elif name.endswith(("modulation", "table")):
            new *= 0.3
        elif name.endswith(("bias", ".scale")):  # Krea's norms add their scale to one
            new *= 0.1
        elif old.ndim < 2 or name.endswith("gamma"):
            new = 1 + 0.1 * new
        else:
            new *= old[0].numel() ** -0.5
        weights[prefix + name] = new
    return weights


def save(path: Path, weights: Weights, config: dict[str, Any] | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, path, {"config": json.dumps({"transformer": config})} if config else None)


def _flux_config(heads: int, double: int, single: int, text: int) -> dict[str, Any]:
    sizes = {
        "hidden_size": 128 * heads,
        "num_heads": heads,
        "depth": double,
        "depth_single_blocks": single,
    }
    return WITH_RECORD["flux1"].config | sizes | {"context_in_dim": text} | _BUILD


def flux(path: Path, heads: int, double: int, single: int, text: int) -> None:
    save(path, randomised(Flux(**_flux_config(heads, double, single, text))))


def flux_controlnet(path: Path, heads: int, text: int, double: int = 1, single: int = 1) -> None:
    weights = randomised(ControlNetFlux(**_flux_config(heads, double, single, text)))
    save(
        path,
        {name.replace("_norm.weight", "_norm.scale"): value for name, value in weights.items()},
    )


def qwen_controlnet(path: Path, heads: int, head_width: int) -> None:
    from comfy.ldm.qwen_image.controlnet import QwenImageFunControlNetModel

    save(
        path,
        randomised(
            QwenImageFunControlNetModel(132, heads * head_width, heads, head_width, **_BUILD)
        ),
    )


def wan(path: Path, vace_layers: int = 0, half: bool = False, **config: Any) -> None:
    vace = {"vace_layers": vace_layers, "vace_in_dim": 96}
    weights = randomised(
        VaceWanModel(**config, **vace, **_BUILD) if vace_layers else WanModel(**config, **_BUILD)
    )
    save(path, {name: value.half() if half else value for name, value in weights.items()}, config)


def wan_vae(path: Path, width: int) -> None:
    """The real one's width is 96."""
    save(path, randomised(WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True])))


def flux_vae(path: Path, width: int, encoder: bool = False) -> None:
    """The real one's width is 128, and the encoder has no other."""
    shape = {
        "ch_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attn_resolutions": [],
        "resolution": 256,
    }
    weights = randomised(
        Decoder(ch=width, z_channels=16, in_channels=3, out_ch=3, **shape), "decoder."
    )
    if encoder:
        weights |= randomised(
            Encoder(ch=128, z_channels=16, in_channels=3, out_ch=3, **shape), "encoder."
        )
    weights["decoder.conv_out.weight"] *= 0.5  # so that few pixels clip
    save(path, weights)


def rough(path: Path, jitter: float = 0.03) -> None:
    """The demo's model, made to jitter over sigma everywhere and to swing about between 0.9 and 0.6."""
    weights, metadata = load_torch_file(str(DEMO), return_metadata=True)
    first, generator = weights["time_embedding.0.weight"].float(), torch.Generator().manual_seed(1)
    sigmas = torch.linspace(0, 1, 1001)
    waves = sinusoidal_embedding_1d(256, 1000 * sigmas).float()
    swing = torch.view_as_real(
        torch.polar(torch.exp(-(((sigmas - 0.75) / 0.13) ** 2)), sigmas * 2 * torch.pi / 0.2)
    )
    fitted = torch.linalg.solve(waves.T @ waves + 0.1 * torch.eye(256), waves.T @ swing)
    change = 4 * torch.randn(len(first), 2, generator=generator) @ fitted.T
    change += jitter * torch.randn(first.shape, generator=generator)
    weights["time_embedding.0.weight"] = (first + (waves @ first.T).std(0).mean() * change).half()
    save(path, weights, json.loads(metadata["config"])["transformer"])


def lora(path: Path, layer: str, outputs: int, inputs: int, model: str = "diffusion_model") -> None:
    generator = torch.Generator().manual_seed(outputs + inputs)
    up, down = (
        0.1 * torch.randn(shape, generator=generator) for shape in ((outputs, 4), (4, inputs))
    )
    save(path, {f"{model}.{layer}.lora_up.weight": up, f"{model}.{layer}.lora_down.weight": down})


def host(name: str) -> Any:
    return getattr(supported_models, name)


def build(name: str, config: dict[str, Any], device: str = "cpu") -> Any:
    """ComfyUI's model around a transformer whose weights are not set."""
    settings = host(name)(config)
    settings.unet_config |= {
        name: one for name, one in config.items() if name in settings.unet_config
    }
    settings.set_inference_dtype(torch.float32, None)
    with mock.patch.object(
        torch.nn.Module, "load_state_dict"
    ):  # some take small embedders from the file
        return settings.get_model({}, device=torch.device(device))


def miniature(folder: Path, name: str, spec: Miniature) -> None:
    """Writes the model, and a LoRA of the same name."""
    transformer = build(spec.host, spec.config).diffusion_model
    save(folder / "diffusion_models" / f"{name}.safetensors", randomised(transformer), spec.config)
    if spec.layer:
        lora(
            folder / "loras" / f"{name}.safetensors",
            spec.layer,
            *transformer.get_submodule(spec.layer).weight.shape,
        )


def quantised(source: Path, path: Path, format: str, **options: Any) -> None:
    """A copy of a model with its blocks' matrices in one of ComfyUI's formats."""
    weights, metadata = load_torch_file(str(source), return_metadata=True)
    in_blocks = [
        name
        for name, one in weights.items()
        if name.partition(".")[0].endswith("blocks") and one.ndim == 2
    ]
    for name in (
        name for name in in_blocks if not (options.get("convrot") and weights[name].shape[1] % 256)
    ):
        layout = QUANT_ALGOS[format]["comfy_tensor_layout"]
        scale = {"scale": "recalculate"} if format.startswith("float8") else {}
        weights |= QuantizedTensor.from_float(weights[name], layout, **scale, **options).state_dict(
            name
        )
        description = json.dumps({"format": format, **options}).encode()
        weights[name.replace(".weight", ".comfy_quant")] = torch.tensor(
            list(description), dtype=torch.uint8
        )
    save_file({name: value.contiguous() for name, value in weights.items()}, path, metadata)
