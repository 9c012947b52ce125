"""What a process that runs the model keeps for Fast Attention and compilation, during one sampling run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ....core.attention.fast import FastAttention
from ....core.attention.orders import Order
from ....core.attention.routes import Sparing
from ....core.blocks.compiled import CompileSettings
from ....core.blocks.family import Family
from ....core.blocks.seam import Layer
from ....core.parallel.sequence import Sharding
from ....core.run.savings import Saved
from ..models.attention import Overriding
from ..models.backends import OVERRIDE, Backend
from ..models.compiling import Compiling

ORDER = "blockstride_order"


class Savings:
    def __init__(
        self, model: nn.Module, family: Family | None, device: torch.device, compile: CompileSettings | None,
        attention: FastAttention, widths: Mapping[nn.Module, int],
    ) -> None:  # fmt: skip
        self._model, self._family, self._device, self._attention = model, family, device, attention
        self._compile, self._widths = compile, widths
        self._compiling: Compiling | None = None
        self.saved = Saved(attention.work, attention.notices)

    @contextmanager
    def applied(
        self, options: Mapping[str, Any], order: Order | None, sharding: Sharding | None = None, bands: int = 1
    ) -> Iterator[list[Layer]]:
        """For one pass through the model. It gives the innermost layers of a seam, which must be put on inside this."""
        if self._compile and not self._compiling:
            self._compiling = Compiling(self._compile, self._model, self._family, self._device, self._widths)
            self.saved.compiled = self._compiling.account
        if isinstance(backend := options.get(OVERRIDE), Backend):
            self.saved.lacks_backend = not backend.runs_on(self._device)
        sparing = Sparing(self._attention, order, self._family, self._model) if order and self._family else None
        if order:
            self._attention.begin(order, bands)
        with self._compiling.applied(options) if self._compiling else nullcontext() as through:
            yield [Overriding(sharding, sparing, through)] if sharding or sparing else []
        self.saved.held = max(self.saved.held, self._attention.held)
