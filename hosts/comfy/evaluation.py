"""The jobs that call a model on a rank."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from torch import Tensor, nn

from ...core.blocks.family import Family, Misfit
from ...core.blocks.seam import Layer, seam, wrapped
from ...core.cache.ledger import Outcome, Ticket
from ...core.cache.measure import SUMS, relative
from ...core.cache.settings import BlockSettings
from ...core.parallel.bands import Bands
from ...core.parallel.sequence import Sharding
from ...core.workers.rank import Members, Rank
from . import loading, patches
from .attention import exchanging
from .cache_run import Cache, new_cache
from .standin import Invocation
from .weights import scaled_together, self_scaling, unfetched


class Hook(NamedTuple):
    """As much of a hook LoRA as a patcher reads. `hook_ref` is its place in the patcher's `hook_patches`."""

    hook_ref: int
    strength: float


class Hooks(NamedTuple):
    hooks: tuple[Hook, ...]


@dataclass(frozen=True)
class Voting:
    ticket: Ticket
    voters: Members
    """The ranks that exchange their sums. A call whose leader has finished needs none."""
    deciders: Members
    """Those whose probes decide for this call."""


@dataclass(frozen=True)
class Reply:
    output: Any
    outcome: Outcome | None
    stateful_patch: str | None


@dataclass
class _Run:
    """What a rank keeps for one sampling run."""

    patcher: Any
    family: Family | None
    cache: Cache | None
    guests: list[Any]
    self_scaling: dict[Members, list[nn.Module]] = field(default_factory=dict)


def begin(rank: Rank, key: int, family: Family | None, cache: BlockSettings | None, guests: list[Any]) -> None:
    patcher = rank.kept[key].patcher
    kept = new_cache(cache, family, patcher.model.diffusion_model) if cache else None
    rank.kept["run"] = _Run(patcher, family, kept, guests)
    for patch in guests:
        patch.to(rank.device)


def guest(rank: Rank, index: int) -> Any:
    return rank.kept["run"].guests[index]


def evaluate(rank: Rank, call: Invocation, hooks: Hooks | None, sharers: Members, voting: Voting | None) -> Reply:
    """`sharers` split the tokens among them, and the first of them returns the output."""
    run: _Run = rank.kept["run"]
    loading.reload_if_evicted(rank)
    if hooks != run.patcher.current_hooks:
        run.patcher.patch_hooks(hooks)
    model, options = run.patcher.model.diffusion_model, call.kwargs.get("transformer_options", {})
    options["prefetch_dynamic_vbars"] = run.patcher.is_dynamic()
    states = patches.States(options, {id(patch): () for patch in run.guests})

    def forward(layers: Sequence[Layer]) -> Any:
        family, sharding = run.cache.family if run.cache else run.family, None
        with ExitStack() as stack:
            if family and len(sharers) > 1:
                group = rank.group(sharers)
                if sharers not in run.self_scaling:
                    run.self_scaling[sharers] = self_scaling(model, family, group)
                stack.enter_context(scaled_together(run.self_scaling[sharers], group))
                sharding = Sharding(family, len(family.blocks(model)), group, whole=patches.between_blocks(options))
                layers = [sharding, *layers, partial(exchanging, sharding)]
            if family and layers:
                stack.enter_context(seam(model, family, layers))
            if family and run.cache:
                stack.enter_context(unfetched(model, family, run.cache.skips))
            output = attrgetter(call.method)(model)(*call.args, **call.kwargs)
        if sharding and not sharding.gathered:
            raise Misfit("it left out its last block, where ranks join their tokens")
        return output

    if run.cache and voting:
        output = run.cache.evaluate(voting.ticket, forward, partial(_vote, rank, voting))
    else:
        output = forward([])
    outcome = voting.ticket.outcome if voting else None
    return Reply(output if sharers[0][0] == rank.number else None, outcome, states.changed())


def _vote(rank: Rank, voting: Voting, sums: Tensor | None) -> float:
    """Every rank adds the same numbers in the same order, so all decide alike."""
    if len(voting.voters) <= 1:
        return relative(sums)
    own = torch.zeros(SUMS, device=rank.device) if sums is None else sums
    ballots = rank.group(voting.voters).stack(own).cpu()
    return relative(ballots[[voter in voting.deciders for voter in voting.voters]].sum(0))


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
