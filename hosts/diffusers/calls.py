"""The jobs that call a denoiser or a ControlNet, on a rank or in this process."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from ...core.attention.fast import FastAttention
from ...core.attention.orders import Order
from ...core.attention.routes import Sparing
from ...core.blocks.compiled import Compiler, CompileSettings, blocks_of, is_unusual
from ...core.blocks.family import Family
from ...core.blocks.seam import Layer
from ...core.cache.inspected import new_cache
from ...core.cache.settings import BlockSettings
from ...core.parallel.cards import moved
from ...core.parallel.layout import SEQUENCE
from ...core.parallel.mesh import Mesh, Team
from ...core.parallel.pipefusion import Fusing
from ...core.parallel.sequence import Sharding
from ...core.run.engine import Done, Engine, Voting, Work
from ...core.run.savings import Saved
from ...core.workers.rank import Rank
from .attention import Catching, is_usable, processors, set_to
from .cp_plan import Declared, Plan
from .send_model import Kept


@dataclass(frozen=True)
class Recipe:
    """How a model is to run."""

    family: Family | None
    declared: Plan | None = None
    cache: BlockSettings | None = None
    backend: Any = None
    compile: CompileSettings | None = None
    whole: bool = False
    """Whether the model reads all tokens between its blocks."""


@dataclass(frozen=True)
class Reply(Done):
    saved: Saved
    sent: int


class _Run:
    def __init__(self, rank: Rank, kept: Kept, recipe: Recipe, attention: FastAttention, own: bool) -> None:
        model, family = kept.model, recipe.family
        cache = new_cache(recipe.cache, family, model) if recipe.cache else None
        self.engine, self.recipe = Engine(model, family, cache, kept.share, kept.exchanges), recipe
        self.attention, self.saved, self.own = attention, Saved(attention.work, attention.notices), own
        self.saved.lacks_backend = recipe.backend is not None and not is_usable(recipe.backend)
        self.processors = processors(model) if recipe.backend and not self.saved.lacks_backend else []
        self.compiler = None
        if recipe.compile:
            widths = kept.exchanges.widths if kept.exchanges else {}
            self.compiler = Compiler(recipe.compile, blocks_of(model, family), rank.device, _opaque, widths)
            self.saved.compiled = self.compiler.account


def _opaque(layer: nn.Module) -> bool:
    """A LoRA's strength would be a constant of the graph."""
    return is_unusual(layer) or hasattr(layer, "base_layer")


def begin(rank: Rank, key: Any, recipe: Recipe, attention: FastAttention | None = None, own: bool = False) -> None:
    """`own` is for the user's own module, whose hooks place its inputs."""
    rank.kept[key, "run"] = _Run(rank, rank.kept[key], recipe, attention or FastAttention(), own)


def end(rank: Rank, key: Any) -> None:
    rank.kept.pop((key, "run"), None)


def evaluate(
    rank: Rank, key: Any, kwargs: Mapping[str, Any], order: Order | None, team: Team, voting: Voting | None,
    fusing: Fusing | None,
) -> Reply:  # fmt: skip
    run: _Run = rank.kept[key, "run"]
    model, recipe, sent = run.engine.model, run.recipe, rank.sent

    def inside(stack: ExitStack, mesh: Mesh, _: Family | None, sharding: Sharding | None, bands: int) -> list[Layer]:
        for processor in run.processors:
            stack.enter_context(set_to(processor, recipe.backend))
        if run.compiler:
            stack.enter_context(run.compiler.applied(lambda args, kwargs: (args, kwargs)))
        if recipe.family is None:
            if recipe.declared and mesh.size(*SEQUENCE) > 1:
                stack.enter_context(Declared(mesh).applied(model, recipe.declared))
            return []
        if order:
            run.attention.begin(order, bands)
        sparing = Sparing(run.attention, order, recipe.family, model) if order else None
        return [Catching(sharding, sparing, run.compiler)] if sharding or sparing or run.processors else []

    function: Callable[..., Any] = nn.Module._call_impl.__get__(model)
    kwargs = kwargs if run.own else moved(kwargs, rank.device)
    done = run.engine.evaluate(rank, Work(function, (), kwargs, inside, recipe.whole), team, voting, fusing)
    run.saved.held = max(run.saved.held, run.attention.held)
    return Reply(done.output, done.outcome, done.in_bands, run.saved, rank.sent - sent)
