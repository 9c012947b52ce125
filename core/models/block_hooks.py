"""Passes the calls of a model's blocks through hooks, for the length of one model call.

Only each block's instance `forward` is set. Weights keep their names, so LoRAs apply, and other
packs' block patches still run around it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Size, Tensor, nn

from ..base.errors import SpecMismatch
from .spec import ModelSpec, Stage, parameters_of

BlockOutputs = dict[str, Any]
"""A block's tensors by name. A model's last block may give None for a stream that ends there."""
TOKEN_AXIS = -2
"""Streams are `[..., tokens, width]`."""


class Unchanged(dict[str, Any]):
    """The outputs of a block that did nothing."""


@dataclass(frozen=True)
class BlockCall:
    """One call of one block, with all its arguments by name."""

    stage: Stage
    block: nn.Module
    index: int
    """The block's place among the main blocks. Any other has that of the main block before it."""
    args: Mapping[str, Any]
    totals: Mapping[str, int]
    """How many tokens the whole sequence has, of each kind in this block."""
    lengths: Mapping[str, int]
    """How many of those tokens are in `args`."""

    def with_args(self, **changes: Any) -> "BlockCall":
        """Return the same call with some arguments replaced."""
        return replace(self, args={**self.args, **changes})

    def unchanged(self) -> BlockOutputs:
        """Return the outputs for skipping this block. One that is no stream gets the first."""
        streams = {name: self.args[name] for name in self.stage.streams}
        first_stream = next(iter(streams.values()))
        return Unchanged({name: streams.get(name, first_stream) for name in self.stage.outputs})

    def split(self, streams: Mapping[str, Any]) -> dict[str, Tensor]:
        """Return views of this block's arguments or outputs, one for each kind of token."""
        views: dict[str, Tensor] = {}
        for name, kinds in self.stage.streams.items():
            if streams[name] is None:
                continue
            pieces = streams[name].split([self.lengths[kind] for kind in kinds], TOKEN_AXIS)
            views.update(zip(kinds, pieces, strict=True))
        return views

    def join(self, tokens: Mapping[str, Tensor]) -> BlockOutputs:
        """Return the streams that these kinds of token make up, which is the reverse of `split`."""
        streams = {}
        for name, kinds in self.stage.streams.items():
            pieces = [tokens[kind] for kind in kinds]
            streams[name] = torch.cat(pieces, TOKEN_AXIS) if len(pieces) > 1 else pieces[0]
        return streams


RunBlock = Callable[[BlockCall], BlockOutputs]
BlockHook = Callable[[BlockCall, RunBlock], BlockOutputs]
"""Surrounds a block's call. Its second argument runs the remaining hooks and the block."""
AuxiliaryHook = Callable[..., Any]
"""Makes an auxiliary call, which is one outside the streams' chain. See `call_directly`."""


class MethodWrapper(partial[Any]):
    """What `wrapped` leaves on its owner. Its last argument is the method that was there before."""


def unwrap(method: Any) -> Any:
    """Return a method without the wrappers that `wrapped` has put around it."""
    while isinstance(method, MethodWrapper):
        method = method.args[-1]
    return method


