"""How a model call is made: in ComfyUI's own process, or on a rank."""

from collections.abc import Hashable
from contextlib import ExitStack
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from ....core.blocks.seam import Layer
from ....core.parallel.group import Group
from ....core.parallel.layout import SEQUENCE
from ....core.parallel.mesh import Team
from ....core.run.engine import Adapter, Pass, Work
from ....core.workers.rank import Rank
from ..models import patches
from ..models.attention import Overriding
from ..models.compiling import Doors, is_opaque
from ..models.weights import scaled_together, self_scaling, unfetched
from ..ranks import model_jobs
from ..ranks.model_jobs import Hooks
from ..stages.controlnet_jobs import with_residuals
from .stand_in import Invocation


class AtHome(Adapter):
    """A payload is the rest of ComfyUI's `apply_model`, with its arguments."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self._device = model, device
        self._self_scaling: dict[Group, list[nn.Module]] = {}

    def work(self, payload: Any, team: Team) -> Work:
        return Work(payload, (), {}, self._inside)

    def is_opaque(self, layer: nn.Module) -> bool:
        return is_opaque(self._device, layer)

    def _inside(self, stack: ExitStack, one: Pass) -> list[Layer]:
        if one.family and one.mesh.size(*SEQUENCE) > 1:
            if (group := one.mesh.group(*SEQUENCE)) not in self._self_scaling:
                self._self_scaling[group] = self_scaling(self.model, one.family, group)
            stack.enter_context(scaled_together(self._self_scaling[group], group))
        if one.family and one.skips:
            stack.enter_context(unfetched(self.model, one.family, one.skips))
        through = Doors(one.compiler).through if one.compiler else None
        return [Overriding(one.sharding, one.attention, through)] if one.sharding or one.attention else []


class OnARank(AtHome):
    """A payload is a call of the transformer, with the hook LoRAs that are active."""

    def __init__(self, key: int, guests: list[Any], rank: Rank) -> None:
        self._rank, self._kept, self.guests = rank, rank.kept[key], guests
        super().__init__(self._kept.patcher.model.diffusion_model, rank.device)
        self.share, self.exchanges = self._kept.share, self._kept.exchanges
        for patch in guests:
            patch.to(rank.device)

    def work(self, payload: tuple[Invocation, Hooks | None], team: Team) -> Work:
        call = with_residuals(self._rank, payload[0], team)
        model_jobs.ready(self._kept, payload[1])
        options = call.kwargs.get("transformer_options", {})
        options["prefetch_dynamic_vbars"] = self._kept.patcher.is_dynamic()
        states = patches.States(options, {id(patch): () for patch in self.guests})

        def refusal() -> str:
            return f"the patch {name} keeps state from call to call" if (name := states.changed()) else ""

        return Work(partial(self._invoke, call.method), call.args, call.kwargs, self._inside, refusal)

    def _invoke(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return attrgetter(method)(self.model)(*args, **kwargs)


def guest(rank: Rank, key: Hashable, index: int) -> Any:
    """The rank's own copy of a patch that has moved there for the run."""
    return rank.kept[key].adapter.guests[index]
