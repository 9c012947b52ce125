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

_UNSCALED = (
    ".q.weight",
    ".q_norm.weight",
)  # T5 and Gemma 4 leave the scaling of scores to their weights
_TOWER = {"hidden_size": 64, "num_heads": 2, "intermediate_size": 64, "depth": 3}


def _weights(model: Any, format: str | None) -> dict[str, torch.Tensor]:
    generator, weights = torch.Generator().manual_seed(0), {}
    for name, old in model.state_dict().items():
        new = torch.randn(old.shape, generator=generator)
        new = (
            new * old[0].numel() ** -0.5
            if old.ndim > 1
            else 0.1 * new + (not name.endswith("bias"))
        )
        weights[name] = (new / 8 if name.endswith(_UNSCALED) else new).half()
        if (
            format
            and old.ndim == 2
            and (".layers." in name or ".block." in name)
            and "relative" not in name
        ):
            scale = {"scale": "recalculate"} if format.startswith("float8") else {}
            layout = QUANT_ALGOS[format]["comfy_tensor_layout"]
            weights |= QuantizedTensor.from_float(
                weights[name].float(), layout, **scale
            ).state_dict(name)
            description = json.dumps({"format": format}).encode()
            weights[name.replace(".weight", ".comfy_quant")] = torch.tensor(
                list(description), dtype=torch.uint8
            )
    return weights


def _made(tokenizer: Any) -> Any:
    """Once in each process, since it takes longer to read than a small encoder to make."""
    if "made" not in vars(tokenizer):
        tokenizer.made = tokenizer()
    return tokenizer.made


def load_encoder(spec: dict[str, Any]) -> Any:
    """`model` is a class under `comfy.text_encoders`. All but MiniMax H3's read T5's tokens."""
    module, _, name = spec["model"].rpartition(".")
    home: Any = importlib.import_module(f"comfy.text_encoders.{module}")
    kind, options = (
        getattr(home, name),
        {"quantization_metadata": {"mixed_ops": True}} if spec.get("format") else {},
    )
    inner = {
        "textmodel_json_config": {},
        "model_class": kind,
        "special_tokens": {"end": 1, "pad": 0},
    }
    inner |= {
        "enable_attention_masks": True,
        "return_attention_masks": True,
        "layer": spec.get("layer", "last"),
    }
    key, clip, tokenizer = (
        "t5base",
        partial(SD1ClipModel, name="t5base", clip_model=SDClipModel, **inner),
        SAT5Tokenizer,
    )
    towers: dict[str, Any] = {}
    if module == "minimax":
        key, clip, tokenizer = "qwen3vl_32b", home.te(), home.MiniMaxH3Tokenizer
        towers = importlib.import_module("comfy.text_encoders.qwen3vl").QWEN3VL_VISION[key]
    with (
        mock.patch.dict(towers, _TOWER | {"deepstack_visual_indexes": [0, 1]}),
        mock.patch.dict(getattr(home, "QWEN35_VISION_DEFAULTS", {}), _TOWER),
        mock.patch.dict(getattr(home, "GEMMA4_VISION_CONFIG", {}), num_hidden_layers=0),
        mock.patch.dict(getattr(home, "GEMMA4_AUDIO_CONFIG", {}), num_hidden_layers=0),
    ):
        weights = _weights(
            kind(spec["config"], torch.float16, "cpu", comfy.ops.manual_cast), spec.get("format")
        )
        target, settings = (
            SimpleNamespace(params={}, clip=clip, tokenizer=lambda **_: _made(tokenizer)),
            {f"{key}_model_config": spec["config"]},
        )
        return comfy.sd.CLIP(target, state_dict=[weights], model_options=options | settings)


def _patcher(spec: dict[str, Any], disable_dynamic: bool = False) -> Any:
    return load_encoder(spec).patcher


class RigEncoder:
    RETURN_TYPES, FUNCTION = ("CLIP",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"spec": ("STRING", {})}}

    def run(self, spec: str) -> tuple[Any]:
        clip = load_encoder(json.loads(spec))
        clip.patcher.cached_patcher_init = (
            (_patcher, (json.loads(spec),)) if json.loads(spec).get("recipe", True) else None
        )
        return (clip,)
