"""Runs a model's own blocks through layers of ours, for the length of one model call.

Only each block's instance `forward` is set. Weights keep their names, so LoRAs apply, and other packs' block patches
still run around it.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from .family import Family, Stage

Outputs = dict[str, Tensor]
TOKEN_AXIS = -2  # streams are [..., tokens, width]


@dataclass(frozen=True)
class Call:
    """One call of one block."""

    stage: Stage
    block: nn.Module
    index: int
    """Its place among the main blocks. A side block has that of the main block before it."""
    args: Mapping[str, Any]
    totals: Mapping[str, int]
    """How many tokens of each kind the whole sequence has."""
    lengths: Mapping[str, int]
    """How many of them are in `args`."""

    def with_args(self, **changes: Any) -> "Call":
        return replace(self, args={**self.args, **changes})

    def unchanged(self) -> Outputs:
        """What the block would return if it did nothing."""
        streams = {name: self.args[name] for name in self.stage.streams}
        return {name: streams.get(name, next(iter(streams.values()))) for name in self.stage.returns}

    def split(self, streams: Mapping[str, Any]) -> dict[str, Tensor]:
        """Views of this block's arguments or outputs, by kind of token."""
        views: dict[str, Tensor] = {}
        for name, kinds in self.stage.streams.items():
            views.update(zip(kinds, streams[name].split([self.lengths[k] for k in kinds], TOKEN_AXIS), strict=True))
        return views

    def join(self, tokens: Mapping[str, Tensor]) -> Outputs:
        """The reverse of `split`."""
        return {
            name: torch.cat([tokens[k] for k in kinds], TOKEN_AXIS) if len(kinds) > 1 else tokens[kinds[0]]
            for name, kinds in self.stage.streams.items()
        }


Run = Callable[[Call], Outputs]
Layer = Callable[[Call, Run], Outputs]


@contextmanager
def wrapped(module: nn.Module, wrapper: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Turns `module.method(...)` into `wrapper(original, ...)`, then restores whatever was there."""
    own = vars(module)
    before = own.get(method)
    own[method] = partial(wrapper, getattr(module, method))
    try:
        yield
    finally:
        if before is None:
            del own[method]
        else:
            own[method] = before


@cache
def _parameters(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(inspect.signature(forward).parameters)[1:]


def _through(layers: Sequence[Layer], last: Run, call: Call) -> Outputs:
    return layers[0](call, partial(_through, layers[1:], last)) if layers else last(call)


@contextmanager
def seam(model: nn.Module, family: Family, layers: Sequence[Layer]) -> Iterator[None]:
    """Passes every block call through `layers`, outermost first."""
    totals = dict.fromkeys(family.tokens, 0)
    latest = -1

    def enter(stage: Stage, block: nn.Module, index: int, forward: Callable[..., Any], /, *args: Any, **kw: Any) -> Any:
        nonlocal latest
        if not stage.side:
            latest = index
        positional = _parameters(type(block).forward)[: len(args)]
        named = dict(zip(positional, args, strict=True), **kw)
        for name, (*earlier, last) in stage.streams.items():
            totals[last] = named[name].shape[TOKEN_AXIS] - sum(totals[kind] for kind in earlier)

        def stock(call: Call) -> Outputs:
            rest = dict(call.args)
            result = forward(*[rest.pop(name) for name in positional], **rest)
            return dict(zip(stage.returns, result if len(stage.returns) > 1 else [result], strict=True))

        outputs = _through(layers, stock, Call(stage, block, latest, named, dict(totals), dict(totals)))
        return tuple(outputs[name] for name in stage.returns) if len(stage.returns) > 1 else outputs[stage.returns[0]]

    with ExitStack() as stack:
        start = 0
        for stage in family.stages:
            blocks = getattr(model, stage.blocks)
            for index, block in enumerate(blocks, start):
                stack.enter_context(wrapped(block, partial(enter, stage, block, index)))
            start += 0 if stage.side else len(blocks)
        yield
