"""Runs a model's own blocks through layers of ours, for the length of one model call.

Only each block's instance `forward` is set. Weights keep their names, so LoRAs apply, and other packs' block patches
still run around it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..base.errors import SpecMismatch
from .spec import ModelSpec, Stage, parameters_of

Outputs = dict[str, Any]
"""Tensors by name. A model's last block may give None for a stream that ends there."""
TOKEN_AXIS = -2  # streams are [..., tokens, width]


class Unchanged(dict[str, Any]):
    """The outputs of a block that did nothing."""


@dataclass(frozen=True)
class BlockCall:
    """One call of one block."""

    stage: Stage
    block: nn.Module
    index: int
    """Its place among the main blocks. Another block has that of the main block before it."""
    args: Mapping[str, Any]
    totals: Mapping[str, int]
    """How many tokens the whole sequence has, of each kind in this block."""
    lengths: Mapping[str, int]
    """How many of them are in `args`."""

    def with_args(self, **changes: Any) -> "BlockCall":
        return replace(self, args={**self.args, **changes})

    def unchanged(self) -> Outputs:
        streams = {name: self.args[name] for name in self.stage.streams}
        return Unchanged(
            {name: streams.get(name, next(iter(streams.values()))) for name in self.stage.outputs}
        )

    def split(self, streams: Mapping[str, Any]) -> dict[str, Tensor]:
        """Views of this block's arguments or outputs, by kind of token."""
        views: dict[str, Tensor] = {}
        for name, kinds in self.stage.streams.items():
            if streams[name] is not None:
                views.update(
                    zip(
                        kinds,
                        streams[name].split([self.lengths[k] for k in kinds], TOKEN_AXIS),
                        strict=True,
                    )
                )
        return views

    def join(self, tokens: Mapping[str, Tensor]) -> Outputs:
        """The reverse of `split`."""
        return {
            name: torch.cat([tokens[k] for k in kinds], TOKEN_AXIS)
            if len(kinds) > 1
            else tokens[kinds[0]]
            for name, kinds in self.stage.streams.items()
        }


RunBlock = Callable[[BlockCall], Outputs]
BlockHook = Callable[[BlockCall, RunBlock], Outputs]
AuxiliaryHook = Callable[..., Any]
"""Makes an aside, given the block, whether the call stores keys, the bound method and then its arguments."""


class Wrapper(partial[Any]):
    """What `wrapped` leaves on its owner. Its last argument is what was there before."""


def beneath(method: Any) -> Any:
    while isinstance(method, Wrapper):
        method = method.args[-1]
    return method


@contextmanager
def wrapped(owner: object, wrapper: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Turns `owner.method(...)` into `wrapper(original, ...)`, then restores whatever was there."""
    own = vars(owner)
    before = own.get(method)
    own[method] = Wrapper(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        if before is None:
            own.pop(method, None)
        else:
            own[method] = before


def positional_names(block: nn.Module, count: int, method: str = "forward") -> tuple[str, ...]:
    names = [p.name for p in parameters_of(block, method) if p.kind <= p.POSITIONAL_OR_KEYWORD][
        :count
    ]
    return (*names, *map(str, range(count - len(names))))


def as_it_is(
    block: nn.Module, stores: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    return method(*args, **kwargs)


def as_listed(call: BlockCall, run: RunBlock) -> Outputs:
    """The layer for a split that no proof checks."""
    for name, default in call.stage.unknown(call.block).items():
        if not isinstance(given := call.args.get(name, default), type(default)) or given != default:
            raise SpecMismatch(f"{type(call.block).__name__} was given the new argument {name}")
    return run(call)


def through(layers: Sequence[BlockHook], last: RunBlock, call: BlockCall) -> Outputs:
    return layers[0](call, partial(through, layers[1:], last)) if layers else last(call)


@contextmanager
def hooked_blocks(
    model: nn.Module, spec: ModelSpec, layers: Sequence[BlockHook], aside: AuxiliaryHook = as_it_is
) -> Iterator[None]:
    """Passes every block call through `layers`, outermost first."""
    seen = dict.fromkeys(spec.tokens, 0)
    latest = -1

    def enter(
        stage: Stage,
        block: nn.Module,
        index: int,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kw: Any,
    ) -> Any:
        nonlocal latest
        positional = positional_names(block, len(args), stage.method)
        named = dict(zip(positional, args, strict=True), **kw)
        if stage.is_aside and stage.is_aside(named):
            return aside(block, True, forward, *args, **kw)
        if stage.role == "main":
            latest = index
        grids = {name: named[name].shape for name in stage.streams if stage.grid}
        named |= {name: named[name].flatten(1, -2) for name in grids}
        tuples = {name.partition(".")[0] for name in stage.streams if "." in name}
        named |= {
            f"{name}.{place}": item
            for name in tuples
            for place, item in enumerate(named.get(name, ()))
        }
        for name, (*earlier, last) in stage.streams.items():
            if not isinstance(named.get(name), Tensor):
                raise SpecMismatch(f"{type(block).__name__} was called without the tensor {name}")
            seen[last] = named[name].shape[TOKEN_AXIS] - sum(seen[kind] for kind in earlier)

        def stock(call: BlockCall) -> Outputs:
            rest = dict(call.args)
            for name in tuples:
                rest[name] = tuple(rest.pop(f"{name}.{place}") for place in range(len(rest[name])))
            for name, shape in grids.items():
                rest[name] = (
                    rest[name].reshape(shape)
                    if rest[name].numel() == shape.numel()
                    else rest[name][:, None, None]
                )
            result = forward(*[rest.pop(name) for name in positional], **rest)
            results = result if isinstance(result, tuple | list) else [result]
            if len(results) != len(stage.outputs) or (results is result) == isinstance(
                stage.returns, str
            ):
                raise SpecMismatch(f"{type(block).__name__} no longer returns {stage.returns}")
            given = dict(zip(stage.outputs, results, strict=True))
            return given | {name: given[name].flatten(1, -2) for name in grids}

        kinds = stage.kinds
        totals = {kind: count for kind, count in seen.items() if kind in kinds}
        outputs = through(layers, stock, BlockCall(stage, block, latest, named, totals, totals))
        outputs = outputs | {name: outputs[name].reshape(shape) for name, shape in grids.items()}
        return (
            outputs[stage.returns]
            if isinstance(stage.returns, str)
            else tuple(map(outputs.get, stage.returns))
        )

    with ExitStack() as stack:
        indices = {block: index for index, (_, block) in enumerate(spec.blocks(model))}
        for stage in spec.stages:
            for block in stage.of(model):
                stack.enter_context(
                    wrapped(
                        block, partial(enter, stage, block, indices.get(block, 0)), stage.method
                    )
                )
                for method in stage.asides:
                    stack.enter_context(wrapped(block, partial(aside, block, False), method))
        yield
