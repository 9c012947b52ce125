"""Shrinks any model's default config, guessing each setting's meaning from its name."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

_HEADS = re.compile(r"(^|_)(n|num)?_?heads$")
_SHARED_HEADS = re.compile(r"kv|key_value|groups")
_DEPTH = re.compile(r"((^|_)(num|n)_.*(layers?|blocks)|depth|depth_\w+|^layers|_layers)$")
_WIDTH = (
    "hidden_size",
    "dim",
    "inner_dim",
    "model_dim",
    "embed_dim",
    "model_channels",
    "hidden_dim",
    "features",
)
_MLP = re.compile(r"ffn?_(hidden_)?(dim|size)$|intermediate_(size|dim)$")
_SIZE = re.compile("dim|channels|features|size")
_COUNT = re.compile("vocab|codebook|max|sample")
_WIDE = 1024
_NARROW = 256
HEADS = 4
# Trial widths. No real layer has them, so an error that names one tells which input is wrong.
_PRIMES = 101, 103, 107, 109, 113, 127, 131, 137
_SHAPE_ERRORS = (
    r"x(?P<given>\d+) and (?P<wanted>\d+)x",
    r"normalized_shape=\[(?P<wanted>\d+)\].* (?P<given>\d+)\]",
    r"to have (?P<wanted>\d+) channels, but got (?P<given>\d+)",
    r"tensor a \((?P<given>\d+)\) must match the size of tensor b \((?P<wanted>\d+)\)",
)
T = TypeVar("T")


def defaults(model_class: Any) -> dict[str, Any]:
    """Return a constructor's defaults, with those of the bases that it passes keywords on to."""
    settings: dict[str, Any] = {}
    for base in model_class.__mro__:
        parameters = inspect.signature(base.__init__).parameters.values()
        base_defaults = {
            parameter.name: parameter.default
            for parameter in parameters
            if parameter.default is not parameter.empty
        }
        settings = base_defaults | settings
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return settings


def shrunk(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings to change for two blocks of a kind and four heads of the real width."""
    numbers = {name: value for name, value in config.items() if type(value) is int}
    heads = next(
        (
            value
            for name, value in numbers.items()
            if _HEADS.search(name) and not _SHARED_HEADS.search(name)
        ),
        0,
    )
    head_width = next((value for name, value in numbers.items() if name.endswith("head_dim")), 0)
    width = heads * head_width or next((numbers[name] for name in _WIDTH if name in numbers), 0)
    changes = {}
    for name, value in numbers.items():
        if _HEADS.search(name) or name.endswith("kvheads"):
            changes[name] = (
                HEADS if value == heads or not _SHARED_HEADS.search(name) else HEADS // 2
            )
        elif _DEPTH.search(name):
            changes[name] = min(value, 2)
        elif _MLP.search(name):
            changes[name] = min(value, 256)
        elif heads and value == width:
            changes[name] = width // heads * HEADS
        elif value >= _WIDE and _SIZE.search(name) and not _COUNT.search(name):
            changes[name] = _NARROW
    return changes


def _width_mismatch(error: RuntimeError) -> tuple[int, int] | None:
    """Return the given and the wanted width, if this is one of torch's errors about shapes."""
    for pattern in _SHAPE_ERRORS:
        match = re.search(pattern, str(error))
        if match:
            return int(match["given"]), int(match["wanted"])
    return None


def fitted(call: Callable[[Callable[[str], int]], T]) -> T:
    """Repeat `call` until the widths of a model's inputs fit, and return its result.

    `call` asks for each width by name, and torch's errors say what it should have been.
    """
    widths: dict[str, int] = {}

    def width_of(name: str) -> int:
        return widths.setdefault(name, _PRIMES[len(widths) % len(_PRIMES)])

    while True:
        try:
            return call(width_of)
        except RuntimeError as error:
            mismatch = _width_mismatch(error)
            if mismatch is None:
                raise
            actual, wanted = mismatch
            wrong = [name for name, width in widths.items() if width == actual]
            if not wrong or actual not in _PRIMES:
                raise
            widths[wrong[0]] = wanted