@contextmanager
def wrapped(owner: object, wrapper: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Turn `owner.method(...)` into `wrapper(original, ...)`, then restore whatever was there."""
    attributes = vars(owner)
    previous = attributes.get(method)
    attributes[method] = MethodWrapper(wrapper, getattr(owner, method))
    try:
        yield
    finally:
        if previous is None:
            attributes.pop(method, None)
        else:
            attributes[method] = previous


def positional_names(block: nn.Module, count: int, method: str = "forward") -> tuple[str, ...]:
    """Return the names of the first `count` arguments. Those in `*args` are "0", "1" and so on."""
    names = [
        parameter.name
        for parameter in parameters_of(block, method)
        if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    return (*names[:count], *map(str, range(count - len(names))))


def call_directly(
    block: nn.Module, stores_keys: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Make an auxiliary call as the model does. This is the default `AuxiliaryHook`."""
    return method(*args, **kwargs)


def reject_unlisted_arguments(call: BlockCall, run: RunBlock) -> BlockOutputs:
    """Run a block, unless an argument that its spec does not list differs from its default.

    This hook guards a split that no numerical check validates.
    """
    for name, default in call.stage.unlisted_arguments(call.block).items():
        value = call.args.get(name, default)
        if not isinstance(value, type(default)) or value != default:
            raise SpecMismatch(f"{type(call.block).__name__} was given the new argument {name}")
    return run(call)


def call_through_hooks(hooks: Sequence[BlockHook], run: RunBlock, call: BlockCall) -> BlockOutputs:
    """Pass a call through the hooks, outermost first, and then to `run`."""
    if not hooks:
        return run(call)
    return hooks[0](call, partial(call_through_hooks, hooks[1:], run))


class _CallingConvention:
    """Translates between one call as the model makes it, and as hooks see it.

    Hooks see every argument and output by name, each stream in a tuple as an argument of its own
    such as `x.0`, and a grid `[batch, time, height, width, channels]` flattened to
    `[batch, tokens, channels]`.
    """

    def __init__(
        self,
        stage: Stage,
        block: nn.Module,
        forward: Callable[..., Any],
        positional: Sequence[str],
        arguments: Mapping[str, Any],
    ) -> None:
        self._stage = stage
        self._block = block
        self._forward = forward
        self._positional = positional
        self._tuple_names = {name.partition(".")[0] for name in stage.streams if "." in name}
        self._grid_shapes: dict[str, Size] = {}
        if stage.grid:
            self._grid_shapes = {name: arguments[name].shape for name in stage.streams}

    def flatten_arguments(self, arguments: dict[str, Any]) -> None:
        """Change the model's arguments, in place, into what hooks see."""
        for name in self._grid_shapes:
            arguments[name] = arguments[name].flatten(1, -2)
        for name in self._tuple_names:
            for index, item in enumerate(arguments.get(name, ())):
                arguments[f"{name}.{index}"] = item

    def run_block(self, call: BlockCall) -> BlockOutputs:
        """Run the block's forward on the arguments that the hooks have left."""
        kwargs = dict(call.args)
        for name in self._tuple_names:
            length = len(kwargs[name])
            kwargs[name] = tuple(kwargs.pop(f"{name}.{index}") for index in range(length))
        for name, shape in self._grid_shapes.items():
            if kwargs[name].numel() == shape.numel():
                kwargs[name] = kwargs[name].reshape(shape)
            else:  # a token shard is one line of the grid
                kwargs[name] = kwargs[name][:, None, None]
        args = [kwargs.pop(name) for name in self._positional]
        result = self._forward(*args, **kwargs)

        stage = self._stage
        is_sequence = isinstance(result, tuple | list)
        expects_sequence = not isinstance(stage.returns, str)
        results = result if is_sequence else [result]
        if len(results) != len(stage.outputs) or is_sequence != expects_sequence:
            raise SpecMismatch(f"{type(self._block).__name__} no longer returns {stage.returns}")
        outputs = dict(zip(stage.outputs, results, strict=True))
        for name in self._grid_shapes:
            outputs[name] = outputs[name].flatten(1, -2)
        return outputs

    def restore_outputs(self, outputs: BlockOutputs) -> Any:
        """Return the hooks' outputs in the form that the model expects of the block."""
        grids = {name: outputs[name].reshape(shape) for name, shape in self._grid_shapes.items()}
        outputs = outputs | grids
        if isinstance(self._stage.returns, str):
            return outputs[self._stage.returns]
        return tuple(map(outputs.get, self._stage.returns))


class _Interceptor:
    """Turns the block calls of one model call into `BlockCall`s, and hands them to the hooks."""

    def __init__(
        self, spec: ModelSpec, hooks: Sequence[BlockHook], auxiliary_hook: AuxiliaryHook
    ) -> None:
        self._hooks = hooks
        self._auxiliary_hook = auxiliary_hook
        self._token_counts = dict.fromkeys(spec.tokens, 0)
        self._last_main_index = -1

    def intercept(
        self,
        stage: Stage,
        block: nn.Module,
        index: int,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        positional = positional_names(block, len(args), stage.method)
        arguments = dict(zip(positional, args, strict=True), **kwargs)
        if stage.is_aside and stage.is_aside(arguments):
            stores_keys = True
            return self._auxiliary_hook(block, stores_keys, forward, *args, **kwargs)
        if stage.role == "main":
            self._last_main_index = index

        convention = _CallingConvention(stage, block, forward, positional, arguments)
        convention.flatten_arguments(arguments)
        totals = self._count_tokens(stage, block, arguments)
        call = BlockCall(stage, block, self._last_main_index, arguments, totals, lengths=totals)
        outputs = call_through_hooks(self._hooks, convention.run_block, call)
        return convention.restore_outputs(outputs)

    def _count_tokens(
        self, stage: Stage, block: nn.Module, arguments: Mapping[str, Any]
    ) -> dict[str, int]:
        """Return how many tokens of each kind a call has.

        In a stream of several kinds, all but the last have the length that they were last seen at.
        """
        counts = self._token_counts
        for name, (*earlier_kinds, last_kind) in stage.streams.items():
            stream = arguments.get(name)
            if not isinstance(stream, Tensor):
                raise SpecMismatch(f"{type(block).__name__} was called without the tensor {name}")
            earlier_tokens = sum(counts[kind] for kind in earlier_kinds)
            counts[last_kind] = stream.shape[TOKEN_AXIS] - earlier_tokens
        kinds = stage.kinds
        return {kind: count for kind, count in counts.items() if kind in kinds}


@contextmanager
def hooked_blocks(
    model: nn.Module,
    spec: ModelSpec,
    hooks: Sequence[BlockHook],
    auxiliary_hook: AuxiliaryHook = call_directly,
) -> Iterator[None]:
    """Pass every block call through `hooks`, outermost first. Auxiliary calls bypass them."""
    intercept = _Interceptor(spec, hooks, auxiliary_hook).intercept
    main_indices = {block: index for index, (_, block) in enumerate(spec.blocks(model))}
    with ExitStack() as stack:
        for stage in spec.stages:
            for block in stage.of(model):
                wrapper = partial(intercept, stage, block, main_indices.get(block, 0))
                stack.enter_context(wrapped(block, wrapper, stage.method))
                for method in stage.asides:
                    stores_keys = False
                    wrapper = partial(auxiliary_hook, block, stores_keys)
                    stack.enter_context(wrapped(block, wrapper, method))
        yield
