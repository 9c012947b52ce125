"""Lets ComfyUI's memory management see and reach what the ranks hold."""

from contextlib import suppress
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ....core.base.errors import RankError
from ....core.comm.cards import CONTEXT_BYTES
from ....core.comm.devices import machine_of
from ....core.workers.worker import Worker
from . import memory_accounting, model_jobs
from .pool import POOL


class ModelOnRanks(torch.nn.Module):
    """An empty module, whose name is what ComfyUI's log shows."""


class Proxy(ModelPatcher):  # type: ignore[misc]
    """Stands in ComfyUI's list of loaded models for what the ranks hold of a model on one device.

    So ComfyUI frees memory there before they load, and they give way when it needs memory or is
    told to unload. Another machine's device is listed with ComfyUI's own, and takes none of its
    memory.
    """

    def __init__(self, key: int, device: str) -> None:
        self._key = key
        self._device = device
        self._is_remote = bool(machine_of(device))
        if self._is_remote:
            load_device = model_management.get_torch_device()
        else:
            load_device = torch.device(device)
        super().__init__(ModelOnRanks(), load_device, torch.device("cpu"))
        memory_accounting.count_other_processes(_context_memory)

    def current_loaded_device(self) -> Any:
        return self.load_device

    def loaded_size(self) -> int:
        if self._is_remote:
            return 0
        return sum(worker.usage.get(self._key, 0) for worker in self._holders())

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(
        self, device_to: torch.device, memory_to_free: float = 0, **kwargs: Any
    ) -> int:
        size_before = self.loaded_size()
        self._unload(memory_to_free / max(len(self._holders()), 1))
        return size_before - self.loaded_size()

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # False comes with every ordinary reload
            self._unload(None)
        return self.model

    def _holders(self) -> list[Worker]:
        """Return the ranks on this device that hold the model."""
        return [
            worker
            for worker in POOL.workers
            if worker.device == self._device and self._key in worker.usage
        ]

    def _unload(self, size: float | None) -> None:
        """Have each holder unload `size` bytes of the model, or all. No interrupt stops this."""
        workers = self._holders()
        if workers:
            job = (model_jobs.unload, self._key, size)
            with suppress(RankError):  # the pool has then closed, which frees the memory too
                POOL.call(dict.fromkeys(workers, job), lambda: None)
        memory_accounting.reclaim_pinned_budget(POOL.workers)


def _context_memory(device: torch.device) -> int:
    """Return the bytes that the contexts of the ranks on a card take."""
    return CONTEXT_BYTES * sum(worker.device == str(device) for worker in POOL.workers)


def memory_held_by_others(worker: Worker) -> float:
    """Return the bytes of a rank's card that ComfyUI's process and other ranks hold."""
    if worker.remote_device or worker.device == "cpu":
        return 0
    device = torch.device(worker.device)
    other_weights = memory_accounting.loaded_on(device) - memory_accounting.loaded_by(worker)
    return max(other_weights, 0) + _context_memory(device)
