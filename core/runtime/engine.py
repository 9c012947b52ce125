"""A rank's part of a run: for each model call, a pass through the model for each band, inside the techniques."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from ..attention.trial import KernelSpeeds
from ..base.errors import ExchangeError, RanksDisagreed, SpecMismatch
from ..base.model_call import Constraints
from ..base.numerics import has_nan
from ..base.torch_private import tree_map, tree_map_only
from ..comm.cards import wait_for
from ..comm.layout import SEQUENCE
from ..comm.mesh import Mesh, ModelGroup
from ..models.block_hooks import (
    AuxiliaryHook,
    as_it_is,
    as_listed,
    hooked_blocks,
    wrapped,
)
from ..models.compiled import blocks_of, methods_of
from ..models.spec import ModelSpec
from ..parallel.pipefusion import Band, Fusing, Memories, Memory
from ..parallel.pipeline import Forms, Pipeline
from ..parallel.sequence import Sharding
from ..split.agreement import Agreement
from ..split.replicated import BLOCK
from ..split.strategies import BETWEEN, STRATEGIES, TOGETHER, are_all_by_spec
from ..workers.rank import Rank
from ..workers.state_sync import StateReplica, Update
from ..workers.wire import Parcel
from .adapter import Adapter, ForwardPass, PreparedCall
from .attention_without_spec import Anywhere
from .splitter import Findings, Learnt, Splitter, Splitting


class OptimizationRunner(ABC):
    """A technique's side in a process that runs the model. It holds the stored tensors."""

    stats: Any = None
    """Goes back to the host after each call."""

    @abstractmethod
    def around(
        self, order: Any, one: ForwardPass, proceed: Callable[[ForwardPass], Any]
    ) -> Any: ...


class Reply(NamedTuple):
    output: Any
    """From one rank of a team, and None from the others."""
    all_stats: Mapping[str, Any]
    in_bands: bool
    seconds: float
    waited: float
    """The part of `seconds` in which it waited for other ranks."""
    sent: int
    memory: int
    findings: Findings
    changes: Parcel | None = None
    """For `StateSync.take_over`."""
    keeps_state: int = 0
    """1 if the call has changed only attributes of blocks, and 2 if more."""
    kernel_speeds: Mapping[str, str] = {}


class Engine:
    """What a rank keeps for one run."""

    def __init__(
        self,
        rank: Rank,
        adapter: Adapter,
        spec: ModelSpec | None,
        makers: Mapping[str, Any],
        kernel_speeds: Mapping[str, str],
    ) -> None:
        self.kernel_speeds: KernelSpeeds = dict(kernel_speeds)
        self.rank, self.adapter, self.model, self.spec = rank, adapter, adapter.model, spec
        owners = adapter.share.owners if adapter.share else {}
        self.owners = {self.model.get_submodule(path): owner for path, owner in owners.items()}
        self.depth = len(spec.blocks(self.model)) if spec else 0
        self.meshes: dict[ModelGroup, Mesh] = {}
        self.forms: Forms = {}
        self.memories = Memories()
        self.uncompiled: set[nn.Module] = set()
        """Modules that techniques wrap, and that must therefore stay outside a graph."""
        self.optimizations: dict[str, OptimizationRunner] = {
            name: make(self) for name, make in makers.items()
        }
        cut = adapter.share.slices.sizes if adapter.share else ()
        self.replica = StateReplica(adapter.modules, rank.device, cut, adapter.is_own)

    @cached_property
    def learnt(self) -> Learnt:
        """Made once the host's patches are on."""
        return Learnt(
            {module: path for path, module in self.model.named_modules()},
            blocks_of(self.model, None),
        )


def begin(
    rank: Rank,
    adapter: Callable[[Rank], Adapter],
    key: Hashable,
    spec: ModelSpec | None,
    makers: Mapping[str, Any],
    kernel_speeds: Mapping[str, str] = {},
) -> None:
    """Start a run on this rank. `makers` are the techniques' `make_runner`, outermost first."""
    rank.kept[key] = Engine(rank, adapter(rank), spec, makers, kernel_speeds)


