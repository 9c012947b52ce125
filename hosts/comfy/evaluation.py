"""The jobs that call a model on a rank."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from torch import Tensor

from ...core.blocks.seam import Layer, seam, wrapped
from ...core.cache.dbcache import DBCache, relative
from ...core.cache.ledger import Outcome, Ticket
from ...core.cache.settings import DBCacheSettings
from ...core.parallel.bands import Bands
from ...core.parallel.sequence import Sharding
from ...core.workers.rank import Members, Rank
from . import patches
from .attention import exchanging
from .families import family_of


@dataclass(frozen=True)
class Caching:
    settings: DBCacheSettings
    ticket: Ticket
    voters: Members
    """Every rank that works in this round, on this conditioning or another."""
    deciders: Members
    """Those whose probes decide for this call."""


def evaluate(
    rank: Rank, key: int, arguments: dict[str, Any], sharers: Members, caching: Caching | None
) -> tuple[Tensor | None, Outcome | None]:
    """`sharers` split the tokens among them, and the first of them returns the result."""
    patcher = rank.kept[key].patcher
    model, options = patcher.model.diffusion_model, arguments["transformer_options"]
    family = family_of(model)
    assert family
    options["prefetch_dynamic_vbars"] = patcher.is_dynamic()

    def forward(layers: Sequence[Layer]) -> Any:
        with ExitStack() as stack:
            if len(sharers) > 1:
                group = rank.group(sharers)
                sharding = Sharding(family, group, whole=patches.between_blocks(options))
                stack.enter_context(sharding.gathering(model))
                layers = [sharding, *layers, partial(exchanging, group)]
            stack.enter_context(seam(model, family, layers))
            return model._forward(**arguments)

    if caching is None:
        output, outcome = forward([]), None
    else:
        if "cache" not in rank.kept:
            rank.kept["cache"] = DBCache(caching.settings, family, model)
        output = rank.kept["cache"].evaluate(caching.ticket, forward, partial(_vote, rank, caching))
        outcome = caching.ticket.outcome
    return output if sharers[0][0] == rank.number else None, outcome


def _vote(rank: Rank, caching: Caching, sums: Tensor | None) -> float:
    """Every rank adds the same numbers in the same order, so all decide alike."""
    if len(caching.voters) == 1:
        return relative(sums)
    own = torch.zeros(2, device=rank.device) if sums is None else sums
    ballots = rank.group(caching.voters).gather(own[None], [1] * len(caching.voters)).cpu()
    return relative(ballots[[voter in caching.deciders for voter in caching.voters]].sum(0))


def decode_band(rank: Rank, key: int, band: Tensor, counts: list[int], group: Members) -> Any:
    model, bands = rank.kept[key].patcher.model, Bands(rank.group(group), counts)

    def attend(_: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Any:
        keys, values = bands.gather(torch.stack([k, v])).contiguous()
        return pytorch_attention(q.contiguous(), keys, values)  # the kind that allows fewer queries than keys

    with ExitStack() as stack:
        for module in model.decoder.modules():
            if "optimized_attention" in vars(module):
                stack.enter_context(wrapped(module, attend, "optimized_attention"))
        with bands:
            return model.decode(band.to(rank.device))
