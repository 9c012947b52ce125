"""A rank's part of a run: for each model call, a pass through the model for each band, inside the techniques."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from ..attention.routes import AttentionLayer
from ..blocks.compiled import Compiler, is_unusual
from ..blocks.family import Family, Misfit
from ..blocks.seam import Call, Layer, seam
from ..parallel.cards import wait_for
from ..parallel.layout import SEQUENCE
from ..parallel.mesh import Mesh, Team
from ..parallel.pipefusion import Band, Fusing, Memories, Memory
from ..parallel.pipeline import Forms, Pipeline
from ..parallel.sequence import Sharding
from ..parallel.tensor import Exchanges
from ..parallel.weight_shares import Share
from ..workers.rank import Rank
from .call import Needs


@dataclass(frozen=True)
class Pass:
    """One way through the model. Techniques add to it, and the host's `Work.inside` reads it."""

    mesh: Mesh
    needs: Needs
    family: Family | None
    band: int
    bands: int
    layers: tuple[Layer, ...] = ()
    """Around each block."""
    reads: Callable[[Call], bool] | None = None
    """Whether those look at what a block gives."""
    skips: Callable[[nn.Module], bool] | None = None
    """Whether they will skip a block, so that its weights need not be fetched."""
    attention: AttentionLayer | None = None
    backend: Any = None
    compiler: Compiler | None = None
    sharding: Sharding | None = None


class OnRank(ABC):
    """A technique's side in a process that runs the model. It holds the stored tensors."""

    account: Any = None
    """Goes back to the host after each call."""

    @abstractmethod
    def around(self, order: Any, one: Pass, proceed: Callable[[Pass], Any]) -> Any: ...


class Work(NamedTuple):
    """One model call, as a rank is to make it."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    inside: Callable[[ExitStack, Pass], list[Layer]]
    """Enters what the host needs for one pass, and returns the innermost layers, which reach the attention."""
    refusal: Callable[[], str] = str
    """Afterwards, why the result can't stand for the host's own."""


class Adapter(ABC):
    """A host's side in a process that runs the model."""

    model: nn.Module
    share: Share | None = None
    exchanges: Exchanges | None = None

    @abstractmethod
    def work(self, payload: Any, team: Team) -> Work: ...

    def is_opaque(self, layer: nn.Module) -> bool:
        """Whether it must stay outside a compiled graph."""
        return is_unusual(layer)


class Reply(NamedTuple):
    output: Any
    """From one rank of a team, and None from the others."""
    accounts: Mapping[str, Any]
    in_bands: bool
    refusal: str
    seconds: float
    waited: float
    """The part of `seconds` in which it waited for other ranks."""
    sent: int
    memory: int


class Engine:
    """What a rank keeps for one run."""

    def __init__(self, rank: Rank, adapter: Adapter, family: Family | None, makers: Mapping[str, Any]) -> None:
        self.rank, self.adapter, self.model, self.family = rank, adapter, adapter.model, family
        owners = adapter.share.owners if adapter.share else {}
        self.owners = {self.model.get_submodule(path): owner for path, owner in owners.items()}
        self.depth = len(family.blocks(self.model)) if family else 0
        self.meshes: dict[Team, Mesh] = {}
        self.forms: Forms = {}
        self.memories = Memories()
        self.techniques: dict[str, OnRank] = {name: make(self) for name, make in makers.items()}


def begin(
    rank: Rank, adapter: Callable[[Rank], Adapter], key: Hashable, family: Family | None, makers: Mapping[str, Any]
) -> None:
    """`makers` are the techniques' `on_rank`, outermost first."""
    rank.kept[key] = Engine(rank, adapter(rank), family, makers)


def end(rank: Rank, key: Hashable) -> None:
    if engine := rank.kept.pop(key, None):
        engine.techniques.clear()  # their tensors go now, whatever still refers to the engine


def evaluate(
    rank: Rank, key: Hashable, payload: Any, team: Team, needs: Needs, orders: Mapping[str, Any], fusing: Fusing | None
) -> Reply:
    engine: Engine = rank.kept[key]
    start, sent = time.perf_counter(), rank.sent
    rank.forget_waits()
    work, mesh = engine.adapter.work(payload, team), engine.meshes.get(team) or Mesh(team, rank)
    engine.meshes[team] = mesh
    if engine.adapter.exchanges and mesh.size("tensor") > 1:
        engine.adapter.exchanges.group = mesh.group("tensor")
    memory, in_bands = engine.memories.recall(fusing) if fusing else (None, False)
    bands, pipelines = team.layout.bands if in_bands else 1, list[Pipeline]()

    proceed: Callable[[Pass], Any] = partial(_forward, engine, work, memory, pipelines)
    for name, technique in reversed(engine.techniques.items()):
        proceed = partial(technique.around, orders[name], proceed=proceed) if name in orders else proceed
    for band in range(bands):
        output = proceed(Pass(mesh, needs, engine.family, band, bands))

    for wait in (wait for pipeline in pipelines for wait in pipeline.sending):
        wait()
    answers = mesh.index("pipeline") == (pipelines[-1].finisher if pipelines else 0)
    output = output if answers and not mesh.index(*SEQUENCE, "tensor") else None
    if not rank.alone:  # the reply's copy would wait anyway
        wait_for(rank.device)
    spent = time.perf_counter() - start, rank.waited(), rank.sent - sent, 0 if rank.alone else rank.memory()
    return Reply(output, {name: engine.techniques[name].account for name in orders}, in_bands, work.refusal(), *spent)


def _forward(engine: Engine, work: Work, memory: Memory | None, pipelines: list[Pipeline], one: Pass) -> Any:
    """The layers are, from the outside in: rows, the techniques', the pipeline, and the host's way to attention."""
    model, family, mesh, layers = engine.model, engine.family, one.mesh, list(one.layers)
    whole, args, kwargs = one.needs.between_blocks or bool(family and family.alternating), work.args, work.kwargs
    if family and memory is not None:
        one = replace(one, sharding=Band(family, engine.depth, mesh, memory, one.band, one.bands))
    elif family and mesh.size(*SEQUENCE) > 1:
        one = replace(one, sharding=Sharding(family, engine.depth, mesh, whole))
    if mesh.size("pipeline") > 1:
        watched = one.reads if one.reads and not whole else lambda call: whole
        pipelines.append(Pipeline(engine.owners, mesh.group("pipeline"), engine.forms, watched))
        layers.append(pipelines[-1])
    if one.band < one.bands - 1:  # a model may change its arguments
        args, kwargs = tree_map_only(Tensor, Tensor.clone, args), tree_map(lambda leaf: leaf, kwargs)
    with ExitStack() as stack:
        layers = [*filter(None, [one.sharding]), *layers, *work.inside(stack, one)]
        if one.family and layers:
            stack.enter_context(seam(model, one.family, layers))
        if isinstance(one.sharding, Band) and one.bands > 1:
            stack.enter_context(one.sharding.opening_once(model, engine.memories.opening))
        output = work.function(*args, **kwargs)
    if one.sharding and not one.sharding.gathered:
        raise Misfit("it left out its last block, where ranks join their tokens")
    return output
