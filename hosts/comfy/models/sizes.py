"""How large a hidden state and a block cache will be, as far as can be told before the model runs."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from ....core.blocks.family import Family
from ....core.blocks.seam import wrapped
from ....core.cache.forecast import POINTS
from ....core.cache.settings import BlockSettings, DBPruneSettings

_PADDED_TEXT = {"Flux2": 512}


def repeated_blocks(transformer: nn.Module, family: Family | None) -> list[nn.Module]:
    """With no record, the longest list is the best guess."""
    if family:
        return [block for _, block in family.blocks(transformer)]
    return max(
        (list(child) for child in transformer.modules() if isinstance(child, nn.ModuleList)), key=len, default=[]
    )


def _patch(transformer: nn.Module) -> tuple[int, ...]:
    patch = getattr(transformer, "patch_size", None) or getattr(transformer, "patch", 1)
    return (patch, patch) if isinstance(patch, int) else tuple(patch)


def token_grid(transformer: nn.Module, shape: Sequence[int]) -> tuple[int, ...]:
    """The tokens of a latent along time, if it has that, and height and width."""
    patch = (1, 1, 1, *_patch(transformer))[-len(shape[2:]) :]
    return tuple(-(-length // step) for length, step in zip(shape[2:], patch, strict=True))


def _width(blocks: Sequence[nn.Module]) -> int:
    """What most of their layers take in."""
    widths: Counter[Any] = Counter(
        m.in_features for block in blocks for m in block.modules() if hasattr(m, "in_features")
    )
    return int(max(widths, key=widths.__getitem__, default=0))


def attention_width(transformer: nn.Module, family: Family | None) -> int:
    """Of all heads together, which is not the tokens' own in every model."""
    for stage, block in family.blocks(transformer)[:1] if family else ():
        layers: dict[str, Any] = dict(block.named_modules())
        paths = (f"{part.module}.{part.closes[0]}".lstrip(".") for part in stage.parts if part.heads)
        return next((layers[path].in_features for path in paths if path in layers), None) or _width([block])
    return 0


def hidden_state(model: Any, blocks: Sequence[nn.Module], shapes: Sequence[Any], cond: Any) -> tuple[float, int]:
    """One sample's tokens, and their width."""
    area = math.prod(_patch(model.diffusion_model))
    references = sum(math.prod(latent.shape[2:]) for latent in cond.get("reference_latents") or ())
    text = cond["cross_attn"].shape[-2] if cond.get("cross_attn") is not None else 0
    text = max(text, _PADDED_TEXT.get(type(model).__name__, 0))
    tokens = (sum(math.prod(shape[2:]) for shape in shapes) + references) / area + text
    return tokens, _width(blocks)


def reserving(model: nn.Module, size: float) -> AbstractContextManager[None]:
    """Adds so many bytes to what ComfyUI expects the model's work to need."""
    return wrapped(model, lambda stock, *args, **kwargs: stock(*args, **kwargs) + size, "memory_required")


def footprint(
    settings: BlockSettings, model: Any, family: Family | None, shapes: Sequence[Sequence[int]], conds: Sequence[Any]
) -> float:
    """In bytes, for the conditionings that will run. It includes the copy that a call works on."""
    if not conds:
        return 0
    blocks, points = repeated_blocks(model.diffusion_model, family), POINTS[settings.forecast]
    numbers = [shapes[0][0] * math.prod(hidden_state(model, blocks, shapes, cond)) for cond in conds]
    states: list[float] = [count * model.get_dtype_inference().itemsize for count in numbers]
    if settings.store == "ram":
        return (points + 1) * max(states)
    if isinstance(settings, DBPruneSettings):
        every = len(blocks) * (points * sum(states) + max(states) / settings.subsample)
        return min(every, settings.memory_gb * 2**30) + max(states)
    return points * sum(states) * (1 if family else 2) + (1 + 1 / settings.subsample) * max(states)
