"""A workflow as the canvas saves it, in version 0.4 or 1, with its subgraphs."""

from collections.abc import Sequence
from typing import Any

from . import placing
from .graph import MARK, Kind, Level, Link, Node, NotAWorkflow, Workflow, check_count, whole

_ENTRY, _EXIT = -10, -20
_FIELDS = "id", "origin_id", "origin_slot", "target_id", "target_slot", "type"
_OFF = {2: "muted", 4: "bypassed"}


def _listed(holder: Any, key: str) -> list[Any]:
    """Saved files leave empty lists out, or write null."""
    found = holder.get(key) if isinstance(holder, dict) else None
    return found if isinstance(found, list) else []


def _records(holder: Any, key: str) -> list[dict[str, Any]]:
    if not all(isinstance(one, dict) for one in _listed(holder, key)):
        raise NotAWorkflow(f"one of its lists of {key} holds something else")
    return _listed(holder, key)


def _fields(link: Any) -> dict[str, Any]:
    found = dict(zip(_FIELDS, link, strict=False)) if isinstance(link, list) else link
    return (
        found
        if isinstance(found, dict) and isinstance(whole(found.get("origin_slot")), int)
        else {}
    )


def _key(value: Any) -> str:
    """An id, whether it is written as 7, 7.0 or "7"."""
    return str(whole(value))


def _highest(values: Sequence[Any]) -> int:
    return max(
        (int(key) for key in map(_key, values) if key.isascii() and key.isdigit()), default=0
    )


def _reroutes(graph: Any) -> list[dict[str, Any]]:
    return _records(graph, "reroutes") or _records(graph.get("extra"), "reroutes")


