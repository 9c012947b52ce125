"""What a worker is asked to do, and what has been computed ahead."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .graph import Graph, NodeKey
from .packs import Monkeypatch
from .prompts import ApiPrompt
from .rules import Plan
from .side_effects import FileRead
from .values import Outputs


@dataclass(frozen=True)
class Request:
    """A prompt for a worker, with all that it needs from ComfyUI's process."""

    prompt_id: str
    nodes: ApiPrompt
    """Those that the worker must not ask have their `is_changed` filled in."""
    extra_data: dict[str, Any]
    graph: Graph
    plan: Plan
    given: Mapping[int, Outputs | None]
    """The outputs of the plan's given nodes, by version. None: as in the previous request."""
    max_bytes: float
    """The most that the results may take."""
    torch_switches: Mapping[str, Any]


class NodeResult(NamedTuple):
    outputs: Outputs
    ui: dict[str, Any] | None
    is_partial: bool = False
    """Whether an output that nothing reads was left out, since it is no data."""


class Event(NamedTuple):
    """A message for the client that queued the prompt."""

    type: str | int
    data: Any


class Progress(NamedTuple):
    """How far a worker has come."""

    node_id: str
    value: float = 0
    total: float = 1
    preview: Any = None


class Failure(NamedTuple):
    """Why a worker has no results."""

    reason: str
    unsafe_node: str | None = None
    """The node that must not run ahead again. The reason then continues its name."""


@dataclass
class Evaluation:
    """The results of a part of a prompt, and what must still be true at its turn."""

    results: dict[str, NodeResult]
    nodes: ApiPrompt
    """The results' nodes and their ancestors as they were evaluated, with each `is_changed`."""
    seconds: float = 0
    reads: list[FileRead] = field(default_factory=list)
    ui: dict[str, Any] = field(default_factory=dict)
    """What the nodes add to the history, by id."""
    events: list[Event] = field(default_factory=list)
    monkeypatches: frozenset[Monkeypatch] | None = None
    """What other packs had changed in the worker's ComfyUI."""
    foreign_nodes: frozenset[NodeKey] = frozenset()
    """The other packs' nodes that the worker has run for it."""
    editors: list[str] = field(default_factory=list)
    """The nodes that have written to a model's weights, which ComfyUI must see to itself."""
