"""Reads and sets torch's global switches, which nodes set for speed and which change rounding."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch

# These are paths under `torch.backends`.
# Setting one may change those after it, so the order matters.
_SWITCHES = (
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.enabled",
    "cudnn.benchmark",
    "cuda.matmul.allow_tf32",
    "cudnn.allow_tf32",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "mkldnn.matmul.fp32_precision",
)


def _read(path: str) -> Any:
    """Return a switch's value, or None if this torch lacks it or refuses to tell.

    It refuses to tell `allow_tf32` once the newer `fp32_precision` has been set to something else.
    """
    try:
        return attrgetter(path)(torch.backends)
    except (AttributeError, RuntimeError):
        return None


def switches() -> dict[str, Any]:
    """Return the value of every switch, by its path."""
    return {path: _read(path) for path in _SWITCHES}


def set_switches(wanted: Mapping[str, Any]) -> None:
    """Give this process the values that `switches` returned in another."""
    for path in _SWITCHES:
        value = wanted.get(path)
        if value is None or value == _read(path):
            continue
        owner_path, _, name = f"backends.{path}".rpartition(".")
        setattr(attrgetter(owner_path)(torch), name, value)


def multiplies_in_tf32() -> bool:
    """Return whether a CUDA card rounds fp32 matrices to TF32 before it multiplies them."""
    return _read("cuda.matmul.fp32_precision") == "tf32" or bool(_read("cuda.matmul.allow_tf32"))
