"""A workflow as the canvas saves it, in version 0.4 or 1, with its subgraphs."""

from collections.abc import Sequence
from typing import Any

from . import placing
from .canvas_reading import (
    LINK_FIELDS,
    Saved,
    highest_number,
    id_key,
    link_fields,
    list_in,
    objects_in,
    read_level,
    reroute_points,
)
from .graph import ADDED_SUFFIX, Level, Link, Node, NodeType, Workflow, check_count

_GROUP_NODE_PREFIXES = "workflow>", "workflow/"


class CanvasWorkflow(Workflow):
    def __init__(self, data: Saved) -> None:
        graphs = [data]
        for graph in graphs:  # the list grows, since subgraphs may define further ones
            graphs += objects_in(graph.get("definitions"), "subgraphs")
        subgraphs = graphs[1:]
        check_count(len(subgraphs) + sum(len(objects_in(graph, "nodes")) for graph in graphs))
        self.levels = [Level("", data)]
        self.levels += [Level(str(graph.get("name") or "a subgraph"), graph) for graph in subgraphs]
        levels_by_id = {str(level.data.get("id")): level for level in self.levels[1:]}
        for level in self.levels:
            read_level(level, levels_by_id)
        self._states = [graph["state"] for graph in graphs if isinstance(graph.get("state"), dict)]
        self._last_ids = self._find_last_ids()

    def _find_last_ids(self) -> dict[str, int]:
        """Return the highest id of a node and of a link. All levels count from one stock of ids."""
        main_graph = self.levels[0].data
        node_ids = [main_graph.get("last_node_id")]
        link_ids = [main_graph.get("last_link_id")]
        for level in self.levels:
            node_ids += [node.id for node in level.nodes]
            link_ids += [link_fields(link).get("id") for link in list_in(level.data, "links")]
            link_ids += [link.get("id") for link in objects_in(level.data, "floatingLinks")]
        for state in self._states:
            node_ids.append(state.get("lastNodeId"))
            link_ids.append(state.get("lastLinkId"))
        return {"Node": highest_number(node_ids), "Link": highest_number(link_ids)}

    def swap_value(self, node: Node, node_type: NodeType, name: str, value: Any) -> Any:
        values = list_in(node.data, "widgets_values")
        index = list(node_type.widgets).index(name)
        if name in node.inputs or index >= len(values):
            return value
        old_value = values[index]
        values[index] = value
        return old_value

    def carries(self, link: Link, type: str) -> bool:
        if link.type == "*":  # the input takes any type
            return link_fields(link.data).get("type") == type
        return link.type == type

    def takes(self, node: Node, type: str) -> bool:
        return any(socket.get("type") == type for socket in objects_in(node.data, "inputs"))

    def notes(self) -> list[str]:
        nodes = [node for level in self.levels for node in level.nodes]
        return [
            f"{node}: it is a group node. Convert it to nodes or to a subgraph."
            for node in nodes
            if node.kind.startswith(_GROUP_NODE_PREFIXES) and not self.takes(node, "MODEL")
        ]

    def place(self, nodes: Sequence[Node], before: Node) -> None:
        graph = before.level.data
        others = [node.data for node in before.level.nodes if node not in nodes]
        for key in ("inputNode", "outputNode"):
            if isinstance(graph.get(key), dict):
                others.append(graph[key])
        placing.put([node.data for node in nodes], before.data, others, objects_in(graph, "groups"))

    def _next_id(self, what: str) -> int:
        """Return a new id for a `Node` or a `Link`, and note it wherever the format counts them."""
        self._last_ids[what] += 1
        new_id = self._last_ids[what]
        for state in self._states:
            state[f"last{what}Id"] = new_id
        main_graph = self.levels[0].data
        if "state" not in main_graph:
            main_graph[f"last_{what.lower()}_id"] = new_id
        return new_id

    def _add_node(self, level: Level, node_type: NodeType) -> Node:
        inputs = node_type.inputs.items()
        outputs = node_type.outputs.items()
        data: Saved = {
            "id": self._next_id("Node"),
            "type": node_type.id,
            "pos": [0, 0],
            "size": list(node_type.size),
            "flags": {},
            "order": len(level.nodes),
            "mode": 0,
            "inputs": [{"name": name, "type": type, "link": None} for name, type in inputs],
            "outputs": [{"name": name, "type": type, "links": []} for name, type in outputs],
            "title": node_type.title + ADDED_SUFFIX,
            "properties": {"Node name for S&R": node_type.id, "cnr_id": "blockstride"},
            "widgets_values": list(node_type.widgets.values()),
        }
        level.data["nodes"].append(data)
        return Node(level, data["id"], node_type.id, data["title"], data)

    def _drop_node(self, node: Node) -> None:
        node.level.data["nodes"].remove(node.data)

    def _save(self, link: Link) -> None:
        if link.data is None:
            self._add_link(link)
        else:
            _unlist(link)
        _write_origin(link)
        _list(link)

    def _add_link(self, link: Link) -> None:
        graph = link.target.level.data
        sockets = link.target.data["inputs"]
        target_slot = [socket["name"] for socket in sockets].index(link.name)
        link_id = self._next_id("Link")
        sockets[target_slot]["link"] = link_id
        fields = [link_id, link.source.id, link.slot, link.target.id, target_slot, link.type]
        is_version_1 = "state" in graph
        link.data = dict(zip(LINK_FIELDS, fields, strict=True)) if is_version_1 else fields
        graph["links"].append(link.data)

    def _drop_link(self, link: Link) -> None:
        link_id = link_fields(link.data)["id"]
        _unlist(link)
        link.target.level.data["links"].remove(link.data)
        for socket in objects_in(link.target.data, "inputs"):
            if socket.get("link") == link_id:
                socket["link"] = None


