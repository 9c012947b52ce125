"""This machine's devices, as torch sees them. Asking makes no context on a card."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .devices import on_its_machine
from .planner import USABLE


def _make() -> str:
    return str(getattr(torch.accelerator.current_accelerator(), "type", "cuda"))


def gpus() -> list[str]:
    return [f"{_make()}:{at}" for at in range(torch.accelerator.device_count())] if _make() in ("cuda", "xpu") else []


def own_device(device: str) -> torch.device:
    """A GPU is of whatever make this machine has."""
    kind, _, index = on_its_machine(device).partition(":")
    return torch.device(kind) if kind == "cpu" else torch.device(_make(), int(index))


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
    if (own := own_device(device)).type != "cpu":
        torch.accelerator.set_device_index(own.index)


def wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def pin(memory: Tensor, device: torch.device) -> bool:
    """Pins exactly this RAM, unlike torch's allocator, which rounds up and never gives back. Copies work without."""
    if device.type != "cuda":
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
