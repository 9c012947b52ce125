"""A workflow as Export (API) saves it."""

import re
from functools import partial
from typing import Any

from .graph import (
    ADDED_SUFFIX,
    Level,
    Link,
    Node,
    NodeType,
    NotAWorkflow,
    Workflow,
    as_int,
    check_count,
)
from .tracing import ProducerSearch

# Links have no types in this format, so the input's name suggests one.
_INPUT_NAMES = {
    "UPSCALE_MODEL": r"upscale_model",
    "MODEL": r"(\w+_)?model(\d|_\w+)?",
    "VAE": r"(video_)?vae",
    "SIGMAS": r"sigmas",
    "SAMPLER": r"sampler",
    "LATENT": r"samples|latent(_image)?",
    "GUIDER": r"guider",
    "IMAGE": r"images?",
    "CLIP": r"clip",
}
# Packs with models of their own kind use the same names. For their nodes, the loader decides.
_STOCK_LOADERS = {
    "MODEL": r"(?i)unetloader|checkpoint.?loader|^DiffusionModelLoader|^DiffusersLoader$",
    "VAE": r"(?i)^vaeloader|checkpoint.?loader|^DiffusersLoader$",
}
_STOCK_READERS = (
    r"KSampler(Advanced)?|SamplerCustom|(Basic|CFG|DualCFG|DualModel)Guider"
    r"|VAE(En|De)code(Tiled)?|Blockstride\w+"
)


class ApiWorkflow(Workflow):
    def __init__(self, data: dict[str, Any]) -> None:
        check_count(len(data))
        self._data = data
        level = Level()
        nodes = {node_id: _read_node(level, node_id, entry) for node_id, entry in data.items()}
        for node in nodes.values():
            for name, value in node.data.get("inputs", {}).items():
                if _is_link(value) and value[0] in nodes:
                    source_id, slot = value
                    Link(nodes[source_id], as_int(slot), node, name, _type_of_input(name)).attach()
        level.nodes = list(nodes.values())
        self.levels = [level]
        self._loader_searches = {
            type: ProducerSearch(type, partial(_is_stock_loader, type)) for type in _STOCK_LOADERS
        }
        numbers_in_ids = re.findall(r"[0-9]{1,15}", " ".join(data))  # an id may be `12:7`
        self._last_id = max(map(int, numbers_in_ids), default=0)

    def carries(self, link: Link, type: str) -> bool:
        if link.type != type:
            return False
        if re.fullmatch(_STOCK_READERS, link.target.kind) and link.name in ("model", "vae"):
            return True
        return self._loader_searches[type].find(link) is not None

    def swap_value(self, node: Node, node_type: NodeType, name: str, value: Any) -> Any:
        if name in node.inputs:
            return value
        inputs = node.data.setdefault("inputs", {})
        old_value = inputs.get(name, node_type.widgets[name])
        inputs[name] = value
        return old_value

    def place(self, node: Node, before: Node) -> None:
        """Do nothing, since this format has no positions."""

    def finish(self) -> None:
        """Do nothing, since each change is written at once."""

    def _add_node(self, level: Level, node_type: NodeType) -> Node:
        self._last_id += 1
        node_id = str(self._last_id)
        title = node_type.title + ADDED_SUFFIX
        entry = {
            "inputs": dict(node_type.widgets),
            "class_type": node_type.id,
            "_meta": {"title": title},
        }
        self._data[node_id] = entry
        return Node(level, node_id, node_type.id, title, entry)

    def _drop_node(self, node: Node) -> None:
        del self._data[node.id]

    def _save(self, link: Link) -> None:
        link.target.data["inputs"][link.name] = [link.source.id, link.slot]

    def _drop_link(self, link: Link) -> None:
        del link.target.data["inputs"][link.name]


def _read_node(level: Level, node_id: str, entry: object) -> Node:
    if not (isinstance(entry, dict) and isinstance(entry.get("inputs", {}), dict)):
        raise NotAWorkflow(f"its entry {node_id[:40]!r} is not a node")
    meta = entry.get("_meta")
    title = meta.get("title", "") if isinstance(meta, dict) else ""
    return Node(level, node_id, str(entry.get("class_type") or "unknown"), str(title), entry)


def _is_stock_loader(type: str, node: Node) -> bool:
    return bool(re.search(_STOCK_LOADERS[type], node.kind))


def _is_link(value: object) -> bool:
    """Return whether an input's value is a node's id and the index of one of its outputs."""
    return isinstance(value, list) and [type(as_int(item)) for item in value] == [str, int]


def _type_of_input(name: str) -> str:
    for link_type, pattern in _INPUT_NAMES.items():
        if re.fullmatch(pattern, name):
            return link_type
    return ""
