"""Cuts a diffusers model's call into shares of its batch, and joins their results."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.base.shards import Span
from ...core.parallel import batch
from .specs import first_tensor

_LISTS = (
    "x",
    "cap_feats",
    "siglip_feats",
    "image_noise_mask",
    "img_shapes",
    "txt_seq_lens",
)  # an item for each sample
_BY_TOKEN = "img_ids", "txt_ids"
_FOR_ALL = "image_rotary_emb", "rope_interpolation_scale"


def samples_in(kwargs: Mapping[str, Any]) -> int:
    return len(kwargs["x"] if isinstance(kwargs.get("x"), list) else first_tensor(kwargs))


def share(kwargs: Mapping[str, Any], span: Span) -> dict[str, Any]:
    samples = samples_in(kwargs)

    def own(name: str, value: Any) -> Any:
        if name in _LISTS and isinstance(value, list):
            return value[slice(*span)] if len(value) == samples else value
        if name in _FOR_ALL or (name in _BY_TOKEN and getattr(value, "ndim", 0) == 2):
            return value
        return batch.share(value, samples, 1, span)

    return {name: own(name, value) for name, value in kwargs.items()}


def joined(outputs: Sequence[Any]) -> Any:
    if len(outputs) == 1 or not isinstance(outputs[0][0], list):
        return batch.joined(outputs, 1)
    samples = [sample for output in outputs for sample in output[0]]
    return (samples,) if isinstance(outputs[0], tuple) else type(outputs[0])(samples)
