"""Times a layer as it is and in int8, once for each card. It reads none of the model's weights."""

import logging
import math
import time
from importlib import metadata
from typing import Any

import torch
from comfy import model_management, ops, quant_ops
from torch import Tensor, nn

from ....core.base.json_store import JsonStore
from ....core.base.quantization import quantization_layout
from ....core.comm import cards
from ..ranks import machine
from . import int8

_TOKENS_ON_A_GPU = 4096
_TOKENS_ON_A_CPU = 64
_ROUNDS = 7
_MAX_SECONDS = 1.0
"""No further round starts after this. Without its own kernel, int8 may be fifty times slower."""
_MAX_STORED = 256
_DOES_NOT_RUN = 0.0
_WORKING_COPIES = 8
"""The memory that the measurement needs, in multiples of the weight in fp32."""


def int8_speedup(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> float | None:
    """Return how many times as fast such a layer is in int8, or None if int8 fails there.

    The first measurement is kept, so that every run and every worker chooses alike.
    """
    store = JsonStore(machine.user_folder() / "int8.json", _MAX_STORED, indent=1)
    key = _store_key(layer, device, dtype)
    if not _is_speedup(store.read().get(key)):
        measured = _measure(layer, device, dtype)
        if not _is_speedup(store.read().get(key)):  # another process may have been quicker
            store.update({key: measured})
    return float(store.read()[key]) or None


def _is_speedup(entry: object) -> bool:
    return isinstance(entry, float) and 0 <= entry < math.inf


def _store_key(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> str:
    weight: Any = layer.weight
    parts = (
        model_management.get_torch_device_name(device).removeprefix(f"{device} "),
        f"torch {torch.__version__}",
        f"comfy-kitchen {metadata.version('comfy-kitchen')}",
        f"{type(layer).__qualname__} {int8.shape_of(layer)}",
        f"{quantization_layout(weight) or weight.dtype} in {dtype}",
    )
    return ", ".join(parts)


def _measure(layer: nn.Module, device: torch.device, dtype: torch.dtype) -> float:
    outputs, inputs = int8.shape_of(layer)
    tokens = _TOKENS_ON_A_CPU if device.type == "cpu" else _TOKENS_ON_A_GPU
    generator = torch.Generator(device).manual_seed(0)
    weight = torch.randn(outputs, inputs, generator=generator, device=device) * inputs**-0.5
    x = torch.randn(1, tokens, inputs, generator=generator, device=device, dtype=dtype)
    as_it_is = _layer_like(layer, weight, dtype)
    try:
        int8_class = ops.mixed_precision_ops({}, dtype).Linear
        in_int8 = _build(int8_class, weight, int8.file_entries(int8.quantize(weight)), dtype)
        if not in_int8(x).isfinite().all():
            return _DOES_NOT_RUN
    except Exception as error:
        if model_management.is_oom(error):
            raise
        logging.debug("Blockstride: int8 does not run on %s.", device, exc_info=True)
        return _DOES_NOT_RUN

    as_it_is(x)  # the first call chooses a kernel
    rounds: list[tuple[float, float]] = []
    while len(rounds) < _ROUNDS and sum(map(sum, rounds)) < _MAX_SECONDS:
        rounds.append((_seconds(as_it_is, x), _seconds(in_int8, x)))
    plain_seconds, int8_seconds = map(min, zip(*rounds, strict=True))
    return round(float(plain_seconds / int8_seconds), 3)


def needed_bytes(layer: nn.Module) -> int:
    """Return the memory that measuring or baking this layer takes on its device."""
    return _WORKING_COPIES * math.prod(int8.shape_of(layer)) * torch.float32.itemsize


def _layer_like(layer: nn.Module, weight: Tensor, dtype: torch.dtype) -> nn.Module:
    """Return a layer of the same class and format, with this weight."""
    original: Any = layer.weight
    layout = quantization_layout(original)
    if layout is None:
        return _build(type(layer), weight, {"weight": weight.to(original.dtype)}, dtype)
    quantized = quant_ops.QuantizedTensor.from_float(weight, layout, scale="recalculate")
    entries = {**quantized.state_dict("weight"), "comfy_quant": layer.state_dict()["comfy_quant"]}
    return _build(type(layer), weight, entries, dtype)


def _build(
    layer_class: Any, weight: Tensor, entries: dict[str, Tensor], dtype: torch.dtype
) -> nn.Module:
    outputs, inputs = weight.shape
    layer: nn.Module = layer_class(inputs, outputs, bias=False, device=weight.device, dtype=dtype)
    layer.requires_grad_(False)
    layer.load_state_dict(entries, assign=True)
    vars(layer)["comfy_cast_weights"] = True
    return layer


def _seconds(layer: nn.Module, x: Tensor) -> float:
    cards.synchronize(x.device)
    start = time.perf_counter()
    layer(x)
    cards.synchronize(x.device)
    return time.perf_counter() - start
