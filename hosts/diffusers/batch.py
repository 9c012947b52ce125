"""Cuts a diffusers model's call into shares of its batch, and joins their results."""

from collections.abc import Sequence
from typing import Any

from ...core.base.shards import Span
from ...core.parallel import batch
from .arguments import Arguments, first_tensor

_PER_SAMPLE_LISTS = (
    "x",
    "cap_feats",
    "siglip_feats",
    "image_noise_mask",
    "img_shapes",
    "txt_seq_lens",
)
"""The arguments that may be lists with an item for each sample."""
_POSITION_IDS = ("img_ids", "txt_ids")
"""The arguments that have no batch axis when they are `[tokens, axes]`."""
_NEVER_BATCHED = ("image_rotary_emb", "rope_interpolation_scale")


def samples_in(kwargs: Arguments) -> int:
    """Return the batch size of a call."""
    if isinstance(kwargs.get("x"), list):
        return len(kwargs["x"])
    return len(first_tensor(kwargs))


def share(kwargs: Arguments, span: Span) -> dict[str, Any]:
    """Return a call's arguments for the samples in `span`."""
    samples = samples_in(kwargs)
    return {name: _share_of(name, value, samples, span) for name, value in kwargs.items()}


def _share_of(name: str, value: Any, samples: int, span: Span) -> Any:
    if name in _PER_SAMPLE_LISTS and isinstance(value, list):
        return value[slice(*span)] if len(value) == samples else value
    if name in _NEVER_BATCHED:
        return value
    if name in _POSITION_IDS and getattr(value, "ndim", 0) == 2:
        return value
    return batch.take_batch_share(value, samples, 1, span)


def joined(outputs: Sequence[Any]) -> Any:
    """Return the output for the whole batch, given the outputs for its shares.

    An output is a tuple or one of diffusers' output classes. Its first item is a tensor, or a list
    with a tensor for each sample.
    """
    first_output = outputs[0]
    if len(outputs) == 1 or not isinstance(first_output[0], list):
        return batch.join_batch_shares(outputs, 1)
    samples = []
    for output in outputs:
        samples.extend(output[0])
    if isinstance(first_output, tuple):
        return (samples,)
    return type(first_output)(samples)
