"""A rank's part of a run: for each model call, a pass through the model for each band, inside the techniques."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from .attention_without_spec import Anywhere
from ..parallel.attention_routing import AttentionLayer
from ..attention.sdpa import KernelOf, torchs
from ..attention.trial import KernelSpeeds, KernelTrial
from ..models.compiled import Compiler, blocks_of, is_unusual, methods_of
from ..models.spec import Family
from ..base.errors import Misfit
from ..models.block_hooks import Aside, Call, Layer, as_it_is, as_listed, seam, wrapped
from ..comm.cards import wait_for
from ..base.errors import ExchangeError
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh, Team
from ..parallel.pipefusion import Band, Fusing, Memories, Memory
from ..parallel.pipeline import Forms, Pipeline
from ..parallel.sequence import Sharding
from ..parallel.tensor import Exchanges
from ..parallel.weight_shares import Share
from ..workers.state_sync import Reflection, Update
from ..split.agreement import Agreement
from ..base.numerics import has_nan
from ..split.replicated import BLOCK, Attend
from .splitter import Findings, Learnt, Splitter, Splitting
from ..split.strategies import BETWEEN, SPLITS, TOGETHER, are_all_by_record
from ..base.errors import Disagreed
from ..workers.rank import Rank
from ..workers.wire import Parcel
from ..base.model_call import Needs
from ...core.runtime.adapter import Pass, Work, Adapter




class OnRank(ABC):
    """A technique's side in a process that runs the model. It holds the stored tensors."""

    account: Any = None
    """Goes back to the host after each call."""

    @abstractmethod
    def around(self, order: Any, one: Pass, proceed: Callable[[Pass], Any]) -> Any: ...






class Reply(NamedTuple):
    output: Any
    """From one rank of a team, and None from the others."""
    accounts: Mapping[str, Any]
    in_bands: bool
    seconds: float
    waited: float
    """The part of `seconds` in which it waited for other ranks."""
    sent: int
    memory: int
    findings: Findings
    changes: Parcel | None = None
    """For `Mirror.take_over`."""
    keeps_state: int = 0
    """1 if the call has changed only attributes of blocks, and 2 if more."""
    kernel_speeds: Mapping[str, str] = {}


class Engine:
    """What a rank keeps for one run."""

    def __init__(
        self,
        rank: Rank,
        adapter: Adapter,
        family: Family | None,
        makers: Mapping[str, Any],
        kernel_speeds: Mapping[str, str],
    ) -> None:
        self.kernel_speeds: KernelSpeeds = dict(kernel_speeds)
        self.rank, self.adapter, self.model, self.family = rank, adapter, adapter.model, family
        owners = adapter.share.owners if adapter.share else {}
        self.owners = {self.model.get_submodule(path): owner for path, owner in owners.items()}
        self.depth = len(family.blocks(self.model)) if family else 0
        self.meshes: dict[Team, Mesh] = {}
        self.forms: Forms = {}
        self.memories = Memories()
        self.uncompiled: set[nn.Module] = set()
        """Modules that techniques wrap, and that must therefore stay outside a graph."""
        self.techniques: dict[str, OnRank] = {name: make(self) for name, make in makers.items()}
        cut = adapter.share.slices.sizes if adapter.share else ()
        self.reflection = Reflection(adapter.modules, rank.device, cut, adapter.is_own)

    @cached_property
    def learnt(self) -> Learnt:
        """Made once the host's patches are on."""
        return Learnt({module: path for path, module in self.model.named_modules()}, blocks_of(self.model, None))


def begin(
    rank: Rank,
    adapter: Callable[[Rank], Adapter],
    key: Hashable,
    family: Family | None,
    makers: Mapping[str, Any],
    kernel_speeds: Mapping[str, str] = {},
) -> None:
    """Start a run on this rank. `makers` are the techniques' `on_rank`, outermost first."""
    rank.kept[key] = Engine(rank, adapter(rank), family, makers, kernel_speeds)


def end(rank: Rank, key: Hashable) -> None:
    if engine := rank.kept.pop(key, None):
        engine.techniques.clear()  # their tensors go now, whatever still refers to the engine
        engine.reflection.close()
        engine.adapter.close()


def reflect(rank: Rank, key: Hashable, update: Update) -> None:
    rank.kept[key].reflection.apply(update)


class Ask(NamedTuple):
    """One team's part of a model call."""

    payload: Any
    team: Team
    needs: Needs
    orders: Mapping[str, Any] = {}
    fusing: Fusing | None = None
    splitting: Splitting | None = None
    """Without it, the record is taken on trust and nothing is watched."""