def _write_origin(link: Link) -> None:
    """Save where a link starts, and the reroute point that it is drawn through."""
    if isinstance(link.data, dict):
        link.data.update(origin_id=link.source.id, origin_slot=link.slot)
        if link.bend is not None:
            link.data["parentId"] = link.bend
        return
    link.data[LINK_FIELDS.index("origin_id")] = link.source.id
    link.data[LINK_FIELDS.index("origin_slot")] = link.slot
    if link.bend is not None:
        extension = {"id": link_fields(link.data)["id"], "parentId": link.bend}
        link.target.level.data["extra"]["linkExtensions"].append(extension)


def _list(link: Link) -> None:
    """Enter a link in the lists that its source and its reroute points keep."""
    graph = link.target.level.data
    link_id = link_fields(link.data)["id"]
    if link.source.kind:
        ports = objects_in(link.source.data, "outputs")
        key = "links"
    else:  # it comes from an input of the subgraph
        ports = objects_in(graph, "inputs")
        key = "linkIds"
    for port in ports[link.slot : link.slot + 1]:  # a damaged file may lack it
        port[key] = [*list_in(port, key), link_id]
    unvisited = {id_key(point.get("id")): point for point in reroute_points(graph)}
    bend = link.bend
    while point := unvisited.pop(id_key(bend), None):
        point["linkIds"] = [*list_in(point, "linkIds"), link_id]
        bend = point.get("parentId")


def _unlist(link: Link) -> None:
    """Take a link out of the lists that its saved source and its reroute points keep."""
    level = link.target.level
    fields = link_fields(link.data)
    id_lists = []
    for node in level.nodes:
        if id_key(node.id) == id_key(fields["origin_id"]):
            id_lists += [list_in(port, "links") for port in objects_in(node.data, "outputs")]
    for holder in (*objects_in(level.data, "inputs"), *reroute_points(level.data)):
        id_lists.append(list_in(holder, "linkIds"))
    for link_ids in id_lists:
        link_ids[:] = [link_id for link_id in link_ids if link_id != fields["id"]]
    extensions = objects_in(level.data.get("extra"), "linkExtensions")
    extensions[:] = [extension for extension in extensions if extension.get("id") != fields["id"]]
    fields.pop("parentId", None)
