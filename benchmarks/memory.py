"""Counts the memory that each cache adds to a run, on the demo's model, by watching every tensor
that torch makes.
"""

import logging
import weakref
from typing import Any

from .subjects import SCORING, Subject  # isort: skip  (it sets ComfyUI's flags)

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..core.base.torch_private import tree_leaves
from ..core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from ..core.optimizations.step_cache.auto_cache import AutoCacheSettings

_SEEDS = 4
_LATENT_BYTES = _SEEDS * 16 * 16 * 16 * 4
_STATE_BYTES = _SEEDS * 64 * 128 * 4


def _storages(tree: object) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Peak(TorchDispatchMode):
    """Tracks the most bytes that tensors made under this mode hold at once."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._live: dict[int, int] = {}
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        input_storages = {id(storage) for storage in _storages((args, kwargs))}
        result = func(*args, **(kwargs or {}))
        for storage in _storages(result):
            if id(storage) not in input_storages and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self._live.values()))
        return result


def main() -> None:
    logging.disable(logging.WARNING)
    subject = Subject("demo", _SEEDS)

    def peak(model: Any) -> int:
        with torch.inference_mode(), Peak() as tracker:
            subject.job(SCORING, 1.0, "euler").run(model, torch.linspace(1, 0, 29), SCORING)
        return int(tracker.bytes)

    plain = min(peak(subject.model) for _ in range(2))  # the first run also loads the model
    print("Peak memory over the plain run's, for one conditioning:")
    for name, settings, size, unit in (
        ("DBCache", DBCacheSettings(), _STATE_BYTES, "hidden states (target 4)"),
        (
            "DBPrune",
            DBPruneSettings(),
            11 * _STATE_BYTES,
            "hidden states for each block that may be pruned",
        ),
        ("Auto Cache", AutoCacheSettings(), _LATENT_BYTES, "latents"),
    ):
        print(f"  {name:11}{(peak(subject.cached(settings)) - plain) / size:5.1f} {unit}")


if __name__ == "__main__":
    main()
