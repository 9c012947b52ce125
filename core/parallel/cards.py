"""This machine's devices, as torch sees them. Asking makes no context on a card."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .devices import on_its_machine
from .planner import USABLE

SOLE_CARD = "BLOCKSTRIDE_SOLE_CARD"
"""This variable is set in a rank that is shown only its own card."""
_may_pin = True


def _make() -> str:
    return str(getattr(torch.accelerator.current_accelerator(), "type", "cuda"))


def gpus() -> list[str]:
    return [f"{_make()}:{at}" for at in range(torch.accelerator.device_count())] if _make() in ("cuda", "xpu") else []


def own_device(device: str) -> torch.device:
    """A GPU is of whatever make this machine has."""
    kind, _, index = on_its_machine(device).partition(":")
    if kind == "cpu":
        return torch.device(kind)
    return torch.device(_make(), 0 if SOLE_CARD in os.environ else int(index))


def showing_only(device: str) -> dict[str, str]:
    """Return the environment in which a new process sees no NVIDIA card but this one.

    On Windows, copies from pinned RAM can fail in a process that has used several cards.
    """
    kind, _, index = device.partition(":")
    if kind != "cuda" or torch.version.hip:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible.split(",")[int(index)].strip() if visible else index
    return {"CUDA_VISIBLE_DEVICES": card, SOLE_CARD: "1"}


def properties(gpu: str) -> Any:
    return torch.get_device_module(own := own_device(gpu)).get_device_properties(own)


def memory(device: str) -> float:
    """The total, which unlike the free memory is the same in every run."""
    return float(psutil.virtual_memory().total if on_its_machine(device) == "cpu" else properties(device).total_memory)


def has_dtype(device: str | torch.device, dtype: torch.dtype) -> bool:
    """NVIDIA's cards before Ampere only emulate bf16."""
    own = own_device(device) if isinstance(device, str) else device
    is_nvidia = own.type == "cuda" and not torch.version.hip
    return not (dtype == torch.bfloat16 and is_nvidia and torch.cuda.get_device_properties(own).major < 8)


def rooms(devices: Sequence[str], total: Callable[[str], float] = memory) -> list[float]:
    """What a rank on each may plan with."""
    return [USABLE * total(device) / devices.count(device) for device in devices]


def set_up(device: str, settings: None = None) -> None:
    """Makes it this process's current device. It is the least that a new rank needs."""
    make_current(own_device(device))


def make_current(device: torch.device) -> None:
    """Make it the current device of this thread."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def forbid_pinning() -> None:
    """Keep this process's exchanges and measurements from pinning RAM."""
    global _may_pin
    _may_pin = False


def may_pin(device: torch.device) -> bool:
    """Return whether RAM may be pinned for copies to and from this device."""
    return _may_pin and device.type == "cuda"


def pin(memory: Tensor, device: torch.device) -> bool:
    """Pins exactly this RAM, unlike torch's allocator, which rounds up and never gives back. Copies work without."""
    if not may_pin(device):
        return False
    if torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 1) == 0:
        return True
    with suppress(RuntimeError):  # CUDA reports the failure once more, at the next kernel
        torch.ones(1, device=device).add_(1).item()
    return False


@contextmanager
def pinned(memory: Tensor, device: torch.device) -> Iterator[Tensor]:
    is_pinned = pin(memory, device)
    try:
        yield memory
    finally:
        if is_pinned:
            torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


def moved(value: Any, device: torch.device) -> Any:
    """With every tensor in it on `device`."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
