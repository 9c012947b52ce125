"""What a sampling run will ask of its model, as far as can be told before it starts."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ..base.model_call import Constraints
from ..base.plan_format import Setup
from ..comm import cards
from ..models.compiled import blocks_of
from ..models.layers import is_linear, size_of
from ..models.spec import ModelSpec
from ..workers.survey import Sample

_PRODUCTS = 16  # times the width squared, at most, in a block. The rest of its weights see few tokens or none.
_PIXELS = 3  # how many times more work a weight of a convolution is than another, about as in SDXL
_STATES = 24  # hidden states that a block has at once, generously


class Workload(ABC):
    """A host sets the attributes. The methods are called only by what needs them, so any model can take Auto Cache."""

    model: nn.Module
    spec: ModelSpec | None
    why_no_spec: str
    """Why there is no family."""
    setup: Setup
    flow: bool
    device: torch.device
    dtype: torch.dtype
    batch: int
    conditionings: int
    at_once: int
    """Those of the conditionings that most steps have."""
    guided: bool
    """Whether they are one positive and one negative."""
    fingerprint: Hashable
    """Equal in two runs, also of two processes, if they have the same kinds of input and of patch."""
    constraints = Constraints()
    streams: Sequence[int] = ()
    """The lengths of video and audio, where the latent's last axis packs both."""
    windows = 1
    """The most calls that a conditioning takes in a turn. Sizes are those of one."""
    windows_move = False
    """Whether the steps cut the latent into different context windows."""
    room = math.inf
    """For `Numbering`."""
    is_unet = False
    has_cp_plan = False
    """Whether the host splits its tokens by a plan that the user has given."""
    batches_branches = False
    """Whether positive and negative may come as one batch, which `cfg` then shares."""
    mask: torch.Tensor | None = None
    """Of the latent's shape. Where it is 0, the sampler keeps the latent that it was given."""
    latent_rounding = 0.0
    """The relative precision in which the sampler keeps its latent, if that is less than fp32's."""
    moves_calls = True
    """Whether the model can be called at another latent and sigma than the sampler's."""

    @abstractmethod
    def grid(self) -> tuple[int, ...]:
        """The picture's tokens along its axes. Empty if they can't be found."""

    @abstractmethod
    def tokens(self) -> Sequence[float]:
        """Of one sample, for each conditioning."""

    @abstractmethod
    def sigma_at(self, share: float) -> float:
        """For `start_percent` and `end_percent`."""

    def drop_spec(self, why: str) -> None:
        self.spec, self.why_no_spec = (
            None,
            f"{type(self.model).__name__} does not fit its record ({why})",
        )
        for name in ("blocks", "width", "attention", "products"):
            vars(self).pop(name, None)

    def device_memory(self) -> float:
        return cards.memory(str(self.device)) if self.device.type in ("cuda", "xpu") else math.inf

    def picture_samples(self) -> int:
        return self.batch

    def activations(self) -> float:
        """The bytes that a call needs for one sample."""
        return _STATES * max(self.tokens()) * self.width * self.dtype.itemsize

    def weights(self) -> float:
        return size_of(self.model)

    def sample(self) -> Sample:
        layers: list[Any] = [
            one for block in self.blocks[:1] for one in block.modules() if is_linear(one)
        ]
        layers = [
            one
            for one in layers
            if one.in_features == self.width and not hasattr(one, "base_layer")
        ]
        return Sample(
            max(layers, key=lambda one: one.out_features, default=None),
            self.attention[1] // self.attention[0],
        )

    @cached_property
    def blocks(self) -> list[nn.Module]:
        return (
            [block for _, block in self.spec.blocks(self.model)]
            if self.spec
            else blocks_of(self.model, None)
        )

    @cached_property
    def convolutions(self) -> float:
        """Roughly, their share of the work. No split reaches them, and a UNet's see the most pixels."""
        layers = (one for one in self.model.modules() if isinstance(one, nn.modules.conv._ConvNd))
        weights = sum(
            math.prod(one.kernel_size) * one.in_channels * one.out_channels / one.groups
            for one in layers
        )
        return min(
            _PIXELS * weights / max(sum(weight.numel() for weight in self.model.parameters()), 1),
            0.9,
        )

    @cached_property
    def width(self) -> int:
        """What most of the blocks' layers take in. Where sound has about as many layers, it is the picture's."""
        layers = (
            layer
            for block in self.blocks
            for layer in block.modules()
            if hasattr(layer, "in_features")
        )
        widths = Counter[Any](layer.in_features for layer in layers)
        return int(
            max(
                (width for width in widths if widths[width] > 0.8 * max(widths.values())), default=0
            )
        )

    @cached_property
    def attention(self) -> tuple[int, int]:
        """Its heads, and the width of all together, which is not the tokens' own in every model."""
        for stage, block in self.spec.blocks(self.model)[:1] if self.spec else ():
            modules = dict(block.named_modules())
            for part in (part for part in stage.parts if part.heads and part.module in modules):
                module = modules[part.module]
                closing = dict[str, Any](module.named_modules()).get(part.closes[0])
                return getattr(module, part.heads[-1]), getattr(closing, "in_features", self.width)
        counts = (
            getattr(module, "heads", None) for block in self.blocks for module in block.modules()
        )
        return next(
            (count for count in counts if isinstance(count, int)), max(self.width // 64, 1)
        ), self.width

    @cached_property
    def products(self) -> float:
        """The weights that each token is multiplied by."""
        weights = sum(weight.numel() for block in self.blocks for weight in block.parameters())
        return min(weights, _PRODUCTS * self.width**2 * len(self.blocks))
