"""What an edit tells the user. Each thing is said once, with all the nodes that it applies to."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from .graph import Node

_MAX_NAMED = 5  # nodes in one message


@dataclass
class Changes:
    changed: list[str] = field(default_factory=list)
    left: list[str] = field(default_factory=list)
    """What was left alone, and why."""
    advice: str = ""
    cached: bool = False
    """Whether a node was added that may skip steps."""
    added: list[str] = field(default_factory=list)
    """The ids of the new nodes."""


class Messages:
    """Collects sentences, each of which has `{}` where its nodes are named."""

    def __init__(self) -> None:
        self._nodes_by_sentence: dict[str, dict[Node, None]] = defaultdict(dict)

    def add(self, sentence: str, *nodes: Node) -> None:
        self._nodes_by_sentence[sentence].update(dict.fromkeys(nodes))

    def lines(self) -> list[str]:
        return [
            sentence.format(_names(nodes)) for sentence, nodes in self._nodes_by_sentence.items()
        ]


def _names(nodes: Iterable[Node]) -> str:
    counts = Counter(map(str, nodes))
    names = [name if count == 1 else f"{name} ({count} of them)" for name, count in counts.items()]
    if len(names) > _MAX_NAMED:
        names[_MAX_NAMED:] = [f"{len(names) - _MAX_NAMED} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
