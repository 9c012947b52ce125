"""Finds room on the canvas for new nodes, without moving any other."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

_GAP = 30
_TITLE_HEIGHT = 30
_GROUP_TITLE_HEIGHT = 40
_GRID = 10
_BOXES_TRIED = 40  # the new nodes may line up with the edges of so many, the nearest first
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


def put(new: Sequence[Item], before: Item, others: Sequence[Item], groups: Sequence[Item]) -> None:
    """Put the new nodes in a row, as near to the left of `before` as there is room."""
    widths, heights = zip(*(node["size"] for node in new), strict=True)
    row_width = sum(widths) + _GAP * (len(new) - 1)
    row_height = max(heights) + _TITLE_HEIGHT
    node_boxes = list(map(box_of, others))
    group_boxes = list(map(box_of, groups))
    left, top = _free_corner(row_width, row_height, box_of(before), node_boxes, group_boxes)
    for node, width in zip(new, widths, strict=True):
        node["pos"] = [left, top + _TITLE_HEIGHT]
        left += width + _GAP


def _free_corner(
    width: float, height: float, anchor: Box, nodes: Sequence[Box], groups: Sequence[Box]
) -> tuple[int, int]:
    """Return the top left corner of the free box of this size that is nearest to the anchor's left.

    The box crosses no group's border, and lies in no group but the anchor's.
    """
    ideal_left = anchor.left - _GAP - width
    ideal = ideal_left, anchor.top

    def is_free(corner: tuple[int, int]) -> bool:
        left, top = corner
        box = Box(left, top, left + width, top + height)
        touched_groups = [group for group in groups if group.touches(box)]
        suits_groups = all(group.holds(box) and group.touches(anchor) for group in touched_groups)
        return suits_groups and not any(map(box.touches, nodes))

    boxes = [*nodes, *groups]
    above_all = min(box.top for box in (anchor, *boxes)) - _GAP - height  # this is always free
    lefts = [ideal_left]
    tops = [anchor.top, above_all]
    boxes.sort(key=lambda box: math.dist((box.left, box.top), ideal))
    for box in boxes[:_BOXES_TRIED]:
        lefts += [box.left, box.left - _GAP - width, box.right + _GAP]
        tops += [box.top, box.top - _GAP - height, box.bottom + _GAP]
    corners = product(set(map(_on_grid, lefts)), set(map(_on_grid, tops)))
    nearest_first = sorted(corners, key=lambda corner: (math.dist(corner, ideal), corner))
    return next(filter(is_free, nearest_first))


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
