"""Finds the blocks of a text encoder that ranks can share."""

from collections.abc import Callable, Sequence

from torch import nn

from ..base.errors import CannotSend
from .layers import size_of
from .spec import ModelSpec, Part, Stage

_BYTES_PER_GB = 2**30


def encoder_spec(
    model: nn.Module, parts_of: Callable[[nn.Module], Sequence[Part] | None], smallest_gb: float
) -> ModelSpec:
    """Return a spec with a stage for each list of blocks whose parts `parts_of` knows.

    Raises `CannotSend` if there is no such list, or if together they are below `smallest_gb`.
    """
    stages = []
    total_bytes = 0
    for path, module in model.named_modules():
        if not isinstance(module, nn.ModuleList) or len(module) == 0:
            continue
        parts = parts_of(module[0])
        if parts:
            stages.append(Stage(path, streams={"x": ("txt",)}, returns="x", parts=parts))
            total_bytes += size_of(module)

    if not stages:
        raise CannotSend("it is no T5 encoder, Llama, Qwen, Gemma or Mistral")
    size_gb = total_bytes / _BYTES_PER_GB
    if size_gb < smallest_gb:
        raise CannotSend(f"its blocks take {size_gb:.2f} GB, and smallest_gb is {smallest_gb:g}")
    return ModelSpec(name="", tokens=("txt",), stages=stages)
