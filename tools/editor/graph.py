"""A workflow as nodes and links, whichever format it is saved in. Each change is also made in the saved data."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_NODES = 10_000
MARK = " (accelerate)"
"""Ends the title of an added node. Unlike a property, a title survives Export (API)."""


class NotAWorkflow(ValueError):
    pass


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


@dataclass(eq=False)
class Node:
    level: Level
    id: Any
    kind: str
    """Empty for the node from which a subgraph's inputs come."""
    title: str = ""
    data: Any = None
    off: str = ""
    """`bypassed` or `muted`."""
    inner: Level | None = None
    inputs: dict[str, "Link"] = field(default_factory=dict)
    readers: list["Link"] = field(default_factory=list)
    usual_title: str = ""
    """What the canvas shows for its kind. Where that is known, so is the node, and its id is left out."""

    def __str__(self) -> str:
        name = self.title or self.usual_title or self.kind
        name += f" #{self.id}" * (not self.usual_title) + (
            f" in {self.level.name}" if self.level.name else ""
        )
        return "".join(letter if letter.isprintable() else " " for letter in name[:200])


@dataclass(eq=False)
class Link:
    source: Node
    slot: int
    target: Node
    name: str
    type: str
    data: Any = None
    bend: Any = None
    """The last reroute point that it is drawn through."""

    def attach(self) -> "Link":
        self.target.inputs[self.name] = self
        self.source.readers.append(self)
        return self

    def start_at(self, source: Node, slot: int) -> None:
        self.source.readers.remove(self)
        self.source, self.slot = source, slot
        source.readers.append(self)


@dataclass(frozen=True)
class Kind:
    """A node that can be added. Its first input and output carry what it changes."""

    id: str
    title: str
    inputs: dict[str, str]
    outputs: dict[str, str]
    widgets: dict[str, Any]
    size: tuple[int, int]


class Workflow(ABC):
    levels: list[Level]

    @abstractmethod
    def swap_value(self, node: Node, kind: Kind, name: str, value: Any) -> Any:
        """Sets a widget of one of our nodes, unless a link gives it. Returns what it held."""

    @abstractmethod
    def _add_node(self, level: Level, kind: Kind) -> Node: ...

    @abstractmethod
    def _drop_node(self, node: Node) -> None: ...

    @abstractmethod
    def _save(self, link: Link) -> None:
        """Writes a link that is new, or that starts somewhere else."""

    @abstractmethod
    def _drop_link(self, link: Link) -> None: ...

    @abstractmethod
    def place(self, nodes: Sequence[Node], before: Node) -> None:
        """Gives new nodes their places on the canvas."""

    def carries(self, link: Link, type: str) -> bool:
        return link.type == type

    def takes(self, node: Node, type: str) -> bool:
        """Whether it has such an input, linked or not."""
        return any(self.carries(link, type) for link in node.inputs.values())

    def notes(self) -> list[str]:
        """What this format holds that can't be changed."""
        return []

    def connect(
        self, source: Node, slot: int, target: Node, name: str, type: str, bend: Any = None
    ) -> None:
        self._save(Link(source, slot, target, name, type, bend=bend).attach())

    def insert(self, kind: Kind, links: Sequence[Link]) -> Node:
        """Into links that share their source and their bend. The reroute points stay in front of the new node."""
        first, ((name, type), *_) = links[0], kind.inputs.items()
        node = self._add_node(first.target.level, kind)
        node.level.nodes.append(node)
        self.connect(first.source, first.slot, node, name, type, first.bend)
        for link in links:
            link.start_at(node, 0)
            link.bend = None
            self._save(link)
        return node

    def remove(self, node: Node, through: Link | None) -> None:
        """The readers of its first output get what came in `through`."""
        for link in list(node.readers):
            if through and link.slot == 0:
                link.start_at(through.source, through.slot)
                link.bend = through.bend if link.bend is None else link.bend
                self._save(link)
            else:
                self._cut(link)
        for link in list(node.inputs.values()):
            self._cut(link)
        node.level.nodes.remove(node)
        self._drop_node(node)

    def _cut(self, link: Link) -> None:
        link.source.readers.remove(link)
        del link.target.inputs[link.name]
        self._drop_link(link)


def whole(value: Any) -> Any:
    """Some programs write 7 as 7.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def check_count(count: int) -> None:
    if count > MAX_NODES:
        raise NotAWorkflow(f"it has {count:,} nodes, and the limit is {MAX_NODES:,}")


def reach(first: Iterable[Any], following: Callable[[Any], Iterable[Any]]) -> Iterator[Any]:
    """Each item once, so that it ends on a graph with cycles too."""
    waiting = list(dict.fromkeys(first))
    seen = set(waiting)
    for item in waiting:
        yield item
        new = [one for one in dict.fromkeys(following(item)) if one not in seen]
        seen.update(new)
        waiting += new


def behind(link: Link) -> list[Link] | None:
    """Where a link's source only hands a value on, the links that bring it. Otherwise None."""
    source = link.source
    if source.inner:
        return [source.inner.results[link.slot]] if link.slot in source.inner.results else []
    if not source.kind:
        name = _port_of(link)
        return [use.inputs[name] for use in source.level.uses if name in use.inputs]
    if source.kind in ("Reroute", "SetNode", "GetNode") or "switch" in source.kind.lower():
        return [
            one for name, one in source.inputs.items() if name not in ("switch", "select", "index")
        ]
    return None


def _port_of(link: Link) -> str:
    ports = link.source.level.ports
    return ports[link.slot] if 0 <= link.slot < len(ports) else ""


def makers(link: Link) -> list[Node]:
    """The nodes that make or change the model or VAE on a link, in any position of any switch."""

    def following(one: Link) -> list[Link]:
        found = behind(one)
        return (
            [own for own in one.source.inputs.values() if own.type == link.type]
            if found is None
            else found
        )

    return list(
        dict.fromkeys(one.source for one in reach([link], following) if behind(one) is None)
    )


def ancestors(node: Node) -> set[Node]:
    """In its own level."""
    return set(reach([node], lambda one: (link.source for link in one.inputs.values()))) - {node}
