"""Procedural training pictures: a coloured thing on some ground under some sky."""

import random

import numpy as np
import torch
from PIL import Image, ImageDraw

from .vocabulary import SLOTS

SIZE = 128
_CANVAS = 2 * SIZE  # drawn large and reduced, for smooth edges
_COLOURS = {
    "red": (220, 35, 35),
    "orange": (250, 135, 20),
    "yellow": (250, 225, 40),
    "green": (20, 120, 45),
    "blue": (35, 60, 225),
    "purple": (135, 45, 190),
    "pink": (250, 130, 190),
    "white": (245, 245, 245),
}
_GROUNDS = {
    "grass": (105, 190, 80),
    "sand": (222, 190, 130),
    "snow": (205, 218, 235),
    "water": (35, 125, 175),
}
_SKIES = {  # top, horizon, sun or moon, light on the ground
    "noon": ((70, 150, 240), (180, 220, 250), (255, 240, 120), 1.0),
    "sunset": ((95, 55, 130), (255, 165, 95), (255, 225, 160), 0.8),
    "night": ((5, 8, 35), (35, 45, 95), (235, 235, 215), 0.5),
}
_WOOD, _CREAM = (95, 55, 30), (245, 230, 200)
# Each part is (shape, corners in units of the thing's size from its foot, colour or None for the
# prompt's).
_THINGS: dict[str, list[tuple[str, tuple[float, ...], tuple[int, int, int] | None]]] = {
    "house": [
        ("rectangle", (-0.42, -0.58, 0.42, 0), None),
        ("polygon", (-0.56, -0.58, 0, -1.0, 0.56, -0.58), _WOOD),
        ("rectangle", (-0.11, -0.36, 0.11, 0), _WOOD),
    ],
    "tree": [
        ("rectangle", (-0.08, -0.45, 0.08, 0), _WOOD),
        ("ellipse", (-0.38, -1.1, 0.38, -0.36), None),
    ],
    "ball": [
        ("ellipse", (-0.42, -0.84, 0.42, 0), None),
        ("ellipse", (-0.25, -0.68, -0.07, -0.5), _CREAM),
    ],
    "pyramid": [("polygon", (-0.58, 0, 0, -0.95, 0.58, 0), None)],
    "mushroom": [
        ("rectangle", (-0.14, -0.5, 0.14, 0), _CREAM),
        ("dome", (-0.55, -0.95, 0.55, 0.0), None),
    ],
    "boat": [
        ("polygon", (-0.55, -0.24, 0.55, -0.24, 0.36, 0, -0.36, 0), _WOOD),
        ("polygon", (-0.28, -0.3, -0.28, -1.1, 0.46, -0.3), None),
    ],
}


def _gradient(top: tuple[float, ...], bottom: tuple[float, ...], rows: int) -> np.ndarray:
    return np.linspace(top, bottom, rows)[:, None].repeat(_CANVAS, axis=1)


def draw(rng: random.Random) -> tuple[torch.Tensor, list[str]]:
    """Return a picture, `[3, SIZE, SIZE]` in -1..1, and its prompt's word for each slot."""
    colour, thing, ground, sky = words = [rng.choice(options) for options in SLOTS.values()]
    top, low, sun, light = _SKIES[sky]
    horizon = int(_CANVAS * rng.uniform(0.58, 0.7))
    far, near = (tuple(c * light * shade for c in _GROUNDS[ground]) for shade in (1.0, 0.75))
    backdrop = np.concatenate(
        [_gradient(top, low, horizon), _gradient(far, near, _CANVAS - horizon)]
    )
    picture = Image.fromarray(backdrop.astype(np.uint8))
    pen = ImageDraw.Draw(picture)
    pen.circle(
        (_CANVAS * rng.choice((0.15, 0.85)), _CANVAS * rng.uniform(0.13, 0.22)),
        _CANVAS * 0.075,
        sun,
    )

    size = _CANVAS * rng.uniform(0.52, 0.62)
    foot = (_CANVAS * rng.uniform(0.38, 0.62), _CANVAS * rng.uniform(0.8, 0.9))
    for shape, corners, fill in _THINGS[thing]:
        points = [foot[i % 2] + size * value for i, value in enumerate(corners)]
        if shape == "dome":
            pen.pieslice(points, 180, 360, fill or _COLOURS[colour])
        else:
            getattr(pen, shape)(points, fill or _COLOURS[colour])
    return torch.from_numpy(np.array(picture.reduce(2))).permute(2, 0, 1) / 127.5 - 1, words
