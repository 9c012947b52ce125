"""Notices when another pack's node writes to the weights of a model that it was given.

ComfyUI keeps a loaded model for later prompts, so such an edit reaches those too, but only in the
process that made it.
"""

from collections.abc import Callable
from typing import Any

import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor, nn

from ....core.patches.tensor_memory import bytes_of, plain_tensors
from ....core.patches.weights import weights_of
from .graph import PICTURE_TYPES, Graph, Node

_SAMPLE_SIZE = 16
"""A merge or a scaling changes nearly all numbers of a weight, so a few of them show it."""
_COMPUTED_TYPES = PICTURE_TYPES | {"CONDITIONING"}
"""A node that makes these runs its model, and ComfyUI may cast weights as it loads them."""

Samples = dict[str, list[bytes]]
"""By a weight's name, a few numbers of each tensor that it is made of."""


class WeightEdits:
    """Follows an executor from node to node, and compares weights before and after each."""

    def __init__(self) -> None:
        self._node: Node | None = None
        self._samples: list[tuple[ModelPatcher, Samples]] = []
        self._editors: list[Node] = []

    def begin_node(self, graph: Graph, node_id: str, cache_entry: Callable[[str], Any]) -> None:
        """Note that a node is about to run. `cache_entry` returns a node's `CacheEntry` or None."""
        self._end_node()
        self._node = graph.nodes.get(node_id)
        if self._node and _is_watched(self._node):
            patchers = _patchers_behind(graph, self._node, cache_entry)
            self._samples = [(patcher, _sample_weights(patcher)) for patcher in patchers]

    def finish(self) -> list[Node]:
        """Return the nodes that have written to weights in the prompt that has just ended."""
        self._end_node()
        editors, self._editors = self._editors, []
        return editors

    def _end_node(self) -> None:
        samples, self._samples = self._samples, []
        if self._node and any(_has_changed(patcher, before) for patcher, before in samples):
            self._editors.append(self._node)


def _has_changed(patcher: ModelPatcher, before: Samples) -> bool:
    after = _sample_weights(patcher)
    return any(before[name] != after[name] for name in before.keys() & after.keys())


def _is_watched(node: Node) -> bool:
    return not node.is_stock and _COMPUTED_TYPES.isdisjoint(node.output_types)


def _patchers_behind(
    graph: Graph, node: Node, cache_entry: Callable[[str], Any]
) -> list[ModelPatcher]:
    """Return one patcher for each model that reaches the node."""
    by_model = {}
    for link in graph.model_links_behind(node):
        entry = cache_entry(link.source)
        for value in entry.outputs[link.slot] if entry else ():
            patcher = getattr(value, "patcher", value)
            if isinstance(patcher, ModelPatcher) and isinstance(patcher.model, nn.Module):
                by_model[id(patcher.model)] = patcher
    return list(by_model.values())


def _sample_weights(patcher: ModelPatcher) -> Samples:
    """Return a sample of each weight, but for those that ComfyUI will put back."""
    patched_weights = {*patcher.backup, *patcher.hook_backup, *patcher.backup_buffers}
    patched_layers = tuple(f"{path}." for path in patcher.object_patches_backup)
    samples = {}
    for (path, _, name), weight in weights_of(patcher.model).items():
        key = f"{path}.{name}" if path else name
        if key not in patched_weights and not f"{key}.".startswith(patched_layers):
            samples[key] = [_sample(part) for part in plain_tensors(weight)]
    return samples


def _sample(tensor: Tensor) -> bytes:
    """Return the first numbers of a tensor's middle row."""
    if tensor.is_meta or tensor.layout != torch.strided or not tensor.numel():
        return b""
    while tensor.dim() > 1:
        tensor = tensor[len(tensor) // 2]
    return bytes_of(tensor.reshape(-1)[:_SAMPLE_SIZE])
