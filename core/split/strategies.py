"""What has been proved of a model, under a key that changes with its code and its switches but not with its sizes."""

import hashlib
import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base import drafts
from ..patches import foreign

FROM_SPEC, GATHER_KV, REPLICATED = STRATEGIES = "record", "lean", "replicated"
"""A block's verdict, under its path. The fastest comes first."""
BETWEEN, BATCH, NO_GATHER_KV, NO_SPEC, USUAL = (
    "(between)",
    "(batch)",
    "(no lean)",
    "(no record)",
    "(usual)",
)
"""Verdicts on the whole model."""
AUXILIARY = "(aside) "
"""Before the path of a block, for its calls that are no part of the chain."""
APART, TOGETHER = "apart", "together"
"""Those on rows between the blocks, and on the samples of a batch."""
_MOST_KEYS, _MAX_BYTES = 500, 1 << 24
_OUR_CODE = "split/*.py", "runtime/splitter.py", "parallel/attention_routing.py", "base/numerics.py"
"""The files under `core/` whose change makes every stored proof stale."""
_in_memory: dict[Path | None, dict[str, dict[str, str]]] = {}


def digest(*facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


@cache
def _of_file(path: str | Path | None) -> str:
    with suppress(OSError, TypeError):
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()  # type: ignore[arg-type]
    return ""


def _roughly(value: Any) -> Any:
    """A strength matters only where it is zero."""
    if isinstance(value, tuple | list):
        return sorted({one for one in map(_roughly, value) if isinstance(one, bool)}) or None
    return bool(value) if isinstance(value, bool | int | float) else None


@cache
def _switches(bases: tuple[Any, ...]) -> list[str]:
    """The names that its constructor knows, and so none that a host or a patch has left on it."""
    codes = (getattr(inspect.unwrap(base.__init__), "__code__", None) for base in bases)
    return sorted({name for code in codes if code for name in code.co_names})


def of_model(model: nn.Module, record: Any) -> str:
    """Its modules with their switches, the code that they run, and ours."""
    classes, facts = foreign.classes_of(modules := list(model.modules())), list[Any]()
    for module in modules:
        own, names = (
            vars(module),
            () if foreign.is_layer(module) else _switches(module.__class__.__mro__),
        )
        facts += [
            type(module).__name__,
            type(own.get("processor")).__name__,
            getattr(module, "quant_format", 0),
        ]
        facts += [
            own[name] if isinstance(own[name], str) else _roughly(own[name])
            for name in names
            if name in own
        ]
    files = [getattr(one, "__file__", None) for one in foreign.files_of(classes)]
    ours = [
        path for pattern in _OUR_CODE for path in sorted(Path(__file__).parents[1].glob(pattern))
    ]
    code = [
        *map(foreign.digest, classes),
        *map(_of_file, [*files, *ours]),
        torch.__version__,
        sys.version_info[:2],
    ]
    return digest(facts, code, _described(record))


def _described(value: Any) -> Any:
    if isinstance(value, Mapping) or hasattr(value, "__dataclass_fields__"):
        return [
            (name, _described(one))
            for name, one in (value if isinstance(value, Mapping) else vars(value)).items()
        ]
    if isinstance(value, list | tuple):
        return list(map(_described, value))
    cells = getattr(value, "__closure__", None) or ()
    return (
        (foreign.digest(value), [_described(cell.cell_contents) for cell in cells])
        if callable(value)
        else repr(value)
    )


def of_arguments(arguments: Mapping[Any, Any], depth: int = 2) -> list[Any]:
    """Which a call has, without their sizes."""

    def kind(value: Any) -> Any:
        if isinstance(value, Mapping) and depth:
            return of_arguments(value, depth - 1)
        return value.ndim if isinstance(value, torch.Tensor) else isinstance(value, bool) and value

    return sorted(f"{name} {kind(value)}" for name, value in arguments.items() if value is not None)


def of_a_call(args: Mapping[Any, Any]) -> list[str]:
    """Of a block: which arguments it has, and those that may switch it to other code."""
    given = ((name, one) for name, one in args.items() if one is not None)
    return [
        f"{name} {one if isinstance(one, bool | str) else callable(one) and foreign.name_of(one)}"
        for name, one in given
    ]


def are_all_by_spec(known: Mapping[str, str]) -> bool:
    """Whether no block of the chain needs whole tensors."""
    return not any(
        split in (GATHER_KV, REPLICATED)
        for entry, split in known.items()
        if not entry.startswith(AUXILIARY)
    )


class StrategyStore:
    """One run's view of the file. A damaged one counts as empty, and where none can be written memory stands in."""

    def __init__(self, file: Path | None) -> None:
        self._file, self._new = file, dict[str, dict[str, str]]()
        self._old = self._read() | _in_memory.get(file, {})
        if file:
            drafts.remove_abandoned(file)

    def _read(self) -> dict[str, dict[str, str]]:
        with (
            suppress(OSError, ValueError, RecursionError, AttributeError),
            self._file.open("rb") as file,  # type: ignore[union-attr]
        ):
            found = json.loads(file.read(_MAX_BYTES)).items()
            return {
                key: own for key, own in found if all(isinstance(one, str) for one in own.values())
            }
        return {}

    def __getitem__(self, key: str) -> dict[str, str]:
        return self._new.get(key) or self._old.get(key, {})

    def add(self, key: str, found: Mapping[str, str]) -> None:
        if (both := {**self[key], **found}) != self[key]:
            self._new[key] = both

    def save(self) -> None:
        new, self._new = self._new, {}
        self._old |= new
        if not new:
            return
        try:
            assert self._file
            others = [one for one in self._read().items() if one[0] not in new]
            drafts.replace_text(self._file, json.dumps(dict([*others, *new.items()][-_MOST_KEYS:])))
        except (OSError, AssertionError):
            _in_memory.setdefault(self._file, {}).update(new)
