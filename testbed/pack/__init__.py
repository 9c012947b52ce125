"""A node pack that supplies seeded inputs and keeps outputs at full precision."""

import re
import sys
import time
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import folder_paths
import torch

from .encoders import RigEncoder
from .queue_nodes import RigDetailer, RigSmallCard


def _noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class RigText:
    """Makes a conditioning of seeded noise."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("seed", "tokens", "width"), ("INT", {}))}

    def run(self, seed: int, tokens: int, width: int) -> tuple[Any]:
        embeddings = _noise(seed, 1, tokens, width)
        extras = {"pooled_output": _noise(seed, 1, 768)}
        return ([[embeddings, extras]],)


class RigLatent:
    """Makes a latent of seeded noise. A new nonce defeats ComfyUI's cache."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"shape": ("STRING", {}), "scale": ("FLOAT", {}), "nonce": ("STRING", {})}
        }

    def run(self, shape: str, scale: float, nonce: str) -> tuple[Any]:
        return ({"samples": scale * _noise(0, *map(int, shape.split()))},)


class RigPixels:
    """Makes an image of seeded noise. A new nonce defeats ComfyUI's cache."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"shape": ("STRING", {}), "nonce": ("STRING", {})}}

    def run(self, shape: str, nonce: str) -> tuple[Any]:
        return (_noise(0, *map(int, shape.split()), 3).sigmoid(),)


class RigFresh:
    """Passes a value on. A new nonce makes all that follows it run again."""

    RETURN_TYPES = ("*",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {}), "nonce": ("STRING", {})}}

    def run(self, value: Any, nonce: str) -> tuple[Any]:
        return (value,)


class RigPatchBlocks:
    """Wraps every attention, as a pack does that declares nothing about its code."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model: Any) -> tuple[Any]:
        def sharpened(attention: Any, query: Any, *args: Any, **kwargs: Any) -> Any:
            return attention(1.1 * query, *args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = sharpened
        return (model,)


def _peak(rank: Any = None) -> int:
    """Return how many bytes the peak memory rose above what was in use at the last call.

    On a CPU this needs Linux. Ranks are sent this function, so it keeps its state on `sys`, which
    outlives each copy of it.
    """

    def peak_and_current() -> tuple[int, int]:
        if torch.cuda.is_available():
            return torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        status = Path("/proc/self/status").read_text()
        peak_kib, current_kib = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)
        return 1024 * int(peak_kib), 1024 * int(current_kib)

    peak, _ = peak_and_current()
    baseline = getattr(sys, "rig_memory", 0)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
    _, current = peak_and_current()
    vars(sys)["rig_memory"] = current
    return peak - baseline


class RigPeaks:
    """Reports the growth of peak memory in ComfyUI's process, then in each rank."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {})}}

    def run(self, value: Any) -> dict[str, Any]:
        pool = next(
            module.POOL
            for name, module in sys.modules.items()
            if name.endswith(".hosts.comfy.ranks.pool")
        )
        host_peak = _peak()
        rank_peaks = pool.call(dict.fromkeys(pool.workers, (_peak,)), lambda: None)
        return {"ui": {"peaks": [host_peak, *rank_peaks]}}


class RigClock:
    """Adds up the time inside a Wan's blocks, below our hooks. The next RigSave reports it."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"
    seconds = 0.0

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model: Any) -> tuple[Any]:
        def now() -> float:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            return time.perf_counter()

        def clocked(forward: Any, *args: Any, **kwargs: Any) -> Any:
            start = now()
            output = forward(*args, **kwargs)
            RigClock.seconds += now() - start
            return output

        model = model.clone()
        for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
            forward = partial(clocked, type(block).forward, block)
            model.add_object_patch(f"diffusion_model.blocks.{index}.forward", forward)
        return (model,)


class RigStopwatch:
    """Times the sampler's call.

    With a stopwatch on either side of a node, the next RigSave reports the time that node added.
    """

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"
    seconds = 0.0

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {}), "is_outer": ("BOOLEAN", {})}}

    def run(self, model: Any, is_outer: bool) -> tuple[Any]:
        def timed(executor: Any, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            output = executor(*args, **kwargs)
            seconds = time.perf_counter() - start
            RigStopwatch.seconds += seconds if is_outer else -seconds
            return output

        model = model.clone()
        model.add_wrapper_with_key("outer_sample", f"stopwatch {is_outer}", timed)
        return (model,)


def _as_tensor(value: Any) -> Any:
    """Return a node's output as one tensor. One with several parts is flattened and joined."""
    if isinstance(value, list):  # a conditioning
        parts = []
        for embeddings, extras in value:
            parts += [embeddings, *extras.values()]
        return torch.cat([part.flatten().float() for part in parts if torch.is_tensor(part)])
    tensor = value["samples"] if isinstance(value, dict) else value
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.unbind()])
    return tensor


class RigSave:
    """Saves a latent, image or conditioning as one tensor, and reports and resets the timers."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {})}}

    def run(self, value: Any) -> dict[str, Any]:
        path = Path(folder_paths.get_output_directory(), f"{uuid.uuid4().hex}.pt")
        path.parent.mkdir(exist_ok=True)
        torch.save(_as_tensor(value), path)
        outputs = {
            "saved": [str(path)],
            "in_blocks": [RigClock.seconds],
            "added": [RigStopwatch.seconds],
        }
        RigClock.seconds = 0.0
        RigStopwatch.seconds = 0.0
        return {"ui": outputs}


NODE_CLASS_MAPPINGS = {
    node.__name__: node
    for node in (
        RigText,
        RigLatent,
        RigPixels,
        RigFresh,
        RigPatchBlocks,
        RigPeaks,
        RigClock,
        RigStopwatch,
        RigSave,
        RigEncoder,
        RigDetailer,
        RigSmallCard,
    )
}
