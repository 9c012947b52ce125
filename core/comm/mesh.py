"""The ranks that make a model call together, and one rank's view of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol, TypeVar

from .group import Group
from .layout import MODEL_PARALLEL, SEQUENCE, Layout

T = TypeVar("T")
Members = tuple[tuple[int, str], ...]
"""The number and device of each rank in a group."""
PIPELINES = [("pipeline",)]
_TALKERS = *PIPELINES, SEQUENCE, ("ring",), ("ulysses",), ("tensor",), (*SEQUENCE, "tensor")


@dataclass(frozen=True)
class ModelGroup:
    layout: Layout
    members: Members

    @property
    def last_stage(self) -> Members:
        return self.members[-len(self.members) // self.layout.pipeline :]

    @property
    def speed(self) -> float:
        return sum(self.layout.speeds) or len(self.members)


class GroupMember(Protocol):
    """What a mesh needs of a rank."""

    member: tuple[int, str]

    def group(self, members: Members) -> Group: ...


class Mesh:
    def __init__(self, model_group: ModelGroup, rank: GroupMember) -> None:
        layout, place = model_group.layout, model_group.members.index(rank.member)

        def group(*axes: str) -> Group:
            return rank.group(tuple(model_group.members[at] for at in layout.peers(place, *axes)))

        self.layout, self.size = layout, layout.size
        self.index = cache(lambda *axes: layout.index(place, *axes))
        self.group, self.weights = cache(group), cache(layout.weights)
        self.meet: Callable[[Any], None] | None = None
        """While a record is on trial, this is told the place of each exchange before it."""

    @contextmanager
    def trying(self, meet: Callable[[Any], None]) -> Iterator[None]:
        self.meet = meet
        try:
            yield
        finally:
            self.meet = None


def model_groups_of(
    layout: Layout, members: Members, *axes: str
) -> list[tuple[list[int], ModelGroup]]:
    """The places and the team along these axes, for each conditioning and share of the batch."""
    crews = {
        first: layout.peers(first, *axes)
        for first in range(0, layout.size(), layout.size(*MODEL_PARALLEL))
    }
    return [
        (some, ModelGroup(layout.along(first, *axes), tuple(members[at] for at in some)))
        for first, some in crews.items()
    ]


def groups_of(
    layout: Layout, workers: Sequence[T], kinds: Sequence[tuple[str, ...]] = _TALKERS
) -> list[list[T]]:
    """Those who will exchange, or only those along some `kinds` of axes."""
    groups = {tuple(layout.peers(at, *axes)): None for axes in kinds for at in range(layout.size())}
    return [[workers[at] for at in group] for group in groups if len(group) > 1]
