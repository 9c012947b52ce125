"""A rank's view of the team that it makes a model call with."""

from collections.abc import Callable, Sequence
from functools import cache

from .group import Group
from .layout import Layout


class Mesh:
    def __init__(self, layout: Layout, place: int, form: Callable[[Sequence[int]], Group]) -> None:
        """`form` gives the group of the ranks at some places."""
        self.layout, self.size = layout, layout.size
        self.index = cache(lambda *axes: layout.index(place, *axes))
        self.group = cache(lambda *axes: form(layout.peers(place, *axes)))
        self.weights = cache(layout.weights)
