"""Tells Accelerate whether Bake Model would pay. Nothing here writes a model."""

import logging
import weakref

import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.policy import baking
from . import int8
from .candidate import check_loader, describe

MIN_MODEL_BYTES = 1 << 30
"""A smaller model is not worth the sentence, nor the measurement."""
_FIRST_CARD_WITH_INT8 = (7, 5)
_sentences: weakref.WeakKeyDictionary[nn.Module, dict[bool, str]] = weakref.WeakKeyDictionary()
"""For each model, the advice with LoRAs and without."""


def bake_advice(patcher: ModelPatcher) -> str:
    """Return a sentence that recommends Bake Model, or ""."""
    if patcher.model_size() < MIN_MODEL_BYTES:
        return ""
    sentences = _sentences.setdefault(patcher.model, {})
    has_loras = bool(patcher.patches)
    if has_loras not in sentences:
        sentences[has_loras] = _work_out(patcher)
    return sentences[has_loras]


def has_been_baked(model: nn.Module) -> None:
    """Note that a model needs no advice, whatever LoRAs come after Bake Model."""
    _sentences[model] = {False: "", True: ""}


def _work_out(patcher: ModelPatcher) -> str:
    try:
        check_loader(patcher)
        may_try_int8 = _is_known_to_run_int8(patcher.load_device)
        layers = int8.suitable_layers(patcher.model.diffusion_model) if may_try_int8 else {}
        return baking.advice(describe(patcher, layers))
    except Exception:  # advice must never cost a picture
        logging.debug("Blockstride can't tell whether baking would pay.", exc_info=True)
        return ""


def _is_known_to_run_int8(device: torch.device) -> bool:
    """Return whether int8 may be tried unasked. On some other cards, its kernels hang."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return is_nvidia and torch.cuda.get_device_capability(device) >= _FIRST_CARD_WITH_INT8
