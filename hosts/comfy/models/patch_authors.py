"""Finds the node that made a patch, so that a notice can name it."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from comfy.model_patcher import ModelPatcher

from ....core.base.torch_private import tree_leaves
from ....core.patches import foreign
from ....core.patches.contents import SCALARS
from ..compat import RunningPrompt, running_prompt


class _Origin(NamedTuple):
    """Where a patch's code is written. A closure made during a run shares it with its maker."""

    module: str
    outer_name: str
    """The outermost function or class around the code."""


class _NodeOutput(NamedTuple):
    """The patches that a model had when it left a node, with those of all earlier nodes."""

    node: str
    patch_ids: set[int]
    origins: set[_Origin]


class PatchAuthors:
    """Names the author of each patch on a model.

    Each node leaves its patches on a clone, which knows its parent, and ComfyUI's cache has each
    node's outputs.
    """

    def __init__(self, patcher: ModelPatcher) -> None:
        self._patcher = patcher

    def __call__(self, patch: object) -> str:
        """Return the first node that had this patch, or else one from the same code or file.

        What was done to the model itself leaves no trace on a clone. It goes by its own name and
        that of its pack.
        """
        origin = _origin_of(patch)
        for output in self._outputs:
            if id(patch) in output.patch_ids:
                return output.node

        if foreign.is_foreign(patch):
            for output in self._outputs:
                if origin in output.origins:
                    return output.node
            for output in self._outputs:
                if any(other.module == origin.module for other in output.origins):
                    return output.node

        # ComfyUI names a pack's modules by the path of its folder.
        last_part = Path(origin.module).name
        if last_part == origin.module:
            return origin.outer_name
        return f"{origin.outer_name} of {last_part.partition('.')[0]}"

    @cached_property
    def _outputs(self) -> list[_NodeOutput]:
        """The model as each node put it out, from the loader on."""
        nodes = _nodes_by_patcher_id()
        outputs = []
        patcher = self._patcher
        while patcher is not None:
            if id(patcher) in nodes:
                patches = _patches_on(patcher)
                patch_ids = {id(patch) for patch in patches}
                origins = {_origin_of(patch) for patch in patches}
                outputs.append(_NodeOutput(nodes[id(patcher)], patch_ids, origins))
            patcher = patcher.parent
        return outputs[::-1]


def _origin_of(patch: object) -> _Origin:
    return _Origin(foreign.defining_module(patch), foreign.name_of(patch).partition(".")[0])


def _patches_on(patcher: ModelPatcher) -> list[object]:
    injectors = [injection.inject for group in patcher.injections.values() for injection in group]
    containers = [
        patcher.model_options,
        patcher.object_patches,
        patcher.wrappers,
        patcher.callbacks,
        injectors,
    ]
    return [leaf for leaf in tree_leaves(containers) if not isinstance(leaf, SCALARS)]


def _nodes_by_patcher_id() -> dict[int, str]:
    """Return the title of the node that made each patcher of the running prompt."""
    prompt = running_prompt()
    if prompt is None:
        return {}
    titles = {}
    for node_id in reversed(list(prompt.graph.all_node_ids())):
        with suppress(AttributeError, TypeError, KeyError):
            node = prompt.graph.get_node(node_id)
            made = _output_patcher_ids(prompt, node_id)
            for link in node["inputs"].values():
                if isinstance(link, list):  # a patcher that a node only passes on is not its own
                    made -= _output_patcher_ids(prompt, link[0])
            for patcher_id in made:
                titles[patcher_id] = f"{node['class_type']} (node {node_id})"
    return titles


def _output_patcher_ids(prompt: RunningPrompt, node_id: str) -> set[int]:
    """Return the ids of the patchers that a node has put out, by themselves or in a guider."""
    patcher_ids = set()
    for value in prompt.outputs_of(node_id):
        is_guider = hasattr(type(value), "set_conds")
        if is_guider or isinstance(value, ModelPatcher):
            patcher_ids.add(id(getattr(value, "model_patcher", value)))
    return patcher_ids
