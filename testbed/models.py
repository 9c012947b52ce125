"""Writes model files with seeded random weights, which ComfyUI's stock loaders accept."""

import importlib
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
_CONVROT_GROUP_SIZE = 256
_BUILD = {"operations": disable_weight_init, "dtype": torch.float32}


def randomised(model: Any, prefix: str = "") -> Weights:
    """Return seeded weights for the model. No gate is zero, so every block changes its input."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, original in model.state_dict().items():
        # Every entry draws, even one that is kept. Skipping it would change all later weights.
        draw = torch.randn(original.shape, generator=generator)
        if not original.is_floating_point() or name.endswith("kernel"):
            weight = original.clone()
        elif name.endswith(("modulation", "table")):
            weight = draw * 0.3
        elif name.endswith(("bias", ".scale")):  # Krea's norms add their scale to one
            weight = draw * 0.1
        elif original.ndim < 2 or name.endswith("gamma"):
            weight = 1 + 0.1 * draw
        else:
            fan_in = original[0].numel()
            weight = draw * fan_in**-0.5
        weights[prefix + name] = weight
    return weights


def save(path: Path, weights: Weights, config: dict[str, Any] | None = None) -> None:
    """Write a model file. ComfyUI lets a config in its metadata override what it detects."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"config": json.dumps({"transformer": config})} if config else None
    save_file(weights, path, metadata)


def _flux_config(heads: int, double: int, single: int, text: int) -> dict[str, Any]:
    sizes = {
        "hidden_size": 128 * heads,
        "num_heads": heads,
        "depth": double,
        "depth_single_blocks": single,
    }
    return WITH_RECORD["flux1"].config | sizes | {"context_in_dim": text} | _BUILD


def flux(path: Path, heads: int, double: int, single: int, text: int) -> None:
    """Write a Flux with these numbers of heads, double and single blocks, and text channels."""
    save(path, randomised(Flux(**_flux_config(heads, double, single, text))))


def flux_controlnet(path: Path, heads: int, text: int, double: int = 1, single: int = 1) -> None:
    """Write a ControlNet for a Flux with the same heads and text width."""
    weights = randomised(ControlNetFlux(**_flux_config(heads, double, single, text)))
    save(
        path,
        {name.replace("_norm.weight", "_norm.scale"): value for name, value in weights.items()},
    )


def qwen_controlnet(path: Path, heads: int, head_width: int) -> None:
    """Write a Fun ControlNet for Qwen-Image."""
    from comfy.ldm.qwen_image.controlnet import QwenImageFunControlNetModel

    control_features = 132
    width = heads * head_width
    model = QwenImageFunControlNetModel(control_features, width, heads, head_width, **_BUILD)
    save(path, randomised(model))


def wan(path: Path, vace_layers: int = 0, half: bool = False, **config: Any) -> None:
    """Write a Wan, or a Wan VACE if it has `vace_layers`."""
    if vace_layers:
        model = VaceWanModel(**config, vace_layers=vace_layers, vace_in_dim=96, **_BUILD)
    else:
        model = WanModel(**config, **_BUILD)
    weights = randomised(model)
    if half:
        weights = {name: weight.half() for name, weight in weights.items()}
    save(path, weights, config)


def wan_vae(path: Path, width: int) -> None:
    """Write Wan's VAE. The real one's width is 96."""
    save(path, randomised(WanVAE(dim=width, z_dim=16, temperal_downsample=[False, True, True])))


def flux_vae(path: Path, width: int, encoder: bool = False) -> None:
    """Write Flux's VAE. The real one's width is 128, which the encoder always has."""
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
    """Write the demo's model with a time embedding that is not smooth in sigma.

    It jitters at every sigma, and oscillates strongly between 0.9 and 0.6.
    """
    weights, metadata = load_torch_file(str(DEMO), return_metadata=True)
    projection = weights["time_embedding.0.weight"].float()  # [width, 256]
    generator = torch.Generator().manual_seed(1)
    sigmas = torch.linspace(0, 1, 1001)
    waves = sinusoidal_embedding_1d(256, 1000 * sigmas).float()  # [sigmas, 256]

    # Fit the oscillation as a linear function of the waves, by ridge regression.
    envelope = torch.exp(-(((sigmas - 0.75) / 0.13) ** 2))
    phase = sigmas * 2 * torch.pi / 0.2
    oscillation = torch.view_as_real(torch.polar(envelope, phase))  # [sigmas, 2]
    fitted = torch.linalg.solve(waves.T @ waves + 0.1 * torch.eye(256), waves.T @ oscillation)

    change = 4 * torch.randn(len(projection), 2, generator=generator) @ fitted.T
    change += jitter * torch.randn(projection.shape, generator=generator)
    scale = (waves @ projection.T).std(0).mean()
    weights["time_embedding.0.weight"] = (projection + scale * change).half()
    save(path, weights, json.loads(metadata["config"])["transformer"])


