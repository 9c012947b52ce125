"""The jobs that call a model on a rank."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from ...core.attention.fast import FastAttention
from ...core.attention.orders import Order
from ...core.blocks.compiled import CompileSettings
from ...core.blocks.family import Family, Misfit
from ...core.blocks.seam import Call, Layer, seam
from ...core.cache.dbcache import DBCache
from ...core.cache.dbprune import DBPrune
from ...core.cache.ledger import Outcome, Ticket
from ...core.cache.measure import SUMS, relative
from ...core.cache.settings import BlockSettings
from ...core.parallel.fusion import Band, Fusing, Memories, Memory
from ...core.parallel.group import Group
from ...core.parallel.layout import SEQUENCE
from ...core.parallel.mesh import Mesh, Team
from ...core.parallel.pipeline import Forms, Pipeline
from ...core.parallel.sequence import Sharding
from ...core.workers.rank import Members, Rank
from . import loading, patches
from .cache_run import Cache, new_cache
from .loading import Hooks
from .residuals import with_residuals
from .savings import ORDER, Saved, Savings
from .standin import Invocation
from .weights import scaled_together, self_scaling, unfetched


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
    """From one rank of a team, and None from the others."""
    outcome: Outcome | None
    stateful_patch: str | None
    in_bands: bool
    seconds: float
    sent: int
    saved: Saved


@dataclass
class _Run:
    """What a rank keeps for one sampling run."""

    model: loading.Model
    family: Family | None
    cache: Cache | None
    guests: list[Any]
    owners: dict[nn.Module, int]
    savings: Savings
    meshes: dict[Team, Mesh] = field(default_factory=dict)
    self_scaling: dict[Group, list[nn.Module]] = field(default_factory=dict)
    forms: Forms = field(default_factory=dict)
    memories: Memories = field(default_factory=Memories)


def begin(
    rank: Rank,
    key: int,
    family: Family | None,
    cache: BlockSettings | None,
    compile: CompileSettings | None,
    guests: list[Any],
) -> None:
    model = rank.kept[key]
    transformer, owners = model.patcher.model.diffusion_model, model.share.owners if model.share else {}
    kept = new_cache(cache, family, transformer) if cache else None
    widths = model.exchanges.widths if model.exchanges else {}
    savings = Savings(transformer, family, rank.device, compile, FastAttention(), widths)
    placed = {transformer.get_submodule(path): owner for path, owner in owners.items()}
    rank.kept["run"] = _Run(model, family, kept, guests, placed, savings)
    for patch in guests:
        patch.to(rank.device)


def end(rank: Rank) -> None:
    rank.kept.pop("run", None)


def guest(rank: Rank, index: int) -> Any:
    return rank.kept["run"].guests[index]


def evaluate(
    rank: Rank, call: Invocation, hooks: Hooks | None, team: Team, voting: Voting | None, fusing: Fusing | None
) -> Reply:
    run: _Run = rank.kept["run"]
    start, sent, first = time.perf_counter(), rank.sent, None
    call = with_residuals(rank, call, team)
    loading.ready(run.model, hooks)
    options = call.kwargs.get("transformer_options", {})
    options["prefetch_dynamic_vbars"] = run.model.patcher.is_dynamic()
    order = options.pop(ORDER, None)
    states = patches.States(options, {id(patch): () for patch in run.guests})
    if team not in run.meshes:
        run.meshes[team] = Mesh(team, rank)
    memory, in_bands = run.memories.recall(fusing) if fusing else (None, False)
    passes = _Passes(run, call, order, run.meshes[team], memory, team.layout.bands if in_bands else 1)

    for band in range(passes.bands):
        if run.cache and voting:
            ticket = voting.ticket
            if in_bands:  # each band has its own store, and the first decides for all
                ticket = replace(ticket, key=(ticket.key, band), company=ticket.company * passes.bands)
                ticket.leader = first or ticket.leader
            vote = relative if first else partial(_vote, rank, voting)
            output, first = run.cache.evaluate(ticket, partial(passes.forward, band), vote), first or ticket
        else:
            output = passes.forward(band, [])
    output = output if passes.finish() else None
    if rank.device.type != "cpu":  # the reply's copy would wait anyway
        torch.accelerator.synchronize(rank.device)
    seconds = time.perf_counter() - start
    outcome = first.outcome if first else None
    return Reply(output, outcome, states.changed(), in_bands, seconds, rank.sent - sent, run.savings.saved)


class _Passes:
    """The passes through the model that make up one call: one for each band."""

    def __init__(
        self, run: _Run, call: Invocation, order: Order | None, mesh: Mesh, memory: Memory | None, bands: int
    ) -> None:
        self._run, self._call, self._mesh, self._memory, self.bands = run, call, mesh, memory, bands
        self._options, self._order = call.kwargs.get("transformer_options", {}), order
        self._whole = patches.between_blocks(self._options)
        self._pipelines: list[Pipeline] = []
        self._opening: list[Any] = []
        if run.model.exchanges and mesh.size("tensor") > 1:
            run.model.exchanges.group = mesh.group("tensor")

    def forward(self, band: int, cached: Sequence[Layer]) -> Any:
        """The layers are, from the outside in: rows, the cache, the pipeline, attention's router, and a graph."""
        run, mesh, call, layers = self._run, self._mesh, self._call, list(cached)
        model, family = run.model.patcher.model.diffusion_model, run.cache.family if run.cache else run.family
        sharding = self._sharding(family, len(family.blocks(model)), band) if family else None
        if mesh.size("pipeline") > 1:
            self._pipelines.append(Pipeline(run.owners, mesh.group("pipeline"), run.forms, self._watched))
            layers.append(self._pipelines[-1])
        if sharding:
            layers.insert(0, sharding)
        args, kwargs = call.args, call.kwargs
        if band < self.bands - 1:  # a model may change its arguments
            args, kwargs = tree_map_only(Tensor, Tensor.clone, args), tree_map(lambda leaf: leaf, kwargs)
        with ExitStack() as stack:
            if family and mesh.size(*SEQUENCE) > 1:
                group = mesh.group(*SEQUENCE)
                if group not in run.self_scaling:
                    run.self_scaling[group] = self_scaling(model, family, group)
                stack.enter_context(scaled_together(run.self_scaling[group], group))
            if self._options:  # other calls are of single layers
                layers += stack.enter_context(run.savings.applied(self._options, self._order, sharding, self.bands))
            if family and layers:
                stack.enter_context(seam(model, family, layers))
            if isinstance(sharding, Band) and self.bands > 1:
                stack.enter_context(sharding.opening_once(model, self._opening))
            if family and run.cache:
                stack.enter_context(unfetched(model, family, run.cache.skips))
            output = attrgetter(call.method)(model)(*args, **kwargs)
        if sharding and not sharding.gathered:
            raise Misfit("it left out its last block, where ranks join their tokens")
        return output

    def finish(self) -> bool:
        """Returns whether this rank is the one to answer."""
        for wait in (wait for pipeline in self._pipelines for wait in pipeline.sending):
            wait()
        stage = self._pipelines[-1].finisher if self._pipelines else 0
        return bool(self._mesh.index("pipeline") == stage and not self._mesh.index(*SEQUENCE, "tensor"))

    def _sharding(self, family: Family, depth: int, band: int) -> Sharding | None:
        if self._memory is not None:
            return Band(family, depth, self._mesh, self._memory, band, self.bands)
        return Sharding(family, depth, self._mesh, self._whole) if self._mesh.size(*SEQUENCE) > 1 else None

    def _watched(self, call: Call) -> bool:
        cache = self._run.cache
        return self._whole or (isinstance(cache, DBCache | DBPrune) and cache.reads(call))


def _vote(rank: Rank, voting: Voting, sums: Tensor | None) -> float:
    """Every rank adds the same numbers in the same order, so all decide alike."""
    if len(voting.voters) <= 1:
        return relative(sums)
    own = torch.zeros(SUMS, device=rank.device) if sums is None else sums
    ballots = rank.group(voting.voters).stack(own).cpu()
    return relative(ballots[[voter in voting.deciders for voter in voting.voters]].sum(0))