def evaluate(rank: Rank, key: Hashable, ask: Ask) -> Reply:
    engine: Engine = rank.kept[key]
    start, sent, team, findings = time.perf_counter(), rank.sent, ask.team, Findings()
    rank.forget_waits()
    mesh = engine.meshes[team] = engine.meshes.get(team) or Mesh(team, rank)
    if engine.adapter.exchanges and mesh.size("tensor") > 1:
        engine.adapter.exchanges.group, engine.adapter.exchanges.mesh = mesh.group("tensor"), mesh
    memory, in_bands = engine.memories.recall(ask.fusing) if ask.fusing else (None, False)
    bands, pipelines = team.layout.bands if in_bands else 1, list[Pipeline]()
    try:
        work = engine.adapter.work(ask.payload, team)
        proceed: Callable[[Pass], Any] = partial(_forward, engine, work, memory, pipelines, ask.splitting, findings)
        for name, technique in reversed(engine.techniques.items()):
            proceed = partial(technique.around, ask.orders[name], proceed=proceed) if name in ask.orders else proceed
        with engine.reflection.watching(bool(ask.needs.patch)) if ask.splitting else nullcontext():
            for band in range(bands):
                output = proceed(Pass(mesh, ask.needs, engine.family, band, bands))
    except (Misfit, ExchangeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if ask.splitting and ask.splitting.tries_batch and mesh.size("pipeline") == 1:
            return Reply(None, {}, False, 0, 0, 0, 0, replace(findings, batch_failed=True))
        if ask.splitting and ask.needs.patch:  # if the fault is the patch's own, the host meets it again
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            raise Disagreed(f"it failed on the ranks ({cause})") from error
        raise

    for wait in (wait for pipeline in pipelines for wait in pipeline.sending):
        wait()
    finishes = mesh.index("pipeline") == (pipelines[-1].finisher if pipelines else 0)
    answers, state = finishes and not mesh.index(*BLOCK), (None, 0)
    if ask.splitting:
        state = _afterwards(engine, mesh, ask.splitting, output if finishes else None, findings, answers)
    if not rank.alone:  # the reply's copy would wait anyway
        wait_for(rank.device)
    spent = time.perf_counter() - start, rank.waited(), rank.sent - sent, 0 if rank.alone else rank.memory()
    accounts = {name: engine.techniques[name].account for name in ask.orders}
    reply = Reply(output if answers else None, accounts, in_bands, *spent, findings, *state)
    return reply._replace(kernel_speeds=engine.kernel_speeds)


def rehearse(rank: Rank, key: Hashable, ask: Ask) -> Reply:
    """A call whose result is only compared."""
    return evaluate(rank, key, ask)


def _afterwards(engine: Engine, mesh: Mesh, asked: Splitting, output: Any, findings: Findings, answers: bool) -> Any:
    """All ranks must have come to one result and one state. Returns the last two parts of the reply."""
    changes = engine.reflection.changes()
    findings.spoiled |= has_nan(output)
    if mesh.size(*BLOCK) > 1:
        engine.learnt.calls += any(map(findings.counts.get, SPLITS))
        state = [list(change.values()) for _, change in changes] if mesh.size("pipeline") == 1 else []
        Agreement(mesh.group(*BLOCK), asked.noise).meet("end", output, state, engine.learnt.first)
    if not changes:
        return None, 0
    in_blocks = {one for block in engine.learnt.blocks for one in block.modules()}
    own = all(isinstance(owner, str) and engine.adapter.modules[owner] in in_blocks for owner, _ in changes)
    return engine.reflection.packed(changes) if answers else None, 1 if own else 2


def _wrap_blocks(stack: ExitStack, blocks: Sequence[nn.Module], wrapper: Callable[..., Any]) -> None:
    for block in blocks:
        for method in methods_of(cast(Any, type(block))):
            stack.enter_context(wrapped(block, partial(wrapper, block), method))


def _forward(
    engine: Engine, work: Work, memory: Memory | None, pipelines: list[Pipeline], asked: Splitting | None,
    findings: Findings, one: Pass,
) -> Any:  # fmt: skip
    """The layers are, from the outside in: rows, the techniques', the pipeline, the split, and the way to attention."""
    model, mesh, layers, args, kwargs = engine.model, one.mesh, list(one.layers), work.args, work.kwargs
    family, known = engine.family if not asked or asked.records else None, asked.verdicts if asked else {}
    whole = one.needs.between_blocks or bool(family and family.alternating) or known.get(BETWEEN) == TOGETHER
    gathers = whole or not are_all_by_record(known)
    if family and memory is not None:
        one = replace(one, sharding=Band(family, engine.depth, mesh, memory, one.band, one.bands))
    elif family and mesh.size(*SEQUENCE) > 1:
        findings.tries_between = bool(asked) and not gathers and BETWEEN not in known
        one = replace(one, sharding=Sharding(family, engine.depth, mesh, gathers, findings.tries_between))
    if mesh.size("pipeline") > 1:
        watched = one.reads if one.reads and not whole else lambda call: whole
        pipelines.append(Pipeline(engine.owners, mesh.group("pipeline"), engine.forms, watched))
        layers.append(pipelines[-1])
    if one.band < one.bands - 1:  # a model may change its arguments
        args, kwargs = tree_map_only(Tensor, Tensor.clone, args), tree_map(lambda leaf: leaf, kwargs)
    aside: Aside = as_it_is
    with ExitStack() as stack:
        if asked and asked.splits and mesh.size(*BLOCK) > 1:
            splitter = Splitter(one, asked, engine.learnt, findings, engine.adapter, engine.rank.device)
            inner = work.inside(stack, replace(one, attention=one.attention and splitter.attention))
            layers += [partial(splitter.with_record, inner)] if family else [splitter.noting] * bool(one.attention)
            aside = splitter.aside if family else aside
            _wrap_blocks(stack, () if family else engine.learnt.blocks, splitter.without_record)
            stack.enter_context(splitter.agreement.deciding_alike()) if one.needs.patch else None
        else:
            layers += [as_listed] * bool(one.sharding) + work.inside(stack, one)
            if one.attention and not one.family and mesh.size(*BLOCK) == 1:
                _wrap_blocks(stack, engine.learnt.blocks, Anywhere(one, engine.adapter))
        layers = [one.sharding, *layers] if one.sharding else layers
        if one.family and layers:
            aside = partial(pipelines[-1].aside, aside) if pipelines else aside
            stack.enter_context(seam(model, one.family, layers, aside))
        if one.watching:
            stack.enter_context(one.watching())
        if isinstance(one.sharding, Band) and one.bands > 1:
            stack.enter_context(one.sharding.opening_once(model, engine.memories.opening))
        output = work.function(*args, **kwargs)
    if one.sharding and not one.sharding.gathered:
        raise Misfit("it left out its last block, where ranks join their tokens")
    return output
