"""Finds room on the canvas for new nodes, without moving any other."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

_GAP, _TITLE, _GROUP_TITLE, _GRID = 30, 30, 40, 10
_NEAREST = 40  # boxes whose edges are tried


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def touches(self, other: "Box", gap: float = _GAP / 2) -> bool:
        across = self.left < other.right + gap and other.left < self.right + gap
        return across and self.top < other.bottom + gap and other.top < self.bottom + gap

    def holds(self, other: "Box") -> bool:
        across = self.left <= other.left and other.right <= self.right
        return across and self.top + _GROUP_TITLE <= other.top and other.bottom <= self.bottom


def _numbers(saved: Any, count: int) -> list[float]:
    """Older files save a pair as an object."""
    values = (
        list(saved.values())
        if isinstance(saved, dict)
        else saved
        if isinstance(saved, list)
        else []
    )
    found = [
        float(one) if isinstance(one, int | float) and abs(one) < 1e9 else 0.0
        for one in values[:count]
    ]
    return found + [0.0] * (count - len(found))


def box_of(item: dict[str, Any]) -> Box:
    """Of a node with its title, or of a group."""
    if "bounding" in item:
        left, top, width, height = _numbers(item["bounding"], 4)
        return Box(left, top, left + width, top + height)
    (left, top), (width, height) = _numbers(item.get("pos"), 2), _numbers(item.get("size"), 2)
    collapsed = isinstance(item.get("flags"), dict) and item["flags"].get("collapsed")
    return Box(left, top - _TITLE, left + width, top + (0 if collapsed else height))


def put(new: Sequence[Any], before: Any, others: Sequence[Any], groups: Sequence[Any]) -> None:
    """In a row, as near as there is room to the left of `before`. The row crosses no group's border."""
    width = sum(one["size"][0] + _GAP for one in new) - _GAP
    height, preset = max(one["size"][1] for one in new) + _TITLE, box_of(before)
    taken, frames = list(map(box_of, others)), list(map(box_of, groups))
    best = preset.left - _GAP - width, preset.top

    def is_free(left: float, top: float) -> bool:
        box = Box(left, top, left + width, top + height)
        fits = all(
            not frame.touches(box) or (frame.holds(box) and frame.touches(preset))
            for frame in frames
        )
        return fits and not any(map(box.touches, taken))

    near = sorted([*taken, *frames], key=lambda box: math.dist(box[:2], best))[:_NEAREST]
    lefts = {
        best[0],
        *(at for box in near for at in (box.left, box.left - _GAP - width, box.right + _GAP)),
    }
    tops = {
        best[1],
        *(at for box in near for at in (box.top, box.top - _GAP - height, box.bottom + _GAP)),
    }
    tops.add(min(box.top for box in (preset, *taken, *frames)) - _GAP - height)  # always free
    spots = product(*({round(at / _GRID) * _GRID for at in edges} for edges in (lefts, tops)))
    left, top = next(
        spot for spot in sorted(spots, key=lambda at: (math.dist(at, best), at)) if is_free(*spot)
    )
    for one in new:
        one["pos"], left = [left, top + _TITLE], left + one["size"][0] + _GAP
