"""Compares results up to rounding."""

from typing import Any

import torch
from torch import Tensor, nn

from .torch_private import tree_leaves
from .torch_switches import multiplies_in_tf32

_NOISE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}


_EIGHT_BITS, FOUR_BITS = 3e-2, 0.2


def numbers(tree: Any) -> list[Tensor]:
    return [
        one
        for one in tree_leaves(tree)
        if isinstance(one, Tensor) and one.dtype in _NOISE and one.numel()
    ]


def has_nan(tree: Any) -> bool:
    return any(map(bool, [one.isnan().any() for one in numbers(tree)]))


def noise_of(model: nn.Module, dtype: torch.dtype) -> float:
    """The most by which rounding parts two right results of one block, relative to a row's size."""
    formats = {str(getattr(module, "quant_format", "")) for module in model.modules()}
    if any("4" in name and "e4m3" not in name for name in formats) or "4bit" in repr(
        {*map(type, model.modules())}
    ):
        return FOUR_BITS
    if formats - {"", "None"} or any(weight.element_size() == 1 for weight in model.parameters()):
        return _EIGHT_BITS
    rounded = dtype == torch.float32 and multiplies_in_tf32()
    return _NOISE[torch.float16 if rounded else dtype]


def _sizes(rows: Tensor, axis: int | None = -1) -> Tensor:
    return torch.as_tensor(
        torch.linalg.vector_norm(
            rows, dim=axis, dtype=torch.promote_types(rows.dtype, torch.float32)
        )
    )


def is_close(got: Any, expected: Any, noise: float) -> bool:
    """Whether every row is, relative to its own size or to the median row's if that is larger."""
    got, expected = numbers(got), numbers(expected)
    if [one.shape for one in got] != [one.shape for one in expected]:
        return False
    for one, right in zip(got, expected, strict=True):
        size, gap = _sizes(right), _sizes(one - right)
        if not ((gap <= noise * size.clamp(min=size.nanmedian())) | ~size.isfinite()).all():
            return False
    return True
