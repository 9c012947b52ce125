"""How much a probe has changed. Ranks add up their sums, so all of them find the same."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...models.block_hooks import TOKEN_AXIS

SUMS = 2, 4
"""For picture and sound: the difference and the size of all tokens, then of the important ones."""
Vote = Callable[[Tensor | None], float]
"""Turns this rank's sums, or nothing, into the relative change that all ranks go by."""
_PIECE = 1 << 24  # numbers compared at once, which bounds the temporaries


def sums(probe: Sequence[Tensor], reference: Sequence[Tensor], important: float) -> Tensor | None:
    """None if the two can't be compared. A token is important if its own change is over `important`."""
    if not probe or [part.shape for part in probe] != [part.shape for part in reference]:
        return None
    total = torch.zeros(SUMS, dtype=torch.float32, device=probe[0].device)
    for row, new, old in zip(total, probe, reference, strict=False):
        old = old.to(
            new.device, non_blocking=True
        )  # whole: the host would read a strided piece, maybe too early
        count = max(1, -(-new.numel() // _PIECE))
        for now, before in zip(
            new.chunk(count, TOKEN_AXIS), old.chunk(count, TOKEN_AXIS), strict=True
        ):
            tokens = torch.stack([_sizes(now - before), _sizes(before)]).flatten(1)
            row[:2] += tokens.sum(1)
            if important:
                row[2:] += (tokens * (tokens[0] > important * tokens[1])).sum(1)
    return total


def _sizes(tokens: Tensor) -> Tensor:
    return torch.as_tensor(torch.linalg.vector_norm(tokens, 1, -1, dtype=torch.float32))


def relative(total: Tensor | None) -> float:
    """The vote of a single process: the larger change of picture and sound, or NaN. It waits for the device."""
    rows = [row for row in ([] if total is None else total.tolist()) if any(row)]
    pairs = [row[2:] if row[2] else row[:2] for row in rows]
    sound = rows and all(math.isfinite(sum(row)) for row in rows) and all(size for _, size in pairs)
    return max(difference / size for difference, size in pairs) if sound else math.nan
