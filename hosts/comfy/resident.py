"""A model that lives on ranks, as the host sees it."""

import itertools
import weakref
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from comfy import model_management
from comfy.model_patcher import ModelPatcher

from ...core.workers.pool import RankError, Worker
from ...core.workers.wire import CannotSend, pack
from . import loading
from .ranks import POOL, poll

_DTYPE_FLAGS = {"float64": "fp64", "float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_DTYPE_FLAGS |= {f"float8_{kind}": f"fp8_{kind}" for kind in ("e4m3fn", "e5m2", "e8m0fnu")}
_keys = itertools.count()
_residents: "weakref.WeakKeyDictionary[torch.nn.Module, Resident]" = weakref.WeakKeyDictionary()


class ModelOnRanks(torch.nn.Module):
    """Its name is what ComfyUI's log shows."""


class Proxy(ModelPatcher):  # type: ignore[misc]
    """Stands in ComfyUI's list of loaded models for what the ranks hold on one device.

    So ComfyUI makes room there before they load, and they give way when it needs room or is told to unload.
    """

    def __init__(self, key: int, device: str) -> None:
        super().__init__(ModelOnRanks(), torch.device(device), torch.device("cpu"))
        self._key = key

    def current_loaded_device(self) -> Any:
        return self.load_device

    def loaded_size(self) -> int:
        return sum(worker.notes["usage"][self._key] for worker in self._holders())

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
        here = [worker for worker in POOL.workers if worker.device == str(self.load_device)]
        return [worker for worker in here if self._key in worker.notes.get("usage", ())]

    def _unload(self, size: float | None) -> None:
        if workers := self._holders():
            with suppress(RankError):  # the pool has then closed, which frees the memory too
                usages = POOL.call(dict.fromkeys(workers, (loading.unload, self._key, size)), lambda: None)
                for worker, usage in zip(workers, usages, strict=True):
                    worker.notes["usage"] = usage


class Resident:
    """Ranks keep a model for as long as the host keeps its own."""

    def __init__(self) -> None:
        self.key = next(_keys)
        self._proxies: dict[str, Proxy] = {}

    @staticmethod
    def of(patcher: ModelPatcher) -> "Resident":
        if patcher.model not in _residents:
            resident = _residents[patcher.model] = Resident()
            weakref.finalize(patcher.model, _forget, resident.key).atexit = False
        return _residents[patcher.model]

    def proxies(self, patcher: ModelPatcher, workers: Sequence[Worker]) -> list[Proxy]:
        """What to give `load_models_gpu` before `load`."""
        counts = Counter(worker.device for worker in workers)
        for device, count in counts.items():
            if device not in self._proxies:
                self._proxies[device] = Proxy(self.key, device)
            proxy = self._proxies[device]
            proxy.size = max(count * patcher.model_size(), proxy.loaded_size())
        return [self._proxies[device] for device in counts]

    def send(self, patcher: ModelPatcher, workers: Sequence[Worker], dtype: Any, part: str) -> None:
        """Reads the file on ranks that lack the model, and sends the weight patches to those that lack them.

        `part` is `unet` or `vae`, as in ComfyUI's precision flags.
        """
        may_cast = part == "unet" and patcher.get_model_object("manual_cast_dtype") is not None
        version = patcher.patches_uuid, patcher.force_cast_weights, may_cast
        flag = f"{_DTYPE_FLAGS[str(dtype).removeprefix('torch.')]}_{part}"
        read = loading.read, self.key, patcher.cached_patcher_init, flag
        patch = loading.patch, self.key, patcher.patches, *version
        new = [worker for worker in workers if self.key not in worker.notes]
        stale = [worker for worker in workers if worker.notes.get(self.key) != version]
        try:
            if stale:
                pack((read, patch), (ModelPatcher,))
        except CannotSend as error:
            raise CannotSend(f"its loader or its weight patches can't be sent to ranks ({error})") from error

        for worker in stale:  # a cancel from here on leaves the rank's patches unknown
            if worker not in new:
                worker.notes[self.key] = None
        POOL.call(dict.fromkeys(new, read), poll)
        for worker in new:
            worker.notes[self.key] = None
        POOL.call(dict.fromkeys(stale, patch), poll)
        for worker in stale:
            worker.notes[self.key] = version

    def load(self, workers: Sequence[Worker], memory: float, least_memory: float) -> float:
        """Puts the weights on the devices, and returns the bytes that the tightest rank has left."""
        sharing = Counter(worker.device for worker in workers)
        pinned = model_management.MAX_PINNED_MEMORY / (len(POOL.workers) + 1)
        waiting, free = list(workers), {}
        while waiting:  # ranks on one card load in turn, so that each sees what the last has taken
            turn = list({w if w.device == "cpu" else w.device: w for w in waiting}.values())
            waiting = [worker for worker in waiting if worker not in turn]
            jobs = {}
            for worker in turn:
                worker.notes.setdefault("usage", {}).setdefault(self.key, 0)  # so that it unloads after a cancel too
                count = sharing[worker.device]
                jobs[worker] = loading.load, self.key, memory * count, least_memory * count, pinned
            for worker, (usage, room) in zip(turn, POOL.call(jobs, poll), strict=True):
                worker.notes["usage"], free[worker.device] = usage, room / sharing[worker.device]
        return float(min(free.values()))


def _forget(key: int) -> None:
    POOL.tell(list(POOL.workers), loading.drop, key)


def leave_device(patcher: ModelPatcher) -> None:
    """Takes the host's own weights off its card, where an earlier run or `--highvram` put them."""
    model_management.unload_model_and_clones(patcher, unload_additional_models=False, all_devices=True)
    if patcher.offload_device.type != "cpu":
        patcher.model.to("cpu")
        patcher.model.device = torch.device("cpu")
        model_management.soft_empty_cache()


def finish(workers: Sequence[Worker]) -> None:
    POOL.tell(workers, loading.tidy)
    POOL.rest()
