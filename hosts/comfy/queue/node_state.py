"""Notices when another pack's node remembers something from one prompt to the next."""

from collections.abc import Iterable
from typing import Any

from comfy.model_patcher import ModelPatcher
from torch import nn

from ....core.patches import foreign
from ....core.patches.reachability import reachable
from ....core.patches.state import Snapshot
from .graph import NodeKey

KEEPS_STATE = "remembers something from one prompt to the next"
HIDES_STATE = "holds something that can't be watched"


class NodeStates:
    """Remembers what each node held after its last prompt in this worker.

    A node's first prompt may fill caches. Its results are only those of a trial.
    """

    def __init__(self) -> None:
        self._snapshots: dict[NodeKey, Snapshot] = {}
        self._instances: dict[NodeKey, object] = {}

    def has_changed(self, key: NodeKey, instance: object, outputs: Iterable[Any]) -> bool:
        """Return whether the node's instance, class, globals or patches differ from last time.

        `outputs` are those that will serve further prompts too. They may hold patches.
        """
        snapshot = self._snapshots.get(key)
        earlier_instance = self._instances.get(key, instance)
        has_lost_state = earlier_instance is not instance and bool(vars(earlier_instance))
        if has_lost_state or (snapshot and snapshot.changes()):
            return True
        self._instances[key] = instance
        roots = [instance, *type(instance).__mro__, *_patches_in(outputs)]
        self._snapshots[key] = Snapshot(reachable(roots, _is_stock))
        return False

    def release(self) -> None:
        """Let go of all that was remembered, since it may hold models."""
        self._snapshots.clear()
        self._instances.clear()


def _patches_in(outputs: Iterable[Any]) -> list[Any]:
    roots = []
    for value in outputs:
        patcher = getattr(value, "patcher", value)
        if isinstance(patcher, ModelPatcher):
            roots += [patcher.model_options, patcher.object_patches, patcher.wrappers]
        else:
            roots.append(value)
    return roots


def _is_stock(value: object) -> bool:
    """Return whether it is a model, or another object of ComfyUI's, ours or a library's."""
    if isinstance(value, nn.Module | ModelPatcher):
        return True
    if foreign.defining_module(value).startswith("comfy_api."):  # the bases of a node with a schema
        return True
    package = type(value).__module__.partition(".")[0]
    is_container = package in ("builtins", "collections", "functools", "random", "torch", "numpy")
    return not is_container and not foreign.is_local(value)
