"""Runs ComfyUI's real dynamic patcher on a CPU, in its own process and in each rank, with a card
that is too small.

`cpu:1` is the card. Only comfy_aimdo's buffers and CUDA's pinning are stand-ins, and they log their
bytes in the folder `RIG_CARD`, whose file `room` says how many the card has. There are no streams,
so nothing here shows timing.
"""

import ctypes
import gc
import itertools
import json
import mmap
import os
import sys
from pathlib import Path
from types import SimpleNamespace

gc.set_threshold(100_000)
PINNED_BUDGET = 6 << 20
_serials = itertools.count(1)


def log(event, size=0, **more):
    with open(Path(os.environ["RIG_CARD"], "log"), "a") as file:
        file.write(json.dumps({"pid": os.getpid(), "event": event, "bytes": size, **more}) + "\n")


def _bytes(count):
    return sys.modules["torch"].empty(count, dtype=sys.modules["torch"].uint8)


class Card:
    """A model's address range, whose pages get memory when they are first used."""

    def __init__(self, size, device):
        self.offset, self.pages = 0, {}

    def prioritize(self, *args):
        self.room = int(Path(os.environ["RIG_CARD"], "room").read_text())

    def alloc(self, size):
        self.offset += size
        return self, self.offset - size, size

    def fault(self, offset, size):
        if offset not in self.pages:
            if self.loaded_size() + size > self.room:
                return None
            self.pages[offset] = _bytes(size), next(_serials)
            log("loaded", size)
        return (ctypes.c_uint32 * 1)(self.pages[offset][1])

    def unpin(self, *args):
        pass

    def loaded_size(self):
        return sum(len(page) for page, _ in self.pages.values())

    def free_memory(self, size):
        freed = 0
        while self.pages and freed < size:
            freed += len(self.pages.pop(max(self.pages))[0])
        log("unloaded", freed)
        return freed


class Pinned:
    def __init__(self, size, prewarm=0, most=0):
        self.size, self.data = 0, _bytes(max(most, 1))

    def extend(self, size, **options):
        self.size += size
        log("pinned", size)

    def truncate(self, size, **options):
        self.size = size


class Mapped:
    def __init__(self, path):
        with open(path, "rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def get(self):
        return ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def get_file_handle(self):
        return None

    bounce = get_file_handle


def install():
    import torch
    from comfy import memory_management, model_management, model_patcher, model_prefetch, ops
    from comfy_aimdo import host_buffer, model_mmap, model_vbar
    from comfy_aimdo import torch as tensors

    card, cast, fetch = torch.device("cpu", 1), ops.cast_bias_weight, ops.cast_modules_with_vbar

    def fetching(layers, dtype, device, *args):
        stream = fetch(layers, dtype, card, *args)
        for layer in (layer for layer in layers if not layer._prefetch["resident"]):
            log(
                "fetched",
                layer._v[2],
                layer=layer.seed_key,
                most_pinned=model_management.MAX_PINNED_MEMORY,
            )
        return stream

    def queue(blocks, device, options):
        return [None, *blocks, None] if options.get("prefetch_dynamic_vbars") else None

    model_vbar.ModelVBAR, host_buffer.HostBuffer, model_mmap.ModelMMAP = Card, Pinned, Mapped
    model_vbar.vbars_analyze = model_vbar.vbars_reset_watermark_limits = lambda device=None: 0
    tensors.aimdo_to_tensor = lambda place, device: place[0].pages[place[1]][0]
    tensors.hostbuf_to_tensor = lambda buffer: buffer.data[: buffer.size]
    torch.cuda.cudart = lambda: SimpleNamespace(
        cudaHostRegister=lambda *_: 0, cudaHostUnregister=lambda *_: 0
    )
    ops.cast_modules_with_vbar, model_prefetch.make_prefetch_queue = fetching, queue
    ops.cast_bias_weight = lambda layer, *args, **kw: cast(
        layer, *args, **kw | {"device": card} if hasattr(layer, "_v") else kw
    )
    model_management.is_device_cpu = lambda device: device != card
    model_management.get_torch_device = lambda: card
    model_management.MAX_PINNED_MEMORY = PINNED_BUDGET
    model_management.PIN_PRESSURE_HYSTERESIS = model_management.REGISTERABLE_PIN_HYSTERESIS = (
        1 << 16
    )
    model_patcher.CoreModelPatcher, memory_management.aimdo_enabled = (
        model_patcher.ModelPatcherDynamic,
        True,
    )


class _Watcher:
    """Both import `comfy.sd` once their flags are set."""

    def find_spec(self, name, *_):
        if name == "comfy.sd":
            sys.meta_path.remove(self)
            install()


sys.meta_path.insert(0, _Watcher())
