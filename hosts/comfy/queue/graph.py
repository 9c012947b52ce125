"""A prompt's nodes and links, with what the rules need to know of each. It needs no ComfyUI."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from graphlib import TopologicalSorter
from typing import NamedTuple

ACCELERATE_NODE = "BlockstrideAccelerate"
PICTURE_TYPES = frozenset({"LATENT", "IMAGE", "AUDIO", "VIDEO"})
_PLAIN_TYPES = {"INT", "FLOAT", "BOOLEAN", "STRING", "COMBO"}
_DATA_TYPES = PICTURE_TYPES | _PLAIN_TYPES | {"MASK", "SIGMAS", "CONDITIONING", "*"}


def may_hold_a_model(link_type: str) -> bool:
    """Return whether a link's type is anything but one of the usual kinds of data."""
    return link_type not in _DATA_TYPES


class Kind(Enum):
    """How much is known about what a node does."""

    FUNCTION = auto()
    """It is ComfyUI's or ours, or was declared stateless. Its outputs follow from its inputs."""
    ACTION = auto()
    """It is there to save, show, train or call a service."""
    FOREIGN = auto()
    """It is another pack's, and may do anything."""


class Link(NamedTuple):
    """An input that another node's output feeds."""

    source: str
    slot: int
    type: str
    is_lazy: bool = False
    """Whether the node may turn out not to need it."""

    @property
    def may_hold_a_model(self) -> bool:
        return may_hold_a_model(self.type)


class NodeKey(NamedTuple):
    """Names a node in all prompts of one workflow, whatever its inputs."""

    id: str
    class_type: str


class ModelKey(NamedTuple):
    """Names a loaded model. ComfyUI shares it between loaders of any id that have these inputs."""

    class_type: str
    widgets: str


@dataclass(frozen=True)
class Node:
    id: str
    class_type: str
    title: str
    kind: Kind
    is_stock: bool
    """Whether it is ComfyUI's or ours."""
    links: tuple[Link, ...]
    widgets: str
    """The values of its other inputs, as text."""
    output_types: tuple[str, ...]
    pack: str = ""
    """The other pack that it belongs to, if any."""
    sampler_pack: str = ""
    """The other pack whose sampler it chooses by name, if any."""

    @property
    def key(self) -> NodeKey:
        return NodeKey(self.id, self.class_type)

    @property
    def model_key(self) -> ModelKey:
        return ModelKey(self.class_type, self.widgets)

    def __str__(self) -> str:
        return f"{self.title} (node {self.id})"


class Graph:
    """The nodes that some outputs depend on."""

    def __init__(self, nodes: Mapping[str, Node], outputs: Sequence[str]) -> None:
        self.outputs = outputs
        self.nodes = nodes
        sources = {
            node_id: [link.source for link in nodes[node_id].links]
            for node_id in self.lineage(outputs)
        }
        order = TopologicalSorter(sources).static_order()
        self.nodes = {node_id: nodes[node_id] for node_id in order}
        """By id, with each node after all that it depends on."""

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes.values())

    def lineage(self, node_ids: Iterable[str], ends: Iterable[str] = ()) -> set[str]:
        """Return these nodes and their ancestors, but none that lies behind one of the `ends`."""
        ends = set(ends)
        lineage = set()
        pending = list(node_ids)
        while pending:
            node_id = pending.pop()
            if node_id not in lineage:
                lineage.add(node_id)
                if node_id not in ends:
                    pending += [link.source for link in self.nodes[node_id].links]
        return lineage

    def with_descendants(self, node_ids: Iterable[str]) -> set[str]:
        """Return these nodes, and all that depend on them."""
        reached = set(node_ids)
        for node in self:
            if any(link.source in reached for link in node.links):
                reached.add(node.id)
        return reached

    def model_links_behind(self, node: Node) -> set[Link]:
        """Return the links by which models reach this node, as they are or as clones."""
        links = set()
        pending = [node]
        while pending:
            for link in pending.pop().links:
                is_known_data = not link.may_hold_a_model and link.type != "*"
                if not is_known_data and link not in links:
                    links.add(link)
                    pending.append(self.nodes[link.source])
        return links

    @cached_property
    def signatures(self) -> dict[str, int]:
        """For each node, a number that another prompt's has too if it has the same ancestry."""
        signatures: dict[str, int] = {}
        for node in self:
            sources = [(signatures[link.source], link.slot) for link in node.links]
            signatures[node.id] = hash((node.key, node.widgets, *sources))
        return signatures

    @cached_property
    def linked_slots(self) -> dict[str, set[int]]:
        """For each node, the outputs that something reads."""
        slots: dict[str, set[int]] = {node_id: set() for node_id in self.nodes}
        for node in self:
            for link in node.links:
                slots[link.source].add(link.slot)
        return slots

    @cached_property
    def samplers(self) -> list[str]:
        """The nodes that make a picture or a latent with a model that has passed Accelerate."""
        accelerated = set()
        samplers = []
        for node in self:
            takes_model = any(
                link.source in accelerated and (link.may_hold_a_model or link.type == "*")
                for link in node.links
            )
            if takes_model or node.class_type == ACCELERATE_NODE:
                accelerated.add(node.id)
            if takes_model and self._is_sampler(node):
                samplers.append(node.id)
        return samplers

    def _is_sampler(self, node: Node) -> bool:
        slots = self.linked_slots[node.id]
        return any(
            output_type in PICTURE_TYPES and (slot in slots or not slots)
            for slot, output_type in enumerate(node.output_types)
        )

    @cached_property
    def sampled(self) -> set[str]:
        """The samplers, and all that follows them."""
        return self.with_descendants(self.samplers)

    @cached_property
    def certain(self) -> set[str]:
        """The nodes that the outputs need, whatever any switch chooses."""
        certain = set(self.outputs)
        for node in reversed(list(self)):
            if node.id in certain:
                certain.update(link.source for link in node.links if not link.is_lazy)
        return certain

    @cached_property
    def repeatable(self) -> set[str]:
        """The nodes that are functions, as all their ancestors are. Any run of them is as good."""
        repeatable: set[str] = set()
        for node in self:
            sources = {link.source for link in node.links}
            if node.kind is Kind.FUNCTION and sources <= repeatable:
                repeatable.add(node.id)
        return repeatable