def end(rank: Rank, key: Hashable) -> None:
    if engine := rank.kept.pop(key, None):
        engine.optimizations.clear()  # their tensors go now, whatever still refers to the engine
        engine.replica.close()
        engine.adapter.close()


def reflect(rank: Rank, key: Hashable, update: Update) -> None:
    rank.kept[key].replica.apply(update)


class Ask(NamedTuple):
    """One team's part of a model call."""

    payload: Any
    model_group: ModelGroup
    constraints: Constraints
    orders: Mapping[str, Any] = {}
    fusing: Fusing | None = None
    splitting: Splitting | None = None
    """Without it, the record is taken on trust and nothing is watched."""


def evaluate(rank: Rank, key: Hashable, ask: Ask) -> Reply:
    engine: Engine = rank.kept[key]
    start, sent, model_group, findings = time.perf_counter(), rank.sent, ask.model_group, Findings()
    rank.forget_waits()
    mesh = engine.meshes[model_group] = engine.meshes.get(model_group) or Mesh(model_group, rank)
    if engine.adapter.exchanges and mesh.size("tensor") > 1:
        engine.adapter.exchanges.group, engine.adapter.exchanges.mesh = mesh.group("tensor"), mesh
    memory, in_bands = engine.memories.recall(ask.fusing) if ask.fusing else (None, False)
    bands, pipelines = model_group.layout.bands if in_bands else 1, list[Pipeline]()
    try:
        work = engine.adapter.work(ask.payload, model_group)
        proceed: Callable[[ForwardPass], Any] = partial(
            _forward, engine, work, memory, pipelines, ask.splitting, findings
        )
        for name, optimization in reversed(engine.optimizations.items()):
            proceed = (
                partial(optimization.around, ask.orders[name], proceed=proceed)
                if name in ask.orders
                else proceed
            )
        with (
            engine.replica.watching(bool(ask.constraints.patch)) if ask.splitting else nullcontext()
        ):
            for band in range(bands):
                output = proceed(ForwardPass(mesh, ask.constraints, engine.spec, band, bands))
    except (SpecMismatch, ExchangeError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if ask.splitting and ask.splitting.tries_batch and mesh.size("pipeline") == 1:
            return Reply(None, {}, False, 0, 0, 0, 0, replace(findings, batch_failed=True))
        if (
            ask.splitting and ask.constraints.patch
        ):  # if the fault is the patch's own, the host meets it again
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
            raise RanksDisagreed(f"it failed on the ranks ({cause})") from error
        raise

    for wait in (wait for pipeline in pipelines for wait in pipeline.sending):
        wait()
    finishes = mesh.index("pipeline") == (pipelines[-1].finisher if pipelines else 0)
    answers, state = finishes and not mesh.index(*BLOCK), (None, 0)
    if ask.splitting:
        state = _afterwards(
            engine, mesh, ask.splitting, output if finishes else None, findings, answers
        )
    if not rank.alone:  # the reply's copy would wait anyway
        wait_for(rank.device)
    spent = (
        time.perf_counter() - start,
        rank.waited(),
        rank.sent - sent,
        0 if rank.alone else rank.memory(),
    )
    all_stats = {name: engine.optimizations[name].stats for name in ask.orders}
    reply = Reply(output if answers else None, all_stats, in_bands, *spent, findings, *state)
    return reply._replace(kernel_speeds=engine.kernel_speeds)


def rehearse(rank: Rank, key: Hashable, ask: Ask) -> Reply:
    """A call whose result is only compared."""
    return evaluate(rank, key, ask)


def _afterwards(
    engine: Engine, mesh: Mesh, asked: Splitting, output: Any, findings: Findings, answers: bool
) -> Any:
    """All ranks must have come to one result and one state. Returns the last two parts of the reply."""
    changes = engine.replica.changes()
    findings.spoiled |= has_nan(output)
    if mesh.size(*BLOCK) > 1:
        engine.learnt.calls += any(map(findings.counts.get, STRATEGIES))
        state = (
            [list(change.values()) for _, change in changes] if mesh.size("pipeline") == 1 else []
        )
        Agreement(mesh.group(*BLOCK), asked.noise).meet("end", output, state, engine.learnt.first)
    if not changes:
        return None, 0
    in_blocks = {one for block in engine.learnt.blocks for one in block.modules()}
    own = all(
        isinstance(owner, str) and engine.adapter.modules[owner] in in_blocks
        for owner, _ in changes
    )
    return engine.replica.packed(changes) if answers else None, 1 if own else 2


def _wrap_blocks(
    stack: ExitStack, blocks: Sequence[nn.Module], wrapper: Callable[..., Any]
) -> None:
    for block in blocks:
        for method in methods_of(cast(Any, type(block))):
            stack.enter_context(wrapped(block, partial(wrapper, block), method))


def _forward(
    engine: Engine, work: PreparedCall, memory: Memory | None, pipelines: list[Pipeline], asked: Splitting | None,
    findings: Findings, one: ForwardPass,
) -> Any:  # fmt: skip
    """The layers are, from the outside in: rows, the techniques', the pipeline, the split, and the way to attention."""
    model, mesh, layers, args, kwargs = (
        engine.model,
        one.mesh,
        list(one.hooks),
        work.args,
        work.kwargs,
    )
    spec, known = (
        engine.spec if not asked or asked.records else None,
        asked.strategies if asked else {},
    )
    whole = (
        one.constraints.between_blocks
        or bool(spec and spec.alternating)
        or known.get(BETWEEN) == TOGETHER
    )
    gathers = whole or not are_all_by_spec(known)
    if spec and memory is not None:
        one = replace(one, sharding=Band(spec, engine.depth, mesh, memory, one.band, one.bands))
    elif spec and mesh.size(*SEQUENCE) > 1:
        findings.tries_between = bool(asked) and not gathers and BETWEEN not in known
        one = replace(
            one, sharding=Sharding(spec, engine.depth, mesh, gathers, findings.tries_between)
        )
    if mesh.size("pipeline") > 1:
        watched = one.reads if one.reads and not whole else lambda call: whole
        pipelines.append(Pipeline(engine.owners, mesh.group("pipeline"), engine.forms, watched))
        layers.append(pipelines[-1])
    if one.band < one.bands - 1:  # a model may change its arguments
        args, kwargs = (
            tree_map_only(Tensor, Tensor.clone, args),
            tree_map(lambda leaf: leaf, kwargs),
        )
    aside: AuxiliaryHook = as_it_is
    with ExitStack() as stack:
        if asked and asked.splits and mesh.size(*BLOCK) > 1:
            splitter = Splitter(
                one, asked, engine.learnt, findings, engine.adapter, engine.rank.device
            )
            inner = work.inside(stack, replace(one, attention=one.attention and splitter.attention))
            layers += (
                [partial(splitter.with_spec, inner)]
                if spec
                else [splitter.noting] * bool(one.attention)
            )
            aside = splitter.aside if spec else aside
            _wrap_blocks(stack, () if spec else engine.learnt.blocks, splitter.without_spec)
            stack.enter_context(
                splitter.agreement.deciding_alike()
            ) if one.constraints.patch else None
        else:
            layers += [as_listed] * bool(one.sharding) + work.inside(stack, one)
            if one.attention and not one.spec and mesh.size(*BLOCK) == 1:
                _wrap_blocks(stack, engine.learnt.blocks, Anywhere(one, engine.adapter))
        layers = [one.sharding, *layers] if one.sharding else layers
        if one.spec and layers:
            aside = partial(pipelines[-1].aside, aside) if pipelines else aside
            stack.enter_context(hooked_blocks(model, one.spec, layers, aside))
        if one.watching:
            stack.enter_context(one.watching())
        if isinstance(one.sharding, Band) and one.bands > 1:
            stack.enter_context(one.sharding.opening_once(model, engine.memories.opening))
        output = work.function(*args, **kwargs)
    if one.sharding and not one.sharding.gathered:
        raise SpecMismatch("it left out its last block, where ranks join their tokens")
    return output
