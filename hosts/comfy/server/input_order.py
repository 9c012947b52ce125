"""Has ComfyUI reach Parallel Config before it encodes the text, so that the ranks
start meanwhile.
"""

from typing import Any, NamedTuple

_PARALLEL_CONFIG = "BlockstrideParallelConfig"
_MOVED_INPUTS = (
    "model",
    "guider",
)  # no others, since some packs' switches go by the order of their inputs


class _Reader(NamedTuple):
    """An input that is linked to some node's output."""

    node_id: str
    input_name: str


def model_first(request: dict[str, Any]) -> dict[str, Any]:
    """Move the model to the end of the inputs of every node after a Parallel Config.

    ComfyUI works through a node's inputs from the last to the first, and so would encode before it
    loads the model. The request is as the client sent it, and may be malformed.
    """
    prompt = request.get("prompt")
    if not isinstance(prompt, dict):
        return request
    nodes = {node_id: node for node_id, node in prompt.items() if isinstance(node, dict)}
    unvisited = [
        node_id for node_id, node in nodes.items() if node.get("class_type") == _PARALLEL_CONFIG
    ]
    readers = _readers_by_source(nodes) if unvisited else {}
    while unvisited:
        for reader in readers.pop(unvisited.pop(), ()):
            if reader.input_name in _MOVED_INPUTS:
                inputs = nodes[reader.node_id]["inputs"]
                inputs[reader.input_name] = inputs.pop(reader.input_name)
            unvisited.append(reader.node_id)
    return request


def _readers_by_source(nodes: dict[str, dict[str, Any]]) -> dict[str, list[_Reader]]:
    readers: dict[str, list[_Reader]] = {}
    for node_id, node in nodes.items():
        inputs = node.get("inputs")
        if not isinstance(inputs, dict):
            continue
        for name, value in inputs.items():
            is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)
            if is_link:
                source_id, _ = value
                readers.setdefault(source_id, []).append(_Reader(node_id, name))
    return readers
