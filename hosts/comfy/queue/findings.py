"""Collects what prompts have shown about other packs' nodes, and about failures."""

from collections import Counter
from collections.abc import Iterable

from .graph import Graph, ModelKey, Node, NodeKey, may_hold_a_model
from .rules import Claim, Knowledge

_ALWAYS_RUNS = "asks to run anew in every prompt"
_REMEMBERED_MODELS = 1000
_FAILURES_TO_GIVE_UP = 2


class Findings:
    """What ComfyUI's process has learnt. None of it is stored, since packs get updated."""

    def __init__(self) -> None:
        self.unsafe: dict[NodeKey, str] = {}
        self.refuted: set[Claim] = set()
        self._always_running: set[NodeKey] = set()
        self._model_users: dict[ModelKey, frozenset[Node]] = {}
        self._edit_counts: Counter[NodeKey] = Counter()
        self._pack_nodes: dict[str, dict[NodeKey, int]] = {}
        self._failures: dict[int, list[str]] = {}
        """By a prompt's shape, why the latest such prompts have failed in a worker."""

    def knowledge(self) -> Knowledge:
        unsafe = dict.fromkeys(self._always_running, _ALWAYS_RUNS) | self.unsafe
        return Knowledge(
            unsafe=unsafe,
            refuted=frozenset(self.refuted),
            model_users=self._model_users,
            edit_counts=self._edit_counts,
            pack_nodes=self._pack_nodes,
        )

    def note_always_running(self, nodes: Iterable[Node]) -> None:
        self._always_running.update(node.key for node in nodes)

    def note_prompt(self, graph: Graph) -> None:
        """Remember the other packs' nodes of a prompt that has run, and which models they had."""
        for node in graph:
            if node.is_stock:
                continue
            self._pack_nodes.setdefault(node.pack, {})[node.key] = graph.signatures[node.id]
            for model in _models_behind(graph, node):
                users = self._model_users.pop(model, frozenset())
                if all(user.key != node.key for user in users):
                    users |= {node}
                self._model_users[model] = users
        while len(self._model_users) > _REMEMBERED_MODELS:
            del self._model_users[next(iter(self._model_users))]

    def note_edits(self, nodes: Iterable[Node]) -> None:
        """Outdate what trials have shown of these nodes, since they have written to weights."""
        self._edit_counts.update(node.key for node in nodes)

    def note_failure(self, shape: int, reason: str) -> None:
        self._failures.setdefault(shape, []).append(reason)

    def note_success(self, shape: int) -> None:
        self._failures.pop(shape, None)

    def why_given_up(self, shape: int) -> str:
        """Return why workers are offered no more prompts of this shape, or ""."""
        reasons = self._failures.get(shape, [])
        return reasons[-1] if len(reasons) >= _FAILURES_TO_GIVE_UP else ""

    def end_queue(self) -> None:
        """Forget what may not hold for the next prompts that are queued."""
        self._always_running.clear()
        self._failures.clear()


def _models_behind(graph: Graph, node: Node) -> set[ModelKey]:
    """Return the loaded models that reach this node."""
    sources = (graph.nodes[link.source] for link in graph.model_links_behind(node))
    return {source.model_key for source in sources if _is_loader(source)}


def _is_loader(node: Node) -> bool:
    makes_a_model = any(may_hold_a_model(output_type) for output_type in node.output_types)
    return makes_a_model and not any(link.may_hold_a_model for link in node.links)
