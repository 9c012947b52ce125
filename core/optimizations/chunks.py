"""Runs each block's MLPs on chunks of tokens, where a long clip's activations would not fit. No node asks for it."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..base.errors import NotApplicable
from ..base.notices import Report
from ..base.numerics import noise_of
from ..base.shards import spans
from ..comm.hardware import USABLE
from ..comm.layout import Layout
from ..models.block_hooks import wrapped
from ..models.compiled import blocks_of, untraced
from ..models.layers import is_linear
from ..patches import foreign
from ..patches.tokenwise import is_tokenwise
from ..runtime.adapter import ForwardPass
from ..runtime.engine import Engine, OptimizationRunner
from ..runtime.optimization import Optimization
from ..runtime.workload import Workload

ROWS = 4096
_WORTH = 0.2  # of the card. With fewer activations than that, it is the weights that don't fit.


class _Account(NamedTuple):
    chunked_calls: int = 0
    refused: bool = False
    """Whether the probe has found an MLP that does not treat each token by itself."""


class Chunks(Optimization):
    name = "chunks"

    def __init__(self, settings: None, workload: Workload) -> None:
        room = USABLE * workload.device_memory()
        if math.isinf(room) or workload.activations() * workload.batch <= max(
            room - workload.weights(), _WORTH * room
        ):
            raise NotApplicable("The activations fit.")
        self.make_runner = partial(InChunks, rows=ROWS)

    def summary(self, layout: Layout, all_stats: Sequence[_Account]) -> Report:
        calls = max((stats.chunked_calls for stats in all_stats), default=0)
        notices = []
        if any(stats.refused for stats in all_stats):
            notices.append(
                "Some MLPs ran whole and took more VRAM, since they gave another result in chunks."
            )
        return Report(
            f"ran {calls} MLP calls in chunks of tokens, to save VRAM",
            notices,
            {"chunked_calls": calls},
        )


def _mlps(module: nn.Module) -> Iterator[nn.Module]:
    """Those that widen their one input, and narrow it again."""
    for child in module.children():
        layers: list[Any] = [one for one in child.modules() if is_linear(one)]
        named = [
            p
            for p in inspect.signature(type(child).forward).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        widens = len(layers) > 1 and not is_linear(child) and len(named) == 2
        if widens and any(one.out_features == layers[0].in_features for one in layers[1:]):
            yield child
        else:
            yield from _mlps(child)


def _scales_by_all_rows(layer: nn.Module) -> bool:
    return (
        getattr(layer, "quant_format", None) == "nvfp4"
        and getattr(layer, "input_scale", None) is None
    )


class InChunks(OptimizationRunner):
    def __init__(self, engine: Engine, rows: int = ROWS) -> None:
        self._rows = rows
        mlps = (mlp for block in blocks_of(engine.model, engine.spec) for mlp in _mlps(block))
        self._mlps = [mlp for mlp in mlps if not any(map(_scales_by_all_rows, mlp.modules()))]
        self._fetched = engine.adapter.fetched
        self._by_rows: dict[Hashable, bool] = {}
        self.stats = _Account()
        engine.uncompiled.update(self._mlps)

    def around(self, order: None, one: ForwardPass, proceed: Callable[[ForwardPass], Any]) -> Any:
        with ExitStack() as stack:
            for mlp in self._mlps:
                if not any(
                    any(foreign.on(module)) for module in mlp.modules()
                ):  # a patch must see all rows, once
                    stack.enter_context(
                        wrapped(mlp, partial(untraced(InChunks._forward), self, mlp))
                    )
            return proceed(replace(one, in_chunks=True))

    def _forward(
        self, mlp: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is not Tensor or x.ndim < 2 or (count := x.shape[:-1].numel()) < 2 * self._rows:
            return forward(*args, **kwargs)
        if (kind := (*map(type, mlp.modules()), x.ndim, x.dtype)) not in self._by_rows:
            self._by_rows[kind] = is_tokenwise(
                forward, x, slice(1, None, 2), noise_of(mlp, x.dtype)
            )
        if not self._by_rows[kind]:
            self.stats = self.stats._replace(refused=True)
            return forward(x)
        self.stats = self.stats._replace(chunked_calls=self.stats.chunked_calls + 1)
        rows = x.flatten(0, -2)
        output = None
        with self._fetched(mlp):
            for start, stop in spans(count, -(-count // self._rows)):
                part = forward(rows[None, start:stop])[0]
                output = part.new_empty(count, part.shape[-1]) if output is None else output
                output[start:stop] = part
        assert output is not None
        return output.view(*x.shape[:-1], -1)
