"""Counts the memory that each cache adds to a run, on the demo's model, by watching every tensor that torch makes."""

import logging
import weakref
from typing import Any

from .subjects import SCORING, Subject  # isort: skip  (it sets ComfyUI's flags)

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..core.optimizations.block_cache.settings import DBCacheSettings, DBPruneSettings
from ..core.optimizations.step_cache.auto_cache import AutoCacheSettings

_SEEDS = 4
_LATENT, _STATE = _SEEDS * 16 * 16 * 16 * 4, _SEEDS * 64 * 128 * 4  # bytes


class Peak(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._live: dict[int, int] = {}
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {
            id(x.untyped_storage())
            for x in tree_leaves((args, kwargs))
            if isinstance(x, torch.Tensor)
        }
        result = func(*args, **kwargs or {})
        for storage in (
            x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)
        ):
            if id(storage) not in given and id(storage) not in self._live:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self.bytes = max(self.bytes, sum(self._live.values()))
        return result


def main() -> None:
    logging.disable(logging.WARNING)
    subject = Subject("demo", _SEEDS)

    def peak(model: Any) -> int:
        with torch.inference_mode(), Peak() as seen:
            subject.job(SCORING, 1.0, "euler").run(model, torch.linspace(1, 0, 29), SCORING)
        return int(seen.bytes)

    plain = min(peak(subject.model) for _ in range(2))  # the first run also loads the model
    print("Peak memory over the plain run's, for one conditioning:")
    for name, settings, size, unit in (
        ("DBCache", DBCacheSettings(), _STATE, "hidden states (target 4)"),
        (
            "DBPrune",
            DBPruneSettings(),
            11 * _STATE,
            "hidden states for each block that may be pruned",
        ),
        ("Auto Cache", AutoCacheSettings(), _LATENT, "latents"),
    ):
        print(f"  {name:11}{(peak(subject.cached(settings)) - plain) / size:5.1f} {unit}")


if __name__ == "__main__":
    main()
