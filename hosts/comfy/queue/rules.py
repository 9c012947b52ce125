"""Decides which nodes of a waiting prompt may run ahead. It needs no ComfyUI.

Another pack's node may count, write or call out without declaring so. It runs ahead only if
ComfyUI would not run it again anyway, or if it is a switch, or works with a model or without
pictures. Even then a worker watches it, and its results count only after a *trial*: a prompt that
both processes ran.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from .graph import PICTURE_TYPES, Graph, Kind, ModelKey, Node, NodeKey

ACTS = "saves, shows or sends something"
UNKNOWN = "is another pack's, and may do more than compute"
DIFFERS = "gave another result in a second process"
EDITS_MODEL = "has changed a loaded model"


class Cached(NamedTuple):
    """A node's outputs that ComfyUI will still have at a prompt's turn."""

    version: int
    """It changes whenever ComfyUI runs the node again."""
    is_data: bool
    """Whether they can be sent. A model can't, so a worker must make its own."""


class Claim(NamedTuple):
    """Something about another pack's node that a trial must show, before a worker is believed."""

    node: NodeKey
    version: Hashable = None
    """For a node that ComfyUI does not run again, that of the outputs which it has. For one that
    chooses a pack's sampler, that of the pack's nodes which ComfyUI has run. For edits, how often
    the node has written to weights in ComfyUI's process."""
    is_about_edits: bool = False
    """If so, the node has left its models unchanged. Otherwise, it computes alike in a worker."""


class Obstacle(NamedTuple):
    """A node that holds a prompt back."""

    node: Node
    reason: str
    """What follows the node's name in a sentence."""


@dataclass(frozen=True)
class Knowledge:
    """What earlier prompts have shown about nodes."""

    unsafe: Mapping[NodeKey, str] = field(default_factory=dict)
    """The nodes that must run in ComfyUI's process, each with the reason."""
    refuted: frozenset[Claim] = frozenset()
    model_users: Mapping[ModelKey, frozenset[Node]] = field(default_factory=dict)
    """For each loaded model, the other packs' nodes that ComfyUI has handed it to."""
    edit_counts: Mapping[NodeKey, int] = field(default_factory=dict)
    """For each node, how often it has written to weights in ComfyUI's process."""
    pack_nodes: Mapping[str, Mapping[NodeKey, int]] = field(default_factory=dict)
    """By a pack's name, its nodes that ComfyUI has run, each with its latest signature."""

    def claim_about_edits(self, node: NodeKey) -> Claim:
        """Return the claim that nothing which this node has done so far sets a model apart."""
        return Claim(node, self.edit_counts.get(node, 0), is_about_edits=True)


@dataclass(frozen=True)
class Plan:
    """The part of a prompt that a worker may evaluate."""

    wanted: tuple[str, ...]
    """The last nodes of that part. With none, the prompt is left to ComfyUI."""
    runs: frozenset[str]
    """All nodes that the worker may run."""
    cached: Mapping[str, Cached]
    """The nodes of which the worker relies on ComfyUI's outputs: it is sent or remakes them."""
    claims: frozenset[Claim]
    obstacle: Obstacle | None
    """What keeps the first sampler back, of those that must wait for their turn."""

    @property
    def given(self) -> list[str]:
        """The nodes whose outputs the worker is sent."""
        return [node_id for node_id, cached in self.cached.items() if cached.is_data]


def plan_ahead(graph: Graph, cache: Mapping[int, Cached], knowledge: Knowledge) -> Plan:
    """Return what may run ahead. `cache` is by signature."""
    cached = {
        node_id: cache[signature]
        for node_id, signature in graph.signatures.items()
        if signature in cache
    }
    given = {node_id for node_id, outputs in cached.items() if outputs.is_data}
    obstacles: dict[str, Obstacle] = {}
    for node in graph:
        if node.id in given:
            continue
        inherited = (obstacles[link.source] for link in node.links if link.source in obstacles)
        obstacle = next(inherited, None) or _obstacle(graph, node, cached.get(node.id), knowledge)
        if obstacle:
            obstacles[node.id] = obstacle

    wanted = _wanted_nodes(graph, obstacles, given)
    needed = graph.lineage(wanted, ends=given)
    runs = needed - given
    relied_on = {
        node_id: outputs
        for node_id, outputs in cached.items()
        if node_id in needed and (outputs.is_data or graph.nodes[node_id].kind is Kind.FOREIGN)
    }
    claims = set()
    for node_id in runs:
        claims |= claims_about_the_past(graph, node_id, knowledge)
        if graph.nodes[node_id].kind is Kind.FOREIGN:
            claims.add(_claim_about(graph, node_id, cached.get(node_id)))
    held_back = (obstacles[node_id] for node_id in graph.samplers if node_id in obstacles)
    return Plan(wanted, frozenset(runs), relied_on, frozenset(claims), next(held_back, None))


