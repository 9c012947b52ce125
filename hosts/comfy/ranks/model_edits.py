"""Knows when another pack's node may have edited a loaded model.

Only then must the model's weights be read again, to compare them with the ranks'.
"""

from collections.abc import Hashable, Iterator

from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import is_link
from comfy_execution.progress import ProgressRegistry, get_progress_state

import nodes

_STOCK_NODE_PACKAGES = ("nodes", "comfy_extras", "comfy_api_nodes")
_DATA_TYPES = {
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
"""These types of link hold no weights."""
_OTHER_MODEL_TYPES = {"CLIP", "VAE", "CONDITIONING", "CONTROL_NET"}
"""These may hold weights, but not a diffusion model's."""


class ModelEdits:
    """Counts the nodes that had the chance to edit a model.

    A node has it if a model, or something unknown, goes in or comes out.
    """

    def __init__(self) -> None:
        self._earlier_counts = {True: 0, False: 0}
        """The counts of the prompts that have ended, by whether they are for a diffusion model."""
        self._last_ended: ProgressRegistry | None = None

    def version(self, is_diffusion_model: bool) -> Hashable:
        """Return a value that stays equal until another such node has run.

        While one is running, the value is new each time.
        """
        progress = get_progress_state()
        for node_id, node_state in progress.nodes.items():
            is_running = node_state["state"].value == "running"
            if is_running and _may_edit(progress.dynprompt, node_id, is_diffusion_model):
                return object()
        return self._earlier_counts[is_diffusion_model] + self._count_in_prompt(is_diffusion_model)

    def end_prompt(self, used_ranks: bool) -> None:
        """Add the counts of the prompt that has just ended."""
        for is_diffusion_model in self._earlier_counts:
            count = self._count_in_prompt(is_diffusion_model)
            if not used_ranks:  # it may have run any patch on the host's models
                count += 1
            self._earlier_counts[is_diffusion_model] += count
        self._last_ended = get_progress_state()

    def _count_in_prompt(self, is_diffusion_model: bool) -> int:
        progress = get_progress_state()
        if progress is self._last_ended:
            return 0
        return sum(
            _may_edit(progress.dynprompt, node_id, is_diffusion_model)
            for node_id in list(progress.nodes)
        )


def _may_edit(prompt: DynamicPrompt, node_id: str, is_diffusion_model: bool) -> bool:
    class_name = prompt.get_node(node_id)["class_type"]
    node_class = nodes.NODE_CLASS_MAPPINGS[class_name]
    module_name = getattr(node_class, "RELATIVE_PYTHON_MODULE", None) or "nodes"
    is_stock_node = module_name.partition(".")[0] in _STOCK_NODE_PACKAGES
    if is_stock_node or class_name.startswith("Blockstride"):
        return False

    harmless = _DATA_TYPES | _OTHER_MODEL_TYPES if is_diffusion_model else _DATA_TYPES
    # A type that is no string is a list of texts to choose from. A subclass of `str` may claim to
    # equal every type, so each is made a plain string.
    return any(
        isinstance(link_type, str) and str(link_type) not in harmless
        for link_type in _linked_types(prompt, node_id)
    )


def _linked_types(prompt: DynamicPrompt, node_id: str) -> Iterator[str | list[str]]:
    """Yield the types of a node's outputs, and of the outputs that are linked to its inputs."""
    node = prompt.get_node(node_id)
    yield from nodes.NODE_CLASS_MAPPINGS[node["class_type"]].RETURN_TYPES
    for source_id, slot in filter(is_link, node["inputs"].values()):
        source_class = nodes.NODE_CLASS_MAPPINGS[prompt.get_node(source_id)["class_type"]]
        output_types = source_class.RETURN_TYPES
        yield output_types[slot] if slot < len(output_types) else "*"


MODEL_EDITS = ModelEdits()
