"""A workflow as the canvas saves it, in version 0.4 or 1, with its subgraphs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
        self._spaces: dict[Level, placing.Space] = {}
        self._changed_links: dict[Link, None] = {}
        """Those that are new or start somewhere else, as an ordered set."""
        self._dropped_links: set[Link] = set()
        self._dropped_nodes: set[Node] = set()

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
        named_values = node.data.get("widgets_values_named")  # newer frontends read these first
        if isinstance(named_values, dict) and name in named_values:
            old_value = named_values[name]
            named_values[name] = value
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

    def place(self, node: Node, before: Node) -> None:
        level = before.level
        if level not in self._spaces:
            others = [other.data for other in level.nodes if other is not node]
            for key in ("inputNode", "outputNode"):
                if isinstance(level.data.get(key), dict):
                    others.append(level.data[key])
            self._spaces[level] = placing.Space(others, objects_in(level.data, "groups"))
        self._spaces[level].put(node.data, before.data)

    def finish(self) -> None:
        touched_by_level: dict[Level, list[Link]] = defaultdict(list)
        for link in (*self._changed_links, *self._dropped_links):
            touched_by_level[link.target.level].append(link)
        for level, links in touched_by_level.items():
            _unlist(level, links)
            points = {id_key(point.get("id")): point for point in reroute_points(level.data)}
            for link in links:
                if link not in self._dropped_links:
                    _write_origin(link)
                    _list(link, points)

        dropped = {id(link.data) for link in self._dropped_links}
        dropped |= {id(node.data) for node in self._dropped_nodes}
        for level in self.levels:
            for key in ("nodes", "links"):
                saved = list_in(level.data, key)
                saved[:] = [item for item in saved if id(item) not in dropped]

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
        self._dropped_nodes.add(node)

    def _save(self, link: Link) -> None:
        if link.data is None:
            self._add_link(link)
        self._changed_links[link] = None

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
        self._dropped_links.add(link)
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


def _list(link: Link, points: Mapping[str, Saved]) -> None:
    """Enter a link in the lists that its source and its reroute `points` keep."""
    graph = link.target.level.data
    link_id = link_fields(link.data)["id"]
    if link.source.kind:
        ports = objects_in(link.source.data, "outputs")
        key = "links"
    else:  # it comes from an input of the subgraph
        ports = objects_in(graph, "inputs")
        key = "linkIds"
    for port in ports[link.slot : link.slot + 1]:  # a damaged file may lack it
        _append(port, key, link_id)
    visited = set()
    bend = id_key(link.bend)
    while bend in points and bend not in visited:
        visited.add(bend)
        _append(points[bend], "linkIds", link_id)
        bend = id_key(points[bend].get("parentId"))


def _append(holder: Saved, key: str, link_id: object) -> None:
    holder[key] = list_in(holder, key)
    holder[key].append(link_id)


def _unlist(level: Level, links: Sequence[Link]) -> None:
    """Take links out of the lists that their saved sources and their reroute points keep."""
    all_fields = [link_fields(link.data) for link in links]
    gone = {id_key(fields["id"]) for fields in all_fields}
    id_lists = [
        list_in(port, "links") for node in level.nodes for port in objects_in(node.data, "outputs")
    ]
    for holder in (*objects_in(level.data, "inputs"), *reroute_points(level.data)):
        id_lists.append(list_in(holder, "linkIds"))
    for link_ids in id_lists:
        link_ids[:] = [link_id for link_id in link_ids if id_key(link_id) not in gone]
    extensions = objects_in(level.data.get("extra"), "linkExtensions")
    extensions[:] = [entry for entry in extensions if id_key(entry.get("id")) not in gone]
    for fields in all_fields:
        fields.pop("parentId", None)
