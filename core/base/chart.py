"""Draws a line chart with Pillow."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

Point = tuple[float, float]

_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#7b3fb5"
_TEXT_COLOUR = "#222222"
_GRID_COLOUR = "#dddddd"
_ZOOM = 2
"""The chart is drawn so many times larger and then reduced, for smooth lines."""
_WIDTH = 640
_HEIGHT = 440
_TICK_INTERVALS = 6
_LEGEND_COLUMNS = 4
_LEGEND_ROW_HEIGHT = 20


def as_image(picture: Image.Image) -> torch.Tensor:
    """Return a picture as a tensor `[1, height, width, colours]` with values from 0 to 1."""
    return torch.from_numpy(np.array(picture))[None] / 255


def _ticks(values: Sequence[float]) -> list[float]:
    """Return evenly spaced round numbers that enclose the values."""
    low = min(values, default=0)
    high = max(values, default=1)
    rough_step = (high - low or 1) / _TICK_INTERVALS
    unit = 10 ** math.floor(math.log10(rough_step))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough_step)
    return [step * tick for tick in range(math.floor(low / step), math.floor(high / step) + 2)]


class _Canvas:
    """An enlarged picture whose plot area is scaled to hold some lines."""

    def __init__(self, lines: Sequence[Sequence[Point]]) -> None:
        self.picture = Image.new("RGB", (_WIDTH * _ZOOM, _HEIGHT * _ZOOM), "white")
        self._pen = ImageDraw.Draw(self.picture)
        self._font = ImageFont.load_default(14 * _ZOOM)
        self._x_ticks = _ticks([x for line in lines for x, _ in line])
        self._y_ticks = _ticks([y for line in lines for _, y in line])

        legend_height = _LEGEND_ROW_HEIGHT * math.ceil(len(lines) / _LEGEND_COLUMNS)
        self._left = 50 * _ZOOM
        self._right = (_WIDTH - 20) * _ZOOM
        self._top = 56 * _ZOOM
        self._bottom = (_HEIGHT - 56 - legend_height) * _ZOOM

    def draw_labels(self, title: str, x_label: str, y_label: str) -> None:
        centre = (self._left + self._right) / 2
        self._write(centre, 8 * _ZOOM, title, "mt")
        self._write(centre, self._bottom + 26 * _ZOOM, x_label, "mt")
        self._write(8 * _ZOOM, self._top - 12 * _ZOOM, y_label, "ls")

    def draw_grid(self) -> None:
        for x in self._x_ticks:
            start = self._to_pixels(x, self._y_ticks[0])
            end = self._to_pixels(x, self._y_ticks[-1])
            self._pen.line([start, end], _GRID_COLOUR, _ZOOM)
            self._write(start[0], self._bottom + 6 * _ZOOM, f"{x:g}", "mt")
        for y in self._y_ticks:
            start = self._to_pixels(self._x_ticks[0], y)
            end = self._to_pixels(self._x_ticks[-1], y)
            self._pen.line([start, end], _GRID_COLOUR, _ZOOM)
            self._write(self._left - 6 * _ZOOM, start[1], f"{y:g}", "rm")

    def draw_line(self, index: int, name: str, line: Sequence[Point]) -> None:
        """Draw a line and its entry in the legend. `index` picks the colour and the place."""
        colour = _COLOURS[index % len(_COLOURS)]
        points = [self._to_pixels(x, y) for x, y in sorted(line)]
        self._pen.line(points, colour, 2 * _ZOOM)
        for point in points:
            self._circle(point, 4 * _ZOOM, fill=colour)

        row, column = divmod(index, _LEGEND_COLUMNS)
        legend_x = self._left + column * (self._right - self._left) / _LEGEND_COLUMNS
        legend_y = self._bottom + (60 + row * _LEGEND_ROW_HEIGHT) * _ZOOM
        self._circle((legend_x, legend_y), 4 * _ZOOM, fill=colour)
        self._write(legend_x + 10 * _ZOOM, legend_y, name, "lm")

    def draw_ring(self, point: Point) -> None:
        self._circle(self._to_pixels(*point), 10 * _ZOOM, outline=_TEXT_COLOUR)

    def _to_pixels(self, x: float, y: float) -> Point:
        across = (x - self._x_ticks[0]) / (self._x_ticks[-1] - self._x_ticks[0])
        up = (y - self._y_ticks[0]) / (self._y_ticks[-1] - self._y_ticks[0])
        pixel_x = self._left + across * (self._right - self._left)
        pixel_y = self._bottom + up * (self._top - self._bottom)
        return pixel_x, pixel_y

    def _write(self, x: float, y: float, text: str, anchor: str) -> None:
        self._pen.text((x, y), text, _TEXT_COLOUR, self._font, anchor)

    def _circle(
        self, centre: Point, radius: int, fill: str | None = None, outline: str | None = None
    ) -> None:
        x, y = centre
        box = x - radius, y - radius, x + radius, y + radius
        self._pen.ellipse(box, fill, outline, 2 * _ZOOM)


def line_chart(
    title: str,
    axes: tuple[str, str],
    lines: Mapping[str, Sequence[Point]],
    ring: Point | None = None,
) -> Image.Image:
    """Return a chart of the named lines. `axes` labels x and y, and `ring` marks one point."""
    canvas = _Canvas(list(lines.values()))
    canvas.draw_labels(title, *axes)
    canvas.draw_grid()
    for index, (name, line) in enumerate(lines.items()):
        canvas.draw_line(index, name, line)
    if ring:
        canvas.draw_ring(ring)
    return canvas.picture.reduce(_ZOOM)
