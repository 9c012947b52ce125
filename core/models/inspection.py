"""Infers a spec for a model that has none, by watching one call of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Size, Tensor, nn

from .block_hooks import positional_names, wrapped
from .spec import ModelSpec, Stage

# A list is minor, as a text refiner is, below either of these shares.
_MIN_SHARE_OF_ALL_WORK = 0.1
_MIN_SHARE_OF_MOST_TOKENS = 0.5


@dataclass
class _Candidate:
    """A list of blocks that may be a stage.

    It is one if its blocks run once each and in order, and each takes what the last returned.
    """

    path: str
    blocks: list[nn.Module]
    call_times: list[int] = field(default_factory=list)
    """When each call ended, counted in the block calls of all lists."""
    streams: dict[str, Size] = field(default_factory=dict)
    """The shapes of the arguments that take the previous block's outputs, in their order."""
    returns_tuple: bool = False
    is_chained: bool = True
    first_outputs: list[Tensor] = field(default_factory=list)
    """What the first block returned. It is kept only until the next call."""

    def record_call(self, time: int, index: int, arguments: dict[str, Tensor], result: Any) -> None:
        """Take note that the block at `index` has returned `result` for these tensors."""
        is_in_order = index == len(self.call_times)
        self.call_times.append(time)
        self.returns_tuple = isinstance(result, tuple | list)
        outputs = list(result) if self.returns_tuple else [result]
        returns_tokens = all(isinstance(output, Tensor) and output.ndim > 1 for output in outputs)

        if not (is_in_order and returns_tokens):
            self.is_chained = False
        if self.is_chained and index == 1:
            self._find_streams(arguments)
        if self.is_chained and index > 0:
            self.is_chained = self._carries_streams(arguments, outputs)
        self.first_outputs = outputs if index == 0 else []

    def _find_streams(self, arguments: dict[str, Tensor]) -> None:
        """Match the first block's outputs with the second block's arguments."""
        for output in self.first_outputs:
            same_shape = [
                name
                for name, argument in arguments.items()
                if name not in self.streams and argument.shape == output.shape
            ]
            identical = [name for name in same_shape if arguments[name] is output]
            # Something that is added between the blocks makes a new tensor of the same shape.
            matches = identical or same_shape
            if matches:
                self.streams[matches[0]] = output.shape

    def _carries_streams(self, arguments: dict[str, Tensor], outputs: list[Tensor]) -> bool:
        """Return whether a block took and returned the streams in their known shapes."""
        if [output.shape for output in outputs] != list(self.streams.values()):
            return False
        return all(
            name in arguments and arguments[name].shape == shape
            for name, shape in self.streams.items()
        )

    @property
    def is_stage(self) -> bool:
        return self.is_chained and len(self.call_times) == len(self.blocks)

    @property
    def tokens(self) -> int:
        return sum(shape[:-1].numel() for shape in self.streams.values())

    @property
    def work(self) -> int:
        """A rough measure of what the list's linear layers compute."""
        width = max(shape[-1] for shape in self.streams.values())
        return self.tokens * width**2 * len(self.blocks)

    def token_kind(self, stream: str) -> str:
        """Return a name for a stream's tokens that no other list shares."""
        return f"{self.path} {stream}"

    def to_stage(self) -> Stage:
        names = list(self.streams)
        return Stage(
            self.path,
            streams={name: (self.token_kind(name),) for name in names},
            returns=names if self.returns_tuple else names[0],
        )


def _find_candidates(module: nn.Module, prefix: str = "") -> Iterator[_Candidate]:
    """Yield the outermost lists that hold several modules, and none of them twice."""
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from _find_candidates(child, f"{prefix}{name}.")
            continue
        distinct_blocks = list(child.children())
        if len(child) > 1 and len(distinct_blocks) == len(child):
            yield _Candidate(prefix + name, distinct_blocks)


def _choose_stages(candidates: list[_Candidate]) -> list[_Candidate]:
    """Return the major lists in the order that they ran, less any that ran amid a larger one."""
    min_work = _MIN_SHARE_OF_ALL_WORK * sum(candidate.work for candidate in candidates)
    most_tokens = max((candidate.tokens for candidate in candidates), default=0)
    min_tokens = _MIN_SHARE_OF_MOST_TOKENS * most_tokens

    chosen: list[_Candidate] = []
    for candidate in sorted(candidates, key=lambda candidate: -candidate.work):
        if candidate.work < min_work or candidate.tokens < min_tokens:
            continue
        extended = sorted([*chosen, candidate], key=lambda stage: stage.call_times)
        if all(first.call_times[-1] < then.call_times[0] for first, then in pairwise(extended)):
            chosen = extended
    return chosen


class Inspection:
    """Watches one call of a model, and then describes the lists of blocks that it ran."""

    def __init__(self, model: nn.Module) -> None:
        self._model_name = type(model).__name__
        self._candidates = list(_find_candidates(model))
        self._time = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record the block calls of the model call that is made in this context."""
        with ExitStack() as stack:
            for candidate in self._candidates:
                for index, block in enumerate(candidate.blocks):
                    stack.enter_context(wrapped(block, partial(self._watch, candidate, index)))
            yield

    def spec(self) -> ModelSpec | None:
        """Return a spec for what was seen, or None if no list is a stage."""
        stages = _choose_stages([candidate for candidate in self._candidates if candidate.is_stage])
        if not stages:
            return None
        first = stages[0]
        largest_stream = max(first.streams, key=lambda name: first.streams[name].numel())
        return ModelSpec(
            self._model_name,
            tokens=(),
            stages=[stage.to_stage() for stage in stages],
            watched=first.token_kind(largest_stream),
        )

    def _watch(
        self,
        candidate: _Candidate,
        index: int,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        names = positional_names(candidate.blocks[index], len(args))
        arguments = dict(zip(names, args, strict=True), **kwargs)
        for name, value in list(arguments.items()):
            if isinstance(value, tuple):
                arguments |= {f"{name}.{position}": item for position, item in enumerate(value)}
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}

        result = forward(*args, **kwargs)
        self._time += 1
        candidate.record_call(self._time, index, tensors, result)
        return result
