"""Makes a miniature of any model from its constructor's defaults, by what its settings are called."""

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
_SIZE, _COUNT = re.compile("dim|channels|features|size"), re.compile("vocab|codebook|max|sample")
_WIDE, _NARROW, HEADS = 1024, 256, 4
_PRIMES = 101, 103, 107, 109, 113, 127, 131, 137
_EXPECTED = (
    r"x(?P<given>\d+) and (?P<wanted>\d+)x",
    r"normalized_shape=\[(?P<wanted>\d+)\].* (?P<given>\d+)\]",
    r"to have (?P<wanted>\d+) channels, but got (?P<given>\d+)",
    r"tensor a \((?P<given>\d+)\) must match the size of tensor b \((?P<wanted>\d+)\)",
)
T = TypeVar("T")


def defaults(kind: Any) -> dict[str, Any]:
    """With those of the classes that it passes its keywords on to."""
    found: dict[str, Any] = {}
    for base in kind.__mro__:
        own = inspect.signature(base.__init__).parameters.values()
        found = {one.name: one.default for one in own if one.default is not one.empty} | found
        if not any(one.kind is one.VAR_KEYWORD for one in own):
            break
    return found


def shrunk(config: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that change: two blocks of a kind, four heads of the real width, and whatever follows from those."""
    numbers = {name: one for name, one in config.items() if type(one) is int}
    heads = next(
        (
            one
            for name, one in numbers.items()
            if _HEADS.search(name) and not _SHARED_HEADS.search(name)
        ),
        0,
    )
    head_width = next((one for name, one in numbers.items() if name.endswith("head_dim")), 0)
    width = heads * head_width or next((numbers[name] for name in _WIDTH if name in numbers), 0)
    found = {}
    for name, one in numbers.items():
        if _HEADS.search(name) or name.endswith("kvheads"):
            found[name] = HEADS if one == heads or not _SHARED_HEADS.search(name) else HEADS // 2
        elif _DEPTH.search(name):
            found[name] = min(one, 2)
        elif _MLP.search(name):
            found[name] = min(one, 256)
        elif heads and one == width:
            found[name] = width // heads * HEADS
        elif one >= _WIDE and _SIZE.search(name) and not _COUNT.search(name):
            found[name] = _NARROW
    return found


def fitted(call: Callable[[Callable[[str], int]], T]) -> T:
    """Finds the widths of a model's inputs. `call` asks for each by name, and torch's errors say what fits."""
    widths: dict[str, int] = {}
    while True:
        try:
            return call(lambda name: widths.setdefault(name, _PRIMES[len(widths) % len(_PRIMES)]))
        except RuntimeError as error:
            said = next(
                filter(None, (re.search(pattern, str(error)) for pattern in _EXPECTED)), None
            )
            wrong = [
                name
                for name, one in widths.items()
                if said and one == int(said["given"]) and one in _PRIMES
            ]
            if not (said and wrong):
                raise
            widths[wrong[0]] = int(said["wanted"])
