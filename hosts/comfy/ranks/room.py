"""What ComfyUI's process and its ranks must know of each other's memory: on the cards, and pinned in RAM."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from comfy import model_management

from ....core.comm.cards import CONTEXT
from ....core.workers.worker import Worker

PINNED = "pinned"
"""A rank's usage has its pinned RAM under this key, beside each model's bytes on the card."""
PINNED_BUDGET = model_management.MAX_PINNED_MEMORY
"""The machine's."""
_FIRST_WORK = 1 << 30  # NCCL's buffers, and the planner's measurements
_held: list[Callable[[torch.device], float]] = []


def make_room(devices: Sequence[str]) -> None:
    """For a rank on each, before it uses its card. The text encoder may have filled that."""
    for device, ranks in Counter(devices).items():
        if device.startswith(("cuda", "xpu")) and "/" not in device:
            model_management.free_memory(ranks * (CONTEXT + _FIRST_WORK), torch.device(device))


def pin_at_most(size: float) -> None:
    if PINNED_BUDGET > 0:
        model_management.MAX_PINNED_MEMORY = max(size, 1)
        if hasattr(model_management, "ensure_pin_registerable"):
            model_management.ensure_pin_registerable(0)


def take_pins_back(workers: Sequence[Worker]) -> None:
    """Let ComfyUI pin all that these ranks have not, as it may between runs."""
    pin_at_most(
        PINNED_BUDGET - sum(worker.usage.get(PINNED, 0) for worker in workers if not worker.seat)
    )


def weights_of(worker: Worker) -> int:
    """Return the bytes that a rank's models take on its device."""
    return sum(size for key, size in worker.usage.items() if key != PINNED)


def loaded_on(device: torch.device) -> float:
    """By this process's models, and in the host's by the ranks' too."""
    models = (one.model for one in model_management.current_loaded_models if one.device == device)
    return float(sum(model.loaded_size() for model in models if model is not None))


def count_others(others: Callable[[torch.device], float]) -> None:
    """On Windows a card's free memory leaves out what other processes hold. `others` is what `loaded_on` lacks."""
    if model_management.WINDOWS or model_management.is_wsl():
        _held[:] = [others]
        _cap_free_memory()


@cache
def _cap_free_memory() -> None:
    """A cap counts nothing twice where the driver does know."""
    stock = model_management.get_free_memory

    def get_free_memory(dev: Any = None, torch_free_too: bool = False) -> Any:
        device = model_management.get_torch_device() if dev is None else torch.device(dev)
        free, in_torch = stock(dev, True)
        if device.type != "cpu" and (others := _held[0](device)):
            free = max(
                min(free, model_management.get_total_memory(device) - loaded_on(device) - others), 0
            )
        return (free, in_torch) if torch_free_too else free

    model_management.get_free_memory = get_free_memory
