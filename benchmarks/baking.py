"""Scores Bake Model's int8 against fp32 on the trained models, beside ComfyUI's fp8."""

import logging
import os
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from .subjects import SCORING, Subject, shifted  # isort: skip  (it sets ComfyUI's flags)

import comfy.sd
import folder_paths
import torch
from comfy import model_detection
from comfy.model_patcher import ModelPatcher
from comfy.utils import detect_layer_quantization
from comfy.weight_adapter import LoRAAdapter

from ..core.base.metrics import psnr
from ..hosts.comfy.baking import int8
from ..hosts.comfy.baking.bake import bake
from ..hosts.comfy.report import Reporter
from ..testbed import models, train

_SEEDS = 16
_STEPS = 8
_LORA_RANK = 4
_LORA_SHARE = 0.1
"""The LoRA changes each layer by this share of its norm."""
_FILES = {"demo": models.DEMO, "flux": train.FILE}


@contextmanager
def _loadable(name: str) -> Iterator[None]:
    """Let the stock loader read the small Flux, which is too narrow for it to detect."""

    def small_flux(tensors: Any, prefix: str, **options: Any) -> Any:
        config = models.build("Flux", train.CONFIG, "meta").model_config
        config.quant_config = detect_layer_quantization(tensors, prefix)
        return config

    detect = small_flux if name == "flux" else model_detection.model_config_from_unet
    with mock.patch.object(model_detection, "model_config_from_unet", detect):
        yield


def _random_lora(model: ModelPatcher) -> dict[str, LoRAAdapter]:
    generator = torch.Generator().manual_seed(0)
    patches = {}
    for path, layer in int8.suitable_layers(model.model.diffusion_model).items():
        outputs, inputs = int8.shape_of(layer)
        up = torch.randn(outputs, _LORA_RANK, generator=generator)
        down = torch.randn(_LORA_RANK, inputs, generator=generator)
        up *= _LORA_SHARE * torch.linalg.norm(layer.weight) / (up @ down).norm()
        weights = (up, down, None, None, None, None)
        patches[f"diffusion_model.{path}.weight"] = LoRAAdapter(set(), weights)
    return patches


def _patched(model: ModelPatcher, lora: dict[str, LoRAAdapter]) -> ModelPatcher:
    model = model.clone()
    model.add_patches(lora)
    return model


def _score(name: str) -> None:
    subject = Subject(name, _SEEDS)
    job = subject.job(SCORING, 1.0, "euler")
    sigmas = [torch.tensor(shifted(name, _STEPS))]

    def pictures(model: ModelPatcher) -> torch.Tensor:
        (batch,) = subject.sample(model, job, sigmas).streams
        return batch

    def in_int8(model: ModelPatcher) -> ModelPatcher:
        baked = bake(model, "int8", Reporter("", None))
        assert baked.model is not model.model, "The model was not baked."
        return baked

    full, fp8 = (
        comfy.sd.load_diffusion_model(str(_FILES[name]), {"dtype": dtype})
        for dtype in (torch.float32, torch.float8_e4m3fn)
    )
    for label, lora in (("without a LoRA", {}), ("with a LoRA", _random_lora(full))):
        reference = pictures(_patched(full, lora))
        ways = {"fp8": _patched(fp8, lora), "baked": in_int8(_patched(full, lora))}
        if lora:
            ways["LoRA after baking"] = _patched(in_int8(full), lora)
            ways["LoRA left out"] = full
        for way, model in ways.items():
            scores = [psnr(*pair, 1.0) for pair in zip(pictures(model), reference, strict=True)]
            print(f"{name:5} {label:15} {way:18} {statistics.mean(scores):5.1f} {min(scores):5.1f}")


def main() -> None:
    logging.disable(logging.WARNING)
    print(f"The mean and the worst PSNR of {_SEEDS} pictures with {_STEPS} steps, against fp32:")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.environ["BLOCKSTRIDE_BAKE_FOLDER"] = folder
        folder_paths.set_user_directory(folder)
        for name in _FILES:
            with _loadable(name), torch.inference_mode():
                _score(name)


if __name__ == "__main__":
    main()
