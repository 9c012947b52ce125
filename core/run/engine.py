"""A rank's part of one model call: a pass through the model for each band, and the cache's vote."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from ..blocks.family import Family, Misfit
from ..blocks.seam import Call, Layer, seam
from ..cache.dbcache import DBCache
from ..cache.dbprune import DBPrune
from ..cache.inspected import Cache
from ..cache.ledger import Outcome, Ticket
from ..cache.measure import SUMS, relative
from ..parallel.layout import SEQUENCE
from ..parallel.mesh import Mesh, Team
from ..parallel.pipefusion import Band, Fusing, Memories, Memory
from ..parallel.pipeline import Forms, Pipeline
from ..parallel.sequence import Sharding
from ..parallel.tensor import Exchanges
from ..parallel.weight_shares import Share
from ..workers.rank import Members, Rank

Inside = Callable[[ExitStack, Mesh, Family | None, Sharding | None, int], list[Layer]]
"""Enters what the host needs for one pass, given the number of bands, and returns its innermost layers."""


@dataclass(frozen=True)
class Voting:
    ticket: Ticket
    voters: Members
    """The ranks that exchange their sums. A call whose leader has finished needs none."""
    deciders: Members
    """Those whose probes decide for this call."""


def votings(
    tickets: Mapping[int, Ticket | None], teams: Mapping[int, Sequence[tuple[Team, float]]]
) -> dict[int, list[Voting | None]]:
    """For the calls of one round, by lane: one for each of its teams, which has that share of the batch."""
    crews = {lane: tuple(member for team, _ in some for member in team.members) for lane, some in teams.items()}
    everyone = tuple(member for lane, ticket in tickets.items() if ticket for member in crews[lane])
    side_by_side = any(ticket and ticket.leader and not ticket.leader.outcome for ticket in tickets.values())

    def voting(lane: int, share: float) -> Voting | None:
        if (ticket := tickets[lane]) is None:
            return None
        leader = next((other for other in tickets if ticket.leader and tickets[other] is ticket.leader), lane)
        voters = everyone if side_by_side else () if ticket.leader else crews[lane]
        deciders = tuple(member for team, _ in teams[leader] for member in team.last_stage)
        return Voting(replace(ticket, company=ticket.company / share), voters, deciders)

    return {lane: [voting(lane, share) for _, share in some] for lane, some in teams.items()}


@dataclass(frozen=True)
class Work:
    """One model call, as a rank is to make it."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inside: Inside
    whole: bool = False
    """Whether something between the blocks may look at any token."""


@dataclass(frozen=True)
class Done:
    output: Any
    """From one rank of a team, and None from the others."""
    outcome: Outcome | None
    in_bands: bool


@dataclass
class Engine:
    """What a rank keeps for one model and sampling run."""

    model: nn.Module
    family: Family | None
    cache: Cache | None
    share: Share | None = None
    exchanges: Exchanges | None = None
    forms: Forms = field(default_factory=dict)

    def __post_init__(self) -> None:
        owners = self.share.owners if self.share else {}
        self.owners = {self.model.get_submodule(path): owner for path, owner in owners.items()}
        self._meshes: dict[Team, Mesh] = {}
        self._memories = Memories()

    def evaluate(self, rank: Rank, work: Work, team: Team, voting: Voting | None, fusing: Fusing | None) -> Done:
        if team not in self._meshes:
            self._meshes[team] = Mesh(team, rank)
        (memory, in_bands), first = self._memories.recall(fusing) if fusing else (None, False), None
        passes = _Passes(self, work, self._meshes[team], memory, team.layout.bands if in_bands else 1)
        for band in range(passes.bands):
            if self.cache and voting:
                ticket = voting.ticket
                if in_bands:  # each band has its own store, and the first decides for all
                    ticket = replace(ticket, key=(ticket.key, band), company=ticket.company * passes.bands)
                    ticket.leader = first or ticket.leader
                vote = relative if first else partial(_vote, rank, voting)
                output, first = self.cache.evaluate(ticket, partial(passes.forward, band), vote), first or ticket
            else:
                output = passes.forward(band, [])
        return Done(output if passes.finish() else None, first.outcome if first else None, in_bands)


class _Passes:
    def __init__(self, engine: Engine, work: Work, mesh: Mesh, memory: Memory | None, bands: int) -> None:
        self._engine, self._work, self._mesh, self._memory, self.bands = engine, work, mesh, memory, bands
        self._pipelines: list[Pipeline] = []
        self._opening: list[Any] = []
        if engine.exchanges and mesh.size("tensor") > 1:
            engine.exchanges.group = mesh.group("tensor")

    def forward(self, band: int, cached: Sequence[Layer]) -> Any:
        """The layers are, from the outside in: rows, the cache, the pipeline, attention's router, and a graph."""
        engine, mesh, work, layers = self._engine, self._mesh, self._work, list(cached)
        model, family = engine.model, engine.cache.family if engine.cache else engine.family
        sharding = self._sharding(engine.family, len(engine.family.blocks(model)), band) if engine.family else None
        if mesh.size("pipeline") > 1:
            self._pipelines.append(Pipeline(engine.owners, mesh.group("pipeline"), engine.forms, self._watched))
            layers.append(self._pipelines[-1])
        if sharding:
            layers.insert(0, sharding)
        args, kwargs = work.args, work.kwargs
        if band < self.bands - 1:  # a model may change its arguments
            args, kwargs = tree_map_only(Tensor, Tensor.clone, args), tree_map(lambda leaf: leaf, kwargs)
        with ExitStack() as stack:
            layers += work.inside(stack, mesh, family, sharding, self.bands)
            if family and layers:
                stack.enter_context(seam(model, family, layers))
            if isinstance(sharding, Band) and self.bands > 1:
                stack.enter_context(sharding.opening_once(model, self._opening))
            output = work.function(*args, **kwargs)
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
        return Sharding(family, depth, self._mesh, self._work.whole) if self._mesh.size(*SEQUENCE) > 1 else None

    def _watched(self, call: Call) -> bool:
        cache = self._engine.cache
        return self._work.whole or (isinstance(cache, DBCache | DBPrune) and cache.reads(call))


def _vote(rank: Rank, voting: Voting, sums: Tensor | None) -> float:
    """Every rank adds the same numbers in the same order, so all decide alike."""
    if len(voting.voters) <= 1:
        return relative(sums)
    own = torch.zeros(SUMS, device=rank.device) if sums is None else sums
    ballots = rank.group(voting.voters).stack(own).cpu()
    return relative(ballots[[at for at, voter in enumerate(voting.voters) if voter in voting.deciders]].sum(0))
