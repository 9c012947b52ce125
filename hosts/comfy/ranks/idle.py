"""Hears when a prompt ends, and has the ranks that it did not use give their VRAM back."""

import time
from collections.abc import Sequence
from typing import Any

from comfy_execution.cache_provider import CacheProvider, register_cache_provider

from ....core.workers.pool import Pool
from ....core.workers.worker import Worker
from . import room
from .touches import TOUCHES

IDLE_SECONDS = 300
"""A process also holds a context on its card. Ending it costs a new start, so that waits this long."""


class IdleRanks(CacheProvider):  # type: ignore[misc]
    """It caches nothing. A cache provider is the one thing that ComfyUI tells when a prompt starts and ends."""

    def __init__(self) -> None:
        self._pool: Pool | None = None
        self._prompt_start = 0.0

    def watch(self, pool: Pool) -> None:
        """Begin with the first rank, since any provider makes ComfyUI hash the inputs of every node."""
        if self._pool is None:
            self._pool = pool
            register_cache_provider(self)

    def on_prompt_start(self, prompt_id: str) -> None:
        self._prompt_start = time.monotonic()

    def on_prompt_end(self, prompt_id: str) -> None:
        assert self._pool
        workers = self._pool.workers
        unused = [worker for worker in workers if worker.last_used < self._prompt_start]
        TOUCHES.prompt_has_ended(used_ranks=len(unused) < len(workers))
        if len(unused) == len(workers) and _have_long_held_a_card(workers):
            self._pool.close()
        else:
            self._unload([worker for worker in unused if room.weights_of(worker)])
        if unused:
            room.take_pins_back(self._pool.workers)

    def _unload(self, workers: Sequence[Worker]) -> None:
        """It does not wait, since a rank may still be at a cancelled job."""
        from .model_jobs import unload_all  # the engine is not imported when ComfyUI starts

        assert self._pool
        self._pool.tell(workers, unload_all)
        for worker in workers:
            worker.usage |= dict.fromkeys(worker.usage.keys() - {room.PINNED}, 0)

    def should_cache(self, context: Any, value: Any = None) -> bool:
        return False

    async def on_lookup(self, context: Any) -> None:
        """ComfyUI never asks."""

    async def on_store(self, context: Any, value: Any) -> None:
        """ComfyUI never asks."""


def _have_long_held_a_card(workers: Sequence[Worker]) -> bool:
    on_cards = any(worker.device.startswith(("cuda", "xpu")) for worker in workers)
    return on_cards and all(
        time.monotonic() - worker.last_used > IDLE_SECONDS for worker in workers
    )
