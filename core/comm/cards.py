"""Questions about this machine's devices, as torch sees them, and pinning RAM for them.

Devices are named by strings such as `cpu`, `cuda:1` or `other-machine/cuda:0`. Unless a function
says otherwise, it creates no CUDA context, which would take memory on the card.
"""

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
from .devices import machine_of, without_machine
from .hardware import USABLE_MEMORY_SHARE

SOLE_CARD = "BLOCKSTRIDE_SOLE_CARD"
"""This environment variable is set in a rank that is shown only its own card."""
CONTEXT_BYTES = 512 << 20
"""The memory that a process takes on a card beside its weights."""

_GPU_TYPES = ("cuda", "xpu")
_GB = 2**30
_MOSTLY_FREE_SHARE = 0.75  # a desktop takes less than the rest
_AMPERE_MAJOR_VERSION = 8
_CUDA_SUCCESS = 0
_CUDA_HOST_REGISTER_PORTABLE = 1

_may_pin = True


def _accelerator_type() -> str:
    """Return the device type of this machine's GPUs, or `cuda` if it has none."""
    return str(getattr(torch.accelerator.current_accelerator(), "type", "cuda"))


def gpus() -> list[str]:
    """Return the names of this machine's GPUs."""
    device_type = _accelerator_type()
    if device_type not in _GPU_TYPES:
        return []
    return [f"{device_type}:{index}" for index in range(torch.accelerator.device_count())]


def local_device(device: str) -> torch.device:
    """Return the torch device that a name stands for in this process.

    The machine in the name is ignored, and a GPU is of whatever make this machine has.
    """
    device_type, _, index = without_machine(device).partition(":")
    if device_type == "cpu":
        return torch.device("cpu")
    if SOLE_CARD in os.environ:
        return torch.device(_accelerator_type(), 0)
    return torch.device(_accelerator_type(), int(index))


def single_card_environment(device: str) -> dict[str, str]:
    """Return the environment in which a new process sees no NVIDIA card but this one.

    On Windows, copies from pinned RAM can fail in a process that has used several cards.
    """
    device_type, _, index = device.partition(":")
    if device_type != "cuda" or torch.version.hip:
        return {}
    visible_cards = os.environ.get("CUDA_VISIBLE_DEVICES")
    card = visible_cards.split(",")[int(index)].strip() if visible_cards else index
    return {"CUDA_VISIBLE_DEVICES": card, SOLE_CARD: "1"}


def properties(gpu: str) -> Any:
    """Return torch's properties of a GPU, whose class depends on its make."""
    device = local_device(gpu)
    return torch.get_device_module(device).get_device_properties(device)


def memory(device: str) -> float:
    """Return a device's total bytes, which unlike its free bytes are the same in every run."""
    if without_machine(device) == "cpu":
        return float(psutil.virtual_memory().total)
    return float(properties(device).total_memory)


@cache
def identity(device: torch.device) -> str:
    """Return a name that tells this card from any other, whatever its index."""
    if device.type not in _GPU_TYPES:
        return device.type
    card = torch.get_device_module(device).get_device_properties(device)
    return f"{card.name} {getattr(card, 'uuid', device)}"


def free_memory(device: str) -> float:
    """Return the bytes that no process uses on a card. This creates a context there."""
    card = local_device(device)
    try:
        free_bytes, _ = torch.get_device_module(card).mem_get_info(card)
    except RuntimeError:
        # Not even the context fits, or another process has the card to itself.
        return 0
    return float(free_bytes)


def is_supported(device: str) -> bool:
    """Return whether this build of torch has kernels that run on the card."""
    if local_device(device).type != "cuda":
        return True
    architectures = torch.cuda.get_arch_list()
    if not architectures:
        return True
    card = properties(device)
    if torch.version.hip:
        is_listed = card.gcnArchName.partition(":")[0] in architectures
        return is_listed or any("generic" in architecture for architecture in architectures)
    return any(_runs_on(architecture, card.major, card.minor) for architecture in architectures)


def _runs_on(architecture: str, card_major: int, card_minor: int) -> bool:
    """Return whether code for an architecture such as `sm_90a` runs on this compute capability."""
    code_type, _, version = architecture.rstrip(string.ascii_lowercase).partition("_")
    major, minor = divmod(int(version), 10)
    if (major, minor) > (card_major, card_minor):
        return False
    is_ptx = code_type == "compute"  # the driver compiles that for any later card
    return is_ptx or major == card_major


def why_unusable(
    device: str, needed: float, available: Callable[[str], float] = free_memory
) -> str:
    """Return why a rank that needs so many bytes should not start on this device, or "" if it may.

    `available` gives a device's free bytes. By default it creates a context on the card.
    """
    if device == "cpu" or machine_of(device):
        return ""
    if not is_supported(device):
        return "this build of torch does not support it"
    total = memory(device)
    free = available(device)
    if free < min(needed + CONTEXT_BYTES, _MOSTLY_FREE_SHARE * total):
        return f"other programs hold {(total - free) / _GB:.1f} of its {total / _GB:.0f} GB"
    return ""


def has_dtype(device: str | torch.device, dtype: torch.dtype) -> bool:
    """Return whether a device computes natively in a dtype.

    NVIDIA's cards before Ampere only emulate bf16.
    """
    if isinstance(device, str):
        device = local_device(device)
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if dtype == torch.bfloat16 and is_nvidia:
        return bool(torch.cuda.get_device_properties(device).major >= _AMPERE_MAJOR_VERSION)
    return True


def usable_memory_per_rank(
    devices: Sequence[str], total: Callable[[str], float] = memory
) -> list[float]:
    """Return the bytes that each rank may plan with. Ranks on one device share it equally."""
    return [USABLE_MEMORY_SHARE * total(device) / devices.count(device) for device in devices]


def set_up(device: str, settings: None = None) -> None:
    """Make a device the current one. This is the least set-up that a new rank needs."""
    make_current(local_device(device))


def make_current(device: torch.device) -> None:
    """Make a device the current one of this thread."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(device.index)


def synchronize(device: torch.device) -> None:
    """Wait until a device has finished its kernels."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def forbid_pinning() -> None:
    """Keep this process's exchanges and measurements from pinning RAM."""
    global _may_pin
    _may_pin = False


def may_pin(device: torch.device) -> bool:
    """Return whether RAM may be pinned for copies to and from this device."""
    return _may_pin and device.type == "cuda"


def pin(buffer: Tensor, device: torch.device) -> bool:
    """Try to pin a CPU tensor's memory, and return whether that worked. Copies work either way.

    This pins exactly that RAM, unlike torch's allocator, which rounds up and never gives back.
    """
    if not may_pin(device):
        return False
    status = torch.cuda.cudart().cudaHostRegister(
        buffer.data_ptr(), buffer.nbytes, _CUDA_HOST_REGISTER_PORTABLE
    )
    if status == _CUDA_SUCCESS:
        return True
    # CUDA reports the failure once more at the next kernel, so launch one that does not matter.
    with suppress(RuntimeError):
        torch.ones(1, device=device).add_(1).item()
    return False


@contextmanager
def pinned(buffer: Tensor, device: torch.device) -> Iterator[Tensor]:
    """Keep a CPU tensor pinned within the context, if it can be."""
    is_pinned = pin(buffer, device)
    try:
        yield buffer
    finally:
        if is_pinned:
            torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


def move_tensors(value: Any, device: torch.device) -> Any:
    """Return a nested structure with every tensor in it on `device`."""
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)
