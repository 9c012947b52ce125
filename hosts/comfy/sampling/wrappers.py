"""The wrappers through which ComfyUI's sampler drives a run."""

import logging
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.model_patcher import create_model_options_clone
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key
from torch import Tensor, nn

from ....core.base.torch_private import tree_map_only
from ....core.patches.state import Snapshot
from ....core.policy.presets import ACCELERATE
from ....core.runtime.host import HostCall
from ....core.session import failures
from ....core.session.run import Run
from ..models import patches
from ..models.conditionings import apart
from ..models.weights import reserving
from .forecasting import Forecasting
from .host import ComfyHost
from .node_requests import NodeRequests, requests_of
from .on_ranks import LABEL, OnRanks
from .panels import Panels
from .workload import ComfyWorkload, setup_of

KEY = "blockstride"


class _Hook(partial[Any]):
    """A function of ours among a guider's options. Some packs deep-copy those, and the copy must serve the same run."""

    def __deepcopy__(self, memo: Any) -> "_Hook":
        return self


@dataclass(frozen=True)
class _Sampling:
    """One call of a sampler, as it has been planned."""

    optimization_configs: NodeRequests
    host: ComfyHost
    run: Run
    patches_before: Snapshot


def sample(
    executor: Any, noise: Any, latent: Any, sampler: Any, sigmas: Any, *args: Any, **kwargs: Any
) -> Any:
    """The OUTER_SAMPLE wrapper."""
    start = time.perf_counter()
    guider = executor.class_obj
    stock = partial(executor, **kwargs)
    inputs = noise, latent, sampler, sigmas, *args
    with ExitStack() as stack:
        try:
            mask = args[0] if args else kwargs.get("denoise_mask")
            sampling = _plan(
                stack, guider, sampler, sigmas, kwargs.get("latent_shapes") or [noise.shape], mask
            )
        except Exception as error:
            if requests_of(guider.model_patcher).keys() - {
                ACCELERATE
            }:  # a specialist's settings may be wrong
                raise
            sampling = None
            _stand_aside(guider, error)
        if sampling is None:
            return stock(*inputs)
        output = _sample_until_done(sampling, guider, stock, inputs)
        sampling.run.confirm_failure()
        sampling.optimization_configs.report(sampling.run, time.perf_counter() - start)
    if second := getattr(guider, "uncond_model_patcher", None):
        for request in requests_of(second).values():
            request.reporter.say(
                "not used", ["A dual-model guider runs its second model without this node."]
            )
    return output


def _plan(
    stack: ExitStack, guider: Any, sampler: Any, sigmas: Any, shapes: Any, mask: Any
) -> _Sampling:
    """Plan a run that lasts until the stack closes."""
    optimization_configs = NodeRequests(guider)
    stack.callback(setattr, guider, "model_patcher", guider.model_patcher)
    guider.model_patcher = patcher = optimization_configs.patcher
    with patches.without_object_patches(patcher):
        workload = ComfyWorkload(guider, setup_of(patcher, sampler, sigmas), shapes)
        workload.mask = mask if isinstance(mask, Tensor) else None
        host = ComfyHost(workload, optimization_configs.users_setup)
        run = Run(
            host,
            optimization_configs.granted.values(),
            optimization_configs.config,
            optimization_configs.preset,
            optimization_configs.taken,
        )
    stack.callback(run.close)
    if run.is_idle:
        return _Sampling(optimization_configs, host, run, Snapshot([]))
    return _Sampling(
        optimization_configs,
        host,
        run,
        host.patches_now(guider, sampler, with_tensors=run.placement.layout.size() > 1),
    )


def _stand_aside(guider: Any, error: Exception) -> None:
    logging.debug("Blockstride could not plan a run.", exc_info=True)
    notice = f"Accelerate stood aside, because it does not understand this run ({failures.describe(error)})."
    for request in requests_of(guider.model_patcher).values():
        request.reporter.say(
            "ran as usual",
            [notice],
            {"quality": request.optimization_config.quality, "devices": []},
        )


