"""How ComfyUI's memory management sees and reaches the ranks."""

from contextlib import suppress
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ....core.base.errors import RankError
from ....core.comm.cards import CONTEXT
from ....core.comm.devices import machine_of
from ....core.workers.worker import Worker
from . import model_jobs, room
from .pool import POOL


class ModelOnRanks(torch.nn.Module):
    """Its name is what ComfyUI's log shows."""


class Proxy(ModelPatcher):  # type: ignore[misc]
    """Stands in ComfyUI's list of loaded models for what the ranks hold on one device.

    So ComfyUI makes room there before they load, and they give way when it needs room or is told to unload. Another
    machine's device is listed with ComfyUI's own, and takes no room there.
    """

    def __init__(self, key: int, device: str) -> None:
        self._key, self._device, self.remote = key, device, bool(machine_of(device))
        load_device = model_management.get_torch_device() if self.remote else torch.device(device)
        super().__init__(ModelOnRanks(), load_device, torch.device("cpu"))
        room.count_others(_contexts)

    def current_loaded_device(self) -> Any:
        return self.load_device

    def loaded_size(self) -> int:
        return (
            0 if self.remote else sum(worker.usage.get(self._key, 0) for worker in self._holders())
        )

    def partially_load(self, *args: Any, **kwargs: Any) -> int:
        return 0

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, **kwargs: Any) -> int:
        before = self.loaded_size()
        self._unload(memory_to_free / max(len(self._holders()), 1))
        return before - self.loaded_size()

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # False comes with every ordinary reload
            self._unload(None)
        return self.model

    def _holders(self) -> list[Worker]:
        here = [worker for worker in POOL.workers if worker.device == self._device]
        return [worker for worker in here if self._key in worker.usage]

    def _unload(self, size: float | None) -> None:
        if workers := self._holders():
            with suppress(RankError):  # the pool has then closed, which frees the memory too
                POOL.call(
                    dict.fromkeys(workers, (model_jobs.unload, self._key, size)), lambda: None
                )
        room.take_pins_back(POOL.workers)


def _contexts(device: torch.device) -> int:
    return CONTEXT * sum(worker.device == str(device) for worker in POOL.workers)


def held_beside(worker: Worker) -> float:
    """The bytes of its card that ComfyUI's process and other ranks hold."""
    if worker.seat or worker.device == "cpu":
        return 0
    device = torch.device(worker.device)
    return max(room.loaded_on(device) - room.weights_of(worker), 0) + _contexts(device)
