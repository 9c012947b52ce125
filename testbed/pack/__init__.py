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


def _noise(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


class RigText:
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": dict.fromkeys(("seed", "tokens", "width"), ("INT", {}))}

    def run(self, seed: int, tokens: int, width: int) -> tuple[Any]:
        return ([[_noise(seed, 1, tokens, width), {"pooled_output": _noise(seed, 1, 768)}]],)


class RigLatent:
    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"shape": ("STRING", {}), "scale": ("FLOAT", {}), "nonce": ("STRING", {})}
        }

    def run(self, shape: str, scale: float, nonce: str) -> tuple[Any]:
        return ({"samples": scale * _noise(0, *map(int, shape.split()))},)


class RigPixels:
    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"shape": ("STRING", {}), "nonce": ("STRING", {})}}

    def run(self, shape: str, nonce: str) -> tuple[Any]:
        return (_noise(0, *map(int, shape.split()), 3).sigmoid(),)


class RigFresh:
    """Has all that follows it run again."""

    RETURN_TYPES, FUNCTION = ("*",), "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {}), "nonce": ("STRING", {})}}

    def run(self, value: Any, nonce: str) -> tuple[Any]:
        return (value,)


class RigPatchBlocks:
    """Wraps every attention, as a pack does that declares nothing about its code."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"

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
    """What was added since the last call. On a CPU it needs Linux."""

    def memory() -> list[int]:
        if torch.cuda.is_available():
            return [torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()]
        return [
            1024 * int(size)
            for size in re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text())
        ]

    most, start = memory()[0], getattr(sys, "rig_memory", 0)
    torch.cuda.reset_peak_memory_stats() if torch.cuda.is_available() else Path(
        "/proc/self/clear_refs"
    ).write_text("5")
    vars(sys)["rig_memory"] = memory()[1]
    return most - start


class RigPeaks:
    """Of ComfyUI's process, then of each rank."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {})}}

    def run(self, value: Any) -> dict[str, Any]:
        pool = next(
            module.POOL
            for name, module in sys.modules.items()
            if name.endswith(".hosts.comfy.ranks.pool")
        )
        return {
            "ui": {
                "peaks": [_peak(), *pool.call(dict.fromkeys(pool.workers, (_peak,)), lambda: None)]
            }
        }


class RigClock:
    """Adds up the time inside a Wan's blocks, below any layer of ours. The next RigSave tells it."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
    seconds = 0.0

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model: Any) -> tuple[Any]:
        def now() -> float:
            torch.cuda.synchronize() if torch.cuda.is_available() else None
            return time.perf_counter()

        def clocked(forward: Any, *args: Any, **kwargs: Any) -> Any:
            start, output = now(), forward(*args, **kwargs)
            RigClock.seconds += now() - start
            return output

        model = model.clone()
        for index, block in enumerate(model.get_model_object("diffusion_model").blocks):
            forward = partial(clocked, type(block).forward, block)
            model.add_object_patch(f"diffusion_model.blocks.{index}.forward", forward)
        return (model,)


class RigStopwatch:
    """Times the sampler's call. With one on either side of a node, the next RigSave tells what that node added."""

    RETURN_TYPES, FUNCTION = ("MODEL",), "run"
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


class RigSave:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {"required": {"value": ("*", {})}}

    def run(self, value: Any) -> dict[str, Any]:
        path = Path(folder_paths.get_output_directory(), f"{uuid.uuid4().hex}.pt")
        path.parent.mkdir(exist_ok=True)
        if isinstance(value, list):  # a conditioning, with all that it holds
            parts = (
                one
                for text, extras in value
                for one in (text, *extras.values())
                if torch.is_tensor(one)
            )
            value = torch.cat([part.flatten().float() for part in parts])
        tensor = value["samples"] if isinstance(value, dict) else value
        torch.save(
            torch.cat([part.flatten() for part in tensor.unbind()]) if tensor.is_nested else tensor,
            path,
        )
        seconds, RigClock.seconds = RigClock.seconds, 0.0
        added, RigStopwatch.seconds = RigStopwatch.seconds, 0.0
        return {"ui": {"saved": [str(path)], "in_blocks": [seconds], "added": [added]}}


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
    )
}
