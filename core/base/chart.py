"""A line chart, drawn with Pillow."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

Point = tuple[float, float]
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7b3fb5"
_WIDTH, _HEIGHT, _ZOOM = 640, 440, 2  # drawn large and reduced, for smooth lines


def as_image(picture: Image.Image) -> torch.Tensor:
    """`[1, height, width, colours]`, from 0 to 1."""
    return torch.from_numpy(np.array(picture))[None] / 255


def _ticks(values: Sequence[float]) -> list[float]:
    low, high = min(values, default=0), max(values, default=1)
    rough = (high - low or 1) / 6
    unit = 10 ** math.floor(math.log10(rough))
    step = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
    return [step * tick for tick in range(math.floor(low / step), math.floor(high / step) + 2)]


def chart(
    title: str,
    axes: tuple[str, str],
    lines: Mapping[str, Sequence[Point]],
    ring: Point | None = None,
) -> Image.Image:
    """`ring` marks one point."""
    picture = Image.new("RGB", (_WIDTH * _ZOOM, _HEIGHT * _ZOOM), "white")
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(14 * _ZOOM)
    xs, ys = (_ticks([point[axis] for line in lines.values() for point in line]) for axis in (0, 1))
    rows = -(-len(lines) // 4)
    left, right, top, bottom = (
        _ZOOM * edge for edge in (50, _WIDTH - 20, 56, _HEIGHT - 56 - 20 * rows)
    )

    def place(x: float, y: float) -> Point:
        across, up = (x - xs[0]) / (xs[-1] - xs[0]), (y - ys[0]) / (ys[-1] - ys[0])
        return left + across * (right - left), bottom + up * (top - bottom)

    def write(x: float, y: float, text: str, anchor: str, colour: str = "#222222") -> None:
        pen.text((x, y), text, colour, font, anchor)

    def dot(x: float, y: float, radius: int, fill: str | None, outline: str | None = None) -> None:
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill, outline, 2 * _ZOOM)

    write((left + right) / 2, 8 * _ZOOM, title, "mt")
    write((left + right) / 2, bottom + 26 * _ZOOM, axes[0], "mt")
    write(8 * _ZOOM, top - 12 * _ZOOM, axes[1], "ls")
    for x in xs:
        pen.line([place(x, ys[0]), place(x, ys[-1])], "#dddddd", _ZOOM)
        write(place(x, ys[0])[0], bottom + 6 * _ZOOM, f"{x:g}", "mt")
    for y in ys:
        pen.line([place(xs[0], y), place(xs[-1], y)], "#dddddd", _ZOOM)
        write(left - 6 * _ZOOM, place(xs[0], y)[1], f"{y:g}", "rm")
    for index, (name, line) in enumerate(lines.items()):
        colour, points = _COLOURS[index % len(_COLOURS)], [place(*point) for point in sorted(line)]
        key = left + index % 4 * (right - left) / 4, bottom + (60 + index // 4 * 20) * _ZOOM
        pen.line(points, colour, 2 * _ZOOM)
        for point in (*points, key):
            dot(*point, 4 * _ZOOM, colour)
        write(key[0] + 10 * _ZOOM, key[1], name, "lm")
    if ring:
        dot(*place(*ring), 10 * _ZOOM, None, "#222222")
    return picture.reduce(_ZOOM)
