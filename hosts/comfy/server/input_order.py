"""Has ComfyUI reach Parallel Config before it encodes the text, so that the ranks start meanwhile."""

from typing import Any

_NODE = "BlockstrideParallelConfig"
_MOVED = "model", "guider"  # no others, since some packs' switches go by the order of their inputs


def model_first(request: dict[str, Any]) -> dict[str, Any]:
    """A handler of submitted prompts, which only changes the order of inputs.

    ComfyUI works through a node's inputs from the last to the first, and so would encode before it loads the model.
    """
    prompt = request.get("prompt")
    nodes = (
        {key: node for key, node in prompt.items() if isinstance(node, dict)}
        if isinstance(prompt, dict)
        else {}
    )
    waiting = [key for key, node in nodes.items() if node.get("class_type") == _NODE]
    readers: dict[str, list[tuple[str, str]]] = {}
    for key, node in nodes.items() if waiting else ():
        for name, value in node["inputs"].items() if isinstance(node.get("inputs"), dict) else ():
            if isinstance(value, list) and len(value) == 2 and isinstance(value[0], str):
                readers.setdefault(value[0], []).append((key, name))
    while waiting:
        for key, name in readers.pop(waiting.pop(), ()):
            if name in _MOVED:
                nodes[key]["inputs"][name] = nodes[key]["inputs"].pop(name)
            waiting.append(key)
    return request