def claims_about_the_past(graph: Graph, node_id: str, knowledge: Knowledge) -> set[Claim]:
    """Return the claims that earlier prompts have changed neither its model nor its sampler."""
    node = graph.nodes[node_id]
    users = knowledge.model_users.get(node.model_key, ())
    claims = {knowledge.claim_about_edits(user.key) for user in users}
    return claims | _claims_about_sampler(graph, node, knowledge)


def _claims_about_sampler(graph: Graph, node: Node, knowledge: Knowledge) -> set[Claim]:
    """Return a claim if the node chooses a pack's sampler, which that pack's nodes may have set up.

    The prompt's own nodes count only if they can't run in a worker.
    """
    if not node.sampler_pack:
        return set()
    watched = {other.key for other in graph} - knowledge.unsafe.keys()
    pack_nodes = knowledge.pack_nodes.get(node.sampler_pack, {})
    version = frozenset(item for item in pack_nodes.items() if item[0] not in watched)
    return {Claim(node.key, version)} if version else set()


def _claim_about(graph: Graph, node_id: str, cached: Cached | None) -> Claim:
    version = (graph.signatures[node_id], cached.version) if cached else None
    return Claim(graph.nodes[node_id].key, version)


def _obstacle(
    graph: Graph, node: Node, cached: Cached | None, knowledge: Knowledge
) -> Obstacle | None:
    """Return why this node can't run in a worker even if its inputs are there, or None."""
    for user in knowledge.model_users.get(node.model_key, ()):
        if knowledge.claim_about_edits(user.key) in knowledge.refuted:
            return Obstacle(user, EDITS_MODEL)
    if node.key in knowledge.unsafe:
        return Obstacle(node, knowledge.unsafe[node.key])
    if _claims_about_sampler(graph, node, knowledge) & knowledge.refuted:
        return Obstacle(node, DIFFERS)
    if node.kind is Kind.FUNCTION:
        return None
    if node.kind is Kind.ACTION:
        return Obstacle(node, ACTS)
    if _claim_about(graph, node.id, cached) in knowledge.refuted:
        return Obstacle(node, DIFFERS)
    if cached or _may_be_tried(graph, node):
        return None
    return Obstacle(node, UNKNOWN)


def _may_be_tried(graph: Graph, node: Node) -> bool:
    """Return whether it works with a model, is a switch, or touches no picture.

    Any other node is too likely to load or save through a library that a worker can't watch.
    """
    if any(link.may_hold_a_model for link in node.links):
        return True
    if "*" in node.output_types and any(link.is_lazy for link in node.links):
        return True
    input_types = {link.type for link in node.links}
    output_types = {
        output_type
        for slot, output_type in enumerate(node.output_types)
        if slot in graph.linked_slots[node.id]
    }
    return not (input_types | output_types) & (PICTURE_TYPES | {"MASK", "*"})


def _wanted_nodes(
    graph: Graph, obstacles: Mapping[str, Obstacle], given: set[str]
) -> tuple[str, ...]:
    """Return the last nodes after a sampler that may run ahead, of those that surely will run."""
    wanted = []
    reached = set(graph.outputs)
    for node in reversed(list(graph)):
        if node.id not in reached or node.id in given:
            continue
        if node.id in obstacles:
            reached.update(link.source for link in node.links if not link.is_lazy)
        elif node.id in graph.sampled:
            wanted.append(node.id)
    return tuple(reversed(wanted))
