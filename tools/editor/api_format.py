"""A workflow as Export (API) saves it."""

import re
from collections.abc import Sequence
from typing import Any

from .graph import MARK, Kind, Level, Link, Node, NotAWorkflow, Workflow, check_count, makers, whole

# Links have no types here, and packs with models of their own kind use the same input names. So the loader decides.
_NAMES = {
    "MODEL": r"(\w+_)?model(\d|_\w+)?",
    "VAE": r"(video_)?vae",
    "SIGMAS": r"sigmas",
    "SAMPLER": r"sampler",
}
_NAMES |= {
    "LATENT": r"samples|latent(_image)?",
    "GUIDER": r"guider",
    "IMAGE": r"images?",
    "CLIP": r"clip",
}
_LOADERS = {
    "MODEL": r"(?i)unetloader|checkpoint.?loader|^DiffusionModelLoader|^DiffusersLoader$",
    "VAE": r"(?i)^vaeloader|checkpoint.?loader|^DiffusersLoader$",
}
_STOCK = r"KSampler(Advanced)?|SamplerCustom|(Basic|CFG|DualCFG|DualModel)Guider|VAE(En|De)code(Tiled)?|Blockstride\w+"


class ApiWorkflow(Workflow):
    def __init__(self, data: dict[str, Any]) -> None:
        check_count(len(data))
        self._data, level, nodes = data, Level(), {}
        for key, one in data.items():
            if not (isinstance(one, dict) and isinstance(one.get("inputs", {}), dict)):
                raise NotAWorkflow(f"its entry {key[:40]!r} is not a node")
            title = one["_meta"].get("title", "") if isinstance(one.get("_meta"), dict) else ""
            nodes[key] = Node(level, key, str(one.get("class_type") or "unknown"), str(title), one)
        for node in nodes.values():
            for name, value in node.data.get("inputs", {}).items():
                if (
                    isinstance(value, list)
                    and [type(whole(one)) for one in value] == [str, int]
                    and value[0] in nodes
                ):
                    Link(nodes[value[0]], whole(value[1]), node, name, _type(name)).attach()
        self.levels, level.nodes = [level], list(nodes.values())
        self._last = max(
            (int(part) for key in data for part in re.findall(r"[0-9]{1,15}", key)), default=0
        )

    def carries(self, link: Link, type: str) -> bool:
        if link.type != type or (
            re.fullmatch(_STOCK, link.target.kind) and link.name in ("model", "vae")
        ):
            return link.type == type
        return any(re.search(_LOADERS[type], node.kind) for node in makers(link))

    def swap_value(self, node: Node, kind: Kind, name: str, value: Any) -> Any:
        inputs = {} if name in node.inputs else node.data.setdefault("inputs", {})
        old, inputs[name] = (
            inputs.get(name, value if name in node.inputs else kind.widgets[name]),
            value,
        )
        return old

    def place(self, nodes: Sequence[Node], before: Node) -> None:
        """This format has no places."""

    def _add_node(self, level: Level, kind: Kind) -> Node:
        self._last += 1
        key, title = str(self._last), kind.title + MARK
        self._data[key] = {
            "inputs": dict(kind.widgets),
            "class_type": kind.id,
            "_meta": {"title": title},
        }
        return Node(level, key, kind.id, title, self._data[key])

    def _drop_node(self, node: Node) -> None:
        del self._data[node.id]

    def _save(self, link: Link) -> None:
        link.target.data["inputs"][link.name] = [link.source.id, link.slot]

    def _drop_link(self, link: Link) -> None:
        del link.target.data["inputs"][link.name]


def _type(name: str) -> str:
    return next((type for type, names in _NAMES.items() if re.fullmatch(names, name)), "")
