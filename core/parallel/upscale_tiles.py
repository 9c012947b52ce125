"""Runs an upscale model on tiles, in batches and in half precision where that changes nothing.

A tile is `[1, channels, height, width]`, with values from 0 to 1.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

_MAX_BATCH = 8
_MAX_BATCH_PIXELS = 1024 * 1024
"""Any card is fully busy with this many."""
_MIN_BATCHES_PER_DEVICE = 4
"""With fewer, some devices would idle at the end, and checking a batch would not pay."""
_BATCH_TOLERANCE = 2e-5
_HALF_TOLERANCE = 2 / 255
_batches_alike: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, bool]] = (
    weakref.WeakKeyDictionary()
)
"""For each model and kind of batch, whether a tile in it came out as it does alone."""


def estimated_flops(model: nn.Module, pixels: int) -> int:
    """Return the work for so many input pixels. Most models use each weight once for each."""
    return 2 * pixels * sum(weight.numel() for weight in model.parameters())


def batches_of(tiles: Sequence[Tensor], device_count: int) -> Iterator[Tensor]:
    """Yield the tiles in order, with neighbours of one shape stacked as far as that may pay."""
    most_tiles = min(_MAX_BATCH, len(tiles) // (device_count * _MIN_BATCHES_PER_DEVICE))
    for shape, neighbours in groupby(tiles, key=lambda tile: tile.shape):
        alike = list(neighbours)
        count = max(1, min(most_tiles, _MAX_BATCH_PIXELS // shape[-2:].numel()))
        for start in range(0, len(alike), count):
            yield torch.cat(alike[start : start + count])


def half_agrees(in_half: Tensor, in_full: Tensor) -> bool:
    """Return whether no pixel of a tile is visibly different in half precision."""
    return _agree(in_half, in_full, _HALF_TOLERANCE)


def _agree(first: Tensor, second: Tensor, tolerance: float) -> bool:
    return first.shape == second.shape and bool((first - second).abs().max() <= tolerance)


class TileRunner:
    """Upscales batches on the device that holds the model."""

    def __init__(self, model: nn.Module, upscale: Callable[[Tensor], Tensor], half: bool) -> None:
        self._model = model
        self._upscale = upscale
        self._half = half

    def run(self, batch: Tensor, room_for_tiles: int) -> Tensor:
        """Return the batch upscaled, in fp32. At most so many tiles are computed at once."""
        parts = batch.split(max(room_for_tiles, 1))
        results = [self._run_part(part) for part in parts]
        return results[0] if len(results) == 1 else torch.cat(results)

    def _run_part(self, batch: Tensor) -> Tensor:
        together = self._try_together(batch) if len(batch) > 1 else None
        if together is not None:
            return together
        return torch.cat([self._compute(tile) for tile in batch.split(1)])

    def _try_together(self, batch: Tensor) -> Tensor | None:
        """Return a batch's result, or None. A model promises to work only on single tiles."""
        verdicts = _batches_alike.setdefault(self._model, {})
        kind = (batch.shape[1:], batch.device, self._half)
        if verdicts.get(kind) is False:
            return None
        tolerance = _HALF_TOLERANCE if self._half else _BATCH_TOLERANCE
        cards = [] if batch.device.type == "cpu" else [batch.device]
        try:
            # A model that draws noise fails the check, and must then draw as if it was not made.
            with torch.random.fork_rng(cards, device_type=batch.device.type):
                together = self._compute(batch)
                if kind not in verdicts:
                    verdicts[kind] = _agree(together[-1:], self._compute(batch[-1:]), tolerance)
        except Exception:  # memory, most likely. A real fault is met again, tile by tile.
            verdicts[kind] = False
        return together if verdicts[kind] else None

    def _compute(self, batch: Tensor) -> Tensor:
        if self._half:
            with torch.autocast(batch.device.type, torch.float16):
                result = self._upscale(batch).float()
            if result.isfinite().all():
                return result
        return self._upscale(batch)
