"""Follows links back through a workflow, past reroutes, switches and the borders of subgraphs."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from .graph import Link, Node

WIRING_NODES = "Reroute", "SetNode", "GetNode"
"""These only hand on what they are given."""
_SWITCH_CONTROLS = "switch", "select", "index"

T = TypeVar("T")


def traverse(starts: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """Yield all that can be reached, breadth first. Each item comes once, so cycles do no harm."""
    queue = list(dict.fromkeys(starts))
    seen = set(queue)
    for item in queue:
        yield item
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                queue.append(neighbour)


def passed_through(link: Link) -> list[Link] | None:
    """Return the links that bring this link's value, or None if its source makes the
    value itself.
    """
    source = link.source
    if source.inner:  # it comes out of a subgraph
        results = source.inner.results
        return [results[link.slot]] if link.slot in results else []
    if not source.kind:  # it comes into a subgraph
        ports = source.level.ports
        name = ports[link.slot] if 0 <= link.slot < len(ports) else ""
        return [use.inputs[name] for use in source.level.uses if name in use.inputs]
    if source.kind in WIRING_NODES or "switch" in source.kind.lower():
        return [earlier for name, earlier in source.inputs.items() if name not in _SWITCH_CONTROLS]
    return None


def upstream(link: Link, type: str) -> list[Link]:
    """Return the links one step further back that carry this link's model or VAE."""
    earlier_links = passed_through(link)
    if earlier_links is not None:
        return earlier_links
    return [earlier for earlier in link.source.inputs.values() if earlier.type == type]


def producers(link: Link) -> list[Node]:
    """Return the nodes that make or change the model or VAE on a link, in any position of any
    switch.
    """
    links = traverse([link], lambda earlier: upstream(earlier, link.type))
    nodes = [earlier.source for earlier in links if passed_through(earlier) is None]
    return list(dict.fromkeys(nodes))


def ancestors(node: Node) -> set[Node]:
    """Return the nodes of its own level that must run before it."""
    return set(traverse([node], _sources)) - {node}


def descendants(node: Node) -> set[Node]:
    """Return the node and those of its own level that must run after it."""
    return set(traverse([node], _targets))


def _sources(node: Node) -> list[Node]:
    return [link.source for link in node.inputs.values()]


def _targets(node: Node) -> list[Node]:
    return [link.target for link in node.readers]
