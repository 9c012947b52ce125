"""The ranks that make a model call together, and one rank's view of them."""

from dataclasses import dataclass
from functools import cache

from ..workers.rank import Members, Rank
from .group import Group
from .layout import Layout


@dataclass(frozen=True)
class Team:
    layout: Layout
    members: Members

    @property
    def last_stage(self) -> Members:
        return self.members[-len(self.members) // self.layout.pipeline :]

    @property
    def speed(self) -> float:
        return sum(self.layout.speeds) or len(self.members)


class Mesh:
    def __init__(self, team: Team, rank: Rank) -> None:
        layout, place = team.layout, team.members.index(rank.member)

        def group(*axes: str) -> Group:
            return rank.group(tuple(team.members[at] for at in layout.peers(place, *axes)))

        self.layout, self.size = layout, layout.size
        self.index = cache(lambda *axes: layout.index(place, *axes))
        self.group, self.weights = cache(group), cache(layout.weights)
