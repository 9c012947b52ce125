"""One sampling run with DBCache or DBPrune."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ....core.blocks.family import Family
from ....core.blocks.seam import Layer, seam
from ....core.cache.inspected import InspectedCache, new_cache
from ....core.cache.ledger import Ledger
from ....core.cache.settings import BlockSettings, DBPruneSettings
from ..models import patches
from ..models.sizes import footprint, reserving
from ..models.weights import unfetched
from . import conditionings

TICKET = "blockstride_ticket"


class CacheRun:
    def __init__(
        self, settings: BlockSettings, guider: Any, sigmas: Tensor, family: Family | None, shapes: Sequence[Any]
    ) -> None:
        patcher, conds = guider.model_patcher, conditionings.live(guider)
        sigma_at = patcher.get_model_object("model_sampling").percent_to_sigma
        # Ranks that look for the blocks themselves may not agree on how many votes DBPrune takes.
        follow = bool(family) or not isinstance(settings, DBPruneSettings)
        self._ledger = Ledger(settings, sigmas.tolist(), sigma_at, max(len(conds), 1), follow)
        self._settings, self._transformer = settings, patcher.get_model_object("diffusion_model")
        self._cache = new_cache(settings, family, self._transformer)
        self._planned = footprint(settings, patcher.model, family, shapes, conds)

    def summary(self) -> tuple[str, list[str], dict[str, Any]]:
        (line, notices, figures), cache, settings = self._ledger.summary(), self._cache, self._settings
        if not isinstance(cache, InspectedCache) and not cache.middle:
            notices = ["first_blocks, last_blocks or keep_blocks leave no block to skip. Lower one."]
        if settings.text_cache != settings.cache and not any("txt" in stage.kinds for stage in cache.family.stages):
            notices.append("This model's blocks carry no text stream of its own, so text_cache does nothing.")
        depth = len(cache.family.blocks(self._transformer))
        return line, notices, figures | {"planned_bytes": round(self._planned), "depth": depth}

    def close(self) -> None:
        """Whatever still refers to this run, as a traceback may, no longer keeps its tensors."""
        del self._cache

    def prepare(self, model: nn.Module, sharers: int, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The PREPARE_SAMPLING wrapper: ComfyUI leaves room for the cache when it decides what to load."""
        with reserving(model, self._planned / sharers):
            return executor(*args, **kwargs)

    def predict(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """The PREDICT_NOISE wrapper."""
        self._ledger.next_turn()
        return executor(*args, **kwargs)

    def apply(self, model: nn.Module, remote: bool, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The APPLY_MODEL wrapper. When the model is `remote`, the ticket travels on and the ranks keep the tensors."""
        if executor.class_obj is not model:
            return executor(*args, **kwargs)
        x, sigma, concat, context, control, options = args
        conditioning, view = patches.identity(options, x.shape)
        ticket = self._ledger.issue(conditioning, (view, control is not None), float(sigma.flatten()[0]))
        if remote:
            return executor(x, sigma, concat, context, control, {**options, TICKET: ticket}, **kwargs)

        def forward(layers: Sequence[Layer]) -> Any:
            transformer, family = self._transformer, self._cache.family
            with seam(transformer, family, layers), unfetched(transformer, family, self._cache.skips):
                return executor(*args, **kwargs)

        return self._cache.evaluate(ticket, forward)
