"""Hears when a prompt ends, and has the ranks that it did not use give their VRAM back."""

import time
from collections.abc import Sequence

from comfy_execution.cache_provider import CacheProvider, register_cache_provider

from ....core.workers.pool import Pool
from ....core.workers.worker import Worker
from . import memory_accounting
from .model_edits import MODEL_EDITS

IDLE_SECONDS = 300
"""After so long, idle ranks are ended. That frees their contexts too, but costs a new start."""


class IdleRanks(CacheProvider):  # type: ignore[misc]
    """Unloads or ends the ranks that a prompt left idle.

    It caches nothing. A cache provider is the only thing that ComfyUI tells when a prompt starts
    and ends.
    """

    def __init__(self) -> None:
        self._pool: Pool | None = None
        self._prompt_start = 0.0

    def watch(self, pool: Pool) -> None:
        """Start to watch. Call it only with the first rank: any provider slows ComfyUI down.

        With a provider, ComfyUI hashes the inputs of every node.
        """
        if self._pool is None:
            self._pool = pool
            register_cache_provider(self)

    def on_prompt_start(self, prompt_id: str) -> None:
        self._prompt_start = time.monotonic()

    def on_prompt_end(self, prompt_id: str) -> None:
        pool = self._pool
        assert pool
        pool.end_use()
        workers = pool.workers
        idle = [worker for worker in workers if worker.last_used < self._prompt_start]
        all_are_idle = len(idle) == len(workers)
        MODEL_EDITS.end_prompt(used_ranks=not all_are_idle)

        if all_are_idle and _have_long_idled_on_cards(workers):
            pool.close()
        else:
            _unload(pool, [worker for worker in idle if memory_accounting.loaded_by(worker)])
        if idle:
            memory_accounting.reclaim_pinned_budget(pool.workers)

    def should_cache(self, context: object, value: object = None) -> bool:
        return False

    async def on_lookup(self, context: object) -> None:
        """Do nothing. ComfyUI never calls this, since `should_cache` declines."""

    async def on_store(self, context: object, value: object) -> None:
        """Do nothing. ComfyUI never calls this, since `should_cache` declines."""


def _unload(pool: Pool, workers: Sequence[Worker]) -> None:
    """Have ranks unload their models. This does not wait: one may still be at a cancelled job."""
    from .model_jobs import unload_all  # the engine is not imported when ComfyUI starts

    pool.tell(workers, unload_all)
    for worker in workers:
        for key in worker.usage.keys() - {memory_accounting.PINNED}:
            worker.usage[key] = 0


def _have_long_idled_on_cards(workers: Sequence[Worker]) -> bool:
    if not any(worker.device.startswith(("cuda", "xpu")) for worker in workers):
        return False
    return all(time.monotonic() - worker.last_used > IDLE_SECONDS for worker in workers)
