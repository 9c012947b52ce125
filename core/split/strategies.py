"""The strategies by which a block can be split, and the store of those that are proved for a model.

A proof's key changes with the model's code and switches, but not with its sizes. The strings below
stand in users' files and reports, so they must not change.
"""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..base.json_store import JsonStore
from ..base.quantization import quantization_format
from ..models.spec import ModelSpec
from ..patches import foreign

FROM_SPEC = "record"
GATHER_KV = "lean"
REPLICATED = "replicated"
STRATEGIES = (FROM_SPEC, GATHER_KV, REPLICATED)
"""What may be stored for a block, under its path. The fastest comes first."""
AUXILIARY = "(aside) "
"""Stands before a block's path, for those of its calls that are no part of the chain of blocks."""

# The names of findings about the whole model.
BETWEEN = "(between)"
"""Whether tokens stay `APART` between the blocks, or the model needs them `TOGETHER` there."""
BATCH = "(batch)"
"""Whether the samples of a batch may be computed `APART`, or only `TOGETHER`."""
NO_GATHER_KV = "(no lean)"
"""Present if gather-KV has let NaN escape from a block."""
NO_SPEC = "(no record)"
"""Why the model's spec can't be used."""
USUAL = "(usual)"
"""The strategy of most blocks, which the planner goes by."""
APART = "apart"
TOGETHER = "together"

_MAX_KEYS = 500
_DIGEST_LENGTH = 24
_OUR_CODE = (
    "split/*.py",
    "runtime/splitter.py",
    "parallel/attention_routing.py",
    "attention/hybrid.py",
    "attention/kernel.py",
    "base/numerics.py",
    "base/quantization.py",
    "base/torch_private.py",
)
"""The files under `core/` that decide a split. A change to one makes every stored proof stale."""


class StrategyStore:
    """One run's view of the file of proofs, which maps each key to names and their findings.

    A damaged file counts as empty. Where none can be written, proofs last as long as the process.
    """

    def __init__(self, file: Path | None) -> None:
        self._store = JsonStore(file, _MAX_KEYS)
        self._saved: dict[str, dict[str, str]] = {
            key: entry for key, entry in self._store.read().items() if _is_well_formed(entry)
        }
        self._unsaved: dict[str, dict[str, str]] = {}

    def __getitem__(self, key: str) -> dict[str, str]:
        if key in self._unsaved:
            return self._unsaved[key]
        return self._saved.get(key, {})

    def add(self, key: str, findings: Mapping[str, str]) -> None:
        """Add findings to those under `key`. Only this view has them until it is saved."""
        merged = {**self[key], **findings}
        if merged != self[key]:
            self._unsaved[key] = merged

    def save(self) -> None:
        """Write what was added, and keep what other processes have written meanwhile."""
        new_entries = self._unsaved
        if not new_entries:
            return
        self._unsaved = {}
        self._saved.update(new_entries)
        self._store.update(new_entries)


def _is_well_formed(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(value, str) for value in entry.values())


def are_all_by_spec(strategies: Mapping[str, str]) -> bool:
    """Return whether no block of the chain is known to need whole tensors."""
    return not any(
        strategy in (GATHER_KV, REPLICATED)
        for name, strategy in strategies.items()
        if not name.startswith(AUXILIARY)
    )


def digest(*facts: Any) -> str:
    """Return a short hash of the facts' `repr`."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:_DIGEST_LENGTH]


def digest_model(model: nn.Module, spec: ModelSpec | None) -> str:
    """Return a hash of a model's modules and switches, their code and ours, and the spec."""
    modules = list(model.modules())
    classes = foreign.classes_of(modules)
    structure = [fact for module in modules for fact in _describe_module(module)]

    files = [getattr(source, "__file__", None) for source in foreign.files_of(classes)]
    core = Path(__file__).parents[1]
    for pattern in _OUR_CODE:
        files += sorted(core.glob(pattern))
    code = [
        *map(foreign.code_digest, classes),
        *map(_digest_file, files),
        torch.__version__,
        sys.version_info[:2],
    ]
    return digest(structure, code, _describe_spec(spec))


def describe_model_arguments(arguments: Mapping[Any, Any], depth: int = 2) -> list[str]:
    """Describe which arguments a model call has, without their sizes, and `depth` levels within."""

    def describe(value: Any) -> object:
        if isinstance(value, Mapping) and depth:
            return describe_model_arguments(value, depth - 1)
        if isinstance(value, torch.Tensor):
            return value.ndim
        return value is True

    return sorted(
        f"{name} {describe(value)}" for name, value in arguments.items() if value is not None
    )


def describe_block_arguments(arguments: Mapping[Any, Any]) -> list[str]:
    """Describe which arguments a block's call has, with the values that may lead to other code."""

    def describe(value: Any) -> object:
        if isinstance(value, bool | str):
            return value
        return foreign.name_of(value) if callable(value) else False

    return [f"{name} {describe(value)}" for name, value in arguments.items() if value is not None]


def _describe_module(module: nn.Module) -> list[Any]:
    """Return the facts about one module that may decide which code it runs."""
    attributes = vars(module)
    facts: list[Any] = [
        type(module).__name__,
        type(attributes.get("processor")).__name__,
        quantization_format(module),
    ]
    if foreign.holds_weights(module):
        return facts
    for name in _constructor_names(module.__class__.__mro__):
        if name in attributes:
            value = attributes[name]
            facts.append(value if isinstance(value, str) else _as_switch(value))
    return facts


@cache
def _constructor_names(classes: tuple[Any, ...]) -> list[str]:
    """Return the names that these constructors use, and so none added by a host or a patch."""
    names: set[str] = set()
    for base in classes:
        code = getattr(inspect.unwrap(base.__init__), "__code__", None)
        if code:
            names.update(code.co_names)
    return sorted(names)


def _as_switch(value: object) -> bool | list[bool] | None:
    """Reduce numbers to whether they are zero, since a strength matters only there."""
    if isinstance(value, bool | int | float):
        return bool(value)
    if isinstance(value, tuple | list):
        switches = {switch for switch in map(_as_switch, value) if isinstance(switch, bool)}
        return sorted(switches) if switches else None
    return None


def _describe_spec(value: Any) -> Any:
    """Turn a spec, or a part of one, into data whose `repr` is the same in every process."""
    if isinstance(value, Mapping):
        return [(name, _describe_spec(item)) for name, item in value.items()]
    if hasattr(value, "__dataclass_fields__"):
        return _describe_spec(vars(value))
    if isinstance(value, list | tuple):
        return [_describe_spec(item) for item in value]
    if callable(value):
        cells = getattr(value, "__closure__", None) or ()
        return foreign.code_digest(value), [_describe_spec(cell.cell_contents) for cell in cells]
    return repr(value)


@cache
def _digest_file(path: str | Path | None) -> str:
    """Return the hash of a source file, or an empty string if there is none to read."""
    if path is None:
        return ""
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except (OSError, TypeError):
        return ""
