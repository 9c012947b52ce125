"""Finds room on the canvas for new nodes, without moving any other."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

_GAP = 30
_TITLE_HEIGHT = 30
_GROUP_TITLE_HEIGHT = 40
_GRID = 10
_BOXES_TRIED = 16  # a new node may line up with the edges of so many, the nearest first
_CELL = 500
_REACH = 1000
"""A place is looked for up to so far from the ideal one."""
_MAX_CELLS_OF_A_BOX = 64
_MAX_BOXES_IN_A_CELL = 32
_MAX_COORDINATE = 1e9

Item = dict[str, Any]
"""A node or a group, as the canvas saves it."""


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def touches(self, other: "Box", gap: float = _GAP / 2) -> bool:
        horizontally = self.left < other.right + gap and other.left < self.right + gap
        vertically = self.top < other.bottom + gap and other.top < self.bottom + gap
        return horizontally and vertically

    def holds(self, other: "Box") -> bool:
        """Return whether the other box lies within this group, below its title."""
        horizontally = self.left <= other.left and other.right <= self.right
        vertically = self.top + _GROUP_TITLE_HEIGHT <= other.top and other.bottom <= self.bottom
        return horizontally and vertically


def box_of(item: Item) -> Box:
    """Return the box of a group, or of a node with its title."""
    if "bounding" in item:
        left, top, width, height = _numbers(item["bounding"], 4)
        return Box(left, top, left + width, top + height)
    left, top = _numbers(item.get("pos"), 2)
    width, height = _numbers(item.get("size"), 2)
    flags = item.get("flags")
    if isinstance(flags, dict) and flags.get("collapsed"):
        height = 0
    return Box(left, top - _TITLE_HEIGHT, left + width, top + height)


class _BoxIndex:
    """Finds the boxes around a place without looking at all of them."""

    def __init__(self, boxes: Iterable[Box]) -> None:
        self._by_cell: dict[tuple[int, int], list[Box]] = defaultdict(list)
        self._huge: list[Box] = []
        for box in boxes:
            self.add(box)

    def add(self, box: Box) -> None:
        columns, rows = _cell_ranges(box)
        if len(columns) * len(rows) > _MAX_CELLS_OF_A_BOX:
            _add_to_pile(self._huge, box)
            return
        for cell in product(columns, rows):
            _add_to_pile(self._by_cell[cell], box)

    def around(self, area: Box) -> Iterator[Box]:
        """Yield every box that touches the area, and some others. One may come several times."""
        yield from self._huge
        for cell in product(*_cell_ranges(area)):
            yield from self._by_cell.get(cell, ())


def _add_to_pile(pile: list[Box], box: Box) -> None:
    """Add a box. Too many in one place become the one box around them all."""
    pile.append(box)
    if len(pile) > _MAX_BOXES_IN_A_CELL:
        lefts, tops, rights, bottoms = zip(*pile, strict=True)
        pile[:] = [Box(min(lefts), min(tops), max(rights), max(bottoms))]


def _cell_ranges(box: Box) -> tuple[range, range]:
    def span(low: float, high: float) -> range:
        low, high = sorted((low, high))  # a damaged size may be negative
        return range(int((low - _GAP) // _CELL), int((high + _GAP) // _CELL) + 1)

    return span(box.left, box.right), span(box.top, box.bottom)


class Space:
    """What is taken on the canvas of one graph."""

    def __init__(self, nodes: Sequence[Item], groups: Sequence[Item]) -> None:
        node_boxes = list(map(box_of, nodes))
        group_boxes = list(map(box_of, groups))
        self._nodes = _BoxIndex(node_boxes)
        self._groups = _BoxIndex(group_boxes)
        self._top = min((box.top for box in (*node_boxes, *group_boxes)), default=0)

    def put(self, new: Item, before: Item) -> None:
        """Put a new node as near to the left of `before` as there is room."""
        width, height = new["size"]
        left, top = self._free_corner(width, height + _TITLE_HEIGHT, box_of(before))
        new["pos"] = [left, top + _TITLE_HEIGHT]
        self._nodes.add(box_of(new))
        self._top = min(self._top, top)

    def _free_corner(self, width: float, height: float, anchor: Box) -> tuple[int, int]:
        """Return the top left corner of the nearest free box of this size.

        The box crosses no group's border, and lies in no group but the anchor's.
        """
        ideal_left = anchor.left - _GAP - width
        ideal = ideal_left, anchor.top

        def is_free(corner: tuple[int, int]) -> bool:
            left, top = corner
            box = Box(left, top, left + width, top + height)
            if any(map(box.touches, self._nodes.around(box))):
                return False
            groups = filter(box.touches, self._groups.around(box))
            return all(group.holds(box) and group.touches(anchor) for group in groups)

        area = Box(
            ideal_left - _REACH, anchor.top - _REACH, anchor.left + _REACH, anchor.top + _REACH
        )
        boxes = {*self._nodes.around(area), *self._groups.around(area)}
        lefts = [ideal_left]
        tops = [anchor.top]
        for box in heapq.nsmallest(
            _BOXES_TRIED, boxes, key=lambda box: (math.dist(box[:2], ideal), box)
        ):
            lefts += [box.left, box.left - _GAP - width, box.right + _GAP]
            tops += [box.top, box.top - _GAP - height, box.bottom + _GAP]
        corners = product(set(map(_on_grid, lefts)), set(map(_on_grid, tops)))
        nearest_first = sorted(corners, key=lambda corner: (math.dist(corner, ideal), corner))
        above_all = _on_grid(ideal_left), _on_grid(min(self._top, anchor.top) - _GAP - height)
        return next(filter(is_free, nearest_first), above_all)


def _on_grid(coordinate: float) -> int:
    return round(coordinate / _GRID) * _GRID


def _numbers(saved: object, count: int) -> list[float]:
    """Return so many numbers, with 0 for any that is missing or absurd."""
    if isinstance(saved, dict):  # older files save a pair as an object
        saved = list(saved.values())
    values = saved if isinstance(saved, list) else []
    numbers = [0.0] * count
    for index, value in enumerate(values[:count]):
        if isinstance(value, int | float) and abs(value) < _MAX_COORDINATE:
            numbers[index] = float(value)
    return numbers
