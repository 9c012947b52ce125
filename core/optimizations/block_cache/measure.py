"""Measures how much a probe has changed.

The measure is made of sums over tokens. Ranks add up theirs, so all of them find the same change.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...models.block_hooks import TOKEN_AXIS

SUMS_SHAPE = (2, 4)
"""There is a row for the picture and one for the sound. Each holds the L1 norms of the difference
and of the reference, first over all tokens and then over the important ones."""
Vote = Callable[[Tensor | None], float]
"""Turns this rank's sums, or None if it has none, into the relative change that all ranks use."""

_MAX_CHUNK_NUMEL = 1 << 24
"""So many values are compared at once, which bounds the temporary tensors."""


def have_same_shapes(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return [tensor.shape for tensor in first] == [tensor.shape for tensor in second]


def change_sums(
    probe: Sequence[Tensor], reference: Sequence[Tensor], important_above: float
) -> Tensor | None:
    """Return the sums that `SUMS_SHAPE` describes, or None if the two can't be compared.

    Each tensor is `[..., tokens, width]`. A token is important if its own relative change is over
    `important_above`. If that is 0, none is.
    """
    if not probe or not have_same_shapes(probe, reference):
        return None
    sums = torch.zeros(SUMS_SHAPE, dtype=torch.float32, device=probe[0].device)
    for row, new, old in zip(sums, probe, reference, strict=False):
        # It is moved whole. The host would have to read a strided chunk, and might be too early.
        old = old.to(new.device, non_blocking=True)
        num_chunks = max(1, math.ceil(new.numel() / _MAX_CHUNK_NUMEL))
        new_chunks = new.chunk(num_chunks, TOKEN_AXIS)
        old_chunks = old.chunk(num_chunks, TOKEN_AXIS)
        for new_chunk, old_chunk in zip(new_chunks, old_chunks, strict=True):
            norms = torch.stack([_token_norms(new_chunk - old_chunk), _token_norms(old_chunk)])
            norms = norms.flatten(1)  # [difference and reference, tokens]
            row[:2] += norms.sum(1)
            if important_above:
                is_important = norms[0] > important_above * norms[1]
                row[2:] += (norms * is_important).sum(1)
    return sums


def _token_norms(tokens: Tensor) -> Tensor:
    """Return each token's L1 norm. It is summed in fp32, since fp16 would overflow."""
    return torch.as_tensor(torch.linalg.vector_norm(tokens, 1, -1, dtype=torch.float32))


def relative_change(sums: Tensor | None) -> float:
    """Return the larger relative change of picture and sound, or NaN if there is no valid one.

    Where some tokens are important, only those count. This is the `Vote` of a single process, and
    it waits for the device.
    """
    if sums is None:
        return math.nan
    changes: list[float] = []
    for row in sums.tolist():
        if not any(row):  # The stream is empty or absent.
            continue
        difference, size, important_difference, important_size = row
        if important_difference:
            difference = important_difference
            size = important_size
        if not size or not math.isfinite(sum(row)):
            return math.nan
        changes.append(difference / size)
    return max(changes, default=math.nan)
