"""Finds the denoisers of a pipeline, the pipeline of a denoiser, and the user's torch.compile."""

import sys
import traceback
from types import FrameType
from typing import Any, TypeAlias

from diffusers import DiffusionPipeline
from torch import nn

from ...core.base.torch_private import COMPILED_CALL_IMPL, COMPILED_ORIGINAL

Target: TypeAlias = Any
"""What the library's functions take: a diffusers pipeline, or a bare transformer."""

_DENOISER_NAMES = "transformer", "transformer_2", "unet"


def denoisers_of(target: Target) -> dict[str, nn.Module]:
    """Return the denoisers by name, as the user holds them: perhaps inside `torch.compile`."""
    if isinstance(target, nn.Module):
        return {"transformer": target}
    parts = {name: getattr(target, name, None) for name in _DENOISER_NAMES}
    return {name: part for name, part in parts.items() if isinstance(part, nn.Module)}


def uncompiled(model: Any) -> Any:
    """Return the module inside what `torch.compile` has returned, or the model itself."""
    return getattr(model, COMPILED_ORIGINAL, model)


def is_compiled_in_place(model: nn.Module) -> bool:
    """Return whether `model.compile()` has been called."""
    return bool(getattr(model, COMPILED_CALL_IMPL))


def compiled_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that are compiled in place, as by `compile_repeated_blocks`."""
    blocks: list[nn.Module] = []
    for child in model.children():
        if isinstance(child, nn.ModuleList):
            blocks += [block for block in child if vars(block).get(COMPILED_CALL_IMPL)]
    return blocks


def calling_pipeline_frame(model: nn.Module) -> FrameType | None:
    """Return the frame of the innermost running `__call__` of a pipeline that has this denoiser."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if frame.f_code.co_name != "__call__":
            continue
        pipeline = frame.f_locals.get("self")
        if isinstance(pipeline, DiffusionPipeline) and model in denoisers_of(pipeline).values():
            return frame
    return None
