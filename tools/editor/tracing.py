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


class ProducerSearch:
    """Looks for a certain node among those that make or change the model or VAE on a link.

    It follows every position of every switch. All its searches together visit each link once.
    """

    def __init__(self, type: str, is_wanted: Callable[[Node], bool]) -> None:
        self._type = type
        self._is_wanted = is_wanted
        self._found: dict[tuple[Node, int], Node | None] = {}
        """By a node and one of its outputs, what was found behind that."""

    def find(self, link: Link) -> Node | None:
        path: list[tuple[Node, int]] = []
        pending = [iter([link])]
        while pending:
            earlier = next(pending[-1], None)
            if earlier is None:
                pending.pop()
                del path[-1:]
                continue
            output = earlier.source, earlier.slot
            is_new = output not in self._found
            if is_new:
                self._found[output] = earlier.source if self._is_wanted(earlier.source) else None
            found = self._found[output]
            if found:
                self._found.update(dict.fromkeys(path, found))
                return found
            if is_new:
                path.append(output)
                pending.append(iter(upstream(earlier, self._type)))
        return None


def ancestors(*nodes: Node) -> set[Node]:
    """Return the nodes of their own level that must run before any of these."""
    return set(traverse([source for node in nodes for source in _sources(node)], _sources))


def descendants(node: Node) -> set[Node]:
    """Return the node and those of its own level that must run after it."""
    return set(traverse([node], _targets))


def _sources(node: Node) -> list[Node]:
    return [link.source for link in node.inputs.values()]


def _targets(node: Node) -> list[Node]:
    return [link.target for link in node.readers]
