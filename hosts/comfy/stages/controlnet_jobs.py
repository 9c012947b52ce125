"""Computes a ControlNet's residuals on ranks."""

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
    BlockOutputs,
    RunBlock,
    hooked_blocks,
    reject_unlisted_arguments,
    wrapped,
)
from ....core.models.spec import ModelSpec
from ....core.parallel.sequence import SequenceSharding
from ....core.policy.layouts import controlnet_layout
from ....core.workers.rank import Rank
from ..models.attention import OverrideRouter
from ..models.spec_lookup import spec_of
from ..models.specs import CONTROLNETS
from ..ranks import model_jobs
from ..ranks.model_proxy import Invocation

_RESIDUAL_PROJECTIONS = re.compile(r"controlnet(_single)?_blocks\.\d+|.*\.after_proj")
"""The paths of the layers that turn a block's output into a residual."""


class Recipe(NamedTuple):
    """One call of a control model. It is a tuple so that data parallelism finds the batch in it."""

    key: int
    """The control model's key on the ranks."""
    base_key: int | None
    """The key of the diffusion model, if the control model borrows its embedders."""
    kwargs: dict[str, Any]
    merge_attributes: dict[str, Any]
    """What `control_merge` reads from the ControlNet."""
    previous: Any
    """The recipe or the residuals of the ControlNet before this one in a chain."""


def with_residuals(rank: Rank, call: Invocation, model_group: ModelGroup) -> Invocation:
    """Return a model call in which each recipe has been replaced by its residuals."""
    kwargs = {name: _resolve(rank, value, model_group) for name, value in call.kwargs.items()}
    args = tuple(_resolve(rank, value, model_group) for value in call.args)
    return Invocation(call.method, args, kwargs)


def residuals_for_host(rank: Rank, recipe: Recipe, model_group: ModelGroup) -> Any:
    """Compute a recipe's residuals. Only the group's first rank returns them."""
    residuals = _resolve(rank, recipe, model_group)
    first_rank_number = model_group.members[0][0]
    return residuals if rank.number == first_rank_number else None


def load_submodule(rank: Rank, key: int, path: str, weights: dict[str, Tensor]) -> None:
    """Overwrite the weights of one submodule of a control model."""
    model_jobs.get_part(rank, key, path).load_state_dict(weights, strict=False)


def _resolve(rank: Rank, value: Any, model_group: ModelGroup) -> Any:
    """Return the residuals for a recipe, and any other value as it is."""
    if isinstance(value, Recipe):
        return _compute_residuals(rank, value, model_group)
    return value


def _compute_residuals(rank: Rank, recipe: Recipe, model_group: ModelGroup) -> Any:
    """Return the residuals whole on every rank of the group, to suit any layout of the model."""
    previous = _resolve(rank, recipe.previous, model_group)
    kwargs = dict(recipe.kwargs)
    if recipe.base_key is not None:
        kwargs["base_model"] = model_jobs.get_part(rank, recipe.base_key, "diffusion_model")
    rank_model = rank.kept[recipe.key]
    model_jobs.ensure_loaded(rank_model)
    model = rank_model.patcher.model

    layout = model_group.layout
    control_layout = controlnet_layout(layout.devices, layout.speeds, layout)
    spec = None
    if layout.size() > 1:
        spec, _ = spec_of(model, CONTROLNETS)
    if spec:
        mesh = Mesh(replace(model_group, layout=control_layout), rank)
        control = _run_sharded(model, spec, mesh, kwargs)
    else:
        control = model(**kwargs)

    merger = ControlBase()
    vars(merger).update(recipe.merge_attributes)
    return merger.control_merge(control, previous, None)


def _run_sharded(model: nn.Module, spec: ModelSpec, mesh: Mesh, kwargs: dict[str, Any]) -> Any:
    """Call a control model with its tokens sharded, and gather each residual as it is made."""
    sharding = SequenceSharding(spec, len(spec.blocks(model)), mesh, whole=False)

    def project_and_gather(forward: Callable[..., Tensor], x: Tensor) -> Tensor:
        image_shard = sharding.rows.only("img")
        return sharding.joined(forward(image_shard.take(x, TOKEN_AXIS)), image_shard)

    block_hooks: list[Any] = [
        sharding,
        reject_unlisted_arguments,
        _with_options,
        OverrideRouter(sharding),
    ]
    with ExitStack() as stack:
        stack.enter_context(hooked_blocks(model, spec, block_hooks))
        for path, layer in model.named_modules():
            if _RESIDUAL_PROJECTIONS.fullmatch(path):
                stack.enter_context(wrapped(layer, project_and_gather))
        return model(**kwargs)


def _with_options(call: BlockCall, run: RunBlock) -> BlockOutputs:
    """Give a block `transformer_options` to carry the attention override. Control models don't."""
    parameters = inspect.signature(type(call.block).forward).parameters
    if "transformer_options" in parameters or "kwargs" in parameters:
        call = call.with_args(transformer_options={})
    return run(call)
