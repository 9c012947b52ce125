"""Finds the block lists of a model that has no record, by watching one call of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

from torch import Size, Tensor, nn

from .block_hooks import positional_names, wrapped
from .spec import ModelSpec, Stage

_MINOR_WORK = 0.1
_MINOR_TOKENS = 0.5


@dataclass
class _List:
    """A list is a stage if its blocks run once each, in order, and each takes what the last gave."""

    path: str
    blocks: list[nn.Module]
    times: list[int] = field(default_factory=list)
    streams: dict[str, Size] = field(default_factory=dict)
    bare: bool = True
    chained: bool = True
    latest: list[Any] = field(default_factory=list)

    def see(self, time: int, index: int, arguments: dict[str, Tensor], result: Any) -> None:
        self.chained &= index == len(self.times)
        self.times.append(time)
        self.bare = not isinstance(result, tuple | list)
        outputs = [result] if self.bare else list(result)
        self.chained &= all(isinstance(output, Tensor) and output.ndim > 1 for output in outputs)
        if self.chained and index == 1:
            for given in (
                self.latest
            ):  # something added between the blocks makes a new tensor, of the same shape
                free = [
                    name
                    for name in arguments
                    if name not in self.streams and arguments[name].shape == given.shape
                ]
                if free:
                    self.streams[
                        next((name for name in free if arguments[name] is given), free[0])
                    ] = given.shape
        if self.chained and index:
            self.chained = [output.shape for output in outputs] == list(
                self.streams.values()
            ) and all(
                name in arguments and arguments[name].shape == shape
                for name, shape in self.streams.items()
            )
        self.latest = outputs if index == 0 else []

    @property
    def tokens(self) -> int:
        return sum(shape[:-1].numel() for shape in self.streams.values())

    @property
    def work(self) -> int:
        return (
            self.tokens * max(shape[-1] for shape in self.streams.values()) ** 2 * len(self.blocks)
        )

    def stage(self) -> Stage:
        names = list(self.streams)
        return Stage(
            self.path,
            {name: (f"{self.path} {name}",) for name in names},
            names[0] if self.bare else names,
        )


def _lists(module: nn.Module, prefix: str = "") -> Iterator[_List]:
    for name, child in module.named_children():
        if not isinstance(child, nn.ModuleList):
            yield from _lists(child, f"{prefix}{name}.")
        elif len(blocks := list(child.children())) == len(child) > 1:
            yield _List(prefix + name, blocks)


class Inspection:
    def __init__(self, model: nn.Module) -> None:
        self._name, self._lists, self._time = type(model).__name__, list(_lists(model)), 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for found in self._lists:
                for index, block in enumerate(found.blocks):
                    stack.enter_context(wrapped(block, partial(self._watch, found, index)))
            yield

    def spec(self) -> ModelSpec | None:
        """Text refiners and other minor lists are left out, and so is any list that runs amid a larger one."""
        lists = [
            found
            for found in self._lists
            if found.chained and len(found.times) == len(found.blocks)
        ]
        work, tokens = (
            sum(found.work for found in lists),
            max((found.tokens for found in lists), default=0),
        )
        chosen: list[_List] = []
        for found in sorted(lists, key=lambda found: -found.work):
            together = sorted([*chosen, found], key=lambda found: found.times)
            apart = all(before.times[-1] < after.times[0] for before, after in pairwise(together))
            if (
                apart
                and found.work >= _MINOR_WORK * work
                and found.tokens >= _MINOR_TOKENS * tokens
            ):
                chosen = together
        if not chosen:
            return None
        largest = max(chosen[0].streams, key=lambda name: chosen[0].streams[name].numel())
        return ModelSpec(
            self._name,
            (),
            [found.stage() for found in chosen],
            watched=f"{chosen[0].path} {largest}",
        )

    def _watch(
        self, found: _List, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        named = dict(
            zip(positional_names(found.blocks[index], len(args)), args, strict=True), **kwargs
        )
        for name, value in list(named.items()):
            if isinstance(value, tuple):
                named |= {f"{name}.{place}": item for place, item in enumerate(value)}
        result = forward(*args, **kwargs)
        self._time += 1
        found.see(
            self._time,
            index,
            {name: v for name, v in named.items() if isinstance(v, Tensor)},
            result,
        )
        return result
