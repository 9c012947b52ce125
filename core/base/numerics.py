"""Compares results up to rounding."""

import torch
from torch import Tensor, nn

from .quantization import quantization_format
from .torch_private import tree_leaves
from .torch_switches import multiplies_in_tf32

# Noise is the most by which rounding parts two right results of a block, relative to a row's norm.
_NOISE = {torch.float64: 1e-4, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_EIGHT_BIT_NOISE = 3e-2
FOUR_BIT_NOISE = 0.2


def float_tensors(tree: object) -> list[Tensor]:
    """Return the tensors in nested containers that hold any floats of 16 bits or more."""
    return [
        leaf
        for leaf in tree_leaves(tree)
        if isinstance(leaf, Tensor) and leaf.dtype in _NOISE and leaf.numel()
    ]


def has_nan(tree: object) -> bool:
    """Return whether any tensor in nested containers holds a NaN. It waits for the device."""
    # All checks are queued before the first wait.
    flags = [tensor.isnan().any() for tensor in float_tensors(tree)]
    return any(map(bool, flags))


def rounding_noise_of(model: nn.Module, dtype: torch.dtype) -> float:
    """Return how far rounding may part two right results of one block, relative to a row's norm."""
    formats = {str(quantization_format(module)) for module in model.modules()} - {"", "None"}
    classes = {type(module) for module in model.modules()}
    has_four_bit_format = any("4" in name and "e4m3" not in name for name in formats)
    has_four_bit_class = any("4bit" in repr(module_class) for module_class in classes)
    if has_four_bit_format or has_four_bit_class:
        return FOUR_BIT_NOISE
    if formats or any(weight.element_size() == 1 for weight in model.parameters()):
        return _EIGHT_BIT_NOISE
    if dtype == torch.float32 and multiplies_in_tf32():
        return _NOISE[torch.float16]  # TF32 has the mantissa of fp16
    return _NOISE[dtype]


def l2_norms(rows: Tensor, axis: int | None = -1) -> Tensor:
    """Return the norms along `axis`, in at least fp32. With None, return that of the whole."""
    dtype = torch.promote_types(rows.dtype, torch.float32)
    return torch.as_tensor(torch.linalg.vector_norm(rows, dim=axis, dtype=dtype))


def is_close(actual: object, expected: object, noise: float) -> bool:
    """Return whether every row of the tensors in `actual` is within `noise` of that in `expected`.

    The error is relative to the row's norm, or to the median row's if that is larger. Rows that
    are not finite in `expected` are passed over.
    """
    results = float_tensors(actual)
    references = float_tensors(expected)
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in references]:
        return False
    for result, reference in zip(results, references, strict=True):
        norms = l2_norms(reference)
        errors = l2_norms(result - reference)
        limits = noise * norms.clamp(min=norms.nanmedian())
        if not ((errors <= limits) | ~norms.isfinite()).all():
            return False
    return True