class CanvasWorkflow(Workflow):
    def __init__(self, data: dict[str, Any]) -> None:
        graphs = [data]
        for graph in graphs:
            graphs += _records(graph.get("definitions"), "subgraphs")
        check_count(sum(len(_records(graph, "nodes")) + 1 for graph in graphs) - 1)
        self.levels = [
            Level("" if one is data else str(one.get("name") or "a subgraph"), one)
            for one in graphs
        ]
        inner = {str(level.data.get("id")): level for level in self.levels[1:]}
        for level in self.levels:
            self._read(level, inner)
        states = [graph["state"] for graph in graphs if isinstance(graph.get("state"), dict)]
        nodes = [node.id for level in self.levels for node in level.nodes]
        links = [_fields(link).get("id") for graph in graphs for link in _listed(graph, "links")]
        links += [link.get("id") for graph in graphs for link in _records(graph, "floatingLinks")]
        self._states, self._last = states, {  # all levels count from one stock of ids
            "Node": _highest([data.get("last_node_id"), *nodes, *(state.get("lastNodeId") for state in states)]),
            "Link": _highest([data.get("last_link_id"), *links, *(state.get("lastLinkId") for state in states)]),
        }  # fmt: skip

    def _read(self, level: Level, inner: dict[str, Level]) -> None:
        graph = level.data
        level.ports = [str(port.get("name")) for port in _records(graph, "inputs")]
        for one in _records(graph, "nodes"):
            if "id" not in one or not isinstance(one.get("type"), str):
                raise NotAWorkflow("one of its nodes has no id or no type")
            _records(one, "outputs")
            node = Node(
                level, whole(one["id"]), one["type"] or "unknown", str(one.get("title") or ""), one
            )
            node.off, node.inner = _OFF.get(_highest([one.get("mode")]), ""), inner.get(node.kind)
            level.nodes.append(node)
            if node.inner:
                node.inner.uses.append(node)
        nodes = {str(_ENTRY): Node(level, _ENTRY, "")} | {
            _key(node.id): node for node in level.nodes
        }
        table = {_key(_fields(link).get("id")): link for link in _listed(graph, "links")}
        bends = {
            _key(one.get("id")): one.get("parentId")
            for one in _records(graph.get("extra"), "linkExtensions")
        }

        def read(key: str, target: Node, name: str, type: Any) -> Link | None:
            saved = table.pop(key, None)
            fields = _fields(saved)
            if (
                not fields
                or not (source := nodes.get(_key(fields.get("origin_id"))))
                or name in target.inputs
            ):
                return None
            bend = fields.get("parentId", bends.get(key))
            return Link(
                source, whole(fields["origin_slot"]), target, name, str(type), saved, bend
            ).attach()

        for node in level.nodes:
            for socket in _records(node.data, "inputs"):
                read(_key(socket.get("link")), node, str(socket.get("name")), socket.get("type"))
        leaving = Node(level, _EXIT, "output")
        for slot, port in enumerate(_records(graph, "outputs")):
            for key in _listed(port, "linkIds"):
                if link := read(_key(key), leaving, str(slot), port.get("type")):
                    level.results[slot] = link
        named = {
            kind: [node for node in level.nodes if node.kind == kind]
            for kind in ("SetNode", "GetNode")
        }
        setters = {str(_listed(node.data, "widgets_values")[:1]): node for node in named["SetNode"]}
        for node in named["GetNode"]:  # KJNodes' pairs, which are linked by a name
            if setter := setters.get(str(_listed(node.data, "widgets_values")[:1])):
                node.inputs[""] = Link(setter, 0, node, "", "")

    def swap_value(self, node: Node, kind: Kind, name: str, value: Any) -> Any:
        values, place = _listed(node.data, "widgets_values"), list(kind.widgets).index(name)
        if name in node.inputs or place >= len(values):
            return value
        old, values[place] = values[place], value
        return old

    def carries(self, link: Link, type: str) -> bool:
        """An input may take any type."""
        return type in (link.type, link.type == "*" and _fields(link.data).get("type"))

    def takes(self, node: Node, type: str) -> bool:
        return any(socket.get("type") == type for socket in _records(node.data, "inputs"))

    def notes(self) -> list[str]:
        grouped = (
            node
            for level in self.levels
            for node in level.nodes
            if node.kind[:9] in ("workflow>", "workflow/")
        )
        grouped = (node for node in grouped if not self.takes(node, "MODEL"))
        return [
            f"{node}: it is a group node. Convert it to nodes or to a subgraph." for node in grouped
        ]

    def place(self, nodes: Sequence[Node], before: Node) -> None:
        graph, new = before.level.data, [node.data for node in nodes]
        others = [node.data for node in before.level.nodes if node not in nodes]
        others += [
            graph[key] for key in ("inputNode", "outputNode") if isinstance(graph.get(key), dict)
        ]
        placing.put(new, before.data, others, _records(graph, "groups"))

    def _next(self, what: str) -> int:
        self._last[what] += 1
        for state in self._states:
            state[f"last{what}Id"] = self._last[what]
        if "state" not in (main := self.levels[0].data):
            main[f"last_{what.lower()}_id"] = self._last[what]
        return self._last[what]

    def _add_node(self, level: Level, kind: Kind) -> Node:
        data: dict[str, Any] = {
            "id": self._next("Node"),
            "type": kind.id,
            "pos": [0, 0],
            "size": list(kind.size),
        }
        data |= {
            "flags": {},
            "order": len(level.nodes),
            "mode": 0,
            "inputs": [
                {"name": name, "type": type, "link": None} for name, type in kind.inputs.items()
            ],
            "outputs": [
                {"name": name, "type": type, "links": []} for name, type in kind.outputs.items()
            ],
            "title": kind.title + MARK,
            "properties": {"Node name for S&R": kind.id, "cnr_id": "blockstride"},
            "widgets_values": list(kind.widgets.values()),
        }
        level.data["nodes"].append(data)
        return Node(level, data["id"], kind.id, data["title"], data)

    def _drop_node(self, node: Node) -> None:
        node.level.data["nodes"].remove(node.data)

    def _save(self, link: Link) -> None:
        graph, origin = (
            link.target.level.data,
            {"origin_id": link.source.id, "origin_slot": link.slot},
        )
        if link.data is None:
            sockets = link.target.data["inputs"]
            slot = [socket["name"] for socket in sockets].index(link.name)
            sockets[slot]["link"] = self._next("Link")
            row = [
                sockets[slot]["link"],
                link.source.id,
                link.slot,
                link.target.id,
                slot,
                link.type,
            ]
            link.data = dict(zip(_FIELDS, row, strict=True)) if "state" in graph else row
            graph["links"].append(link.data)
        else:
            self._unlist(link)
        if isinstance(link.data, dict):
            link.data |= origin | ({} if link.bend is None else {"parentId": link.bend})
        else:
            link.data[1:3] = origin.values()
        key = _fields(link.data)["id"]
        if link.bend is not None and isinstance(link.data, list):
            graph["extra"]["linkExtensions"].append({"id": key, "parentId": link.bend})
        ports = (
            _records(link.source.data, "outputs") if link.source.kind else _records(graph, "inputs")
        )
        for port in ports[link.slot : link.slot + 1]:
            name = "links" if link.source.kind else "linkIds"
            port[name] = [*_listed(port, name), key]
        points, bend = {_key(point.get("id")): point for point in _reroutes(graph)}, link.bend
        while point := points.pop(_key(bend), None):
            point["linkIds"], bend = [*_listed(point, "linkIds"), key], point.get("parentId")

    def _drop_link(self, link: Link) -> None:
        graph, key = link.target.level.data, _fields(link.data)["id"]
        self._unlist(link)
        graph["links"].remove(link.data)
        for socket in _records(link.target.data, "inputs"):
            if socket.get("link") == key:
                socket["link"] = None

    def _unlist(self, link: Link) -> None:
        """From its saved source and its reroute points, which each keep a list of their links."""
        level, fields = link.target.level, _fields(link.data)
        sources = [node.data for node in level.nodes if _key(node.id) == _key(fields["origin_id"])]
        lists = [
            _listed(port, "links") for source in sources for port in _records(source, "outputs")
        ]
        lists += [
            _listed(one, "linkIds")
            for one in (*_records(level.data, "inputs"), *_reroutes(level.data))
        ]
        for keys in lists:
            keys[:] = [key for key in keys if key != fields["id"]]
        bends = _records(level.data.get("extra"), "linkExtensions")
        bends[:] = [one for one in bends if one.get("id") != fields["id"]]
        fields.pop("parentId", None)
