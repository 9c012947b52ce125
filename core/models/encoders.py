"""Finds the blocks of a text encoder that ranks can share."""

from collections.abc import Callable, Sequence

from torch import nn

from ..base.errors import CannotSend
from .layers import size_of
from .spec import ModelSpec, Part, Stage


def encoder_spec(
    model: nn.Module, parts_of: Callable[[nn.Module], Sequence[Part] | None], smallest_gb: float
) -> ModelSpec:
    """A stage for each list whose blocks have known parts. Raises `CannotSend` if it has none, or only small ones."""
    lists = {
        path: one
        for path, one in model.named_modules()
        if isinstance(one, nn.ModuleList) and len(one)
    }
    known = {path: parts for path, one in lists.items() if (parts := parts_of(one[0]))}
    if not known:
        raise CannotSend("it is no T5 encoder, Llama, Qwen, Gemma or Mistral")
    if (size := sum(size_of(lists[path]) for path in known) / 2**30) < smallest_gb:
        raise CannotSend(f"its blocks take {size:.2f} GB, and smallest_gb is {smallest_gb:g}")
    return ModelSpec(
        "",
        ("txt",),
        [Stage(path, {"x": ("txt",)}, "x", parts=parts) for path, parts in known.items()],
    )
