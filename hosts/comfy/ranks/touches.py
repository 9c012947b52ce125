"""Knows when another pack's node may have edited a loaded model, so that its weights need only be read again then."""

from collections.abc import Hashable, Iterator
from typing import Any

from comfy_execution.graph_utils import is_link
from comfy_execution.progress import get_progress_state

import nodes

_COMFYUIS_OWN = "nodes", "comfy_extras", "comfy_api_nodes"
_DATA = {
    "IMAGE",
    "MASK",
    "LATENT",
    "AUDIO",
    "VIDEO",
    "SIGMAS",
    "INT",
    "FLOAT",
    "STRING",
    "BOOLEAN",
    "COMBO",
}
_OTHER_MODELS = {"CLIP", "VAE", "CONDITIONING", "CONTROL_NET"}
"""These may hold weights, but not a diffusion model's."""


class Touches:
    """Counts the nodes that had the chance. A node has it if a model, or something unknown, goes in or comes out."""

    def __init__(self) -> None:
        self._earlier = {True: 0, False: 0}
        self._counted: Any = None

    def mark(self, is_diffusion_model: bool) -> Hashable:
        """Return something that stays equal for as long as no such node has run. One that is running counts anew."""
        progress = get_progress_state()
        running = (
            node for node, state in progress.nodes.items() if state["state"].value == "running"
        )
        if any(_may_touch(progress.dynprompt, node, is_diffusion_model) for node in running):
            return object()
        return self._earlier[is_diffusion_model] + self._in_this_prompt(is_diffusion_model)

    def prompt_has_ended(self, used_ranks: bool) -> None:
        """One that did not use the ranks may have run any patch on the host's models."""
        for kind in self._earlier:
            self._earlier[kind] += self._in_this_prompt(kind) + (0 if used_ranks else 1)
        self._counted = get_progress_state()

    def _in_this_prompt(self, is_diffusion_model: bool) -> int:
        progress = get_progress_state()
        if progress is self._counted:
            return 0
        return sum(
            _may_touch(progress.dynprompt, node, is_diffusion_model)
            for node in list(progress.nodes)
        )


def _may_touch(prompt: Any, node_id: str, is_diffusion_model: bool) -> bool:
    name = prompt.get_node(node_id)["class_type"]
    home = getattr(nodes.NODE_CLASS_MAPPINGS[name], "RELATIVE_PYTHON_MODULE", None) or "nodes"
    if home.partition(".")[0] in _COMFYUIS_OWN or name.startswith("Blockstride"):
        return False
    harmless = _DATA | _OTHER_MODELS if is_diffusion_model else _DATA
    return any(
        isinstance(kind, str) and str(kind) not in harmless
        for kind in _linked_types(prompt, node_id)
    )


def _linked_types(prompt: Any, node_id: str) -> Iterator[Any]:
    """Yield the types of a node's outputs, and of those that are linked to its inputs. A list is a choice of texts."""
    node = prompt.get_node(node_id)
    yield from nodes.NODE_CLASS_MAPPINGS[node["class_type"]].RETURN_TYPES
    for source, slot in filter(is_link, node["inputs"].values()):
        outputs = nodes.NODE_CLASS_MAPPINGS[prompt.get_node(source)["class_type"]].RETURN_TYPES
        yield outputs[slot] if slot < len(outputs) else "*"


TOUCHES = Touches()
