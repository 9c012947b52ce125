"""The ranks that make a model call together, and one rank's view of them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

from .group import Group
from .layout import MODEL_PARALLEL, SEQUENCE, Layout

WorkerType = TypeVar("WorkerType")
Members = tuple[tuple[int, str], ...]
"""The number in the pool and the device of each rank in a group."""

PIPELINE_AXES = [("pipeline",)]
"""For `communication_groups`: the groups whose ranks also send to single peers."""
_COMMUNICATING_AXES = (
    *PIPELINE_AXES,
    SEQUENCE,
    ("ring",),
    ("ulysses",),
    ("tensor",),
    (*SEQUENCE, "tensor"),
)


@dataclass(frozen=True)
class ModelGroup:
    """The ranks that make one model call together."""

    layout: Layout
    members: Members
    """The rank at each position of the layout."""

    @property
    def last_stage(self) -> Members:
        """The ranks of the last pipeline stage, which are all of them if there is no pipeline."""
        return self.members[-len(self.members) // self.layout.pipeline :]

    @property
    def speed(self) -> float:
        """The sum of the ranks' relative speeds."""
        return sum(self.layout.speeds) or len(self.members)


class PlacedModelGroup(NamedTuple):
    """A model group, and where its ranks are in the whole layout."""

    positions: list[int]
    model_group: ModelGroup


class GroupMember(Protocol):
    """What a mesh needs of a rank."""

    member: tuple[int, str]
    """The rank's number in the pool and its device."""

    def group(self, members: Members) -> Group:
        """Return the rank's handle on the group of these members."""


class Mesh:
    """One rank's view of its model group.

    Four functions take the names of axes, as in `mesh.group("ring", "ulysses")`:

    - `size` returns the number of ranks along them.
    - `index` returns this rank's index among those ranks.
    - `group` returns the `Group` of those ranks.
    - `weights` returns the proportions in which those ranks share work.

    The last three are cached, since every block calls them.
    """

    def __init__(self, model_group: ModelGroup, rank: GroupMember) -> None:
        layout = model_group.layout
        position = model_group.members.index(rank.member)

        def index(*axes: str) -> int:
            return layout.index(position, *axes)

        def group(*axes: str) -> Group:
            peers = layout.peers(position, *axes)
            return rank.group(tuple(model_group.members[peer] for peer in peers))

        self.layout = layout
        self.size = layout.size
        self.index = cache(index)
        self.group = cache(group)
        self.weights = cache(layout.weights)
        self.meet: Callable[[Any], None] | None = None
        """While a spec is being validated, this is called before each exchange, with its place."""

    @contextmanager
    def trying(self, meet: Callable[[Any], None]) -> Iterator[None]:
        """Set `meet` within the context."""
        self.meet = meet
        try:
            yield
        finally:
            self.meet = None


def model_groups_of(layout: Layout, members: Members, *axes: str) -> list[PlacedModelGroup]:
    """Return a model group for each CFG group and share of the batch.

    Each consists of the first rank there and its peers along these axes.
    """
    placed_groups = []
    for first in range(0, layout.size(), layout.size(*MODEL_PARALLEL)):
        positions = layout.peers(first, *axes)
        group_members = tuple(members[position] for position in positions)
        model_group = ModelGroup(layout.along(first, *axes), group_members)
        placed_groups.append(PlacedModelGroup(positions, model_group))
    return placed_groups


def communication_groups(
    layout: Layout,
    workers: Sequence[WorkerType],
    kinds: Sequence[tuple[str, ...]] = _COMMUNICATING_AXES,
) -> list[list[WorkerType]]:
    """Return each group of two or more workers that will exchange data, once.

    `kinds` lists the combinations of axes along which groups are wanted. By default it is all.
    """
    groups: list[list[int]] = []
    for axes in kinds:
        for position in range(layout.size()):
            peers = layout.peers(position, *axes)
            if len(peers) > 1 and peers not in groups:
                groups.append(peers)
    return [[workers[peer] for peer in peers] for peers in groups]
