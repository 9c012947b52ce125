"""One sampling run with DBCache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ...core.blocks.family import Family
from ...core.blocks.seam import Layer, seam
from ...core.cache.dbcache import DBCache
from ...core.cache.inspected import InspectedCache
from ...core.cache.ledger import Ledger
from ...core.cache.settings import DBCacheSettings
from . import patches
from .weights import unfetched

TICKET = "blockstride_ticket"
Cache = DBCache | InspectedCache


def new_cache(settings: DBCacheSettings, family: Family | None, transformer: nn.Module) -> Cache:
    return DBCache(settings, family, transformer) if family else InspectedCache(settings, transformer)


class CacheRun:
    def __init__(
        self, settings: DBCacheSettings, sigmas: Tensor, family: Family | None, transformer: nn.Module
    ) -> None:
        self._ledger, self._transformer = Ledger(settings, sigmas.tolist()), transformer
        self._cache = new_cache(settings, family, transformer)

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        line, notices, figures = self._ledger.summary()
        if isinstance(self._cache, DBCache) and not self._cache.middle:
            notices = ["first_blocks and last_blocks leave no block between them. Lower one to skip."]
        return line, notices, figures

    def predict(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """The PREDICT_NOISE wrapper."""
        self._ledger.next_turn()
        return executor(*args, **kwargs)

    def apply(self, model: nn.Module, remote: bool, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The APPLY_MODEL wrapper. When the model is `remote`, the ticket travels on and the ranks keep the tensors."""
        if executor.class_obj is not model:
            return executor(*args, **kwargs)
        x, sigma, concat, context, control, options = args
        window = tuple(getattr(options.get("context_window"), "index_list", ()))
        view = tuple(x.shape), window, control is not None, patches.signature(options)
        conditioning = tuple(options.get("cond_or_uncond", ())), tuple(options.get("uuids", ()))
        ticket = self._ledger.issue(conditioning, view, float(sigma.flatten()[0]))
        if remote:
            return executor(x, sigma, concat, context, control, {**options, TICKET: ticket}, **kwargs)

        def forward(layers: Sequence[Layer]) -> Any:
            transformer, family = self._transformer, self._cache.family
            with seam(transformer, family, layers), unfetched(transformer, family, self._cache.skips):
                return executor(*args, **kwargs)

        return self._cache.evaluate(ticket, forward)
