"""Works out a ControlNet's residuals on ranks."""

import inspect
import re
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from comfy.controlnet import ControlBase
from torch import Tensor, nn

from ....core.comm.mesh import Mesh, ModelGroup
from ....core.models.block_hooks import (
    TOKEN_AXIS,
    BlockCall,
    Outputs,
    RunBlock,
    as_listed,
    hooked_blocks,
    wrapped,
)
from ....core.models.spec import ModelSpec
from ....core.parallel.sequence import Sharding
from ....core.policy.layouts import for_controlnet
from ....core.workers.rank import Rank
from ..models.attention import Overriding
from ..models.spec_lookup import spec_of
from ..models.specs import CONTROLNETS
from ..ranks import model_jobs
from ..ranks.model_proxy import Invocation

_HEADS = re.compile(
    r"controlnet(_single)?_blocks\.\d+|.*\.after_proj"
)  # they turn a block's output into a residual


class Recipe(NamedTuple):
    """One call of a control model. It is a tuple so that `data` finds the batch in it."""

    key: int
    base: int | None
    """The model whose embedders it borrows."""
    kwargs: dict[str, Any]
    merge: dict[str, Any]
    """The attributes that `control_merge` reads."""
    previous: Any
    """The recipe or the residuals of the ControlNet before it in a chain."""


def with_residuals(rank: Rank, call: Invocation, model_group: ModelGroup) -> Invocation:
    kwargs = {name: residuals(rank, value, model_group) for name, value in call.kwargs.items()}
    return Invocation(
        call.method, tuple(residuals(rank, value, model_group) for value in call.args), kwargs
    )


def for_the_host(rank: Rank, recipe: Recipe, model_group: ModelGroup) -> Any:
    found = residuals(rank, recipe, model_group)
    return found if rank.number == model_group.members[0][0] else None


def borrow(rank: Rank, key: int, path: str, weights: dict[str, Tensor]) -> None:
    model_jobs.part(rank, key, path).load_state_dict(weights, strict=False)


def residuals(rank: Rank, recipe: Any, model_group: ModelGroup) -> Any:
    """Whole on every rank of the team, so they suit any layout of the model. Anything but a recipe is returned."""
    if not isinstance(recipe, Recipe):
        return recipe
    previous, kwargs, merger = (
        residuals(rank, recipe.previous, model_group),
        dict(recipe.kwargs),
        ControlBase(),
    )
    if recipe.base is not None:
        kwargs["base_model"] = model_jobs.part(rank, recipe.base, "diffusion_model")
    kept = rank.kept[recipe.key]
    model_jobs.ready(kept)
    model, layout = kept.patcher.model, model_group.layout
    model_group = replace(model_group, layout=for_controlnet(layout.devices, layout.speeds, layout))
    spec = spec_of(model, CONTROLNETS)[0] if layout.size() > 1 else None
    control = _sharded(model, spec, Mesh(model_group, rank), kwargs) if spec else model(**kwargs)
    vars(merger).update(recipe.merge)
    return merger.control_merge(control, previous, None)


def _sharded(model: nn.Module, spec: ModelSpec, mesh: Mesh, kwargs: dict[str, Any]) -> Any:
    sharding = Sharding(spec, len(spec.blocks(model)), mesh, whole=False)

    def head(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        rows = sharding.rows.only("img")
        return sharding.joined(forward(rows.take(x, TOKEN_AXIS)), rows)

    with ExitStack() as stack:
        stack.enter_context(
            hooked_blocks(model, spec, [sharding, as_listed, _with_options, Overriding(sharding)])
        )
        for path, layer in model.named_modules():
            if _HEADS.fullmatch(path):
                stack.enter_context(wrapped(layer, head))
        return model(**kwargs)


def _with_options(call: BlockCall, run: RunBlock) -> Outputs:
    """Control models pass their blocks no options, and the attention override travels in those."""
    takes = inspect.signature(type(call.block).forward).parameters.keys() & {
        "transformer_options",
        "kwargs",
    }
    return run(call.with_args(transformer_options={}) if takes else call)