def _sample_until_done(
    sampling: _Sampling, guider: Any, stock: Callable[..., Any], inputs: tuple[Any, ...]
) -> Any:
    """Sample, and start again whenever the run gives something up. With nothing left, nothing is installed."""
    run = sampling.run
    while not run.is_idle:
        unchanged_inputs = tree_map_only(
            Tensor, Tensor.clone, inputs
        )  # a sampler may work in place
        try:
            with ExitStack() as stack:
                _install(stack, guider, run, sampling.host, sampling.optimization_configs)
                return stock(*inputs)
        except BaseException as error:
            tries_again = isinstance(error, Exception) and run.give_up(error)
            traceback.clear_frames(
                error.__traceback__
            )  # ComfyUI keeps an error, and through its frames our tensors
            if not tries_again:
                raise
        inputs = unchanged_inputs
        run.restart()
        sampling.patches_before.restore()
    return run.timed(partial(stock, *inputs))


def _install(
    stack: ExitStack, guider: Any, run: Run, host: ComfyHost, optimization_configs: NodeRequests
) -> None:
    """On the guider's own copy of the options, so that another attempt starts clean."""
    layout = run.placement.layout
    ranks = stack.enter_context(closing(OnRanks(run, host))) if layout.size() > 1 else None
    stack.callback(vars(guider).update, model_options=guider.model_options, conds=guider.conds)
    guider.model_options = options = create_model_options_clone(guider.model_options)
    guider.conds = {name: [dict(cond) for cond in group] for name, group in guider.conds.items()}
    optimization_configs.adjust(options["transformer_options"], run)
    model = (ranks.proxy if ranks else host.patcher).model

    def wrap(kind: str, wrapper: Any, *args: Any) -> None:
        add_wrapper_with_key(kind, KEY, _Hook(wrapper, *args), options, is_model_options=True)

    forecasting = Forecasting(run)
    wrap(
        WrappersMP.PREDICT_NOISE,
        _predict,
        run,
        forecasting,
        Panels(optimization_configs.watched(), run),
    )
    if any(optimization.predicts for optimization in run.optimizations.values()):
        wrap(WrappersMP.CALC_COND_BATCH, forecasting.evaluate)
        if "context_handler" in options:
            options.setdefault(
                "sampler_calc_cond_batch_function", _Hook(forecasting.evaluate_whole)
            )
    if run.leaves_calls_alone:
        return
    wrap(WrappersMP.APPLY_MODEL, _apply, run, host.workload, model)
    wrap(WrappersMP.PREPARE_SAMPLING, *((ranks.prepare,) if ranks else (_prepare, run, model)))
    if ranks:
        wrap(WrappersMP.SAMPLER_SAMPLE, _sample_on_ranks, host)
    if ranks and layout.cfg > 1:
        wrap(WrappersMP.CALC_COND_BATCH, apart, model, host.workload.may_take_apart, ranks.together)
    elif layout.bands > 1 or any(
        requirements.separate_branches for requirements in run.all_requirements
    ):
        wrap(
            WrappersMP.CALC_COND_BATCH,
            apart,
            model,
            host.workload.may_take_apart,
            lambda tasks: [task() for task in tasks],
        )


def _prepare(run: Run, model: nn.Module, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ComfyUI leaves room for the stored tensors when it decides what to load."""
    with reserving(model, sum(requirements.memory for requirements in run.all_requirements)):
        return executor(*args, **kwargs)


def _sample_on_ranks(host: ComfyHost, executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    with host.refusing_writes():
        return executor(*args, **kwargs)


def _predict(
    run: Run,
    forecasting: Forecasting,
    panels: Panels,
    executor: Any,
    x: Tensor,
    timestep: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The sigma is read first, when that makes no one wait for the card."""
    run.numbering.predicting(sigma := float(timestep.flatten()[0]), x)
    if any(optimization.predicts for optimization in run.optimizations.values()):
        denoised = forecasting.predict(sigma, executor, x, timestep, *args, **kwargs)
    else:
        denoised = run.timed(partial(executor, x, timestep, *args, **kwargs))
    panels.update(sigma)
    return denoised


def _apply(
    run: Run, workload: ComfyWorkload, model: nn.Module, executor: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if executor.class_obj is not model:
        return executor(*args, **kwargs)
    x, sigma, concat, context, control, options = args
    label = workload.label(x, sigma, control, options, kwargs.get("latent_shapes"))
    if run.placement.layout.size() > 1:
        return executor(x, sigma, concat, context, control, {**options, LABEL: label}, **kwargs)
    constraints = patches.constraints(workload.model, options, workload.author)
    return run.call([HostCall((partial(executor, *args, **kwargs), options), label, constraints)])[
        0
    ]
