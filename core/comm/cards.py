"""This machine's devices, as torch sees them. Asking makes no context on a card."""

import os
import string
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import psutil
import torch
from torch import Tensor

from ..base.torch_private import tree_map_only
from .devices import machine_of, on_its_machine
from .hardware import USABLE

SOLE_CARD = "BLOCKSTRIDE_SOLE_CARD"
"""This variable is set in a rank that is shown only its own card."""
CONTEXT = 512 << 20
"""What a process takes of a card beside its weights."""
_MOSTLY_FREE = 0.75  # a desktop takes less than the rest
_may_pin = True


def _make() -> str:
    return str(getattr(torch.accelerator.current_accelerator(), "type", "cuda"))


def gpus() -> list[str]:
    return (
        [f"{_make()}:{at}" for at in range(torch.accelerator.device_count())]
        if _make() in ("cuda", "xpu")
        else []
    )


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
    return float(
        psutil.virtual_memory().total
        if on_its_machine(device) == "cpu"
        else properties(device).total_memory
    )


@cache
def identity(device: torch.device) -> str:
    """Return a name that tells this card from any other, whatever its index."""
    if device.type not in ("cuda", "xpu"):
        return device.type
    card = torch.get_device_module(device).get_device_properties(device)
    return f"{card.name} {getattr(card, 'uuid', device)}"


def free_memory(device: str) -> float:
    """Return the bytes that no process uses. Unlike the other questions here, this makes a context on the card."""
    own = own_device(device)
    try:
        return float(torch.get_device_module(own).mem_get_info(own)[0])
    except (
        RuntimeError
    ):  # there is no room even for the context, or another process has the card to itself
        return 0


def is_supported(device: str) -> bool:
    """Return whether this build of torch has kernels that run on the card."""
    builds = torch.cuda.get_arch_list() if own_device(device).type == "cuda" else []
    if not builds:
        return True
    card = properties(device)
    if torch.version.hip:
        return card.gcnArchName.partition(":")[0] in builds or any(
            "generic" in build for build in builds
        )
    for build in builds:
        kind, _, number = build.rstrip(string.ascii_lowercase).partition("_")
        major, minor = divmod(int(number), 10)
        is_source = kind == "compute"  # the driver compiles that for any later card
        if (major, minor) <= (card.major, card.minor) and (is_source or major == card.major):
            return True
    return False


def why_unusable(
    device: str, needed: float, available: Callable[[str], float] = free_memory
) -> str:
    """Return why a rank that needs so many bytes should not start on this device, or nothing if it may."""
    if device == "cpu" or machine_of(device):
        return ""
    if not is_supported(device):
        return "this build of torch does not support it"
    total = memory(device)
    left = available(device)
    if left < min(needed + CONTEXT, _MOSTLY_FREE * total):
        return f"other programs hold {(total - left) / 2**30:.1f} of its {total / 2**30:.0f} GB"
    return ""


def has_dtype(device: str | torch.device, dtype: torch.dtype) -> bool:
    """NVIDIA's cards before Ampere only emulate bf16."""
    own = own_device(device) if isinstance(device, str) else device
    is_nvidia = own.type == "cuda" and not torch.version.hip
    return not (
        dtype == torch.bfloat16 and is_nvidia and torch.cuda.get_device_properties(own).major < 8
    )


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
