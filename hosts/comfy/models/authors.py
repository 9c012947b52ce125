"""Finds the node that made a patch, for a notice."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from comfy.model_patcher import ModelPatcher

from ....core.base.torch_private import tree_leaves
from ....core.patches import foreign
from ....core.patches.state import SCALARS
from ..compat import executing


def _mark(patch: Any) -> tuple[str, str]:
    """A closure that a wrapper makes in the middle of a run has the wrapper's."""
    return foreign.home(patch), foreign.name_of(patch).partition(".")[0]


def _patches(patcher: ModelPatcher) -> list[Any]:
    injections = [one.inject for some in patcher.injections.values() for one in some]
    found = tree_leaves(
        [
            patcher.model_options,
            patcher.object_patches,
            patcher.wrappers,
            patcher.callbacks,
            injections,
        ]
    )
    return [one for one in found if not isinstance(one, SCALARS)]


class Authors:
    """Each node leaves its patches on a clone, which knows its parent, and ComfyUI's cache has each node's outputs."""

    def __init__(self, patcher: ModelPatcher) -> None:
        self._patcher = patcher

    @cached_property
    def _makers(self) -> list[tuple[str, set[int], set[tuple[str, str]]]]:
        """From the loader on: each node, with the ids and the marks of all patches so far."""
        names, found, patcher = dict(self._outputs()), [], self._patcher
        while patcher is not None:
            if id(patcher) in names:
                found.append(
                    (
                        names[id(patcher)],
                        set(map(id, _patches(patcher))),
                        set(map(_mark, _patches(patcher))),
                    )
                )
            patcher = patcher.parent
        return found[::-1]

    def _outputs(self) -> Iterator[tuple[int, str]]:
        running = executing()
        for node in (
            reversed(list(running["dynprompt"].all_node_ids())) if "caches" in running else ()
        ):
            with suppress(AttributeError, TypeError, KeyError):
                given, name = (
                    running["dynprompt"].get_node(node)["inputs"],
                    running["dynprompt"].get_node(node)["class_type"],
                )
                own = self._patchers(running, node)
                passed = {
                    one
                    for link in given.values()
                    if isinstance(link, list)
                    for one in self._patchers(running, link[0])
                }
                yield from ((one, f"{name} (node {node})") for one in own - passed)

    @staticmethod
    def _patchers(running: Any, node: str) -> set[int]:
        outputs = getattr(running["caches"].outputs.get_local(node), "outputs", ())
        values = (one for some in outputs for one in some)
        return {
            id(getattr(one, "model_patcher", one))
            for one in values
            if isinstance(one, ModelPatcher) or hasattr(type(one), "set_conds")
        }

    def __call__(self, patch: Any) -> str:
        """What was done to the model itself leaves no trace on a clone. It goes by its pack, or by its own name."""
        (home, name), makers = _mark(patch), self._makers
        by_id = (node for node, ids, _ in makers if id(patch) in ids)
        by_mark = (
            node for node, _, marks in makers if (home, name) in marks and foreign.is_foreign(patch)
        )
        by_file = (
            node
            for node, _, marks in makers
            if foreign.is_foreign(patch) and any(home == one for one, _ in marks)
        )
        pack = f" of {Path(home).name.partition('.')[0]}" if Path(home).name != home else ""
        return next(by_id, None) or next(by_mark, None) or next(by_file, None) or f"{name}{pack}"
