"""ComfyUI's text encoders at any size, with seeded random weights."""

import importlib
import json
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy.ops
import comfy.sd
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor
from comfy.sd1_clip import SD1ClipModel, SDClipModel
from comfy.text_encoders.sa_t5 import SAT5Tokenizer

# T5 and Gemma 4 leave the scaling of attention scores to these weights.
_QUERY_WEIGHTS = (".q.weight", ".q_norm.weight")
_TOWER = {"hidden_size": 64, "num_heads": 2, "intermediate_size": 64, "depth": 3}


def _quantised(name: str, weight: torch.Tensor, format: str) -> dict[str, torch.Tensor]:
    """Return the state dict's entries for one weight in one of ComfyUI's quantised formats."""
    scale = {"scale": "recalculate"} if format.startswith("float8") else {}
    layout = QUANT_ALGOS[format]["comfy_tensor_layout"]
    entries = dict(QuantizedTensor.from_float(weight.float(), layout, **scale).state_dict(name))
    description = json.dumps({"format": format}).encode()
    description_key = name.replace(".weight", ".comfy_quant")
    entries[description_key] = torch.tensor(list(description), dtype=torch.uint8)
    return entries


def _weights(model: Any, format: str | None) -> dict[str, torch.Tensor]:
    """Return seeded fp16 weights. With a format, the blocks' matrices are quantised."""
    generator = torch.Generator().manual_seed(0)
    weights = {}
    for name, original in model.state_dict().items():
        draw = torch.randn(original.shape, generator=generator)
        if original.ndim > 1:
            fan_in = original[0].numel()
            weight = draw * fan_in**-0.5
        else:
            mean = 0 if name.endswith("bias") else 1
            weight = 0.1 * draw + mean
        if name.endswith(_QUERY_WEIGHTS):
            weight = weight / 8
        weights[name] = weight.half()
        in_block = ".layers." in name or ".block." in name
        if format and in_block and original.ndim == 2 and "relative" not in name:
            weights |= _quantised(name, weights[name], format)
    return weights


def _shared_tokenizer(tokenizer_class: Any) -> Any:
    """Return the process's one instance, which is slower to load than a small encoder."""
    if "made" not in vars(tokenizer_class):
        tokenizer_class.made = tokenizer_class()
    return tokenizer_class.made


def load_encoder(miniature: dict[str, Any]) -> Any:
    """Build a CLIP object. Every encoder but MiniMax H3's reads T5's tokens.

    `miniature` holds `model`, a class under `comfy.text_encoders`, and its `config`. It may also
    hold a quantised `format`, and the `layer` whose output is taken.
    """
    module_name, _, class_name = miniature["model"].rpartition(".")
    module: Any = importlib.import_module(f"comfy.text_encoders.{module_name}")
    model_class = getattr(module, class_name)
    vision_config: dict[str, Any] = {}
    if module_name == "minimax":
        key = "qwen3vl_32b"
        clip_class = module.te()
        tokenizer_class = module.MiniMaxH3Tokenizer
        vision_config = importlib.import_module("comfy.text_encoders.qwen3vl").QWEN3VL_VISION[key]
    else:
        key = "t5base"
        clip_class = partial(
            SD1ClipModel,
            name=key,
            clip_model=SDClipModel,
            textmodel_json_config={},
            model_class=model_class,
            special_tokens={"end": 1, "pad": 0},
            enable_attention_masks=True,
            return_attention_masks=True,
            layer=miniature.get("layer", "last"),
        )
        tokenizer_class = SAT5Tokenizer

    options: dict[str, Any] = {}
    if miniature.get("format"):
        options["quantization_metadata"] = {"mixed_ops": True}
    options[f"{key}_model_config"] = miniature["config"]
    target = SimpleNamespace(
        params={}, clip=clip_class, tokenizer=lambda **_: _shared_tokenizer(tokenizer_class)
    )
    # The sizes of the vision and audio towers are constants of their modules.
    with (
        mock.patch.dict(vision_config, _TOWER | {"deepstack_visual_indexes": [0, 1]}),
        mock.patch.dict(getattr(module, "QWEN35_VISION_DEFAULTS", {}), _TOWER),
        mock.patch.dict(getattr(module, "GEMMA4_VISION_CONFIG", {}), num_hidden_layers=0),
        mock.patch.dict(getattr(module, "GEMMA4_AUDIO_CONFIG", {}), num_hidden_layers=0),
    ):
        weights = _weights(
            model_class(miniature["config"], torch.float16, "cpu", comfy.ops.manual_cast),
            miniature.get("format"),
        )
        return comfy.sd.CLIP(target, state_dict=[weights], model_options=options)


def _patcher(miniature: dict[str, Any], disable_dynamic: bool = False) -> Any:
    return load_encoder(miniature).patcher


class RigEncoder:
    """Builds the encoder that its JSON input describes, as `load_encoder` does."""

    RETURN_TYPES = ("CLIP",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"spec": ("STRING", {})}}

    def run(self, spec: str) -> tuple[Any]:
        clip = load_encoder(json.loads(spec))
        # The recipe lets a rank load the encoder again. It gets its own copy of the description.
        miniature = json.loads(spec)
        has_recipe = miniature.get("recipe", True)
        clip.patcher.cached_patcher_init = (_patcher, (miniature,)) if has_recipe else None
        return (clip,)
