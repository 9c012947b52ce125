"""Reads the canvas's saved data, in which almost anything may be missing or of another type."""

from collections.abc import Iterable, Mapping
from typing import Any

from .graph import Level, Link, Node, NotAWorkflow, as_int

LINK_FIELDS = "id", "origin_id", "origin_slot", "target_id", "target_slot", "type"
"""Version 1 saves a link as an object with these keys, and version 0.4 as a list in this order."""
_INPUT_NODE_ID = -10
_OUTPUT_NODE_ID = -20
_MODES_THAT_ARE_OFF = {2: "muted", 4: "bypassed"}

Saved = dict[str, Any]
"""An object in the saved JSON."""


def list_in(holder: object, key: str) -> list[Any]:
    """Return the list under a key. Saved files leave empty lists out, or write null."""
    value = holder.get(key) if isinstance(holder, dict) else None
    return value if isinstance(value, list) else []


def objects_in(holder: object, key: str) -> list[Saved]:
    """Return the list under a key, which must hold only objects."""
    items = list_in(holder, key)
    if not all(isinstance(item, dict) for item in items):
        raise NotAWorkflow(f"one of its lists of {key} holds something else")
    return items


def link_fields(saved_link: object) -> Saved:
    """Return a saved link's fields by name, or none if it is malformed."""
    if isinstance(saved_link, list):
        saved_link = dict(zip(LINK_FIELDS, saved_link, strict=False))
    if isinstance(saved_link, dict) and isinstance(as_int(saved_link.get("origin_slot")), int):
        return saved_link
    return {}


def id_key(value: object) -> str:
    """Return an id in one form, whether it is written as 7, 7.0 or "7"."""
    return str(as_int(value))


def highest_number(values: Iterable[object]) -> int:
    keys = [key for key in map(id_key, values) if key.isascii() and key.isdigit()]
    return max(map(int, keys), default=0)


def reroute_points(graph: Saved) -> list[Saved]:
    return objects_in(graph, "reroutes") or objects_in(graph.get("extra"), "reroutes")


def read_level(level: Level, subgraphs: Mapping[str, Level]) -> None:
    """Fill a level with the nodes and links in its data. The subgraphs are given by their ids."""
    level.ports = [str(port.get("name")) for port in objects_in(level.data, "inputs")]
    for saved_node in objects_in(level.data, "nodes"):
        node = _read_node(level, saved_node)
        node.inner = subgraphs.get(node.kind)
        if node.inner:
            node.inner.uses.append(node)
        level.nodes.append(node)
    _read_links(level)
    _link_getters_to_setters(level)


def _read_node(level: Level, saved: Saved) -> Node:
    if "id" not in saved or not isinstance(saved.get("type"), str):
        raise NotAWorkflow("one of its nodes has no id or no type")
    objects_in(saved, "outputs")  # a fault in them is better met before anything is changed
    title = str(saved.get("title") or "")
    off = _MODES_THAT_ARE_OFF.get(highest_number([saved.get("mode")]), "")
    return Node(level, as_int(saved["id"]), saved["type"] or "unknown", title, saved, off)


def _read_links(level: Level) -> None:
    graph = level.data
    input_node = Node(level, _INPUT_NODE_ID, "")
    output_node = Node(level, _OUTPUT_NODE_ID, "output")
    nodes = {id_key(node.id): node for node in (input_node, *level.nodes)}
    unread = {id_key(link_fields(saved).get("id")): saved for saved in list_in(graph, "links")}
    extensions = objects_in(graph.get("extra"), "linkExtensions")
    bends = {id_key(extension.get("id")): extension.get("parentId") for extension in extensions}

    def read_link(link_id: object, target: Node, name: str, type: object) -> Link | None:
        saved = unread.pop(id_key(link_id), None)
        fields = link_fields(saved)
        source = nodes.get(id_key(fields.get("origin_id")))
        if not fields or not source or name in target.inputs:
            return None
        slot = as_int(fields["origin_slot"])
        bend = fields.get("parentId", bends.get(id_key(link_id)))
        return Link(source, slot, target, name, str(type), saved, bend).attach()

    for node in level.nodes:
        for socket in objects_in(node.data, "inputs"):
            read_link(socket.get("link"), node, str(socket.get("name")), socket.get("type"))
    for slot, port in enumerate(objects_in(graph, "outputs")):
        for link_id in list_in(port, "linkIds"):
            link = read_link(link_id, output_node, str(slot), port.get("type"))
            if link:
                level.results[slot] = link


def _link_getters_to_setters(level: Level) -> None:
    """Join KJNodes' Set and Get nodes, which are linked only by the name in their first widget."""

    def name_of(node: Node) -> str:
        return str(list_in(node.data, "widgets_values")[:1])

    setters = {name_of(node): node for node in level.nodes if node.kind == "SetNode"}
    for node in level.nodes:
        if node.kind == "GetNode" and name_of(node) in setters:
            node.inputs[""] = Link(setters[name_of(node)], 0, node, "", "")
