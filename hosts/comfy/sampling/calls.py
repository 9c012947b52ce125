"""The jobs that call a model on a rank."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from torch import nn

from ....core.attention.fast import FastAttention
from ....core.blocks.compiled import CompileSettings
from ....core.blocks.family import Family
from ....core.blocks.seam import Layer
from ....core.cache.inspected import new_cache
from ....core.cache.settings import BlockSettings
from ....core.parallel.cards import wait_for
from ....core.parallel.group import Group
from ....core.parallel.layout import SEQUENCE
from ....core.parallel.mesh import Mesh, Team
from ....core.parallel.pipefusion import Fusing
from ....core.parallel.sequence import Sharding
from ....core.run.engine import Done, Engine, Voting, Work
from ....core.run.savings import Saved
from ....core.workers.rank import Rank
from ..models import patches
from ..models.weights import scaled_together, self_scaling, unfetched
from ..ranks import model_jobs
from ..ranks.model_jobs import Hooks
from ..stages.controlnet_jobs import with_residuals
from .savings import ORDER, Savings
from .stand_in import Invocation


@dataclass(frozen=True)
class Reply(Done):
    stateful_patch: str | None
    seconds: float
    waited: float
    """The part of `seconds` in which it waited for other ranks."""
    sent: int
    memory: int
    saved: Saved


@dataclass
class _Run:
    """What a rank keeps for one sampling run."""

    model: model_jobs.Model
    engine: Engine
    guests: list[Any]
    savings: Savings
    self_scaling: dict[Group, list[nn.Module]] = field(default_factory=dict)


def begin(
    rank: Rank, key: int, family: Family | None, cache: BlockSettings | None, compile: CompileSettings | None,
    guests: list[Any],
) -> None:  # fmt: skip
    model = rank.kept[key]
    transformer, widths = model.patcher.model.diffusion_model, model.exchanges.widths if model.exchanges else {}
    kept = new_cache(cache, family, transformer) if cache else None
    savings = Savings(transformer, family, rank.device, compile, FastAttention(), widths)
    rank.kept["run"] = _Run(model, Engine(transformer, family, kept, model.share, model.exchanges), guests, savings)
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
    start, sent, model, cache = time.perf_counter(), rank.sent, run.engine.model, run.engine.cache
    rank.forget_waits()
    call = with_residuals(rank, call, team)
    model_jobs.ready(run.model, hooks)
    options = call.kwargs.get("transformer_options", {})
    options["prefetch_dynamic_vbars"], order = run.model.patcher.is_dynamic(), options.pop(ORDER, None)
    states = patches.States(options, {id(patch): () for patch in run.guests})

    def inside(
        stack: ExitStack, mesh: Mesh, family: Family | None, sharding: Sharding | None, bands: int
    ) -> list[Layer]:
        if family and mesh.size(*SEQUENCE) > 1:
            if (group := mesh.group(*SEQUENCE)) not in run.self_scaling:
                run.self_scaling[group] = self_scaling(model, family, group)
            stack.enter_context(scaled_together(run.self_scaling[group], group))
        if family and cache:
            stack.enter_context(unfetched(model, family, cache.skips))
        if "transformer_options" not in call.kwargs:  # a call of a single layer
            return []
        return stack.enter_context(run.savings.applied(options, order, sharding, bands))

    def function(*args: Any, **kwargs: Any) -> Any:
        return attrgetter(call.method)(model)(*args, **kwargs)

    work = Work(function, call.args, call.kwargs, inside, patches.between_blocks(options))
    done = run.engine.evaluate(rank, work, team, voting, fusing)
    wait_for(rank.device)  # the reply's copy would anyway
    spent = time.perf_counter() - start, rank.waited(), rank.sent - sent, rank.memory()
    return Reply(done.output, done.outcome, done.in_bands, states.changed(), *spent, run.savings.saved)
