"""Tells what ComfyUI's own cache holds, in the terms of the rules."""

import json
from itertools import count
from typing import Any

from ..compat import PromptExecution
from . import values
from .prompts import QueuedPrompt
from .rules import Cached

new_version = count().__next__
"""Returns a number that no other outputs have had."""


class HostCache:
    """The outputs of the nodes of the prompt that ComfyUI is running, or ran last."""

    def __init__(self, prompt: QueuedPrompt, execution: PromptExecution) -> None:
        self.prompt = prompt
        self.execution = execution
        self.is_readable = False
        """Whether ComfyUI has worked out this prompt's keys. Until then it has the last one's."""
        self._versions: dict[int, int] = {}

    def followed_by(self, prompt: QueuedPrompt, execution: PromptExecution) -> "HostCache":
        """Return the cache of the next prompt. Outputs that stay keep their versions."""
        successor = HostCache(prompt, execution)
        staying = self._versions.keys() & prompt.graph.signatures.values()
        successor._versions = {signature: self._versions[signature] for signature in staying}
        return successor

    def entry(self, node_id: str) -> Any:
        """Return a node's `CacheEntry`, or None."""
        return self.execution.executor.caches.outputs.get_local(node_id)

    def node(self, node_id: str) -> dict[str, Any]:
        """Return a node as ComfyUI runs it, with its `is_changed` if it has one."""
        node: dict[str, Any] = self.execution.prompt.get(node_id, {})
        return node

    def note_new_outputs(self, node_id: str) -> None:
        signature = self.prompt.graph.signatures.get(node_id)
        if signature is not None:
            self._versions[signature] = new_version()

    def always_running(self) -> list[str]:
        """Return the nodes that ask to run in every prompt, by an `is_changed` such as NaN."""
        return [node.id for node in self.prompt.graph if not _is_comparable(self.node(node.id))]

    def contents(self) -> dict[int, Cached]:
        """Return, by signature, what another prompt with the same nodes would find here."""
        graph = self.prompt.graph
        uncached = graph.with_descendants(self.always_running())
        contents = {}
        for node_id, signature in graph.signatures.items():
            entry = None if node_id in uncached else self.entry(node_id)
            if entry is not None:
                version = self._versions.setdefault(signature, new_version())
                contents[signature] = Cached(version, values.is_data(entry.outputs))
        return contents


def _is_comparable(node: dict[str, Any]) -> bool:
    try:
        json.dumps(node.get("is_changed"), allow_nan=False, default=bytes.hex)
    except (TypeError, ValueError):
        return False
    return True
