"""Checks a setting against a pipeline or bare transformer, and stores it in its session."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from torch import nn

from ...core.base.torch_private import CALL_IMPL
from ...core.comm.layout import Layout
from ...core.models.block_lists import blocks_of
from ...core.models.spec import ModelSpec
from ...core.optimizations.fast_attention.adaptive import SparseAttention
from ...core.optimizations.fast_attention.windowed import FastAttention
from ...core.optimizations.step_cache.auto_cache import AutoCache
from ...core.policy import layouts
from ...core.policy.presets import ACCELERATE
from ...core.runtime.optimization import PARALLEL, Optimization, OptimizationConfig
from .clock import Scheduler
from .cp_plan import ContextParallelPlan, matching_modules
from .model_lookup import denoisers_of, uncompiled
from .parallel_settings import ParallelSettings
from .session import Session, session_of
from .spec_lookup import spec_of
from .tensor_slicing import why_not_tensor

Target: TypeAlias = Any
"""A diffusers pipeline, or a bare transformer. Pipelines need not share a base class."""

_NEED_THE_SCHEDULE = (AutoCache, FastAttention, SparseAttention)


def models_of(target: Target) -> list[nn.Module]:
    """Return the target's denoisers, from inside `torch.compile`. Raise if it is no target."""
    models = denoisers_of(target)
    if not models or not (isinstance(target, nn.Module) or hasattr(target, "scheduler")):
        raise TypeError(
            f"{type(target).__name__} is neither a diffusers pipeline with a transformer "
            "nor a transformer."
        )
    return [uncompiled(model) for model in models.values()]


def _is_claimed_elsewhere(target: Target) -> bool:
    """Return whether one of the target's denoisers belongs to a session that it can't share."""
    models = denoisers_of(target).values()
    is_pipeline = not isinstance(target, nn.Module)
    if is_pipeline and any(session_of(model) for model in models):
        return True
    return not session_of(target) and any(CALL_IMPL in vars(model) for model in models)


def open_session(target: Target) -> Session:
    """Return the session that the target has or shares, or else a new one."""
    models_of(target)
    if _is_claimed_elsewhere(target):
        raise ValueError(
            "Blockstride is already on for this transformer, by itself or in a pipeline. "
            "Disable that first."
        )
    session = session_of(target)
    if not session:
        return Session(target)
    session.switch_to(target)
    return session


def change_setting(
    target: Target, name: str, settings: Any, scheduler: Scheduler | None = None
) -> None:
    """Store an `OptimizationConfig`, a `Preset` or a `ParallelSettings`.

    None switches the setting off.
    """
    session = open_session(target)
    needs_schedule = name == ACCELERATE or getattr(settings, "kind", None) in _NEED_THE_SCHEDULE
    if needs_schedule and session.bare and not (scheduler or session.scheduler):
        raise ValueError(
            "This needs to know the steps. "
            "Pass the pipeline, or your loop's scheduler as scheduler."
        )
    session.change(name, settings, scheduler)
    session.switch_to(target)


def enable_optimization(
    target: Target, kind: type[Optimization], settings: Any, scheduler: Scheduler | None = None
) -> None:
    """Switch an optimization on, after checking its settings against each model with a spec."""
    for model in models_of(target):
        spec, _ = spec_of(model)
        if spec:
            kind.check(settings, len(spec.blocks(model)))
    change_setting(target, kind.name, OptimizationConfig(kind, settings), scheduler)


def enable_ranks(
    target: Target, parallel: ParallelSettings, plan: Mapping[str, Any] | None = None
) -> None:
    """Switch the ranks on, after checking that each model can take their layout.

    `plan` is a model spec in plain data, or a context-parallel plan in diffusers' format.
    """
    user_spec = _parse_spec(plan)
    cp_plan = None if user_spec else plan
    layout, _ = parallel.ranks.fit()
    for model in models_of(target):
        _check_layout(model, layout, user_spec, cp_plan, parallel.ranks.config.records)

    change_setting(target, PARALLEL, replace(parallel, record=user_spec, declared=cp_plan))
    if len(layout.devices) > 1 and not parallel.by_accelerate:
        # The ranks import torch while the script goes on.
        parallel.ranks.pool.start(layout.devices)


def _parse_spec(plan: Mapping[str, Any] | None) -> ModelSpec | None:
    """Return the model spec that a plan holds, or None if it is no spec."""
    try:
        return ModelSpec.from_data(plan) if plan and "stages" in plan else None
    except (TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"plan is not a valid record ({error!r}).") from None


def _check_layout(
    model: nn.Module,
    layout: Layout,
    user_spec: ModelSpec | None,
    cp_plan: ContextParallelPlan | None,
    use_specs: bool,
) -> None:
    """Raise if the user's spec or plan does not fit the model, or the model not the layout."""
    spec, why_no_spec = spec_of(model, user_spec)
    if user_spec and not spec:
        raise ValueError(f"{why_no_spec}.")
    for pattern in cp_plan or ():
        if not matching_modules(model, pattern):
            raise ValueError(f"plan names {pattern!r}, which {type(model).__name__} does not have.")

    why_not_sliceable = partial(why_not_tensor, blocks_of(model, spec))
    if use_specs:
        why_no_spec = f"{why_no_spec or 'A plan has no blocks'}, and no record is given as plan"
    else:
        why_no_spec = layouts.RECORDS_OFF
    if cp_plan or not use_specs:
        spec = None
    layouts.check_layout(layout, model, spec, why_no_spec, why_not_sliceable)
