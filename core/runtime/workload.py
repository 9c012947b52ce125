"""What a sampling run will ask of its model, as far as can be told before it starts."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ..base.model_call import Constraints
from ..base.plan_format import SamplingSetup
from ..base.torch_private import AnyConvolution
from ..comm import cards
from ..models.block_lists import blocks_of
from ..models.layers import is_linear, size_of
from ..models.spec import ModelSpec
from ..workers.survey import Sample

_MAX_SQUARE_MATRICES = 16
"""A token meets at most this many `width x width` matrices' worth of weights in a block.

Any other weights of the block see few tokens or none.
"""
_CONVOLUTION_WEIGHT_COST = 3
"""How many times more work a convolution's weight is than another, about as in SDXL."""
_MAX_CONVOLUTION_SHARE = 0.9
_LIVE_HIDDEN_STATES = 24
"""A generous count of the hidden states that a block holds at once."""
_COMMON_WIDTH_SHARE = 0.8
"""A width is common if its layers are more than this fraction of the commonest width's."""
_USUAL_HEAD_WIDTH = 64


class AttentionShape(NamedTuple):
    heads: int
    width: int
    """The width of all heads together, which is not the tokens' own in every model."""


class Workload(ABC):
    """Describes one sampling run. A host's subclass sets the attributes.

    A method is called only by what needs it, so a step cache works on a model of which most of
    this can't be told.
    """

    model: nn.Module
    spec: ModelSpec | None
    why_no_spec: str
    """Why `spec` is None, as the start of a sentence."""
    setup: SamplingSetup
    flow: bool
    """Whether the model was trained by flow matching."""
    device: torch.device
    dtype: torch.dtype
    batch: int
    conditionings: int
    at_once: int
    """How many of the conditionings most steps have."""
    guided: bool
    """Whether the conditionings are one positive and one negative."""
    fingerprint: Hashable
    """Is equal for runs with the same kinds of input and of patch, even in different processes."""
    constraints = Constraints()
    streams: Sequence[int] = ()
    """The lengths of video and audio, where the latent's last axis packs both."""
    windows = 1
    """The most calls that a conditioning takes in one evaluation. All sizes are those of one."""
    windows_move = False
    """Whether the steps cut the latent into different context windows."""
    room = math.inf
    """For how many calls' stored tensors the host has planned device memory. See `Numbering`."""
    is_unet = False
    has_cp_plan = False
    """Whether the host splits the tokens itself, by a context-parallel plan of the user's."""
    batches_branches = False
    """Whether positive and negative may come as one batch, which `cfg` then shares."""
    mask: torch.Tensor | None = None
    """Has the latent's shape. Where it is 0, the sampler keeps the latent that it was given."""
    latent_rounding = 0.0
    """The relative precision in which the sampler keeps its latent, if that is less than fp32's."""
    moves_calls = True
    """Whether the model can be called at another latent and sigma than the sampler's."""

    @abstractmethod
    def grid(self) -> tuple[int, ...]:
        """Return the picture's tokens along each axis, or nothing if they can't be found."""

    @abstractmethod
    def tokens(self) -> Sequence[float]:
        """Return the number of tokens in one sample, for each conditioning."""

    @abstractmethod
    def sigma_at(self, share: float) -> float:
        """Return the sigma that a `start_percent` or an `end_percent` stands for."""

    def drop_spec(self, why: str) -> None:
        """Go on without a spec that has proved wrong, and forget what was derived from it."""
        self.spec = None
        self.why_no_spec = f"{type(self.model).__name__} does not fit its record ({why})"
        for cached_name in ("blocks", "width", "attention", "products"):
            vars(self).pop(cached_name, None)

    def device_memory(self) -> float:
        """Return the bytes that the model's card has. On any other device there is no limit."""
        if self.device.type in ("cuda", "xpu"):
            return cards.memory(str(self.device))
        return math.inf

    def picture_samples(self) -> int:
        """Return how many times the grid's tokens the picture has in one call."""
        return self.batch

    def activations(self) -> float:
        """Return the bytes that a call needs for one sample."""
        return _LIVE_HIDDEN_STATES * max(self.tokens()) * self.width * self.dtype.itemsize

    def weights(self) -> float:
        """Return the bytes of the model's weights."""
        return size_of(self.model)

    def sample(self) -> Sample:
        """Return what the planner is to time: the first block's widest layer, and a head's size."""
        layers = [
            layer
            for layer in _modules_in(self.blocks[:1])
            if is_linear(layer)
            and layer.in_features == self.width
            and not hasattr(layer, "base_layer")  # which would be a LoRA's wrapper
        ]
        widest = max(layers, key=lambda layer: layer.out_features, default=None)
        heads, attention_width = self.attention
        return Sample(widest, attention_width // heads)

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The main blocks by the spec, or without one those that inspection finds."""
        if self.spec:
            return [block for _, block in self.spec.blocks(self.model)]
        return blocks_of(self.model, None)

    @cached_property
    def convolutions(self) -> float:
        """The convolutions' rough share of the work.

        No split reaches them, and in a UNet they see the most pixels.
        """
        convolution_weights = sum(
            math.prod(layer.kernel_size) * layer.in_channels * layer.out_channels / layer.groups
            for layer in self.model.modules()
            if isinstance(layer, AnyConvolution)
        )
        all_weights = sum(weight.numel() for weight in self.model.parameters())
        share = _CONVOLUTION_WEIGHT_COST * convolution_weights / max(all_weights, 1)
        return min(share, _MAX_CONVOLUTION_SHARE)

    @cached_property
    def width(self) -> int:
        """The width that most of the blocks' layers take in.

        Where sound has about as many layers as the picture, it is the larger, the picture's.
        """
        layer_counts = Counter(
            layer.in_features for layer in _modules_in(self.blocks) if hasattr(layer, "in_features")
        )
        if not layer_counts:
            return 0
        threshold = _COMMON_WIDTH_SHARE * max(layer_counts.values())
        return int(max(width for width, count in layer_counts.items() if count > threshold))

    @cached_property
    def attention(self) -> AttentionShape:
        """The shape of the blocks' attention: by the spec, by inspection, or else a guess."""
        by_spec = self._attention_by_spec()
        if by_spec:
            return by_spec
        for module in _modules_in(self.blocks):
            heads = getattr(module, "heads", None)
            if isinstance(heads, int):
                return AttentionShape(heads, self.width)
        return AttentionShape(max(self.width // _USUAL_HEAD_WIDTH, 1), self.width)

    def _attention_by_spec(self) -> AttentionShape | None:
        blocks = self.spec.blocks(self.model) if self.spec else []
        if not blocks:
            return None
        stage, block = blocks[0]
        modules = dict(block.named_modules())
        for part in stage.parts:
            if part.heads and part.module in modules:
                module = modules[part.module]
                output_layer = dict(module.named_modules()).get(part.closes[0])
                heads = getattr(module, part.heads[-1])
                return AttentionShape(heads, getattr(output_layer, "in_features", self.width))
        return None

    @cached_property
    def products(self) -> float:
        """The number of weights that each token is multiplied by."""
        weights = sum(weight.numel() for block in self.blocks for weight in block.parameters())
        return min(weights, _MAX_SQUARE_MATRICES * self.width**2 * len(self.blocks))


def _modules_in(blocks: Sequence[nn.Module]) -> Iterator[Any]:
    for block in blocks:
        yield from block.modules()
