"""Notices when a node runs out of memory, and goes on in smaller pieces.

A VAE then decodes in tiles, which gives another picture than ComfyUI's own process might get.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from comfy import model_management


@contextmanager
def noting_memory_fallbacks(current_node: Callable[[], str]) -> Iterator[set[str]]:
    """Yield a set that collects the ids of the nodes which do so.

    Each of ComfyUI's fallbacks begins with a call of `raise_non_oom`.
    """
    node_ids: set[str] = set()
    raise_non_oom = model_management.raise_non_oom

    def note_fallback(error: Exception) -> None:
        raise_non_oom(error)
        node_ids.add(current_node())

    model_management.raise_non_oom = note_fallback
    try:
        yield node_ids
    finally:
        model_management.raise_non_oom = raise_non_oom
