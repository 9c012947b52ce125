"""Tells ComfyUI's process and its ranks of each other's memory, on the cards and pinned in RAM."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

import torch
from comfy import model_management

from ....core.comm.cards import CONTEXT_BYTES
from ....core.workers.worker import Worker
from .. import compat

PINNED = "pinned"
"""A rank's usage has its pinned RAM under this key, beside each model's bytes on the card."""
PINNED_BUDGET = model_management.MAX_PINNED_MEMORY
"""The bytes that all processes of this machine may pin together."""

_STARTUP_BYTES = 1 << 30  # for NCCL's buffers, and the planner's measurements
_held_by_others: Callable[[torch.device], float] | None = None
"""The function that `count_other_processes` was last given."""


def free_memory_for_ranks(devices: Sequence[str]) -> None:
    """Free the memory that a rank needs to start on each device. A text encoder may fill it."""
    for device, rank_count in Counter(devices).items():
        is_local_card = device.startswith(("cuda", "xpu")) and "/" not in device
        if is_local_card:
            needed = rank_count * (CONTEXT_BYTES + _STARTUP_BYTES)
            model_management.free_memory(needed, torch.device(device))


def limit_pinned_memory(size: float) -> None:
    """Let this process pin at most `size` bytes, unless pinning is off."""
    if PINNED_BUDGET > 0:
        model_management.MAX_PINNED_MEMORY = max(size, 1)
        if hasattr(model_management, "ensure_pin_registerable"):
            model_management.ensure_pin_registerable(0)


def reclaim_pinned_budget(workers: Sequence[Worker]) -> None:
    """Let ComfyUI pin all that these ranks have not, as it may between runs."""
    pinned_by_ranks = sum(
        worker.usage.get(PINNED, 0) for worker in workers if not worker.remote_device
    )
    limit_pinned_memory(PINNED_BUDGET - pinned_by_ranks)


def loaded_by(worker: Worker) -> int:
    """Return the bytes that a rank's models take on its device."""
    return sum(size for key, size in worker.usage.items() if key != PINNED)


def loaded_on(device: torch.device) -> float:
    """Return the bytes of this process's models on a device. In the host, the ranks' count too."""
    entries = model_management.current_loaded_models
    models = (entry.model for entry in entries if entry.device == device)
    return float(sum(model.loaded_size() for model in models if model is not None))


def count_other_processes(held_by_others: Callable[[torch.device], float]) -> None:
    """Have ComfyUI subtract what other processes hold of a card, which Windows does not do.

    `held_by_others` gives the bytes that `loaded_on` lacks.
    """
    global _held_by_others
    if model_management.WINDOWS or model_management.is_wsl():
        _held_by_others = held_by_others
        _cap_free_memory()


@cache  # once is enough
def _cap_free_memory() -> None:
    """Cap the free memory. Unlike a subtraction, that counts nothing twice if the driver knows."""
    compat.cap_free_memory(_most_free_memory)


def _most_free_memory(device: torch.device) -> float | None:
    """Return the most bytes that can be free on a card, or None if no other process uses it."""
    if device.type == "cpu" or _held_by_others is None:
        return None
    others = _held_by_others(device)
    if not others:
        return None
    return float(model_management.get_total_memory(device) - loaded_on(device) - others)
