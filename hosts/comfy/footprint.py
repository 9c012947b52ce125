"""How much of the device a block cache will take, as far as can be told before the model runs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn

from ...core.blocks.family import Family
from ...core.cache.forecast import POINTS
from ...core.cache.settings import BlockSettings, DBPruneSettings

_PADDED_TEXT = {"Flux2": 512}


def _state_bytes(model: Any, blocks: Sequence[nn.Module], shapes: Sequence[Sequence[int]], cond: Any) -> float:
    """One hidden state. Its width is what most of the blocks' layers take in."""
    widths: Counter[Any] = Counter(
        m.in_features for block in blocks for m in block.modules() if hasattr(m, "in_features")
    )
    transformer = model.diffusion_model
    patch = getattr(transformer, "patch_size", None) or getattr(transformer, "patch", 1)
    area = patch**2 if isinstance(patch, int) else math.prod(patch)
    references = sum(math.prod(latent.shape[2:]) for latent in cond.get("reference_latents") or ())
    text = cond["cross_attn"].shape[-2] if cond.get("cross_attn") is not None else 0
    text = max(text, _PADDED_TEXT.get(type(model).__name__, 0))
    tokens = (sum(math.prod(shape[2:]) for shape in shapes) + references) / area + text
    width = max(widths, key=widths.__getitem__, default=0)
    return float(shapes[0][0] * tokens * width * model.get_dtype_inference().itemsize)


def footprint(
    settings: BlockSettings, model: Any, family: Family | None, shapes: Sequence[Sequence[int]], conds: Sequence[Any]
) -> float:
    """In bytes, for the conditionings that will run. It includes the copy that a call works on."""
    if not conds:
        return 0
    transformer, points = model.diffusion_model, POINTS[settings.forecast]
    lists = [list(child) for child in transformer.modules() if isinstance(child, nn.ModuleList)]
    blocks = [block for _, block in family.blocks(transformer)] if family else max(lists, key=len, default=[])
    states = [_state_bytes(model, blocks, shapes, cond) for cond in conds]
    if settings.store == "ram":
        return (points + 1) * max(states)
    if isinstance(settings, DBPruneSettings):
        every = len(blocks) * (points * sum(states) + max(states) / settings.subsample)
        return min(every, settings.memory_gb * 2**30) + max(states)
    return points * sum(states) * (1 if family else 2) + (1 + 1 / settings.subsample) * max(states)
