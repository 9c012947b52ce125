"""A workflow as nodes and links, whichever format it is saved in.

Each change is also made in the saved data, which the field `data` of each part refers to.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_NODES = 10_000
ADDED_SUFFIX = " (added)"
"""This ends the title of an added node. Unlike a property, a title survives Export (API)."""
_SUFFIXES_IN_SAVED_WORKFLOWS = ADDED_SUFFIX, " (accelerate)"


class NotAWorkflow(ValueError):
    """The input can't be read as a workflow. The message is a clause that says why."""


@dataclass(eq=False)
class Level:
    """The main graph, or a subgraph's definition."""

    name: str = ""
    data: Any = None
    nodes: list["Node"] = field(default_factory=list)
    uses: list["Node"] = field(default_factory=list)
    """The nodes that stand for it in other levels."""
    ports: list[str] = field(default_factory=list)
    """The names of its inputs."""
    results: dict[int, "Link"] = field(default_factory=dict)
    """The link that arrives at each of its outputs."""


@dataclass(eq=False)
class Node:
    level: Level
    id: Any
    kind: str
    """Its class, such as `KSampler`.

    It is empty for the node from which a subgraph's inputs come.
    """
    title: str = ""
    data: Any = None
    off: str = ""
    """It is `bypassed` or `muted` if the node does not run, and otherwise empty."""
    inner: Level | None = None
    """The subgraph that it stands for."""
    inputs: dict[str, "Link"] = field(default_factory=dict)
    readers: dict["Link", None] = field(default_factory=dict)
    """The links that leave it, as an ordered set."""
    usual_title: str = ""
    """What the canvas shows for its kind.

    Where that is known, so is the node, and its id is left out.
    """

    @property
    def was_added(self) -> bool:
        """Whether it has the title that the editor gives."""
        return self.title.endswith(_SUFFIXES_IN_SAVED_WORKFLOWS)

    def __str__(self) -> str:
        name = self.title or self.usual_title or self.kind
        if not self.usual_title:
            name += f" #{self.id}"
        if self.level.name:
            name += f" in {self.level.name}"
        return "".join(letter if letter.isprintable() else " " for letter in name[:200])


@dataclass(eq=False)
class Link:
    source: Node
    slot: int
    """The index of the source's output."""
    target: Node
    name: str
    """The name of the target's input."""
    type: str
    data: Any = None
    bend: Any = None
    """The last reroute point that it is drawn through."""

    def attach(self) -> "Link":
        self.target.inputs[self.name] = self
        self.source.readers[self] = None
        return self

    def start_at(self, source: Node, slot: int) -> None:
        del self.source.readers[self]
        self.source = source
        self.slot = slot
        source.readers[self] = None


@dataclass(frozen=True)
class NodeType:
    """A node that can be added. Its first input and output carry what it changes."""

    id: str
    title: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    widgets: dict[str, Any]
    size: tuple[int, int]


class Workflow(ABC):
    """Subclasses read one format, and write each change back to it."""

    levels: list[Level]

    @abstractmethod
    def swap_value(self, node: Node, node_type: NodeType, name: str, value: Any) -> Any:
        """Set a widget of one of our nodes, unless a link gives it, and return what it held."""

    @abstractmethod
    def _add_node(self, level: Level, node_type: NodeType) -> Node: ...

    @abstractmethod
    def _drop_node(self, node: Node) -> None: ...

    @abstractmethod
    def _save(self, link: Link) -> None:
        """Write a link that is new, or that starts somewhere else."""

    @abstractmethod
    def _drop_link(self, link: Link) -> None: ...

    @abstractmethod
    def place(self, node: Node, before: Node) -> None:
        """Give a new node its place on the canvas."""

    @abstractmethod
    def finish(self) -> None:
        """Write what is cheaper to write once, after all changes."""

    def carries(self, link: Link, type: str) -> bool:
        """Return whether the link carries a value of this type, such as `MODEL`."""
        return link.type == type

    def takes(self, node: Node, type: str) -> bool:
        """Return whether the node has an input of this type."""
        return any(self.carries(link, type) for link in node.inputs.values())

    def notes(self) -> list[str]:
        """Return a message for each thing in the workflow that can't be changed."""
        return []

    def connect(
        self, source: Node, slot: int, target: Node, name: str, type: str, bend: Any = None
    ) -> None:
        self._save(Link(source, slot, target, name, type, bend=bend).attach())

    def insert(self, node_type: NodeType, links: Sequence[Link]) -> Node:
        """Put a new node into links that share their source and their bend.

        The reroute points stay in front of the new node.
        """
        first_link = links[0]
        input_name = next(iter(node_type.inputs))
        input_type = node_type.inputs[input_name]
        node = self._add_node(first_link.target.level, node_type)
        node.level.nodes.append(node)
        self.connect(
            first_link.source, first_link.slot, node, input_name, input_type, first_link.bend
        )
        for link in links:
            link.start_at(node, 0)
            link.bend = None
            self._save(link)
        return node

    def remove(self, node: Node, through: Link | None) -> None:
        """Remove a node. The readers of its first output get what came in by the link `through`.

        The node stays in its level's list, without links.
        """
        for link in list(node.readers):
            if through and link.slot == 0:
                link.start_at(through.source, through.slot)
                link.bend = through.bend if link.bend is None else link.bend
                self._save(link)
            else:
                self._cut(link)
        for link in list(node.inputs.values()):
            self._cut(link)
        self._drop_node(node)

    def _cut(self, link: Link) -> None:
        del link.source.readers[link]
        del link.target.inputs[link.name]
        self._drop_link(link)


def as_int(value: Any) -> Any:
    """Return 7.0, as some programs write it, as 7. Anything else stays as it is."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_count(count: int) -> None:
    if count > MAX_NODES:
        raise NotAWorkflow(f"it has {count:,} nodes, and the limit is {MAX_NODES:,}")
