"""Runs each block's MLPs on chunks of tokens, where a long clip's activations would not fit.

No node asks for it: the hosts offer it to every run.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..base.errors import NotApplicable
from ..base.notices import Notice, Report
from ..base.numerics import rounding_noise_of
from ..base.quantization import quantization_format
from ..base.shards import spans
from ..comm.hardware import USABLE_MEMORY_SHARE
from ..comm.layout import Layout
from ..models.block_hooks import wrapped
from ..models.block_lists import blocks_of
from ..models.compiled import untraced
from ..models.layers import is_linear
from ..patches import foreign
from ..patches.tokenwise import is_tokenwise
from ..runtime.adapter import ForwardPass
from ..runtime.optimization import Optimization
from ..runtime.runner import OptimizationRunner, Proceed, RunnerContext
from ..runtime.workload import Workload

CHUNK_TOKENS = 4096
"""The most tokens in a chunk."""
_LEAST_MEMORY_SHARE = 0.2
"""If the activations take less of the card than this, it is the weights that don't fit."""
_EVERY_OTHER_TOKEN = slice(1, None, 2)


class _ChunkStats(NamedTuple):
    chunked_calls: int = 0
    refused: bool = False
    """Whether the probe has found an MLP that does not treat each token by itself."""


class Chunks(Optimization):
    """Saves the memory of the MLPs' wide hidden states."""

    name = "chunks"

    def __init__(self, settings: None, workload: Workload) -> None:
        if _activations_fit(workload):
            raise NotApplicable(Notice("activations_fit", "The activations fit."))
        self.make_runner = partial(ChunksRunner, chunk_tokens=CHUNK_TOKENS)

    def summary(self, layout: Layout, all_stats: Sequence[_ChunkStats]) -> Report:
        calls = max((stats.chunked_calls for stats in all_stats), default=0)
        notices: list[Notice] = []
        if any(stats.refused for stats in all_stats):
            text = (
                "Some MLPs ran whole and took more VRAM, since they gave another result in chunks."
            )
            notices.append(Notice("mlp_not_tokenwise", text))
        line = f"ran {calls} MLP calls in chunks of tokens, to save VRAM"
        return Report(line, notices, {"chunked_calls": calls})


def _activations_fit(workload: Workload) -> bool:
    memory = USABLE_MEMORY_SHARE * workload.device_memory()
    if math.isinf(memory):
        return True
    activations = workload.activations() * workload.batch
    return activations <= max(memory - workload.weights(), _LEAST_MEMORY_SHARE * memory)


class ChunksRunner(OptimizationRunner):
    """Wraps the blocks' MLPs for the length of each pass."""

    def __init__(self, context: RunnerContext, chunk_tokens: int = CHUNK_TOKENS) -> None:
        self._chunk_tokens = chunk_tokens
        self._fetched = context.adapter.fetched
        self._mlps: list[nn.Module] = []
        for block in blocks_of(context.model, context.spec):
            self._mlps += [mlp for mlp in _find_mlps(block) if not _scales_by_all_tokens(mlp)]
        self._is_tokenwise: dict[Hashable, bool] = {}
        """The probe's result for each kind of MLP and input."""
        self.stats = _ChunkStats()
        context.uncompiled.update(self._mlps)

    def around(self, call_args: None, forward_pass: ForwardPass, proceed: Proceed) -> Any:
        with ExitStack() as stack:
            for mlp in self._mlps:
                if not _is_patched(mlp):  # a patch must see all tokens, and only once
                    wrapper = partial(untraced(ChunksRunner._forward), self, mlp)
                    stack.enter_context(wrapped(mlp, wrapper))
            return proceed(replace(forward_pass, in_chunks=True))

    def _forward(
        self, mlp: nn.Module, forward: Callable[..., Tensor], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Call an MLP in chunks, if its only input is a plain tensor of at least two chunks."""
        x = args[0] if len(args) == 1 and not kwargs else None
        if type(x) is not Tensor or x.ndim < 2 or x.shape[:-1].numel() < 2 * self._chunk_tokens:
            return forward(*args, **kwargs)

        kind = (*map(type, mlp.modules()), x.ndim, x.dtype)
        if kind not in self._is_tokenwise:
            noise = rounding_noise_of(mlp, x.dtype)
            self._is_tokenwise[kind] = is_tokenwise(forward, x, _EVERY_OTHER_TOKEN, noise)
        if not self._is_tokenwise[kind]:
            self.stats = self.stats._replace(refused=True)
            return forward(x)

        self.stats = self.stats._replace(chunked_calls=self.stats.chunked_calls + 1)
        with self._fetched(mlp):
            return _forward_in_chunks(forward, x, self._chunk_tokens)


def _forward_in_chunks(forward: Callable[..., Tensor], x: Tensor, chunk_tokens: int) -> Tensor:
    """Return `forward(x)` for `x` of `[..., width]`, from chunks of `[1, tokens, width]`."""
    tokens = x.flatten(0, -2)
    token_count = len(tokens)
    output = None
    for start, stop in spans(token_count, math.ceil(token_count / chunk_tokens)):
        chunk = forward(tokens[None, start:stop])[0]
        if output is None:
            output = chunk.new_empty(token_count, chunk.shape[-1])
        output[start:stop] = chunk
    assert output is not None
    return output.view(*x.shape[:-1], -1)


def _find_mlps(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost MLPs within a module."""
    for child in module.children():
        if _is_mlp(child):
            yield child
        else:
            yield from _find_mlps(child)


def _is_mlp(module: nn.Module) -> bool:
    """Return whether a module has one input, and linear layers that lead back to its width."""
    layers: list[Any] = [layer for layer in module.modules() if is_linear(layer)]
    if len(layers) < 2 or is_linear(module):
        return False
    named_parameters = [
        parameter
        for parameter in inspect.signature(type(module).forward).parameters.values()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]
    if len(named_parameters) != 2:  # self and the input
        return False
    first, *later = layers
    return any(layer.out_features == first.in_features for layer in later)


def _scales_by_all_tokens(mlp: nn.Module) -> bool:
    """Return whether a layer quantises its input by a scale that it takes from all the tokens."""
    return any(
        quantization_format(layer) == "nvfp4" and getattr(layer, "input_scale", None) is None
        for layer in mlp.modules()
    )


def _is_patched(mlp: nn.Module) -> bool:
    return any(any(foreign.patches_on(module)) for module in mlp.modules())