def lora(path: Path, layer: str, outputs: int, inputs: int, model: str = "diffusion_model") -> None:
    """Write a LoRA for one linear layer, whose weight is [outputs, inputs]."""
    rank = 4
    generator = torch.Generator().manual_seed(outputs + inputs)
    up = 0.1 * torch.randn((outputs, rank), generator=generator)
    down = 0.1 * torch.randn((rank, inputs), generator=generator)
    save(path, {f"{model}.{layer}.lora_up.weight": up, f"{model}.{layer}.lora_down.weight": down})


def host(name: str) -> Any:
    """Return the class of this name in `comfy.supported_models`."""
    return getattr(supported_models, name)


def build(name: str, config: dict[str, Any], device: str = "cpu") -> Any:
    """Return ComfyUI's model around a transformer whose weights are not set."""
    model_config = host(name)(config)
    # The class has laid its own defaults over our config, so put our values back.
    model_config.unet_config |= {
        key: value for key, value in config.items() if key in model_config.unet_config
    }
    model_config.set_inference_dtype(torch.float32, None)
    # Some families load small embedders from the file while they are built, and there is no file.
    with mock.patch.object(torch.nn.Module, "load_state_dict"):
        return model_config.get_model({}, device=torch.device(device))


def miniature(folder: Path, name: str, miniature: Miniature) -> None:
    """Write the miniature into a folder of models, with a LoRA of the same name."""
    transformer = build(miniature.host, miniature.config).diffusion_model
    file_name = f"{name}.safetensors"
    save(folder / "diffusion_models" / file_name, randomised(transformer), miniature.config)
    if miniature.layer:
        shape = transformer.get_submodule(miniature.layer).weight.shape
        lora(folder / "loras" / file_name, miniature.layer, *shape)


def quantised(source: Path, path: Path, format: str, **options: Any) -> None:
    """Write a copy of a model with its blocks' matrices in one of ComfyUI's quantised formats."""
    weights, metadata = load_torch_file(str(source), return_metadata=True)
    for name, weight in list(weights.items()):
        in_block = name.partition(".")[0].endswith("blocks")
        if not in_block or weight.ndim != 2:
            continue
        if options.get("convrot") and weight.shape[1] % _CONVROT_GROUP_SIZE:
            continue
        layout = QUANT_ALGOS[format]["comfy_tensor_layout"]
        scale = {"scale": "recalculate"} if format.startswith("float8") else {}
        tensor = QuantizedTensor.from_float(weight, layout, **scale, **options)
        weights |= tensor.state_dict(name)
        description = json.dumps({"format": format, **options}).encode()
        description_key = name.replace(".weight", ".comfy_quant")
        weights[description_key] = torch.tensor(list(description), dtype=torch.uint8)
    save_file({name: value.contiguous() for name, value in weights.items()}, path, metadata)


def upscaler(path: Path, architecture: str, **config: Any) -> None:
    """Write one of spandrel's upscale models, whose pictures mostly lie between 0 and 1."""
    module = importlib.import_module(f"spandrel.architectures.{architecture}")
    class_name = {"Compact": "SRVGGNetCompact"}.get(architecture, architecture)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = (getattr(module, class_name, None) or getattr(module, architecture))(**config)
    weights = {name: weight.clone() for name, weight in model.state_dict().items()}
    last_bias = [name for name in weights if name.endswith("bias")][-1]
    if architecture != "Compact":  # that one adds its input
        weights[last_bias] += 0.5
    save(path, weights)
